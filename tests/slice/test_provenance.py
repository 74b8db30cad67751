"""What a run stores of itself, and what doesn't become a run."""

import importlib.metadata

import pytest

import tpunb
from tests.support.slices import write_files as write
from tpunb.client.runs import catalog

FIT = """
import argparse, tpunb, helper
parser = argparse.ArgumentParser(description="Fits.")
parser.add_argument("--turn", type=int, default=99)
parser.add_argument("--hf_token")
parser.add_argument("--config")
args = parser.parse_args()
for step in tpunb.steps(20):
    tpunb.report(loss=helper.SCALE * (step >= args.turn))
"""


@pytest.fixture(autouse=True)
def project(tpu, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TPUNB_RUNS", str(tmp_path / ".runs"))
    write(tmp_path, {"fit.py": FIT, "helper.py": "SCALE = 1\n", "a.yaml": "size: 1\n", "unrelated.py": "def ("})
    yield tmp_path
    tpu.sync(off=True)


def test_two_runs_of_a_script_tell_what_changed_and_where_they_part(tpu, project, capsys):
    one = tpu.run_script("fit.py", ["--config", "a.yaml", "--hf_token=hunter2"])
    write(project, {"helper.py": "SCALE = 2\n"})
    other = tpu.run_script("fit.py", ["--config", "a.yaml", "--hf_token=hunter2", "--turn", 17], stop_on_nan=True)
    was, found = one.provenance, one.compare(other)
    assert was.source == {"fit.py": FIT, "a.yaml": "size: 1\n", "helper.py": "SCALE = 1\n"}
    assert was.packages["jax"] == importlib.metadata.version("jax") and was.environment["JAX_PLATFORMS"] == "cpu"
    assert found.first_step == 17 and [change.name for change in found.changes] == [
        "--turn",
        "--stop-on-nan",
        "helper.py",
        "What is hidden may differ: --hf_token.",
    ]
    assert "--turn 17 --stop-on-nan" in catalog.compare([]).text() and "a.yaml" not in catalog.compare([]).text()
    assert "hunter2" not in one.path.read_text() and "What this run was" in one.dashboard().html()
    assert capsys.readouterr().err.count("unrelated.py has a syntax error") == 1


def test_a_cell_and_a_function_have_what_they_take_from_elsewhere(tpu):
    tpu.sync(".")
    tpu.run("import tpunb, helper\ndef loss_at(step): return rate * helper.SCALE")
    runs = []
    for rate in (1, 2):
        tpu.run(f"rate = {rate}")
        runs.append(tpu.train("for step in tpunb.steps(2): tpunb.report(loss=loss_at(step))"))
    assert list(runs[0].provenance.source) == ["cell", "def loss_at", "helper.py"]
    assert list(map(repr, runs[0].compare(runs[1]).changes)) == ["variable rate: 1 → 2"]
    assert "rate=2" in catalog.compare([]).text()

    def loop(config):
        tpunb.report(loss=config["lr"] * rate)

    was = tpu.train(loop, {"lr": 0.5, "api_key": "hunter2"}).provenance
    assert (was.flags, was.variables) == ({"config.lr": "0.5", "config.api_key": "[hidden]"}, {"loop.rate": "2"})
    assert "tpunb.report(loss=config" in next(iter(was.source.values()))


def test_help_and_a_missing_script_leave_no_run(tpu, capsys):
    assert tpu.run_script("fit.py", ["--help"], background=True).state == "finished"
    for target, is_module in (("missing.py", False), ("json.missing", True)):
        with pytest.raises(tpunb.RemoteError, match=f"no (module )?{target}"):
            tpu.run_script(target, module=is_module, background=True)
    shown = "".join(capsys.readouterr())
    assert "Fits." in shown and "finished" not in shown and not tpunb.runs()


def test_a_misplaced_flag_gets_a_hint_and_a_broken_import_a_warning_each_time(tpu, project, capsys):
    with pytest.raises(tpunb.RemoteError, match="fit.py doesn't take --background.*before it"):
        tpu.run_script("fit.py", ["--background"])
    write(project, {"helper.py": "def ("})
    for _ in range(2):
        with pytest.raises(tpunb.RemoteError, match="SystemExit|SyntaxError"):
            tpu.run_script("fit.py", ["--wrong"])
        assert capsys.readouterr().err.count("helper.py has a syntax error") == 1
