"""One entry of a rank-one tensor: Figure 5 of Xia, Zhang and Zhou, with its coverage."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.scipy.special import ndtr

from jaxtensor.core.formats import CP
from jaxtensor.estimators.cp.fit import power_iteration
from jaxtensor.studies import normal_limit, sampling
from jaxtensor.studies.entry_coverage import estimate_entries

DEFAULT_SIZE, PAPER_SIZE, N_REPLICATES = 60, 200, 2000
DISPLAY = normal_limit.Display(
    subject="One entry of a constant rank-one tensor: p = {size}, weight p^exponent,",
    error="the first entry's error",
    methods={"true": "interval (5.4)", "calibrated": "calibrated"},
)
design, report, draw = sampling.list_conditions, DISPLAY.report, DISPLAY.draw


def build_constant_model(size: int, exponent: float) -> CP:
    """Return the rank-one tensor of weight size^exponent whose entries are all equal."""
    return CP(jnp.array([size**exponent]), [jnp.full((size, 1), size**-0.5)] * 3)


def replicate(key: Array, size: int, exponent: float, lazy: bool = False) -> dict[str, Array]:
    """Run ten sweeps of Algorithm 4, and standardise the error of the first entry."""
    truth, index = build_constant_model(size, exponent), (0, 0, 0)
    options: dict[str, Any] = {"n_iter_max": 10, "tol": 0, "update": "parallel"}
    fit = sampling.fit_noisy_data(key, truth, power_iteration, lazy, **options)
    entries, claim = estimate_entries(fit, index)
    outputs, target = {"claim": claim}, truth.weights[0] * size**-1.5
    for name, entry in ("true", entries["plain"]), ("calibrated", entries["calibrated"]):
        outputs[f"{name}_pvalue"] = ndtr(-entry.test(target).statistic)
        outputs[f"{name}_covers"] = entry.contains(target)
    return outputs
