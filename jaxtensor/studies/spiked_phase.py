"""The phase diagram of two spikes: the recovery threshold against their correlation."""

import functools
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax import Array

from jaxtensor import spiked
from jaxtensor.core.validation.options import as_integer
from jaxtensor.estimators.symmetric.fit import symmetric_cp
from jaxtensor.inference.spikes.infer import infer_spikes
from jaxtensor.montecarlo import Result, build_design
from jaxtensor.studies import sampling
from jaxtensor.studies.text import format_table, format_title, prepare_figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure

DEFAULT_SIZE, PAPER_SIZE, N_REPLICATES = 60, 150, 30
RATIOS = 1.0, 2.0
CORRELATIONS = np.array([0.0, 0.2, 0.4, 0.5, 0.6, 0.7, 0.8])
WEIGHTS = np.arange(1.0, 4.1, 0.375)
SUBJECT = "Recovery of two spikes of order 3: N = {size},"


def replicate(
    key: Array, size: int, ratio: float, correlation: float, weight: float
) -> dict[str, Array]:
    """Return whether a fit started at the truth stays informative about both spikes."""
    truth, tensor = sampling.draw_spikes(key, size, [ratio * weight, weight], correlation)
    fit = symmetric_cp(tensor, 2, init=truth, n_iter_max=100)
    return {"claim": infer_spikes(fit, check_residual=False).checks.passed}


def design(size: int) -> list[dict[str, Any]]:
    """List a grid of correlations and weights, for equal and for unequal spikes."""
    size = as_integer(size, "size", 2)
    return build_design(size=[size], ratio=RATIOS, correlation=CORRELATIONS, weight=WEIGHTS)


def report(result: Result) -> str:
    """Return the thresholds, beside the first simulated weight at which most fits give a claim."""
    rows = []
    for ratio, fractions in zip(RATIOS, _get_fractions(result), strict=True):
        stable = _compute_thresholds(ratio, CORRELATIONS, "stable")
        edge = _compute_thresholds(ratio, CORRELATIONS, "edge")
        for k, correlation in enumerate(CORRELATIONS):
            simulated = next(iter(WEIGHTS[fractions[k] > 0.5]), np.nan)
            limits = {"threshold": stable[k], "edge or fold": edge[k], "simulated": simulated}
            rows.append({"ratio": ratio, "correlation": correlation} | limits)
    return f"{format_title(SUBJECT, result)}\n{format_table(rows)}"


def draw(result: Result, figure: "Figure") -> None:
    """Draw the thresholds over the fraction of fits that give a claim."""
    prepare_figure(figure, (11, 4.5), SUBJECT, result)
    grid, axes = np.linspace(0, 0.85, 60), figure.subplots(1, len(RATIOS), sharey=True)
    for ax, ratio, fractions in zip(axes, RATIOS, _get_fractions(result), strict=True):
        mesh = ax.pcolormesh(
            CORRELATIONS, WEIGHTS, fractions.T, cmap="Blues", vmin=0, vmax=1, alpha=0.6
        )
        ax.plot(grid, _compute_thresholds(ratio, grid, "stable"), "k", label="threshold")
        ax.plot(grid, _compute_thresholds(ratio, grid, "edge"), "C3--", label="edge or fold")
        ax.set(title=f"weights in the ratio {ratio:g} : 1", xlabel="correlation")
    axes[0].set_ylabel("smaller weight")
    axes[0].legend(loc="upper left")
    figure.colorbar(mesh, ax=axes, label="share of fits that give a claim")


def _get_fractions(result: Result) -> np.ndarray:
    return result["claim"].mean(axis=1).reshape(len(RATIOS), len(CORRELATIONS), len(WEIGHTS))


def _compute_thresholds(ratio: float, correlations: np.ndarray, until: str) -> np.ndarray:
    threshold = functools.partial(spiked.threshold, [ratio, 1.0], order=3, until=until)
    return np.asarray(jax.vmap(threshold)(correlations))
