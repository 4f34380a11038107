"""The notebooks are stored executed and clean, and still run.

`python -m tests.docs.test_notebooks [PATH ...]` executes them again and stores their new outputs.
"""

import json
import re
import sys
from pathlib import Path

import pytest

NOTEBOOKS = sorted((Path(__file__).parents[2] / "notebooks").glob("*.ipynb"))
parametrize_notebooks = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def execute_notebook(path):
    import nbclient
    import nbformat

    notebook = nbformat.read(path, as_version=4)
    nbclient.execute(notebook, cwd=path.parent, record_timing=False, coalesce_streams=True)
    notebook.metadata.language_info = {"name": "python"}
    return notebook


def assert_clean(notebook):
    """Assert sequential execution, with an image, and no warning, progress bar, time or path."""
    cells = [cell for cell in notebook["cells"] if cell["cell_type"] == "code"]
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))
    assert not any(cell["metadata"] for cell in cells)
    assert set(notebook["metadata"]) == {"kernelspec", "language_info"}
    outputs = [output for cell in cells for output in cell["outputs"]]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    for output in outputs:
        assert output["output_type"] != "error"
        assert output.get("name") != "stderr", output["text"]
        text = "".join(output.get("text") or output["data"]["text/plain"])
        assert not re.search(r"(?<!\w)/\w+/|\d\d:\d\d| at 0x", text)


@parametrize_notebooks
def test_notebook_is_stored_executed_and_small(path):
    assert_clean(json.loads(path.read_text(encoding="utf-8")))
    assert path.stat().st_size < 500_000


@pytest.mark.notebooks
@parametrize_notebooks
def test_notebook_runs(path):
    assert_clean(execute_notebook(path))


if __name__ == "__main__":
    import nbformat

    for path in map(Path, sys.argv[1:] or NOTEBOOKS):
        nbformat.write(execute_notebook(path), path)
