"""The spectral start of a symmetric CP fit."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxtensor.core.data.packed_symmetric import PackedSymmetric
from jaxtensor.core.iterate import iterate
from jaxtensor.core.kernels import contract_mode, expand_first_mode, matmul, mode_product
from jaxtensor.core.linalg.contract import compute_khatri_rao, project, unfold
from jaxtensor.core.linalg.orthogonal import (
    build_generic_basis,
    compute_sin_theta_squared,
    eigh,
    orthonormalize,
)
from jaxtensor.core.linalg.scaling import compute_scale, normalize_columns
from jaxtensor.core.linalg.solve import solve_gram
from jaxtensor.core.linalg.subspace import compute_leading_subspace

# A weak spike that the unfolding misses emerges only after many sweeps.
_MAX_SWEEPS, _SPAN_TOLERANCE = 25, 0.1
_WHITENING_STEPS = 6
_N_CANDIDATES = 12


def compute_spectral_start(packed: PackedSymmetric, rank: int) -> tuple[Array, Array | None]:
    """Find the span of the spikes by orthogonal iteration, then separate them within it.

    Returns unit vectors, and above rank 1 their MTTKRP, which the last projection contains.
    """
    basis = _find_span(packed, rank)
    if rank == 1:
        return basis, None
    projected, last = packed.project(basis), packed.order - 1
    coordinates = _separate_components(mode_product(projected, basis.T, last))
    mttkrp = matmul(compute_khatri_rao([coordinates] * last), projected.reshape(-1, len(basis))).T
    return matmul(basis, coordinates), mttkrp


def compute_sliced_start(packed: PackedSymmetric, rank: int) -> tuple[Array, Array | None]:
    """Return `compute_spectral_start` at order 3, with slices instead of an MTTKRP."""
    basis = _find_span(packed, rank)
    if rank == 1:
        return basis, None
    slices = packed.compute_slices(basis)
    coordinates = _separate_components(contract_mode(contract_mode(slices, basis, 2), basis, 1))
    return matmul(basis, coordinates), expand_first_mode(coordinates.T, slices)


def _find_span(packed: PackedSymmetric, rank: int) -> Array:
    def sweep(old: Array) -> tuple[Array, Array]:
        new = compute_leading_subspace(unfold(packed.project(old), -1), rank, exact=True)
        return new, jnp.sqrt(compute_sin_theta_squared(old, new))

    basis = compute_leading_subspace(packed.rows, rank, False, oversampling=4, transposed=True)
    basis = basis[:, :rank]
    return iterate(sweep, basis, n_iter_max=_MAX_SWEEPS, tol=_SPAN_TOLERANCE, dtype=basis.dtype)[0]


def _separate_components(core: Array) -> Array:
    """Return unit vectors b_i such that `core` is close to a weighted sum of their powers.

    The core's matrix slices span the matrices b_i b_i'. Whitening by a definite matrix in that span
    makes the b_i orthogonal, and so the eigenvectors of any other. Unlike the usual pencil of two
    slices, this needs no general eigensolver, which accelerators lack.
    """
    rank, order, core = len(core), core.ndim, core / compute_scale(core)
    identity = jnp.eye(rank, dtype=core.dtype)
    slices = compute_leading_subspace(core.reshape(rank * rank, -1), rank, exact=True)

    def whiten(_: int, state: tuple[Array, Array]) -> tuple[Array, Array]:
        span, unwhitener = state
        nearest_to_identity = matmul(span, matmul(identity.ravel(), span)).reshape(rank, rank)
        values, vectors = _decompose_symmetric_part(nearest_to_identity)
        roots = jnp.sqrt(jnp.maximum(values / compute_scale(values), 0.05))
        whitened = project(span.reshape(rank, rank, rank), [vectors / roots] * 2 + [identity])
        return orthonormalize(whitened.reshape(-1, rank)), matmul(unwhitener, vectors * roots)

    span, unwhitener = lax.fori_loop(0, _WHITENING_STEPS, whiten, (slices, identity))

    def evaluate_mixture(mixture: Array) -> tuple[Array, Array]:
        eigenvectors = _decompose_symmetric_part(matmul(span, mixture).reshape(rank, rank))[1]
        vectors = normalize_columns(matmul(unwhitener, eigenvectors))[0]
        values = project(core, [vectors] * order)[(jnp.arange(rank),) * order]
        explained = matmul(values, solve_gram(matmul(vectors.T, vectors) ** order, values))
        return vectors, explained

    mixtures = build_generic_basis(max(_N_CANDIDATES, rank), rank, core.dtype)
    candidates, explained = jax.vmap(evaluate_mixture)(mixtures)
    return candidates[jnp.argsort(-explained)[0]]


def _decompose_symmetric_part(matrix: Array) -> tuple[Array, Array]:
    return eigh((matrix + matrix.T) / 2)
