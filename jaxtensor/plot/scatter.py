"""The scatter plot of one mode's scores."""

from typing import TYPE_CHECKING, Any

import numpy as np

from jaxtensor.core.validation.arrays import as_model
from jaxtensor.core.validation.labels import (
    find_sample_order,
    format_mode,
    get_sample_labels,
    get_slice_labels,
    resolve_mode,
)
from jaxtensor.inference.common.arguments import require_component
from jaxtensor.plot.axes import add_note, as_axes, format_label

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_DEFAULT_LABELS = 30
# Matplotlib's default cycle has ten colours, so further categories change the marker.
_COLOR_COUNT, _MARKERS = 10, "os^D"


def scores(
    fit: Any,
    mode: int | str,
    components: tuple[int, int] = (0, 1),
    *,
    color: Any = None,
    labels: bool | None = None,
    confidence_level: float = 0.95,
    ax: "Axes | None" = None,
) -> "Axes":
    """Draw each slice of a mode as a point: its row of the factor, in two components.

    Parameters
    ----------
    fit
        A fit, a model or an inference. An inference adds the intervals of `loadings(mode)`, except
        for the units of `IndependentSlices`, which have none.
    mode : int or str
        The mode, by its index or its name.
    components : pair of int
        The components on the x and y axes.
    color : array_like, shape (dimension,), optional
        One value per slice, such as the coordinate `data["severity"]`, which is aligned by its
        labels. Floats, and integers with over ten values, get a colour bar; others a legend.
    labels : bool, optional
        Whether to write each slice's label beside it; by default, for up to 30 slices.
    confidence_level : float
        The level of the intervals.
    ax : matplotlib.axes.Axes, optional
        The Axes to draw on; by default the current one.

    Returns
    -------
    matplotlib.axes.Axes
        The Axes that was drawn on.
    """
    factors = as_model(fit, "fit").factors
    names, coordinates = (getattr(fit, key, None) for key in ("mode_names", "coordinates"))
    mode = resolve_mode(mode, len(factors), names)
    size, rank = factors[mode].shape
    if np.shape(components) != (2,):
        raise ValueError(f"components must be a pair of indices, not {components!r}.")
    for component in components:
        require_component(component, rank)
    known_labels = coordinates and coordinates[mode]
    colors = None if color is None else _as_colors(color, size, names and names[mode], known_labels)

    ax, columns, points = as_axes(ax), list(components), np.asarray(factors[mode])
    if hasattr(fit, "loadings") and getattr(fit, "axis", None) != mode:
        estimate = fit.loadings(mode)
        points = np.asarray(estimate.value)
        bounds = np.stack(estimate.confidence_interval(confidence_level))
        lengths = np.abs(bounds - points)[..., columns]
        if np.isfinite(lengths).all():
            x_error, y_error = np.moveaxis(lengths, -1, 0)
            style: Any = {"fmt": "none", "ecolor": "0.6", "elinewidth": 0.8, "zorder": 0.5}
            ax.errorbar(points[:, columns[0]], points[:, columns[1]], y_error, x_error, **style)
        add_note(
            ax,
            f"{100 * confidence_level:g}% intervals" if np.isfinite(lengths).all() else "no claim",
        )
    points = points[:, columns]
    _draw_points(ax, points, colors)
    if size <= _MAX_DEFAULT_LABELS if labels is None else labels:
        ax.margins(0.15)
        options: Any = {"textcoords": "offset points", "fontsize": "small", "parse_math": False}
        for label, point in zip(get_slice_labels(coordinates, mode, size), points, strict=True):
            ax.annotate(format_label(label), point, (4, 4), **options)
    ax.set(xlabel=f"component {columns[0] % rank}", ylabel=f"component {columns[1] % rank}")
    ax.set_title(format_mode(mode, names), parse_math=False)
    return ax


def _as_colors(color: Any, size: int, dimension: Any, expected: Any) -> Any:
    """Return a pandas Series in the order of the slices."""
    import pandas as pd

    if isinstance(color, str) or np.ndim(color) != 1:
        raise ValueError(f'color must hold one value per slice, such as data["group"]: {color!r}.')
    order = find_sample_order(get_sample_labels(color), dimension, expected, "color")
    if len(color) != size:
        raise ValueError(f"color has {len(color)} values, but the mode has {size} slices.")
    is_pandas = isinstance(color, pd.Series | pd.Index | pd.Categorical | list | tuple)
    series = pd.Series(color if is_pandas else np.asarray(color), name=getattr(color, "name", None))
    return series if order is None else series.iloc[order]


def _draw_points(ax: "Axes", points: np.ndarray, colors: Any) -> None:
    import pandas as pd
    from matplotlib.ticker import MaxNLocator

    x, y, size = points[:, 0], points[:, 1], 20 if len(points) < 1000 else 4
    if colors is None:
        ax.scatter(x, y, size)
        return
    title, kind = "" if colors.name is None else str(colors.name), colors.dtype.kind
    if kind == "f" or (kind in "iu" and colors.nunique() > _COLOR_COUNT):
        values = colors.to_numpy(float, na_value=np.nan)
        ax.scatter(x[np.isnan(values)], y[np.isnan(values)], size, "0.7", marker="x")
        ticks = None if kind == "f" else MaxNLocator(integer=True)
        bar = ax.figure.colorbar(ax.scatter(x, y, size, values), ax=ax, ticks=ticks)
        bar.set_label(title, parse_math=False)
        return
    is_ordered = kind in "iub" or isinstance(colors.dtype, pd.CategoricalDtype)
    codes, categories = pd.factorize(colors, sort=is_ordered, use_na_sentinel=False)
    if len(categories) > _COLOR_COUNT * len(_MARKERS):
        raise ValueError(
            f"color has {len(categories)} categories; at most {_COLOR_COUNT * len(_MARKERS)} can "
            "be told apart. Merge some, or pass numbers."
        )
    handles = [
        ax.scatter(x[codes == k], y[codes == k], size, f"C{k}", marker=_MARKERS[k // _COLOR_COUNT])
        for k in range(len(categories))
    ]
    legend = ax.legend(handles, list(map(format_label, categories)), title=title)
    for text in legend.get_title(), *legend.get_texts():
        text.set_parse_math(False)
