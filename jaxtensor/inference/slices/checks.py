"""The conditions for a claim under `IndependentSlices`."""

from collections.abc import Iterator

import jax.numpy as jnp
from jax import Array, lax

from jaxtensor.core.linalg.scaling import compute_scale, normalize_columns
from jaxtensor.core.pytree import pytree_dataclass, static_field
from jaxtensor.inference.common.assumptions import AssumptionTest, AssumptionTests
from jaxtensor.inference.common.calibration import MIN_MARGIN
from jaxtensor.inference.common.checks import Checks, Failure, compute_rounding_ratio
from jaxtensor.inference.common.degeneracy import DegeneracyChecks
from jaxtensor.inference.residuals.noise_tests import ResidualChecks
from jaxtensor.inference.slices.diagnostics import SliceDiagnostics
from jaxtensor.inference.slices.units import Units

MIN_UNITS, AMPLE_UNITS = 8, 30
# The largest mean squared sine with a claim. A lower limit would pass mainly the fits whose error
# was underestimated; regions near this one are wide enough to cover regardless.
MAX_DISTANCE = 0.25
_MAX_FAILED_SHARE = 0.025
# The 0.5% upper quantile of the normal distribution.
_ORDER_QUANTILE = 2.6
# Sandwich regions are conservative, so they tolerate a larger shift than iid ones.
_HARMLESS_SHIFT, _MAX_HARMLESS_CORRELATION = 0.45, 0.14

_FEW_UNITS = (
    "There are too few independent units ({checks.n_units}; this rank needs "
    "{checks.required_units}). {advice}, use shorter blocks, or drop slices that few units observe."
)
_UNDETERMINED = (
    "The units do not determine the factors (expected squared sine {checks.distance:.2g}, limit "
    f"{MAX_DISTANCE}): a component is too weak, or tied with one that was left out. {{advice}}."
)
_UNRESOLVED = "A component is lost in rounding, or tied with one left out. Try another rank."
_STRUCTURE_LEFT = (
    "The residual holds a component {checks.leftover:.2f} times as strong as the weakest fitted "
    f"one (limit {1 / MIN_MARGIN:.2f}), so other factors fit about as well. Try another rank, or "
    "another start."
)
_FAILED_DRAWS = (
    "{checks.failed_share:.0%} of the bootstrap draws failed (limit "
    f"{_MAX_FAILED_SHARE:.1%}). {{advice}}."
)


@pytree_dataclass
class SliceChecks(Checks):
    """The checks of an inference from independent units.

    Attributes
    ----------
    n_units, required_units
        The number of units, and the number needed for a claim. With a mask, the first counts those
        that observe the least observed slice of another mode.
    distance
        The largest expected error of a subspace or a CP vector, in squared sin-theta. Under the
        bootstrap it is at least the sandwich's.
    resolved
        Whether every component exceeds rounding error and is not tied with an omitted one.
    leftover
        The strongest component found in the residual, over the weakest part of the model.
    moved
        How far continuing the given fit to convergence moved it, in standard errors.
    failed_share
        The share of bootstrap draws that did not converge or had too few slices for the rank.
    residuals
        The tests of iid noise, which this noise model does not assume, and the gaps.
    """

    n_units: Array
    required_units: int = static_field()
    distance: Array
    resolved: Array
    leftover: Array
    moved: Array
    failed_share: Array
    residuals: ResidualChecks

    @property
    def dependent_units(self) -> Array:
        """Whether neighbouring units are correlated, significantly and by enough to matter."""
        return self.tests["unit_correlation"].rejected

    def cautions(self, mode_names: tuple[str, ...] | None = None) -> list[str]:
        texts = self._list_gap_cautions(mode_names)
        if self.required_units <= self.n_units < AMPLE_UNITS:
            texts.append(
                f"There are only {self.n_units} units. Below {AMPLE_UNITS}, coverage can fall "
                "short of its level."
            )
        if self.failed_share > 0:
            texts.append(
                f"{self.failed_share:.1%} of the bootstrap draws failed. They count as infinitely "
                "far from the estimate."
            )
        if self.moved > 1:
            texts.append(
                f"The fit was {self.moved:.3g} standard errors from an optimum of this tensor, and "
                "was continued. The statements are about inference.model."
            )
        return texts

    def _list_gap_cautions(self, mode_names: tuple[str, ...] | None) -> list[str]:
        return self.residuals.cautions(mode_names)

    def _list_failures(self) -> Iterator[Failure]:
        yield self.n_units < self.required_units, _FEW_UNITS
        yield self.converged & self.resolved & ~(self.distance <= MAX_DISTANCE), _UNDETERMINED
        yield ~self.resolved, _UNRESOLVED
        yield self.resolved & (self.leftover * MIN_MARGIN > 1), _STRUCTURE_LEFT
        yield self.failed_share > _MAX_FAILED_SHARE, _FAILED_DRAWS


@pytree_dataclass
class GeneralSliceChecks(DegeneracyChecks, SliceChecks):
    """The checks of an inference from independent units, for a general CP model."""

    def _list_gap_cautions(self, mode_names: tuple[str, ...] | None) -> list[str]:
        # A small gap between a mode's singular values does not make CP components unstable.
        return []


def check_slices(
    diagnostics: SliceDiagnostics,
    units: Units,
    ranks: list[int],
    degrees: Array,
    distance: Array,
    moved: Array,
    failed: Array,
    strength_errors: Array,
) -> SliceChecks:
    """Return the checks, given the regions' largest degrees of freedom and mean distance."""
    n_units = jnp.asarray(units.count, jnp.int32)
    if diagnostics.observed_slices is not None:
        n_units = jnp.min(jnp.sum(units.sum_by_unit(diagnostics.observed_slices) > 0, axis=0))
    # Each column of each factor counts equally.
    gradients = map(units.sum_by_unit, diagnostics.slice_gradients)
    normalized = [normalize_columns(g.reshape(-1, g.shape[-1]))[0] for g in gradients]
    rows = jnp.hstack([matrix.reshape(units.count, -1) for matrix in normalized])
    products = jnp.sum(rows[1:] * rows[:-1], axis=1)
    squared_norm = compute_scale(jnp.sum(rows**2))
    product_error = compute_scale(jnp.linalg.norm(products))
    # A correlation c raises the variance by about 2c.
    min_limit = jnp.minimum(_HARMLESS_SHIFT * jnp.sqrt(2 / degrees) / 2, _MAX_HARMLESS_CORRELATION)
    order_test = AssumptionTest(
        jnp.maximum(jnp.sum(products) / squared_norm, 0)[None],
        jnp.maximum(_ORDER_QUANTILE * product_error / squared_norm, min_limit)[None],
        "The correlation of neighbouring units",
        "If they are repeats, or close in time or space, join them with groups= or a longer "
        "block=. If they are independent and were sorted, shuffle them.",
    )
    # Without noise, only the strengths vary between samples.
    standard_error = jnp.where(
        diagnostics.is_noise, diagnostics.coordinate_error, jnp.min(strength_errors)
    )
    return (GeneralSliceChecks if diagnostics.degeneracy else SliceChecks).evaluate(
        tests=AssumptionTests(
            unit_correlation=lax.stop_gradient(order_test), unit_leverage=diagnostics.leverage_test
        ),
        rounding_ratio=compute_rounding_ratio(diagnostics.signal_norm, standard_error),
        needs_data=False,
        has_data=True,
        is_rank_one=max(ranks) == 1,
        finite=jnp.isfinite(diagnostics.sigma),
        noise_measurable=diagnostics.df > 0,
        converged=diagnostics.converged,
        n_units=n_units,
        required_units=max(MIN_UNITS, 2 * ranks[units.axis] + 2),
        distance=distance,
        resolved=diagnostics.resolved,
        leftover=diagnostics.leftover,
        moved=moved,
        failed_share=jnp.mean(failed, dtype=distance.dtype),
        residuals=diagnostics.residuals,
        **diagnostics.degeneracy,
    )
