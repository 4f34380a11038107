"""The derivative of a Tucker or CP fit with respect to its data."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxtensor.core.canonical import compute_canonical_tangent
from jaxtensor.core.data.source import Data, Dense
from jaxtensor.core.executables import use_default_promotion
from jaxtensor.core.fit import Fit
from jaxtensor.core.formats import CP, Tucker
from jaxtensor.core.implicit import (
    DataJvp,
    LinearMap,
    Solver,
    attach_tangent,
    is_solvable,
    solve_hessian,
)
from jaxtensor.core.iterate import forbid_derivative
from jaxtensor.core.linalg.contract import compute_slice_squares, unfold
from jaxtensor.core.linalg.orthogonal import project_onto_complement
from jaxtensor.core.linalg.scaling import compute_norm, compute_scale, invert_resolved
from jaxtensor.core.linalg.subspace import compute_leading_subspace, is_subspace_tied
from jaxtensor.core.ridge import compute_penalty

Model = TypeVar("Model", Tucker, CP)
AnyFit = TypeVar("AnyFit", bound=Fit)


def _attach_decomposition_derivative(fit: Fit, source: Dense) -> Fit:
    rule = functools.partial(compute_fit_tangents, fit.least_squares, _precondition_orthogonal)
    return attach_implicit_derivative(fit, (source, fit.regularized), rule)


def solve_with_derivative(
    solve: Callable[..., AnyFit],
    data: tuple,
    start: Any,
    differentiate_iterations: bool,
    attach_derivative: Callable = _attach_decomposition_derivative,
) -> AnyFit:
    """Return `solve(*data, start)`, with the derivative that suits the data and the options.

    `data` is a source, a symmetric tensor, or a design and its responses. Unless
    `differentiate_iterations`, `attach_derivative(fit, *data)` gives the fit the implicit
    derivative of its optimum.
    """
    if isinstance(data[0], Data) and not data[0].is_differentiable:
        return solve(*forbid_derivative((*data, start)))
    if differentiate_iterations:
        fit = solve(*data, start)
    else:
        fit = attach_derivative(solve(*lax.stop_gradient((*data, start))), *data)
    if fit.mask is None and fit.objective.orthogonal_start:
        return fit
    # Under a ridge or before convergence, such a fit's residual is not orthogonal to its model.
    scale = lax.stop_gradient(compute_scale(data[0].tensor))
    return dataclasses.replace(fit, data_norm=compute_norm(data[0].tensor, scale))


def attach_implicit_derivative(
    fit: AnyFit, data: Any, rule: Callable, fields: Sequence[str] = ("model", "residual_norm")
) -> AnyFit:
    """Give `fields` of a fit the tangents `rule(values, data, data_jvp, solve)`.

    The fit was computed on constant data. If it is unconverged, it is differentiated as if its last
    iterate were the optimum.
    """

    def compute_tangents(values: tuple, inputs: tuple, data_jvp: DataJvp) -> tuple:
        solve = functools.partial(solve_hessian, converged=inputs[1])
        return rule(values, inputs[0], lambda f: data_jvp(lambda inputs: f(inputs[0])), solve)

    values, converged = tuple(getattr(fit, field) for field in fields), fit.info.converged
    failed = _test_if_differentiated(
        functools.partial(_is_solve_failed, rule), values, data, converged
    )
    values = attach_tangent(compute_tangents, values, (data, converged))
    replacements: dict[str, Any] = dict(zip(fields, values, strict=True))
    info = dataclasses.replace(fit.info, n_failed_solves=failed.astype(jnp.int32))
    return dataclasses.replace(fit, info=info, **replacements)


def _is_solve_failed(rule: Callable, values: tuple, data: Any, converged: Array) -> Array:
    outcomes = []

    def record_outcome(hessian: LinearMap, right: Any, precondition: LinearMap) -> Any:
        outcomes.append(is_solvable(hessian, right, precondition, converged))
        return right

    rule(values, data, lambda function: function(data), record_outcome)
    return ~outcomes[0]


def flag_ties(
    fit: Fit, source: Any, sequential: bool, has_spectral_start: bool, has_sweeps: bool
) -> Fit:
    """Count a tie as a failed solve, in a fit that is differentiated as it ran.

    `has_sweeps` says whether its factors are the leading subspaces of the projected tensor.
    """
    if not source.is_differentiable or source.observed is not None:
        return fit

    def has_tie(source: Dense, factors: list[Array]) -> Array:
        rank, is_tied = tuple(factor.shape[1] for factor in factors), jnp.zeros((), bool)
        if has_spectral_start:
            is_tied = source.has_spectral_tie(rank, sequential)
        for mode in range(len(factors) if has_sweeps else 0):
            matrix = unfold(source.project(None, factors, mode)[0], mode)
            is_tied |= is_subspace_tied(matrix, compute_leading_subspace(matrix, rank[mode], True))
        return is_tied

    failed = _test_if_differentiated(has_tie, source, fit.model.factors).astype(jnp.int32)
    return dataclasses.replace(fit, info=dataclasses.replace(fit.info, n_failed_solves=failed))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _test_if_differentiated(test: Callable[..., Array], *arguments: Any) -> Array:
    """Return False. Only a derivative runs the test, and `jit` removes it if it is unused."""
    return jnp.zeros((), bool)


@_test_if_differentiated.defjvp
@use_default_promotion
def _run_test(test: Callable[..., Array], primals: tuple, tangents: tuple) -> tuple[Array, Any]:
    return test(*lax.stop_gradient(primals)), np.zeros((), jax.float0)


def _precondition_orthogonal(model: Tucker | CP, source: Dense) -> LinearMap:
    return build_preconditioner(model, source.compute_observed_fractions())


def compute_fit_tangents(
    least_squares: bool,
    create_preconditioner: Callable[[Any, Dense], LinearMap],
    fitted: tuple,
    data: tuple,
    data_jvp: DataJvp,
    solve: Solver,
) -> tuple[Any, Array]:
    """Return the tangents of a model and its residual norm, as `attach_implicit_derivative` asks.

    The model's tangent lies in the range of `create_preconditioner(normalized_model, source)`.
    """
    (model, residual_norm), (source, regularized) = fitted, data
    normalized, scale = normalize_model(model)
    has_penalty = regularized is not None

    def compute_loss(model: Model, source: Any) -> Array:
        squares = source.compute_squared_norm(model) if least_squares else _sum_squared_norms(model)
        loss = squares / 2 - source.compute_inner_product(model) / scale
        if not has_penalty:
            return loss
        # This sum suffers cancellation, so it supplies only the derivatives and the fit the value.
        rss = 2 * loss + jnp.sum(jnp.square(source.tensor / scale))
        rss = rss - lax.stop_gradient(rss) + lax.stop_gradient(residual_norm / scale) ** 2
        return loss + compute_penalty(model, rss, source, regularized)

    compute_gradient = jax.grad(compute_loss)
    hessian = jax.linearize(lambda model: compute_gradient(model, source), normalized)[1]
    gradient_tangent = data_jvp(lambda data: compute_gradient(normalized, data[0]))
    step = solve(hessian, gradient_tangent, create_preconditioner(normalized, source))
    model_tangent = convert_step_to_tangent(normalized, step, scale)
    norm_tangent = data_jvp(lambda data: data[0].compute_residual_norm(None, model))
    # At a minimum of the residual norm, its derivative with respect to the model is zero.
    if not least_squares or has_penalty:
        compute_norm = functools.partial(source.compute_residual_norm, None)
        norm_tangent += jax.jvp(compute_norm, (model,), (model_tangent,))[1]
    return model_tangent, norm_tangent


def _sum_squared_norms(model: Tucker | CP) -> Array:
    """Return the sum of the CP components' squared norms, without their cross terms."""
    squared_norms = [jnp.sum(factor**2, axis=0) for factor in model.factors]
    return jnp.sum(functools.reduce(jnp.multiply, squared_norms, model[0] ** 2))


def normalize_model(model: Model) -> tuple[Model, Array]:
    """Return the model scaled so that squares stay in range, and the constant that divided it."""
    scale = lax.stop_gradient(compute_scale(model[0]))
    return type(model)(model[0] / scale, model.factors), scale


def convert_step_to_tangent(normalized: Model, step: Model, scale: Array) -> Model:
    """Return the canonical model's tangent, from the Hessian solve at its `normalized` form."""
    core_or_weights, factors = compute_canonical_tangent(normalized, step)
    return type(normalized)(-scale * core_or_weights, [-factor for factor in factors])


def build_preconditioner(model: Tucker | CP, fractions: Sequence[Any]) -> LinearMap:
    """Invert the Hessian of a noiseless canonical fit, on the tangents that change its tensor.

    `fractions` has, for each mode, a column of the observed fraction of each slice.
    """
    if isinstance(model, CP):
        squares = [model.weights**2] * len(model.factors)
    else:
        squares = compute_slice_squares(model.core)
    inverses = [invert_resolved(s, 2) / f for s, f in zip(squares, fractions, strict=True)]

    project_out = functools.partial(project_off_factor, model)

    def precondition(gradient: Any) -> Any:
        parts = zip(model.factors, gradient.factors, inverses, strict=True)
        steps = [project_out(f, project_out(f, part) * inverse) for f, part, inverse in parts]
        return type(model)(gradient[0] / jnp.mean(jnp.asarray(fractions[0], model[0].dtype)), steps)

    return precondition


def project_off_factor(model: Tucker | CP, factor: Array, change: Array) -> Array:
    """Return the part of `change` outside the factor's span or, for CP, across each vector."""
    if isinstance(model, CP):
        return change - factor * jnp.sum(factor * change, axis=0)
    return project_onto_complement(factor, change)
