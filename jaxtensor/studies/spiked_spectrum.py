"""The spectrum of flat(T) on pure noise: Figure 1 of Qi and Decurninge, with both limiting laws."""

from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxtensor import random, spiked
from jaxtensor.core.validation.options import as_integer
from jaxtensor.montecarlo import Result
from jaxtensor.studies.text import format_table, format_title, prepare_figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure

DEFAULT_SIZE, PAPER_SIZE, N_REPLICATES = 100, 200, 100
# (second weight over the first, overlap): the paper's setting, then one where the laws differ more.
SETTINGS = (0.4, 0.5), (-1.0, 0.7)
BINS = np.linspace(-1.2, 1.2, 61)
LAWS = {"calibrated": "corrected", "asymptotic": "published"}
SUBJECT = "Spectrum of flat(T): N = {size},"


def replicate(key: Array, size: int, order: int, ratio: float, overlap: float) -> dict[str, Array]:
    """Return the spectrum at two vectors that are independent of the noise."""
    model_key, noise_key = jax.random.split(key)
    model = random.spikes(model_key, size, [1.0, ratio], overlap, order)
    zero_model = model._replace(weights=0 * model.weights)
    noise = random.observe(noise_key, zero_model, size**-0.5, symmetric=True, packed=True)
    eigenvalues = spiked.flat_spectrum(noise, model)
    return {
        "density": jnp.histogram(eigenvalues, BINS)[0] / (len(eigenvalues) * np.diff(BINS)),
        "second_moment": jnp.mean(eigenvalues**2),
        "edge": (eigenvalues[-1] - eigenvalues[0]) / 2,
    }


def design(size: int) -> list[dict[str, Any]]:
    """List order 3 at this size, and order 4 at half of it."""
    size = as_integer(size, "size", 4)
    return [
        {"size": dimension, "order": order, "ratio": ratio, "overlap": overlap}
        for order, dimension in ((3, size), (4, size // 2))
        for ratio, overlap in SETTINGS
    ]


def report(result: Result) -> str:
    """Return the measured second moments and extreme eigenvalues beside both laws."""
    rows = []
    for row in result.summary().query("output in ('second_moment', 'edge')").to_dict("records"):
        limit = getattr(spiked, row["output"])
        fit = [1, row["ratio"]], row["overlap"], row["order"]
        labels = {name: row[name] for name in ("output", "order", "ratio", "overlap")}
        laws = {label: float(limit(*fit, method=method)) for method, label in LAWS.items()}
        rows.append(labels | {"measured": row["mean"], "mc_error": row["mc_error"]} | laws)
    rows.sort(key=lambda row: row["output"])
    return f"{format_title(SUBJECT, result)}\n{format_table(rows)}"


def draw(result: Result, figure: "Figure") -> None:
    """Draw the mean histograms under both laws."""
    prepare_figure(figure, (10, 6.5), SUBJECT, result)
    grid, axes = np.linspace(BINS[0], BINS[-1], 400), figure.subplots(2, 2, sharex=True)
    for ax, condition, density in zip(axes.flat, result.design, result["density"], strict=True):
        order, ratio, overlap = (condition[name] for name in ("order", "ratio", "overlap"))
        ax.stairs(density.mean(axis=0), BINS, fill=True, alpha=0.4, label="simulated")
        for (method, label), style in zip(LAWS.items(), ("k-", "C3--"), strict=True):
            law = spiked.limit_density(grid, [1, ratio], overlap, order, method=method)
            ax.plot(grid, law, style, linewidth=1.2, label=label)
        ax.set_title(f"order {order}, weights (1, {ratio:g}), overlap {overlap:g}")
    axes[0, 0].legend()
    figure.supxlabel("eigenvalue")
    figure.supylabel("density")
