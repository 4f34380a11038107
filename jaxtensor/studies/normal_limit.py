"""Tables and figures for the studies of a statistic with a standard normal limit.

A method named `m` has the outputs `m_pvalue`, the normal tail beyond its statistic, and `m_covers`.
The calibrated method also has `claim`: whether its checks passed.
"""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
from jax import Array

from jaxtensor import plot
from jaxtensor.inference.common.regions import Region
from jaxtensor.montecarlo import Result
from jaxtensor.studies import text

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

NOTE = "Calibrated coverage is among claims. A failed fit did not converge."
_COLORS = {"true": "tab:blue", "plug_in": "tab:orange", "calibrated": "tab:green"}


def evaluate_region(name: str, region: Region, truth: Array) -> dict[str, Array]:
    """Return the outputs of a method that gives a region."""
    return {f"{name}_pvalue": region.test(truth).pvalue, f"{name}_covers": region.contains(truth)}


def compute_normal_scores(result: Result, name: str, condition: int) -> np.ndarray:
    """Return a method's statistics as normal scores; the calibrated ones among claims."""
    from scipy.special import ndtri

    values = -ndtri(result[f"{name}_pvalue"][condition].astype(np.float64))
    return values[result["claim"][condition]] if name == "calibrated" else values


@dataclasses.dataclass(frozen=True)
class Display:
    """One study's tables and figure.

    `subject` starts the title, `error` says what the statistic measures, and `methods` maps each
    method's name to its label.
    """

    subject: str
    error: str
    methods: Mapping[str, str]

    def summarize_coverage(self, result: Result, suffix: str = "covers") -> "pd.DataFrame":
        """Return summary rows for each method's coverage; the calibrated one among its claims."""
        import pandas as pd

        parts = []
        for name, label in self.methods.items():
            rows = result.summary(where="claim" if name == "calibrated" else None)
            parts.append(rows[rows["output"] == f"{name}_{suffix}"].assign(output=label))
        return pd.concat(parts, ignore_index=True)

    def format_coverage(self, result: Result, suffix: str = "covers") -> str:
        """Return coverage in percent, with its 95% Wilson interval."""
        rows = self.summarize_coverage(result, suffix)
        return text.format_coverage(result, rows, ["exponent"], self.methods.values())

    def report(self, result: Result) -> str:
        """Return the statistics' moments, and the coverage."""

        def format_moments(name: str, condition: int) -> str:
            values = compute_normal_scores(result, name, condition)
            values = values[np.isfinite(values)]
            return f"{values.mean():.2f} ({values.std():.2f})" if len(values) else "-"

        table = text.format_table(
            {"exponent": condition["exponent"]}
            | {label: format_moments(name, index) for name, label in self.methods.items()}
            for index, condition in enumerate(result.design)
        )
        parts = [
            text.format_title(self.subject, result),
            f"Mean (standard deviation) of the finite normal scores\n{table}",
            f"Coverage at 95%, in percent [95% Wilson interval]\n{self.format_coverage(result)}",
        ]
        return "\n\n".join([*parts, NOTE] if "calibrated" in self.methods else parts)

    def draw(self, result: Result, figure: "Figure") -> None:
        """Draw each method's statistic against the normal density, and the coverage."""
        exponents = [condition["exponent"] for condition in result.design]
        text.prepare_figure(figure, (13, 1.4 + 1.7 * len(self.methods)), self.subject, result)
        left, right = figure.subfigures(1, 2, width_ratios=(2.4, 1), squeeze=False)[0]
        axes = left.subplots(len(self.methods), len(exponents), sharex=True, sharey=True)
        for row, (name, label) in enumerate(self.methods.items()):
            axes[row, 0].set_ylabel(label)
            for column, exponent in enumerate(exponents):
                values = compute_normal_scores(result, name, column)
                plot.normal_histogram(values, ax=axes[row, column], color=_COLORS[name])
                axes[0, column].set_title(rf"$\lambda_{{\min}} = p^{{{exponent:.2f}}}$")
        left.supxlabel(f"normal score of {self.error}", fontsize="medium")
        ax = right.subplots()
        ax.set_prop_cycle(color=[_COLORS[name] for name in self.methods])
        plot.coverage(self.summarize_coverage(result), "exponent", ax=ax)
        ax.set(title="Coverage at 95%", xticks=exponents)
