"""Copying files from the hosts."""

import os

import numpy as np
import pytest

import tpunb

FILES = """
import pathlib, shutil
shutil.rmtree("out", ignore_errors=True); os.makedirs("out/deep")
pathlib.Path("out/same.txt").write_text("same"); pathlib.Path("out/deep/empty").touch()
pathlib.Path("out/log.txt").write_text(f"half {host // 2}")
if host == 3: pathlib.Path("out/only.txt").write_text("only"); os.mkfifo("out/pipe"); os.symlink("/etc", "out/link")
"""


@pytest.fixture(autouse=True)
def files(tpu, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tpu.run(FILES)


def contents(directory):
    return {str(path.relative_to(directory)): path.read_text() for path in directory.rglob("[!.]*") if path.is_file()}


def test_a_folder_comes_back_with_every_version_of_its_files(tpu, tmp_path, capsys):
    paths = tpu.fetch("out")
    expected = {
        "same.txt": "same",
        "deep/empty": "",
        "log.host-0.txt": "half 0",
        "log.host-2.txt": "half 1",
        "only.txt": "only",
    }
    assert contents(tmp_path / "out") == expected and paths == sorted(tmp_path / "out" / name for name in expected)
    assert "out/link and " in capsys.readouterr().out and os.listdir(tmp_path) == ["out"]
    tpu.fetch("out/log.txt", "one/", hosts="2-3")
    assert contents(tmp_path / "one") == {"log.txt": "half 1"}


def test_a_local_file_is_replaced_only_when_asked(tpu, tmp_path):
    tpu.fetch("out", hosts=0)
    tpu.fetch("out", hosts=0)  # equal files are no conflict
    (tmp_path / "out/same.txt").write_text("mine")
    with pytest.raises(tpunb.TpunbError, match="already has out/same.txt.*Nothing was written.*--overwrite"):
        tpu.fetch("out")
    assert contents(tmp_path / "out") == {"same.txt": "mine", "deep/empty": "", "log.txt": "half 0"}
    tpu.fetch("out/same.txt", "out", overwrite=True)
    assert (tmp_path / "out/same.txt").read_text() == "same"


def test_nothing_is_written_through_a_link_that_leads_out(tpu, tmp_path):
    os.makedirs("out"), os.makedirs("outside"), os.symlink("../outside", "out/deep")
    with pytest.raises(tpunb.TpunbError, match="leads out of"):
        tpu.fetch("out")
    assert contents(tmp_path) == {}


@pytest.mark.parametrize(
    ("path", "message"),
    [("missing", "No host has missing"), ("gs://bucket/a", "not a path on the hosts"), ("out/..", "no name")],
)
def test_bad_paths(tpu, path, message):
    with pytest.raises(tpunb.TpunbError, match=message):
        tpu.fetch(path)


def test_a_large_file_comes_whole_while_a_run_is_busy(tpu):
    tpu.run("np.save('out/big.npy', np.arange(5_000_000))", hosts=1)
    run = tpu.train("while True: time.sleep(0.01)", background=True)
    try:
        np.testing.assert_array_equal(np.load(*tpu.fetch("out/big.npy")), np.arange(5_000_000))
    finally:
        run.stop()


def test_a_fetched_folder_is_not_synced_back(tpu, capsys):
    tpu.fetch("out", "results")
    tpu.sync()
    tpu.sync(off=True)
    assert "results: fetched from the hosts" in capsys.readouterr().out
    assert tpu.eval("os.path.exists('results')") == [False] * 4
