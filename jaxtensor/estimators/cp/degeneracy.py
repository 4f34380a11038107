"""The test for a CP fit whose components the data do not determine."""

import dataclasses
from typing import cast

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxtensor.core.data.source import Dense
from jaxtensor.core.fit import Fit
from jaxtensor.core.formats import count_parameters
from jaxtensor.core.linalg.contract import multiply_grams
from jaxtensor.core.status import Info, Status
from jaxtensor.estimators.cp.systems import (
    build_system,
    solve_system,
    stack_complete_grams,
    stack_factors,
)
from jaxtensor.estimators.masked.solvers import has_unobserved_part

# Two components nearly cancel if the cosine between their tensors is below this.
CANCELLING_CONGRUENCE = -0.8
# A diverging weight is the inverse root of a normal estimate whose mean is 0. Its z-score is twice
# that estimate's, so it would exceed 4 in 2% of samples.
MIN_CANCELLING_Z_SCORE = 6.0
# The largest product of the condition number and the machine epsilon.
_MAX_INVERSION_ERROR = 2e-3
_DAMPING_EPSILONS = 16


def get_max_condition_number(dtype: DTypeLike) -> float:
    """Return the largest variance inflation that this float type computes accurately."""
    return _MAX_INVERSION_ERROR / float(np.finfo(dtype).eps)


def flag_degenerate(source: Dense, fit: Fit, nonnegative: tuple[int, ...]) -> Info:
    """Set DEGENERATE if undetermined weights cancel, or if the mask hides a part of the model.

    `fit` has unit vectors, and weights that are at least 0 and whose squares are in range.
    """
    weights, factors = fit.model
    is_degenerate = jnp.zeros((), bool)
    if len(weights) > 1 and len(nonnegative) < len(factors):
        is_degenerate = _has_diverging_weights(source, fit)
    if source.observed is not None:
        grams = cast(Array, build_system(source, stack_factors(factors), False).slice_grams)
        loadings = jnp.concatenate(factors).T * weights[:, None]
        complete = stack_complete_grams(fit.model)
        is_degenerate |= has_unobserved_part(grams, complete, loadings)
    status = jnp.where(is_degenerate, Status.DEGENERATE.value, fit.info.status)
    return dataclasses.replace(fit.info, status=status)


def _has_diverging_weights(source: Dense, fit: Fit) -> Array:
    """Return whether components cancel, and the sum of their weights is not determined."""
    weights, factors = fit.model
    congruences, products = multiply_grams(factors), weights * weights[:, None]
    # Weights at the level of rounding error have arbitrary vectors.
    is_resolved = products > jnp.finfo(weights.dtype).eps * jnp.max(products)
    is_cancelling = jnp.any(is_resolved & (congruences < CANCELLING_CONGRUENCE), axis=0)
    # Three or more components can cancel to the same degree although no two of them do.
    squared_norm = jnp.sum(congruences * products)
    is_cancelling |= squared_norm < (1 + CANCELLING_CONGRUENCE) * jnp.sum(weights**2)

    def is_undetermined() -> Array:
        size, vectors = float(source.tensor.size), stack_factors(factors)
        count = size if source.observed is None else jnp.sum(source.observed)
        selection = is_cancelling * lax.rsqrt(jnp.sum(is_cancelling, dtype=weights.dtype))
        damping = jnp.full_like(weights, _DAMPING_EPSILONS * jnp.finfo(weights.dtype).eps)
        gradient = vectors * selection
        variance = jnp.sum(gradient * solve_system(source, vectors, gradient, damping))
        df = jnp.maximum(count - count_parameters(fit.model), 1)
        z_score = jnp.sum(weights * selection) * jnp.sqrt(df / variance) / fit.residual_norm
        is_regular = variance * (count / size) <= get_max_condition_number(weights.dtype)
        return ~(fit.info.converged & is_regular & (z_score >= MIN_CANCELLING_Z_SCORE))

    return lax.cond(jnp.any(is_cancelling), is_undetermined, lambda: jnp.zeros((), bool))
