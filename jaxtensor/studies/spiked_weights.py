"""Bias-corrected weights and correlation: Figure 4 of Qi and Decurninge, with coverage."""

from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxtensor import spiked
from jaxtensor.core.kernels import matmul
from jaxtensor.core.validation.options import as_integer
from jaxtensor.estimators.symmetric.fit import symmetric_cp
from jaxtensor.inference.spikes.infer import infer_spikes
from jaxtensor.montecarlo import Result
from jaxtensor.studies import sampling
from jaxtensor.studies.text import format_table, format_title, prepare_figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure

DEFAULT_SIZE, PAPER_SIZE, N_REPLICATES = 100, 150, 1000
CORRELATION = 0.7
WEIGHTS = np.outer([2.0, 2.5, 3.0, 4.0, 5.0, 6.0], [2, 1])
SUBJECT = f"Corrected weights at correlation {CORRELATION}: N = {{size}},"


def replicate(key: Array, lazy: bool = False, **setting: Any) -> dict[str, Array]:
    """Fit from the spectral start or, if lazy, from the truth, and correct the weights."""
    if lazy:
        truth, fit = sampling.fit_lazy_spikes(key, **setting)
    else:
        truth, tensor = sampling.draw_spikes(key, **setting)
        fit = symmetric_cp(tensor, truth.rank)
    inference = infer_spikes(fit, check_residual=False)

    # Give the truth the fit's order and signs.
    alignments = matmul(truth.factors[0].T, fit.model.factors[0])
    match = jnp.argmax(jnp.abs(alignments), axis=0)
    signs = jnp.sign(alignments[match, jnp.arange(truth.rank)])
    weights = truth.weights[match] * signs ** len(truth.factors)
    vectors = truth.factors[0][:, match] * signs
    correlations, pairs = matmul(vectors.T, vectors), np.triu_indices(truth.rank, 1)

    def compute_errors(estimates: Any) -> Array:
        """Return the errors of the weights' sizes, then of the correlations' sizes."""
        sizes = jnp.abs(estimates[0]) - jnp.abs(weights)
        return jnp.append(sizes, ((estimates[1] - correlations) * jnp.outer(signs, signs))[pairs])

    claim, corrected = inference.checks.passed, (inference.weights, inference.correlations)
    return {
        "claim": claim,
        "failed": ~fit.info.converged,
        "raw_error": compute_errors(inference.fitted),
        # Without a claim the estimates are NaN, which would mark the replicate as failed.
        "error": jnp.where(
            claim, compute_errors([estimate.value for estimate in corrected]), jnp.inf
        ),
        "weight_covers": inference.weights.contains(weights),
        "correlation_covers": inference.correlations.contains(correlations)[pairs],
    }


def design(size: int) -> list[dict[str, Any]]:
    """List two spikes, the first twice as strong as the second."""
    size = as_integer(size, "size", 2)
    return [{"size": size, "weights": weights, "correlation": CORRELATION} for weights in WEIGHTS]


def report(result: Result) -> str:
    """Return the bias before and after correction, and the coverage, among claims."""
    raw, corrected = _summarize_claims(result, "raw_error"), _summarize_claims(result, "error")
    coverage = np.hstack(
        [_summarize_claims(result, f"{n}_covers")[0] for n in ("weight", "correlation")]
    )
    rows = [
        {
            "weights": "{:g}, {:g}".format(*weights),
            "parameter": parameter,
            "raw bias": raw[0][index, k],
            "corrected bias": corrected[0][index, k],
            "mc_error": corrected[1][index, k],
            "95% coverage": coverage[index, k],
            "no claim": 1 - result["claim"][index].mean(),
            "failed": result.failed[index].sum(),
        }
        for index, weights in enumerate(WEIGHTS)
        for k, parameter in enumerate(("weight 1", "weight 2", "correlation"))
    ]
    return f"{format_title(SUBJECT, result)}\n{format_table(rows)}"


def draw(result: Result, figure: "Figure") -> None:
    """Draw each parameter's bias before and after correction, under the raw fit's limit."""
    prepare_figure(figure, (12, 4), SUBJECT, result)
    grid = np.outer(np.linspace(1.85, 6.2, 100), [2, 1])
    limits = jax.vmap(spiked.predict, (0, None, None))(grid, CORRELATION, 3)
    predicted = np.column_stack([limits.weights - grid, limits.overlaps[:, 0, 1] - CORRELATION])
    axes = figure.subplots(1, 3)
    for k, name in enumerate(("weight 1", "weight 2", "correlation")):
        axes[k].axhline(0, color="black", linewidth=1, linestyle="--")
        axes[k].plot(grid[:, 1], predicted[:, k], "C3", linewidth=1, label="limit of the raw fit")
        for output, label, style in ("raw_error", "raw", "C3s"), ("error", "corrected", "C0o"):
            mean, error = _summarize_claims(result, output)
            axes[k].errorbar(WEIGHTS[:, 1], mean[:, k], 2 * error[:, k], fmt=style, label=label)
        axes[k].set(title=f"bias of {name}", xlabel="second true weight")
    axes[1].legend()


def _summarize_claims(result: Result, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Return an output's means and Monte Carlo errors, of shape (condition, entry)."""
    summary = result.summary(where="claim")
    rows = summary[summary["output"].str.startswith(f"{name}[")]
    means, errors = rows[["mean", "mc_error"]].to_numpy().T.reshape(2, len(result.design), -1)
    return means, errors
