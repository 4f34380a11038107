"""The result of `infer_spikes`."""

import itertools

import numpy as np
from jax import Array

from jaxtensor.core.pytree import pytree_dataclass, static_field
from jaxtensor.inference.common.estimate import Estimate
from jaxtensor.inference.common.result import Summary
from jaxtensor.inference.spikes.diagnostics import SpikeChecks
from jaxtensor.spiked.correction import rank_two_solutions
from jaxtensor.spiked.equations import Theory, Truth


@pytree_dataclass
class SpikeInference:
    """Bias-corrected estimates for a symmetric fit, spike by spike in the fit's order and signs.

    Without a claim, the estimates are NaN and their intervals infinite.

    Attributes
    ----------
    weights
        The true weights, in the data's units.
    correlations
        The matrix of inner products of the true vectors.
    alignments
        The inner products of true vectors, by row, with fitted ones, by column.
    sigma
        The noise level, as in `random.observe(..., sigma, symmetric=True)`.
    unit
        sigma sqrt(N): the unit of weight in `jt.spiked`.
    fitted
        The fit's own weights, and the inner products of its vectors.
    """

    weights: Estimate
    correlations: Estimate
    alignments: Array
    sigma: Array
    unit: Array
    fitted: Truth
    checks: SpikeChecks
    theory: Theory = static_field()

    @property
    def method(self) -> str:
        """Which equations gave the estimates."""
        return "asymptotic" if self.theory.published else "calibrated"

    def rank_two_solutions(self) -> list[Truth]:
        """Return all polynomial solutions in the data's units; the first should match these.

        Returns
        -------
        list of Truth
            Each has `weights`, of shape (2,), and `correlations`.
        """
        weights, overlaps = self.fitted
        unit, order = float(self.unit), self.theory.order
        solutions = rank_two_solutions(weights / unit, overlaps, order, method=self.method)
        return [truth._replace(weights=truth.weights * unit) for truth in solutions]

    def summary(self, confidence_level: float = 0.95) -> Summary:
        """Describe the inference: failed checks first, then each estimate beside the raw fit.

        Parameters
        ----------
        confidence_level : float
            The coverage probability, between 0 and 1.

        Returns
        -------
        Summary
            The heading lines and the table.
        """
        spikes, rows = range(len(self.alignments)), []
        for name, estimate, fitted, entries in (
            ("weight", self.weights, self.fitted[0], itertools.product(spikes)),
            ("correlation", self.correlations, self.fitted[1], itertools.combinations(spikes, 2)),
        ):
            interval = estimate.confidence_interval(confidence_level)._asdict()
            columns = {"fitted": fitted, "value": estimate.value}
            columns |= {"standard_error": estimate.standard_error, **interval}
            for entry in entries:
                numbers = {
                    label: np.asarray(column)[entry].item() for label, column in columns.items()
                }
                rows.append({"parameter": f"{name}{list(entry)}", **numbers})
        heading = [
            *self.checks.format_summary_lines(self.method),
            f"Symmetric spikes of order {self.theory.order}, {self.method} method",
            f"sigma = {self.sigma:.4g}; {100 * confidence_level:g}% intervals:",
        ]
        return Summary(heading, rows)

    def __repr__(self) -> str:
        rank = self.alignments.shape[-1]
        return f"SpikeInference(rank={rank}, {self.method}, {self.checks!r})"
