"""How far each statistic is from its normal limit, as the dimension grows, on lazy noise."""

import math
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import ndtr

from jaxtensor import random
from jaxtensor.core.validation.options import as_integer
from jaxtensor.estimators.cp.fit import power_iteration
from jaxtensor.estimators.tucker.fit import hooi
from jaxtensor.inference.cp.infer import infer_cp
from jaxtensor.inference.tucker.infer import infer_tucker
from jaxtensor.montecarlo import Result
from jaxtensor.studies import sampling, text
from jaxtensor.studies.entry_normality import build_constant_model

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

DEFAULT_SIZE, PAPER_SIZE, N_REPLICATES = 100_000, 1_000_000, 1000
SIZES = (50, 200, 1000, 10_000, 100_000)
EXPONENT, RANK = 0.8, 2
SUBJECT = f"Distance from the normal limit at signal p^{EXPONENT}:"
STATISTICS = {
    "Tucker subspace": ("Theorem 1", "Theorem 2", "calibrated subspace"),
    "Rank-one vector": ("Theorem 6", "Theorem 6 plug-in", "calibrated vector"),
    "Rank-one form and entry": (
        "Theorem 7",
        "interval (5.4)",
        "calibrated form",
        "calibrated entry",
    ),
}
_NAMES = [name for group in STATISTICS.values() for name in group]


def replicate(key: Array, size: int, lazy: bool) -> dict[str, Array]:
    """Return each statistic's upper-tail probability, which is uniform in the limit."""
    truth_key, tucker_key, rank_one_key = jax.random.split(key, 3)
    published: dict[str, Any] = {"noise": "iid", "method": "asymptotic", "check_residual": False}
    tucker = random.tucker(truth_key, (size,) * 3, RANK, size**EXPONENT)
    tucker_fit = sampling.fit_noisy_data(tucker_key, tucker, hooi, lazy)
    subspaces = [
        infer_tucker(tucker_fit, sigma=1.0, singular_values=tucker.singular_values(), **published),
        infer_tucker(tucker_fit, **published),
        infer_tucker(tucker_fit, noise="iid", check_residual=False),
    ]
    truth = build_constant_model(size, EXPONENT)
    fit = sampling.fit_noisy_data(rank_one_key, truth, power_iteration, lazy)
    true, plug_in, calibrated = (
        infer_cp(fit, sigma=1.0, weights=truth.weights, **published),
        infer_cp(fit, **published),
        infer_cp(fit, noise="iid", check_residual=False),
    )
    # A direction at 45 degrees to the true vector, which takes the fit's sign.
    half = (jnp.arange(size) < size // 2) * (size // 2) ** -0.5
    form = jnp.sign(jnp.sum(fit.model.factors[0])) * math.sqrt(size // 2 / size)
    entry, index = truth.weights[0] * size**-1.5, (0, 0, 0)
    estimates = [
        (true.linear_form(0, half)[0], form),
        (true.entries(index, thresholded=False), entry),
        (calibrated.linear_form(0, half)[0], form),
        (calibrated.entries(index), entry),
    ]
    pvalues = [inference.subspace(0).test(tucker.factors[0]).pvalue for inference in subspaces]
    pvalues += [i.vector(0).test(truth.factors[0]).pvalue for i in (true, plug_in, calibrated)]
    pvalues += [ndtr(-estimate.test(target).statistic) for estimate, target in estimates]
    claim = subspaces[-1].checks.passed & calibrated.checks.passed
    return dict(zip(_NAMES, pvalues, strict=True)) | {"claim": claim}


def design(size: int) -> list[dict[str, Any]]:
    """List dimensions from 50 up to this one."""
    size = as_integer(size, "size", RANK + 1)
    return [{"size": p, "lazy": True} for p in (*(p for p in SIZES if p < size), size)]


def compute_distances(result: Result) -> "pd.DataFrame":
    """Return each statistic's Kolmogorov distance from its limit; calibrated ones among claims."""
    import pandas as pd
    from scipy.stats import kstest

    def compute_distance(name: str, condition: int) -> float:
        kept = result["claim"][condition] | (not name.startswith("calibrated"))
        return kstest(result[name][condition, kept], "uniform").statistic if kept.any() else np.nan

    sizes = enumerate(condition["size"] for condition in result.design)
    columns = {size: [compute_distance(name, k) for name in _NAMES] for k, size in sizes}
    return pd.DataFrame(columns, index=_NAMES)


def report(result: Result) -> str:
    """Return the distances, with a column for each dimension."""
    table = compute_distances(result)
    table.loc["share without a claim"] = 1 - result["claim"].mean(axis=1)
    cells = table.to_string(float_format="{:.3f}".format)
    note = f"An exact statistic stays below {_compute_noise_floor(result):.3f} in 95% of runs."
    return f"{text.format_title(SUBJECT, result)}\n\n{cells}\n\n{note}"


def draw(result: Result, figure: "Figure") -> None:
    """Draw each distance against the dimension, over the band that Monte Carlo error explains."""
    text.prepare_figure(figure, (12, 4.3), SUBJECT, result)
    table, axes = compute_distances(result), figure.subplots(1, len(STATISTICS), sharey=True)
    for ax, (title, names) in zip(axes, STATISTICS.items(), strict=True):
        ax.axhspan(0, _compute_noise_floor(result), color="0.88", label="Monte Carlo error")
        for name in names:
            ax.semilogx(table.loc[name], marker="o", label=name)
        ax.set(title=title, xlabel="dimension p")
        ax.legend()
    axes[0].set(ylabel="Kolmogorov distance from the limit", ylim=(0, None))


def _compute_noise_floor(result: Result) -> float:
    return 1.358 / math.sqrt(result.n_replicates)
