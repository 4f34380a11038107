"""Time the steps around a fit at two sizes: python -m benchmarks.workflow

The large input has ten times the entries. Times are milliseconds for one problem.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import jaxtensor as jt
from benchmarks.timing import interleaved, seconds

BATCH = 4
KEY = jax.random.key(0)


def list_jobs(scale: int) -> Iterator[tuple[str, Callable, tuple, bool]]:
    """Yield each job's name, function and arguments, and whether JAX can transform it."""
    rng = np.random.default_rng(0)
    shape = 70 * scale, 33, 26
    tensor = np.asarray(jt.random.observe(KEY, jt.random.tucker(KEY, shape, 2, 200.0)))
    mask, fit = rng.random(shape) < 0.8, jt.hooi(tensor, 2)

    def standardize(tensor: Any, mask: Any) -> Any:
        return jt.standardize(tensor, center=0, scale=2, mask=mask)[0]

    def draw_scores(fit: jt.Fit) -> None:
        jt.plot.scores(fit, 0, ax=Figure().add_subplot()).figure.draw_without_rendering()

    yield "standardize, masked", standardize, (tensor, mask), True
    yield "explained_variance_ratio", lambda fit: fit.explained_variance_ratio, (fit,), True
    yield "to_xarray, from_xarray", lambda fit: jt.Fit.from_xarray(fit.to_xarray()), (fit,), False
    yield "plot.scores", draw_scores, (fit,), False

    truth = jt.random.tucker(KEY, (24 * scale, 31), 1, 1.0)
    data = tuple(map(np.asarray, jt.random.regression(KEY, truth, 70, correlation=0.8)))
    ridges = np.array([30.0, 100, 300]) * scale
    fit_ridge = functools.partial(jt.tucker_regression, rank=1, ridge=ridges[1])
    validate = functools.partial(jt.cross_validate_regression, ranks=[1], ridges=ridges, key=KEY)
    yield "tucker_regression, ridge", fit_ridge, data, True
    yield "cross_validate_regression", validate, data, True


def time_job(function: Callable, arguments: tuple, is_transformable: bool) -> dict[str, float]:
    """Return the seconds of the first call, and the milliseconds of each interface."""
    row = {"first s": seconds(functools.partial(function, *arguments))}
    calls = {"plain": (function, arguments, 1)}
    if is_transformable:
        batch = jax.device_put(jax.tree.map(lambda leaf: np.stack([leaf] * BATCH), arguments))
        calls["jit"] = jax.jit(function), jax.device_put(arguments), 1
        calls["vmap"] = jax.jit(jax.vmap(function)), batch, BATCH
    for name, (call, inputs, count) in calls.items():
        jax.block_until_ready(call(*inputs))
        row[name] = interleaved([functools.partial(call, *inputs)], 0.2)[0] / count
    return row


def main() -> None:
    """Print one row for each job and size."""
    rows = {
        (name, size): time_job(*job)
        for size, scale in (("small", 1), ("large", 10))
        for name, *job in list_jobs(scale)
    }
    print(pd.DataFrame(rows).T.sort_index().to_string(float_format="{:.3g}".format, na_rep=""))


if __name__ == "__main__":
    main()
