"""The penalty that keeps a masked fit bounded where slices are poorly observed.

The fit minimises `df log(rss) + sum_j count_j logdet(G_j + floor I)`. G_j is the Gram matrix of the
model's unfolding j, or the squared CP weights, and `floor` is proportional to `rss`. At a minimum,
a component of strength s has a ridge of sigma^2 count / (s^2 + floor), with sigma^2 near rss / df.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxtensor.core.data.masked import Masked
from jaxtensor.core.formats import CP, Tucker, count_parameters
from jaxtensor.core.kernels import compute_inner_products, matmul
from jaxtensor.core.linalg.contract import project, unfold
from jaxtensor.core.linalg.scaling import add_diagonal, compute_scale, get_diagonal
from jaxtensor.core.linalg.solve import invert_matrix

# The penalty grows with the missing fraction, from this minimum.
_MIN_WEIGHT = 1 / 3
# The largest ridge, over the mean diagonal entry of a slice's Gram matrix.
_MAX_RELATIVE_RIDGE = 2.0


class Prior(NamedTuple):
    """The constants of the penalty. `counts` has one entry for each Gram matrix."""

    counts: Array
    df: Array
    floor_per_rss: Array


class Ridge(NamedTuple):
    """The penalty at one model: `counts` times sigma^2, and the floor, in units of `scale`."""

    variances: Array
    floor: Array
    scale: Array

    def compute_diagonal(self, strengths: Array) -> Array:
        """Return the ridge of each component's loadings."""
        return jnp.sum(self.variances) / ((strengths / self.scale) ** 2 + self.floor)

    def compute_core_matrix(self, core: Array) -> Array:
        """Return the ridge of a flattened core, which has a term for each mode."""
        terms = []
        for mode, inverted in enumerate(_invert_grams(core / self.scale, self.floor)):
            sizes = math.prod(core.shape[:mode]), math.prod(core.shape[mode + 1 :])
            before, after = (jnp.eye(size, dtype=core.dtype) for size in sizes)
            terms.append(self.variances[mode] * jnp.kron(jnp.kron(before, inverted), after))
        return functools.reduce(jnp.add, terms)


def create_prior(model: Tucker | CP, source: Masked) -> Prior:
    """Return the constants for this mask and the shape of this model."""
    entry_count = jnp.maximum(jnp.sum(source.observed), 1)
    fraction = entry_count / float(source.observed.size)
    sizes = [sum(model.shape)] if isinstance(model, CP) else model.shape
    counts = jnp.maximum(1 - fraction, _MIN_WEIGHT) * jnp.array(sizes, source.dtype)
    df = jnp.maximum(entry_count - count_parameters(model), 1)
    return Prior(counts, df, jnp.sum(counts) / (_MAX_RELATIVE_RIDGE * fraction * entry_count))


def compute_ridge(model: Tucker | CP, residual_norm: Array, prior: Prior) -> Ridge:
    """Return the penalty's ridge at a model with orthonormal factors or unit vectors."""
    scale = lax.stop_gradient(jnp.maximum(compute_scale(model[0]), residual_norm))
    normalized, rss = model[0] / scale, (residual_norm / scale) ** 2
    floor = _compute_floor(rss, prior)
    if isinstance(model, CP):
        traces = [jnp.sum(1 / (normalized**2 + floor))]
    else:
        traces = [jnp.trace(inverted) for inverted in _invert_grams(normalized, floor)]
    # The floor depends on rss, which adds back the degrees of freedom that shrinkage removes.
    df = prior.df + prior.floor_per_rss * rss * jnp.sum(prior.counts * jnp.stack(traces))
    return Ridge(prior.counts * rss / df, floor, scale)


def compute_penalty(model: Tucker | CP, rss: Array, source: Masked, is_active: Array) -> Array:
    """Return a term that gives rss / 2 the objective's stationary points, for use in derivatives.

    The sum is the exponential of the objective over df, rescaled to equal rss / 2 at this model,
    which is smooth at rss = 0. The model is scaled to about 1, and its factors may be arbitrary.
    """
    prior = create_prior(model, source)
    floor = _compute_floor(rss, prior)
    factor_grams = [compute_inner_products(factor, factor) for factor in model.factors]
    if isinstance(model, CP):
        squares = functools.reduce(jnp.multiply, map(get_diagonal, factor_grams), model.weights**2)
        logs = [jnp.sum(jnp.log(squares + floor))]
    else:
        grams = _compute_grams(project(model.core, factor_grams), model.core)
        logs = [jnp.linalg.slogdet(add_diagonal(gram, floor))[1] for gram in grams]
    exponent = is_active * jnp.sum(prior.counts * jnp.stack(logs)) / prior.df
    return rss / 2 * jnp.expm1(exponent - lax.stop_gradient(exponent))


def compute_penalized_norm(weights: Array, residual_norm: Array, prior: Prior) -> Array:
    """Return an increasing function of a CP model's objective, in the units of `residual_norm`.

    It is a weighted geometric mean, which cannot overflow. The weights are scaled to about 1.
    """
    count, squares = prior.counts[0], weights**2 + _compute_floor(residual_norm**2, prior)
    objective = prior.df * jnp.log(residual_norm) + count * jnp.sum(jnp.log(squares)) / 2
    return jnp.exp(objective / (prior.df + count * len(weights)))


def compute_penalty_change(
    old_weights: Array, old_rss: Array, weights: Array, rss: Array, prior: Prior
) -> Array:
    """Return the change of a CP model's penalty over df, for weights that are scaled to about 1.

    The objective decreases if `rss` times the exponential of this change is below `old_rss`.
    """
    old, new = old_weights**2 + _compute_floor(old_rss, prior), weights**2
    return prior.counts[0] / prior.df * jnp.sum(jnp.log((new + _compute_floor(rss, prior)) / old))


def _compute_floor(rss: Array, prior: Prior) -> Array:
    return prior.floor_per_rss * rss + jnp.finfo(rss.dtype).eps ** 2


def _compute_grams(left: Array, right: Array) -> list[Array]:
    return [matmul(unfold(left, mode), unfold(right, mode).T) for mode in range(left.ndim)]


def _invert_grams(core: Array, floor: Array) -> list[Array]:
    """Invert each unfolding's Gram matrix plus `floor`, as one batch that compiles once."""
    grams = [jnp.pad(gram, (0, max(core.shape) - len(gram))) for gram in _compute_grams(core, core)]
    inverses = jax.vmap(_invert_gram, (0, None))(jnp.stack(grams), floor)
    return [inverses[mode, :rank, :rank] for mode, rank in enumerate(core.shape)]


def _invert_gram(gram: Array, floor: Array) -> Array:
    """Invert `gram + floor I` at a unit diagonal, where rounding cannot make it indefinite."""
    shifted = add_diagonal(gram, floor)
    scales = lax.rsqrt(get_diagonal(shifted))
    scales = scales[:, None] * scales[None]
    return scales * invert_matrix(add_diagonal(shifted * scales, 8 * jnp.finfo(gram.dtype).eps))
