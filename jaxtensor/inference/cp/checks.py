"""The conditions for a claim about a general CP model under iid noise."""

import math
from collections.abc import Iterator

import jax.numpy as jnp
from jax import Array, lax

from jaxtensor.core.formats import count_parameters
from jaxtensor.core.pytree import pytree_dataclass
from jaxtensor.inference.common.assumptions import (
    HARMLESS_BIAS_SHARE,
    HARMLESS_SHIFT,
    AssumptionTest,
    AssumptionTests,
    build_sigma_tests,
    compute_variance_quantile,
    disable_tests,
)
from jaxtensor.inference.common.calibration import interpolate_required_margin
from jaxtensor.inference.common.checks import (
    MAX_SQUARED_STEP_RATIO,
    Failure,
    compute_rounding_ratio,
)
from jaxtensor.inference.common.degeneracy import DegeneracyChecks, measure_degeneracy
from jaxtensor.inference.cp.diagnostics import BoundScore, GeneralDiagnostics
from jaxtensor.inference.cp.ridge import MAX_RIDGE_SHIFT, MAX_SQUARED_RIDGE_REMAINDER
from jaxtensor.inference.tucker.error_model import TuckerChecks

MAX_CURVATURE_RATIO = 0.3
# A component fitted to noise gains margin by placing weight on missing entries. In simulations the
# gain stayed below the first number, which it approached once the second fraction was missing.
_MAX_MASK_GAIN, _SATURATING_MISSING_SHARE = 0.25, 0.3

_CURVED = (
    "The components are too similar for this noise level (curvature ratio "
    f"{{checks.curvature_ratio:.2f}}, limit {MAX_CURVATURE_RATIO}): they can mix, so the model may "
    "not be unique. {advice}."
)
_SHRUNK = (
    "Some slices are so poorly observed that the ridge moves a component by "
    f"{{checks.ridge_shift:.2g}} times its weight (limit {MAX_RIDGE_SHIFT}). Drop the slices with "
    "the fewest observed entries, or lower the rank."
)


@pytree_dataclass
class GeneralCPChecks(DegeneracyChecks, TuckerChecks):
    """The checks of an inference for components that need not be orthogonal.

    Attributes
    ----------
    curvature_ratio
        The largest fraction of the loss's curvature that the factors' errors remove.
    ridge_shift
        The largest distance by which the ridge of a masked fit moves a component, over its weight.
    """

    # With a mask it depends on the number of observed entries, so it is not static.
    required_margin: Array  # type: ignore[assignment]
    curvature_ratio: Array
    ridge_shift: Array

    def cautions(self, mode_names: tuple[str, ...] | None = None) -> list[str]:
        # A small gap between a mode's singular values does not make CP components unstable.
        return []

    def _list_failures(self) -> Iterator[Failure]:
        yield from super()._list_failures()
        yield ~self.singular & ~(self.curvature_ratio < MAX_CURVATURE_RATIO), _CURVED
        yield self.ridge_shift > MAX_RIDGE_SHIFT, _SHRUNK


def check_general_fit(
    diagnostics: GeneralDiagnostics,
    unit: Array,
    known_sigma: Array | None,
    margin: Array,
    curvature_ratio: Array,
    traces: Array,
    weight_variances: Array,
) -> GeneralCPChecks:
    """Return the checks, given the plain variances of the vectors and weights.

    `traces` has shape (order, rank), and is not divided by the squared weights. It and
    `weight_variances` are in units of `unit` squared.
    """
    model, residual, df = diagnostics.model, diagnostics.residual, diagnostics.df
    share, tests = diagnostics.observed_share, residual.tests or AssumptionTests()
    rounding_ratio = compute_rounding_ratio(jnp.linalg.norm(model.weights / unit), 1.0)
    if diagnostics.bound_score is not None and residual.checks is not None:
        bound_tests = _build_bound_tests(diagnostics.bound_score, count_parameters(model))
        tests = disable_tests(bound_tests, residual.is_noise) | tests
    if known_sigma is not None:
        tolerance = HARMLESS_SHIFT * math.sqrt(2 / max(model.shape))
        tests = tests | build_sigma_tests(
            diagnostics.residual_norm, known_sigma, df, residual.kurtosis, tolerance
        )
    converged, shift = diagnostics.converged, jnp.asarray(diagnostics.ridge_shift, unit.dtype)
    if diagnostics.step is not None:
        steps = [step / unit for step in diagnostics.step]
        ratio = _measure_step(steps, model.factors, traces, weight_variances)
        limit = jnp.where(shift > 0, MAX_SQUARED_RIDGE_REMAINDER, MAX_SQUARED_STEP_RATIO)
        # A singular matrix gives NaN, which has a check of its own, as a large shift has.
        converged = ~(ratio > limit + rounding_ratio**2) | (shift > MAX_RIDGE_SHIFT)
    return GeneralCPChecks.evaluate(
        residuals=residual.checks,
        tests=tests,
        needs_data=residual.needs_data,
        has_data=residual.checks is not None,
        is_rank_one=model.rank == 1,
        finite=jnp.all(jnp.isfinite(model.weights)) & jnp.isfinite(diagnostics.residual_norm),
        noise_measurable=jnp.asarray(known_sigma is not None or df > 0),
        converged=converged,
        rounding_ratio=rounding_ratio,
        margin=jnp.where(jnp.isnan(jnp.sum(traces)), 0, margin),
        required_margin=_compute_required_margin(diagnostics),
        leftover=residual.leftover / share**0.5 / jnp.min(jnp.abs(model.weights)),
        curvature_ratio=curvature_ratio,
        ridge_shift=shift,
        **measure_degeneracy(model, diagnostics.covariance, unit, share),
    )


def _measure_step(
    steps: list[Array], factors: list[Array], traces: Array, weight_variances: Array
) -> Array:
    """Return the largest squared step of a weight or a vector, over its variance."""
    along, across = [], []
    for step, factor in zip(steps, factors, strict=True):
        along.append(jnp.sum(step * factor, axis=0))
        across.append(jnp.sum((step - factor * along[-1]) ** 2, axis=0) * (len(factor) > 1))
    vector_ratios = jnp.stack(across) / jnp.where(traces > 0, traces, 1)
    return jnp.maximum(jnp.max(vector_ratios), jnp.max(sum(along) ** 2 / weight_variances))


def _build_bound_tests(score: BoundScore, parameter_count: int) -> AssumptionTests:
    """A score test of non-negativity. The chi-square of all active bounds dominates its law."""
    count = jnp.maximum(score.active_count, 1)
    limit = jnp.maximum(
        count * compute_variance_quantile(count, 3.0), HARMLESS_BIAS_SHARE * parameter_count
    )
    test = AssumptionTest(
        score.statistic[None],
        limit[None],
        "The residual sum of squares that the non-negativity bounds add, in units of sigma^2,",
        "The true factors have negative entries, or the rank is too low: constrain fewer modes.",
    )
    return AssumptionTests(nonnegativity=lax.stop_gradient(test))


def _compute_required_margin(diagnostics: GeneralDiagnostics) -> Array:
    """Return `compute_required_margin`, interpolated and raised where there is a mask."""
    shape, dtype, df = diagnostics.model.shape, diagnostics.residual_norm.dtype, diagnostics.df
    margin = interpolate_required_margin(shape, [1] * len(shape), df, dtype)
    if isinstance(df, int):
        return margin
    saturation = jnp.clip((1 - diagnostics.observed_share) / _SATURATING_MISSING_SHARE, 0, 1)
    return margin * (1 + _MAX_MASK_GAIN * jnp.sqrt(saturation))
