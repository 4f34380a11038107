"""Time the headline job beside other libraries: python -m benchmarks.headline

One replicate draws a rank-(3,3,3) truth with smallest singular value p^0.9 and a p^3 Gaussian
tensor, fits it from a spectral start, and computes the first mode's subspace statistic.

"end to end ms" is the wall time of a whole second `simulate` call, for each replicate. That call
has another seed and replicate count than the first, and includes tracing and any compilation.
"""

import argparse
import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from benchmarks import peers
from benchmarks.harness import describe_machine, in_processes, take_turns, time_jaxtensor, time_peer
from benchmarks.peers import EXPONENT, PEERS, RANK, Size

BASELINE = "tuned NumPy"
# Tensor entries of an end-to-end study: 6,250 replicates at p = 20, and the minimum at p = 200.
_STUDY_ENTRIES, _MIN_STUDY_REPLICATES = 50_000_000, 24


def replicate(key: Any, size: Size, regions: bool) -> dict[str, Any]:
    """Run the job in jaxtensor, and optionally the calibrated regions too."""
    import jax

    import jaxtensor as jt

    truth_key, noise_key = jax.random.split(key)
    shape = peers.as_shape(size)
    truth = jt.random.tucker(truth_key, shape, RANK, max(shape) ** EXPONENT)
    fit = jt.hooi(jt.random.observe(noise_key, truth), RANK)
    error = jt.subspace_distance(fit.model.factors[0], truth.factors[0])
    outputs = {"statistic": peers.statistic(error, truth.singular_values()[0], shape[0])}
    if regions:
        outputs["covers"] = (
            jt.infer_tucker(fit, noise="iid", check_residual=False).subspaces().contains(truth)
        )
    return outputs


def accuracy(name: str, size: int) -> float:
    """Return the mean distance to the float64 optimum, over the optimum's distance to the truth.

    Every library fits the same tensors.
    """
    import jax

    import jaxtensor as jt

    rng, ratios = np.random.default_rng(size), []
    for _ in range(max(2, 400 // size)):
        tensor, truth, _ = peers.draw(rng, size, np.float32)
        with jax.enable_x64(True):
            exact = jt.hooi(tensor.astype(np.float64), RANK, update="parallel")
            optimum = np.asarray(exact.model.factors[0])
        if name in PEERS:
            estimate = PEERS[name].fit(tensor.astype(PEERS[name].dtype))
        else:
            estimate = np.asarray(jt.hooi(tensor, RANK).model.factors[0])
        ratios.append(peers.distance(estimate, optimum) / peers.distance(optimum, truth))
    return float(np.mean(ratios))


def time_second_call(job: Callable, size: int) -> float:
    """Return the milliseconds for each replicate of a `simulate` call that follows a pilot."""
    import jaxtensor as jt

    n_replicates = max(_STUDY_ENTRIES // size**3, _MIN_STUDY_REPLICATES)
    simulate = functools.partial(jt.simulate, job, {"size": size}, progress=False)
    simulate(n_replicates=n_replicates * 2 // 3, seed=0)
    started = time.perf_counter()
    simulate(n_replicates=n_replicates, seed=1)
    return 1000 * (time.perf_counter() - started) / n_replicates


def compare(size: int, seconds: float, n_rounds: int, names: Sequence[str]) -> pd.DataFrame:
    """Return one row per library at one size."""
    timers, end_to_end = {}, {}
    for name in names:
        job = functools.partial(peers.replicate, PEERS[name])
        timers[name] = functools.partial(time_peer, job, size, seconds, PEERS[name].on_accelerator)
    for name, regions in ("jaxtensor", False), ("jaxtensor, with calibrated regions", True):
        job = functools.partial(replicate, regions=regions)
        timers[name] = functools.partial(time_jaxtensor, job, size, seconds)
        end_to_end[name] = in_processes(time_second_call, [(job, size)])[0]
    table = take_turns(timers, n_rounds)
    fastest = table["ms"][[name for name in names if name != BASELINE]].min()
    table.insert(1, "x fastest peer", fastest / table["ms"])
    table.insert(2, "error", [in_processes(accuracy, [(name, size)])[0] for name in table.index])
    table.insert(2, "end to end ms", pd.Series(end_to_end))
    table.insert(3, "x end to end", fastest / table["end to end ms"])
    return table


def main() -> None:
    """Print a table for each size."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[20, 50, 200])
    parser.add_argument("--seconds", type=float, default=1.5, help="length of a timed round")
    parser.add_argument("--torch", action="store_true", help="time PyTorch even without a GPU")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    print(machine := in_processes(describe_machine, [()])[0])
    with_torch = options.torch or not machine.startswith("cpu")
    requested = [name for name, peer in PEERS.items() if with_torch or not peer.on_accelerator]
    names = [name for name in requested if PEERS[name].installed]
    if absent := [name for name in requested if name not in names]:
        print(f"Not installed: {'; '.join(absent)}")
    for size in options.sizes:
        table = compare(size, options.seconds, options.rounds, names)
        print(f"\np = {size}\n{table.to_string(float_format='{:.3g}'.format, na_rep='')}")


if __name__ == "__main__":
    main()
