"""Implicit differentiation: derivatives of a solution from its optimality conditions.

An estimator solves on constant data, and `attach_tangent` then gives the result its derivative.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.flatten_util import ravel_pytree

from jaxtensor.core.executables import use_default_promotion
from jaxtensor.core.iterate import get_default_tolerance
from jaxtensor.core.linalg.orthogonal import build_generic_basis
from jaxtensor.core.linalg.scaling import compute_scale

LinearMap = Callable[[Any], Any]
# Maps a function of the data to its derivative along the data's tangent.
DataJvp = Callable[[Callable[[Any], Any]], Any]
# Maps a Hessian, a right-hand side and a preconditioner to the solution.
Solver = Callable[[LinearMap, Any, LinearMap], Any]

_MAX_STEPS = 5000
# A preconditioned curvature below this many machine epsilons counts as zero.
_MIN_CURVATURE_EPSILONS = 16


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def attach_tangent(rule: Callable[[Any, Any, DataJvp], Any], value: Any, data: Any) -> Any:
    """Return `value`, whose tangent is `rule(value, data, data_jvp)`, run only by a JVP."""
    return value


def _apply_rule(rule: Callable, primals: tuple, tangents: tuple) -> tuple[Any, Any]:
    # Calling the wrapper again makes higher-order derivatives correct.
    value, data = attach_tangent(rule, *primals), primals[1]
    leaves, structure = jax.tree.flatten(data)
    nonzero = dict(enumerate(jax.tree.leaves(tangents[1])))
    nonzero = {
        k: tangent for k, tangent in nonzero.items() if not isinstance(tangent, SymbolicZero)
    }

    def data_jvp(function: Callable[[Any], Any]) -> Any:
        def evaluate(varying: dict[int, Array]) -> Any:
            merged = [varying.get(k, leaf) for k, leaf in enumerate(leaves)]
            return function(jax.tree.unflatten(structure, merged))

        return jax.jvp(evaluate, ({k: leaves[k] for k in nonzero},), (nonzero,))[1]

    return value, rule(value, data, data_jvp)


attach_tangent.defjvp(use_default_promotion(_apply_rule), symbolic_zeros=True)


def solve_hessian(
    hessian: LinearMap,
    right: Any,
    precondition: LinearMap,
    converged: Any = True,
    strict: bool = False,
) -> Any:
    """Solve `hessian(x) = right` by conjugate gradients.

    The Hessian vanishes on tangents that preserve the model's tensor, such as rotations.
    `precondition` approximates its inverse and must map into a complement of those, so the solution
    is unique only up to such a tangent, which the caller removes.

    A failed solve returns `precondition(right)`, or NaN if `strict`. Unless the fit `converged`,
    negative curvature is a failure too: no minimum is near.
    """
    flat, unflatten = ravel_pytree(right)
    approximate = _flatten_map(precondition, unflatten)

    def solve(matvec: LinearMap, vector: Array) -> Array:
        scale = compute_scale(vector)
        solution, solved = _conjugate_gradients(matvec, vector / scale, approximate, converged)
        return scale * (jnp.where(solved, solution, jnp.nan) if strict else solution)

    matvec = _flatten_map(hessian, unflatten)
    return unflatten(lax.custom_linear_solve(matvec, flat, solve, symmetric=True))


def is_solvable(hessian: LinearMap, like: Any, precondition: LinearMap, converged: Any) -> Array:
    """Return whether `solve_hessian` succeeds for a generic right-hand side shaped as `like`."""
    flat, unflatten = ravel_pytree(like)
    matvec, approximate = (_flatten_map(f, unflatten) for f in (hessian, precondition))
    right = build_generic_basis(flat.size, 1, flat.dtype)[:, 0]
    return _conjugate_gradients(matvec, right, approximate, converged)[1]


def _flatten_map(function: LinearMap, unflatten: Callable[[Array], Any]) -> LinearMap:
    return lambda vector: ravel_pytree(function(unflatten(vector)))[0]


def _conjugate_gradients(
    matvec: LinearMap, right: Array, precondition: LinearMap, allow_indefinite: Any
) -> tuple[Array, Array]:
    """Return the solution and True, or else `precondition(right)` and False."""
    limits = get_default_tolerance(right.dtype), min(20 + 10 * right.size, _MAX_STEPS)
    first = precondition(right)
    solution, solved = run_conjugate_gradients(
        matvec, right, precondition, first, *limits, allow_indefinite
    )
    return jnp.where(solved, solution, first), solved


def run_conjugate_gradients(
    matvec: LinearMap,
    right: Array,
    precondition: LinearMap,
    first: Array,
    tolerance: float,
    max_steps: int,
    allow_indefinite: Any = False,
) -> tuple[Array, Array]:
    """Return the last iterate, and whether its relative residual is within `tolerance`.

    `first` is `precondition(right)`. Zero or disallowed negative curvature makes the iterate NaN.
    """
    squared_residual = jnp.sum(right * first)
    min_curvature = _MIN_CURVATURE_EPSILONS * float(jnp.finfo(right.dtype).eps)
    target = tolerance**2 * jnp.abs(squared_residual)

    def run_step(state: tuple) -> tuple:
        solution, residual, direction, squared_residual, count = state
        product = matvec(direction)
        step_size = squared_residual / jnp.sum(direction * product)
        is_resolved = jnp.abs(1 / step_size) > min_curvature
        is_valid = is_resolved & (allow_indefinite | (step_size > 0))
        step_size = jnp.where(is_valid, step_size, jnp.nan)
        residual = residual - step_size * product
        preconditioned = precondition(residual)
        next_squared = jnp.sum(residual * preconditioned)
        next_direction = preconditioned + next_squared / squared_residual * direction
        return solution + step_size * direction, residual, next_direction, next_squared, count + 1

    def should_continue(state: tuple) -> Array:
        return (state[3] > target) & (state[4] < max_steps)

    state = jnp.zeros_like(right), right, first, squared_residual, jnp.zeros((), jnp.int32)
    solution, _, _, squared_residual, _ = lax.while_loop(should_continue, run_step, state)
    return solution, (squared_residual <= target) & jnp.all(jnp.isfinite(solution))
