"""The executable cache is bounded, and only small eager calls skip XLA's optimisations."""

import gc
import re
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxtensor as jt
from jaxtensor.core import executables
from jaxtensor.core.executables import MAX_SMALL_ENTRIES, quick_jit

SMALL, LARGE = np.ones(MAX_SMALL_ENTRIES, np.float32), np.ones(MAX_SMALL_ENTRIES + 1, np.float32)
CALLS = {
    "plain": lambda f: f(SMALL),
    "large": lambda f: f(LARGE),
    "jit": lambda f: jax.jit(f)(SMALL),
    "jit of a constant": lambda f: jax.jit(lambda: f(SMALL))(),
    "loop over a constant": lambda f: jax.lax.map(lambda _: f(SMALL), jnp.ones(1))[0],
    "vmap": lambda f: jax.vmap(f)(SMALL[None])[0],
    "jvp": lambda f: jax.jvp(f, (SMALL,), (SMALL,))[0],
}


@pytest.mark.parametrize("call_type", CALLS)
def test_only_small_eager_cpu_calls_skip_optimization(call_type, monkeypatch):
    jit, optimized_calls = executables.jit, []

    def jit_recording_calls(function, **options):
        jitted = jit(function, **options)
        if "compiler_options" in options:
            return jitted
        return lambda values: optimized_calls.append(1) or jitted(values)

    monkeypatch.setattr(executables, "jit", jit_recording_calls)
    function = quick_jit()(lambda values: 2 * values[0])
    assert CALLS[call_type](function) == 2
    assert bool(optimized_calls) == (call_type != "plain" or jax.default_backend() != "cpu")


@pytest.mark.integration
@pytest.mark.optimized
def test_optimized_and_unoptimized_results_match():
    truth = jt.random.tucker(jax.random.key(0), (9, 8, 7), 2, 30.0)
    fit = jt.hooi(jt.random.observe(jax.random.key(1), truth), 2)

    def compute_radius():
        return jt.infer_tucker(fit, noise="iid").subspace(0).radius()

    assert np.isfinite(compute_radius())
    np.testing.assert_allclose(compute_radius(), jax.jit(compute_radius)(), rtol=1e-5)


def count_mappings():
    gc.collect()
    return Path("/proc/self/maps").read_bytes().count(b"\n")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_executables_are_bounded_and_user_caches_are_kept(monkeypatch):
    monkeypatch.setattr(executables, "MAX_CACHED_OPERATIONS", 150)
    traces = []
    user_function = jax.jit(lambda value: traces.append(1) or value + 1)
    user_function(1.0)
    executables.release_executables()
    counts = [count_mappings()]
    for size in range(5, 13):
        jt.hosvd(np.random.default_rng(0).normal(size=(size, 4)), 2)
        counts.append(count_mappings())
    steps = np.diff(counts)
    assert (
        steps.min() < 0 and counts[-1] - counts[1] < steps[1:].clip(min=0).sum() / 2 + steps.max()
    )
    user_function(1.0)
    assert len(traces) == 1


def test_library_uses_no_unbounded_jit():
    root = Path(jt.__file__).parent
    users = [p.name for p in root.rglob("*.py") if re.search(r"@(\S*\()?jax\.jit", p.read_text())]
    assert users == ["program.py"]
