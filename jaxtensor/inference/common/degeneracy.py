"""The checks that the components of a general CP model are unique, and do not diverge."""

from collections.abc import Iterator

import jax.numpy as jnp
from jax import Array, lax

from jaxtensor.core.formats import CP
from jaxtensor.core.linalg.contract import multiply_grams
from jaxtensor.core.linalg.scaling import get_diagonal
from jaxtensor.core.pytree import pytree_dataclass
from jaxtensor.estimators.cp.degeneracy import (
    CANCELLING_CONGRUENCE,
    MIN_CANCELLING_Z_SCORE,
    get_max_condition_number,
)
from jaxtensor.inference.common.checks import Checks, Failure
from jaxtensor.inference.common.cp_covariance import Covariance, compute_component_variances

MIN_WEIGHT_Z_SCORE = 4.0

_DEGENERATE = (
    "The fit is degenerate: two components nearly cancel (congruence {checks.congruence:.3f}, "
    f"below {CANCELLING_CONGRUENCE}), and the data may have no best model of this rank. Lower the "
    "rank, or fit with nonnegative=True."
)
_UNDETERMINED_WEIGHT = (
    "A weight is only {checks.weight_z_score:.3g} standard errors from zero (needs "
    f"{MIN_WEIGHT_Z_SCORE:g}), so the data do not determine its component. {{advice}}."
)
_SINGULAR = (
    "The components are not unique, or too collinear for {checks.condition_number.dtype} "
    "(condition number {checks.condition_number:.2g}, limit {checks.max_condition_number:.2g}). "
    "{advice}; if they are distinct, use float64."
)


@pytree_dataclass
class DegeneracyChecks(Checks):
    """The checks of CP components that need not be orthogonal.

    Attributes
    ----------
    weight_z_score
        The smallest ratio of a weight to its asymptotic standard error under iid noise.
    congruence
        The smallest cosine between two components' tensors; 1 at rank one.
    condition_number
        The largest factor by which collinear components inflate the variance of a parameter.
    """

    weight_z_score: Array
    congruence: Array
    condition_number: Array

    @property
    def max_condition_number(self) -> float:
        """The largest `condition_number` at which this float type gives accurate variances."""
        return get_max_condition_number(self.condition_number.dtype)

    @property
    def singular(self) -> Array:
        """Whether `condition_number` exceeds its limit."""
        return ~(self.condition_number <= self.max_condition_number)

    @property
    def degenerate(self) -> Array:
        """Whether two components nearly cancel, and the weights diverge or are undetermined."""
        is_significant = self.weight_z_score >= MIN_CANCELLING_Z_SCORE
        is_determined = self.converged & ~self.singular & is_significant
        return (self.congruence < CANCELLING_CONGRUENCE) & ~is_determined

    def _list_failures(self) -> Iterator[Failure]:
        yield self.degenerate, _DEGENERATE
        yield from super()._list_failures()
        yield ~(self.weight_z_score >= MIN_WEIGHT_Z_SCORE), _UNDETERMINED_WEIGHT
        yield self.singular & ~self.degenerate, _SINGULAR


def measure_degeneracy(
    model: CP, covariance: Covariance, sigma: Array, observed_share: Array | float
) -> dict[str, Array]:
    """Return the fields of `DegeneracyChecks`, for unit vectors and their plain covariance."""
    model, covariance, sigma = lax.stop_gradient((model, covariance, sigma))
    errors = jnp.sqrt(compute_component_variances(covariance, model.factors))
    z_score = jnp.min(jnp.abs(model.weights) / sigma / errors)
    signs = jnp.where(model.weights < 0, -1, 1)
    if covariance.roots is None:
        variances = get_diagonal(covariance.core)
    else:
        squares = [jnp.sum(root**2, axis=2) for root in covariance.roots]
        variances = jnp.concatenate(squares) * observed_share
    # The factorisation of a singular matrix is NaN.
    is_invertible = jnp.isfinite(jnp.sum(errors))
    return {
        "weight_z_score": jnp.where(is_invertible, z_score, 0),
        "congruence": jnp.min(multiply_grams(model.factors) * signs * signs[:, None]),
        "condition_number": jnp.where(is_invertible, jnp.maximum(jnp.max(variances), 1), jnp.inf),
    }
