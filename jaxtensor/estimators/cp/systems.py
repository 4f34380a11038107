"""The damped Gauss-Newton system of a CP model with unit vectors, and three ways to solve it.

A step x changes the tensor by the sum, over modes j and components r, of x[j, :, r] times the other
modes' vectors. Steps, gradients and factors are stacked with zero padding into one array of shape
(order, largest dimension, rank), so that one kernel serves all modes.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import cho_solve

from jaxtensor.core.data.source import Dense
from jaxtensor.core.executables import jit
from jaxtensor.core.formats import CP
from jaxtensor.core.implicit import LinearMap, run_conjugate_gradients
from jaxtensor.core.kernels import compute_inner_products, matmul, thresholds
from jaxtensor.core.linalg.contract import multiply_grams
from jaxtensor.core.linalg.gauss_newton import (
    build_gauss_newton,
    build_masked_gauss_newton,
    flatten_factors,
    multiply_other_grams,
    unflatten_factors,
)
from jaxtensor.core.linalg.orthogonal import orthonormalize
from jaxtensor.core.linalg.solve import factor_regularized

_CG_TOLERANCE, _MAX_CG_STEPS = 0.01, 100


class System(NamedTuple):
    """A Gauss-Newton matrix.

    Attributes
    ----------
    multiply
        The product with the undamped matrix.
    invert
        Maps each component's damping, and the flags of the free entries or None, to the inverse of
        the damped matrix on those entries.
    is_exact
        Whether that inverse is exact. Otherwise it is only a preconditioner.
    slice_grams
        With a mask, the diagonal blocks: shape (rank, rank, sum of the dimensions).
    """

    multiply: LinearMap
    invert: Callable[[Array, Array | None], LinearMap]
    is_exact: bool
    slice_grams: Array | None = None

    def solve(self, right: Array, damping: Array, is_free: Array | None = None) -> Array:
        """Return the damped solution, which is 0 outside `is_free`, or NaN on failure."""
        inverse = self.invert(damping, is_free)
        if self.is_exact:
            return inverse(right)

        def multiply_damped(step: Array) -> Array:
            return self.multiply(step) + damping * step

        return run_conjugate_gradients(
            multiply_damped, right, inverse, inverse(right), _CG_TOLERANCE, _MAX_CG_STEPS
        )[0]


@jit
def stack_factors(factors: Sequence[Array]) -> Array:
    """Pad the factors with rows of zeros to one length, and stack them."""
    length = max(map(len, factors))
    return jnp.stack([jnp.pad(f, ((0, length - len(f)), (0, 0))) for f in factors])


def unstack_factors(stacked: Array, shape: Sequence[int]) -> list[Array]:
    """Undo `stack_factors`."""
    return [stacked[mode, :size] for mode, size in enumerate(shape)]


def flag_modes(modes: Sequence[int], order: int) -> np.ndarray:
    """Return flags that are true in `modes`, and broadcast against stacked factors."""
    return np.isin(np.arange(order), modes)[:, None, None]


@jit
def stack_complete_grams(model: CP) -> Array:
    """Return what `System.slice_grams` would be if no entry were missing."""
    modes = range(len(model.shape))
    grams = jnp.dstack([multiply_grams(model.factors, mode) for mode in modes])
    return grams[:, :, np.repeat(modes, model.shape)]


def contract_all_modes(source: Dense, tensor: Array, factors: list[Array]) -> Array:
    """Return the stacked MTTKRP of each mode, for a `tensor` with the layout of `source`."""
    reader = dataclasses.replace(source, tensor=tensor)
    return stack_factors([reader.compute_mttkrp(None, factors, k)[0] for k in range(tensor.ndim)])


@jit
def solve_system(source: Dense, vectors: Array, right: Array, damping: Array) -> Array:
    """Return the damped solution without bounds. All callers with these shapes share one trace."""
    return build_system(source, vectors, False).solve(right, damping)


def build_system(source: Dense, vectors: Array, has_bounds: bool) -> System:
    """Return the system at stacked unit `vectors`, in the form that is cheapest to solve."""
    order, length, rank = vectors.shape
    size, factors = rank * sum(source.shape), unstack_factors(vectors, source.shape)
    if source.observed is not None:
        if size > thresholds.MAX_MASKED_GAUSS_NEWTON_SIZE:
            return _build_masked_operator(source, factors)
        matrix = build_masked_gauss_newton(source.observed, factors)
        blocks = jnp.diagonal(matrix.reshape(-1, rank, size // rank, rank), axis1=0, axis2=2)
        return _build_dense_system(matrix, source.shape)._replace(slice_grams=blocks)
    products = multiply_other_grams(jax.vmap(compute_inner_products)(vectors, vectors))
    span_size = order * min(length, rank) * rank
    can_split = not has_bounds and size > max(thresholds.MAX_UNSPLIT_GAUSS_NEWTON_SIZE, span_size)
    if (span_size if can_split else size) > thresholds.MAX_GAUSS_NEWTON_SIZE:
        return _build_operator(vectors, products)
    if can_split:
        return _build_split_system(vectors, products)
    return _build_dense_system(build_gauss_newton(factors, products), source.shape)


def _build_dense_system(matrix: Array, shape: Sequence[int]) -> System:
    def flatten(stacked: Array) -> Array:
        return flatten_factors(unstack_factors(stacked, shape))

    def multiply(step: Array) -> Array:
        return stack_factors(unflatten_factors(matmul(matrix, flatten(step)), shape))

    def invert(damping: Array, is_free: Array | None) -> LinearMap:
        reduced, flags = matrix, True if is_free is None else flatten(is_free)
        if is_free is not None:
            reduced = jnp.where(flags & flatten(is_free)[:, None], matrix, 0)
        # The transpose of this symmetric matrix already has the layout that LAPACK needs.
        cholesky = factor_regularized(reduced.T, jnp.tile(damping, sum(shape)))

        def apply_inverse(right: Array) -> Array:
            solution = cho_solve((cholesky, True), jnp.where(flags, flatten(right), 0))
            return stack_factors(unflatten_factors(solution, shape))

        return apply_inverse

    return System(multiply, invert, is_exact=True)


def _build_split_system(vectors: Array, products: Array) -> System:
    """Solve densely inside the factors' spans. Outside them, the modes are independent."""
    bases = jax.vmap(orthonormalize)(vectors)
    coordinates = list(jax.vmap(compute_inner_products)(bases, vectors))
    matrix = build_gauss_newton(coordinates, products)
    inner = _build_dense_system(matrix, list(map(len, coordinates)))
    outer = _build_operator(vectors, products)

    def invert(damping: Array, _: Array | None) -> LinearMap:
        invert_inner, invert_outer = inner.invert(damping, None), outer.invert(damping, None)

        def apply_inverse(right: Array) -> Array:
            inside = jax.vmap(compute_inner_products)(bases, right)
            outside = invert_outer(right - matmul(bases, inside))
            return outside + matmul(bases, invert_inner(inside))

        return apply_inverse

    return System(outer.multiply, invert, is_exact=True)


def _build_operator(vectors: Array, products: Array) -> System:
    """Multiply in O(rank^2) operations a row, and precondition by each mode's own block."""
    modes = np.arange(len(vectors))
    grams = jnp.stack([products[mode, mode] for mode in modes])
    couplings = jnp.where((modes == modes[:, None])[:, :, None, None], 0, products)

    def multiply(step: Array) -> Array:
        overlaps = jax.vmap(compute_inner_products)(step, vectors)
        return matmul(step, grams) + matmul(vectors, jnp.sum(couplings * overlaps, axis=1))

    def invert(damping: Array, is_free: Array | None) -> LinearMap:
        inverses = _invert_damped(grams, damping)
        return _restrict(lambda right: matmul(right, inverses), is_free)

    return System(multiply, invert, is_exact=False)


def _build_masked_operator(source: Dense, factors: list[Array]) -> System:
    """Multiply in passes over the mask, and precondition by each row's own block."""
    ones = jnp.ones(factors[0].shape[1], source.dtype)
    expand_step = jax.linearize(lambda factors: CP(ones, factors).to_tensor(), factors)[1]
    grams = jnp.dstack([source.compute_regressor_gram(factors, k) for k in range(len(factors))])

    def multiply(step: Array) -> Array:
        change = source.observed * expand_step(unstack_factors(step, source.shape))
        return contract_all_modes(source, change, factors)

    def invert(damping: Array, is_free: Array | None) -> LinearMap:
        inverses = _invert_damped(grams.T, damping)

        def apply_inverse(right: Array) -> Array:
            rows = jnp.concatenate(unstack_factors(right, source.shape))
            return stack_factors(
                unflatten_factors(jnp.sum(inverses * rows[:, None], 2), source.shape)
            )

        return _restrict(apply_inverse, is_free)

    return System(multiply, invert, is_exact=False, slice_grams=grams)


def _invert_damped(grams: Array, damping: Array) -> Array:
    identity = jnp.eye(len(damping), dtype=grams.dtype)
    return jax.vmap(lambda g: cho_solve((factor_regularized(g.T, damping), True), identity))(grams)


def _restrict(function: LinearMap, is_free: Array | None) -> LinearMap:
    if is_free is None:
        return function
    return lambda right: jnp.where(is_free, function(jnp.where(is_free, right, 0)), 0)
