"""General CP: the coverage of regions and intervals for correlated components."""

from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxtensor import plot, random
from jaxtensor.core.canonical import align
from jaxtensor.core.formats import CP
from jaxtensor.core.validation.options import as_integer
from jaxtensor.estimators.cp.general import fit_cp
from jaxtensor.inference.common.cp_covariance import compute_vector_traces
from jaxtensor.inference.common.cp_information import factorize_information, invert_information
from jaxtensor.inference.cp.infer import infer_cp
from jaxtensor.inference.cp.result import CPInference
from jaxtensor.montecarlo import Result
from jaxtensor.studies import text

if TYPE_CHECKING:
    from matplotlib.figure import Figure

DEFAULT_SIZE, PAPER_SIZE, N_REPLICATES = 16, 40, 500
RATIOS = (2.0, 1.5, 1.0)
CONGRUENCES = (0.3, 0.7)
MARGINS = (1.5, 2.0, 3.0, 5.0)
SUBJECT = f"General CP: p = {{size}}, weights in the ratios {RATIOS},"
STATEMENTS = {
    "plain_regions": "regions, plain",
    "regions": "regions",
    "weights": "weights",
    "loadings": "loadings",
    "entries": "entries",
}


def scale_to_margin(truth: CP, margin: Array | float) -> CP:
    """Scale the weights to give the truth this `checks.margin`, for complete data and sigma 1."""
    covariance = invert_information(factorize_information(truth.factors))
    traces = compute_vector_traces(covariance, truth.factors)
    margins = truth.weights / jnp.sum(jnp.sqrt(traces), axis=0)
    return CP(truth.weights * margin / jnp.min(margins), truth.factors)


def measure_coverage(inference: CPInference, truth: CP) -> dict[str, Array]:
    """Return the fraction of each kind of 95% statement that covers the truth."""
    truth = align(truth, inference.model)
    regions, loadings = [], []
    for mode, factor in enumerate(truth.factors):
        loadings.append(inference.loadings(mode).contains(factor))
        by_component = [inference.vector(mode, k) for k in range(truth.rank)]
        stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *by_component)
        regions.append(jax.vmap(lambda region, u: region.contains(u))(stacked, factor.T))
    return {
        "regions": jnp.mean(jnp.stack(regions)),
        "weights": jnp.mean(inference.weights.contains(truth.weights)),
        "loadings": jnp.mean(jnp.concatenate(loadings)),
        "entries": jnp.mean(inference.entries().contains(truth.to_tensor())),
    }


def replicate(key: Array, size: int, congruence: float, margin: float) -> dict[str, Array]:
    """Draw a truth and its observation, fit, and check each statement against the truth."""
    truth_key, noise_key = jax.random.split(key)
    truth = random.cp(truth_key, (size,) * 3, len(RATIOS), RATIOS, congruence=congruence)
    truth = scale_to_margin(truth, margin)
    tensor = random.observe(noise_key, truth)
    fit = fit_cp(tensor, truth.rank)
    inference = infer_cp(fit, tensor, noise="iid", check_residual=False)
    plain = infer_cp(fit, noise="iid", method="asymptotic", check_residual=False)
    return measure_coverage(inference, truth) | {
        "plain_regions": measure_coverage(plain, truth)["regions"],
        "claim": inference.checks.passed,
        "failed": ~fit.info.converged,
    }


def design(size: int) -> list[dict[str, Any]]:
    """List size^3 tensors at each congruence and signal margin."""
    size = as_integer(size, "size", len(RATIOS) + 1)
    return [
        {"size": size, "congruence": congruence, "margin": margin}
        for congruence in CONGRUENCES
        for margin in MARGINS
    ]


def report(result: Result) -> str:
    """Return the coverage table as text."""
    note = "Plain regions use the inverse Gauss-Newton matrix. A failed fit did not converge."
    return text.format_claim_report(result, SUBJECT, STATEMENTS, ["congruence", "margin"], note)


def draw(result: Result, figure: "Figure") -> None:
    """Draw coverage against the signal margin, for each congruence."""
    text.prepare_figure(figure, (11, 4.5), SUBJECT, result)
    rows = text.summarize_claims(result, STATEMENTS)
    axes = figure.subplots(1, len(CONGRUENCES), sharey=True)
    for ax, congruence in zip(axes, CONGRUENCES, strict=True):
        plot.coverage(rows[rows["congruence"] == congruence], "margin", ax=ax)
        ax.set(title=f"congruence {congruence}", xlabel="signal margin", xticks=MARGINS)
        ax.set_ylabel("coverage among claims")
