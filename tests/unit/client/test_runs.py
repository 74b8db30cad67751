"""Stored runs, without a cluster."""

import json
import threading
import weakref
from unittest import mock

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import tpunb
from tests.support import run_logs
from tests.support.processes import wait_until
from tests.support.run_logs import END, encode, metrics
from tpunb.client.runs import catalog, follower, starting, store
from tpunb.controller.runs.log import RunLog
from tpunb.run_log.figures import figures

# Version 1, as written. Every later release must read it.
VERSION_1 = """\
{"format":"tpunb-run","version":1,"id":"ab","name":"old","time":1.0,"slice":"v6e-16","simulated":false,"ranks":1,"peak_flops":1e15,"tokens_per_step":null,"flops_per_step":1e14}
{"type":"loop","start":0,"stop":4,"host":0,"rank":0}
{"type":"metrics","step":[0,1,2],"time":[1.0,2.0,3.0],"values":{"loss":[9.0,8.0,70.0]},"host":0,"rank":0}
{"type":"attempt","number":1,"time":4.0,"cause":"Lost host 0."}
{"type":"loop","start":2,"stop":4,"host":0,"rank":0}
{"type":"metrics","step":[2,3],"time":[5.0,6.0],"values":{"loss":[7.0,NaN]},"host":0,"rank":0}
{"type":"steps","step":[2,3],"seconds":[9.0,0.25],"waiting":[0,0],"compiling":[8.0,0],"host":0,"rank":0}
{"type":"end","time":7.0,"state":"finished"}
"""


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch):
    monkeypatch.setenv("TPUNB_RUNS", str(tmp_path))
    return tmp_path


def test_version_1_opens_whole(directory):
    (directory / "old.jsonl").write_text(VERSION_1)
    run = tpunb.runs()["old"]
    assert run.state == "finished"
    np.testing.assert_array_equal(run.to_pandas()[["step", "loss"]], [[0, 9], [1, 8], [2, 7], [3, np.nan]])
    np.testing.assert_array_equal(run._load().metrics["loss"].distinct()[0][1], [9, 8, 7, np.nan])
    shown = figures(run._load())
    assert (shown.done, shown.step_seconds, shown.compile_seconds, shown.first_nan) == (
        4,
        0.25,
        8,
        (3, "loss became NaN"),
    )
    assert "400 TFLOP/s · 40.0% of the published peak" in repr(run.dashboard())
    assert "<img" in catalog.compare(["old"]).html()


def test_a_file_cut_anywhere_opens_with_every_whole_line(directory):
    header, first_metrics = VERSION_1.index("\n") + 1, VERSION_1.index('{"type":"attempt')
    for size in range(header, len(VERSION_1) - 1):
        (directory / "old.jsonl").write_text(VERSION_1[:size])
        run = tpunb.runs()["old"]
        assert run.state == "unfinished" and "old" in repr(run.dashboard())
        assert size < first_metrics or [row["loss"] for row in run.metrics[:2]] == [9, 8]


JUNK = st.sampled_from([None, "x", -1, 0, 1.5, [], ["x"], [1] * 9, {}, {"a": 1}])


@settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.data())
def test_a_damaged_field_costs_at_most_its_line(directory, data):
    lines = [json.loads(line) for line in VERSION_1.splitlines()]
    number = data.draw(st.integers(0, len(lines) - 1))
    field = data.draw(st.sampled_from(sorted(lines[number])))
    del lines[number][field]
    lines[number] |= data.draw(st.fixed_dictionaries({}, optional={field: JUNK}))
    (directory / "old.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    assert tpunb.runs() or number == 0
    for run in tpunb.runs().values():
        assert repr(run.dashboard()) and repr(catalog.compare([]))
        assert number in (2, 4) or [row["loss"] for row in run.metrics[:2]] == [9, 8]


@pytest.mark.parametrize("counts", ['"ranks":0', '"ranks":1,"hosts":0', '"ranks":1,"hosts":2', '"ranks":1,"hosts":"x"'])
def test_impossible_counts_of_hosts_are_a_damaged_header(directory, capsys, counts):
    (directory / "old.jsonl").write_text(VERSION_1.replace('"ranks":1', counts))
    assert not tpunb.runs() and "damaged first line" in capsys.readouterr().err


def test_a_file_that_is_not_a_run_or_is_newer_hides_no_other(directory, capsys):
    (directory / "old.jsonl").write_text(VERSION_1)
    (directory / "junk.jsonl").write_bytes(b"\xff[1]")
    (directory / "new.jsonl").write_text(VERSION_1.replace('"version":1', '"version":99'))
    assert list(tpunb.runs()) == ["old"]
    assert "format version 99" in (errors := capsys.readouterr().err) and "junk.jsonl is not a tpunb run" in errors
    with pytest.raises(tpunb.TpunbError, match="Did you mean 'old'"):
        catalog.find("olf")


@pytest.mark.parametrize("name", ["../escape", "a/b", "<b>$x$</b>", "é"])
def test_any_name_stays_inside_the_store_and_stays_text(directory, name):
    header = json.loads(VERSION_1.partition("\n")[0]) | {"name": name}
    paths = [store.create(header)[0] for _ in range(2)]
    assert {path.parent for path in paths} == {directory} and set(tpunb.runs()) == {name, f"{name}-2"}
    with paths[0].open("a") as file:
        file.write(VERSION_1.partition("\n")[2].replace("loss", "<b>$\\\\bad{$"))
    assert "<b>$" not in tpunb.runs()[name].dashboard().html() + catalog.compare([name]).html()


def test_a_warm_up_loop_in_a_retry_cancels_nothing(directory):
    retry = '{"type":"loop","start":2'
    (directory / "old.jsonl").write_text(
        VERSION_1.replace(retry, '{"type":"loop","start":0,"stop":2,"rank":0}\n' + retry)
    )
    run = tpunb.runs()["old"]
    assert (
        [row["loss"] for row in run.metrics[:3]]
        == run._load().metrics["loss"].distinct()[0][1][:3].tolist()
        == [9, 8, 7]
    )


def test_a_renamed_or_copied_file_is_reached_by_its_own_name(directory):
    (directory / "first try.jsonl").write_text(VERSION_1)
    assert list(tpunb.runs()) == ["old"] and catalog.find("first try").state == "finished"
    (directory / "old.jsonl").write_text(VERSION_1.replace('"ab"', '"cd"').replace("9.0,8.0", "1.0,8.0"))
    (directory / "old copy.jsonl").write_text(VERSION_1)
    first_losses = {name: run.metrics[0]["loss"] for name, run in tpunb.runs().items()}
    assert first_losses == {"first try": 9, "old": 1, "old copy": 9} and catalog.find("old copy").name == "old copy"


@pytest.mark.parametrize("call", ["wait", "stop"])
def test_a_run_that_another_notebook_has_going_can_be_neither_stopped_nor_waited_for(directory, call):
    (directory / "old.jsonl").write_text(VERSION_1[: VERSION_1.index('{"type":"end')])
    with pytest.raises(tpunb.TpunbError, match="no recorded end, and this notebook is not connected"):
        getattr(tpunb.runs()["old"], call)()


@pytest.mark.parametrize("number", ["70.0", "[2,3]", '"stop":4'])
def test_a_number_too_large_for_a_float_spoils_no_listing(directory, number):
    huge = number.replace("70.0", "1" + "0" * 400).replace("3", "3" + "0" * 400).replace(":4", ":4" + "0" * 400)
    (directory / "old.jsonl").write_text(VERSION_1.replace(number, huge))
    assert "finished" in repr(catalog.compare([])) and "old" in tpunb.runs()["old"].dashboard().html()


def test_a_run_whose_file_has_gone_says_so(directory):
    (directory / "old.jsonl").write_text(VERSION_1)
    run = tpunb.runs()["old"]
    run.path.unlink()
    with pytest.raises(tpunb.TpunbError, match="Can't read the run's file .*No such file"):
        run.to_pandas()


def test_a_run_that_was_out_of_reach_at_the_disconnect_is_not_stored_as_stopped(directory):
    (directory / "old.jsonl").write_text(VERSION_1[: VERSION_1.index('{"type":"end')])
    session = mock.Mock(before_close=[], **{"remote.call.side_effect": tpunb.ConnectError("The head is gone.")})
    run = catalog.follow(session, *store.stored()[0])
    session.before_close[0](True)
    assert run.state == tpunb.Run(*store.stored()[0]).state == "unfinished"
    with pytest.raises(tpunb.TpunbError, match="Lost track of old before it ended. The head is gone"):
        run.wait()


def test_a_damaged_line_is_told_of_wherever_the_metrics_are_read(directory, capsys):
    (directory / "old.jsonl").write_text(VERSION_1.replace("[9.0,8.0,70.0]", "[9.0,8.\0\0") + "\n")
    run = tpunb.runs()["old"]
    assert repr(run) == "<tpunb.Run old: finished, but its file is damaged>"
    assert [row["step"] for row in run.metrics] == [2, 3] and f"1 line of {run.path}" in capsys.readouterr().err
    assert "1 line of the run's file can't be read" in repr(run.dashboard())
    assert "1 line of old's file can't be read" in repr(catalog.compare(["old"]))
    assert "but its file is damaged" in repr(catalog.compare([]))


@pytest.mark.parametrize("save", [str.rstrip, lambda text: text.replace("\n", "\r\n"), lambda text: text + "\n\n"])
def test_a_file_that_an_editor_has_saved_is_whole(directory, capsys, save):
    (directory / "old.jsonl").write_text(save(VERSION_1))
    run = tpunb.runs()["old"]
    assert repr(run) == "<tpunb.Run old: finished>" and len(run.metrics) == 4 and not capsys.readouterr().err
    assert "finished  " in repr(catalog.compare([]))


def test_no_cell_and_no_view_waits_for_a_lost_network_and_the_run_goes_on_after_it(monkeypatch):
    monkeypatch.setattr(follower, "_LOOK_SECONDS", 0.01)
    log, is_asked, may_fail, is_back = RunLog(), threading.Event(), threading.Event(), threading.Event()

    def call(read, **_):
        is_asked.set()
        if is_back.is_set():
            return log.read(read.offset)
        may_fail.wait()
        raise tpunb.ConnectError("no network")

    session = mock.Mock(before_close=[], **{"remote.call": call})
    run = catalog.follow(session, *store.create(run_logs.header("far")))
    run._follower.is_unattended, view = True, run._follower
    is_asked.wait()
    catalog.announce_failures()  # which comes before every cell
    assert view.snapshot().state == "running"
    may_fail.set()
    wait_until(lambda: view.snapshot().state == "out of reach")
    assert view.snapshot().is_going
    log.append(encode([metrics([0], loss=[3])]))
    log.close(END)
    is_back.set()
    wait_until(lambda: view.snapshot().state == "finished")
    assert view.snapshot().latest() == {"loss": (3, 3)}


def stored(name, *entries, **more):
    path, _ = store.create(run_logs.header(name, **more))
    with path.open("ab") as file:
        file.write(encode(entries))
    return path


def test_the_list_has_losses_first_and_names_the_metrics_that_it_leaves_out():
    stored("wide", metrics([0], **{f"m{n}": [n] for n in range(9)}, loss=[123456.0]), END)
    _, heading, row, note = repr(catalog.compare([])).splitlines()
    assert heading.split()[3:5] == ["loss", "m0"] and "123,456" in row and "leaves out 2 metrics: m7, m8." in note


def test_the_list_reads_only_the_files_that_it_shows_and_those_once(monkeypatch):
    paths = [stored(f"r{n}", metrics([0], loss=[n]), time=float(n)) for n in range(70)]
    monkeypatch.setattr(store, "skim", skim := mock.Mock(wraps=store.skim))
    view = catalog.compare([])
    assert skim.call_count == 64 and repr(view).splitlines()[2].startswith("r69") and "6 more runs" in repr(view)
    assert len(view.content().answer("open", {})["parts"][0]["nodes"]) == skim.call_count == 70
    with paths[-1].open("ab") as file:
        file.write(encode([END]))
    assert repr(catalog.compare([])).splitlines()[2].split()[:2] == ["r69", "finished"] and skim.call_count == 71


@pytest.mark.parametrize("look_up", [catalog.find, lambda name: catalog.compare([name]), lambda n: tpunb.runs()[n]])
def test_a_name_that_was_used_again_tells_of_the_latest_run(capsys, look_up):
    for moment in range(3):
        stored("bg", END, time=moment)
    look_up("bg")
    assert capsys.readouterr().err == "This is the run bg. There is also a later one, bg-3.\n"
    look_up("bg-3"), catalog.compare(["bg", "bg-3"]), list(tpunb.runs().values())
    assert not capsys.readouterr().err


def test_stopping_after_a_restart_gives_the_way_back_without_secrets():
    line = starting._way_back("%tpu_connect head:6379 --name big --pip 'a @ https://u:p@x' --env 'A=b c' --env D=e")
    assert line == "%tpu_connect head:6379 --name big" and starting._way_back("%tpu_connect head:6379") is None
    stored("over", END, connect=line), stored("unnamed")
    with pytest.raises(tpunb.TpunbError, match=r"^No run is going\.$"):
        catalog.find(None, running=True)
    stored("bg", connect=line)
    for name in (None, "bg"):
        with pytest.raises(tpunb.TpunbError, match=f"The run bg .* may still be running.*: {line}$"):
            catalog.find(name, running=True).stop()


def test_a_row_for_each_step_has_means_and_hides_no_nan():
    def reports(rank, last):
        part = {"histogram": {"first": rank, "exponent": 0, "counts": [2]}, "is_part": True}
        return metrics([0, 1], rank, same=[0.1, 0.1], own=[rank, last], text=[f"t{rank}", None], w=[part, None])

    stored("run", reports(0, 1.0), reports(1, np.nan), reports(2, 1.0), metrics([1], late=[7]), END, ranks=3)
    table = tpunb.runs()["run"].to_pandas(per_step=True)
    np.testing.assert_array_equal(table[["step", "same", "own", "late"]], [[0, 0.1, 1, np.nan], [1, 0.1, np.nan, 7]])
    assert table.text[0] == "t0" and table.w[0]["histogram"]["counts"] == [2, 2, 2] and "host" not in table


def test_a_live_view_lets_go_of_its_run_and_then_reads_the_file():
    path = stored("run", metrics([0], loss=[1]))
    run = tpunb.runs()["run"]
    content, alive = run.dashboard().content(), weakref.ref(run)
    del run
    with path.open("ab") as file:
        file.write(encode([END]))
    assert alive() is None and "finished" in content.answer("open", {})["heading"]
