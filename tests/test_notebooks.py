"""The notebooks run from top to bottom on tiny models, and were saved with their outputs."""

import os
from pathlib import Path

import pytest

from tests.support.tiny import FIXTURES

nbformat, nbclient = pytest.importorskip("nbformat"), pytest.importorskip("nbclient")

ROOT = Path(__file__).parents[1]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
TINY = f"""
MODEL = {str(FIXTURES / "granite")!r}
FORMATS = ["fp8-block"]
CHECKPOINT = {str(FIXTURES / "m3")!r}
TOKEN_CHECKPOINT = {str(FIXTURES / "token-sparse/deepseek_v32")!r}
TOKENS, STEPS = 150, 1
CLEAN, ANSWER, CORRUPT, OTHER = "abc", "d", "xbc", "e"
"""
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def pictures(notebook):
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    return sum("image/png" in output.get("data", ()) for output in outputs)


@each_notebook
def test_it_was_saved_after_one_clean_run(path):
    notebook = nbformat.read(path, 4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    assert not any(output.output_type == "error" for cell in cells for output in cell.outputs)
    assert pictures(notebook)


@pytest.mark.slow
@each_notebook
def test_it_runs(path):
    notebook = nbformat.read(path, 4)
    saved = pictures(notebook)
    (parameters,) = (c for c in notebook.cells if "parameters" in c.metadata.get("tags", ()))
    parameters.source += TINY
    folders = os.pathsep.join(str(ROOT / name) for name in ("", "checkpoints", "models", "kernels"))
    client = nbclient.NotebookClient(
        notebook, timeout=600, resources={"metadata": {"path": path.parent}}
    )
    client.execute(env=os.environ | {"PYTHONPATH": folders})
    assert pictures(notebook) == saved
