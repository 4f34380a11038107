"""The search for a rank by fitting: test each mode of the fit, then the residual, and repeat.

The data is compressed to a few basis vectors per mode. The projectors on the fit are padded to one
size and stacked, so that each step is compiled once.
"""

import functools
import itertools
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxtensor.core.kernels import compute_gram, matmul, mode_product
from jaxtensor.core.linalg.contract import compute_mttkrp, contract_modes, unfold
from jaxtensor.core.linalg.orthogonal import orthonormalize
from jaxtensor.core.linalg.scaling import normalize_columns

# The Tracy-Widom law for real matrices.
_TRACY_WIDOM_MEAN, _TRACY_WIDOM_VARIANCE = -1.2065, 1.6078
# A singular value below this fraction of the tensor's norm could be float32 rounding.
RESOLUTION = 1e-6
# About the 99.8% point of the Tracy-Widom law, in standard deviations.
_TRACY_WIDOM_SCORE = 3.5
_MAX_SWEEPS, _N_POWER_SWEEPS = 40, 6
# A mode is long above this ratio to its unfolding's width. The residual's weight in its basis.
_MIN_LONG_RATIO, _RESIDUAL_WEIGHT = 1 / 8, 0.01
# Each start of the rank-one fit mixes this many singular vectors beyond the rank.
_START_EXTRA_VECTORS = np.array([1.0, 2, 3, 4, 1, 2])
# The last starts keep a part inside the fit, for a component that is new in only some modes.
_START_IS_PROJECTED = np.array([1.0, 1, 1, 1, 0, 0])


class NoiseVarianceBound(NamedTuple):
    """The data's shape and sum of squares, and an upper bound on its noise variance."""

    shape: tuple[int, ...]
    total: Array
    bound: Array | float

    def estimate_variances(self, values: Array, df: Any) -> Array:
        """For each index, return the noise variance if the signal is the `values` before it."""
        earlier = jnp.sum(values * np.tri(len(values), k=-1), axis=1)
        return jnp.minimum((self.total - earlier) / df, self.bound)

    def count_significant(self, values: Array, limits: Array) -> Array:
        """Return one more than the last index that exceeds its limit, or 0."""
        exceeds = values > jnp.maximum(limits, RESOLUTION**2 * self.total)
        return jnp.max(jnp.where(exceeds, np.arange(1, len(values) + 1, dtype=np.int32), 0))


def compute_spectral_limit(rows: Any, columns: Any, df: Any, score: float) -> Any:
    """Return a bound on a noise matrix's top squared singular value, over the noise variance.

    It is `score` standard deviations above the mean. The variance is measured on `df` degrees of
    freedom that include the matrix. NumPy arrays give a NumPy result, which needs no compiling.
    """
    x, y = ((side.clip(1) - 0.5) ** 0.5 for side in (rows, columns))
    scale = (x + y) * (1 / x + 1 / y) ** (1 / 3)
    mean, variance = (x + y) ** 2 + _TRACY_WIDOM_MEAN * scale, _TRACY_WIDOM_VARIANCE * scale**2
    return mean + score * (variance - 2 * mean**2 / df).clip(variance / 4) ** 0.5


def compute_rank_one_limit(shape: tuple[int, ...]) -> float:
    """Return the squared weight, over the mean square, that a rank-one fit to noise rarely passes.

    Two constants were fitted to the tube formula of Kuriki and Takemura, for a size of at most 2%.
    """
    roots, size = [math.sqrt(dimension - 1) for dimension in shape], math.prod(shape)
    triples = sum(map(math.prod, itertools.combinations(roots, 3)))
    weight = sum(roots) - 0.36 * triples / (sum(shape) - len(shape))
    angle = math.asin(min(weight / math.sqrt(size), 1)) + 0.27 / math.sqrt(size)
    return size * math.sin(min(angle, math.pi / 2)) ** 2


class _SearchState(NamedTuple):
    """The long modes' bases, the data compressed by all bases, and the current fit.

    The fit is one projector and one rank per mode; `squares` is its sum of squares.
    """

    bases: dict[int, Array]
    core: Array
    projectors: Array
    ranks: Array
    squares: Array
    n_sweeps: Array
    is_changing: Array

    def should_continue(self) -> Array:
        return self.is_changing & (self.n_sweeps < _MAX_SWEEPS)


def search_ranks(
    tensor: Array, bases: list[Array], start: Array, may_add: Array, noise: NoiseVarianceBound
) -> Array:
    """Return the ranks that pass all tests, from `bases` of leading singular vectors.

    Unless `may_add`, the residual holds signal beyond the span of `bases`, and is not tested.
    """
    shape, short = np.array(tensor.shape, float), dict(enumerate(bases))
    widths = tensor.size / shape
    sizes = np.array([basis.shape[1] for basis in bases], float)
    is_long = (shape > _MIN_LONG_RATIO * widths) & (sizes < np.minimum(shape, widths))
    long = {mode: short.pop(mode) for mode in np.flatnonzero(is_long).tolist()}
    reduced = contract_modes(tensor, short)
    sweep = functools.partial(_sweep, reduced, noise)

    def refit_and_grow(search: _SearchState) -> _SearchState:
        search = lax.while_loop(_SearchState.should_continue, sweep, search)
        vectors, squared_weight = _fit_residual_rank_one(search)
        df = shape.prod() - jnp.prod(search.ranks) - jnp.sum(search.ranks * (shape - search.ranks))
        limit = compute_rank_one_limit(noise.shape) * (noise.total - search.squares) / df
        found = may_add & (noise.count_significant(squared_weight[None], limit) > 0)
        complement = vectors - jnp.sum(search.projectors * vectors[:, None], axis=2)
        new = normalize_columns(complement.T)[0].T
        added = found & (search.ranks < sizes)
        projectors = search.projectors + added[:, None, None] * new[:, None] * new[:, :, None]
        return search._replace(projectors=projectors, ranks=search.ranks + added, is_changing=found)

    core, ranks = contract_modes(reduced, long), start.astype(reduced.dtype)
    squares = jnp.zeros((), reduced.dtype)
    size = max(core.shape)
    leading = jnp.where(np.arange(size) < ranks[:, None, None], np.eye(size), 0)
    search = _SearchState(long, core, leading, ranks, squares, jnp.int32(0), jnp.asarray(True))
    search = lax.while_loop(_SearchState.should_continue, refit_and_grow, search)
    return search.ranks.astype(jnp.int32)


def _sweep(reduced: Array, noise: NoiseVarianceBound, search: _SearchState) -> _SearchState:
    """Refit and test each mode with the others projected, which leaves far less noise."""
    shape, modes = np.array(noise.shape, float), np.arange(reduced.ndim, dtype=np.int32)
    skipped, before = np.arange(max(search.core.shape), dtype=float), search.ranks

    def compute_mode_gram(mode: int, search: _SearchState) -> tuple[_SearchState, Array]:
        search = _refine_long_basis(reduced, mode, search) if mode in search.bases else search
        gram = compute_gram(unfold(_apply_projectors(search.core, search.projectors, mode), mode))
        return search, jnp.pad(gram, (0, len(skipped) - len(gram)))

    def update_mode(search: _SearchState, mode: Any) -> tuple[_SearchState, None]:
        branches = [functools.partial(compute_mode_gram, j) for j in range(reduced.ndim)]
        search, gram = lax.switch(mode, branches, search)
        values, vectors = (a[..., ::-1] for a in jnp.linalg.eigh(gram, symmetrize_input=False))
        ranks, others = search.ranks, modes != mode
        height, width = jnp.sum(shape, where=~others), jnp.prod(ranks, where=others)
        df = shape.prod() - jnp.sum(ranks * (shape - ranks), where=others)
        df -= skipped * (height + width - skipped)
        limits = compute_spectral_limit(height - skipped, width - skipped, df, _TRACY_WIDOM_SCORE)
        limits = jnp.where(df > 0, limits * noise.estimate_variances(values, df), jnp.inf)
        rank = noise.count_significant(values, limits).astype(ranks.dtype)
        if search.bases:
            # A long mode's new vectors follow the noise, so no rank grows until they are refitted.
            fitted = (search.n_sweeps > 0) & jnp.all(ranks <= before)
            rank = jnp.where(fitted, rank, jnp.minimum(rank, jnp.sum(ranks, where=~others)))
        projector = matmul(vectors * (skipped < rank), vectors.T)
        return search._replace(
            projectors=jnp.where(others[:, None, None], search.projectors, projector),
            ranks=jnp.where(others, ranks, rank),
            squares=jnp.sum(values, where=skipped < rank),
        ), None

    # Long modes go first, so that the others are tested against their refined bases.
    swept = lax.scan(update_mode, search, modes[np.argsort(-shape, kind="stable")])[0]
    is_changing = jnp.any(swept.ranks != before) | (swept.squares - search.squares > noise.bound)
    return swept._replace(n_sweeps=search.n_sweeps + 1, is_changing=is_changing)


def _refine_long_basis(reduced: Array, mode: int, search: _SearchState) -> _SearchState:
    """Rotate a long mode's basis towards the fit, by one step of subspace iteration.

    Its singular vectors follow the noise of all columns, which would look like signal elsewhere.
    """
    expanded = contract_modes(reduced, {j: basis for j, basis in search.bases.items() if j != mode})
    target = _apply_projectors(search.core, search.projectors) + _RESIDUAL_WEIGHT * search.core
    refined = {mode: orthonormalize(matmul(unfold(expanded, mode), unfold(target, mode).T))}
    return search._replace(bases=search.bases | refined, core=contract_modes(expanded, refined))


def _fit_residual_rank_one(search: _SearchState) -> tuple[Array, Array]:
    """Return the padded vectors and squared weight of the best of a few fits to the residual."""
    residual = search.core - _apply_projectors(search.core, search.projectors)
    size = max(residual.shape)
    mixed = np.arange(size)[:, None] < search.ranks[:, None, None] + _START_EXTRA_VECTORS
    starts = mixed * np.random.default_rng(0).choice([-1.0, 1.0], mixed.shape)
    starts -= matmul(search.projectors, starts) * _START_IS_PROJECTED

    def sweep(vectors: list[Array], _: None) -> tuple[list[Array], Array]:
        for mode in range(residual.ndim):
            vectors[mode], weights = normalize_columns(compute_mttkrp(residual, vectors, mode))
        return vectors, weights

    vectors = [starts[mode, :length] for mode, length in enumerate(residual.shape)]
    vectors, weights = lax.scan(sweep, vectors, length=_N_POWER_SWEEPS)
    padded = jnp.stack([jnp.pad(v, ((0, size - len(v)), (0, 0))) for v in vectors])
    largest, indices = jnp.max(weights[-1]), np.arange(len(_START_EXTRA_VECTORS), dtype=np.int32)
    best = indices == jnp.max(jnp.where(weights[-1] == largest, indices, 0))
    return jnp.sum(padded, axis=2, where=best), largest**2


def _apply_projectors(tensor: Array, projectors: Array, skip: int | None = None) -> Array:
    for mode, size in enumerate(tensor.shape):
        if mode != skip:
            tensor = mode_product(tensor, projectors[mode, :size, :size], mode)
    return tensor
