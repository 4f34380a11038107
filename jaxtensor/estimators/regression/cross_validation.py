"""The choice of a regression's rank and ridge by how well they predict held-out samples."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxtensor.core.data.samples import Samples
from jaxtensor.core.executables import jit
from jaxtensor.core.iterate import map_in_batches
from jaxtensor.core.linalg.scaling import compute_scale
from jaxtensor.core.pytree import pytree_dataclass, static_field
from jaxtensor.core.validation.arrays import is_traced
from jaxtensor.core.validation.labels import (
    align_samples,
    find_sample_order,
    get_labels,
    get_sample_labels,
)
from jaxtensor.core.validation.options import as_integer, as_key, as_numbers, as_tucker_rank
from jaxtensor.estimators.held_out import compare_errors
from jaxtensor.estimators.regression.fit import (
    MAX_ITERATIONS,
    Options,
    as_regression_data,
    require_finite_data,
    require_samples,
    solve_regression,
)

# The entries of the projected samples of one batch of refits.
_MAX_BATCH_ENTRIES = 2**20


@pytree_dataclass
class RegressionScores:
    """The held-out error of each candidate rank and ridge.

    Attributes
    ----------
    ranks, ridges
        The candidates, smallest first.
    error, standard_error
        Shape (n_ranks, n_ridges): the root mean square error on held-out samples, and its standard
        error over the samples or their groups.
    excess_standard_error
        The standard error of each error less the lowest. Being paired, it is the one to compare by.
    converged
        The fraction of the folds whose fit converged.
    chosen
        The indices of `rank` and `ridge`.
    """

    ranks: tuple[tuple[int, ...], ...] = static_field()
    ridges: Array
    error: Array
    standard_error: Array
    excess_standard_error: Array
    converged: Array
    chosen: Array

    @property
    def rank(self) -> tuple[int, ...]:
        """The smallest rank that predicts as well as the best, within one standard error."""
        return self.ranks[int(self.chosen[0])]

    @property
    def ridge(self) -> float:
        """The ridge with the lowest error at that rank."""
        return float(np.asarray(self.ridges)[np.asarray(self.chosen)[1]])

    def to_frame(self) -> Any:
        """Return a pandas table with one row per rank and ridge.

        Returns
        -------
        pandas.DataFrame
            The columns `error`, `standard_error`, `excess_standard_error` and `converged`.
        """
        import pandas as pd

        names = "error", "standard_error", "excess_standard_error", "converged"
        levels = pd.Index(self.ranks, tupleize_cols=False), np.asarray(self.ridges)
        index = pd.MultiIndex.from_product(levels, names=["rank", "ridge"])
        return pd.DataFrame({name: np.ravel(getattr(self, name)) for name in names}, index)

    def __repr__(self) -> str:
        if is_traced(self.chosen) or self.chosen.ndim > 1:
            return f"RegressionScores(ranks={self.ranks})"
        is_extreme = len(self.ridges) > 1 and np.asarray(self.chosen)[1] in (
            0,
            len(self.ridges) - 1,
        )
        advice = "\nThe ridge is at an end of the range, so widen it." * (
            is_extreme and self.ridge > 0
        )
        return (
            f"RegressionScores(rank={self.rank}, ridge={self.ridge:.3g})\n{self.to_frame()}{advice}"
        )


def cross_validate_regression(
    X: Any,
    y: Any,
    ranks: Iterable[Any],
    ridges: Any = (0.0,),
    *,
    key: Array,
    n_folds: int = 5,
    groups: Any = None,
    intercept: bool = True,
) -> RegressionScores:
    """Score each rank and ridge of `tucker_regression` on samples that its fit has not seen.

    The folds and ridges of one rank are fitted in batches, and share one copy of `X`.

    Parameters
    ----------
    X, y, intercept
        As for `tucker_regression`.
    ranks
        The candidate ranks. Each compiles a fit of its own.
    ridges
        The candidate penalties, each at least 0. Useful ones lie around the sum of squares of the
        centred `X` over the number of its entries per sample.
    key
        A JAX random key, which assigns the samples to folds.
    n_folds
        The number of folds. Each is held out in turn.
    groups
        One label per sample, such as its subject. Samples with one label share a fold.

    Returns
    -------
    RegressionScores
        The held-out error of each candidate, and the chosen `rank` and `ridge`.
    """
    X, y = align_samples(X, y)
    samples, responses, _ = as_regression_data(X, y, intercept)
    if not isinstance(samples, Samples):
        raise TypeError("cross_validate_regression needs X as an array, not lazy data.")
    names = get_labels(X, first_mode=1)["mode_names"]
    is_list = np.iterable(ranks) and not isinstance(ranks, dict | str)
    given = {as_tucker_rank(rank, samples.shape, names) for rank in ranks} if is_list else None
    if not given:
        raise ValueError(f"ranks must list the candidates, such as range(1, 4), not {ranks!r}.")
    candidates, ridges = tuple(sorted(given, key=lambda r: (sum(r), r))), _as_ridges(ridges)
    group_ids, n_folds = _as_group_ids(groups, X, len(responses)), as_integer(n_folds, "n_folds", 2)
    sizes = np.sort(np.bincount(group_ids))[::-1]
    if len(sizes) < n_folds:
        unit = "samples" if groups is None else "groups"
        raise ValueError(f"n_folds is {n_folds}, but there are only {len(sizes)} {unit}.")
    # No fold holds more than the largest groups.
    training_count = len(responses) - int(sizes[: -(-len(sizes) // n_folds)].sum())
    for rank in candidates:
        is_penalized = is_traced(ridges) or ridges[0] > 0
        require_samples(training_count, samples.shape, rank, intercept, is_penalized)

    data = lax.stop_gradient((samples, responses, jnp.asarray(ridges, responses.dtype)))
    folds = _assign_folds(as_key(key), group_ids, len(sizes), n_folds)
    results = [
        _predict_held_out(*data, folds, rank, n_folds, bool(intercept)) for rank in candidates
    ]
    scores = _summarize_errors(results, *data[1:], group_ids, len(sizes), candidates)
    if not is_traced(scores.error) and not np.isfinite(scores.error).all():
        require_finite_data(X, responses)
    return scores


def _as_ridges(ridges: Any) -> Any:
    values = as_numbers(list(ridges) if isinstance(ridges, range) else ridges, "ridges")
    if values.ndim > 1 or not values.size:
        raise ValueError(f"ridges has shape {values.shape}; expected a list of numbers.")
    if is_traced(values):
        return jnp.sort(values.reshape(-1))
    if not np.all((values >= 0) & np.isfinite(values)):
        raise ValueError(f"ridges must be finite and at least 0, not {ridges!r}.")
    return np.unique(values)


def _as_group_ids(groups: Any, X: Any, count: int) -> np.ndarray:
    """Return each sample's group as an index, in the order of the samples of `X`."""
    import pandas as pd

    if groups is None:
        return np.arange(count)
    if isinstance(groups, str) and groups in getattr(X, "coords", ()):
        groups = X.coords[groups]
    if is_traced(groups) or np.shape(groups) != (count,):
        raise ValueError(
            f"groups must be {count} fixed labels, one per sample, or the name of a coordinate."
        )
    ids = pd.factorize(pd.Index(groups.values if hasattr(groups, "dims") else groups))[0]
    if np.any(ids < 0):
        raise ValueError(f"groups has a missing label at sample {np.argmin(ids)}.")
    if labels := get_sample_labels(X):
        order = find_sample_order(get_sample_labels(groups), *labels, "groups")
        ids = ids if order is None else pd.factorize(ids[order])[0]
    return ids


@jit(static_argnums=(2, 3))
def _assign_folds(key: Array, group_ids: Array, group_count: int, n_folds: int) -> Array:
    return (jax.random.permutation(key, group_count) % n_folds)[group_ids]


@jit(static_argnames=("rank", "n_folds", "intercept"))
def _predict_held_out(
    samples: Samples,
    y: Array,
    ridges: Array,
    folds: Array,
    rank: tuple[int, ...],
    n_folds: int,
    intercept: bool,
) -> tuple[Array, Array]:
    """Return each ridge's held-out residuals, and the fraction of its fits that converged."""
    options = Options(rank, MAX_ITERATIONS["als"], None, intercept, True, None)

    def refit(index: Array) -> tuple[Array, Array]:
        is_held_out, ridge = folds == index % n_folds, ridges[index // n_folds]
        fit = solve_regression(samples, y, ridge, None, options, ~is_held_out)
        residuals = y - fit.intercept - samples.compute_inner_product(fit.model.to_tensor())
        return jnp.where(is_held_out, residuals, 0), fit.info.converged

    width = max(size * np.prod(rank) // r for size, r in zip(samples.shape, rank, strict=True))
    batch_size = _MAX_BATCH_ENTRIES // int(len(y) * width)
    residuals, converged = map_in_batches(refit, len(ridges) * n_folds, min(batch_size, n_folds))
    residuals = jnp.sum(residuals.reshape(-1, n_folds, len(y)), axis=1)
    return residuals, jnp.mean(converged.reshape(-1, n_folds), axis=1, dtype=y.dtype)


@jit(static_argnums=(4, 5))
def _summarize_errors(
    results: list[tuple], y: Array, ridges: Array, ids: Array, group_count: int, ranks: tuple
) -> RegressionScores:
    residuals, converged = map(jnp.stack, zip(*results, strict=True))
    scale = compute_scale(y - jnp.mean(y))
    squares = jnp.square(residuals / scale).reshape(-1, len(ids))
    counts = jax.ops.segment_sum(jnp.ones(len(ids), scale.dtype), ids, group_count)
    parts = compare_errors(jax.ops.segment_sum(squares.T, ids, group_count).T, counts)
    error, standard_error, excess, is_near_best = (p.reshape(converged.shape) for p in parts)
    # Each rank is judged at its own best ridge.
    ridge_indices = jnp.nanargmin(error, axis=1)
    index = jnp.argmax(is_near_best[jnp.arange(len(ranks)), ridge_indices])
    errors = (part * scale for part in (error, standard_error, excess))
    chosen = jnp.stack([index, ridge_indices[index]])
    return RegressionScores(
        ranks, ridges, next(errors), next(errors), next(errors), converged, chosen
    )
