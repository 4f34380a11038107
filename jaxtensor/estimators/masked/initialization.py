"""Initialisation of a fit with missing entries.

Zero-filling adds variance proportional to the squared signal, which masks weak components. So each
stage keeps the components well above that noise, and initialises the others from the residual.
"""

import math

import jax.numpy as jnp
from jax import Array, lax

from jaxtensor.core.canonical import canonicalize_tucker
from jaxtensor.core.data.masked import Masked
from jaxtensor.core.formats import Tucker
from jaxtensor.core.iterate import run_bounded_while
from jaxtensor.core.kernels import compute_gram, contract_mode, matmul
from jaxtensor.core.linalg.contract import compute_slice_squares, unfold
from jaxtensor.core.linalg.orthogonal import eigh, orthonormalize
from jaxtensor.core.linalg.scaling import add_diagonal, compute_norm, compute_scale
from jaxtensor.core.ridge import compute_ridge, create_prior
from jaxtensor.estimators.masked.solvers import fit_masked_core, sweep_tucker

_SWEEPS_PER_STAGE, _OVERSAMPLING = 3, 2
# A component is kept above this multiple of the detection threshold of an unfolding.
_THRESHOLD_MULTIPLE = 3
# Shrinkage needs only a rough noise level, which slices with this many entries give.
_SAMPLED_ENTRIES = 2**18


def initialize_masked(source: Masked, rank: tuple[int, ...]) -> list[Array]:
    """Return orthonormal factors near those of the least-squares fit."""
    scale = compute_scale(lax.stop_gradient(source.tensor))
    source = Masked(source.tensor / scale, source.observed)
    size, counts = source.tensor.size, jnp.maximum(source.count_observed()[0], 1)
    count, step = jnp.sum(counts), max(size // _SAMPLED_ENTRIES, 1)
    subsample = Masked(source.tensor[::step], source.observed[::step])

    def compute_rms(norm: Array, count: Array) -> Array:
        return jnp.maximum(norm / jnp.sqrt(count), jnp.finfo(source.dtype).eps)

    def sweep(_: int, model: Tucker) -> Tucker:
        first, *others = model.factors
        norm = subsample.compute_residual_norm(None, Tucker(model.core, [first[::step], *others]))
        ridge = compute_ridge(model, norm * jnp.sqrt(count / jnp.sum(counts[::step])), prior)
        return sweep_tucker(source, model, ridge, jnp.ones((), bool))[0]

    def run_stage(state: tuple[Tucker, Array]) -> tuple[Tucker, Array]:
        (core, factors), n_kept = state
        is_kept = jnp.max(jnp.indices(rank), axis=0) < n_kept
        residual = source.compute_residual(Tucker(core * is_kept, factors))
        rms = compute_rms(compute_norm(residual, jnp.ones_like(count)), count)
        # Clipping keeps a few large entries from biasing the vectors towards their slices.
        vectors = _compute_debiased_hosvd(jnp.clip(residual / rms, -1, 1), count / size, rank)
        factors = [_merge_columns(*pair, n_kept) for pair in zip(factors, vectors, strict=True)]
        model = lax.fori_loop(0, _SWEEPS_PER_STAGE, sweep, fit_masked_core(source, factors))
        model = canonicalize_tucker(model)
        detected_count = _count_detectable(model, rms * jnp.sqrt(size / count))
        return model, jnp.maximum(detected_count, n_kept + 1)

    factors = [jnp.zeros(pair, source.dtype) for pair in zip(source.shape, rank, strict=True)]
    state = Tucker(jnp.zeros(rank, source.dtype), factors), jnp.zeros((), jnp.int32)
    prior = create_prior(state[0], source)
    state = run_bounded_while(lambda state: state[1] < max(rank), run_stage, state, max(rank))
    return state[0].factors


def _compute_debiased_hosvd(tensor: Array, fraction: Array, rank: tuple[int, ...]) -> list[Array]:
    """Return a sequential HOSVD, with the zero-filling bias removed from each Gram diagonal."""
    variances, factors = (1 - fraction) * tensor**2, []
    for mode, mode_rank in enumerate(rank):
        matrix = unfold(tensor, mode)
        tall = len(matrix) > matrix.shape[1]
        summed = (mode,) if tall else tuple(k for k in range(len(rank)) if k != mode)
        gram = add_diagonal(compute_gram(matrix, tall), -jnp.sum(variances, summed).ravel())
        basis = eigh(gram)[1][:, : -mode_rank - _OVERSAMPLING - 1 : -1]
        basis = orthonormalize(matmul(matrix, basis)) if tall else basis
        factors.append(basis[:, :mode_rank])
        tensor = contract_mode(tensor, basis, mode)
        variances = contract_mode(variances, basis**2, mode)
    return factors


def _merge_columns(old: Array, new: Array, n_kept: Array) -> Array:
    index = jnp.arange(old.shape[1])
    return orthonormalize(jnp.where(index < n_kept, old, new[:, jnp.maximum(index - n_kept, 0)]))


def _count_detectable(model: Tucker, noise: Array) -> Array:
    """Return how many leading columns of every factor a spectral start detects at this noise."""
    size, counts = math.prod(model.shape), []
    for dimension, squares in zip(model.shape, compute_slice_squares(model.core), strict=True):
        threshold = _THRESHOLD_MULTIPLE * noise * max(size**0.25, dimension**0.5)
        is_detectable = squares > threshold**2
        counts.append(jnp.where(is_detectable.all(), max(model.rank), jnp.sum(is_detectable)))
    return jnp.min(jnp.stack(counts)).astype(jnp.int32)
