"""Write docs/api.md from the docstrings: python docs/generate_api.py"""

import argparse
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jaxtensor as jt
from jaxtensor import cli, studies
from jaxtensor.core.fit import Objective
from jaxtensor.core.regression_fit import RegressionFit
from jaxtensor.core.status import Info
from jaxtensor.estimators.preprocessing import Standardization
from jaxtensor.estimators.rank.cross_validation import RankScores
from jaxtensor.estimators.regression.cross_validation import RegressionScores
from jaxtensor.estimators.scores import Scores
from jaxtensor.inference.common.assumptions import AssumptionTest
from jaxtensor.inference.common.checks import Checks
from jaxtensor.inference.common.estimate import Estimate
from jaxtensor.inference.common.regions import JointRegion, Region
from jaxtensor.inference.common.result import Summary
from jaxtensor.inference.cp.result import CPInference
from jaxtensor.inference.regression.result import RegressionInference
from jaxtensor.inference.slices.result import SliceCPInference, SliceTuckerInference
from jaxtensor.inference.spikes.infer import SpikeInference
from jaxtensor.inference.tucker.result import TuckerInference

PATH = Path(__file__).with_name("api.md")
MODULES = {
    "jt": jt,
    **{f"jt.{name}": getattr(jt, name) for name in ("random", "spiked", "plot", "montecarlo")},
    "jaxtensor.studies": studies,
}
RESULT_TYPES = [
    Info,
    Objective,
    RegressionFit,
    RankScores,
    RegressionScores,
    Standardization,
    Scores,
    TuckerInference,
    CPInference,
    SliceTuckerInference,
    SliceCPInference,
    RegressionInference,
    SpikeInference,
    Region,
    JointRegion,
    Estimate,
    Checks,
    AssumptionTest,
    Summary,
]
INTERNAL_MEMBERS = {
    "units",
    "unpack_rows",
    "compute_mttkrp",
    "compute_slices",
    "project",
    "compute_residual_norm",
    "describe_rejection",
    "headlines",
}
INTRODUCTION = """\
# API reference

`python docs/generate_api.py` writes this page from the docstrings. `jt` is `jaxtensor`. Modes count
from 0, and a mode can also be given by its xarray name.
"""
_SECTION = re.compile(r"^(\w[\w ]*)\n-{3,}\n", re.MULTILINE)
_ENTRY = re.compile(r"^(\S.*)\n?((?: +.*\n?)*)", re.MULTILINE)


def format_signature(function: Any) -> str:
    """Return the parameter list, without annotations and with defaults by name."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for name, parameter in inspect.signature(function).parameters.items()
        if name != "self"
    ]
    text = str(inspect.Signature(parameters)).replace("'", '"')
    return re.sub(r'<(?:function|class) "?(\w+)[^>]*>', r"\1", text)


def format_table(title: str, rows: list[tuple[str, str]]) -> Iterator[str]:
    """Yield a table of names and descriptions, unless it is empty."""
    lines = [f"| `{name}` | {' '.join(text.split())} |" for name, text in rows]
    if lines:
        yield "\n".join([f"| {title} | Description |", "|---|---|", *lines])


def parse_docstring(value: Any) -> tuple[str, dict[str, list[tuple[str, str]]]]:
    """Return the text of a numpydoc docstring, and the entries of each of its sections."""
    text, *parts = _SECTION.split(inspect.cleandoc(value.__doc__ or "").replace("|", "\\|"))
    return text.strip(), dict(zip(parts[::2], map(_ENTRY.findall, parts[1::2]), strict=True))


def describe_function(name: str, function: Any, level: str = "###") -> Iterator[str]:
    """Yield the paragraphs for one function."""
    text, sections = parse_docstring(function)
    yield from (f"{level} `{name}`", f"`{name}{format_signature(function)}`", text)
    for title, rows in sections.items():
        if title == "Examples":
            yield "\n".join(["```pycon", *(line for line, _ in rows), "```"])
        else:
            yield from format_table(title, rows)


def describe_class(name: str, cls: type) -> Iterator[str]:
    """Yield the paragraphs for a class: its attributes, inherited too, and then its methods."""
    yield from (f"### `{name}`", parse_docstring(cls)[0])
    bases = [base for base in cls.__mro__[::-1] if base.__module__.startswith("jaxtensor")]
    rows = [row for base in bases for row in parse_docstring(base)[1].get("Attributes", [])]
    members = {
        key: value
        for base in bases
        for key, value in vars(base).items()
        if key[0] != "_" and key not in INTERNAL_MEMBERS
    }
    rows += [
        (key, parse_docstring(value)[0])
        for key, value in members.items()
        if isinstance(value, property)
    ]
    yield from format_table("Attributes", rows)
    for key, value in members.items():
        if callable(value) and not isinstance(value, cls):
            yield from describe_function(f"{name}.{key}", value, "####")


def describe_command() -> Iterator[str]:
    """Yield the options of `jaxtensor study`."""
    parser = argparse.ArgumentParser(add_help=False)
    cli.add_study_arguments(parser)
    rows = [(" ".join(a.option_strings) or "NAME", a.help or "") for a in parser._actions]
    yield from ("## Command line", "`jaxtensor study NAME [OPTIONS]`")
    yield from format_table("Argument", rows)


def generate_reference() -> str:
    """Return the whole page."""
    paragraphs, described = [INTRODUCTION.strip()], set()
    for prefix, module in MODULES.items():
        paragraphs.append(f"## `{prefix}`")
        for key in module.__all__:
            name, value = f"{prefix}.{key}", getattr(module, key)
            if callable(value) and value not in described:
                described.add(value)
                describe = describe_class if inspect.isclass(value) else describe_function
                paragraphs += describe(name, value)
    paragraphs.append("## Result types")
    for cls in RESULT_TYPES:
        paragraphs += describe_class(cls.__name__, cls)
    return "\n\n".join(filter(None, [*paragraphs, *describe_command()])) + "\n"


if __name__ == "__main__":
    PATH.write_text(generate_reference(), encoding="utf-8")
