"""A test that being observed says nothing about an entry's noise, as a detection limit would."""

import jax.numpy as jnp
from jax import Array

from jaxtensor.core.linalg.scaling import compute_scale
from jaxtensor.core.thinning import find_coprime_stride
from jaxtensor.inference.common.assumptions import NORMAL_QUANTILE, AssumptionTest
from jaxtensor.inference.residuals.moments import sum_fibres

_BIN_COUNT, _MAX_SAMPLE_SIZE = 16, 4096
_MIN_OBSERVED_SHARE = 0.05


def build_selection_directions(fitted: Array, observed: Array) -> list[Array]:
    """Return two patterns of the mean residual that arise if extreme values go missing.

    The more often entries like an observed one are missing, the more extreme its noise must have
    been. Entries are alike if they have similar fitted values, or else if they share a fibre.
    """
    stride = find_coprime_stride(fitted.size // _MAX_SAMPLE_SIZE + 1, fitted.size)
    values, flags = fitted.ravel()[::stride], observed.ravel()[::stride]
    bin_count = min(_BIN_COUNT, len(values))
    bins = jnp.argsort(values)[: len(values) // bin_count * bin_count].reshape(bin_count, -1)
    knots, shares = values[bins[:, bins.shape[1] // 2]], jnp.mean(flags[bins], axis=1)
    # The noise is positive towards a lower limit, and negative towards an upper one.
    signs = jnp.sign(jnp.argmax(shares) - jnp.arange(bin_count)).astype(shares.dtype)
    shifts = -signs * jnp.log(jnp.maximum(shares / compute_scale(shares), _MIN_OBSERVED_SHARE))
    counts = zip(sum_fibres(observed), observed.shape, strict=True)
    density = sum(count / size for count, size in counts) / observed.ndim
    patterns = jnp.interp(fitted, knots, shifts), density
    # A constant offset has a test of its own.
    means = [jnp.sum(observed * pattern) / jnp.sum(observed) for pattern in patterns]
    return [observed * (pattern - mean) for pattern, mean in zip(patterns, means, strict=True)]


def build_missingness_test(residual: Array, directions: Array, variance: Array) -> AssumptionTest:
    """Return the score test of a stack of directions, from which the fit's span was removed."""
    modes = tuple(range(1, directions.ndim))
    norms = jnp.sqrt(variance * jnp.sum(directions**2, modes))
    scores = jnp.sum(directions * residual, modes) / jnp.where(norms == 0, 1, norms)
    return AssumptionTest(
        jnp.max(jnp.abs(scores))[None],
        jnp.full(1, NORMAL_QUANTILE, scores.dtype),
        "The z-score of the residual's dependence on how often similar entries are missing",
        "If entries are missing because of their values, as below a detection limit, the fit is "
        "biased: include those measurements. Otherwise raise the rank.",
    )
