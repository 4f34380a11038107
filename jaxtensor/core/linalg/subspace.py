"""Leading left singular subspaces, from Gram matrices but without their loss of accuracy."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxtensor.core.executables import jit
from jaxtensor.core.implicit import DataJvp, attach_tangent, solve_hessian
from jaxtensor.core.iterate import run_bounded_while
from jaxtensor.core.kernels import (
    compute_gram,
    compute_inner_products,
    contract_mode,
    matmul,
    mode_product,
    prevent_fusion,
    transpose,
)
from jaxtensor.core.kernels.dispatch import Backend, specialize
from jaxtensor.core.kernels.thresholds import MAX_DEFLATION_ONLY_SIZE
from jaxtensor.core.linalg.eigenpairs import (
    PRODUCTS_PER_STEP,
    approximate_eigenpairs,
    compute_eigenpairs,
)
from jaxtensor.core.linalg.orthogonal import (
    compute_rotation_tangent,
    orthonormalize,
    project_onto_complement,
)
from jaxtensor.core.linalg.scaling import (
    compute_scale,
    get_diagonal,
    invert_resolved,
    normalize_with_fallback,
)

# A last power step on a large matrix must be expected to reduce rounding errors this much.
_MIN_REFINEMENT_GAIN = 10


def apply_power_step(
    matrix: Array, basis: Array, transposed: bool = False, is_ordered: bool = False
) -> tuple[Array, Array]:
    """Move `basis` one block power step towards the leading left singular vectors.

    Returns the new basis and each column's approximate singular value. Nothing is squared, so
    weak directions keep their accuracy and no scale overflows. With `transposed`, the vectors are
    those of `matrix.T`, which is not copied. A `basis` that `is_ordered` already approximates the
    singular vectors, strongest first, and needs one QR factorisation less for the same accuracy.
    """

    def multiply_transposed(columns: Array) -> Array:
        # This keeps the product in its fast orientation.
        return prevent_fusion(compute_inner_products(columns, matrix)).T

    products = multiply_transposed, functools.partial(matmul, matrix)
    first, second = products[::-1] if transposed else products
    right = first(basis)
    right = normalize_with_fallback(right, right)[0] if is_ordered else orthonormalize(right)
    product = second(right)
    basis = orthonormalize(product)
    return basis, jnp.abs(jnp.sum(basis * product, axis=0))


@specialize(array_count=2)
def refine_subspace(
    backend: Backend, matrix: Array, basis: Array, tensor_size: int, is_ordered: bool
) -> tuple:
    """Repeat `apply_power_step` while its cost is small against a pass over `tensor_size`."""
    step_count = backend.count_power_steps(tensor_size, matrix.size)
    state = basis, jnp.zeros(basis.shape[1], basis.dtype)
    step = functools.partial(apply_power_step, matrix, is_ordered=is_ordered)
    return lax.fori_loop(0, step_count, lambda _, state: step(state[0]), state)


def measure_subspace_change(old: Array, new: Array, strengths: Array) -> Array:
    """Return the Frobenius sin-theta between two bases, less what rounding alone can cause."""
    distances = jnp.sqrt(jnp.sum(jnp.square(project_onto_complement(old, new)), axis=0))
    return _measure_resolved_change(distances, strengths)


def measure_column_change(old: Array, new: Array, strengths: Array) -> Array:
    """Return `measure_subspace_change` for unit columns that each span their own subspace."""
    distances = jnp.linalg.norm(new - old * jnp.sum(old * new, axis=0), axis=0)
    return _measure_resolved_change(distances, strengths)


def _measure_resolved_change(distances: Array, strengths: Array) -> Array:
    """Return the root sum of squares of the columns' changes, less what rounding alone can cause.

    A column with singular value s is known only to about eps * (largest value) / s.
    """
    distances, strengths = lax.stop_gradient((distances, strengths))
    resolution = 4 * jnp.finfo(distances.dtype).eps * compute_scale(strengths) / strengths
    return jnp.sqrt(jnp.sum(jnp.square(jnp.maximum(distances - resolution, 0))))


@jit(static_argnames=("rank", "exact", "oversampling", "transposed"))
def compute_leading_subspace(
    matrix: Array, rank: int, exact: bool, oversampling: int = 0, transposed: bool = False
) -> Array:
    """Return an orthonormal basis of the `rank` leading left singular vectors.

    With `exact=False` the basis is only accurate enough to start an iteration. Up to `oversampling`
    further columns follow it, of unspecified accuracy. With `transposed`, the subspace is that of
    `matrix.T`, which is not copied.
    """
    if rank == matrix.shape[transposed]:
        return jnp.eye(rank, dtype=matrix.dtype)
    # With no vector to discard, the basis is a QR factor, which has its own derivative.
    if not exact or rank == matrix.shape[not transposed]:
        return _compute_basis(matrix, rank, exact, oversampling, transposed)
    basis = _compute_basis(lax.stop_gradient(matrix), rank, exact, oversampling, transposed)
    return attach_tangent(_compute_basis_tangent, basis, matrix.T if transposed else matrix)


def is_subspace_tied(matrix: Array, basis: Array, transposed: bool = False) -> Array:
    """Return whether the last singular value of a leading subspace equals the first discarded one.

    Such a subspace has no derivative. Values at the level of rounding error do not count.
    """
    matrix = matrix.T if transposed else matrix
    if basis.shape[1] >= min(matrix.shape):
        return jnp.zeros((), bool)
    rows = compute_inner_products(basis, matrix)
    scale, eps = compute_scale(rows), jnp.finfo(matrix.dtype).eps
    kept = jnp.sum((rows / scale) ** 2, axis=1)
    remainder = project_onto_complement(basis, matrix) / scale
    discarded = compute_eigenpairs(compute_gram(remainder, len(matrix) > matrix.shape[1]), 1)[0][0]
    return jnp.all(invert_resolved(kept, 2) > 0) & (discarded >= (1 - eps**0.5) * jnp.min(kept))


def _compute_basis_tangent(basis: Array, matrix: Array, data_jvp: DataJvp) -> Array:
    """Differentiate leading singular vectors. The discarded ones, tied or not, are never formed."""
    rows = compute_inner_products(basis, matrix)
    scale = lax.stop_gradient(compute_scale(rows))
    rows = rows / scale
    squares = matmul(rows, rows.T)
    project_out = functools.partial(project_onto_complement, basis)

    def multiply_rows(rows: Array) -> Array:
        return transpose(matmul(rows, matrix.T)) / scale

    def apply_hessian(tangent: Array) -> Array:
        tangent = project_out(tangent)
        scaled = matmul(tangent, squares)
        return project_out(scaled - multiply_rows(compute_inner_products(tangent, matrix) / scale))

    def precondition(gradient: Array) -> Array:
        return project_out(project_out(gradient) * invert_resolved(jnp.diagonal(squares), 2))

    row_tangent = data_jvp(lambda matrix: contract_mode(matrix, basis, 0)) / scale
    data_term = data_jvp(lambda matrix: mode_product(matrix, rows, 1)) / scale
    gradient_tangent = project_out(data_term + multiply_rows(row_tangent))
    step = solve_hessian(apply_hessian, gradient_tangent, precondition)
    return project_out(step) + matmul(basis, compute_rotation_tangent(rows, row_tangent))


class _Deflation(NamedTuple):
    """A basis, its number of accurate columns, and which optional steps follow."""

    basis: Array
    resolved: Array
    should_deflate: Array
    should_refine: Array


def _compute_basis(
    matrix: Array, rank: int, exact: bool, oversampling: int, transposed: bool
) -> Array:
    rows, columns = matrix.shape[::-1] if transposed else matrix.shape
    if rows > columns:
        short_side = compute_leading_subspace(matrix, rank, exact, oversampling, not transposed)
        return orthonormalize(matmul(matrix.T if transposed else matrix, short_side))

    limits, width = jnp.finfo(matrix.dtype), min(rank + oversampling, rows)
    index = jnp.arange(width)
    # Eigenvalues further below the largest than this are left to a later round.
    min_ratio = limits.eps ** (1 / 3 if exact else 1 / 2)
    # Noise eigenvalues spread by sqrt(rows / columns); the step count grows as its inverse.
    n_steps = round((2 + 5 * math.sqrt(columns / rows)) / PRODUCTS_PER_STEP)
    # Oversampling allows a filter that is twice as steep.
    n_steps = math.ceil(n_steps / 2) if oversampling else n_steps

    def compute_top_eigenpairs(gram: Array) -> tuple[Array, Array]:
        if exact:
            return compute_eigenpairs(gram, width)
        return approximate_eigenpairs(gram, width, n_steps, rayleigh_ritz=oversampling > 0)

    def compute_scaled_gram(matrix: Array) -> Array:
        scale = compute_scale(lax.stop_gradient(matrix))
        return compute_gram(matrix / scale, transposed, not exact)

    def deflate(known: Array) -> Array:
        if transposed:
            return matrix - matmul(matmul(matrix, known), transpose(known))
        return project_onto_complement(known, matrix)

    def refine_basis(basis: Array) -> Array:
        return apply_power_step(matrix, basis, transposed)[0]

    is_small = matrix.size <= MAX_DEFLATION_ONLY_SIZE
    if is_small and rank == 1:
        basis = compute_top_eigenpairs(compute_scaled_gram(matrix))[1]
        return refine_basis(basis) if exact else basis
    # Deflation and scaling take five passes, so the first round tries the plain Gram matrix.
    plain_gram, should_deflate = None, jnp.asarray(True)
    if not (is_small and exact):
        plain_gram = compute_gram(matrix, transposed, not exact)
        trace = jnp.sum(get_diagonal(plain_gram))
        should_deflate = ~((trace > limits.tiny**0.5) & (trace < limits.max**0.5))

    def run_round(state: _Deflation) -> _Deflation:
        basis, resolved, should_deflate, _ = state

        def compute_deflated_gram(_: Array | None, is_needed: Array | bool) -> Array:
            known = jnp.where((index < resolved) & is_needed, basis, 0)
            return compute_scaled_gram(deflate(known))

        def merge(vectors: Array, _: Array | bool) -> Array:
            return orthonormalize(jnp.where(index < resolved, basis, vectors[:, index - resolved]))

        if plain_gram is None:
            gram = compute_deflated_gram(None, True)
            values, vectors = compute_top_eigenpairs(gram)
            merged = merge(vectors, True)
        else:
            gram = _apply_if(should_deflate, compute_deflated_gram, plain_gram)
            values, vectors = compute_top_eigenpairs(gram)
            merged = _apply_if(should_deflate, merge, vectors)
        new_count = jnp.sum(values > min_ratio * values[0], dtype=jnp.int32)
        # Refinement scales an error by the largest discarded value over the last one kept.
        discarded = (jnp.sum(get_diagonal(gram)) - jnp.sum(values[:rank])) / (rows - rank)
        should_refine = should_deflate | (_MIN_REFINEMENT_GAIN * discarded <= values[rank - 1])
        resolved_count = jnp.where(new_count > 0, resolved + new_count, rank)
        return _Deflation(merged, resolved_count, jnp.asarray(True), should_refine)

    zeros = jnp.zeros((rows, width), matrix.dtype)
    state = _Deflation(zeros, jnp.zeros((), jnp.int32), should_deflate, jnp.asarray(False))
    state = run_bounded_while(lambda state: state.resolved < rank, run_round, state, rank)
    if not exact:
        return state.basis
    if is_small:
        return refine_basis(state.basis)
    return _apply_if(state.should_refine, lambda basis, _: refine_basis(basis), state.basis)


def _apply_if(condition: Array, function: Callable[[Array, Array], Array], value: Array) -> Array:
    """Return `function(value, condition)` if `condition` holds, and otherwise `value`.

    Unlike a branch, a loop is skipped by a batch in which no member needs it. XLA may hoist out of
    the loop any work that depends on neither argument of `function`.
    """

    def step(state: tuple[Array, Array]) -> tuple[Array, Array]:
        return function(*state), jnp.asarray(False)

    return run_bounded_while(lambda state: state[1], step, (value, condition), 1)[0]
