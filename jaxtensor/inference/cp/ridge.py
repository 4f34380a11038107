"""The step from a CP fit under the ridge to that of least squares, which the formulas describe."""

import jax.numpy as jnp
from jax import Array, lax

from jaxtensor.core.data.masked import Masked
from jaxtensor.core.formats import CP
from jaxtensor.core.linalg.scaling import compute_scale, normalize_columns
from jaxtensor.core.ridge import compute_ridge, create_prior
from jaxtensor.inference.common.cp_covariance import Covariance, apply_covariance

# One linear step is accurate while it moves each component by under this fraction of its weight.
MAX_RIDGE_SHIFT = 0.5
# The squared distance, in standard errors, that may remain to the least-squares optimum.
MAX_SQUARED_RIDGE_REMAINDER = 0.25


def remove_ridge(
    model: CP,
    residual_norm: Array,
    observed: Array,
    covariance: Covariance,
    regularized: Array,
    nonnegative: tuple[int, ...],
) -> tuple[CP, Array, Array]:
    """Return the model and residual norm after one Gauss-Newton step, and its relative size.

    At the penalised optimum, the gradient of the rss is minus that of the penalty, so the step
    needs no data. A step above `MAX_RIDGE_SHIFT` is not taken.
    """
    (weights, factors), scale = model, compute_scale(residual_norm)
    ridge = compute_ridge(model, residual_norm, create_prior(model, Masked(observed, observed)))
    gradients = [ridge.compute_diagonal(weights) * (weights / scale) * f for f in factors]
    steps = apply_covariance(covariance, gradients)
    relative_steps = [step * (scale / jnp.where(weights == 0, 1, weights)) for step in steps]
    shift = jnp.max(jnp.linalg.norm(lax.stop_gradient(jnp.concatenate(relative_steps)), axis=0))
    is_taken = regularized & (shift <= MAX_RIDGE_SHIFT)
    columns, growth = [], jnp.ones_like(weights)
    for mode, (factor, step) in enumerate(zip(factors, relative_steps, strict=True)):
        step = jnp.where(is_taken, step, 0)
        along = jnp.sum(step * factor, axis=0)
        growth, column = growth + along, factor + step - along * factor
        is_bounded = mode in nonnegative
        columns.append(jnp.where(factor > 0, jnp.maximum(column, 0), 0) if is_bounded else column)
    decrease = jnp.sum(jnp.concatenate(gradients) * jnp.concatenate(steps))
    residual_norm *= jnp.sqrt(1 - jnp.where(is_taken, decrease, 0))
    moved = CP(weights * growth, [normalize_columns(column)[0] for column in columns])
    return moved, residual_norm, jnp.where(regularized, shift, 0)
