"""Stored runs, listed and compared."""

import difflib
import io
import math
import random
import time

import pytest

import tpunb
from tests.support.run_logs import END, encode, header, loop, metrics, retry
from tpunb.client.runs import catalog
from tpunb.provenance import changes, diffs
from tpunb.provenance.flags import bounded
from tpunb.provenance.parting import is_of_the_machine
from tpunb.run_log.entries import provenance_entry
from tpunb.run_log.summary import read_without_bulk


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("TPUNB_RUNS", str(tmp_path))

    def store(name, *entries, **fields):
        (tmp_path / f"{name}.jsonl").write_bytes(encode([header(name, **fields), *entries, END]))
        return tpunb.runs()[name]

    return store


def was(flags=(), program="fit.py", variables=None, **parts):
    whole = {"source": {program: "a\nb\n"}, "git": None, "packages": {"jax": "1"}, "environment": {}} | parts
    command = {"type": "command", "command": "…", "program": program, "flags": dict(flags), "variables": variables}
    return provenance_entry(whole), command


def test_the_first_step_is_that_of_a_plain_search(store):
    chance = random.Random(0)
    for _ in range(200):
        curves = []
        for _ in range(2):
            steps = chance.sample(range(20), chance.randint(1, 15))
            curves.append({step: chance.choices([1.0, math.nan, math.inf], [12, 1, 1])[0] for step in steps})
        common = sorted(curves[0].keys() & curves[1].keys())
        expected = next((step for step in common if str(curves[0][step]) != str(curves[1][step])), None)
        one, other = (store(name, metrics(curve, loss=list(curve.values()))) for name, curve in zip("ab", curves))
        found = one.compare(other)
        assert (found.first_step, found.metrics) == (expected, ["loss"] * bool(common))


def test_it_leads_with_the_step_the_values_and_the_changes(store):
    same = {"--steps": "9"}
    one = store(
        "a",
        *was(same | {"--lr": "0.1"}, environment={"XLA_FLAGS": "--same --x=1"}),
        metrics([0, 10, 20], acc=[1, 2, 3], loss=[3, 0.042391234, 1], step_time=[1, 2, 3]),
    )
    changed = {"source": {"fit.py": "a\n<b>\n"}, "packages": {"jax": "2"}, "environment": {"XLA_FLAGS": "--same --x=2"}}
    other = store(
        "b",
        *was(same | {"--lr": "0.2", "--fast": ""}, **changed),
        metrics([0, 5, 10, 20], acc=[1, 0, 2, 4], loss=[3, 0, 0.042391239, 1], step_time=[4, 5, 6, 7]),
        slice="v6e-4",
    )
    found = one.compare(other)
    assert found.first_step == 10 and list(map(repr, found.changes)) == [
        "flag --lr: 0.1 → 0.2",
        "flag --fast: absent → given",
        "code fit.py:\n@@ -1,2 +1,2 @@\n a\n-b\n+<b>",
        "package jax: 1 → 2",
        "slice: v6e-16 → v6e-4",
        "start-up flag XLA_FLAGS --x: 1 → 2",
    ]
    assert found.text().split("\n")[1] == (
        "a and b part at step 10. loss is 0.04239123 in a and 0.04239124 in b. It was equal at step 0, the last before "
        "it that both have."
    )
    assert "Not compared: step_time" in found.text() and "+&lt;b&gt;" in found.html()
    charts = found._charts().record()["charts"]
    marks = {chart["title"]: [curve["partsAt"] for curve in chart["curves"]] for chart in charts}
    assert marks == {"loss": [None, 10], "acc": [None, 20], "step_time": [None, None]}


def test_what_is_unknown_is_not_called_equal(store):
    old, new = store("old", metrics([0], loss=[1])), store("new", *was(), metrics([0], reward=[1]))
    found = old.compare(new)
    assert [change.kind for change in found.changes] == ["unknown"] and (found.first_step, found.metrics) == (None, [])
    assert "can't be compared" in found.text() and "old has no record" in found.text() and "same" not in found.text()
    assert old.provenance.source is None and old.compare(old).changes and not new.compare(new).changes
    with pytest.raises(tpunb.TpunbError, match="with another Run"):
        old.compare("new")


def test_a_retry_counts_with_its_last_values_and_each_host_with_its_own(store):
    one = store("a", *(metrics(range(3), rank, loss=[3, 2, 1]) for rank in (0, 1)), ranks=2)
    again = loop(0, 3), metrics(range(2), loss=[3, 9]), retry(), loop(1, 3), metrics([1, 2], loss=[2, 1])
    assert one.compare(store("b", *again)).first_step is None
    found = one.compare(store("c", metrics(range(3), loss=[3, 2, 1]), metrics(range(3), 1, loss=[3, 7, 1]), ranks=2))
    assert "part at step 1. loss on host 1 is 2 in a and 7 in c." in found.text()


def test_each_of_several_runs_is_compared_with_the_first(store):
    for name, losses in {"a": [3, 2, 1], "b": [3, 2, 0], "c": [3, 0, 1], "d": [3, 2]}.items():
        store(name, *was(), metrics(range(len(losses)), loss=losses))
    found = catalog.compare(list("abcd"))
    assert found.first_step == 1 and "a and b part at step 2" in found.text() and "a and d are equal" in found.text()


def test_a_change_shows_in_a_renamed_script_in_a_large_file_and_in_the_repository(store):
    def git(commit, **uncommitted):
        return {"commit": commit, "branch": None, "uncommitted": uncommitted}

    one = store("a", *was(digests={"big.py": "1"}, git=git("abc")))
    other = store(
        "b", *was(program="new.py", digests={"big.py": "2"}, git=git("abc", other="@@ -0,0 +1 @@\n+1", book=None))
    )
    assert [(change.kind, change.name.split()[:1]) for change in one.compare(other).changes] == [
        ("program", []),
        ("code", ["big.py"]),
        ("code", ["other"]),
        ("code", ["book"]),
    ]
    for commit, kind in (("def", "commit"), (None, "unknown")):
        assert one.compare(store("c", *was(digests={"big.py": "1"}, git=git(commit)))).changes[0].kind == kind


def test_a_file_without_room_gets_its_diff_from_the_patches(store):
    def diff(one, other, context):
        return "\n".join(list(difflib.unified_diff(one, other, lineterm="", n=context))[2:])

    chance, committed = random.Random(0), [f"line {number}" for number in range(40)]
    for _ in range(50):
        versions, runs = [list(committed), list(committed)], []
        for name, lines in zip("ab", versions):
            for start in chance.sample(range(38), chance.randint(name == "b", 3)):
                lines[start : start + chance.randint(0, 2)] = [f"{name} {start}"]
            git = {"commit": "c", "base": "src", "uncommitted": {"src/big.py": diff(committed, lines, 3)}}
            runs.append(store(name, *was(digests={"big.py": name}, git=git)))
        assert [change.diff for change in runs[0].compare(runs[1]).changes] == [diff(*versions, 1)]


def test_an_edit_without_a_patch_is_a_change_or_unknown(store):
    clean, edited = (
        store(name, *was(git={"commit": "c", "uncommitted": its})) for name, its in (("a", {}), ("b", {"p.txt": None}))
    )
    assert list(map(repr, clean.compare(edited).changes)) == ["code p.txt: as committed → edited"]
    assert list(map(repr, edited.compare(edited).changes)) == [
        "unknown: Both runs have uncommitted changes that can't be compared: p.txt."
    ]


def test_what_is_hidden_in_both_runs_is_unknown(store):
    run = store(
        "a", *was({"--key": "[hidden]"}, source={"fit.py": "a = '[hidden]'"}, digests={"secrets.py": "[hidden]"})
    )
    assert list(map(repr, run.compare(run).changes)) == [
        "unknown: What is hidden may differ: --key, fit.py and secrets.py."
    ]


def test_files_of_one_name_are_told_apart_and_each_shows_once(store):
    def run(value):
        patches = dict.fromkeys(["src/c.yaml", "src/lib/c.yaml", "c.yaml"], f"@@ -1 +1 @@\n-0\n+{value}\n")
        return store(value, *was(source={"c.yaml": value}, git={"commit": "c", "base": "src", "uncommitted": patches}))

    assert [change.name for change in run("a").compare(run("b")).changes] == ["c.yaml", "src/lib/c.yaml", "c.yaml"]


def test_a_diff_leads_from_one_text_to_the_other():
    chance = random.Random(0)
    for _ in range(300):
        old, new = (chance.choices("abc", k=chance.randint(0, 30)) for _ in range(2))
        whole = "\n".join([f"@@ -1,{len(old)} @@", *(f" {line}" for line in old)]) if old else ""
        patch = diffs.unified("\n".join(old), "\n".join(new))
        assert changes._patched(whole, patch) == ("\n".join(old), "\n".join(new))


def test_the_diff_of_a_repetitive_file_is_short_and_quick():
    old = random.Random(0).choices([f"w{number}" for number in range(150)], k=60_000)
    new = [line if number % 40 else "x" for number, line in enumerate(old)]
    start = time.process_time()
    lines = diffs.unified("\n".join(old), "\n".join(new)).split("\n")
    assert time.process_time() - start < 3 and [line for line in lines if line[0] == "+"] == ["+x"] * 1500


def test_metrics_of_time_are_told_from_those_of_the_model():
    timed = (
        "step_time perf/step_time_seconds tokens_per_sec tok/s it/s training/sps train_runtime mfu stepsPerSecond dt"
    )
    others = "loss lr time_loss eval/episode_reward_speed timesteps tokens grad_norm bits_per_byte items seconds_acc"
    timed += " timing/reward timing_s/reward reward_time time/loss_fn s/it s/step batches/s seq/s frames/s wps qps"
    timed += " load_s epoch_s peak_bytes sec hours"
    others += " ms_ssim eps steps lpips loss/min"
    assert all(map(is_of_the_machine, timed.split())) and not any(map(is_of_the_machine, others.split()))


def test_the_list_has_the_flags_that_tell_runs_apart_and_no_others(store):
    store("a", *was({"--lr": "0.1", "--steps": "9"}))
    store("b", *was({"--lr": "0.1", "--steps": "9"}))
    assert "Flags" not in catalog.compare([]).text()
    store("c", *was({"--lr": "0.2", "--steps": "9", "--fast": ""}))
    store("d", *was(program="cell", variables={"rate": "1", "size": "4", "own": "0"}))
    store("e", *was(program="cell", variables={"rate": "2", "size": "4"}))
    store("f")
    rows = {
        line.split()[0]: " ".join(line.split("finished")[0].split()[1:])
        for line in catalog.compare([]).text().split("\n")[2:]
    }
    assert rows == {
        "a": "fit.py --lr 0.1",
        "b": "fit.py --lr 0.1",
        "c": "fit.py --lr 0.2 --fast",
        "d": "cell rate=1",
        "e": "cell rate=2",
        "f": "unknown",
    }


def test_the_list_jumps_over_the_source_unless_its_line_was_edited():
    bulk, command = was(source={"fit.py": "é" * 1000})
    rest = [command, *(metrics([step], loss=[1]) for step in range(200))]
    whole = encode([header(), bulk, bulk | {"host": 0, "rank": 0}, *rest])
    assert read_without_bulk(io.BytesIO(whole)) == encode([header(), *rest])
    edited = whole.replace(rb"\u00e9" * 100, b"")
    assert read_without_bulk(io.BytesIO(edited)) == edited


def test_a_finished_run_shows_the_most_memory_and_no_table_of_unknowns(store):
    def memory(*sizes):
        return ({"type": "memory", "bytes": size, "capacity": None, "rank": 0} for size in sizes)

    shown = store("a", *memory(0, 2048, 1024, 0)).dashboard().text()
    assert "2 KiB" in shown and "unknown" not in shown and "Host" not in store("b", *memory(0)).dashboard().text()


def test_a_variable_that_was_cut_from_the_record_is_not_called_absent(store):
    insides = {f"graph.nodes.{n}": "None" for n in range(500)}
    one, other = (bounded(insides | own, "variable", []) for own in ({"rate": "1"}, {"rate": "2", "n": "3"}))
    changed, unknown = store("a", *was(variables=one)).compare(store("b", *was(variables=other))).changes
    assert repr(changed) == "variable rate: 1 → 2" and unknown.kind == "unknown"
