"""A Gaussian tensor that is sampled only along the factors that read it.

Each mode keeps an orthonormal basis of the factors seen so far, and `core` is the tensor in those
bases. A query contracts all other modes with vectors in their bases. The result's part inside its
own basis comes from the core; the part outside is one fresh row of `pool` for each new query
direction. Unused rows of a basis are zero, so every shape is fixed.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxtensor.core.data.symmetry import symmetrize_leading
from jaxtensor.core.kernels import extend_basis, matmul, mode_product, transpose
from jaxtensor.core.linalg.contract import compute_khatri_rao, unfold

# A direction within this many machine epsilons of a basis does not extend it.
_MIN_NEW_EPSILONS = 32


class ReadState(NamedTuple):
    """What has been read so far. A symmetric tensor has one basis and one set of queries.

    Attributes
    ----------
    bases
        For each mode, orthonormal rows that span its factors.
    queries
        For each mode, orthonormal rows that span its queries, in the other bases' coordinates.
    """

    core: Array
    bases: list[Array]
    queries: list[Array]


class Capacity(NamedTuple):
    """The maximum numbers of basis vectors and of queries, per mode."""

    n_vectors: tuple[int, ...]
    n_queries: tuple[int, ...]

    def get_query_shapes(self) -> list[tuple[int, int]]:
        """Return the shape of each mode's queries."""
        size = math.prod(self.n_vectors)
        return [(n, size // k) for n, k in zip(self.n_queries, self.n_vectors, strict=False)]


def compute_capacity(
    shape: Sequence[int], n_vectors: Sequence[int], n_queries: Sequence[int]
) -> Capacity:
    """Cap the counts at the dimensions of the spaces that they lie in."""
    vectors = tuple(map(min, n_vectors, shape))
    max_queries = [math.prod(vectors) // k for k in vectors]
    return Capacity(vectors, tuple(map(min, n_queries, max_queries)))


def create_empty_state(core: Array, pools: Sequence[Array], capacity: Capacity) -> ReadState:
    """Return the state before any read, given the core's draws."""
    bases = [
        jnp.zeros((k, pool.shape[-1]), core.dtype)
        for k, pool in zip(capacity.n_vectors, pools, strict=False)
    ]
    queries = [jnp.zeros(shape, core.dtype) for shape in capacity.get_query_shapes()]
    return ReadState(core, bases, queries)


def build_first_basis(empty: Array, factor: Array) -> Array:
    """Return the basis of a factor. Before any query, the core needs no change."""
    new_rows, scatter = _orthonormalize_against(empty, transpose(factor))
    return matmul(scatter, new_rows)


def register_factor(state: ReadState, pool: Array, mode: int, factor: Array) -> ReadState:
    """Extend a basis to span `factor`, making the core's new slices agree with past reads."""
    core, bases, queries = state
    new_rows, scatter = _orthonormalize_against(bases[mode], transpose(factor))
    drawn = matmul(scatter.T, unfold(core, mode))
    mismatch = matmul(new_rows, pool.T) - matmul(drawn, queries[mode].T)
    others = [k for j, k in enumerate(core.shape) if j != mode]
    slices = jnp.moveaxis(matmul(mismatch, queries[mode]).reshape(-1, *others), 0, mode)
    change = mode_product(slices, scatter, mode)
    if len(bases) < core.ndim:
        change = core.ndim * symmetrize_leading(change, core.ndim)
    basis = bases[mode] + matmul(scatter, new_rows)
    return ReadState(core + change, _replace_item(bases, mode, basis), queries)


def read_block(
    state: ReadState, pool: Array, factors: Sequence[Array], skip: int, columnwise: bool
) -> tuple[Array, ReadState]:
    """Contract all modes but `skip` with registered factors; return one row for each query."""
    core, bases, queries = state
    coordinates = [matmul(bases[j % len(bases)], f) for j, f in enumerate(factors) if j != skip]
    if columnwise:
        requested = compute_khatri_rao(coordinates)
    else:
        requested = functools.reduce(jnp.kron, [c.T for c in coordinates])
    new_rows, scatter = _orthonormalize_against(queries[skip], requested)
    known = queries[skip] + matmul(scatter, new_rows)
    outside = matmul(matmul(requested, known.T), pool)
    inside = matmul(requested, unfold(core, skip).T) - matmul(outside, bases[skip].T)
    state = state._replace(queries=_replace_item(queries, skip, known))
    return outside + matmul(inside, bases[skip]), state


def get_used_flags(rows: Array) -> Array:
    """Return 1 for each row of a basis that is filled, and 0 for the others."""
    return jnp.round(jnp.sum(rows**2, axis=1))


def _orthonormalize_against(known: Array, candidates: Array) -> tuple[Array, Array]:
    """Return orthonormal or zero rows that extend `known`, and a matrix to scatter them in it."""
    limits = jnp.finfo(known.dtype)
    units = candidates * lax.rsqrt(jnp.sum(candidates**2, axis=1, keepdims=True) + limits.tiny)
    new_rows = extend_basis(known, units, _MIN_NEW_EPSILONS * float(limits.eps))
    flags = get_used_flags(new_rows)
    indices = jnp.sum(get_used_flags(known)) + jnp.cumsum(flags) - 1
    return new_rows, flags * (jnp.arange(len(known))[:, None] == indices)


def _replace_item(arrays: list[Array], index: int, array: Array) -> list[Array]:
    return [*arrays[:index], array, *arrays[index + 1 :]]
