"""Time outside the compiled code, and device memory: python -m benchmarks.overhead."""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import pandas as pd
from jax import Array

import jaxtensor as jt
from jaxtensor.montecarlo.program import Program


def tucker(key: Array) -> dict[str, Array]:
    """Fit a rank-one 6 x 6 x 6 tensor."""
    truth_key, noise_key = jax.random.split(key)
    truth = jt.random.tucker(truth_key, (6, 6, 6), 1, 20.0)
    fit = jt.hooi(jt.random.observe(noise_key, truth), 1)
    error = jt.subspace_distance(fit.model.factors[0], truth.factors[0])
    return {"error": error, "rss": fit.rss, "failed": ~fit.info.converged}


def moments(key: Array) -> dict[str, Array]:
    """Summarise 100 normals, which is about the least that a replicate can do."""
    draws = jax.random.normal(key, (100,))
    return {"mean": draws.mean(), "sd": draws.std(), "large": draws.max() > 3}


def measure(replicate: Callable, n_replicates: int, out: Path | None) -> dict[str, float]:
    """Run once, and time every call of the compiled program until its outputs are ready."""
    inside, programs, compile_program = [], [], Program.compile

    def compile_timed(program: Program) -> None:
        compile_program(program)
        if program not in programs:
            programs.append(program)
            compiled = program._compiled

            def timed(*arguments: Any) -> Any:
                started = time.perf_counter()
                outputs = jax.block_until_ready(compiled(*arguments))
                inside.append(time.perf_counter() - started)
                return outputs

            program._compiled = timed

    options = {"n_replicates": n_replicates, "seed": 0, "out": out, "progress": False}
    with mock.patch.object(Program, "compile", compile_timed):
        result = jt.simulate(replicate, **options)
    (program,) = programs
    row = {
        "run s": result.run_seconds,
        "outside %": 100 * (1 - sum(inside) / (program.n_workers * result.run_seconds)),
        "device MB": program.n_workers * program.call_bytes / 1e6,
    }
    if out:
        row["files"] = len(list(out.iterdir()))
        row["resume s"] = jt.simulate(replicate, **options).run_seconds
    return row


def main() -> None:
    """Print the median of three runs for each replicate, with and without `out`."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicates", type=int, default=10**6)
    parser.add_argument("--rounds", type=int, default=3)
    options, rows = parser.parse_args(), []
    for replicate in tucker, moments:
        for stored in (False, True) * options.rounds:
            with tempfile.TemporaryDirectory() as directory:
                row = measure(replicate, options.replicates, Path(directory) if stored else None)
            rows.append({"replicate": replicate.__name__, "out": stored} | row)
    print(pd.DataFrame(rows).groupby(["replicate", "out"]).median().round(2).to_string())


if __name__ == "__main__":
    main()
