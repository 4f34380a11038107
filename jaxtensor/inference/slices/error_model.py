"""The sandwich errors of a fit, from its derivative in the weights of its units.

Scaling a slice by the root of a weight gives the weighted fit, since the slice's own scores absorb
the scale. That holds with a mask too.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxtensor.core.autodiff import (
    build_preconditioner,
    convert_step_to_tangent,
    normalize_model,
    project_off_factor,
)
from jaxtensor.core.canonical import align, normalize_cp
from jaxtensor.core.data.masked import Masked
from jaxtensor.core.data.source import Dense
from jaxtensor.core.executables import jit
from jaxtensor.core.fit import Fit, Objective
from jaxtensor.core.formats import CP, Tucker, as_tucker_format
from jaxtensor.core.implicit import solve_hessian
from jaxtensor.core.iterate import estimate_rounding, get_default_tolerance, map_in_batches
from jaxtensor.core.kernels import compute_gram
from jaxtensor.core.kernels.sharding import may_be_sharded
from jaxtensor.core.kernels.thresholds import MIN_QUADRATIC_APPROXIMATION_SIZE, get_block_sizes
from jaxtensor.core.linalg.contract import contract_modes
from jaxtensor.core.linalg.orthogonal import orthonormalize
from jaxtensor.core.linalg.scaling import compute_scale
from jaxtensor.core.ridge import compute_penalty
from jaxtensor.core.status import Status
from jaxtensor.estimators.cp.derivative import build_general_preconditioner
from jaxtensor.estimators.cp.fit import fit_orthogonal_cp
from jaxtensor.estimators.cp.general import refit_cp
from jaxtensor.estimators.cp.solvers import AlsOptions, fit_weights
from jaxtensor.estimators.tucker.fit import fit_hooi
from jaxtensor.inference.common.regions import Region, subspace_distance
from jaxtensor.inference.slices.diagnostics import get_strengths
from jaxtensor.inference.slices.units import Units, scale_rows

MAX_SWEEPS, MAX_MARQUARDT_STEPS = 2000, 200
_MAX_LEVERAGE = 0.75
_DEFAULT_OBJECTIVE = Objective()


class Deviations(NamedTuple):
    """One row per unit or draw, scaled so that a sum of squares over the rows is a variance.

    The lists run over the modes, with None for that of the units.

    Attributes
    ----------
    strengths
        Of the CP weights, or of the singular values of all unfoldings, end to end.
    vectors, across
        Of the factors, and of their parts outside the subspace, or across the vector for CP.
    """

    strengths: Array
    vectors: list[Any]
    across: list[Any]


@jit(static_argnames="objective")
def refit_to_convergence(
    source: Dense, model: Tucker | CP, objective: Objective = _DEFAULT_OBJECTIVE
) -> tuple[Dense, Fit, Array]:
    """Return the data divided by its scale, the converged fit to it, and that scale."""
    scale = compute_scale(source.tensor)
    source = dataclasses.replace(source, tensor=source.tensor / scale)
    model = jax.tree.map(lambda leaf: leaf.astype(source.dtype), model)
    if objective.orthogonal_start:
        fit = _accept_near_tolerance(refit_model(source, model, compute_fine_tolerance(source)))
    else:
        start = fit_weights(source, normalize_cp(model).factors)
        fit = refit_cp(source, start, objective, MAX_MARQUARDT_STEPS, None)
    return source, dataclasses.replace(fit, model=align_components(fit.model, model)), scale


def _accept_near_tolerance(fit: Fit) -> Fit:
    """Rounding can hold a fit just above the fine tolerance; count that as converged."""
    is_near_tolerance = fit.info.residual <= get_default_tolerance(jnp.float32) / 10
    is_exhausted = fit.info.status == Status.MAX_ITERATIONS.value
    status = jnp.where(is_exhausted & is_near_tolerance, Status.CONVERGED.value, fit.info.status)
    return dataclasses.replace(fit, info=dataclasses.replace(fit.info, status=status))


@jit
def compute_sandwich(source: Dense, fit: Fit, units: Units) -> Deviations:
    """Return each unit's influence: the inverse of the full Hessian times the unit's gradient."""
    flat, unflatten = ravel_pytree(get_parameters(fit.model, units.axis))
    ones = jnp.ones(units.count, source.dtype)
    forward = _linearize_fit(source, fit, units, ones)
    # A batch of solves shares the tensor, and each holds only a few projections of it.
    compression = min(len(factor) / factor.shape[1] ** 2 for factor in fit.model.factors)
    entry_count = min(source.tensor.size, get_block_sizes().refit_entries) / max(compression, 1)
    batch_size = compute_batch_size(round(entry_count))
    # One linear solve per unit or one per parameter, whichever are fewer.
    if units.count <= len(flat):
        influences = _compute_matrix_rows(forward, ones, batch_size)
    else:
        backward = jax.linear_transpose(forward, ones)
        influences = _compute_matrix_rows(lambda row: backward(row)[0], flat, batch_size).T
    # The HC2 correction: a unit's leverage shrinks its own residual.
    leverages = units.sum_by_unit(jnp.sum(orthonormalize(fit.model.factors[units.axis]) ** 2, 1))
    influences /= jnp.sqrt(1 - jnp.minimum(leverages, _MAX_LEVERAGE))[:, None]
    strengths, vectors = jax.vmap(unflatten)(influences)
    project_rows = jax.vmap(project_off_factor, (None, None, 0))
    across = [
        None if rows is None else project_rows(fit.model, factor, rows)
        for factor, rows in zip(fit.model.factors, vectors, strict=True)
    ]
    return Deviations(strengths, vectors, across)


def _linearize_fit(source: Dense, fit: Fit, units: Units, ones: Array) -> Callable[[Array], Array]:
    """Return the linear map from the change of the units' weights to that of the parameters.

    A unit's gradient uses its explicit residual. As a difference of data and model terms, the
    rounding error of a strong component would exceed a weak component.
    """
    (normalized, scale), axis = normalize_model(fit.model), units.axis
    data_term = build_quadratic_approximation(source, normalized)
    residual = Dense(source.compute_residual(fit.model))
    residual_term = build_quadratic_approximation(residual, normalized)

    def evaluate_penalty(model: Tucker | CP) -> Array | float:
        if fit.regularized is None:
            return 0.0
        # One unit hardly changes the noise level, so that is held constant.
        rss = (fit.residual_norm / scale) ** 2
        return compute_penalty(model, rss, cast(Masked, source), fit.regularized)

    def compute_loss(model: Tucker | CP) -> Array:
        squared_norm = source.compute_squared_norm(model)
        return squared_norm / 2 - data_term(model) / scale + evaluate_penalty(model)

    def compute_gradient_and_scales(weights: Array) -> tuple[Any, Array]:
        scales = units.compute_scales(weights)

        def compute_weighted_objective(model: Tucker | CP) -> Array:
            factors = scale_rows(model.factors, scales**2, axis)
            scaled = model._replace(factors=scale_rows(model.factors, scales, axis))
            return evaluate_penalty(scaled) - residual_term(model._replace(factors=factors)) / scale

        return jax.grad(compute_weighted_objective)(normalized), scales

    hessian = jax.linearize(jax.grad(compute_loss), normalized)[1]
    gradient_jvp = jax.linearize(compute_gradient_and_scales, ones)[1]
    parameter_jvp = jax.linearize(lambda m: ravel_pytree(get_parameters(m, axis))[0], fit.model)[1]
    if fit.objective.orthogonal_start:
        precondition = build_preconditioner(normalized, source.compute_observed_fractions())
    else:
        # Scores stay at their bounds, as each unit's loss requires. Holding another mode's entries
        # there would give them intervals of zero width.
        bounded = (axis,) if axis in fit.objective.nonnegative else ()
        precondition = build_general_preconditioner(bounded, normalized, source)
    # With its bounds released, a constrained optimum can be a saddle point.
    allow_indefinite = fit.info.converged & fit.objective.orthogonal_start

    def apply_derivative(change: Array) -> Array:
        tangent, scale_tangent = gradient_jvp(change)
        step = solve_hessian(hessian, tangent, precondition, allow_indefinite, strict=True)
        step.factors[axis] -= scale_tangent[:, None] * normalized.factors[axis]
        return parameter_jvp(convert_step_to_tangent(normalized, step, scale))

    return apply_derivative


def refit_model(source: Dense, model: Tucker | CP, tol: float) -> Fit:
    if isinstance(model, CP):
        sweeps = AlsOptions(MAX_SWEEPS, tol, sequential=True, coupled=True)
        return fit_orthogonal_cp(source, model.factors, model.rank, sweeps)
    return fit_hooi(source, model.factors, model.rank, MAX_SWEEPS, tol, True)


def compute_fine_tolerance(source: Dense) -> float:
    return max(estimate_rounding(source.dtype, max(source.shape), 30), 1e-8)


def align_components(model: Any, reference: Tucker | CP) -> Any:
    return align(model, reference) if isinstance(model, CP) else model


def get_parameters(model: Tucker | CP, axis: int) -> tuple[Array, list[Any]]:
    return get_strengths(model), [None if j == axis else f for j, f in enumerate(model.factors)]


def _compute_matrix_rows(
    linear: Callable[[Array], Array], template: Array, batch_size: int
) -> Array:
    """Return the value of `linear` at each coordinate vector."""
    size = len(template)
    return map_in_batches(
        lambda k: linear(jax.nn.one_hot(k, size, dtype=template.dtype)), size, batch_size
    )


def compute_batch_size(entry_count: int) -> int:
    """Return how many refits or solves fit in one batch, if each stores `entry_count` entries."""
    sizes = get_block_sizes()
    return min(sizes.refit_entries // entry_count, sizes.refit_count)


def build_sandwich_region(
    n_units: int, center: Array, initial_basis: Array, across: Array, distances: Array | None
) -> tuple[Region, Array]:
    """Return a subspace's region, and the distance of `initial_basis` in standard errors.

    The distance is a weighted sum of chi-squares, which gets Satterthwaite's degrees of freedom.
    Each unit but one adds as many to the estimate of its mean.
    """
    rows = across.reshape(len(across), -1)
    # An error below rounding cannot be measured.
    floor = center.size * (8 * jnp.finfo(rows.dtype).eps) ** 2
    mean = jnp.maximum(jnp.sum(rows**2), floor)
    rows /= jnp.sqrt(mean)
    shares = jnp.sum(rows**2, axis=1)
    # Leaving out each row's product with itself removes the bias of the squared covariance.
    diagonal_sum = jnp.sum(shares**2)
    off_diagonal_sum = jnp.sum(compute_gram(rows, len(rows) > rows.shape[1]) ** 2) - diagonal_sum
    max_degrees = max(center.size - center.shape[1] ** 2, 1)
    degrees = jnp.clip((1 - diagonal_sum) / jnp.maximum(off_diagonal_sum, 1e-6), 1, max_degrees)
    draws = None if distances is None else distances / mean
    moved = jnp.sqrt(subspace_distance(center, initial_basis) / jnp.maximum(mean, 1e-10))
    return Region(center, mean, degrees, jnp.asarray(True), (n_units - 1) * degrees, draws), moved


def build_quadratic_approximation(
    source: Dense, base_model: Tucker | CP
) -> Callable[[Tucker | CP], Array]:
    """Return the second-order expansion of `source.compute_inner_product` at `base_model`.

    Terms of second order change at most two factors, so the tensor's projections that leave out
    two modes hold all that they need, and Hessian products do not read the tensor.
    """
    tensor, bases = source.tensor, base_model.factors
    modes = range(tensor.ndim)
    pairs = list(itertools.combinations(modes, 2))
    projected_size = sum(math.prod(bases[k].shape[k not in pair] for k in modes) for pair in pairs)
    is_small = tensor.size < max(MIN_QUADRATIC_APPROXIMATION_SIZE, 2 * projected_size)
    if is_small or may_be_sharded(tensor):
        return source.compute_inner_product

    projections = [
        contract_modes(tensor, {k: bases[k] for k in modes if k not in p}) for p in pairs
    ]

    def compute_inner_product(model: Tucker | CP) -> Array:
        core, factors = as_tucker_format(model)
        changes = [new - old for new, old in zip(factors, bases, strict=True)]
        # Full factors at indices 0 and 1 add the terms of lower order, each once.
        terms = [
            contract_modes(
                projection,
                {i: factors[0] if i == 0 else changes[i], j: factors[1] if j == 1 else changes[j]},
            )
            for (i, j), projection in zip(pairs, projections, strict=True)
        ]
        return jnp.sum(core * sum(terms))

    return compute_inner_product
