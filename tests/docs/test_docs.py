"""The Python examples in the manual run."""

import re
from pathlib import Path

import pytest

pytestmark = pytest.mark.integration

ROOT = Path(__file__).parents[2]
EXAMPLES = {
    page.name: blocks
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (blocks := re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL))
}


@pytest.mark.parametrize("page", EXAMPLES)
def test_examples_run_and_print(page, capsys):
    code = "\n".join(EXAMPLES[page])
    if "tensorly" in code:
        pytest.importorskip("tensorly")
    exec(compile(code, page, "exec"), {})
    assert capsys.readouterr().out
