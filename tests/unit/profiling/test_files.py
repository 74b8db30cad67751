"""Finding traces in a directory, and refusing what is not one."""

import gzip
import random
import shutil
import subprocess
import sys

import pytest

import tpunb
from tests.support.traces import STARTED_NS, Host, save_session, steady
from tpunb import TpunbError
from tpunb.profiling.reading.files import find_session
from tpunb.profiling.reading.schema import MESSAGES


def test_reading_needs_neither_jax_nor_ray(tmp_path):
    code = (
        "import sys, tpunb; tpunb.read_profile(sys.argv[1]).html(); print({'jax', 'jaxlib', 'ray'} & set(sys.modules))"
    )
    done = subprocess.run(
        [sys.executable, "-c", code, save_session(tmp_path, [steady()])], capture_output=True, text=True
    )
    assert done.stdout == "set()\n", done.stderr


def test_the_newest_session_is_opened_though_its_hosts_stopped_in_different_seconds(tmp_path):
    logs = tmp_path / "run" / "tensorboard"
    save_session(logs, [steady(steps=2)] * 3, "2026_01_01_12_00_00")
    for second, host in ((20, 10), (21, 9)):
        directory = logs / "plugins" / "profile" / f"2026_01_01_12_00_{second}"
        steady(steps=4).save(directory / f"vm-w-{host}.xplane.pb")
        steady(steps=3).save(directory / f"vm-w-{host}.trace.json.gz")
    steady(steps=4).save(directory / "vm-w-0.xplane.pb")
    (directory / "._vm-w-0.xplane.pb").write_bytes(b"what macOS adds to an archive")
    profile = tpunb.read_profile(tmp_path)
    assert len(profile.steps) == 4 and "newest session" in repr(profile)
    assert all(name in repr(profile) for name in ("host 0 (vm-w-0)", "host 1 (vm-w-9)", "host 2 (vm-w-10)"))
    assert len(tpunb.read_profile(logs / "plugins" / "profile" / "2026_01_01_12_00_00").steps) == 2


def test_the_processes_of_a_saved_profile_come_in_the_order_of_their_ranks(tmp_path):
    names = ["host-0", "host-0-rank-1", "host-0-rank-2", "host-0-rank-10", "host-1-rank-11"]
    files = [steady().save(tmp_path / f"{name}.xplane.pb") for name in names]
    assert find_session(tmp_path).files == files


def test_hosts_of_one_name_in_directories_of_their_own(tmp_path):
    for name, started_ns in (("a", STARTED_NS), ("b", STARTED_NS + 10**6)):
        save_session(tmp_path / name, [steady(started_ns=started_ns)])
    assert [device.host for device in tpunb.read_profile(tmp_path).devices] == [0, 1]


def test_experiments_that_were_saved_in_one_second_are_told_apart_by_their_clocks(tmp_path):
    save_session(tmp_path / "z", [steady(compute=19)] * 3)
    save_session(tmp_path / "a", [steady(compute=99, started_ns=STARTED_NS + 2 * 10**8)] * 2)
    profile = tpunb.read_profile(tmp_path)
    assert [device.host for device in profile.devices] == [0, 1] and "A step takes 100 ms" in profile.summary
    assert f"newest session, that of {tmp_path / 'a'}" in repr(profile)


@pytest.mark.parametrize("kind", ["xplane.pb", "trace.json"])
def test_a_copy_counts_once(tmp_path, kind):
    file = steady().save(tmp_path / "late" / f"vm.{kind}")
    shutil.copy(file, file.with_name(f"vm (1).{kind}"))
    shutil.copytree(tmp_path / "late", tmp_path / "late copy")
    profile = tpunb.read_profile(tmp_path)
    assert (len(profile.devices), profile.ops[0].count) == (1, 5) and "Copies of the same" in repr(profile)


@pytest.mark.parametrize("ending", [".xplane (1).pb", ".xplane copy 2.pb", " - Copy.xplane.pb", ".XPLANE.PB", ".xplane.pb.gz", ".xplane.pb.1"])  # fmt: skip
def test_a_hosts_file_is_found_whatever_its_name_has_been_through(tmp_path, ending):
    file = next(save_session(tmp_path, [steady(wait=7), steady(compute=15)]).rglob("vm-w-1.*"))
    renamed = file.rename(file.with_name(f"vm-w-1{ending}"))
    if ending.endswith(".gz"):
        renamed.write_bytes(gzip.compress(renamed.read_bytes()))
    file.with_name("vm-w-1.op_stats.pb").write_bytes(b"what xprof leaves there")
    assert tpunb.read_profile(tmp_path).straggler == 1 and len(tpunb.read_profile(renamed).steps) == 5


def test_runs_under_one_directory_are_not_taken_for_hosts(tmp_path):
    save_session(tmp_path / "before", [steady(steps=2)] * 2, "2026_01_01_12_00_00")
    steady(steps=2).save(tmp_path / "before/plugins/profile/2026_01_01_12_00_01/vm-w-2.xplane.pb")
    save_session(tmp_path / "after", [steady(steps=3)], "2026_01_01_12_00_30")
    profile = tpunb.read_profile(tmp_path)
    assert (len(profile.devices), len(profile.steps)) == (1, 3) and "newest session" in repr(profile)
    save_session(tmp_path / "empty", [Host()], "2026_01_01_13_00_00")
    with pytest.raises(TpunbError, match="13_00_00 has no operation .* older sessions"):
        tpunb.read_profile(tmp_path)


def test_loose_files_are_said_to_be_taken_for_hosts(tmp_path):
    for name in ("before", "after"):
        steady().save(tmp_path / f"{name}.xplane.pb")
    assert "Each file here is taken for one host" in repr(tpunb.read_profile(tmp_path))


def test_links_are_followed_once_and_hidden_directories_are_not(tmp_path):
    logs = tmp_path / "logs"
    steady(steps=2).save(logs / ".ipynb_checkpoints" / "vm-checkpoint.trace.json")
    for name, target in {"run": save_session(tmp_path / "disk", [steady()]), "latest": "run", "loop": "."}.items():
        (logs / name).symlink_to(target)
    profile = tpunb.read_profile(logs)
    assert (len(profile.devices), len(profile.steps)) == (1, 5)


@pytest.mark.parametrize(
    ("saved", "name"),
    [
        ("a.trace.json", "b.trace.json.gz"),
        ("a.trace.json.gz", "b.trace.json"),
        ("a.trace.json.gz", "b.trace.json (1).gz"),
    ],
)
def test_a_download_opens_whatever_a_browser_has_done_to_it(tmp_path, saved, name):
    assert len(tpunb.read_profile(steady().save(tmp_path / saved).rename(tmp_path / name)).steps) == 5


@pytest.mark.parametrize("name", ["vm.xplane.pb", "vm.trace.json", "vm.trace.json.gz"])
def test_a_truncated_file_is_said_to_be(tmp_path, name):
    file = steady().save(tmp_path / name)
    file.write_bytes(file.read_bytes()[:-30])
    with pytest.raises(TpunbError, match=f"{name}: it is truncated"):
        tpunb.read_profile(tmp_path)


def planes(*names):
    return MESSAGES["Space"](
        planes=[MESSAGES["Plane"](name=name).SerializeToString() for name in names]
    ).SerializeToString()


@pytest.mark.parametrize(
    ("name", "contents", "cause"),
    [
        ("a.xplane.pb", b"", "it is empty"),
        ("a.xplane.pb", b"<!DOCTYPE html><title>Sign in</title>", "not an XPlane protobuf"),
        ("a.xplane.pb", planes(b"/device:GPU:0"), "a trace of GPUs"),
        ("a.xplane.pb", planes(b"/host:CPU"), "no operation of any device"),
        ("a.trace.json", b'{"cells": []}', "not a trace by JAX or xprof"),
        ("a.trace.json", b'[{"ph": "X", "pid": 1}]', "not a trace by JAX or xprof"),
        ("a.trace.json", b"[" * 100_000, "not a trace by JAX or xprof"),
        ("a.trace.json.gz", gzip.compress(b"{}")[:10] + b"\xff" * 20, "compressed data is damaged"),
        ("a.trace.json.gz", gzip.compress(b"\x89PNG"), "not a trace by JAX or xprof"),
        ("weights.npz", b"PK", "doesn't end in .xplane.pb"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_foreign_file_gets_a_short_error(tmp_path, name, contents, cause):
    (tmp_path / name).write_bytes(contents)
    with pytest.raises(TpunbError, match=cause) as caught:
        tpunb.read_profile(tmp_path / name)
    assert name in str(caught.value) and len(str(caught.value)) < 250 + len(str(tmp_path))


def test_places_without_a_trace(tmp_path):
    with (tmp_path / "huge.pb").open("wb") as file:
        file.truncate(3 << 30)
    cases = {tmp_path: "no .xplane.pb", tmp_path / "x": "There is no", "gs://b/logs": "is a URL", 3: "not 3"}
    cases |= {"~nobody-at-all/logs": "There is no", "x" * 300: "There is no"}
    for path, cause in (cases | {tmp_path / "huge.pb": "more than 2 GiB"}).items():
        with pytest.raises(TpunbError, match=cause):
            tpunb.read_profile(path)


@pytest.mark.parametrize("name", ["vm.xplane.pb", "vm.trace.json"])
def test_a_file_with_changed_bytes_is_shown_or_refused(tmp_path, name):
    file, chance, refused = steady(steps=3).save(tmp_path / name), random.Random(0), 0
    whole = file.read_bytes()
    for _ in range(150):
        damaged = bytearray(whole)
        damaged[chance.randrange(len(whole))] = chance.randrange(256)
        file.write_bytes(damaged)
        try:
            assert tpunb.read_profile(file).record()["parts"]
        except TpunbError:
            refused += 1
    assert 0 < refused < 150


def test_a_chip_that_ran_nothing_is_listed_and_not_averaged(tmp_path):
    host = steady()
    host.add_chip(1)
    profile = tpunb.read_profile(save_session(tmp_path, [host, Host()]))
    assert [bool(device.categories) for device in profile.devices] == [True, False]
    assert profile.steps[1].seconds == pytest.approx(0.01)


# As version 1 wrote them, with times that count from the trace's start at 0. Don't edit them.
NOTES_1 = """{"version": 1, "host": 3, "rank": 3, "slice_type": "v6e-16", "start_ns": 0, "end_ns": 60000000,
"steps": [[7, 1000000, true], [8, 21000000, false], [9, 41000000, false]],
"samples": [["INPUT", 11000000, 20000000, ["<cell 2>", 4, "<module>", "batch = next(batches)", true]]],
"reads": [], "compilations": [["step", 0, 500000, "`x` has another pytree structure.", null]],
"sources": {"jit_step(7)/psum.2": ["<cell 1>", 9, "", "return x.sum()", true]},
"estimates": {"jit_step(7)/psum.2": [["data"], 4096, 2e-05]}}"""


def test_a_profile_that_version_1_saved_opens(tmp_path):
    host = steady(steps=3, gap=10, started_ns=0)
    host.add("tpunb", notes=NOTES_1)
    profile = tpunb.read_profile(host.save(tmp_path / "host-3.xplane.pb"))
    assert [step.number for step in profile.steps] == [8, 9] and profile.devices[0].host == 3
    assert "A v6e-16 has 4 hosts, and the traces of the others are not here" in repr(profile)
    (collective,) = profile.collectives
    assert (collective.axes, collective.estimate, collective.source) == (("data",), 2e-5, "<cell 1>:9")
    assert "next(batches)" in profile.findings[0] and profile.findings[0].seconds == pytest.approx(0.0045)
    assert profile.compilations[0].cause == "`x` has another pytree structure."
