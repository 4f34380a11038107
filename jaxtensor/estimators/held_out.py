"""The paired comparison of held-out errors, which every cross-validation shares."""

import jax.numpy as jnp
from jax import Array

from jaxtensor.core.iterate import get_default_tolerance


def compare_errors(squares: Array, counts: Array) -> tuple[Array, Array, Array, Array]:
    """Compare candidates by their sums of squared errors, of shape (candidate, batch).

    The batches are independent, and have `counts` values each, in units of the largest. Returns the
    root mean square errors, their standard errors, those of their excess over the lowest, and
    whether that excess is within one standard error.
    """
    means = jnp.sum(squares, axis=1) / jnp.sum(counts)
    error = jnp.sqrt(means)
    # What each batch adds to the deviation of a root mean square, to first order.
    terms = (squares - means[:, None] * counts) / jnp.sum(counts)
    terms = terms / jnp.where(error == 0, 1, 2 * error)[:, None]
    best = jnp.nanargmin(error)
    spread, excess = (jnp.linalg.norm(part, axis=1) for part in (terms, terms - terms[best]))
    # Noiseless fits differ only by where they stopped.
    resolution = get_default_tolerance(error.dtype) ** 1.5
    return error, spread, excess, error <= error[best] + excess + resolution
