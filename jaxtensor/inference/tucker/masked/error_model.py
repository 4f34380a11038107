"""The finite-sample errors of a masked Tucker fit. Heuristic, and checked by simulation.

The fit is calibrated as one to complete data with more noise, and each statement's variance is then
rescaled by its own first-order design effect. The formulas are in docs/methods.md.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxtensor.core.formats import Tucker, count_parameters
from jaxtensor.core.linalg.scaling import compute_scale, get_diagonal
from jaxtensor.inference.common import calibration
from jaxtensor.inference.common.checks import MAX_SQUARED_STEP_RATIO, compute_rounding_ratio
from jaxtensor.inference.common.f_distribution import KNOWN_SIGMA_DF
from jaxtensor.inference.common.regions import Region, compute_distance_moments
from jaxtensor.inference.residuals.noise_tests import compute_variance_tolerances
from jaxtensor.inference.tucker.error_model import (
    ROUNDING_ALLOWANCE,
    TuckerErrorModel,
    compute_weakest,
)
from jaxtensor.inference.tucker.masked.checks import (
    MaskedChecks,
    compute_design_effect_limit,
    measure_ridge_bias,
)
from jaxtensor.inference.tucker.masked.covariance import FactorMoments, compute_factor_moments
from jaxtensor.inference.tucker.masked.diagnostics import MaskedDiagnostics
from jaxtensor.inference.tucker.masked.intervals import MaskedErrors
from jaxtensor.inference.tucker.whitening import FactorCovariance, build_iid_covariance


def calibrate_masked_errors(
    diagnostics: MaskedDiagnostics, sigma: Array, interval_df: float
) -> TuckerErrorModel:
    """Calibrate a masked fit, for intervals that use Student's t with `interval_df`."""
    model, covariance = diagnostics.fit.model, diagnostics.covariance
    shape, rank, factors = model.shape, model.rank, model.factors
    noise = calibration.compute_noise_unit(model.core, sigma, shape)
    strengths = calibration.compute_strengths(model.core / noise)
    moments = [
        compute_factor_moments(covariance, factor, values, mode)
        for mode, (factor, values) in enumerate(zip(factors, strengths, strict=True))
    ]
    effect, limit = _compute_mean_design_effect(diagnostics, strengths, moments)
    unit = noise * jnp.sqrt(effect)
    whitened = Tucker(model.core / unit, factors)
    roots, corrected = calibration.compute_error_roots(whitened.core, shape)
    margins = calibration.compute_signal_margins(whitened.core, shape)
    margins *= calibration.compute_outlier_discount(factors, diagnostics.fit.residual.kurtosis)
    weakest = compute_weakest(whitened.core)

    is_known = interval_df == KNOWN_SIGMA_DF
    residual_ratio = diagnostics.fit.residual_norm / noise
    rounding_ratio = compute_rounding_ratio(jnp.linalg.norm(whitened.core), ROUNDING_ALLOWANCE)
    step_ratio = diagnostics.excess_rss * residual_ratio**2 / count_parameters(model)
    # A mask that leaves the model ambiguous makes the step meaningless, and has its own check.
    is_far = (step_ratio > MAX_SQUARED_STEP_RATIO) & (diagnostics.max_design_effect <= limit)
    leftover = diagnostics.fit.residual.leftover / noise / weakest
    checks = MaskedChecks.from_diagnostics(
        diagnostics.fit,
        sigma,
        interval_df if is_known else diagnostics.df,
        tolerance=jnp.min(compute_variance_tolerances(whitened)),
        observed_count=diagnostics.observed_count,
        converged=diagnostics.converged & ~is_far,
        margin=jnp.min(margins),
        leftover=jnp.max(leftover, where=np.less(rank, shape), initial=0),
        required_margin=calibration.interpolate_required_margin(
            shape, rank, diagnostics.df, unit.dtype
        ),
        rounding_ratio=rounding_ratio,
        max_design_effect=diagnostics.max_design_effect,
        design_effect_limit=limit,
        slice_information=jnp.min(diagnostics.slice_information),
        weakest_slice=jnp.argmin(diagnostics.slice_information),
        ridge_bias=jnp.where(is_far, 0, _measure_bias(diagnostics, moments, residual_ratio)),
        shape=shape,
    )

    df = jnp.asarray(interval_df if is_known else diagnostics.df, unit.dtype).clip(1)
    inflation = calibration.compute_interval_inflation(df, interval_df) ** 2
    widenings = calibration.compute_widening(weakest, margins, checks.required_margin, df)
    regions, covariances = [], []
    for mode, factor in enumerate(factors):
        complete = build_iid_covariance(factor, roots[mode])
        row_variances = moments[mode].variances / effect
        row_counts, columns = jnp.sum(row_variances, axis=0), complete.covariance * widenings[mode]
        # The mask scales the degrees of freedom as it does to first order.
        plain = jnp.diag((strengths[mode][-1] / strengths[mode]) ** 2)
        row_df = moments[mode].degrees / compute_distance_moments(1, plain)[1]
        degrees = compute_distance_moments(1, columns, row_df)[1]
        mean = jnp.sum(row_counts * get_diagonal(columns))
        regions.append(Region(factor, mean, degrees, checks.passed, df))
        covariances.append(FactorCovariance(row_variances * inflation, row_counts, row_df, columns))
    errors = MaskedErrors(
        whitened,
        unit,
        roots,
        corrected,
        calibration.compute_entry_widening(widenings),
        bases=diagnostics.tangent.bases,
        covariance=covariance,
        variance_scale=inflation / effect,
        step=[part * (diagnostics.fit.residual_norm / unit) for part in diagnostics.step.change],
    )
    return TuckerErrorModel(model, diagnostics.explained, checks, regions, errors, covariances)


def _compute_mean_design_effect(
    diagnostics: MaskedDiagnostics, strengths: list[Array], moments: list[FactorMoments]
) -> tuple[Array, Array]:
    """Return the design effect of the factors' total squared error, and the limit of any effect."""
    model, share = diagnostics.fit.model, diagnostics.observed_share
    weights = jnp.concatenate(strengths) ** -2
    free_counts = np.repeat(np.subtract(model.shape, model.rank), model.rank).astype(weights.dtype)
    complete = jnp.sum(weights * free_counts)
    masked = jnp.sum(weights * jnp.concatenate([m.variances.sum(axis=0) for m in moments]))
    limit = lax.stop_gradient(compute_design_effect_limit(complete / share, share))
    # Past the limit, the uniform mask's effect keeps the other checks meaningful.
    is_usable = (diagnostics.max_design_effect <= limit) & (complete > 0)
    return jnp.where(is_usable, masked / compute_scale(complete), 1 / share), limit


def _measure_bias(
    diagnostics: MaskedDiagnostics, moments: list[FactorMoments], residual_ratio: Array
) -> Array:
    """Return `MaskedChecks.ridge_bias`. `residual_ratio` is the residual's norm over sigma."""
    step, model = diagnostics.step, diagnostics.fit.model
    changes = diagnostics.tangent.project_gradient(step.change)
    # The floor covers loadings without error, such as those of a mode of full rank.
    floor = jnp.finfo(residual_ratio.dtype).eps ** 0.5
    biases = [
        change * residual_ratio * lax.rsqrt(m.variances + floor)
        for change, m in zip(changes, moments, strict=False)
    ]
    mean_square = step.rss_decrease * residual_ratio**2 / count_parameters(model)
    return lax.stop_gradient(measure_ridge_bias(biases, mean_square))
