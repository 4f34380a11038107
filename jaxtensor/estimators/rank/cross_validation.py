"""The choice of a rank by how well it predicts held-out entries."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxtensor.core.data.masked import Masked, build_masked_source
from jaxtensor.core.executables import jit
from jaxtensor.core.fit import Fit
from jaxtensor.core.linalg.scaling import compute_scale
from jaxtensor.core.pytree import pytree_dataclass, static_field
from jaxtensor.core.validation.arrays import is_traced, require_finite
from jaxtensor.core.validation.labels import get_mode_names, list_by_mode
from jaxtensor.core.validation.masks import require_entries, split_mask
from jaxtensor.core.validation.options import as_integer, as_key
from jaxtensor.estimators.held_out import compare_errors
from jaxtensor.estimators.tucker.fit import hooi

# Each fold is scored in this many random batches, whose variance gives the standard errors.
_BATCHES_PER_FOLD = 20


@pytree_dataclass
class RankScores:
    """The held-out error of each candidate rank.

    Attributes
    ----------
    ranks
        The candidates, smallest first.
    error, standard_error
        The root mean square error on held-out entries, and its standard error.
    excess_standard_error
        The standard error of each error less the lowest. Being paired, it is the one to compare by.
    converged
        The fraction of the folds whose fit converged.
    chosen
        The index of the first rank whose error is within one such standard error of the lowest.
    """

    ranks: tuple[Any, ...] = static_field()
    error: Array
    standard_error: Array
    excess_standard_error: Array
    converged: Array
    chosen: Array

    @property
    def rank(self) -> Any:
        """The smallest rank that predicts as well as the best, within one standard error."""
        return self.ranks[int(self.chosen)]

    def to_frame(self) -> Any:
        """Return a pandas table with one row per rank.

        Returns
        -------
        pandas.DataFrame
            The columns `error`, `standard_error`, `excess_standard_error` and `converged`.
        """
        import pandas as pd

        names = "error", "standard_error", "excess_standard_error", "converged"
        index = pd.Index(self.ranks, name="rank", tupleize_cols=False)
        return pd.DataFrame({name: np.asarray(getattr(self, name)) for name in names}, index)

    def __repr__(self) -> str:
        if is_traced(self.chosen) or self.chosen.ndim:
            return f"RankScores(ranks={self.ranks})"
        is_largest = 0 < int(self.chosen) == len(self.ranks) - 1
        advice = "\nThe largest candidate won, so try larger ones." * is_largest
        return f"RankScores(rank={self.rank})\n{self.to_frame()}{advice}"


def cross_validate_rank(
    tensor: Any,
    ranks: Iterable[Any],
    *,
    key: Array,
    mask: Any = None,
    n_folds: int = 5,
    estimator: Callable[..., Fit] = hooi,
) -> RankScores:
    """Score each rank by fitting without a random subset of the entries, and predicting those.

    Parameters
    ----------
    tensor
        A real array with two or more modes.
    ranks
        The candidates, each in a form that `estimator` accepts. Each compiles a fit of its own.
    key
        A JAX random key, which assigns the observed entries to folds.
    mask
        True or 1 where an entry is observed, as in `hooi`.
    n_folds
        The number of folds. Each is held out in turn.
    estimator
        `hooi`, `fit_cp`, `orthogonal_cp`, or any function of `(tensor, rank, mask=)` that returns
        a `Fit`. For non-negative CP, pass `functools.partial(fit_cp, nonnegative=True)`.

    Returns
    -------
    RankScores
        The held-out error of each candidate, in arrays of shape (n_candidates,), and the chosen
        `rank`.
    """
    names, (tensor, mask) = get_mode_names(tensor), split_mask(tensor, mask)
    if mask is not None and not is_traced(mask):
        require_entries(np.broadcast_to(mask, tensor.shape), [1] * tensor.ndim, names)
    source = build_masked_source(lax.stop_gradient(tensor), True if mask is None else mask)
    require_finite(source.tensor, "tensor")
    candidates, n_folds = (
        _as_candidates(ranks, tensor.ndim, names),
        as_integer(n_folds, "n_folds", 2),
    )
    batch_count = n_folds * _BATCHES_PER_FOLD
    batches = _draw_batches(as_key(key), tensor.shape, batch_count)
    for rank in candidates[::-1]:
        # Abstract evaluation rejects an impossible rank before any fit runs.
        jax.make_jaxpr(_score_rank, static_argnums=(2, 3, 4))(
            source, batches, rank, n_folds, estimator
        )
    results = [_score_rank(source, batches, rank, n_folds, estimator) for rank in candidates]
    return _summarize_errors(source, batches, results, candidates)


@jit(static_argnums=(1, 2))
def _draw_batches(key: Array, shape: tuple[int, ...], batch_count: int) -> Array:
    return jax.random.randint(key, shape, 0, batch_count, np.int32)


def _as_candidates(ranks: Any, order: int, names: tuple[str, ...] | None) -> tuple[Any, ...]:
    def as_rank(rank: Any) -> Any:
        rank = list_by_mode(rank, order, names, "rank")
        if not np.ndim(rank):
            return as_integer(rank, "each rank", 1)
        return tuple(as_integer(r, f"the rank of mode {mode}", 1) for mode, r in enumerate(rank))

    is_list = np.iterable(ranks) and not isinstance(ranks, Mapping)
    candidates = list(dict.fromkeys(map(as_rank, ranks))) if is_list else []
    if not candidates:
        raise ValueError(f"ranks must list the candidates, such as range(1, 6), not {ranks!r}.")
    return tuple(sorted(candidates, key=lambda r: sum(r) if np.ndim(r) else order * r))


@jit(static_argnames=("rank", "n_folds", "estimator"))
def _score_rank(
    source: Masked, batches: Array, rank: Any, n_folds: int, estimator: Callable[..., Fit]
) -> tuple[Array, Array]:
    """Return each batch's sum of squared errors, in units of the largest entry, and convergence."""

    def predict(predictions: Array, fold: Array) -> tuple[Array, Array]:
        is_held_out = batches % n_folds == fold
        fit = estimator(source.tensor, rank, mask=(source.observed > 0) & ~is_held_out)
        return jnp.where(is_held_out, fit.model.to_tensor(), predictions), fit.info.converged

    predictions, converged = lax.scan(predict, source.tensor, jnp.arange(n_folds))
    errors = source.observed * (predictions - source.tensor) / compute_scale(source.tensor)
    sums = jax.ops.segment_sum(errors.ravel() ** 2, batches.ravel(), n_folds * _BATCHES_PER_FOLD)
    return sums, jnp.mean(converged, dtype=sums.dtype)


@jit(static_argnames="ranks")
def _summarize_errors(
    source: Masked, batches: Array, results: list[tuple[Array, Array]], ranks: tuple
) -> RankScores:
    squares, converged = map(jnp.stack, zip(*results, strict=True))
    counts = jax.ops.segment_sum(source.observed.ravel(), batches.ravel(), squares.shape[1])
    error, mc_error, excess, is_near_best = compare_errors(squares, counts)
    scale, chosen = compute_scale(source.tensor), jnp.argmax(is_near_best)
    return RankScores(ranks, error * scale, mc_error * scale, excess * scale, converged, chosen)
