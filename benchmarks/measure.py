"""Timing one feature on one input, through each way of calling it."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxtensor as jt
from benchmarks import timing
from benchmarks.features import FEATURES, Feature
from benchmarks.workloads import INPUTS, Input
from jaxtensor.core.executables import select_route

WAYS = ("jit", "vmap", "grad", "study")
BATCH = 4
_STUDY_SECONDS, _MAX_REPLICATES = 0.5, 4000


def draw(name: str, case: str, x64: bool, count: int) -> list[tuple[Any, ...]]:
    """Return independent arguments for a feature, in NumPy arrays."""
    with jax.enable_x64(x64):
        drawn = [FEATURES[name].arguments(jax.random.key(k), INPUTS[case]) for k in range(count)]
        return jax.tree.map(np.array, drawn)


def measure(
    name: str, case: str, x64: bool, drawn: list[tuple[Any, ...]], ways: Sequence[str]
) -> dict[str, Any]:
    """Return one row of the table. Only a fresh process gives a true first call."""
    jax.config.update("jax_enable_x64", x64)
    feature, rank, on_host = FEATURES[name], INPUTS[case].rank, drawn[0]
    call = functools.partial(feature.call, rank)
    row: dict[str, Any] = {"first s": timing.seconds(lambda: call(*on_host))}

    arguments = jax.device_put(on_host)
    calls = {"plain": lambda: call(*on_host), "floor": _read_once(arguments, call(*on_host))}
    if "jit" in ways:
        compiled = jax.jit(call).lower(*arguments).compile()
        memory: Any = compiled.memory_analysis()
        row["MB"] = (memory.temp_size_in_bytes + memory.output_size_in_bytes) / 1e6
        calls["jit"] = functools.partial(compiled, *arguments)
    if "vmap" in ways:
        batch = jax.tree.map(lambda *leaves: jnp.stack(leaves), *drawn)
        calls["vmap"] = functools.partial(jax.jit(jax.vmap(call)), *batch)
    if "grad" in ways and feature.differentiable:
        calls["grad"] = _gradient(call, arguments)
    rivals = [rival for rival in feature.rivals if rival.installed and case != "tenfold"]
    calls |= {rival.name: functools.partial(rival.run, rank, *on_host) for rival in rivals}
    # pyttb reports on its progress, whatever it is told.
    with contextlib.redirect_stdout(None):
        times = dict(zip(calls, timing.interleaved(list(calls.values())), strict=True))

    row |= {way: times[way] / (BATCH if way == "vmap" else 1) for way in calls if way in WAYS}
    if "study" in ways:
        row["study"] = _study_milliseconds(feature, INPUTS[case], times["plain"])
    row |= {"plain": times["plain"], "x floor": times["plain"] / times["floor"]}
    if rivals:
        best = min(rivals, key=lambda rival: times[rival.name])
        ratio = "x peer" if best.is_peer else "x baseline"
        row |= {"rival": best.name, ratio: times[best.name] / times["plain"]}
    return row


def _read_once(*trees: Any) -> Callable[[], Any]:
    """Return the floor: one compiled call that reads the largest argument or result once."""
    largest = max(map(jnp.asarray, jax.tree.leaves(trees)), key=jnp.size).astype(float)
    matrix = largest.reshape(len(largest), -1)
    return functools.partial(jax.jit(jnp.matmul), jnp.ones((2, len(matrix)), float), matrix)


def _total(outputs: Any) -> jax.Array:
    """Return a number that depends on every output, so that none is compiled away."""
    return sum(jnp.sum(jnp.square(leaf * 1.0)) for leaf in jax.tree.leaves(outputs))


def _gradient(call: Callable[..., Any], arguments: tuple[Any, ...]) -> Callable[[], Any]:
    leaves, structure = jax.tree.flatten(arguments)
    floats = {k: leaf for k, leaf in enumerate(leaves) if leaf.dtype.kind == "f"}

    def loss(floats: dict[int, jax.Array], leaves: list[jax.Array]) -> jax.Array:
        merged = [floats.get(k, leaf) for k, leaf in enumerate(leaves)]
        return _total(call(*jax.tree.unflatten(structure, merged)))

    return functools.partial(jax.jit(jax.value_and_grad(loss)), floats, leaves)


@select_route("compiled")
def _study_milliseconds(feature: Feature, case: Input, plain: float) -> float:
    """Return the time of one replicate, which also draws the arguments."""

    def replicate(key: jax.Array) -> dict[str, jax.Array]:
        return {"total": _total(feature.call(case.rank, *feature.arguments(key, case)))}

    count = int(np.clip(1000 * _STUDY_SECONDS / plain, BATCH, _MAX_REPLICATES))
    result = jt.simulate(replicate, n_replicates=count, seed=0, progress=False)
    return 1000 * result.run_seconds / count
