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
_MAX_SWEPT_STARTS, _MAX_SWEEPS = 32, 50
_START_TOLERANCE = 1e-5
# A later start replaces the best only by this relative margin, so rounding decides no tie.
_TIE_TOLERANCE, _ROUNDING_EPSILONS = 1e-4, 4
# The search ends at this many ties with the best start, plus one for each start that ends at a
# distinct minimum whose loss is within this ratio of the best.
_MIN_TIES, _MAX_LOSS_RATIO = 3, 1.5
_MIN_COMPRESSION_RATIO = 100
_INTERIOR_OFFSET = 1e-3


class _Search(NamedTuple):
    """The best model so far, and each start's loss, or inf if it has none."""

    model: CP
    losses: Array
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
        weights, factors = _select_best(
            draw_start, refine, vectors, norm, n_starts, _MAX_CORE_STARTS
        )
        return CP(weights, list(map(matmul, bases, factors))), scale

    reader: Reader = Compressed(Tucker(compressed.tensor, bases))
    if source.observed is not None or source.tensor.size < _MIN_COMPRESSION_RATIO * core.size:
        reader = dataclasses.replace(source, tensor=source.tensor / scale)

    def refine_by_sweeps(start: CP, best_loss: Array) -> tuple[CP, Array]:
        return run_sweeps(reader, start, nonnegative, _MAX_SWEEPS, _START_TOLERANCE, best_loss)

    return _select_best(
        draw_start, refine_by_sweeps, vectors, norm, n_starts, _MAX_SWEPT_STARTS
    ), scale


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


def _refine_on_core(core: Dense, start: CP, _: Array) -> tuple[CP, Array]:
    start = run_sweeps(core, start, (), _CORE_SWEEPS, _START_TOLERANCE)[0]
    limits = _CORE_ITERATIONS, _START_TOLERANCE, _CORE_DAMPING
    fit = run_marquardt(core, jnp.ones((), core.dtype), start, (), *limits)
    return fit.model, fit.residual_norm


def _select_best(
    draw_start: Callable[[Array], CP],
    refine: Callable[[CP, Array], tuple[CP, Array]],
    template: list[Array],
    data_norm: Array,
    n_starts: int | None,
    max_starts: int,
) -> CP:
    """Refine each start in turn, given the lowest loss so far, and return the best result.

    Without `n_starts`, the search ends once enough starts reach that loss, or at `max_starts`.
    `template` has the shapes of the factors.
    """
    limits, count = jnp.finfo(data_norm.dtype), n_starts or max_starts
    rounding = _ROUNDING_EPSILONS * limits.eps * data_norm + limits.tiny

    def add_margin(loss: Array) -> Array:
        return (1 + _TIE_TOLERANCE) * loss + rounding

    def refine_next(search: _Search) -> _Search:
        best_model, losses, index = search
        best_loss = jnp.min(losses)
        model, loss = refine(draw_start(index), best_loss)
        loss = jnp.fmin(loss, jnp.inf)
        is_better = (index == 0) | (add_margin(loss) < best_loss)
        model = jax.tree.map(functools.partial(jnp.where, is_better), model, best_model)
        return _Search(model, losses.at[index].set(loss), index + 1)

    def should_continue(search: _Search) -> Array:
        best_loss = jnp.min(search.losses)
        is_tied = search.losses < add_margin(best_loss)
        distinct_count = jnp.sum(~is_tied & (search.losses < _MAX_LOSS_RATIO * best_loss))
        should_stop = (n_starts is None) & (jnp.sum(is_tied) >= _MIN_TIES + distinct_count)
        return (search.start_count < count) & ~should_stop & jnp.isfinite(data_norm)

    empty = CP(jnp.zeros_like(template[0][0]), list(map(jnp.zeros_like, template)))
    search = _Search(empty, jnp.full(count, jnp.inf, data_norm.dtype), jnp.zeros((), jnp.int32))
    return lax.while_loop(should_continue, refine_next, search).model
