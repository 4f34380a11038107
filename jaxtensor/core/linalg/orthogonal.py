"""QR bases, SVDs and eigendecompositions that are safe in a batch, at ties and at low rank."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import solve_triangular
from jax.typing import DTypeLike

from jaxtensor.core.executables import jit, use_default_promotion
from jaxtensor.core.kernels import (
    compute_eigh,
    compute_inner_products,
    compute_qr_basis,
    compute_singular_values,
    compute_svd,
    matmul,
)
from jaxtensor.core.linalg.scaling import invert_resolved


def build_generic_basis(size: int, rank: int, dtype: DTypeLike) -> Array:
    """Return a fixed pseudorandom orthonormal basis, in general position to structured data."""
    gaussian = np.random.default_rng(0).standard_normal((size, rank))
    return jnp.asarray(np.linalg.qr(gaussian)[0], dtype)


@jit
def orthonormalize(columns: Array) -> Array:
    """Return the Q of a QR factorisation, orthonormal even when the columns are dependent."""
    return _compute_basis(columns)


@jax.custom_jvp
def _compute_basis(columns: Array) -> Array:
    return compute_qr_basis(columns)


@_compute_basis.defjvp
@use_default_promotion
def _compute_basis_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """JVP of the QR factor Q; linearly dependent columns get no tangent outside its span."""
    basis = orthonormalize(*primals)
    triangle, identity = matmul(basis.T, *primals), jnp.eye(basis.shape[1], dtype=basis.dtype)
    independent = invert_resolved(jnp.diagonal(triangle)) != 0
    inverse = solve_triangular(jnp.where(independent, triangle, identity), identity)
    tangent = matmul(*tangents, inverse * independent * independent[:, None])
    in_span = compute_inner_products(basis, tangent)
    lower = in_span * jnp.tri(len(in_span), k=-1, dtype=basis.dtype)
    return basis, tangent + matmul(basis, lower - lower.T - in_span)


def reduce_to_square(matrix: Array) -> Array:
    """Return a square matrix with the left singular vectors and values of `matrix`."""
    rows, columns = matrix.shape
    if columns <= rows:
        return jnp.pad(matrix, ((0, 0), (0, rows - columns)))
    return matmul(matrix, orthonormalize(matrix.T))


def project_onto_complement(basis: Array, columns: Array) -> Array:
    """Return the part of `columns` orthogonal to an orthonormal `basis`."""
    return columns - matmul(basis, compute_inner_products(basis, columns))


def compute_sin_theta_squared(basis: Array, other: Array) -> Array:
    """Return r - |U'V|^2 for orthonormal U and V, in a form that is accurate near zero."""
    return jnp.sum(jnp.square(project_onto_complement(basis, other)))


@jax.custom_jvp
def svd(matrix: Array) -> tuple[Array, Array, Array]:
    """Return U, the singular values and V'. Derivatives do not rotate tied vectors."""
    if len(matrix) == 1:
        return jnp.ones_like(matrix), jnp.abs(matrix[0]), jnp.copysign(1, matrix)
    return compute_svd(matrix)


@jax.custom_jvp
def singular_values(matrix: Array) -> Array:
    """Return the singular values alone, in half the time."""
    if len(matrix) == 1:
        return jnp.abs(matrix[0])
    return compute_singular_values(matrix)


singular_values.defjvp(
    use_default_promotion(functools.partial(jax.jvp, lambda matrix: svd(matrix)[1]))
)


@svd.defjvp
@use_default_promotion
def _svd_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[tuple, tuple]:
    left, values, right = svd(*primals)
    rotated = matmul(matmul(left.T, *tangents), right.T)
    symmetric = _divide_by_gaps(rotated + rotated.T, values - values[:, None], values)
    skew = _divide_by_gaps(rotated - rotated.T, values + values[:, None], values)
    left_tangent = matmul(left, symmetric + skew)
    right_tangent = matmul((symmetric - skew).T, right)
    return (left, values, right), (left_tangent, jnp.diagonal(rotated), right_tangent)


@jax.custom_jvp
def eigh(matrix: Array) -> tuple[Array, Array]:
    """Return increasing eigenvalues and their vectors. Derivatives do not rotate tied vectors."""
    return compute_eigh(matrix)


@eigh.defjvp
@use_default_promotion
def _eigh_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[tuple, tuple]:
    values, vectors = eigh(*primals)
    rotated = matmul(matmul(vectors.T, *tangents), vectors)
    rotation = _divide_by_gaps(rotated + rotated.T, values - values[:, None], values)
    return (values, vectors), (jnp.diagonal(rotated), matmul(vectors, rotation))


def _divide_by_gaps(numerator: Array, gaps: Array, values: Array) -> Array:
    is_distinct = jnp.abs(gaps) > 100 * jnp.finfo(values.dtype).eps * jnp.max(jnp.abs(values))
    return numerator * (is_distinct / jnp.where(is_distinct, 2 * gaps, 1))


def compute_rotation_tangent(rows: Array, tangent: Array) -> Array:
    """Return the skew rotation tangent of the left singular vectors of orthogonal `rows`.

    It is zero for singular values that agree to the accuracy of a fit: any basis of their subspace
    is valid, and dividing by their gap would corrupt the derivatives that are independent of the
    basis.
    """
    squares, cross = jnp.sum(rows**2, axis=1), matmul(tangent, rows.T)
    gaps, sums = squares - squares[:, None], squares + squares[:, None]
    is_distinct = gaps**2 > jnp.finfo(rows.dtype).eps * sums**2
    is_distinct &= invert_resolved(sums, power=2) > 0
    return (cross + cross.T) * (is_distinct / jnp.where(is_distinct, gaps, 1))
