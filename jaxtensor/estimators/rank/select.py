"""The choice of a Tucker rank: from the spectra of the unfoldings, then by testing a fit."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxtensor.core.executables import jit
from jaxtensor.core.kernels import compute_gram, matmul, sum_entries
from jaxtensor.core.linalg.contract import project, unfold, unfold_or_transpose
from jaxtensor.core.linalg.scaling import compute_scale, normalize_columns
from jaxtensor.core.precision import call_in_float64
from jaxtensor.core.validation.arrays import as_tensor, is_traced, require_finite
from jaxtensor.estimators.rank.search import (
    RESOLUTION,
    NoiseVarianceBound,
    compute_spectral_limit,
    search_ranks,
)

# The last components of a signal may be marginal, so the gap starts this far above the cut.
_MARGINAL_COUNT = 2
_MIN_TESTED_RANK = 6
# The relative gap must exceed the first, or else the second over the number of singular values.
_MIN_GAP, _MIN_SPACINGS = 0.25, 10
# Tracy-Widom points in standard deviations: about 98% for a matrix's only test, else 99%.
_MATRIX_SCORE, _TENSOR_SCORE = 2.3, 2.6
# The search works on this many leading singular vectors a mode, at order 3 and above it.
_ORDER_3_BASIS_SIZE, _HIGHER_ORDER_BASIS_SIZE = 12, 8


class RankGap(NamedTuple):
    """A ratio of singular values across the cut, and the minimum that iid noise needs."""

    ratio: Array
    minimum: Array


def measure_gap(
    tensor: Array, spectra: Sequence[Array], bases: Sequence[Array], ranks: Array
) -> RankGap:
    """Return the gap of the mode closest to its minimum, with the others projected on their ranks.

    Correlated or unequal-variance noise has a wider spectrum than iid noise. The rank then grows
    until the remainder is as narrow as iid noise, so its residual passes any test, but the cut has
    no gap. `spectra` and `bases` hold all squared singular values and left vectors of each
    unfolding.
    """
    core, sizes = project(tensor, bases), ranks.astype(tensor.dtype)
    is_kept = jnp.indices(core.shape, np.int32) < ranks.reshape(-1, *[1] * core.ndim)
    df = tensor.size - jnp.prod(sizes) - jnp.sum(sizes * (np.array(tensor.shape, float) - sizes))
    # With few residual degrees of freedom, noise alone gives larger gaps.
    saturation = jnp.sqrt(tensor.size / jnp.maximum(df, 1))
    worst = RankGap(jnp.array(jnp.inf), jnp.array(1.0))
    for mode, spectrum in enumerate(spectra):
        projected = core * jnp.all(is_kept.at[mode].set(True), axis=0)
        values = jnp.linalg.eigvalsh(compute_gram(unfold(projected, mode)))[::-1]
        # A projection with no more columns than the rank, as of a matrix, discards no value.
        values = jnp.where(jnp.prod(sizes) > sizes[mode] ** 2, values, spectrum)
        indices, rank = np.arange(len(values)), ranks[mode]
        kept = jnp.min(values, where=indices < rank - _MARGINAL_COUNT, initial=jnp.inf)
        dropped = jnp.max(values, where=indices >= rank, initial=0)
        ratio = jnp.where(dropped > RESOLUTION**2 * jnp.sum(values), kept / dropped, jnp.inf)
        ratio = jnp.sqrt(jnp.where(df > 0, ratio, 1))
        minimum = jnp.maximum(1 + min(_MIN_GAP, _MIN_SPACINGS / len(values)), saturation)
        is_worse = (rank >= _MIN_TESTED_RANK) & (ratio / minimum < worst.ratio / worst.minimum)
        worst = RankGap(*jnp.where(is_worse, jnp.stack([ratio, minimum]), jnp.stack(worst)))
    return worst


def select_rank(tensor: Any) -> tuple[Any, ...]:
    """Return the Tucker rank that is significant under iid noise: zeros for no signal.

    Singular values, and the best rank-one fit of the residual, are tested against the largest that
    noise would give. That finds components above about 1.8 sigma N^(1/4) in a tensor of N entries,
    unless it is small. The noise variance may be unknown.

    Parameters
    ----------
    tensor : array_like
        A complete real array with two or more modes.

    Returns
    -------
    tuple
        One integer per mode; under a transformation, integer arrays, which are -1 for data that
        holds NaN or inf or that rejects iid noise.

    Raises
    ------
    ValueError
        If the data rejects iid noise. `cross_validate_rank` needs no noise model.
    """
    tensor = as_tensor(tensor)
    require_finite(tensor, "tensor")
    ranks, gap = call_in_float64(_select_ranks, lax.stop_gradient(tensor))
    if is_traced(ranks):
        return tuple(jnp.where(gap.ratio < gap.minimum, -1, ranks))
    if (ratio := float(gap.ratio)) < (minimum := float(gap.minimum)):
        raise ValueError(
            f"the iid noise model is rejected: rank {tuple(ranks.tolist())} ends in no gap (the "
            f"ratio of singular values across it is {ratio:.2f}, below {minimum:.2f}), as with "
            "correlated or unequal-variance noise. Use jt.cross_validate_rank(tensor, ranks, "
            "key=key), which needs no noise model."
        )
    return tuple(ranks.tolist())


@jit
def _select_ranks(tensor: Array) -> tuple[Array, RankGap]:
    is_nontrivial, tensor = np.greater(tensor.shape, 1), tensor / compute_scale(tensor)
    ranks, gap = jnp.zeros(tensor.ndim, jnp.int32), RankGap(*jnp.array([jnp.inf, 1]))
    if is_nontrivial.sum() > 1:
        squeezed = jnp.squeeze(tensor)
        pairs = [_compute_spectrum(squeezed, mode) for mode in range(squeezed.ndim)]
        spectra, vectors = zip(*pairs, strict=True)
        found = _test_ranks(squeezed, spectra, vectors)
        gap = measure_gap(squeezed, spectra, vectors, found)
        ranks = jnp.where(is_nontrivial, found[np.cumsum(is_nontrivial, dtype=np.int32) - 1], 1)
    others = jnp.where(np.eye(tensor.ndim, dtype=bool), 1, ranks)
    ranks = jnp.minimum(ranks, jnp.prod(others, axis=1, dtype=jnp.int32))
    return jnp.where(jnp.isfinite(sum_entries(tensor)), ranks, -1), gap


def _test_ranks(tensor: Array, spectra: Sequence[Array], vectors: Sequence[Array]) -> Array:
    """Return each mode's rank, for dimensions that all exceed 1."""
    basis_size = _HIGHER_ORDER_BASIS_SIZE if tensor.ndim > 3 else _ORDER_3_BASIS_SIZE
    spectral, noise = _test_spectra(spectra, tensor.shape)
    if tensor.ndim == 2:
        return spectral
    bases = [basis[:, :basis_size] for basis in vectors]
    sizes = np.array([basis.shape[1] for basis in bases], np.int32)
    fits_in_bases = jnp.all(spectral < sizes, where=np.less(sizes, tensor.shape))
    start = jnp.where(jnp.sum(spectral > 0) > 1, jnp.clip(spectral, 1, sizes), 0)
    ranks = search_ranks(tensor, bases, start, fits_in_bases, noise)
    return jnp.where(fits_in_bases, ranks, jnp.maximum(ranks, spectral))


def _test_spectra(
    spectra: Sequence[Array], shape: tuple[int, ...]
) -> tuple[Array, NoiseVarianceBound]:
    """Test the squared singular values of each unfolding against the noise in its own tail."""
    noise = NoiseVarianceBound(shape, jnp.sum(spectra[0]), math.inf)
    score = _MATRIX_SCORE if len(shape) == 2 else _TENSOR_SCORE
    ranks, bounds, known_limits = [], [], []
    for values, size in zip(spectra, shape, strict=True):
        skipped = np.arange(len(values), dtype=float)
        rows, columns = size - skipped, math.prod(shape) // size - skipped
        df = rows * columns
        variances = noise.estimate_variances(values, df)
        limits = variances * compute_spectral_limit(rows, columns, df, score)
        ranks.append(noise.count_significant(values, jnp.where(df > df[-1], limits, jnp.inf)))
        bounds.append(jnp.sum(variances * (1 + 3 * np.sqrt(2 / df)), where=skipped == ranks[-1]))
        known_limits.append(compute_spectral_limit(rows, columns, math.inf, score))
    # A mode of full rank has no noise-only tail, and needs the noise level of another.
    bound = jnp.min(jnp.stack(bounds))
    pairs = zip(spectra, known_limits, strict=True)
    bounded_ranks = [noise.count_significant(values, bound * limits) for values, limits in pairs]
    return jnp.maximum(jnp.stack(ranks), jnp.stack(bounded_ranks)), noise._replace(bound=bound)


def _compute_spectrum(tensor: Array, mode: int) -> tuple[Array, Array]:
    """Return an unfolding's squared singular values, decreasing, and its left singular vectors."""
    matrix, transposed = unfold_or_transpose(tensor, mode)
    tall = matrix.shape[transposed] > matrix.shape[not transposed]
    gram = compute_gram(matrix, tall != transposed)
    values, vectors = jnp.linalg.eigh(gram, symmetrize_input=False)
    leading = vectors[:, ::-1]
    if tall:
        leading = normalize_columns(matmul(matrix.T if transposed else matrix, leading))[0]
    return jnp.maximum(values[::-1], 0), leading
