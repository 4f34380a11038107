"""The titles and tables that the studies share."""

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from jaxtensor.montecarlo import Result

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


def format_title(subject: str, result: Result) -> str:
    """Fill `{size}` in the subject, and add the replicates, the seed and any lazy start."""
    sizes = " and ".join(map(str, dict.fromkeys(condition["size"] for condition in result.design)))
    lazy = "\nLazy noise: each fit starts at the truth" if result.design[0].get("lazy") else ""
    settings = f"{result.n_replicates} replicates each, seed {result.seed}"
    return f"{subject.format(size=sizes)} {settings}{lazy}"


def prepare_figure(figure: "Figure", size: tuple, subject: str, result: Result) -> None:
    """Set the figure's size, in inches, and its title."""
    figure.set_size_inches(size)
    figure.suptitle(format_title(subject, result))


def format_table(rows: Any) -> str:
    """Format rows of numbers, with a dash where there is none."""
    import pandas as pd

    return pd.DataFrame(rows).to_string(index=False, float_format="{:.3f}".format, na_rep="-")


def summarize_claims(result: Result, labels: dict[str, str]) -> "pd.DataFrame":
    """Return the summary rows of the outputs in `labels`, renamed, among the claims."""
    rows = result.summary(where="claim")
    rows = rows[rows["output"].isin(labels)]
    return rows.assign(output=rows["output"].map(labels))


def format_coverage(
    result: Result, rows: "pd.DataFrame", by: list[str], outputs: Iterable[str]
) -> str:
    """Format summary rows of coverage in percent: a line per condition, a column per output."""
    cells = [
        "-" if math.isnan(low) else f"{mean:.1f} [{low:.1f}, {high:.1f}]"
        for mean, low, high in 100 * rows[["mean", "low", "high"]].to_numpy()
    ]
    wide = rows.assign(cell=cells).pivot(index=by, columns="output", values="cell")[[*outputs]]
    if "claim" in result.values:
        wide["no claim"] = [f"{fraction:.1%}" for fraction in 1 - result["claim"].mean(axis=1)]
    wide["failed"] = result.failed.sum(axis=1)
    return wide.reset_index().to_string(index=False)


def format_claim_report(
    result: Result, subject: str, statements: dict[str, str], by: list[str], note: str
) -> str:
    """Return a titled table of each statement's coverage among claims, above `note`."""
    heading = "Coverage of 95% statements among claims, in percent [95% Monte Carlo interval]"
    table = format_coverage(result, summarize_claims(result, statements), by, statements.values())
    return "\n".join([format_title(subject, result), heading, "", table, "", note])
