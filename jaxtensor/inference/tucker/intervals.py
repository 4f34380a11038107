"""Standard errors for the parts of a Tucker model. Heuristic, and checked by simulation."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxtensor.core.executables import jit
from jaxtensor.core.formats import Tucker
from jaxtensor.core.iterate import map_in_batches
from jaxtensor.core.linalg.contract import compute_outer_product, project
from jaxtensor.core.linalg.scaling import compute_scale
from jaxtensor.core.pytree import pytree_dataclass
from jaxtensor.inference.common.calibration import compute_strengths
from jaxtensor.inference.common.estimate import Estimate, build_estimate
from jaxtensor.inference.common.variances import (
    MIN_SQUARED_COSINE,
    compute_entry_variances,
    compute_functional_moments,
    compute_skew,
    correct_shrinkage,
)
from jaxtensor.inference.tucker.whitening import FactorCovariance

# In standard deviations of the noise: at a smaller gap, singular vectors are not identifiable.
_MIN_GAP = 4.0
# A neighbour at a gap g lengthens a singular value's interval towards it by the first number over
# g, and shortens the other side by the second. Fitted to eigenvalues of a matrix plus Wigner noise.
_EXTENSION_GAIN, _REDUCTION_GAIN = 0.63, 0.21
_GAP_FLOOR, _MIN_HALF_WIDTH = 0.1, 0.35


class Moments(NamedTuple):
    """The moments of a linear function of a fit. Those of independent components add."""

    value: Array
    variance: Array
    curvature: Array | None
    bias: Array | None = None

    def build_estimate(self, unit: Array, widening: Array, claim: Array, df: float) -> Estimate:
        """Return the estimate in the data's units."""
        variance = self.variance if self.bias is None else self.variance + self.bias**2
        skew = None if self.curvature is None else compute_skew(self.curvature, variance)
        error = jnp.sqrt(variance) * (unit * widening)
        return build_estimate(self.value * unit, error, claim, df, skew)


@pytree_dataclass
class TuckerErrors:
    """A canonical fit to whitened data, with what its standard errors need.

    Attributes
    ----------
    model
        The fit, with its core over `unit`.
    unit
        The noise standard deviation of the whitened data.
    roots, corrected_values
        The results of `calibration.compute_error_roots`.
    widening
        The factor on the standard errors of entries and functionals, for a fit that barely passed.
    scales
        The slice scales that the data was divided by, or None.
    """

    model: Tucker
    unit: Array
    roots: list[Array]
    corrected_values: list[Array]
    widening: Array
    scales: list[Array] | None = None

    def compute_entry_moments(self) -> Moments:
        """Return the moments of every entry, in units of its noise."""
        first, second, curvature = compute_entry_variances(self.model, self.roots)
        value = self.model.to_tensor()
        return Moments(value, first + second, None if curvature is None else value * curvature)

    def compute_functional_moments(self, weights: Array) -> Moments:
        """Return the moments of the inner product with whitened `weights`.

        The fit's inflated singular values cancel the bias of its factors to first order only.
        """
        (core, factors), gains = self.model, []
        for mode, fitted in enumerate(compute_strengths(core)):
            distances = (len(factors[mode]) - len(fitted)) * jnp.sum(self.roots[mode] ** 2, axis=0)
            deflation = (self.corrected_values[mode] / fitted) ** (1 / core.ndim)
            gains.append(deflation / jnp.sqrt(jnp.maximum(1 - distances, MIN_SQUARED_COSINE)))
        terms = project(weights, factors) * core
        first, second, curvature = compute_functional_moments(self.model, self.roots, weights)
        bias = jnp.sum(terms * (1 - compute_outer_product(gains)))
        return Moments(jnp.sum(terms), first + second, curvature, bias)

    def compute_singular_value_moments(self, mode: int) -> tuple[Array, Array]:
        """Return a mode's singular values less their bias, and their standard errors."""
        corrected = self.corrected_values[mode]
        return corrected, compute_strengths(self.model.core)[mode] / corrected

    def compute_rotation_variances(self, mode: int) -> Array:
        """Return the variance that rotations inside the subspace add to a mode's loadings."""
        values, factor = compute_strengths(self.model.core)[mode], self.model.factors[mode]
        sums, gaps = values + values[:, None], compute_gaps(values)
        variances = ((values / sums) ** 2 + (values[:, None] / sums) ** 2) / gaps**2
        return jnp.sum(factor[:, :, None] ** 2 * variances, axis=1)

    @property
    def max_batch_size(self) -> int | None:
        """The most entries to select at once, or None if each takes little memory."""
        return None

    def select_entry(self, index: Array) -> "TuckerErrors":
        """Return the part that one entry depends on. An index out of range gives NaN."""
        model = Tucker(self.model.core, select_rows(self.model.factors, index))
        scales = self.scales and select_rows(self.scales, index)
        return dataclasses.replace(self, model=model, scales=scales)


def select_rows(arrays: list[Array], index: Array) -> list[Array]:
    """Return row `index[j]` of each `arrays[j]`, keeping its axis; NaN if out of range."""
    options: Any = {"mode": "fill", "wrap_negative_indices": False}
    return [array.at[index[j, None]].get(**options) for j, array in enumerate(arrays)]


def map_over_indices(
    function: Callable[[Array], Estimate], indices: Array, max_batch_size: int | None = None
) -> Estimate:
    """Evaluate a function of one entry's index over integers of shape (..., order)."""
    flat = indices.reshape(-1, indices.shape[-1])
    if max_batch_size is None or len(flat) <= max_batch_size:
        estimates = jax.vmap(function)(flat)
    else:
        estimates = map_in_batches(lambda row: function(flat[row]), len(flat), max_batch_size)
    return jax.tree.map(lambda leaf: leaf.reshape(indices.shape[:-1]), estimates)


@jit(static_argnames="df")
def estimate_entries(
    errors: TuckerErrors, indices: Array | None, claim: Array, df: float
) -> Estimate:
    """Return all entries of the noiseless tensor, or the chosen ones."""
    if indices is not None:
        return map_over_indices(
            lambda index: estimate_entries(errors.select_entry(index), None, claim, df),
            indices,
            errors.max_batch_size,
        )
    unit = errors.unit
    if errors.scales is not None:
        unit = unit * compute_outer_product(errors.scales)
    return errors.compute_entry_moments().build_estimate(unit, errors.widening, claim, df)


@jit(static_argnames="df")
def estimate_functional(errors: TuckerErrors, weights: Array, claim: Array, df: float) -> Estimate:
    """Return the inner product of the noiseless tensor with `weights`."""
    scale = compute_scale(weights)
    weights = weights / scale
    if errors.scales is not None:
        weights *= compute_outer_product(errors.scales)
    moments = errors.compute_functional_moments(weights)
    return moments.build_estimate(errors.unit * scale, errors.widening, claim, df)


def estimate_linear_form(
    products: Array, row_variances: Array, covariance: FactorCovariance
) -> tuple[Array, Array]:
    """Return the estimates and variances of true columns' inner products with some vectors.

    `products` holds the fitted columns' inner products, one row per vector, and `row_variances`
    each vector's share of the error.
    """
    variances = jnp.diagonal(covariance.covariance)
    distances = covariance.n_rows * variances
    return correct_shrinkage(products, row_variances * variances, distances, covariance.row_df)


@jit(static_argnames="df")
def estimate_loadings(
    factor: Array,
    covariance: FactorCovariance,
    rotation: tuple[Array, Array] | None,
    claim: Array,
    df: float,
) -> Estimate:
    """Return a factor's entries. With a result of `measure_rotation`, the singular vectors'."""
    row_variances = covariance.row_variances.reshape(len(factor), -1)
    estimates, variances = estimate_linear_form(factor, row_variances, covariance)
    if rotation is not None:
        variances += rotation[0]
        claim &= rotation[1]
    return build_estimate(estimates, jnp.sqrt(variances), claim, df)


@jit(static_argnames="mode")
def measure_rotation(errors: TuckerErrors, mode: int) -> tuple[Array, Array]:
    """Return the further variances of a mode's singular vectors, and which are identifiable."""
    gaps = compute_gaps(compute_strengths(errors.model.core)[mode])
    return errors.compute_rotation_variances(mode), jnp.min(jnp.abs(gaps), axis=0) > _MIN_GAP


@jit(static_argnames=("mode", "df"))
def estimate_singular_values(errors: TuckerErrors, mode: int, claim: Array, df: float) -> Estimate:
    """Return the singular values of one unfolding of the noiseless tensor."""
    fitted = compute_strengths(errors.model.core)[mode]
    corrected, error = errors.compute_singular_value_moments(mode)
    # Noise separates close values, so the truth tends to lie towards a near neighbour.
    closeness = 1 / jnp.maximum(jnp.abs(compute_gaps(fitted)), _GAP_FLOOR)
    above, below = jnp.sum(jnp.tril(closeness), axis=1), jnp.sum(jnp.triu(closeness), axis=1)
    up = jnp.maximum(1 + _EXTENSION_GAIN * above - _REDUCTION_GAIN * below, _MIN_HALF_WIDTH)
    down = jnp.maximum(1 + _EXTENSION_GAIN * below - _REDUCTION_GAIN * above, _MIN_HALF_WIDTH)
    error = error * (up + down) / 2 * errors.unit
    skew = jnp.where(claim, (up - down) / (up + down), 0)
    return build_estimate(corrected * errors.unit, error, claim, df, skew)


def compute_gaps(values: Array) -> Array:
    """Return all differences, with infinity on the diagonal."""
    return jnp.where(jnp.eye(len(values), dtype=bool), math.inf, values - values[:, None])
