"""Diagnostics of a fit and its residual under `IndependentSlices`."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxtensor.core.data.source import Dense
from jaxtensor.core.executables import jit
from jaxtensor.core.fit import Fit
from jaxtensor.core.formats import CP, Tucker, count_parameters
from jaxtensor.core.linalg.contract import unfold
from jaxtensor.core.linalg.scaling import compute_scale, normalize_columns
from jaxtensor.core.ridge import compute_ridge, create_prior
from jaxtensor.inference.common.assumptions import TEST_SIZE, AssumptionTest
from jaxtensor.inference.common.cp_information import factorize_information, invert_information
from jaxtensor.inference.common.degeneracy import measure_degeneracy
from jaxtensor.inference.residuals.diagnostics import as_canonical_tucker
from jaxtensor.inference.residuals.moments import clip_residual, compute_noise_profile
from jaxtensor.inference.residuals.noise_tests import ResidualChecks, check_residual
from jaxtensor.inference.residuals.omitted_structure import measure_leftover

# Below this gap the choice among tied components is arbitrary, even if its sandwich error is 0.
_TIED_GAP = 1.001
_MIN_DOMINANT_LEVERAGE = 0.75


class SliceDiagnostics(NamedTuple):
    """Measurements that depend on neither the method nor the grouping. See `SliceChecks`.

    Attributes
    ----------
    signal_norm, coordinate_error
        The data's norm, and the standard error of a coordinate of a vector of that norm.
    slice_gradients
        For each other mode, each slice's gradient of the loss in that factor.
    shrinkage
        The bias that the ridge of a regularised fit gives each singular value or weight.
    score_information
        For each component of a masked general CP fit, the least information that a slice holds
        about its score, over the mean. Otherwise 1.
    observed_slices
        With a mask, whether each slice observes each slice of the other modes.
    degeneracy
        For a general CP fit, the fields of `DegeneracyChecks`; otherwise empty.
    """

    sigma: Array
    df: Array
    explained: Array
    observed_share: Array | None
    converged: Array
    resolved: Array
    signal_norm: Array
    coordinate_error: Array
    is_noise: Array
    leverage_test: AssumptionTest
    shrinkage: Array | float
    score_information: Array | float
    leftover: Array
    residuals: ResidualChecks
    slice_gradients: list[Array]
    observed_slices: Array | None
    degeneracy: dict[str, Array]


@jit(static_argnames="axis")
def diagnose_slices(source: Dense, fit: Fit, axis: int) -> SliceDiagnostics:
    """Measure a fit to data whose largest entry is 1."""
    spans, shape = as_canonical_tucker(fit.model), source.shape
    observed = source.observed
    residual = source.compute_residual(fit.model)
    count = jnp.asarray(source.tensor.size, source.dtype)
    count = count if observed is None else jnp.sum(observed)
    parameter_count = count_parameters(fit.model)
    observed_share = count / source.tensor.size
    df, scale = count - parameter_count, compute_scale(fit.residual_norm) / jnp.sqrt(count)
    standardized = lax.stop_gradient(residual / scale)
    spans = lax.stop_gradient(spans._replace(core=spans.core / scale))
    profile = compute_noise_profile(standardized, spans, parameter_count, observed)
    clipped = clip_residual(standardized)

    squared_norm = compute_scale(jnp.sum(source.tensor**2))
    rounding = 30 * jnp.finfo(source.dtype).eps * jnp.sqrt(squared_norm)
    weakest, is_noise = jnp.min(jnp.abs(get_strengths(fit.model))), fit.residual_norm > rounding
    residuals = check_residual(standardized, clipped, spans, profile, is_noise, observed)
    sigma = fit.residual_norm / jnp.sqrt(jnp.maximum(df, 1))
    is_distinct, degeneracy = jnp.all(residuals.gap > _TIED_GAP), {}
    if not fit.objective.orthogonal_start:
        # The sandwich cannot detect divergence: the loss is convex along it, and units agree on it.
        covariance = invert_information(factorize_information(fit.model.factors))
        degeneracy = measure_degeneracy(fit.model, covariance, sigma / observed_share**0.5, 1.0)
        # The condition number replaces the gaps, since one mode's vectors may be collinear.
        is_distinct = jnp.ones_like(is_distinct)
    return SliceDiagnostics(
        sigma=sigma,
        shrinkage=_estimate_shrinkage(source, fit, observed_share),
        score_information=_measure_score_information(source, fit, axis),
        leverage_test=_build_leverage_test(spans.factors[axis]),
        signal_norm=jnp.sqrt(squared_norm) * source.tensor.any(),
        coordinate_error=sigma * min(p for mode, p in enumerate(shape) if mode != axis) ** 0.5,
        is_noise=is_noise,
        df=df,
        explained=(1 - fit.rss / squared_norm) * source.tensor.any(),
        observed_share=None if observed is None else observed_share,
        converged=fit.info.converged,
        resolved=(weakest > rounding) & is_distinct,
        leftover=_compute_leftover_ratio(lax.stop_gradient(fit.model), residual / observed_share),
        residuals=residuals,
        slice_gradients=_compute_slice_gradients(fit.model, residual * is_noise, axis),
        observed_slices=None if observed is None else _find_observed_slices(observed, axis),
        degeneracy=degeneracy,
    )


def _estimate_shrinkage(source: Any, fit: Fit, observed_share: Array) -> Array | float:
    if fit.regularized is None:
        return 0.0
    ridge = compute_ridge(fit.model, fit.residual_norm, create_prior(fit.model, source))
    strengths = jnp.abs(get_strengths(fit.model))
    return fit.regularized * strengths * ridge.compute_diagonal(strengths) / observed_share


def _measure_score_information(source: Dense, fit: Fit, axis: int) -> Array | float:
    if source.observed is None or fit.objective.orthogonal_start:
        return 1.0
    information = jnp.diagonal(source.compute_regressor_gram(fit.model.factors, axis))
    return jnp.min(information, axis=0) / jnp.mean(information, axis=0)


def _build_leverage_test(scores: Array) -> AssumptionTest:
    """A component that one slice determines has no measurable error. `scores` is orthonormal."""
    from scipy.special import betainccinv

    count, rank = scores.shape
    # The largest leverage that Gaussian scores reach.
    gaussian_quantile = betainccinv(rank / 2, max(count - rank, 1) / 2, TEST_SIZE / count)
    leverage = jnp.max(jnp.sum(scores**2, axis=1), keepdims=True)
    limit = jnp.full_like(leverage, max(gaussian_quantile, _MIN_DOMINANT_LEVERAGE))
    remedy = "That slice alone determines a component: remove it or its outliers."
    return AssumptionTest(leverage, limit, "The largest leverage of a slice", remedy)


def _compute_leftover_ratio(model: Tucker | CP, residual: Array) -> Array:
    """Return the residual's strongest component, over the weakest part of `model`."""
    if isinstance(model, CP):
        weakest_norm = jnp.min(jnp.abs(model.weights))
    else:
        kept = [r if r == p else r - 1 for p, r in zip(model.shape, model.rank, strict=True)]
        weakest_norm = jnp.linalg.norm(model.core.at[tuple(map(slice, kept))].set(0))
    return measure_leftover(residual) / compute_scale(weakest_norm)


def _find_observed_slices(observed: Array, axis: int) -> Array:
    modes = [mode for mode in range(observed.ndim) if mode != axis]
    pairs = [jnp.moveaxis(observed, (axis, mode), (0, 1)) for mode in modes]
    return jnp.hstack([pair.reshape(*pair.shape[:2], -1).max(axis=2) for pair in pairs])


def _compute_slice_gradients(model: Tucker | CP, residual: Array, axis: int) -> list[Array]:
    factors = model.factors

    def compute_inner_product(others: list[Array], scores: Array, errors: Array) -> Array:
        slice_factors = [*others[:axis], scores[None], *others[axis:]]
        fitted = model._replace(factors=slice_factors).to_tensor()
        return jnp.sum(fitted.ravel() * errors)

    others = factors[:axis] + factors[axis + 1 :]
    compute_gradients = jax.vmap(jax.grad(compute_inner_product), (None, 0, 0))
    gradients = compute_gradients(others, factors[axis], unfold(residual, axis))
    # Where the scores absorb every change of a factor, its gradient is only rounding error.
    ranks = [factor.shape[1] for factor in others]
    is_saturated = isinstance(model, Tucker) and factors[axis].shape[1] == math.prod(ranks)
    return [
        jnp.zeros_like(gradient) if len(factor) == (rank if is_saturated else 1) else gradient
        for gradient, factor, rank in zip(gradients, others, ranks, strict=True)
    ]


def get_strengths(model: Tucker | CP) -> Array:
    """Return the CP weights, or the singular values of a canonical core's unfoldings."""
    if isinstance(model, CP):
        return model.weights
    modes = range(model.core.ndim)
    return jnp.concatenate([normalize_columns(unfold(model.core, mode).T)[1] for mode in modes])
