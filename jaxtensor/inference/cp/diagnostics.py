"""Diagnostics of a general CP fit: its plain covariance, its gradient and its residual."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxtensor.core.canonical import normalize_cp
from jaxtensor.core.data.source import Dense
from jaxtensor.core.fit import Fit
from jaxtensor.core.formats import CP, count_parameters
from jaxtensor.core.kernels import materialize
from jaxtensor.core.linalg.contract import compute_mttkrp
from jaxtensor.core.linalg.scaling import compute_scale
from jaxtensor.inference.common.cp_covariance import Covariance, apply_covariance, compute_variance
from jaxtensor.inference.common.cp_information import (
    Information,
    factorize_information,
    invert_information,
    invert_masked_information,
)
from jaxtensor.inference.cp.ridge import remove_ridge
from jaxtensor.inference.residuals.diagnostics import (
    ResidualDiagnostics,
    as_canonical_tucker,
    diagnose_residual,
)
from jaxtensor.inference.tucker.diagnostics import compute_explained_share


class BoundScore(NamedTuple):
    """The decrease of rss / sigma^2 without the bounds, and the number of active bounds."""

    statistic: Array
    active_count: Array


class GeneralDiagnostics(NamedTuple):
    """A general CP model of the data, and how well it fits.

    Attributes
    ----------
    model
        The fit, with unit vectors.
    observed_count
        The number of observed entries, which is an array only with a mask.
    covariance
        The plain covariance, for the observed entries.
    converged
        Without the data, whether the estimator converged to a least-squares optimum.
    step
        With the data, the Gauss-Newton step that the bounds allow, in the data's units.
    ridge_shift
        The relative size of the step that removes a fit's ridge from `model`, or 0 without one.
    """

    model: CP
    residual_norm: Array
    explained: Array
    observed_count: Array | int
    information: Information
    covariance: Covariance
    converged: Array | bool = True
    step: list[Array] | None = None
    bound_score: BoundScore | None = None
    residual: ResidualDiagnostics = ResidualDiagnostics()
    ridge_shift: Array | float = 0.0

    @property
    def df(self) -> Array | int:
        """The residual degrees of freedom."""
        return self.observed_count - count_parameters(self.model)

    @property
    def observed_share(self) -> Array | float:
        """The fraction of the entries that is observed."""
        return self.observed_count / float(math.prod(self.model.shape))


def diagnose_general_fit(fit: Fit) -> GeneralDiagnostics:
    """Build the diagnostics from `fit` alone; the residual tests are skipped."""
    model, observed, dtype = fit.model, None, fit.residual_norm.dtype
    if fit.mask is not None:
        observed = jnp.broadcast_to(fit.mask, model.shape).astype(dtype)
    diagnostics = _diagnose_model(model, fit.residual_norm, observed)
    diagnostics = _remove_ridge(diagnostics, observed, fit.regularized, fit.objective.nonnegative)
    return diagnostics._replace(converged=fit.info.converged & fit.least_squares)


def diagnose_general_data(
    model: CP, source: Dense, nonnegative: tuple[int, ...], regularized: Array | None = None
) -> GeneralDiagnostics:
    """Compute the diagnostics on the data, for a model with columns of any length."""
    model = normalize_cp(jax.tree.map(lambda leaf: leaf.astype(source.dtype), model))
    observed = source.observed
    diagnostics = _diagnose_model(model, source.compute_residual_norm(None, model), observed)
    diagnostics = _remove_ridge(diagnostics, observed, regularized, nonnegative)
    model, factors, residual_norm = (
        diagnostics.model,
        diagnostics.model.factors,
        diagnostics.residual_norm,
    )
    covariance, count = diagnostics.covariance, diagnostics.observed_count
    scale = compute_scale(residual_norm) / count**0.5
    residual = materialize(lambda scale: source.compute_residual(model) / scale, scale)
    gradients = _compute_gradients(lax.stop_gradient(residual), factors)

    is_active = [
        (factor == 0) & (gradient <= 0) & (mode in nonnegative)
        for mode, (factor, gradient) in enumerate(zip(factors, gradients, strict=True))
    ]
    free_gradients = [jnp.where(a, 0, g) for a, g in zip(is_active, gradients, strict=True)]
    step = [part * scale for part in apply_covariance(covariance, free_gradients)]
    variance, bound_score = count / jnp.maximum(diagnostics.df, 1).astype(source.dtype), None
    if nonnegative:
        active_count = jnp.sum(jnp.concatenate(is_active), dtype=source.dtype)
        multipliers = list(map(jnp.subtract, gradients, free_gradients))
        bound_score = BoundScore(compute_variance(covariance, multipliers) / variance, active_count)

    fit_tangent = None
    if observed is not None or nonnegative:
        fit_tangent = functools.partial(_fit_tangent, *lax.stop_gradient((factors, covariance)))
    spans, parameter_count = as_canonical_tucker(model), count_parameters(model)
    tests = diagnose_residual(
        residual, residual_norm, spans, parameter_count, None, observed, fit_tangent
    )
    return diagnostics._replace(step=step, bound_score=bound_score, residual=tests)


def _diagnose_model(model: CP, residual_norm: Array, observed: Array | None) -> GeneralDiagnostics:
    information = factorize_information(model.factors)
    count: Array | int = math.prod(model.shape)
    if observed is None:
        covariance = invert_information(information)
    else:
        count = jnp.sum(observed != 0).astype(observed.dtype)
        covariance = invert_masked_information(information, model.factors, observed)
    explained = compute_explained_share(model, residual_norm, observed)
    return GeneralDiagnostics(model, residual_norm, explained, count, information, covariance)


def _remove_ridge(
    diagnostics: GeneralDiagnostics,
    observed: Array | None,
    regularized: Array | None,
    nonnegative: tuple[int, ...],
) -> GeneralDiagnostics:
    if observed is None or regularized is None:
        return diagnostics
    model, norm, shift = remove_ridge(
        diagnostics.model,
        diagnostics.residual_norm,
        observed,
        diagnostics.covariance,
        regularized,
        nonnegative,
    )
    return diagnostics._replace(model=model, residual_norm=norm, ridge_shift=shift)


def _compute_gradients(residual: Array, factors: Sequence[Array]) -> list[Array]:
    return [compute_mttkrp(residual, factors, mode) for mode in range(residual.ndim)]


def _fit_tangent(factors: list[Array], covariance: Covariance, tensor: Array) -> Array:
    """Return the first-order change of the model that fits `tensor` best, without bounds."""
    steps = apply_covariance(covariance, _compute_gradients(tensor, factors))
    terms = [
        jnp.hstack([step if j == mode else factor for j in range(tensor.ndim)])
        for mode, (factor, step) in enumerate(zip(factors, steps, strict=True))
    ]
    return CP(jnp.ones_like(terms[0][0]), terms).to_tensor()
