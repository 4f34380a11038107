"""Time first calls in new processes: python -m benchmarks.first_calls [JOB ...] [--baseline DIR]

Times are CPU seconds of the whole process, imports included, and then wall seconds.
"""

import argparse
import functools
import resource
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.harness import describe_machine, in_processes


def run_example() -> None:
    """Run the README's example."""
    import jax

    import jaxtensor as jt

    truth_key, noise_key = jax.random.split(jax.random.key(0))
    truth = jt.random.tucker(truth_key, shape=(40, 30, 20), rank=(3, 2, 2), strength=40.0)
    tensor = jt.random.observe(noise_key, truth, sigma=1.0)
    inference = jt.infer_tucker(jt.hooi(tensor, rank=(3, 2, 2)), tensor, noise="iid")
    str(inference.summary()), bool(inference.subspace(0).contains(truth.factors[0]))


def run_analysis(shape: tuple[int, ...], rank: int = 3) -> None:
    """Fit non-negative masked CP at four ranks, Tucker and a regression, with their summaries."""
    import jaxtensor as jt

    rng = np.random.default_rng(shape)
    signal = np.einsum("ir,jr,kr->ijk", *(rng.gamma(1.0, size=(size, rank)) for size in shape))
    tensor, mask = signal + 0.5 * rng.normal(size=shape), rng.random(shape) > 0.15
    fits = {k: jt.fit_cp(tensor, k, mask=mask, nonnegative=True) for k in range(1, 5)}
    str(jt.infer_cp(fits[rank], tensor, noise=jt.IndependentSlices(0)).summary())
    str(jt.infer_tucker(jt.hooi(tensor, rank), tensor, noise="iid").summary())
    samples = rng.normal(size=(8 * shape[0], *shape[1:]))
    coefficient = rng.normal(size=(shape[1], 2)) @ rng.normal(size=(2, shape[2]))
    responses = np.tensordot(samples, coefficient) + rng.normal(size=len(samples))
    fit = jt.tucker_regression(samples, responses, 2)
    str(jt.infer_regression(fit, samples, responses, noise="iid").summary())


def replicate(key: Any, size: int, strength: float) -> dict[str, Any]:
    """Draw a tensor, fit it, run the residual tests and check a region."""
    import jax

    import jaxtensor as jt

    truth_key, noise_key = jax.random.split(key)
    truth = jt.random.tucker(truth_key, (size, size + 1, size - 1), 2, strength * size)
    tensor = jt.random.observe(noise_key, truth)
    inference = jt.infer_tucker(jt.hooi(tensor, 2), tensor, noise="iid")
    covers = inference.subspace(0).contains(truth.factors[0])
    return {"covers": covers, "claim": inference.checks.passed}


def run_study(sizes: list[int], n_replicates: int) -> None:
    """Simulate two strengths at each size."""
    import jaxtensor as jt

    design = jt.montecarlo.build_design(size=sizes, strength=[2.0, 4.0])
    jt.simulate(replicate, design, n_replicates=n_replicates, seed=0, progress=False)


JOBS: dict[str, Callable[[], None]] = {
    "example": run_example,
    "analysis": functools.partial(run_analysis, (68, 17, 24)),
    "short-study": functools.partial(run_study, [10, 13, 18], 250),
    "long-study": functools.partial(run_study, [24, 28], 1500),
}


def time_job(name: str, checkout: Path | None) -> dict[str, float]:
    """Run a job with the jaxtensor package in `checkout`, or with this one."""
    if checkout:
        sys.path.insert(0, str(checkout))
    started, cpu_started = time.perf_counter(), time.process_time()
    JOBS[name]()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {
        "CPU s": time.process_time() - cpu_started,
        "wall s": time.perf_counter() - started,
        "peak MB": peak / (2**20 if sys.platform == "darwin" else 2**10),
    }


def main() -> None:
    """Print a row for each job."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(JOBS), help=", ".join(JOBS))
    parser.add_argument("--baseline", type=Path, help="a checkout of another commit")
    options = parser.parse_args()
    print(in_processes(describe_machine, [()])[0])
    checkouts = {"": None} | ({" (baseline)": options.baseline} if options.baseline else {})
    rows = {
        name + suffix: in_processes(time_job, [(name, checkout)])[0]
        for name in options.jobs
        for suffix, checkout in checkouts.items()
    }
    print(pd.DataFrame(rows).T.to_string(float_format="{:.1f}".format))


if __name__ == "__main__":
    main()
