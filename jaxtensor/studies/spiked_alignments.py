"""Fitted weights and alignments of two equal spikes: Figures 2 and 3 of Qi and Decurninge."""

from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxtensor import spiked
from jaxtensor.core.kernels import matmul
from jaxtensor.core.validation.options import as_integer
from jaxtensor.estimators.symmetric.fit import symmetric_cp
from jaxtensor.montecarlo import Result, build_design
from jaxtensor.studies import sampling
from jaxtensor.studies.text import format_table, format_title, prepare_figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure

DEFAULT_SIZE, PAPER_SIZE, N_REPLICATES = 60, 150, 40
CORRELATIONS = 0.0, 0.7
WEIGHTS = np.arange(1.0, 5.1, 0.5)
SUBJECT = "Two equal spikes of order 3: N = {size},"


def replicate(key: Array, size: int, correlation: float, weight: float) -> dict[str, Array]:
    """Fit from the truth, and by the flat(T) iteration from a random start as in the paper."""
    data_key, start_key = jax.random.split(key)
    truth, tensor = sampling.draw_spikes(data_key, size, [weight, weight], correlation)
    fits = {
        "truth": symmetric_cp(tensor, 2, init=truth),
        "random": symmetric_cp(tensor, 2, solver="fixed-point", init="random", key=start_key),
    }
    outputs = {}
    for start, fit in fits.items():
        alignments = matmul(truth.factors[0].T, fit.model.factors[0])
        outputs[f"{start}_weights"] = fit.model.weights
        outputs[f"{start}_alignments"] = jnp.max(jnp.abs(alignments), axis=0)
        outputs[f"{start}_converged"] = fit.info.converged
    return outputs


def design(size: int) -> list[dict[str, Any]]:
    """List a range of weights at each correlation."""
    size = as_integer(size, "size", 2)
    return build_design(size=[size], correlation=CORRELATIONS, weight=WEIGHTS)


def report(result: Result) -> str:
    """Return the medians of fits started at the truth, beside their limits."""
    rows = []
    for index, condition in enumerate(result.design):
        limit = spiked.predict([condition["weight"]] * 2, condition["correlation"], 3)
        rows.append(
            {
                "correlation": condition["correlation"],
                "weight": condition["weight"],
                "fitted weight": np.median(result["truth_weights"][index].mean(axis=1)),
                "weight limit": float(limit.weights[0]),
                "alignment": np.median(result["truth_alignments"][index].mean(axis=1)),
                "alignment limit": float(limit.alignments[0, 0]),
                "limit is": "optimum" if limit.is_optimum else "saddle" if limit.exists else "-",
                "unconverged": np.sum(~result["truth_converged"][index]),
                "unconverged, random start": np.sum(~result["random_converged"][index]),
            }
        )
    return f"{format_title(SUBJECT, result)}\n{format_table(rows)}"


def draw(result: Result, figure: "Figure") -> None:
    """Draw each converged fit over the one-signal and two-signal limits."""
    prepare_figure(figure, (13, 6.5), SUBJECT, result)
    grid = np.linspace(0.8, 5.1, 200)
    pairs = np.stack([grid, grid], axis=1)
    axes = figure.subplots(len(CORRELATIONS), 4, sharex=True)
    for row, correlation in enumerate(CORRELATIONS):
        rows = slice(row * len(WEIGHTS), (row + 1) * len(WEIGHTS))
        both = jax.vmap(spiked.predict, (0, None, None))(pairs, correlation, 3)
        single = jax.vmap(spiked.one_signal_branches, (0, None, None))(pairs, correlation, 3)
        limits = {
            "weights": (both.weights, single.weights[..., 0]),
            "alignments": (both.alignments.max(axis=1), single.alignments[..., 0].max(axis=2)),
        }
        panels = [(name, spike) for name in limits for spike in (0, 1)]
        for ax, (name, spike) in zip(axes[row], panels, strict=True):
            for start, shift, color in ("random", -0.06, "C7"), ("truth", 0.06, "C0"):
                values = result[f"{start}_{name}"][rows, :, spike]
                values = np.where(result[f"{start}_converged"][rows], values, np.nan)
                weights = np.repeat(WEIGHTS + shift, result.n_replicates)
                ax.scatter(weights, values, 5, color, alpha=0.4, label=f"{start} start")
            one_signal = ax.plot(grid, limits[name][1], "C3--", linewidth=1)
            one_signal[0].set_label("one-signal limits")
            ax.plot(grid, limits[name][0][:, spike], "k", linewidth=1.2, label="two-signal limit")
            ax.set_title(f"{name[:-1]} {spike + 1}, correlation {correlation:g}", fontsize="medium")
            if name == "weights":
                ax.set_ylim(0, 10)
    axes[0, 0].legend()
    figure.supxlabel("true weight")
