"""The models and the dense and lazy fits that several studies share."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from jaxtensor import random
from jaxtensor.core.data.packed_symmetric import PackedSymmetric
from jaxtensor.core.fit import Fit
from jaxtensor.core.formats import CP
from jaxtensor.core.validation.options import as_integer
from jaxtensor.estimators.symmetric.fit import symmetric_cp

EXPONENTS = (0.80, 0.85, 0.90, 0.95)
LAZY_SWEEPS = 8
_LAZY_STEPS = 20


def fit_noisy_data(
    key: Array, truth: Any, estimator: Callable[..., Fit], lazy: bool, **options: Any
) -> Fit:
    """Fit the truth plus unit noise: from the estimator's own start or, if lazy, from the truth."""
    fit = functools.partial(estimator, rank=truth.rank, **options)
    if not lazy:
        return fit(random.observe(key, truth))
    warm_start = {"init": truth, "n_iter_max": LAZY_SWEEPS} | options
    return random.lazy_fit(key, truth, functools.partial(fit, **warm_start))


def list_conditions(size: int, min_size: int = 2) -> list[dict[str, Any]]:
    """List the signal strengths size^exponent of Xia, Zhang and Zhou."""
    size = as_integer(size, "size", min_size)
    return [{"size": size, "exponent": exponent} for exponent in EXPONENTS]


def draw_spikes(
    key: Array, size: int, weights: Any, correlation: Any, order: int = 3
) -> tuple[CP, PackedSymmetric]:
    """Return a truth and its observation, with the theory's noise X / sqrt(N)."""
    truth_key, noise_key = jax.random.split(key)
    truth = random.spikes(truth_key, size, weights, correlation, order)
    return truth, random.observe(noise_key, truth, size**-0.5, symmetric=True, packed=True)


def fit_lazy_spikes(
    key: Array, size: int, weights: Any, correlation: Any, order: int = 3
) -> tuple[CP, Fit]:
    """Return the same truth, and a fit from it on lazy noise."""
    truth_key, noise_key = jax.random.split(key)
    truth = random.spikes(truth_key, size, weights, correlation, order)
    fit = functools.partial(symmetric_cp, rank=truth.rank, init=truth, n_iter_max=_LAZY_STEPS)
    return truth, random.lazy_fit(noise_key, truth, fit, size**-0.5, symmetric=True)
