"""Figures of simulation results."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxtensor.core.validation.labels import align_labels, read_labels
from jaxtensor.core.validation.options import as_probability
from jaxtensor.montecarlo.summary_statistics import compute_wilson_interval
from jaxtensor.plot.axes import add_note, as_axes

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

_STATISTIC_COLUMNS = ("n", "mean", "sd", "mc_error", "low", "high", "n_failed", "n_no_claim")


def normal_histogram(values: Any, *, ax: "Axes | None" = None, **style: Any) -> "Axes":
    """Draw the density of a statistic against the standard normal density.

    Values off the axis or not finite still count in the total, and their number is shown.

    Parameters
    ----------
    values : array_like
        The values of the statistic, in any shape.
    ax : matplotlib.axes.Axes, optional
        The Axes to draw on; by default the current one.
    **style
        Passed to `Axes.stairs`.

    Returns
    -------
    matplotlib.axes.Axes
        The Axes that was drawn on.
    """
    ax = as_axes(ax)
    values = np.ravel(values)
    edges = np.linspace(-4, 6, 41)
    counts = np.histogram(values[np.isfinite(values)], edges)[0]
    density = counts / (max(values.size, 1) * np.diff(edges))
    style = {"fill": True, "alpha": 0.6} | style
    ax.stairs(density, edges, **style)
    grid = np.linspace(edges[0], edges[-1], 201)
    ax.plot(grid, np.exp(-(grid**2) / 2) / math.sqrt(2 * math.pi), color="black", linewidth=1)
    if omitted_count := values.size - counts.sum():
        add_note(ax, f"{omitted_count} off the axis")
    return ax


def coverage(
    summary: "pd.DataFrame", x: str, *, nominal: float | None = 0.95, ax: "Axes | None" = None
) -> "Axes":
    """Draw coverage with its Monte Carlo intervals against the design column `x`.

    Parameters
    ----------
    summary : pandas.DataFrame
        Rows of `Result.summary()`, or of `Result.compute_performance()`, whose "coverage" rows are
        drawn. Each output becomes one line, or one for each level of the other design factors.
    x : str
        The design column for the horizontal axis.
    nominal : float or None
        The nominal coverage, drawn as a dashed line.
    ax : matplotlib.axes.Axes, optional
        The Axes to draw on; by default the current one.

    Returns
    -------
    matplotlib.axes.Axes
        The Axes that was drawn on.
    """
    import pandas as pd

    summary, ax = _as_coverage_rows(summary, x), as_axes(ax)
    labels = summary["output"].astype(str)
    for factor in _find_other_factors(summary, x):
        labels += f", {factor} = " + summary[factor].map(str)
    for label, rows in summary.groupby(labels, sort=False):
        rows = rows.sort_values(x) if pd.api.types.is_numeric_dtype(rows[x]) else rows
        bars = [rows["mean"] - rows["low"], rows["high"] - rows["mean"]]
        levels = rows[x].map(str) if rows[x].dtype == object else rows[x]
        ax.errorbar(levels, rows["mean"], bars, marker="o", capsize=3, label=label)
    _draw_nominal_line(ax, nominal, 1)
    ax.set(xlabel=x, ylabel="coverage")
    ax.legend()
    return ax


def _draw_nominal_line(ax: "Axes", nominal: float | None, scale: float) -> None:
    if nominal is not None:
        height = scale * float(as_probability(nominal, "nominal", 0.95))
        ax.axhline(height, color="black", linewidth=1, linestyle="--")


def _as_coverage_rows(table: Any, x: str) -> "pd.DataFrame":
    """Return rows with the columns `mean`, `low` and `high`, from either kind of table."""
    columns = list(getattr(table, "columns", ()))
    if {"output", "measure", "n", "value"} <= set(columns):
        table = table[table["measure"] == "coverage"]
        if table.empty:
            raise ValueError(
                'summary has no row whose measure is "coverage"; give compute_performance a '
                "standard_error."
            )
        low, high = compute_wilson_interval(table["value"], table["n"].clip(lower=1), 0.95)
        table = table.assign(mean=table["value"], low=low, high=high).drop(columns="value")
    elif not {"output", "mean", "low", "high"} <= set(columns):
        raise TypeError(
            "summary must hold rows of Result.summary() or Result.compute_performance(), not a "
            f"{type(table).__name__} with the columns {columns}."
        )
    if x not in columns:
        raise ValueError(f"x={x!r} is not a column of summary; the columns are {columns}.")
    return table.reset_index(drop=True)


def _find_other_factors(summary: "pd.DataFrame", x: str) -> list[str]:
    """Return the design columns that distinguish rows with equal output and `x`."""
    text, columns = summary.map(str), ["output", x]
    for name in summary.columns.difference([*_STATISTIC_COLUMNS, *columns], sort=False):
        if text.duplicated([*columns, name]).sum() < text.duplicated(columns).sum():
            columns.append(name)
    return columns[2:]


def normal_qq(values: Any, *, ax: "Axes | None" = None, **style: Any) -> "Axes":
    """Draw the sorted values of a statistic against standard normal quantiles.

    The band holds each point with probability 95%. Infinite values keep their rank, and the number
    of those and of NaNs is shown.

    Parameters
    ----------
    values : array_like
        The values of the statistic, in any shape.
    ax : matplotlib.axes.Axes, optional
        The Axes to draw on; by default the current one.
    **style
        Passed to `Axes.plot`.

    Returns
    -------
    matplotlib.axes.Axes
        The Axes that was drawn on.
    """
    from scipy.special import betaincinv, ndtri

    ax, values = as_axes(ax), np.ravel(values).astype(float)
    ordered = np.sort(values[~np.isnan(values)])
    ranks = np.arange(1, len(ordered) + 1)
    low, middle, high = (ndtri(betaincinv(ranks, ranks[::-1], p)) for p in (0.025, 0.5, 0.975))
    ax.fill_between(middle, low, high, color="0.85")
    ax.plot(middle, middle, color="black", linewidth=1)
    style = {"marker": ".", "linestyle": "none"} | style
    ax.plot(middle, ordered, **style)
    ax.set(xlabel="normal quantile", ylabel="observed quantile")
    if omitted_count := np.sum(~np.isfinite(values)):
        add_note(ax, f"{omitted_count} not finite", "left")
    return ax


def zip_intervals(
    low: Any, high: Any, truth: Any, *, nominal: float | None = 0.95, ax: "Axes | None" = None
) -> "Axes":
    """Draw one interval per replicate, less its truth, with the furthest misses at the top.

    Intervals of the right width stop covering at the nominal line. This is the zip plot of Morris,
    White and Crowther (2019). Infinite and NaN intervals are left out, and their number is shown.

    Parameters
    ----------
    low, high : array_like
        The interval bounds, one per replicate, of equal shape.
    truth : array_like
        The true value: a scalar, or an array of that shape.
    nominal : float or None
        The nominal coverage, drawn as a dashed line.
    ax : matplotlib.axes.Axes, optional
        The Axes to draw on; by default the current one.

    Returns
    -------
    matplotlib.axes.Axes
        The Axes that was drawn on.
    """
    reference = low if read_labels(low) else high
    high, truth = align_labels(high, reference, "high"), align_labels(truth, reference, "truth")
    if np.shape(high) != np.shape(low) or (np.ndim(truth) and np.shape(truth) != np.shape(low)):
        raise ValueError(
            f"low, high and truth have shapes {np.shape(low)}, {np.shape(high)} and "
            f"{np.shape(truth)}; they need one shape, or truth one number."
        )
    ax, bounds = as_axes(ax), (np.stack([low, high]) - np.asarray(truth, float)).reshape(2, -1)
    finite = np.isfinite(bounds).all(axis=0)
    low, high = bounds[:, finite]
    order = np.argsort(np.arctan2(np.abs(low + high), high - low))
    low, high, centiles = low[order], high[order], 100 * np.arange(1, len(low) + 1) / len(low)
    covers = (low <= 0) & (high >= 0)
    for rows, color, verb in (covers, "C0", "cover"), (~covers, "C3", "miss"):
        label = f"{rows.sum() / max(len(low), 1):.1%} {verb}"
        ax.hlines(centiles[rows], low[rows], high[rows], color, linewidth=0.7, label=label)
    ax.axvline(0, color="black", linewidth=1)
    _draw_nominal_line(ax, nominal, 100)
    ax.set(xlabel="interval less the truth", ylabel="centile of the error over the width")
    ax.legend(loc="lower right", title=None if finite.all() else f"{np.sum(~finite)} not finite")
    return ax
