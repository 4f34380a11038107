"""Diagnostics of a Tucker or CP fit, computed from the data or from the fit alone."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxtensor.core.canonical import canonicalize_tucker
from jaxtensor.core.fit import Fit, compute_explained_ratio
from jaxtensor.core.formats import CP, Tucker, compute_core_singular_values, count_parameters
from jaxtensor.core.iterate import get_default_tolerance
from jaxtensor.core.kernels import compute_inner_products, matmul
from jaxtensor.core.linalg.contract import compute_mttkrp, multiply_grams, project, unfold
from jaxtensor.core.linalg.orthogonal import orthonormalize, reduce_to_square, singular_values
from jaxtensor.core.linalg.scaling import compute_scale, estimate_sigma, normalize_with_fallback
from jaxtensor.core.linalg.solve import solve_gram
from jaxtensor.core.linalg.subspace import (
    apply_power_step,
    compute_leading_subspace,
    measure_subspace_change,
)
from jaxtensor.estimators.cp.solvers import update_vectors
from jaxtensor.inference.residuals.diagnostics import (
    ResidualDiagnostics,
    as_canonical_tucker,
    diagnose_residual,
)
from jaxtensor.inference.residuals.moments import standardize_residual, sum_squares


class FitDiagnostics(NamedTuple):
    """A least-squares Tucker or CP model of the data, and how well it fits.

    Attributes
    ----------
    model
        A canonical `Tucker`, or a `CP` with unit vectors.
    projected_values
        For each mode, the leading singular values of the data projected on the other factors. For
        CP, the norm of the data contracted with each component's other vectors.
    step_norms
        For each mode, the sin-theta distance that its factor would move in a further sweep.
    unweighted_leftover
        For whitened data whose residual holds signal, `residual.leftover` in the original units.
    """

    model: Any
    residual_norm: Array
    projected_values: Any
    step_norms: Array
    residual: ResidualDiagnostics = ResidualDiagnostics()
    unweighted_leftover: Array | float = 0.0

    def select_tests(self, check_residual: bool) -> "FitDiagnostics":
        """Return the diagnostics after `ResidualDiagnostics.select_tests`."""
        return self._replace(residual=self.residual.select_tests(check_residual))


def diagnose_fit(fit: Fit) -> FitDiagnostics:
    """Build the diagnostics from `fit` alone; the residual tests are skipped."""
    model, order, change = fit.model, len(fit.model.factors), fit.info.residual
    # At convergence the projected singular values are the model's own.
    if isinstance(model, CP):
        values: Any = jnp.tile(jnp.abs(model.weights), (order, 1))
    else:
        values = compute_core_singular_values(model.core)
    if fit.least_squares:
        # The last sweep's change bounds the next one's, but is uninformative within the tolerance.
        step_norm = jnp.where(change <= get_default_tolerance(change.dtype), 0, change)
    else:
        step_norm = jnp.full_like(change, jnp.inf)
    return FitDiagnostics(model, fit.residual_norm, values, jnp.full(order, step_norm))


def diagnose_data(factors: list[Array], tensor: Array) -> FitDiagnostics:
    """Compute the diagnostics on `tensor`, from only the column spaces of `factors`."""
    bases = [orthonormalize(factor.astype(tensor.dtype)) for factor in factors]
    values, step_norms = [], []
    for mode, basis in enumerate(bases):
        matrix = unfold(project(tensor, bases, mode), mode)
        leading = compute_leading_subspace(matrix, basis.shape[1], exact=True)
        values.append(singular_values(reduce_to_square(matmul(leading.T, matrix))))
        step_norms.append(measure_subspace_change(basis, *apply_power_step(matrix, basis)))
    model = canonicalize_tucker(Tucker(project(tensor, bases), bases))
    residual, residual_norm = standardize_residual(tensor, model)
    diagnostics = diagnose_residual(residual, residual_norm, model, count_parameters(model))
    return FitDiagnostics(model, residual_norm, values, jnp.stack(step_norms), diagnostics)


def resolve_sigma(residual_norm: Array, known_sigma: ArrayLike | None, df: Array | float) -> Array:
    """Return sigma if it is known, and otherwise its estimate on `df` degrees of freedom."""
    if known_sigma is not None:
        return jnp.asarray(known_sigma, residual_norm.dtype)
    if isinstance(df, Array):
        return residual_norm / jnp.sqrt(jnp.where(df > 0, df, jnp.nan))
    return estimate_sigma(residual_norm, df)


def compute_explained_share(
    model: Tucker | CP, residual_norm: Array, observed: Array | None = None
) -> Array:
    """Return 1 - rss / the data's sum of squares, for a least-squares fit in canonical form."""
    if observed is None:
        return compute_explained_ratio(model, residual_norm)
    scale = compute_scale(model[0])
    squared_norm = sum_squares(observed * type(model)(model[0] / scale, model.factors).to_tensor())
    return squared_norm / compute_scale(squared_norm + (residual_norm / scale) ** 2)


def diagnose_cp_data(factors: list[Array], tensor: Array) -> FitDiagnostics:
    """Compute the diagnostics on `tensor`, from only the directions of the vectors."""
    factors = [factor.astype(tensor.dtype) for factor in factors]
    factors = [normalize_with_fallback(factor, factor)[0] for factor in factors]
    values, step_norms = [], []
    for mode, factor in enumerate(factors):
        mttkrp, gram = compute_mttkrp(tensor, factors, mode), multiply_grams(factors, mode)
        values.append(normalize_with_fallback(mttkrp, factor)[1])
        step_norms.append(update_vectors(mttkrp, factor, gram)[2])
    gram *= compute_inner_products(factor, factor)
    model = CP(solve_gram(gram, jnp.sum(mttkrp * factor, axis=0)), factors)
    residual, residual_norm = standardize_residual(tensor, model)
    spans = as_canonical_tucker(model)
    diagnostics = diagnose_residual(residual, residual_norm, spans, count_parameters(model))
    return FitDiagnostics(
        model, residual_norm, jnp.stack(values), jnp.stack(step_norms), diagnostics
    )
