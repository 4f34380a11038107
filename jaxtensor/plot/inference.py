"""Figures of one fit and its inference."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxtensor.core.fit import Fit
from jaxtensor.core.validation.arrays import as_model, require_finite
from jaxtensor.core.validation.labels import (
    align_labels,
    format_mode,
    resolve_mode,
)
from jaxtensor.core.validation.options import as_integer
from jaxtensor.inference.common import arguments
from jaxtensor.inference.common.calibration import count_residual_df
from jaxtensor.inference.residuals.noise_tests import REJECTION_LEVEL, ResidualChecks
from jaxtensor.plot.axes import (
    add_legend_above_data,
    as_axes,
    label_slices,
    use_log_scale,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# With more slices than this, a line has no markers, and points are small.
_MAX_MARKERS = 30
_DENSE_POINT_STYLE = {"markersize": 2, "elinewidth": 0.5}
# The bars of the checks stop at these multiples of their limits.
_BAR_RANGE = 0.1, 10.0


def loadings(
    inference: Any,
    mode: int | str,
    component: int | None = None,
    *,
    confidence_level: float = 0.95,
    ax: "Axes | None" = None,
    **options: Any,
) -> "Axes":
    """Draw `inference.loadings(mode, **options)` with its intervals: one component, or all.

    Numeric and time labels give a line with a band. Other labels, or none, give points with bars.

    Parameters
    ----------
    inference
        A Tucker or CP inference. A fit or a model gives its factor, without intervals.
    mode : int or str
        The mode, by its index or its name.
    component : int, optional
        The column to draw; by default all.
    confidence_level : float
        The level of the intervals.
    ax : matplotlib.axes.Axes, optional
        The Axes to draw on; by default the current one.
    **options
        Passed to `inference.loadings`.

    Returns
    -------
    matplotlib.axes.Axes
        The Axes that was drawn on.
    """
    if has_intervals := hasattr(inference, "loadings"):
        estimate = inference.loadings(mode, **options)
        values, (low, high) = estimate.value, estimate.confidence_interval(confidence_level)
    elif options:
        raise TypeError(f"{next(iter(options))}= needs an inference, not a fit or a model.")
    else:
        factors, names = as_model(inference, "fit").factors, getattr(inference, "mode_names", None)
        values = low = high = factors[resolve_mode(mode, len(factors), names)]
    size, rank = values.shape
    if component is not None and as_integer(component, "component", -rank) >= rank:
        raise ValueError(f"component {component} does not exist; there are {rank}.")
    components = range(rank) if component is None else [component % rank]
    ax, x, is_scale = _label_axes(inference, mode, ax)
    rows = np.argsort(x)
    for position, k in enumerate(components):
        value, bounds = np.asarray(values)[:, k], np.stack([low, high])[:, :, k]
        is_finite = np.isfinite(bounds).all()
        style: Any = {
            "color": f"C{k}",
            "label": f"component {k}" + ("" if is_finite else ": no claim"),
        }
        bounds = bounds if is_finite else np.stack([value, value])
        if is_scale:
            marker = "o" if size <= _MAX_MARKERS else ""
            ax.plot(x[rows], value[rows], marker=marker, markersize=3.5, **style)
            ax.fill_between(x[rows], *bounds[:, rows], color=f"C{k}", alpha=0.3, linewidth=0)
        else:
            shift = (position - (len(components) - 1) / 2) / (2 * len(components))
            style |= {"markersize": 3.5} if size <= _MAX_MARKERS else _DENSE_POINT_STYLE
            ax.errorbar(x + shift, value, np.abs(bounds - value), fmt="o", **style)
    ax.axhline(0, color="black", linewidth=0.6)
    interval = f", with {100 * confidence_level:g}% interval" if has_intervals else ""
    ax.set_ylabel(f"loading{interval}")
    add_legend_above_data(ax)
    return ax


def scree(
    fit: Any, tensor: Any, mode: int | str, *, n_values: int = 20, ax: "Axes | None" = None
) -> "Axes":
    """Draw the leading singular values of one unfolding, and the largest that iid noise gives.

    That edge is sigma (sqrt(rows) + sqrt(columns)), with sigma from the residual of `fit`.

    Parameters
    ----------
    fit
        A fit, or a Tucker or CP model.
    tensor : array_like
        The complete data, of the model's shape.
    mode : int or str
        The mode, by its index or its name.
    n_values : int
        The maximum number of singular values to draw.
    ax : matplotlib.axes.Axes, optional
        The Axes to draw on; by default the current one.

    Returns
    -------
    matplotlib.axes.Axes
        The Axes that was drawn on.
    """
    model, own_fit = as_model(fit, "fit"), fit if isinstance(fit, Fit) else None
    tensor = align_labels(tensor, fit, "tensor")
    data, observed = arguments.as_observed(own_fit, tensor, None, model.shape)
    if observed is not None:
        raise ValueError(
            "a tensor with missing entries has no singular values. Compare ranks by "
            "checks.residuals.gap under noise=jt.IndependentSlices(axis)."
        )
    require_finite(data, "tensor")
    names = arguments.get_result_labels(own_fit, tensor)["mode_names"]
    mode, ranks = resolve_mode(mode, data.ndim, names), [min(f.shape) for f in model.factors]
    full = np.asarray(data, float)
    matrix = np.moveaxis(full, mode, 0).reshape(full.shape[mode], -1)
    values = np.linalg.svdvals(matrix)[: as_integer(n_values, "n_values", 1)]
    df = max(count_residual_df(full.shape, ranks), 1)
    sigma = np.linalg.norm(full - np.asarray(model.to_tensor())) / math.sqrt(df)

    ax, x, rank = as_axes(ax), np.arange(1, len(values) + 1), ranks[mode]
    ax.plot(x[:rank], values[:rank], "o", color="C0", label="kept")
    ax.plot(x[rank:], values[rank:], "o", color="C0", markerfacecolor="none", label="dropped")
    edge = sigma * sum(map(math.sqrt, matrix.shape))
    ax.axhline(edge, color="black", linewidth=1, linestyle="--", label="edge of iid noise")
    if values[-1] > 0:
        use_log_scale(ax, "y")
    ax.set_ylabel("singular value")
    ax.set_xlabel(f"rank in {format_mode(mode, names)}", parse_math=False)
    ax.locator_params(axis="x", integer=True)
    ax.legend()
    return ax


def residual_checks(inference: Any, *, ax: "Axes | None" = None) -> "Axes":
    """Draw the tests of iid noise, and any other that rejects, as multiples of their limits.

    Parameters
    ----------
    inference
        A result of `infer_tucker` or `infer_cp` that was given the tensor.
    ax : matplotlib.axes.Axes, optional
        The Axes to draw on; by default the current one.

    Returns
    -------
    matplotlib.axes.Axes
        The Axes that was drawn on.
    """
    checks, ax = _get_residual_checks(inference), as_axes(ax)
    bars = {}
    for title, name in ("noise edge", "edge"), ("neighbours", "correlation"):
        values, limits = checks.tests[name].statistic, checks.tests[name].limit
        for mode in np.flatnonzero(np.isfinite(limits)).tolist():
            label = f"{title}, {format_mode(mode, inference.mode_names)}: {values[mode]:.2f}"
            bars[label] = float(abs(values[mode]) / limits[mode])
    names = inference.mode_names
    for name, test in inference.checks.tests.items():
        if name not in checks.tests and test.rejected:
            worst = int(np.argmax(abs(test.statistic) / test.limit))
            mode_label = f", {format_mode(worst, names)}" if len(test.limit) > 1 else ""
            label = f"{name.replace('_', ' ')}{mode_label}: {test.statistic[worst]:.3g}"
            bars[label] = float(test.statistic[worst] / test.limit[worst])
    pvalue = max(float(checks.variance_pvalue), 1e-30)
    label = f"slice variances: p {'=' if pvalue > 1e-30 else '<'} {pvalue:.1g}"
    # Unequal variances reject only if they are both significant and large.
    variance_test = checks.tests["slice_variances"]
    excess = float(variance_test.statistic[0] / variance_test.limit[0]) or np.inf
    bars[label] = min(math.log(pvalue) / math.log(REJECTION_LEVEL), excess)

    lengths, start = np.clip(list(bars.values()), *_BAR_RANGE), _BAR_RANGE[0]
    ax.barh(range(len(bars)), lengths - start, left=start, color=np.where(lengths > 1, "C3", "C0"))
    ax.set_yticks(range(len(bars)), list(bars), parse_math=False)
    ax.axvline(1, color="black", linewidth=1, linestyle="--")
    ax.set(xlim=_BAR_RANGE, ylim=(len(bars) - 0.4, -0.6))
    use_log_scale(ax, "x")
    ax.set_xlabel("statistic over its limit for iid noise")
    return ax


def slice_variances(inference: Any, mode: int | str, *, ax: "Axes | None" = None) -> "Axes":
    """Draw each slice's residual variance, and the band that holds 95% under iid Gaussian noise.

    Parameters
    ----------
    inference
        A result of `infer_tucker` or `infer_cp` that was given the tensor.
    mode : int or str
        The mode, by its index or its name.
    ax : matplotlib.axes.Axes, optional
        The Axes to draw on; by default the current one.

    Returns
    -------
    matplotlib.axes.Axes
        The Axes that was drawn on.
    """
    from scipy.special import chdtri

    checks = _get_residual_checks(inference)
    ax, x, _ = _label_axes(inference, mode, ax)
    mode = resolve_mode(mode, len(checks.slice_df), inference.mode_names)
    df = np.maximum(np.asarray(checks.slice_df[mode], float), 1)
    low, high = (chdtri(df, tail) / df for tail in (0.975, 0.025))
    ratios = np.asarray(checks.slice_variances[mode])
    rows = np.argsort(x)
    ax.fill_between(x[rows], low[rows], high[rows], color="0.85", step="mid", label="iid noise")
    ax.plot(x, ratios, "o", markersize=3.5, label="slices")
    use_log_scale(ax, "y")
    ax.set_ylabel("variance over that of all entries")
    if n_exact := np.sum(ratios == 0):
        ax.plot([], [], " ", label=f"{n_exact} without noise")
    add_legend_above_data(ax)
    return ax


def _label_axes(
    inference: Any, mode: int | str, ax: "Axes | None"
) -> tuple["Axes", np.ndarray, bool]:
    ax, shape = as_axes(ax), as_model(inference, "fit").shape
    names, coordinates = (getattr(inference, key, None) for key in ("mode_names", "coordinates"))
    mode = resolve_mode(mode, len(shape), names)
    labels = coordinates and coordinates[mode]
    return ax, *label_slices(ax, format_mode(mode, names), labels, shape[mode])


def _get_residual_checks(inference: Any) -> ResidualChecks:
    arguments.require_unbatched(inference.sigma)
    if getattr(inference.checks, "residuals", None) is None:
        raise ValueError(
            "this inference saw no residuals: give infer_tucker or infer_cp the tensor."
        )
    return inference.checks.residuals
