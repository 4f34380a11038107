"""Tests of a model's assumptions, each a statistic with the limit above which it rejects."""

import collections
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxtensor.core.pytree import pytree_dataclass, static_field
from jaxtensor.core.validation.labels import format_mode

# A departure is harmless while it moves a region's statistic by less than this many standard
# deviations, or adds a squared bias below this share of the variance. Coverage is then above 92%.
HARMLESS_SHIFT, HARMLESS_BIAS_SHARE = 0.25, 0.15
# The size of one test. About 20 run on a tensor, and together they may reject 1% of correct models.
TEST_SIZE = 2e-4
# The normal quantile of that size.
NORMAL_QUANTILE = 3.54


@pytree_dataclass
class AssumptionTest:
    """A statistic of the residuals, and the absolute value above which it rejects.

    Attributes
    ----------
    statistic, limit
        Vectors with one value per mode, or with a single value.
    description, remedy
        What the statistic measures, and what to do if it rejects.
    """

    statistic: Array
    limit: Array
    description: str = static_field()
    remedy: str = static_field()

    @property
    def rejected(self) -> Array:
        """Whether any value exceeds its limit, or is NaN."""
        return self._compare().any(axis=-1)

    def _compare(self) -> Array:
        return ~(abs(self.statistic) <= self.limit) & (self.limit != np.inf)

    def describe_rejection(self, mode_names: tuple[str, ...] | None) -> str:
        """Return the statistics that exceed their limits, and the remedy."""
        statistic, limit = np.asarray(self.statistic), np.asarray(self.limit)
        findings = [
            f"{statistic[mode]:.3g}"
            + (f" in {format_mode(mode, mode_names)}" if len(statistic) > 1 else "")
            + f" (limit {limit[mode]:.3g})"
            for mode in np.flatnonzero(self._compare()).tolist()
        ]
        return f"{self.description} is {', '.join(findings)}. {self.remedy}"

    def __repr__(self) -> str:
        return f"AssumptionTest(statistic={self.statistic}, limit={self.limit})"


# JAX sorts the keys of a plain dict, and summaries list the most specific test first.
AssumptionTests = collections.OrderedDict[str, AssumptionTest]


def disable_tests(tests: AssumptionTests, is_noise: Array | bool) -> AssumptionTests:
    """Make the limits infinite unless `is_noise`: rounding errors are not iid."""
    return AssumptionTests(
        (name, dataclasses.replace(test, limit=jnp.where(is_noise, test.limit, jnp.inf)))
        for name, test in tests.items()
    )


def compute_variance_quantile(df: Array | float, kurtosis: Array | float) -> Array:
    """Return the mean of `df` unit-variance squares that is exceeded at the rate `TEST_SIZE`."""
    # The cube root of a chi-square is nearly normal.
    variance = jnp.maximum(kurtosis - 1, 2) / (9.0 * df)
    return (1 - variance + NORMAL_QUANTILE * jnp.sqrt(variance)) ** 3


def build_sigma_tests(
    residual_norm: Array,
    sigma: Array,
    df: Array | int,
    kurtosis: Array | float,
    tolerance: Array | float,
) -> AssumptionTests:
    """Test a known `sigma` against the residual. `tolerance` is the harmless excess variance."""
    if not isinstance(df, Array) and df <= 0:
        return AssumptionTests()
    ratio = residual_norm / df**0.5 / sigma
    quantile = compute_variance_quantile(df, kurtosis)
    limit = jnp.sqrt(jnp.maximum(quantile, 1 + tolerance)).astype(ratio.dtype)
    description = "The residual's standard deviation, over the given sigma,"
    test = AssumptionTest(ratio[None], limit[None], description, "Omit sigma, or raise the rank.")
    return AssumptionTests(sigma=jax.lax.stop_gradient(test))
