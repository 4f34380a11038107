"""Means and performance measures of replicates, with their Monte Carlo errors."""

import math
import statistics
from typing import Any

import numpy as np

from jaxtensor.core.validation.options import as_significance


def summarize_sample(values: np.ndarray, confidence_level: float) -> dict[str, float]:
    """Return the count, mean, standard deviation, standard error and interval of a sample.

    Booleans get the Wilson interval, which keeps its coverage near 0 and 1; numbers the t interval.
    """
    from scipy.special import stdtrit

    upper = _get_upper_probability(confidence_level)
    n, (mean, sd, error) = len(values), _compute_moments(values)
    if n and values.dtype == bool:
        low, high = compute_wilson_interval(mean, n, confidence_level)
    else:
        spread = float(stdtrit(n - 1, upper)) * error
        low, high = mean - spread, mean + spread
    return {"n": n, "mean": mean, "sd": sd, "mc_error": error, "low": low, "high": high}


def compute_wilson_interval(share: Any, n: Any, confidence_level: float) -> tuple[Any, Any]:
    """Return the Wilson interval for a share of `n` trials. Both may be arrays."""
    z = statistics.NormalDist().inv_cdf(_get_upper_probability(confidence_level))
    center, divisor = share + z**2 / (2 * n), 1 + z**2 / n
    spread = z * np.hypot(np.sqrt(share * (1 - share) / n), z / (2 * n))
    low, high = (center - spread) / divisor, (center + spread) / divisor
    return np.clip(low, 0, share), np.clip(high, share, 1)


def compute_measures(
    estimates: np.ndarray,
    truths: np.ndarray,
    standard_errors: np.ndarray | None,
    null: float,
    confidence_level: float,
) -> list[dict[str, Any]]:
    """Return a row for each measure of Morris, White and Crowther (2019), Table 6.

    The arrays have one float per replicate. A measure omits the replicates where it is undefined.
    An infinite standard error makes no claim, and the measures of the standard error omit it.
    """
    z = statistics.NormalDist().inv_cdf(_get_upper_probability(confidence_level))
    with np.errstate(invalid="ignore"):
        errors = estimates - truths
    is_defined = ~np.isnan(errors)
    n, (bias, sd, bias_error) = is_defined.sum(), _compute_moments(errors[is_defined])
    measures = {
        "bias": (n, bias, bias_error),
        "empirical_se": (n, sd, sd / math.sqrt(2 * max(n - 1, 1))),
        "rmse": (n, *_compute_root_mean_square(errors[is_defined])),
    }
    no_claim_count = 0
    if standard_errors is not None:
        no_claim_count = int(np.isinf(standard_errors).sum())
        is_defined &= np.isfinite(standard_errors)
        n, half_widths = is_defined.sum(), z * standard_errors
        measures["model_se"] = n, *_compute_root_mean_square(standard_errors[is_defined])
        for name, flags in {
            "coverage": np.abs(errors) <= half_widths,
            "rejection_rate": np.abs(estimates - null) > half_widths,
        }.items():
            share, _, share_error = _compute_moments(flags[is_defined])
            measures[name] = n, share, share_error
    return [
        {"measure": name, "n": n, "value": value, "mc_error": error, "n_no_claim": no_claim_count}
        for name, (n, value, error) in measures.items()
    ]


def _get_upper_probability(confidence_level: float) -> float:
    return 1 - float(as_significance(confidence_level, np.float64)) / 2


def _compute_moments(values: np.ndarray) -> tuple[float, float, float]:
    """Return the mean, the standard deviation and the mean's standard error, or NaN for each."""
    with np.errstate(invalid="ignore"):
        mean = float(values.mean(dtype=np.float64)) if len(values) else math.nan
    if values.dtype == bool:
        sd = math.sqrt(mean * (1 - mean))
    elif len(values) > 1 and math.isfinite(mean):
        sd = float(values.std(ddof=1, dtype=np.float64))
    else:
        sd = math.nan
    return mean, sd, sd / math.sqrt(max(len(values), 1))


def _compute_root_mean_square(values: np.ndarray) -> tuple[float, float]:
    """Return the root mean square, and its standard error by the delta method."""
    mean, _, error = _compute_moments(values**2)
    return math.sqrt(mean), error / (2 * math.sqrt(mean)) if mean else error
