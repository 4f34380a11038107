"""Tucker regression: the coverage of regions and intervals, which its paper does not simulate."""

import math
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxtensor import plot, random
from jaxtensor.core.canonical import align
from jaxtensor.core.formats import count_tucker_parameters
from jaxtensor.core.validation.options import as_integer
from jaxtensor.estimators.regression.fit import tucker_regression
from jaxtensor.inference.regression.infer import infer_regression
from jaxtensor.montecarlo import Result, build_design
from jaxtensor.studies import text

if TYPE_CHECKING:
    from matplotlib.figure import Figure

DEFAULT_SIZE, PAPER_SIZE, N_REPLICATES = 8, 15, 1000
RANK, SAMPLES_PER_PARAMETER, N_NEW = 2, 5, 8
CORRELATIONS = (0.0, 0.5)
# The smallest singular value, in units of 3 sigma sqrt(size / (samples - parameters)).
LEVELS = (1.5, 2.0, 3.0, 5.0)
SUBJECT = (
    f"Tucker regression: p = {{size}}, rank {(RANK,) * 3}, "
    f"{SAMPLES_PER_PARAMETER} samples per parameter,"
)
STATEMENTS = {
    "asymptotic": "region, Theorem 5",
    "calibrated": "region, calibrated",
    "loadings": "loadings",
    "entries": "entries",
    "response": "new responses",
}


def replicate(key: Array, size: int, correlation: float, level: float) -> dict[str, Array]:
    """Draw a truth and its samples, fit, and check each statement against the truth."""
    truth_key, data_key = jax.random.split(key)
    count = count_tucker_parameters((size,) * 3, (RANK,) * 3, intercept=True)
    n = SAMPLES_PER_PARAMETER * count
    truth = random.tucker(truth_key, (size,) * 3, RANK, level * 3 * math.sqrt(size / (n - count)))
    X, y = random.regression(data_key, truth, n + N_NEW, correlation=correlation)
    fit = tucker_regression(X[:n], y[:n], RANK)
    published = infer_regression(fit, noise="iid", method="asymptotic", check_residual=False)
    inference = infer_regression(fit, X[:n], y[:n], noise="iid", check_residual=False)
    aligned = align(truth, inference.model)
    return {
        "claim": inference.checks.passed,
        "failed": ~fit.info.converged,
        "asymptotic": published.subspace(0).contains(truth.factors[0]),
        "calibrated": inference.subspace(0).contains(truth.factors[0]),
        "loadings": jnp.mean(inference.loadings(0).contains(aligned.factors[0])),
        "entries": jnp.mean(inference.entries().contains(truth.to_tensor())),
        "response": jnp.mean(inference.predict(X[n:], new_response=True).contains(y[n:])),
    }


def design(size: int) -> list[dict[str, Any]]:
    """List size^3 covariates with independent and correlated entries, at each signal level."""
    size = as_integer(size, "size", RANK + 1)
    return build_design(size=[size], correlation=CORRELATIONS, level=LEVELS)


def report(result: Result) -> str:
    """Return the coverage table as text."""
    note = "Regions are for the first mode. A failed fit did not converge; it gives no claim."
    return text.format_claim_report(result, SUBJECT, STATEMENTS, ["correlation", "level"], note)


def draw(result: Result, figure: "Figure") -> None:
    """Draw coverage against the signal level, for each design."""
    text.prepare_figure(figure, (11, 4.5), SUBJECT, result)
    rows = text.summarize_claims(result, STATEMENTS)
    axes = figure.subplots(1, len(CORRELATIONS), sharey=True)
    for ax, correlation in zip(axes, CORRELATIONS, strict=True):
        plot.coverage(rows[rows["correlation"] == correlation], "level", ax=ax)
        title = f"neighbours correlated {correlation}" if correlation else "independent covariates"
        ax.set(title=title, xlabel="signal level", ylabel="coverage among claims", xticks=LEVELS)
