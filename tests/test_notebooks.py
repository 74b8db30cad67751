"""Every notebook runs, and the saved result says what its prose claims."""

import re
import sys
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

NOTEBOOKS = Path(__file__).parents[1] / "notebooks"
PYTORCH = NOTEBOOKS / "06-pytorch.ipynb"  # runs under `make test-torch`
EXPECTED = {
    "06-pytorch": [r"h\.\{0-5\}\.attn", "distilgpt2: finished", r"Loss on the text: 4\.\d+ before, [0-3]\.\d+ after"],
    "01-quickstart": ["SIMULATED", r"\[hosts 0-3\] 16 devices; w sums to 4194304", r"Test accuracy: (8[5-9]|9\d)\."],
    "02-mistakes": [
        "different lines",
        "KeyError: 2",
        "different programs",
        r"min 9, max 9",
        r"\] (\d+) steps; w is \1\.0",
        "SIGSEGV",
    ],
    "04-training": [
        r"first: interrupted",
        r"\[hosts 0-1\] lowered the rate before step 2",
        r"300 of 300 steps[^\n]*\nloss [12]\.",
        r"kept: \[299\]",
    ],
    "05-planning": [
        r"line 26: hidden = ",
        "The smallest that fits is",
        r"v5e-8 .* no",
        r"Plan for v5p-128 \(4x4x4\): it fits",
    ],
    "03-seeing": [r"layers\[0-5\]\.experts", r"layers\[3\]\.attention has NaN on devices", "embedding is replicated"],
}


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("path", sorted(set(NOTEBOOKS.glob("*.ipynb")) - {PYTORCH}), ids=lambda path: path.stem)
def test_notebook(path, tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    monkeypatch.delenv("TPUNB_RUNS")
    notebook = nbformat.read(path, 4)
    assert not any(cell.get("outputs") for cell in notebook.cells), "commit notebooks without outputs"
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}, store_widget_state=False).execute()
    text = ""
    for cell in notebook.cells:
        outputs = cell.get("outputs", [])
        failed = any(output.output_type == "error" for output in outputs)
        assert failed == ("raises-exception" in cell.metadata.get("tags", [])), cell.source
        for output in outputs:
            text += output.get("text") or output.get("evalue") or output.get("data", {}).get("text/plain", "")
    for pattern in EXPECTED[path.stem]:
        assert re.search(pattern, text), pattern
