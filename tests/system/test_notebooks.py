"""Every notebook runs, and the saved result says what its prose claims."""

import pytest

from tests.support.notebooks import NOTEBOOKS, check_notebook

pytestmark = pytest.mark.timeout(1200)
EXPECTED = {
    "01-quickstart": ["SIMULATED", r"\[hosts 0-3\] 16 devices; w sums to 4194304", r"Test accuracy: (8[5-9]|9\d)\."],
    "02-mistakes": [
        "different lines",
        "KeyError: 2",
        "different programs.*\n`learning_rate` is 0.1 on host 0 and 0.2 on hosts 1-3",
        r"`chosen`, .* is not the same array on all hosts: host\s0\shas\s`x`,\shosts\s1-3\shave\s`y`",
        "`lr` .* is 0.5 on host 0, 1.5 on host 1, 2.5 on host 2 and 3.5 on host 3",
        "(?s)`w` now differs between hosts.*%tpu w = new.*repaired: 64.0",
        "half of the loss: 800.0",
        "host 0: about to run true_divide",
        r"min 9, max 9",
        r"\] (\d+) steps; w is \1\.0",
        "w is as it was: True",
        r"(?s)`loss` is NaN at step \d.*NaNs are in w\..*%tpu_undo w",
        "w is finite again: True",
        "(?s)SIGSEGV.*The restart will bring back `w`.*Restored `w`.*and w is [1-9]",
    ],
    "04-training": [
        r"first: interrupted",
        r"\[hosts 0-1\] lowered the rate before step 2",
        r"300 of 300 steps[^\n]*\nloss [12]\.",
        r"kept: \[299\]",
    ],
    "05-planning": [
        r"line 27: hidden = ",
        "The smallest that fits is v6e-16",
        r"v5e-8 .* no",
        "The smallest v5e that would fit is a v5e-32",
        "The best mesh is data=32, model=1",
        r"Plan for v5p-128 \(4x4x4\): it fits",
    ],
    "03-seeing": [r"layers\[0-5\]\.experts", r"layers\[3\]\.attention has NaN on devices", "embedding is replicated"],
    "07-scripts": [
        r"train: finished[^\n]*\n[^\n]*150",
        r"train\.py[^\n]* in main",
        r"\[hosts 0-1\] lowered the rate to 0\.0003 after step \d+",
        r"'down': \(256, 4\)",
        "Fetched 2 files",
    ],
    "08-profiling": [
        r"Host 0 is late\..*time\.sleep\(0\.3\)",
        "The input starves the devices",
        r"reads a value back every step\..*latest = float\(loss\)",
        r"A step is now (1\.[5-9]|[2-9]|\d\d)[\d.]* times as fast",
        r"`batch` is now float32\[384,256\]",
    ],
}


# The PyTorch notebook runs under `make test-torch`.
@pytest.mark.parametrize("name", sorted({path.stem for path in NOTEBOOKS.glob("*.ipynb")} - {"06-pytorch"}))
def test_notebook(name, tmp_path, monkeypatch):
    check_notebook(name, EXPECTED[name], tmp_path, monkeypatch)


def test_the_short_form_of_the_training_notebook(tmp_path, monkeypatch):
    expected = [
        "first: interrupted",
        "lowered the rate before step",
        r"60 of 60 steps[^\n]*\nloss [23]\.",
        r"kept: \[59\]",
    ]
    check_notebook(
        "04-training", expected, tmp_path, monkeypatch, "INTERRUPT_AT, LOWER_AT, STEPS, LETTERS = 3, 40, 60, 8"
    )
