"""Estimates with standard errors, and the intervals and tests that follow."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import ndtr, ndtri
from jax.typing import ArrayLike

from jaxtensor.core.executables import jit
from jaxtensor.core.kernels.thresholds import get_block_sizes
from jaxtensor.core.pytree import pytree_dataclass, static_field
from jaxtensor.core.validation.arrays import as_number_or_array, is_traced
from jaxtensor.core.validation.labels import Labels, align_labels
from jaxtensor.core.validation.options import as_probability, as_significance
from jaxtensor.inference.common.f_distribution import compute_f_survival, compute_f_upper_quantile
from jaxtensor.inference.common.regions import TestResult


class Interval(NamedTuple):
    """The ends of a confidence interval."""

    low: Array
    high: Array


@pytree_dataclass
class Estimate:
    """Values and their standard errors. An infinite standard error means no claim.

    Attributes
    ----------
    value, standard_error : Array
        Arrays of one shape. Indexing the estimate indexes both.
    df
        The degrees of freedom of Student's t distribution, or None for the normal one.
    skew
        If not None, the fraction of the half-width by which intervals are shifted upwards: the
        error of a product of estimates is asymmetric.
    nonnegative
        Whether the targets are known to be non-negative, so that finite intervals stop at zero.
    labels
        The labels of `value`, to which a labelled target is aligned. Indexing drops them.
    """

    value: Array
    standard_error: Array
    df: float | None = static_field(default=None)
    skew: Array | None = None
    nonnegative: bool = static_field(default=False)
    labels: Labels | None = static_field(default=None)

    def confidence_interval(
        self, confidence_level: ArrayLike = 0.95, *, simultaneous: bool = False
    ) -> Interval:
        """Return the interval of each value, which is infinite where there is no claim.

        Parameters
        ----------
        confidence_level : float
            The coverage probability, between 0 and 1.
        simultaneous : bool
            Whether the level is that of all intervals covering at once, by Sidak's bound.

        Returns
        -------
        Interval
            `low` and `high`, of the shape of `value`.
        """
        alpha = as_significance(confidence_level, self.value.dtype)
        n_covered = max(self.value.size, 1) if simultaneous else 1
        return _compute_interval(self._drop_labels(), alpha, n_covered)

    def contains(self, target: ArrayLike, confidence_level: ArrayLike = 0.95) -> Array:
        """Return whether each value's interval holds its target.

        Parameters
        ----------
        target : float or array_like
            One number, or an array of the shape of `value`.
        confidence_level : float
            The coverage probability, between 0 and 1.

        Returns
        -------
        boolean Array, of the shape of `value`
            True without a claim.
        """
        target = self._as_target(target, "target")
        low, high = self.confidence_interval(confidence_level)
        return (low <= target) & (target <= high)

    def test(self, null: ArrayLike = 0.0) -> TestResult:
        """Test each value against `null`, two-sided. Without a claim the p-value is 1.

        Parameters
        ----------
        null : float or array_like
            The hypothesised values: one number, or an array of the shape of `value`.

        Returns
        -------
        TestResult
            `statistic` and `pvalue`, of the shape of `value`.
        """
        return _test_null(self._drop_labels(), self._as_target(null, "null"))

    def discoveries(self, false_discovery_rate: ArrayLike = 0.05, null: ArrayLike = 0.0) -> Array:
        """Return which values differ from `null`, by the Benjamini-Hochberg rule over them all.

        Parameters
        ----------
        false_discovery_rate : float
            The bound on the expected fraction of false rejections.
        null : float or array_like
            The hypothesised values: one number, or an array of the shape of `value`.

        Returns
        -------
        boolean Array, of the shape of `value`
            True where the hypothesis is rejected.
        """
        rate = as_probability(false_discovery_rate, "false_discovery_rate", 0.05)
        return _select_benjamini_hochberg(self.test(null).pvalue, rate)

    def __getitem__(self, index: object) -> "Estimate":
        shape, is_concrete = self.value.shape, not any(map(is_traced, jax.tree.leaves(index)))
        if is_concrete:
            # NumPy raises IndexError where JAX would clamp.
            np.broadcast_to(False, shape)[host_index := jax.device_get(index)]

        def select_entries(leaf: Array) -> Array:
            if is_concrete and not is_traced(leaf):
                return jax.device_put(np.broadcast_to(np.asarray(leaf), shape)[host_index])
            return jnp.broadcast_to(leaf, shape).at[index].get(mode="fill")

        return jax.tree.map(select_entries, self._drop_labels())

    # Python would otherwise iterate by indexing, with one device operation per entry.
    __iter__ = None

    def _drop_labels(self) -> "Estimate":
        """Remove `labels`, so that estimates with any labels share their executables."""
        return dataclasses.replace(self, labels=None)

    def _as_target(self, values: ArrayLike, name: str) -> Array:
        values = align_labels(values, self.labels, name)
        return as_number_or_array(values, name, self.value.shape).astype(self.value.dtype)

    def __repr__(self) -> str:
        return f"Estimate(shape={self.value.shape}, dtype={self.value.dtype})"


@jit(static_argnames="n_covered")
def _compute_interval(estimate: Estimate, alpha: Array, n_covered: int) -> Interval:
    if n_covered > 1:
        alpha = -jnp.expm1(jnp.log1p(-alpha) / n_covered)
    if estimate.df is None:
        quantile = -ndtri(alpha / 2)
    else:
        quantile = jnp.sqrt(
            jnp.vectorize(compute_f_upper_quantile)(alpha, jnp.ones_like(alpha), estimate.df)
        )
    half_width = quantile * estimate.standard_error
    center = jnp.where(jnp.isinf(half_width), 0, estimate.value)
    skew = 0 if estimate.skew is None else estimate.skew
    low = center - half_width * (1 - skew)
    if estimate.nonnegative:
        low = jnp.where(jnp.isinf(half_width), low, jnp.maximum(low, 0))
    return Interval(low, center + half_width * (1 + skew))


@jit
def _test_null(estimate: Estimate, null: Array) -> TestResult:
    is_uninformative = jnp.isinf(estimate.standard_error) | (estimate.value == null)
    difference, skew = estimate.value - null, 0 if estimate.skew is None else estimate.skew
    error = estimate.standard_error * (1 - jnp.sign(difference) * skew)
    statistic = jnp.where(is_uninformative, 0, difference / error)
    if (df := estimate.df) is None:
        return TestResult(statistic, 2 * ndtr(-jnp.abs(statistic)))

    def compute_tail_probability(ratio: Array) -> Array:
        return compute_f_survival(ratio, jnp.ones_like(ratio), df)

    # Each t tail is a quadrature; in blocks, its nodes take little memory.
    batch_size = get_block_sizes().pvalue_count
    pvalue = lax.map(compute_tail_probability, jnp.square(statistic).ravel(), batch_size=batch_size)
    return TestResult(statistic, pvalue.reshape(statistic.shape))


@jit
def _select_benjamini_hochberg(pvalues: Array, rate: Array) -> Array:
    ordered = jnp.sort(pvalues.ravel())
    passing = ordered <= rate * jnp.linspace(0, 1, ordered.size + 1)[1:]
    return pvalues <= jnp.max(ordered, where=passing, initial=-1)


def build_estimate(
    value: Array, error: Array, claim: Array, df: float | None, skew: Any = None
) -> Estimate:
    """Return an estimate whose standard error is infinite without a claim."""
    return Estimate(value, jnp.where(claim, error, jnp.inf), df, skew)
