"""The start of a general CP fit: the best of several short runs."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxtensor.core.data.compressed import Compressed, compress_tensor
from jaxtensor.core.data.source import Dense, Reader
from jaxtensor.core.formats import CP, Tucker
from jaxtensor.core.kernels import compute_gram, matmul
from jaxtensor.core.linalg.contract import unfold
from jaxtensor.core.linalg.orthogonal import eigh
from jaxtensor.core.linalg.scaling import compute_scale, normalize_columns
from jaxtensor.core.normal import draw_normal
from jaxtensor.estimators.cp.marquardt import run_marquardt
from jaxtensor.estimators.cp.sweeps import run_sweeps
from jaxtensor.estimators.cp.systems import flag_modes, stack_factors, unstack_factors

_OVERSAMPLING, _IMPUTATIONS = 2, 10
_MAX_CORE_STARTS, _CORE_SWEEPS, _CORE_ITERATIONS, _CORE_DAMPING = 24, 3, 30, 1e-2
_MAX_SWEPT_STARTS, _MAX_SWEEPS = 16, 50
_START_TOLERANCE = 1e-5
# A later start wins only by this relative margin, so that rounding does not decide a tie.
_TIE_TOLERANCE, _ROUNDING_EPSILONS = 1e-4, 4
# The search ends at this many ties with the best start, plus one for each rival: a start that ends
# elsewhere, at a residual norm within this ratio of the best.
_MIN_TIES, _MAX_RIVAL_RATIO = 3, 1.5
_MIN_COMPRESSION_RATIO = 100
_INTERIOR_OFFSET = 1e-3


class _Search(NamedTuple):
    """The best model so far, and each start's residual norm, or inf if it has none."""

    model: CP
    norms: Array
    start_count: Array


def find_best_start(
    source: Dense,
    rank: int,
    nonnegative: tuple[int, ...],
    n_starts: int | None,
    is_spectral: bool,
    key: Array,
) -> tuple[CP, Array]:
    """Return a feasible model near the lowest minimum found, and the divisor of its weights.

    If `is_spectral`, the first start is the leading singular vectors. All others are random.
    """
    core, bases = _compress_source(source, rank + _OVERSAMPLING)
    scale = compute_scale(core)
    compressed = Dense(core / scale)
    vectors = _compute_singular_vectors(compressed.tensor, rank)
    norm = jnp.sqrt(jnp.sum(jnp.square(compressed.tensor)))
    uses_core = source.observed is None and not nonnegative
    vectors = vectors if uses_core else list(map(matmul, bases, vectors))
    draw_start = functools.partial(_draw_start, key, vectors, is_spectral, nonnegative, norm)
    if uses_core:
        refine = functools.partial(_refine_on_core, compressed)
        weights, factors = _select_best(draw_start, refine, norm, n_starts, _MAX_CORE_STARTS)
        return CP(weights, list(map(matmul, bases, factors))), scale

    reader: Reader = Compressed(Tucker(compressed.tensor, bases))
    if source.observed is not None or source.tensor.size < _MIN_COMPRESSION_RATIO * core.size:
        reader = dataclasses.replace(source, tensor=source.tensor / scale)

    def refine_by_sweeps(start: CP) -> tuple[CP, Array]:
        return run_sweeps(reader, start, nonnegative, _MAX_SWEEPS, _START_TOLERANCE)

    return _select_best(draw_start, refine_by_sweeps, norm, n_starts, _MAX_SWEPT_STARTS), scale


def move_inside_bounds(vectors: Array, nonnegative: tuple[int, ...], offset: float) -> Array:
    """Flip and clip the stacked columns of the `nonnegative` modes, and normalise all columns.

    Clipped entries become `offset` times their column's maximum.
    """
    if nonnegative:
        is_negative = jnp.sum(vectors * jnp.abs(vectors), axis=1, keepdims=True) < 0
        flipped = jnp.where(is_negative, -vectors, vectors)
        floor = offset * jnp.max(flipped, axis=1, keepdims=True)
        clipped = jnp.where(flipped < 0, floor, flipped)
        vectors = jnp.where(flag_modes(nonnegative, len(vectors)), clipped, vectors)
    return jax.vmap(normalize_columns)(vectors)[0]


def _compress_source(source: Dense, max_rank: int) -> Tucker:
    """Return `compress_tensor`, with missing entries imputed from the result repeatedly."""
    observed = source.observed
    if observed is None:
        return compress_tensor(source.tensor, max_rank)

    def impute(count: Array, model: Tucker) -> Tucker:
        fill = jnp.where(count == 0, mean, model.to_tensor())
        return compress_tensor(jnp.where(observed > 0, source.tensor, fill), max_rank)

    mean = jnp.sum(source.tensor / jnp.maximum(jnp.sum(observed), 1))
    shapes = jax.eval_shape(lambda tensor: compress_tensor(tensor, max_rank), source.tensor)
    return lax.fori_loop(0, _IMPUTATIONS, impute, jax.tree.map(jnp.zeros_like, shapes))


def _compute_singular_vectors(core: Array, rank: int) -> list[Array]:
    """Return each unfolding's leading vectors, and columns of zeros beyond its dimension."""
    size = max(*core.shape, rank)
    grams = [compute_gram(unfold(core, mode)) for mode in range(core.ndim)]
    stacked = jnp.stack([jnp.pad(gram, (0, size - len(gram))) for gram in grams])
    return unstack_factors(jax.vmap(eigh)(stacked)[1][:, :, : -rank - 1 : -1], core.shape)


def _draw_start(
    key: Array,
    spectral: list[Array],
    is_spectral: bool,
    nonnegative: tuple[int, ...],
    data_norm: Array,
    index: Array,
) -> CP:
    """Return start number `index`, which is random unless it is the first and `is_spectral`."""
    first, is_entry = stack_factors(spectral), stack_factors(list(map(jnp.ones_like, spectral)))
    vectors = is_entry * draw_normal(jax.random.fold_in(key, index), first.shape, first.dtype)
    vectors = jnp.where(flag_modes(nonnegative, len(first)), jnp.abs(vectors), vectors)
    if is_spectral:
        is_defined = jnp.sum(first**2, axis=1, keepdims=True) > 0.5
        vectors = jnp.where(is_defined & (index == 0), first, vectors)
    vectors, rank = move_inside_bounds(vectors, nonnegative, _INTERIOR_OFFSET), first.shape[-1]
    # Every second start begins with one component, which suits widely different weights.
    weights = jnp.where((index % 2 == 0) | (jnp.arange(rank) == 0), data_norm / rank, 0)
    return CP(weights, unstack_factors(vectors, list(map(len, spectral))))


def _refine_on_core(core: Dense, start: CP) -> tuple[CP, Array]:
    start = run_sweeps(core, start, (), _CORE_SWEEPS, _START_TOLERANCE)[0]
    limits = _CORE_ITERATIONS, _START_TOLERANCE, _CORE_DAMPING
    model, _, rss = run_marquardt(core, jnp.ones((), core.dtype), start, (), *limits)
    return model, jnp.sqrt(rss)


def _select_best(
    draw_start: Callable[[Array], CP],
    refine: Callable[[CP], tuple[CP, Array]],
    data_norm: Array,
    n_starts: int | None,
    max_starts: int,
) -> CP:
    """Refine each start in turn, and return the result with the lowest residual norm.

    Without `n_starts`, the search ends once enough starts reach that norm, or at `max_starts`.
    """
    limits, count = jnp.finfo(data_norm.dtype), n_starts or max_starts

    def add_margin(norm: Array) -> Array:
        rounding = _ROUNDING_EPSILONS * limits.eps * data_norm + limits.tiny
        return (1 + _TIE_TOLERANCE) * norm + rounding

    def refine_next(search: _Search) -> _Search:
        model, norm = refine(draw_start(search.start_count))
        norm = jnp.fmin(norm, jnp.inf)
        is_better = (search.start_count == 0) | (add_margin(norm) < jnp.min(search.norms))
        model = jax.tree.map(functools.partial(jnp.where, is_better), model, search.model)
        return _Search(model, search.norms.at[search.start_count].set(norm), search.start_count + 1)

    def should_continue(search: _Search) -> Array:
        best = jnp.min(search.norms)
        is_tied = search.norms < add_margin(best)
        rival_count = jnp.sum(~is_tied & (search.norms < _MAX_RIVAL_RATIO * best))
        is_settled = (n_starts is None) & (jnp.sum(is_tied) >= _MIN_TIES + rival_count)
        return (search.start_count < count) & ~is_settled & jnp.isfinite(data_norm)

    zero = jnp.zeros((), jnp.int32)
    empty = jax.tree.map(jnp.zeros_like, jax.eval_shape(draw_start, zero))
    search = _Search(empty, jnp.full(count, jnp.inf, data_norm.dtype), zero)
    return lax.while_loop(should_continue, refine_next, search).model
