"""Noise whose standard deviation is a product of one scale per slice of each mode."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxtensor.core.canonical import canonicalize_tucker
from jaxtensor.core.data.source import Dense
from jaxtensor.core.fit import Fit
from jaxtensor.core.formats import Tucker, count_tucker_parameters, orthonormalize_factors
from jaxtensor.core.kernels import compute_inner_products, matmul
from jaxtensor.core.linalg.contract import compute_outer_product
from jaxtensor.core.linalg.scaling import compute_scale
from jaxtensor.core.linalg.solve import solve
from jaxtensor.estimators.tucker.fit import fit_hooi
from jaxtensor.inference.residuals.diagnostics import diagnose_residual
from jaxtensor.inference.residuals.moments import (
    NoiseProfile,
    compute_noise_profile,
    standardize_residual,
    sum_fibres,
    sum_slices,
)
from jaxtensor.inference.tucker.diagnostics import FitDiagnostics, diagnose_fit

_FIT_COUNT = 4
_MAX_SWEEPS, _TOLERANCE = 200, None
# One round changes no slice's variance by more than this, so that a slice of zeros stays finite.
_MIN_VARIANCE_RATIO = 1e-4


def fit_whitened(tensor: Array, rank: tuple[int, ...]) -> tuple[list[Array], FitDiagnostics]:
    """Return each mode's slice scales, and a fit to the tensor divided by their outer product.

    Scaling slices keeps the Tucker rank. The initial scales are the slices' root mean squares, so
    that a noisy slice is not fitted as a component. Later rounds estimate them from the residual.
    """
    parameter_count = count_tucker_parameters(tensor.shape, rank)
    squares = jnp.square(tensor / compute_scale(tensor))
    variances = [sums / compute_scale(jnp.mean(sums)) for sums in sum_slices(sum_fibres(squares))]

    def refit_whitened(
        scales: list[Array], variances: list[Array]
    ) -> tuple[list[Array], Fit, NoiseProfile]:
        scales = list(map(_update_scales, scales, variances))
        whitened = tensor / compute_outer_product(scales)
        fit = fit_hooi(Dense(whitened), None, rank, _MAX_SWEEPS, _TOLERANCE, True)
        residual = standardize_residual(whitened, fit.model)[0]
        return scales, fit, compute_noise_profile(residual, fit.model, parameter_count)

    def run_round(_: int, state: tuple) -> tuple:
        return refit_whitened(state[0], state[2].slice_variances)

    _, fit, profile = jax.tree.map(
        jnp.zeros_like, jax.eval_shape(refit_whitened, variances, variances)
    )
    scales = [jnp.ones_like(vector) for vector in variances]
    first = scales, fit, profile._replace(slice_variances=variances)
    scales, fit, _ = lax.fori_loop(0, _FIT_COUNT, run_round, first)
    whitened = tensor / compute_outer_product(scales)
    residual, residual_norm = standardize_residual(whitened, fit.model)
    diagnostics = diagnose_residual(residual, residual_norm, fit.model, parameter_count, scales)
    return scales, diagnose_fit(fit)._replace(residual=diagnostics)


def _update_scales(scales: Array, variances: Array) -> Array:
    scales = scales * jnp.sqrt(jnp.maximum(variances, _MIN_VARIANCE_RATIO))
    return scales / jnp.sqrt(jnp.mean(scales**2))


def compute_estimation_cost(shape: tuple[int, ...], df: float) -> tuple[float, list[float]]:
    """Return the factor that estimating the scales adds to errors, and each region's share of it.

    Weights measured on n degrees of freedom add 2/n to the variance, and bias its estimate by 2/n.
    A region has only a share of that cost, since a row ignores its own slice's weight.
    """
    costs = [4 * (size > 1) / max(df / size, 1) for size in shape]
    return math.sqrt(1 + sum(costs)), [1 - cost / (1 + sum(costs)) for cost in costs]


class FactorCovariance(NamedTuple):
    """The error of one factor outside its subspace: a Gaussian matrix of Kronecker covariance.

    Attributes
    ----------
    row_variances
        The diagonal of the covariance between rows; with a mask, one for each column.
    n_rows, row_df
        The trace of that covariance, and its squared trace over the trace of its square.
    covariance
        The covariance between columns.
    """

    row_variances: Array
    n_rows: Array | int
    row_df: Array | int
    covariance: Array


def build_iid_covariance(factor: Array, root: Array) -> FactorCovariance:
    """Return the covariance of a factor's error under iid noise."""
    n_rows = len(factor) - len(root)
    row_variances = jnp.maximum(1 - jnp.sum(factor**2, axis=1), 0)
    return FactorCovariance(row_variances, n_rows, n_rows, matmul(root.T, root))


def unwhiten_model(
    model: Tucker, roots: list[Array], scales: list[Array]
) -> tuple[Tucker, list[FactorCovariance]]:
    """Map a whitened fit, and its factors' errors, back to the data's units."""
    scaled = [scale[:, None] * factor for scale, factor in zip(scales, model.factors, strict=True)]
    unwhitened = canonicalize_tucker(orthonormalize_factors(Tucker(model.core, scaled)))
    factor_covariances = []
    for basis, columns, root, scale in zip(unwhitened.factors, scaled, roots, scales, strict=True):
        root = solve(compute_inner_products(columns, basis), root.T).T
        variances, leverages = scale**2, jnp.sum(basis**2, axis=1)
        compressed = compute_inner_products(basis, variances[:, None] * basis)
        diagonal = variances * (1 - 2 * leverages)
        diagonal += jnp.sum(matmul(basis, compressed) * basis, axis=1)
        diagonal = jnp.maximum(diagonal, 0) * (len(basis) > len(root))
        squares = jnp.sum(variances**2 * (1 - 2 * leverages)) + jnp.sum(compressed**2)
        trace = jnp.sum(diagonal)
        row_df = jnp.clip(trace**2 / compute_scale(squares), 1, len(basis))
        factor_covariances.append(FactorCovariance(diagonal, trace, row_df, matmul(root.T, root)))
    return unwhitened, factor_covariances
