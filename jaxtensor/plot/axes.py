"""Axes operations that the figures share."""

import math
import numbers
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_TICKS = 30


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


def label_slices(ax: "Axes", title: str, labels: Sequence[Any]) -> np.ndarray:
    """Label the x axis with a mode's slices, and return their positions on it.

    Sorted numbers are their own positions. Dollar signs in a label stay dollar signs.
    """
    ax.set_xlabel(title, parse_math=False)
    if len(labels) > _MAX_TICKS // 2 and all(isinstance(label, numbers.Real) for label in labels):
        steps = np.diff(values := np.asarray(labels, float))
        if np.all(steps > 0) or np.all(steps < 0):
            return values
    step = math.ceil(len(labels) / _MAX_TICKS)
    texts = list(map(format_label, labels[::step]))
    is_crowded = max(map(len, texts)) * len(texts) > 40
    ax.set_xticks(range(0, len(labels), step), texts, parse_math=False, rotation=90 * is_crowded)
    return np.arange(len(labels), dtype=float)
