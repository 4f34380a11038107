"""The derivative of a Tucker regression with respect to its data."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import cho_solve

from jaxtensor.core.autodiff import (
    attach_implicit_derivative,
    convert_step_to_tangent,
    normalize_model,
)
from jaxtensor.core.data.samples import Samples
from jaxtensor.core.data.source import Dense
from jaxtensor.core.formats import Tucker
from jaxtensor.core.implicit import DataJvp, LinearMap, Solver
from jaxtensor.core.kernels import compute_gram, matmul
from jaxtensor.core.linalg.contract import compute_slice_squares, unfold
from jaxtensor.core.linalg.orthogonal import project_onto_complement
from jaxtensor.core.linalg.scaling import add_diagonal, compute_scale, invert_resolved
from jaxtensor.core.regression_fit import RegressionFit
from jaxtensor.estimators.regression.solvers import (
    Problem,
    build_core_regressors,
    build_factor_regressors,
    factor_normal_matrix,
)


def attach_derivative(
    fit: RegressionFit, samples: Samples, y: Array, ridge: Array | None
) -> RegressionFit:
    """Give a fit to constant data the derivative of the minimum of its loss."""
    rule = functools.partial(_compute_tangents, fit.has_intercept)
    fields = "model", "intercept", "residual_norm"
    return attach_implicit_derivative(fit, (samples, y, ridge), rule, fields)


def _compute_tangents(
    centred: bool, fitted: tuple, data: tuple, data_jvp: DataJvp, solve: Solver
) -> tuple:
    """The Hessian needs only the regressors and one weighted sum of X, so its solve reads no X."""
    (model, _, residual_norm), (samples, y, ridge) = fitted, data
    normalized, scale = normalize_model(model)
    center_values = Problem(samples, y, centred).center_values
    regressors, means = zip(
        *map(center_values, _build_regressors(samples, normalized)), strict=True
    )
    x_scale = lax.stop_gradient(compute_scale(regressors[0]))
    blocks = [block / x_scale for block in regressors]
    residuals = center_values(y)[0] / x_scale / scale - matmul(normalized.core.ravel(), blocks[0])

    def apply_jacobian(step: Tucker, blocks: list[Array] = blocks) -> Array:
        return sum(map(matmul, _as_vectors(step), blocks), start=jnp.zeros((), y.dtype))

    def apply_transpose(values: Array) -> Tucker:
        return _as_model([matmul(block, values) for block in blocks], normalized)

    def compute_gradient(model: Tucker, cross: Array) -> Tucker:
        return jax.grad(Dense(cross / x_scale).compute_inner_product)(model)

    cross = samples.compute_weighted_sum(residuals)

    def compute_penalty_gradient(model: Tucker, ridge: Array) -> Tucker:
        weight = ridge / x_scale / x_scale / 2
        return jax.grad(lambda m: weight * Dense(cross).compute_squared_norm(m))(model)

    def compute_descent(model: Tucker, cross: Array, ridge: Array | None) -> Tucker:
        """Return the negative gradient of the loss, at fixed residuals."""
        descent = compute_gradient(model, cross)
        if ridge is None:
            return descent
        return jax.tree.map(jnp.subtract, descent, compute_penalty_gradient(model, ridge))

    apply_residual_hessian = jax.linearize(lambda m: compute_descent(m, cross, ridge), normalized)[
        1
    ]

    def apply_hessian(step: Tucker) -> Tucker:
        gauss_newton = apply_transpose(apply_jacobian(step))
        return jax.tree.map(jnp.subtract, gauss_newton, apply_residual_hessian(step))

    residual_tangent = data_jvp(lambda xy: xy[1] - xy[0].compute_inner_product(model.to_tensor()))
    design_term = data_jvp(
        lambda xy: compute_descent(normalized, xy[0].compute_weighted_sum(residuals), xy[2])
    )
    residual_term = apply_transpose(residual_tangent / x_scale / scale)
    gradient_tangent = jax.tree.map(lambda a, b: -a - b, residual_term, design_term)
    precondition = _build_preconditioner(
        normalized, blocks, Problem(samples, y, centred, ridge).scale_ridge(x_scale)
    )
    step = solve(apply_hessian, gradient_tangent, precondition)

    offset = jnp.mean(residual_tangent) * centred + scale * apply_jacobian(step, list(means))
    norm_gradient = residuals * (x_scale * scale / jnp.where(residual_norm == 0, 1, residual_norm))
    if ridge is not None:
        # Without a penalty, the residual's norm is stationary in the model.
        residual_tangent += x_scale * scale * apply_jacobian(step)
    norm_tangent = jnp.sum(norm_gradient * residual_tangent)
    return convert_step_to_tangent(normalized, step, scale), offset, norm_tangent


def _build_regressors(samples: Samples, model: Tucker) -> list[Array]:
    """Return the derivatives of the predictions in the core, and in each transposed factor."""
    core, factors = model
    projections = [samples.project(None, factors, mode)[0] for mode in range(core.ndim)]
    blocks = [build_factor_regressors(z, unfold(core, k).T, k) for k, z in enumerate(projections)]
    return [build_core_regressors(projections[0], factors[0], 0), *blocks]


def _build_preconditioner(model: Tucker, blocks: list[Array], ridge: Array | None) -> LinearMap:
    """Solve each block's normal equations, which absorbs the correlations of the covariates."""
    grams, squares = list(map(compute_gram, blocks)), compute_slice_squares(model.core)
    if ridge is not None:
        weights: list = [1, *map(jnp.repeat, squares, model.shape)]
        grams = [add_diagonal(gram, ridge * w) for gram, w in zip(grams, weights, strict=True)]
    choleskys = list(map(factor_normal_matrix, grams))

    def project_out(tangent: Tucker) -> Tucker:
        parts = zip(model.factors, tangent.factors, squares, strict=True)
        factors = [project_onto_complement(f, t) * (invert_resolved(s, 2) > 0) for f, t, s in parts]
        return Tucker(tangent.core, factors)

    def precondition(gradient: Tucker) -> Tucker:
        pairs = zip(choleskys, _as_vectors(project_out(gradient)), strict=True)
        return project_out(
            _as_model([cho_solve((cholesky, True), part) for cholesky, part in pairs], model)
        )

    return precondition


def _as_vectors(model: Tucker) -> list[Array]:
    return [model.core.ravel(), *(factor.T.ravel() for factor in model.factors)]


def _as_model(vectors: list[Array], template: Tucker) -> Tucker:
    factors = [
        part.reshape(rank, -1).T for part, rank in zip(vectors[1:], template.rank, strict=True)
    ]
    return Tucker(vectors[0].reshape(template.rank), factors)
