"""Intervals for the entries of a rank-one tensor: Figure 6 of Xia, Zhang and Zhou."""

import math
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxtensor import random
from jaxtensor.core.fit import Fit
from jaxtensor.core.validation.options import as_integer
from jaxtensor.estimators.cp.fit import power_iteration
from jaxtensor.inference.common.estimate import Estimate
from jaxtensor.inference.cp.infer import infer_cp
from jaxtensor.montecarlo import Result
from jaxtensor.studies import sampling
from jaxtensor.studies.text import format_table, format_title, prepare_figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure

DEFAULT_SIZE, PAPER_SIZE, N_REPLICATES = 60, 200, 2000
N_ENTRIES = 4000
SUBJECT = "Entries of a random rank-one tensor: weight p^exponent,"
METHODS = {"plain": "interval (5.4)", "thresholded": "interval (5.5)", "calibrated": "calibrated"}


def estimate_entries(fit: Fit, indices: Any) -> tuple[dict[str, Estimate], Array]:
    """Return each method's estimates at unit noise, and whether the calibrated one is a claim."""
    inference = infer_cp(fit, noise="iid", check_residual=False)
    published = infer_cp(fit, noise="iid", method="asymptotic", check_residual=False, sigma=1.0)
    entries = {
        "plain": published.entries(indices, thresholded=False),
        "thresholded": published.entries(indices),
        "calibrated": inference.entries(indices),
    }
    return entries, inference.checks.passed


def replicate(key: Array, size: int, exponent: float, lazy: bool = False) -> dict[str, Array]:
    """Return the fraction of a random sample of entries that each method's intervals cover."""
    truth_key, noise_key, index_key = jax.random.split(key, 3)
    truth = random.orthogonal_cp(truth_key, (size,) * 3, size**exponent)
    fit = sampling.fit_noisy_data(noise_key, truth, power_iteration, lazy)
    indices = jax.random.randint(index_key, (N_ENTRIES, 3), 0, size)
    targets = truth.weights * math.prod(f[indices[:, j], 0] for j, f in enumerate(truth.factors))
    entries, claim = estimate_entries(fit, indices)
    outputs = {name: jnp.mean(entry.contains(targets)) for name, entry in entries.items()}
    return outputs | {"claim": claim, "failed": ~fit.info.converged}


def design(size: int) -> list[dict[str, Any]]:
    """List each signal strength at half this size, and at this size."""
    size = as_integer(size, "size", 4)
    return sampling.list_conditions(size // 2) + sampling.list_conditions(size)


def report(result: Result) -> str:
    """Return each method's mean coverage, and its range over the middle 90% of replicates."""

    def format_cell(fractions: np.ndarray) -> str:
        if not len(fractions):
            return "-"
        low, high = 100 * np.quantile(fractions, [0.05, 0.95])
        return f"{100 * fractions.mean():.1f} ({low:.1f} to {high:.1f})"

    table = format_table(
        {"p": condition["size"], "exponent": condition["exponent"]}
        | {
            label: format_cell(_get_fractions(result, name, index))
            for name, label in METHODS.items()
        }
        | {"no claim": f"{1 - result['claim'][index].mean():.1%}"}
        | {"failed": result.failed[index].sum()}
        for index, condition in enumerate(result.design)
    )
    heading = "Percent of entries covered at 95%: mean (middle 90% of replicates)"
    note = "Calibrated coverage is among claims."
    return "\n".join([format_title(SUBJECT, result), "", heading, table, "", note])


def draw(result: Result, figure: "Figure") -> None:
    """Draw box plots, over replicates, of the fraction of entries covered."""
    prepare_figure(figure, (12, 4.5), SUBJECT, result)
    count = len(sampling.EXPONENTS)
    for panel, ax in enumerate(figure.subplots(1, 2, sharey=True)):
        for k, (name, label) in enumerate(METHODS.items()):
            fractions = [_get_fractions(result, name, panel * count + j) for j in range(count)]
            style: dict[str, Any] = {"boxprops": {"facecolor": f"C{k}", "alpha": 0.6}}
            style |= {"medianprops": {"color": "black"}, "flierprops": {"markersize": 1.5}}
            x = np.arange(count) + 0.25 * (k - 1)
            boxes = ax.boxplot(fractions, positions=x, widths=0.2, patch_artist=True, **style)
            boxes["boxes"][0].set_label(label)
        ax.axhline(0.95, color="black", linewidth=1, linestyle="--")
        ax.set_xticks(range(count), map(str, sampling.EXPONENTS))
        ax.set(title=f"p = {result.design[panel * count]['size']}", xlabel="exponent")
        ax.set_ylabel("" if panel else "share of entries covered")
    ax.legend(loc="lower right")


def _get_fractions(result: Result, name: str, condition: int) -> np.ndarray:
    fractions = result[name][condition]
    return fractions[result["claim"][condition]] if name == "calibrated" else fractions
