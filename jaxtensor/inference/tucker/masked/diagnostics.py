"""Diagnostics of a masked Tucker fit: its covariance, the bias of its ridge, its residual."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxtensor.core.canonical import canonicalize_tucker
from jaxtensor.core.data.masked import Masked
from jaxtensor.core.fit import Fit
from jaxtensor.core.formats import Tucker, count_parameters, orthonormalize_factors
from jaxtensor.core.kernels import materialize, matmul
from jaxtensor.core.linalg.orthogonal import eigh
from jaxtensor.core.linalg.scaling import add_diagonal, compute_scale
from jaxtensor.core.ridge import compute_ridge, create_prior
from jaxtensor.inference.residuals.diagnostics import ResidualDiagnostics, diagnose_residual
from jaxtensor.inference.tucker.diagnostics import FitDiagnostics, compute_explained_share
from jaxtensor.inference.tucker.masked.covariance import (
    Covariance,
    compute_inner_product,
    estimate_max_design_effect,
    invert_information,
)
from jaxtensor.inference.tucker.masked.tangent import Parameters, Tangent, build_tangent


class RidgeStep(NamedTuple):
    """The Gauss-Newton step from the optimum under the ridge to that of least squares.

    Attributes
    ----------
    change
        In units of the residual's norm. It is zero for a fit without the ridge.
    rss_decrease
        The fraction of the rss that the step removes.
    """

    change: Parameters
    rss_decrease: Array

    def select(self, is_regularized: Array | bool) -> "RidgeStep":
        """Return this step for a regularised fit, and otherwise zero."""
        return jax.tree.map(lambda leaf: jnp.where(is_regularized, leaf, 0), self)


class MaskedDiagnostics(NamedTuple):
    """A Tucker model of the observed entries, and how well they determine it.

    Attributes
    ----------
    converged
        Whether the estimator, if it is known, reported convergence.
    max_design_effect
        The largest factor by which the mask multiplies the variance of a functional.
    slice_information
        For the slices of each mode in turn, the least fraction of a complete slice's information
        that they hold about any combination of their loadings.
    excess_rss
        The fraction of the rss that a Gauss-Newton step to the fit's own optimum would remove.
    """

    fit: FitDiagnostics
    explained: Array
    observed_count: Array
    tangent: Tangent
    covariance: Covariance
    step: RidgeStep
    converged: Array | bool
    max_design_effect: Array
    slice_information: Array
    excess_rss: Array | float = 0.0

    @property
    def df(self) -> Array:
        """The residual degrees of freedom."""
        return self.observed_count - count_parameters(self.fit.model)

    @property
    def observed_share(self) -> Array:
        """The fraction of the entries that is observed."""
        return self.observed_count / float(math.prod(self.fit.model.shape))


def diagnose_masked_fit(fit: Fit) -> MaskedDiagnostics:
    """Build the diagnostics from `fit` alone; the residual tests are skipped."""
    assert fit.mask is not None
    observed = jnp.broadcast_to(fit.mask, fit.model.shape).astype(fit.residual_norm.dtype)
    converged = fit.info.converged & fit.least_squares
    diagnostics = _diagnose_model(fit.model, fit.residual_norm, observed, converged)
    is_regularized = False if fit.regularized is None else fit.regularized
    return diagnostics._replace(step=diagnostics.step.select(is_regularized))


def diagnose_masked_data(
    model: Tucker, source: Masked, converged: Array | bool
) -> MaskedDiagnostics:
    """Compute the diagnostics on the data, for a model in any form, with or without the ridge."""
    model = jax.tree.map(lambda leaf: leaf.astype(source.dtype), model)
    model, observed = canonicalize_tucker(orthonormalize_factors(model)), source.observed
    residual_norm = source.compute_residual_norm(None, model)
    diagnostics = _diagnose_model(model, residual_norm, observed, converged)
    scale = compute_scale(residual_norm)
    residual = materialize(lambda scale: source.compute_residual(model) / scale, scale)

    gradient, step = diagnostics.tangent.compute_gradient(residual), diagnostics.step
    plain_excess = diagnostics.covariance.compute_variance(gradient)
    ridge_excess = plain_excess - 2 * compute_inner_product(gradient, step.change)
    ridge_excess += step.rss_decrease
    # A bare model does not say whether it has the ridge, so the nearer optimum counts.
    return diagnostics._replace(
        fit=diagnostics.fit._replace(residual=_test_residual(residual, observed, diagnostics)),
        step=step.select(ridge_excess < plain_excess),
        excess_rss=jnp.minimum(plain_excess, ridge_excess),
    )


def _diagnose_model(
    model: Tucker, residual_norm: Array, observed: Array, converged: Array | bool
) -> MaskedDiagnostics:
    """Return the diagnostics of a canonical model, taking it for the optimum under the ridge."""
    tangent = build_tangent(model)
    information = tangent.compute_information(observed)
    covariance = invert_information(tangent, information)
    ridge = compute_ridge(model, residual_norm, create_prior(model, Masked(observed, observed)))
    core = model.core.ravel() / compute_scale(residual_norm)
    gradient = tangent.lift_core(matmul(ridge.compute_core_matrix(model.core), core))
    change = covariance.apply(gradient)
    return MaskedDiagnostics(
        fit=FitDiagnostics(model, residual_norm, None, jnp.zeros_like(residual_norm)),
        explained=compute_explained_share(model, residual_norm, observed),
        observed_count=jnp.sum(observed != 0).astype(observed.dtype),
        tangent=tangent,
        covariance=covariance,
        step=RidgeStep(change, compute_inner_product(gradient, change)),
        converged=converged,
        max_design_effect=estimate_max_design_effect(covariance, tangent),
        slice_information=_compute_min_eigenvalues(lax.stop_gradient(information.rows[:-1])),
    )


def _compute_min_eigenvalues(grams: list[Array]) -> Array:
    """Return the least eigenvalue of each matrix, in one batch. All eigenvalues are at most 1."""
    size, padded = max(stack.shape[1] for stack in grams), []
    for stack in grams:
        rank = stack.shape[1]
        stack = jnp.pad(stack, ((0, 0), (0, size - rank), (0, size - rank)))
        padded.append(jax.vmap(add_diagonal, (0, None))(stack, jnp.arange(size) >= rank))
    return jnp.maximum(jax.vmap(eigh)(jnp.nan_to_num(jnp.concatenate(padded)))[0][:, 0], 0)


def _test_residual(
    residual: Array, observed: Array, diagnostics: MaskedDiagnostics
) -> ResidualDiagnostics:
    """Test a residual of unit norm."""
    model, residual_norm = diagnostics.fit[:2]
    tangent, covariance = lax.stop_gradient((diagnostics.tangent, diagnostics.covariance))

    def fit_tangent(tensor: Array) -> Array:
        return tangent.expand(covariance.apply(tangent.compute_gradient(tensor)))

    residual *= jnp.sqrt(diagnostics.observed_count)
    return diagnose_residual(
        residual, residual_norm, model, count_parameters(model), None, observed, fit_tangent
    )
