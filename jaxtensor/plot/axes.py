"""Axes operations that the figures share."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_TICKS = 30
_TIME_UNITS = "days", "hours", "minutes", "seconds"
# The share of the Axes' width that a legend may fill, and the room for it over its height.
_LEGEND_WIDTH, _LEGEND_MARGIN = 0.95, 1.3


def as_axes(ax: "Axes | None") -> "Axes":
    """Return the given Axes, or the current one."""
    if ax is not None:
        return ax
    from matplotlib import pyplot

    return pyplot.gca()


def add_note(ax: "Axes", text: str, side: str = "right") -> None:
    """Write a remark in a top corner."""
    ax.text(
        0.97 if side == "right" else 0.03, 0.95, text, transform=ax.transAxes, ha=side, va="top"
    )


def use_log_scale(ax: "Axes", direction: Literal["x", "y"]) -> None:
    """Make an axis logarithmic once it is drawn, with ticks such as 0.5 and 200."""
    from matplotlib import ticker

    ax.set(**{f"{direction}scale": "log"})
    axis = ax.xaxis if direction == "x" else ax.yaxis
    low, high = axis.get_view_interval()
    if high < 5 * low:
        axis.set_major_locator(ticker.MaxNLocator(5))
    elif high < 1000 * low:
        axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter(ticker.NullFormatter())


def format_label(label: Any) -> str:
    """Return the text of a slice's label."""
    return f"{label:g}" if isinstance(label, float) else str(label)


def label_slices(
    ax: "Axes", title: str, labels: Sequence[Any] | None, size: int
) -> tuple[np.ndarray, bool]:
    """Label the x axis with a mode's slices. Return their positions, and whether those are a scale.

    Distinct numbers, times and durations are their own positions. Other labels are categories, and
    so are slices without labels. Dollar signs in a label stay dollar signs.
    """
    import pandas as pd

    ax.set_xlabel(title, parse_math=False)
    index = pd.Index(labels or range(size), tupleize_cols=False)
    if labels and index.is_unique and not index.hasnans:
        if index.inferred_type in ("integer", "floating", "mixed-integer-float"):
            ax.locator_params(axis="x", integer=index.inferred_type == "integer")
            return index.to_numpy(float), True
        if index.inferred_type in ("timedelta", "timedelta64"):
            durations = pd.TimedeltaIndex(index)
            units = (unit for unit in _TIME_UNITS if abs(durations).max() >= pd.Timedelta(3, unit))
            unit = next(units, _TIME_UNITS[-1])
            ax.set_xlabel(f"{title} ({unit})", parse_math=False)
            return np.asarray(durations / pd.Timedelta(1, unit)), True
        if index.inferred_type in ("date", "datetime", "datetime64", "period"):
            return _label_times(ax, index), True
    if not labels and size > _MAX_TICKS // 2:
        ax.locator_params(axis="x", integer=True)
    else:
        step = 1 if size <= _MAX_TICKS else math.ceil(2 * size / _MAX_TICKS)
        texts = list(map(format_label, (labels or range(size))[::step]))
        is_crowded = max(map(len, texts)) * len(texts) > 40
        ax.set_xticks(range(0, size, step), texts, parse_math=False, rotation=90 * is_crowded)
    return np.arange(size, dtype=float), False


def _label_times(ax: "Axes", index: Any) -> np.ndarray:
    """Give the x axis date ticks in the labels' time zone, and return their date numbers."""
    from matplotlib import dates

    times = index.to_timestamp() if hasattr(index, "to_timestamp") else index
    zone = getattr(times, "tz", None)
    locator = dates.AutoDateLocator(zone, minticks=3, maxticks=7)
    ax.xaxis.set_major_locator(locator)
    ax.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator, zone))
    return np.asarray(dates.date2num(list(times)))


def add_legend_above_data(ax: "Axes") -> None:
    """Draw the legend in as few rows as fit, and extend the y axis to make room for it.

    A legend that would take most of the height goes to the right of the Axes.
    """
    box, options = ax.get_window_extent(), {"fontsize": "small", "columnspacing": 1.0}
    column_width = ax.legend(**options).get_window_extent().width
    column_count = max(1, int(_LEGEND_WIDTH * box.width / column_width))
    legend = ax.legend(loc="upper center", ncols=column_count, **options)
    # A layout engine may still shrink the Axes.
    share = _LEGEND_MARGIN * (box.y1 - legend.get_window_extent().y0) / box.height
    if share > 0.5:
        ax.legend(loc="upper left", bbox_to_anchor=(1, 1), **options)
        return
    scale = ax.yaxis.get_transform()
    low, high = scale.transform(np.array(ax.get_ylim()))
    limits = scale.inverted().transform(np.array([low, low + (high - low) / (1 - share)]))
    # Autoscaling stays on, for a further figure on the same Axes.
    ax.set_ylim(*limits, auto=None)
