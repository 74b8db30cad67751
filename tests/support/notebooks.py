"""Runs the example notebooks, as Run All does."""

import re
import sys
from pathlib import Path

import nbformat
from nbclient import NotebookClient

from tests.support import REPOSITORY

NOTEBOOKS = REPOSITORY / "notebooks"


def check_notebook(name, expected, directory, monkeypatch, parameters=""):
    """Asserts that only cells tagged to fail do, and that the saved text matches each of the `expected` patterns.

    `parameters` is code that runs after the cell with that tag.
    """
    monkeypatch.setenv("RAY_TMPDIR", str(directory))
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    monkeypatch.delenv("TPUNB_RUNS")
    notebook = nbformat.read(NOTEBOOKS / f"{name}.ipynb", 4)
    assert not any(cell.get("outputs") for cell in notebook.cells), "commit notebooks without outputs"
    if parameters:
        (cell,) = [cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", [])]
        cell.source += f"\n{parameters}"
    NotebookClient(notebook, resources={"metadata": {"path": directory}}, store_widget_state=False).execute()
    text = ""
    for cell in notebook.cells:
        outputs = cell.get("outputs", [])
        failed = any(output.output_type == "error" for output in outputs)
        assert failed == ("raises-exception" in cell.metadata.get("tags", [])), cell.source
        for output in outputs:
            text += output.get("text") or output.get("evalue") or output.get("data", {}).get("text/plain", "")
    for pattern in expected:
        assert re.search(pattern, text), f"{pattern}\n{text}"
    assert "thread died" not in text and "Warning: The thread" not in text
