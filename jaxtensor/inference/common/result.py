"""The base classes of inference results, and their summaries."""

import abc
import dataclasses
import html
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, cast

import jax
import numpy as np
from jax import Array

from jaxtensor.core.formats import CP, Tucker
from jaxtensor.core.pytree import pytree_dataclass, static_field
from jaxtensor.core.validation.labels import (
    Coordinates,
    format_mode,
    get_slice_labels,
    read_labels,
    resolve_mode,
)
from jaxtensor.inference.common.arguments import require_unbatched
from jaxtensor.inference.common.checks import Checks
from jaxtensor.inference.common.estimate import Estimate
from jaxtensor.inference.common.regions import JointRegion, Region

_ALERT_LABELS = ("No claim", "Unreliable", "Caution", "Not run")
_format_number = "{:.4g}".format
if TYPE_CHECKING:
    import pandas as pd


@dataclasses.dataclass(frozen=True, repr=False)
class Summary:
    """Lines of text, rejected assumptions first, above a table. Notebooks show it as HTML."""

    heading: list[str]
    rows: list[dict[str, Any]]

    def to_frame(self) -> "pd.DataFrame":
        """Return the table.

        Returns
        -------
        pandas.DataFrame
            One row per mode, component or parameter.
        """
        import pandas as pd

        return pd.DataFrame(self.rows)

    def to_html(self) -> str:
        """Return the lines and the table as HTML, with all names escaped.

        Returns
        -------
        str
            One `div` element.
        """
        lines = []
        for line in map(html.escape, self.heading):
            label, _, rest = line.partition(":")
            lines.append(f"<strong>{label}:</strong>{rest}" if label in _ALERT_LABELS else line)
        table = self.to_frame().to_html(index=False, float_format=_format_number, escape=True)
        # These classes stop a notebook from reading the dollar signs in a name as mathematics.
        opening = '<div class="tex2jax_ignore mathjax_ignore">'
        return "\n".join([opening, *(f"<p>{line}</p>" for line in lines), table, "</div>"])

    def _repr_html_(self) -> str:
        return self.to_html()

    def __repr__(self) -> str:
        table = self.to_frame().to_string(index=False, float_format=_format_number)
        return "\n".join([*self.heading, "", table])


def describe_fit(model: Tucker | CP, explained: Array, observed_share: Array | None = None) -> str:
    """Return the summary's line on the model."""
    sizes = " x ".join(map(str, model.shape))
    missing_note = ""
    if observed_share is not None:
        missing_note = f" ({100 * (1 - float(observed_share)):.3g}% missing)"
    return (
        f"{type(model).__name__} model of rank {model.rank} for a {sizes} tensor{missing_note}, "
        f"fitting {explained:.2%} of its sum of squares"
    )


def describe_components(nonnegative: Sequence[int], names: tuple[str, ...] | None) -> str:
    """Return the summary's phrase for a general CP model with these constrained modes."""
    modes = ", ".join(format_mode(mode, names) for mode in nonnegative)
    return "General components" + (f" (non-negative in {modes})" if modes else "")


def convert_to_degrees(radius: Array | float) -> float:
    """Return the largest angle that a squared sin-theta distance allows."""
    return math.degrees(math.asin(min(max(float(radius), 0), 1) ** 0.5))


def summarize_regions(
    heading: list[str],
    regions: Sequence[Region | None],
    names: tuple[str, ...] | None,
    confidence_level: float,
) -> Summary:
    """Tabulate the radius of each mode that has a region."""
    rows = []
    for mode, region in enumerate(regions):
        if region is not None:
            radius = float(region.radius(confidence_level))
            dimension, rank = region.center.shape
            row = {"mode": names[mode] if names else mode, "dimension": dimension, "rank": rank}
            rows.append(row | {"radius": radius, "max_angle_degrees": convert_to_degrees(radius)})
    caption = f"{100 * confidence_level:g}% regions, in squared Frobenius sin-theta:"
    return Summary([*heading, caption], rows)


def summarize_components(
    heading: list[str], inference: Any, modes: Sequence[int], confidence_level: float
) -> Summary:
    """Tabulate each CP component's weight, and the angles of its vectors in these modes."""
    weights, names, rows = inference.weights, inference.mode_names, []
    values, (low, high) = jax.device_get(
        (weights.value, weights.confidence_interval(confidence_level))
    )
    for k in range(inference.model.rank):
        row = {"component": k, "weight": float(values[k])}
        row |= {"low": float(low[k]), "high": float(high[k])}
        for mode in modes:
            radius = inference.vector(mode, k).radius(confidence_level)
            row[f"angle {names[mode] if names else mode}"] = convert_to_degrees(radius)
        rows.append(row)
    caption = f"{100 * confidence_level:g}% intervals, and each vector's largest angle in degrees:"
    return Summary([*heading, caption], rows)


@pytree_dataclass
class Inference(abc.ABC):
    """The fields that the results for Tucker, CP and regression models share.

    Attributes
    ----------
    sigma : Array, shape ()
        The noise standard deviation, estimated unless it was given.
    checks : Checks
        The conditions for a claim. The asymptotic method reports them and ignores them.
    method : str
        "calibrated", "asymptotic" or "bootstrap".
    mode_names, coordinates : tuple or None
        The dimension names of the data and the labels along each, if it had any.
    """

    sigma: Array
    checks: Checks
    method: str = static_field()
    mode_names: tuple[str, ...] | None = static_field(default=None, kw_only=True)
    coordinates: Coordinates | None = static_field(default=None, kw_only=True)

    @abc.abstractmethod
    def summary(self, confidence_level: float = 0.95) -> Summary:
        """Describe the inference."""

    def _attach_labels(self, result: Any, *modes: int | str | None) -> Any:
        """Give a region or an estimate the labels of these modes, by default of all.

        None stands for an axis of components.
        """
        if not (labels := read_labels(self)):
            return result
        order = len(labels.names)
        axes = [
            mode if mode is None else resolve_mode(mode, order, self.mode_names) for mode in modes
        ]
        return dataclasses.replace(result, labels=labels.select_axes(axes or range(order)))


class LoadingInference(Inference):
    """A result with intervals for the entries of the factors of its `model`."""

    @abc.abstractmethod
    def loadings(self, mode: int | str) -> Estimate:
        """Estimate the (dimension, rank) factor of a mode."""

    def loadings_table(
        self, mode: int | str, confidence_level: float = 0.95, **options: Any
    ) -> "pd.DataFrame":
        """Return the loadings of a mode and their intervals as a table.

        Parameters
        ----------
        mode : int or str
            The index or the name of a mode.
        confidence_level : float
            The coverage probability, between 0 and 1.
        **options
            Passed to `loadings`.

        Returns
        -------
        pandas.DataFrame
            Columns `value`, `standard_error`, `low` and `high`, indexed by component and slice
            label.
        """
        import pandas as pd

        estimate, mode = self.loadings(mode, **options), self._resolve_mode(mode)
        size, rank = estimate.value.shape
        columns = {"value": estimate.value, "standard_error": estimate.standard_error}
        columns |= estimate.confidence_interval(confidence_level)._asdict()
        labels = pd.Index(get_slice_labels(self.coordinates, mode, size), tupleize_cols=False)
        index = pd.MultiIndex.from_product(
            [range(rank), labels], names=["component", format_mode(mode, self.mode_names)]
        )
        return pd.DataFrame({k: np.asarray(v).T.ravel() for k, v in columns.items()}, index)

    def _resolve_mode(self, mode: int | str) -> int:
        require_unbatched(self.sigma)
        return resolve_mode(mode, len(cast(Any, self).model.factors), self.mode_names)


@pytree_dataclass
class FactorInference(LoadingInference):
    """A result with intervals for the entries of its model's factors.

    Attributes
    ----------
    explained : Array, shape ()
        The fraction of the observed sum of squares that `model` fits, after any weighting.
    """

    model: Any
    explained: Array


@pytree_dataclass
class SubspaceInference(Inference):
    """A result with a confidence region for the subspace of each mode."""

    regions: list[Region]

    def subspace(self, mode: int | str) -> Region:
        """Return the confidence region for the subspace of one mode.

        Parameters
        ----------
        mode : int or str
            The index or the name of a mode.

        Returns
        -------
        Region
            Its `center` has shape (dimension, rank).
        """
        mode = resolve_mode(mode, len(self.regions), self.mode_names)
        return self._attach_labels(self.regions[mode], mode)

    def subspaces(self) -> JointRegion:
        """Return the region for all modes at once.

        Returns
        -------
        JointRegion
            It covers all its modes at once with the stated probability.
        """
        return self._attach_labels(JointRegion(self.regions))

    def summary(self, confidence_level: float = 0.95) -> Summary:
        """Describe the inference: failed checks first, then each mode's radius.

        Parameters
        ----------
        confidence_level : float
            The coverage probability, between 0 and 1.

        Returns
        -------
        Summary
            The heading lines and the table.
        """
        heading = self.checks.format_summary_lines(self.method, self.mode_names)
        heading += self._format_description()
        return summarize_regions(heading, self.regions, self.mode_names, confidence_level)

    @abc.abstractmethod
    def _format_description(self) -> list[str]:
        """Return the summary's lines on the model, the noise and the signal."""

    def __repr__(self) -> str:
        shape, rank = zip(*(region.center.shape[-2:] for region in self.regions), strict=True)
        return f"{type(self).__name__}(shape={shape}, rank={rank}, {self.method}, {self.checks!r})"
