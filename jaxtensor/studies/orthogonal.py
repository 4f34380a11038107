"""Orthogonal components: Figure 3 of Xia, Zhang and Zhou, and the coverage of their regions."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxtensor import random
from jaxtensor.core.canonical import align
from jaxtensor.estimators.cp.fit import orthogonal_cp, power_iteration
from jaxtensor.inference.cp.infer import infer_cp
from jaxtensor.studies import normal_limit, sampling

DEFAULT_SIZE, PAPER_SIZE, N_REPLICATES = 80, 200, 2000
RATIOS = (3.0, 2.0, 1.0)
DISPLAY = normal_limit.Display(
    subject="Orthogonal components: p = {size}, weights (3, 2, 1) p^exponent,",
    error="the weakest vector's error",
    methods={
        "true": "Theorem 6 (true)",
        "plug_in": "Theorem 6 (plug-in)",
        "calibrated": "calibrated",
    },
)
report, draw = DISPLAY.report, DISPLAY.draw


def replicate(key: Array, size: int, exponent: float, lazy: bool = False) -> dict[str, Array]:
    """Test the weakest component's first vector. Dense fits get Algorithm 3 for the theorem."""
    truth_key, noise_key = jax.random.split(key)
    truth = random.orthogonal_cp(truth_key, (size,) * 3, jnp.array(RATIOS) * size**exponent)
    if lazy:
        fit = refined = sampling.fit_noisy_data(noise_key, truth, orthogonal_cp, lazy)
    else:
        tensor = random.observe(noise_key, truth)
        fit = orthogonal_cp(tensor, truth.rank)
        refined = power_iteration(tensor, truth.rank, init=fit, tol=0, update="parallel")
    truth = align(truth, fit)
    published: dict[str, Any] = {"noise": "iid", "method": "asymptotic", "check_residual": False}
    inferences = {
        "true": infer_cp(refined, sigma=1.0, weights=truth.weights, **published),
        "plug_in": infer_cp(refined, **published),
        "calibrated": infer_cp(fit, noise="iid", check_residual=False),
    }
    outputs = {"claim": inferences["calibrated"].checks.passed, "failed": ~fit.info.converged}
    for name, inference in inferences.items():
        region, vector = inference.vector(0, -1), truth.factors[0][:, -1]
        outputs |= normal_limit.evaluate_region(name, region, vector)
    return outputs


def design(size: int) -> list[dict[str, Any]]:
    """List size^3 tensors whose weakest weight is size^exponent, for each exponent."""
    return sampling.list_conditions(size, min_size=len(RATIOS) + 1)
