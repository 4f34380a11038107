"""Tucker tensor PCA: Figures 1 and 2 of Xia, Zhang and Zhou, and the coverage of their regions."""

from typing import Any

import jax
from jax import Array

from jaxtensor import random
from jaxtensor.estimators.tucker.fit import hooi
from jaxtensor.inference.tucker.infer import infer_tucker
from jaxtensor.montecarlo import Result
from jaxtensor.studies import normal_limit, sampling, text

DEFAULT_SIZE, PAPER_SIZE, N_REPLICATES = 100, 200, 2000
RANK = 3
DISPLAY = normal_limit.Display(
    subject="Tucker tensor PCA: p = {size}, rank (3, 3, 3), smallest singular value p^exponent,",
    error="the first mode's error",
    methods={
        "true": "Theorem 1 (true)",
        "plug_in": "Theorem 2 (plug-in)",
        "calibrated": "calibrated",
    },
)
draw = DISPLAY.draw


def replicate(key: Array, size: int, exponent: float, lazy: bool = False) -> dict[str, Array]:
    """Draw a truth and its noise, fit, and test the true subspaces by each method."""
    truth_key, noise_key = jax.random.split(key)
    truth = random.tucker(truth_key, (size,) * 3, RANK, size**exponent)
    fit = sampling.fit_noisy_data(noise_key, truth, hooi, lazy)
    known: dict[str, Any] = {"sigma": 1.0, "singular_values": truth.singular_values()}
    inferences = {
        "true": infer_tucker(fit, noise="iid", method="asymptotic", check_residual=False, **known),
        "plug_in": infer_tucker(fit, noise="iid", method="asymptotic", check_residual=False),
        "calibrated": infer_tucker(fit, noise="iid", check_residual=False),
    }
    outputs = {"claim": inferences["calibrated"].checks.passed, "failed": ~fit.info.converged}
    for name, inference in inferences.items():
        outputs |= normal_limit.evaluate_region(name, inference.subspace(0), truth.factors[0])
        outputs[f"{name}_covers_all"] = inference.subspaces().contains(truth)
    return outputs


def design(size: int) -> list[dict[str, Any]]:
    """List size^3 tensors whose smallest singular value is size^exponent, for each exponent."""
    return sampling.list_conditions(size, min_size=RANK + 1)


def report(result: Result) -> str:
    """Return the coverage tables as text."""
    title = text.format_title(DISPLAY.subject, result)
    lines = [title, "Coverage of 95% regions, in percent [95% Wilson interval]"]
    for suffix, heading in ("covers", "First mode"), ("covers_all", "All three modes jointly"):
        lines += ["", heading, DISPLAY.format_coverage(result, suffix)]
    return "\n".join([*lines, "", normal_limit.NOTE])
