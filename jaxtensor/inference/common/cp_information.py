"""Inverses of a general CP fit's information matrix: plain, masked, and calibrated.

The calibration is heuristic, and checked by simulation. Its formulas are in docs/methods.md.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import block_diag, solve_triangular

from jaxtensor.core.kernels import compute_gram, compute_inner_products, matmul
from jaxtensor.core.linalg.contract import build_pair_indices, multiply_column_pairs
from jaxtensor.core.linalg.gauss_newton import (
    build_gauge,
    build_gauss_newton,
    contract_other_modes,
    multiply_other_grams,
    split_spans,
)
from jaxtensor.core.linalg.orthogonal import eigh
from jaxtensor.core.linalg.scaling import get_diagonal
from jaxtensor.core.linalg.solve import factor_regularized
from jaxtensor.inference.common.calibration import FIXED_POINT_STEPS, MAX_NOISE_SHARE
from jaxtensor.inference.common.cp_covariance import Covariance

# The largest dense matrix that is factorised, and the most entries of `Covariance.roots`.
MAX_MATRIX_SIZE, MAX_ROOT_ENTRIES = 4096, 2**27


class Information(NamedTuple):
    """The Gauss-Newton matrix of unit factors for complete data, split along their spans.

    Attributes
    ----------
    bases, coordinates
        Each factor's orthonormal basis, and its coordinates in that basis.
    grams
        Each factor's Gram matrix, stacked.
    row_whiteners, core_whitener
        Matrices W whose W'W inverts each mode's regressor Gram matrix, and the core.
    """

    bases: list[Array]
    coordinates: list[Array]
    grams: Array
    row_whiteners: Array
    core_whitener: Array


def count_core_parameters(shape: Sequence[int], rank: int) -> int:
    """Return the size of the dense matrix inside the factors' spans."""
    return rank * sum(min(dimension, rank) for dimension in shape)


def require_tractable_core(shape: Sequence[int], rank: int) -> None:
    """Raise if the matrix inside the factors' spans would take minutes to factorise."""
    if (size := count_core_parameters(shape, rank)) > MAX_MATRIX_SIZE:
        raise ValueError(
            f"inference at rank {rank} and shape {tuple(shape)} needs a dense matrix of size "
            f"{size}; the limit is {MAX_MATRIX_SIZE}. Lower the rank."
        )


def require_tractable_mask(shape: Sequence[int], rank: int) -> None:
    """Raise if `invert_masked_information` would take minutes, or gigabytes."""
    require_tractable_root(shape, rank, rank * sum(shape), rank * (sum(shape) - max(shape)))


def require_tractable_root(
    shape: Sequence[int], rank: int | Sequence[int], row_count: int, size: int
) -> None:
    """Raise if the root of a masked covariance, of shape (row_count, size), is too large."""
    if size > MAX_MATRIX_SIZE or row_count * size > MAX_ROOT_ENTRIES:
        raise ValueError(
            f"noise='iid' with a mask, at rank {rank} and shape {tuple(shape)}, needs a matrix of "
            f"{row_count} x {size}; the limits are {MAX_MATRIX_SIZE} columns and "
            f"{MAX_ROOT_ENTRIES} entries. Lower the rank, or use noise=jt.IndependentSlices(axis)."
        )


def factorize_information(factors: Sequence[Array]) -> Information:
    """Factorise the matrix of these unit factors, with the scaling null space filled in."""
    bases, coordinates = split_spans(factors)
    grams = jnp.stack([compute_inner_products(block, block) for block in coordinates])
    products, modes = multiply_other_grams(grams), np.arange(len(factors))
    core = build_gauss_newton(coordinates, products) + build_gauge(coordinates)
    row_whiteners = jax.vmap(_compute_whitener)(products[modes, modes])
    return Information(bases, coordinates, grams, row_whiteners, _compute_whitener(core))


def invert_information(information: Information) -> Covariance:
    """Return the plain covariance for complete data."""
    rows = jax.vmap(_invert_whitened)(information.row_whiteners)
    return _assemble_covariance(information, rows, _invert_whitened(information.core_whitener))


def invert_masked_information(
    information: Information, factors: Sequence[Array], observed: Array
) -> Covariance:
    """Return the plain covariance for the observed entries.

    The longest mode's rows are eliminated first, so the dense matrix spans only the other modes.
    Their vectors' lengths are fixed, which changes the variance of no statement.
    """
    rank, longest = factors[0].shape[1], int(np.argmax(observed.shape))
    others = [mode for mode in range(observed.ndim) if mode != longest]
    row_grams, blocks = _compute_masked_blocks(factors, observed)
    identity = jnp.eye(rank, dtype=observed.dtype)
    for mode in others:
        factor = factors[mode]
        gauge = factor[:, :, None, None] * identity[:, None] * factor
        is_same_row = jnp.eye(len(factor), dtype=factor.dtype)[:, None, :, None]
        block = gauge + is_same_row * row_grams[mode][:, :, None]
        blocks[mode, mode] = block.reshape(factor.size, factor.size)

    coupling = jnp.hstack([blocks[longest, mode] for mode in others])
    reduced = jnp.block([[blocks[first, second] for second in others] for first in others])
    row_inverses, longest_root, root = eliminate_rows(row_grams[longest], coupling, reduced)
    ends = np.cumsum([len(factors[mode]) for mode in others])
    roots = jnp.split(root.reshape(-1, rank, len(root)), ends[:-1])
    roots.insert(longest, longest_root)
    row_blocks = [jnp.zeros_like(identity)[None]] * len(others)
    row_blocks.insert(longest, row_inverses)
    core = jnp.zeros_like(information.core_whitener)
    return Covariance(row_blocks, information.bases, core, roots)


def eliminate_rows(row_grams: Array, coupling: Array, dense: Array) -> tuple[Array, Array, Array]:
    """Invert [[blockdiag(row_grams), coupling], [coupling', dense]] by its Schur complement.

    The inverse is blockdiag(D, 0) + R R'. Returns D's blocks, and R split in the same way.
    """
    row_whiteners, width = jax.vmap(_compute_whitener)(row_grams), len(dense)
    coupling = matmul(row_whiteners, coupling.reshape(*row_grams.shape[:2], width))
    root = _compute_whitener(dense - compute_gram(coupling.reshape(-1, width), True)).T
    whitened_root = matmul(coupling.reshape(-1, width), root).reshape(coupling.shape)
    row_root = -matmul(row_whiteners.swapaxes(1, 2), whitened_root)
    return jax.vmap(_invert_whitened)(row_whiteners), row_root, root


def calibrate_covariance(
    plain: Covariance, information: Information, weights: Array, inflations: Array
) -> tuple[Covariance, Array]:
    """Return `plain` plus the effect of fitting all factors to one noise, and the curvature ratio.

    `weights` are in units of sigma. `inflations` has each component's plain variance over that for
    complete data. The ratio is the largest fraction of the core's curvature that the factors'
    errors outside their spans remove.
    """
    products, modes = multiply_other_grams(information.grams), np.arange(len(information.bases))
    free_counts = np.array([len(b) - b.shape[1] for b in information.bases], weights.dtype)
    gains = jnp.sqrt(inflations * inflations[:, None])
    noise_ratios = free_counts[:, None, None] * gains / (weights * weights[:, None])
    cross_products = jnp.where((modes != modes[:, None])[:, :, None, None], products, 0)

    def update_rows(_: int, inverses: tuple[Array, Array]) -> tuple[Array, Array]:
        losses = jnp.sum(cross_products * (inverses[0] * noise_ratios), axis=1)
        return jax.vmap(_invert_corrected)(losses, information.row_whiteners)[:2]

    plain_rows = jax.vmap(_invert_whitened)(information.row_whiteners)
    row_inverses, rows = lax.fori_loop(0, FIXED_POINT_STEPS, update_rows, (plain_rows, plain_rows))

    curvatures = jax.vmap(_build_curvature, (None, 0))(information, jnp.asarray(modes))
    repeats = (len(information.core_whitener) // len(weights),) * 2

    def sum_curvatures(row_covariances: Array) -> Array:
        return jnp.sum(curvatures * jnp.tile(row_covariances * noise_ratios, repeats), axis=0)

    inverse, core, ratio = _invert_corrected(
        sum_curvatures(row_inverses), information.core_whitener
    )
    core += matmul(inverse, matmul(sum_curvatures(rows), inverse))
    core -= _invert_whitened(information.core_whitener)
    core *= jnp.tile(gains, repeats)
    excess = _assemble_covariance(information, (rows - plain_rows) * gains, core)
    row_blocks = list(map(jnp.add, plain.row_blocks, excess.row_blocks))
    return plain._replace(row_blocks=row_blocks, core=plain.core + excess.core), ratio


def _compute_masked_blocks(
    factors: Sequence[Array], observed: Array
) -> tuple[list[Array], dict[tuple[int, int], Array]]:
    """Return each row's Gram matrix, and the Gauss-Newton block of each two different modes."""
    pairs = list(map(multiply_column_pairs, factors))
    unpack, row_grams, blocks = build_pair_indices(factors[0].shape[1]), {}, {}
    for first, second in itertools.combinations(range(observed.ndim), 2):
        packed = contract_other_modes(observed, pairs, first, second)
        if first == 0:
            row_grams[second] = jnp.sum(packed * pairs[0][:, None], axis=0)[:, unpack]
        if second == 1:
            row_grams[0] = jnp.sum(packed * pairs[1], axis=1)[:, unpack]
        block = packed[..., unpack] * factors[first][:, None, None] * factors[second][:, :, None]
        blocks[first, second] = block.swapaxes(1, 2).reshape(factors[first].size, -1)
        blocks[second, first] = blocks[first, second].T
    return [row_grams[mode] for mode in range(observed.ndim)], blocks


def _build_curvature(information: Information, mode: Array) -> Array:
    """Return the core's matrix without `mode`, less the part that its factor can absorb."""
    coordinates, grams = information.coordinates, information.grams
    modes = np.arange(len(grams))
    row_modes = np.repeat(modes, [len(block) for block in coordinates])
    products = multiply_other_grams(jnp.where((modes == mode)[:, None, None], 1, grams))
    coupling = products[row_modes, row_modes] * jnp.concatenate(coordinates)[:, None]
    absorbed = matmul(coupling.reshape(-1, grams.shape[1]), information.row_whiteners[mode].T)
    is_kept = np.repeat(row_modes, grams.shape[1]) != mode
    curvature = build_gauss_newton(coordinates, products) - compute_gram(absorbed)
    return jnp.where(is_kept & is_kept[:, None], curvature, 0)


def _assemble_covariance(information: Information, rows: Array, core: Array) -> Covariance:
    """Return the covariance that is `core` inside the factors' spans, and `rows` outside."""
    in_span = [
        jnp.kron(jnp.eye(basis.shape[1], dtype=core.dtype), block)
        for basis, block in zip(information.bases, rows, strict=True)
    ]
    return Covariance(list(rows[:, None]), information.bases, core - block_diag(*in_span))


def _compute_whitener(matrix: Array) -> Array:
    """Return the inverse Cholesky factor. It is large or NaN for a singular matrix."""
    cholesky = factor_regularized(matrix, jnp.finfo(matrix.dtype).eps * get_diagonal(matrix))
    return solve_triangular(cholesky, jnp.eye(len(matrix), dtype=matrix.dtype), lower=True)


def _invert_whitened(whitener: Array) -> Array:
    return compute_gram(whitener, True)


def _invert_corrected(loss: Array, whitener: Array) -> tuple[Array, Array, Array]:
    """Return N = inverse(G - loss), N G N, and the largest eigenvalue of `loss` relative to G.

    `whitener` whitens G. The relative eigenvalues are capped in the first two.
    """
    values, vectors = eigh(jnp.nan_to_num(matmul(whitener, matmul(loss, whitener.T)), posinf=0))
    vectors = matmul(whitener.T, vectors)
    scaled = vectors / (1 - jnp.minimum(values, MAX_NOISE_SHARE))
    return matmul(scaled, vectors.T), compute_gram(scaled), values[-1]
