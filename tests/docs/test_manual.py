"""What the manual names exists, as it is shown."""

import ast
import functools
import importlib
import inspect
import pkgutil
import re
import runpy
from pathlib import Path

import pytest

import jaxtensor as jt
from jaxtensor import studies

ROOT = Path(__file__).parents[2]
CLASSES = {
    name: value
    for module in pkgutil.walk_packages(jt.__path__, "jaxtensor.")
    for name, value in vars(importlib.import_module(module.name)).items()
    if inspect.isclass(value) and value.__module__ == module.name
}


def read(path):
    return (ROOT / path).read_text(encoding="utf-8")


def column(text, index):
    """Return one column of the bodies of all tables."""
    bodies = re.findall(r"^\|---.*\n((?:\|.*\n)+)", text, re.MULTILINE)
    return [line.split("|")[index + 1] for body in bodies for line in body.splitlines()]


def members(owner):
    annotated = (inspect.get_annotations(base) for base in getattr(owner, "__mro__", ()))
    return set(dir(owner)).union(*annotated)


PAPERS = read("docs/papers.md")


def test_api_reference_matches_docstrings():
    generator = runpy.run_path(str(ROOT / "docs" / "generate_api.py"))
    reference = generator["generate_reference"]()
    assert reference == read("docs/api.md"), "run python docs/generate_api.py"
    assert all(
        f"### `jt.{name}`" in reference for name in jt.__all__ if callable(getattr(jt, name))
    )


def test_every_numbered_result_of_the_papers_has_a_row():
    first, second = (",".join(column(part, 0)) for part in PAPERS.split("## Qi and Decurninge"))
    for rows, numbers in (
        (first, {"Algorithm": "123456", "Theorem": "12345678", "Figure": "123456"}),
        (second, {"Theorem": ["2.1", "4.2", "4.3", "4.7", "5.2", "J.1"], "Figure": "1234"}),
    ):
        for kind, expected in numbers.items():
            assert re.findall(rf"{kind} ([\w.]+)", rows) == list(expected)


@pytest.mark.parametrize("page", ["papers", "tensorly", "choosing"])
def test_named_functions_exist_and_take_the_arguments_shown(page):
    calls = re.findall(r"\bjt\.([\w.]*\w)(\([^()]*\))?", read(f"docs/{page}.md"))
    assert calls
    for path, arguments in calls:
        function = functools.reduce(getattr, path.split("."), jt)
        call = ast.parse(f"f{arguments or '()'}", mode="eval").body
        keywords = {keyword.arg: None for keyword in call.keywords}
        inspect.signature(function).bind_partial(*call.args, **keywords)


def test_the_papers_name_real_members_studies_and_tests():
    named = set(re.findall(r"`\.(\w+)", PAPERS))
    assert named <= set().union(*map(members, CLASSES.values()))
    published = set(studies.STUDIES) - {"limits", "general-cp"}
    assert set(re.findall(r"jaxtensor study ([\w-]+)", PAPERS)) == published
    for cell in column(PAPERS, 3):
        tests = re.findall(r"`([\w/]+)::(\w+)`( †)?", cell)
        assert tests or cell.strip() == "The same"
        for module, name, dagger in tests:
            source = read(f"tests/{module}.py")
            assert f"\ndef {name}(" in source
            decorators = source.partition(f"\ndef {name}(")[0].rpartition("\n\n")[2]
            assert ("@pytest.mark.extended" in decorators) == bool(dagger), name


def test_links_lead_to_files_and_headings():
    notebooks = sorted(ROOT.glob("notebooks/*.ipynb"))
    pages = sorted(ROOT.glob("docs/*.md"))
    for page in [ROOT / "README.md", *pages, *notebooks]:
        for link in re.findall(r"\]\(((?!http)[\w./#-]+)\)", read(page)):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            assert target.exists(), (page.name, link)
            if anchor:
                titles = re.findall(r"^#+ (.*)", read(target).lower(), re.MULTILINE)
                slugs = [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
                assert anchor in slugs, (page.name, link)
    for page in [*pages, *notebooks]:
        assert f"({page.relative_to(ROOT).as_posix()})" in read("README.md")
