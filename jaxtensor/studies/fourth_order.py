"""A rank-one tensor of order 4, after two sweeps: Figure 4 of Xia, Zhang and Zhou."""

from typing import Any

import jax
from jax import Array

from jaxtensor import random
from jaxtensor.estimators.cp.fit import power_iteration
from jaxtensor.inference.cp.infer import infer_cp
from jaxtensor.studies import normal_limit, sampling

DEFAULT_SIZE, PAPER_SIZE, N_REPLICATES = 30, 100, 2000
DISPLAY = normal_limit.Display(
    subject="Order 4, rank one, two sweeps from the truth: p = {size}, weight p^exponent,",
    error="the first vector's error",
    methods={"true": "Theorem 6 (true)", "plug_in": "Theorem 6 (plug-in)"},
)
design, report, draw = sampling.list_conditions, DISPLAY.report, DISPLAY.draw


def replicate(key: Array, size: int, exponent: float, lazy: bool = False) -> dict[str, Array]:
    """Run Algorithm 3 from the truth, since no efficient start finds so weak a signal."""
    truth_key, noise_key = jax.random.split(key)
    truth = random.orthogonal_cp(truth_key, (size,) * 4, size**exponent)
    two_sweeps: dict[str, Any] = {"init": truth, "n_iter_max": 2, "tol": 0, "update": "parallel"}
    fit = sampling.fit_noisy_data(noise_key, truth, power_iteration, lazy, **two_sweeps)
    known: dict[str, Any] = {"true": {"sigma": 1.0, "weights": truth.weights}, "plug_in": {}}
    outputs: dict[str, Array] = {}
    for name, options in known.items():
        inference = infer_cp(fit, noise="iid", method="asymptotic", check_residual=False, **options)
        outputs |= normal_limit.evaluate_region(name, inference.vector(0), truth.factors[0])
    return outputs
