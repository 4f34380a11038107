"""The errors of CP components that need not be orthogonal. Heuristic, checked by simulation."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import Array

from jaxtensor.core.executables import jit
from jaxtensor.core.formats import CP, count_parameters
from jaxtensor.core.iterate import map_in_batches
from jaxtensor.core.kernels import matmul
from jaxtensor.core.kernels.thresholds import get_block_sizes
from jaxtensor.core.linalg.contract import compute_mttkrp
from jaxtensor.core.linalg.scaling import compute_scale
from jaxtensor.core.pytree import pytree_dataclass, static_field
from jaxtensor.inference.common import calibration
from jaxtensor.inference.common.cp_covariance import (
    Covariance,
    VectorMoments,
    compute_component_variances,
    compute_entry_variances,
    compute_variance,
    compute_vector_moments,
    compute_vector_traces,
    sum_pair_variances,
)
from jaxtensor.inference.common.cp_information import calibrate_covariance, invert_information
from jaxtensor.inference.common.estimate import Estimate, build_estimate
from jaxtensor.inference.common.f_distribution import KNOWN_SIGMA_DF
from jaxtensor.inference.common.regions import Region
from jaxtensor.inference.cp.checks import GeneralCPChecks, check_general_fit
from jaxtensor.inference.cp.diagnostics import GeneralDiagnostics
from jaxtensor.inference.cp.error_model import compute_tail_factor
from jaxtensor.inference.tucker.intervals import (
    MIN_SQUARED_COSINE,
    estimate_linear_form,
    select_rows,
)
from jaxtensor.inference.tucker.whitening import FactorCovariance


@pytree_dataclass
class GeneralErrorModel:
    """The distribution of a general CP fit's error, under either method.

    Attributes
    ----------
    moments
        For each mode, those of the unit vectors' errors.
    vector_scales
        By component, the factor from `covariance` to that of a unit vector.
    entry_unit
        The factor from the root of a variance under `covariance` to an entry's standard error.
    residual_df, interval_df
        The degrees of freedom of sigma, and those that it would have without a mask.
    interval_inflation
        The factor on standard errors that makes up for the difference between those two.
    corrects_bias
        Whether loadings allow for their shrinkage.
    """

    model: CP
    covariance: Covariance
    moments: list[VectorMoments]
    weights: Estimate
    vector_scales: Array
    entry_unit: Array
    kurtosis: Array
    claim: Array
    residual_df: Array
    interval_inflation: Array
    interval_df: float = static_field()
    corrects_bias: bool = static_field()
    nonnegative: tuple[int, ...] = static_field()

    @jit(static_argnums=(1, 2))
    def build_region(self, mode: int, component: int) -> Region:
        """Return the region for one vector."""
        center, moments = self.model.factors[mode][:, component, None], self.moments[mode]
        tail_factor = compute_tail_factor(self.model, self.kurtosis, mode, component)
        degrees = moments.degrees[component] / tail_factor
        return Region(center, moments.traces[component], degrees, self.claim, self.residual_df)

    def estimate_weights(self) -> Estimate:
        """Return the weights."""
        return self.weights

    @jit(static_argnames="mode")
    def estimate_linear_forms(self, mode: int, direction: Array | None) -> Estimate:
        """Estimate the true vectors' inner products with `direction` or, if None, their entries."""
        factor = self.model.factors[mode]
        if direction is None:
            estimate = self._correct_products(mode, factor, self.moments[mode].variances)
            return dataclasses.replace(estimate, nonnegative=mode in self.nonnegative)
        scale = compute_scale(direction)
        products = matmul(direction[None] / scale, factor)[0]
        gradients = list(map(jnp.zeros_like, self.model.factors))
        gradients[mode] = direction[:, None] / scale - factor * products
        variances = compute_component_variances(self.covariance, gradients) * self.vector_scales
        estimate = self._correct_products(mode, products, variances)
        return jax.tree.map(lambda leaf: leaf * scale, estimate)

    @jit
    def estimate_entries(self, indices: Array | None) -> Estimate:
        """Return all entries of the noiseless tensor, or those at `indices`."""
        (weights, factors), covariance = self.model, self.covariance
        if indices is None:
            variances = compute_entry_variances(covariance, factors)
            return self._build_estimate(self.model.to_tensor(), self._scale_errors(variances))
        flat = indices.reshape(-1, len(factors))

        def compute_moments(position: Array) -> tuple[Array, Array]:
            part, rows = covariance, select_rows(factors, flat[position])
            for mode, index in enumerate(flat[position]):
                part = part.select_row(mode, index)
            return jnp.sum(math.prod(rows, start=weights)), sum_pair_variances(part, rows)

        values = variances = jnp.zeros(0, weights.dtype)
        if len(flat):
            batch_size = get_block_sizes().refit_entries // (len(weights) * covariance.width)
            values, variances = map_in_batches(compute_moments, len(flat), batch_size)
        errors = self._scale_errors(variances.reshape(indices.shape[:-1]))
        return self._build_estimate(values.reshape(errors.shape), errors)

    @jit
    def estimate_functional(self, weights: Array) -> Estimate:
        """Return the inner product of the noiseless tensor with `weights`."""
        scale, factors = compute_scale(weights), self.model.factors
        gradients = [compute_mttkrp(weights / scale, factors, j) for j in range(weights.ndim)]
        value = jnp.sum(gradients[0] * factors[0] * self.model.weights) * scale
        error = self._scale_errors(compute_variance(self.covariance, gradients)) * scale
        return self._build_estimate(value, error)

    def _scale_errors(self, variances: Array) -> Array:
        return jnp.sqrt(variances) * self.entry_unit

    def _build_estimate(self, values: Array, errors: Array) -> Estimate:
        errors = errors * self.interval_inflation
        return build_estimate(values, errors, self.claim, self.interval_df)

    def _correct_products(self, mode: int, products: Array, variances: Array) -> Estimate:
        if self.corrects_bias:
            _, traces, degrees = self.moments[mode]
            shares = variances / jnp.where(traces > 0, traces, 1)
            covariance = FactorCovariance(shares, 1, degrees, jnp.diag(traces))
            products, variances = estimate_linear_form(products, shares, covariance)
        # The entry of a vector that is nearly a coordinate axis has no error but rounding.
        rounding = jnp.finfo(products.dtype).eps * products
        return self._build_estimate(products, jnp.sqrt(variances + rounding**2))


def build_general_error_model(
    diagnostics: GeneralDiagnostics,
    sigma: Array,
    is_sigma_known: bool,
    kurtosis: Array,
    nonnegative: tuple[int, ...],
    is_calibrated: bool,
) -> tuple[GeneralCPChecks, GeneralErrorModel]:
    """Return the checks, and the calibrated errors or the plain ones, which ignore the checks."""
    model, plain, information = diagnostics.model, diagnostics.covariance, diagnostics.information
    factors, order = model.factors, len(model.factors)
    unit = calibration.compute_noise_unit(model.weights, sigma, model.shape)
    strengths = jnp.maximum(jnp.abs(model.weights) / unit, calibration.MIN_STRENGTH)

    def compute_moments(covariance: Covariance) -> tuple[list[VectorMoments], Array, Array]:
        moments = [compute_vector_moments(covariance, f, mode) for mode, f in enumerate(factors)]
        traces = jnp.stack([mode_moments.traces for mode_moments in moments])
        return moments, traces, compute_component_variances(covariance, factors)

    moments, plain_traces, weight_variances = compute_moments(plain)
    mask_inflations = jnp.ones_like(strengths)
    if plain.roots is not None:
        complete_traces = compute_vector_traces(invert_information(information), factors)
        mask_inflations = jnp.sum(plain_traces, axis=0) / jnp.sum(complete_traces, axis=0)
    covariance, curvature_ratio = calibrate_covariance(
        plain, information, jnp.copysign(strengths, model.weights), mask_inflations
    )
    vectors = [factor.T[:, :, None] for factor in factors]
    discounts = jax.vmap(calibration.compute_outlier_discount, (0, None))(vectors, kurtosis)
    margins = discounts * strengths / jnp.sum(_compute_root(plain_traces), axis=0)
    known_sigma = sigma if is_sigma_known else None
    checks = check_general_fit(
        diagnostics,
        unit,
        known_sigma,
        jnp.min(margins),
        curvature_ratio,
        plain_traces,
        weight_variances,
    )

    complete_df = max(math.prod(model.shape) - count_parameters(model), 1)
    interval_df = KNOWN_SIGMA_DF if is_sigma_known else float(complete_df)
    df = jnp.asarray(interval_df if is_sigma_known else diagnostics.df, unit.dtype).clip(1)
    deflations = widenings = jnp.ones_like(strengths)
    if is_calibrated:
        z_scores = strengths / jnp.sqrt(weight_variances)
        widenings = calibration.compute_widening(z_scores, margins, checks.required_margin, df)
        moments, traces, weight_variances = compute_moments(covariance)
        excess = plain_traces + (order - 1) * _compute_root(plain_traces * traces)
        squared_deflations = 1 - jnp.mean(excess, axis=0) / strengths**2
        deflations = jnp.sqrt(jnp.fmax(squared_deflations, MIN_SQUARED_COSINE))
    claim = checks.passed if is_calibrated else jnp.isfinite(jnp.sum(plain_traces) * unit)
    inflation = calibration.compute_interval_inflation(df, interval_df)
    weight_errors = jnp.sqrt(weight_variances) * inflation / deflations * unit
    scales = widenings / strengths**2
    return checks, GeneralErrorModel(
        model=model,
        covariance=covariance if is_calibrated else plain,
        moments=[
            VectorMoments(m.variances * scales, m.traces * scales, m.degrees) for m in moments
        ],
        weights=build_estimate(model.weights * deflations, weight_errors, claim, interval_df),
        vector_scales=scales,
        entry_unit=unit * calibration.compute_entry_widening(widenings),
        kurtosis=kurtosis,
        claim=claim,
        residual_df=df,
        interval_inflation=inflation,
        interval_df=interval_df,
        corrects_bias=is_calibrated,
        nonnegative=nonnegative,
    )


def _compute_root(values: Array) -> Array:
    """Return the square root, with a finite derivative at the zero of a mode of dimension 1."""
    return jnp.sqrt(jnp.maximum(values, jnp.finfo(values.dtype).tiny))
