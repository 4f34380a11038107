"""Timing that gives each library its best use of the machine."""

import importlib.metadata
import importlib.util
import multiprocessing
import os
import resource
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any
from unittest import mock

import numpy as np
import pandas as pd
import psutil

THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
NumpyReplicate = Callable[[np.random.Generator, int], Any]


def in_processes(function: Callable, calls: Sequence[tuple], threads: int | None = None) -> list:
    """Run each call in a fresh process of its own, all at once."""
    limits = dict.fromkeys(THREAD_VARIABLES, str(threads)) if threads else {}
    context = multiprocessing.get_context("spawn")
    with mock.patch.dict(os.environ, limits), ProcessPoolExecutor(len(calls), context) as pool:
        futures = [pool.submit(function, *arguments) for arguments in calls]
        return [future.result() for future in futures]


def describe_machine() -> str:
    """Return JAX's device, the number of cores, and the versions of the libraries."""
    import jax

    names = [
        n for n in ("jax", "numpy", "tensorly", "pyttb", "torch") if importlib.util.find_spec(n)
    ]
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in names)
    return f"{jax.devices()[0].device_kind}, {psutil.cpu_count()} cores; {versions}"


def take_turns(timers: Mapping[str, Callable[[], dict]], n_rounds: int = 3) -> pd.DataFrame:
    """Return a row for each timer: its median milliseconds, and the rest from its first round.

    Taking turns keeps a drift in the machine's speed out of the ratios.
    """
    rounds = [{name: timer() for name, timer in timers.items()} for _ in range(n_rounds)]
    table = pd.DataFrame(rounds[0]).T
    times = np.array([[turn[name]["ms"] for turn in rounds] for name in timers])
    table["ms"], table["least"], table["most"] = np.median(times, 1), times.min(1), times.max(1)
    return table


def time_peer(
    replicate: NumpyReplicate, size: int, seconds: float, on_accelerator: bool = False
) -> dict[str, Any]:
    """Time a peer as one threaded process and as one process per core, and keep the better."""
    cores, rates = psutil.cpu_count(), {}
    for count in {1} if on_accelerator else {1, cores}:
        calls = [(replicate, size, seconds, seed) for seed in range(count)]
        rates[count] = sum(in_processes(_rate, calls, cores // count))
    best = max(rates, key=rates.get)
    return {"ms": 1000 / rates[best], "processes": best}


def _rate(replicate: NumpyReplicate, size: int, seconds: float, seed: int) -> float:
    """Return one process's replicates per second, after a warm-up."""
    rng = np.random.Generator(np.random.SFC64(seed))
    replicate(rng, size)
    for length in seconds / 2, 2 * seconds:
        count, started = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - started) < length:
            replicate(rng, size)
            count += 1
    return count / elapsed


def time_jaxtensor(replicate: Callable, size: int, seconds: float) -> dict[str, Any]:
    """Time `simulate` with its default settings, in a process of its own."""
    return in_processes(_simulate, [(replicate, size, seconds)])[0]


def _simulate(replicate: Callable, size: int, seconds: float) -> dict[str, Any]:
    import jax

    import jaxtensor as jt
    from jaxtensor.core.executables import select_route

    @select_route("compiled")
    def run(count: int, seed: int) -> Any:
        return jt.simulate(replicate, {"size": size}, n_replicates=count, seed=seed, progress=False)

    n_trial = max(8, 2**26 // size**3) * (1 if jax.default_backend() == "cpu" else 64)
    trial = run(n_trial, 0)
    count = max(n_trial, round(n_trial * 2 * seconds / trial.run_seconds))
    taken = run(count, 1).run_seconds
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {
        "ms": 1000 * taken / count,
        "processes": 1,
        "compile s": trial.compile_seconds,
        "peak MB": peak / (2**20 if sys.platform == "darwin" else 2**10),
    }
