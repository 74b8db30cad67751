"""What the views of runs show, and what they tell the page."""

import base64
import io
import json
import re

import numpy as np
import PIL.Image
import pytest

from tests.support.run_logs import END, START, header, loop, metrics, retry, timings
from tpunb.run_log.history import History
from tpunb.run_log.snapshot import Snapshot
from tpunb.views.runs import feed
from tpunb.views.runs.comparison import ComparisonView
from tpunb.views.runs.dashboard import Dashboard
from tpunb.views.runs.wording import state_badge


class Source:
    def __init__(self, *entries, ranks=1):
        self.history, self.stops = History(header(ranks=ranks)), 0
        self.add(*entries)

    def add(self, *entries):
        for entry in entries:
            self.history.add(entry)

    def snapshot(self):
        return Snapshot.of(self.history, self.history.end["state"] if self.history.end else "running")

    def stop(self):
        self.stops += 1

    pause = resume = None

    def board(self):
        return Dashboard(self.snapshot(), self)


def part(record, kind):
    json.dumps(record, default=np.ndarray.tolist, allow_nan=False)
    return next((found for found in record["parts"] if found and found["kind"] == kind), None)


def first_curve(record):
    return part(record, "charts")["charts"][0]["curves"][0]


def test_news_has_only_what_has_changed_and_ends_with_the_run():
    run = Source(metrics([0, 1], loss=[9, 8], other=[1, 1]))
    content = run.board().content()
    opened = content.answer("open", {})
    curve = first_curve(opened)
    assert (
        opened["buttons"] == ["Pause", "Stop"]
        and opened["isMoving"]
        and curve["count"] == 2
        and "as of" not in opened["heading"]
    )
    assert content.news()["parts"] == opened["parts"] and not any(content.news()["parts"])
    assert content.answer("points", {"id": curve["id"], "from": 1})["points"].tolist() == [[1], [8], [2]]
    run.add(metrics([2], loss=[7], other=[1]))
    ((name, fresh),) = part(content.news(), "charts")["fresh"].items()
    assert (name, fresh["from"], fresh["points"].tolist()) == (curve["id"], 2, [[2], [7], [3]])
    assert content.answer("Stop", {}) == {} and run.stops == 1
    run.add(END)
    assert not content.answer("open", {})["isMoving"]  # a second page, while the first still waits for the end
    last = content.news()
    assert all(last["parts"]) and len(last["parts"]) == len(opened["parts"]) and "finished" in last["heading"]
    assert not last["buttons"] and content.news() is None


def test_no_figure_shows_before_a_step_without_a_compilation_has_ended():
    run = Source(loop(0, 1000), timings([0], 3.0, compiling=[2.9]))
    assert run.board().figures.step_seconds is None and not re.search("per step|left", repr(run.board()))


def test_the_usual_step_shows_apart_from_evaluations_which_count_for_the_time_left():
    run = Source(loop(0, 150), *(timings([step], 0.31 if step % 5 == 4 else 0.01, fenced=True) for step in range(50)))
    run.history.header["tokens_per_step"] = 100
    shown = run.board().figures
    assert (shown.step_seconds, shown.seconds_left) == pytest.approx((0.01, 7))
    assert "10 ms per usual step · 10k tokens/s · 70 ms per step with 10 recent long steps" in repr(run.board())


def test_a_finished_runs_figures_cover_the_same_steps():
    run = Source(loop(0, 200), timings(range(100), 0.5), timings(range(100, 200), 0.625))
    assert run.board().figures.step_seconds == pytest.approx(0.625)
    run.add(END)
    assert "200 of 200 steps in 112 s · 562 ms per step" in repr(run.board())


def test_a_retry_changes_the_revision_and_not_the_id():
    run = Source(metrics([0, 1], 1, loss=[9, 8]), ranks=2)
    content = run.board().content()
    before = first_curve(content.answer("open", {}))
    content.answer("points", {"id": before["id"], "from": 0})
    run.add(metrics([0, 1, 2], 0, loss=[9, 8, 7]))
    assert first_curve(content.news()) == before | {"count": 3}
    run.add(retry(), loop(1, 9), metrics([1, 2, 3], loss=[5, 4, 3]))
    after = first_curve(news := content.news())
    assert after["id"] == before["id"] and after["revision"] != before["revision"] and not part(news, "charts")["fresh"]
    assert content.answer("points", {"id": after["id"], "from": 0})["points"][1].tolist() == [9, 5, 4, 3]


def test_points_come_in_pieces(monkeypatch):
    monkeypatch.setattr(feed, "MOST_POINTS", 2)
    content = Source(metrics(range(5), loss=[1] * 5)).board().content()
    name = first_curve(content.answer("open", {}))["id"]
    assert content.answer("points", {"id": name, "from": 2})["points"][0].tolist() == [2, 3]
    assert content.answer("points", {"id": "gone", "from": 0})["points"].shape == (3, 0)


def test_every_metric_has_a_chart_with_losses_first_and_hosts_in_the_legend():
    values = {f"m{n}": [n] for n in range(14)}
    board = Source(*(metrics([0], rank, **values, loss=[rank]) for rank in (0, 1)), timings([0]), ranks=2).board()
    charts = part(board.content().answer("open", {}), "charts")
    assert [chart["title"][:9] for chart in charts["charts"]] == ["loss", *values, "step time"]
    assert [pen["name"] for pen in charts["pens"]] == ["host 0", "host 1"]
    assert board.html().count('alt="A chart') == 12 and "4 more charts" in board.html()


@pytest.mark.parametrize(
    "values, is_log",
    [([1, 1, 90], True), ([1, 2, 3], False), ([0, 1, 90], False), ([1, 1, 90, np.nan], True), ([np.nan], False)],
)
def test_the_scale_is_logarithmic_if_a_spike_would_flatten_the_rest(values, is_log):
    board = Source(metrics(range(len(values)), x=values)).board()
    assert part(board.content().answer("open", {}), "charts")["charts"][0]["isLog"] is is_log and board.html()


@pytest.mark.parametrize("more, times", [({}, [0.5, 1.5]), ({"time": [START + 3, START + 4, START + 9]}, [3, 9])])
def test_step_time_leaves_out_compiling_and_has_times(more, times):
    content = Source(timings(range(3), compiling=[0, 0.4, 0], **more)).board().content()
    name = first_curve(content.answer("open", {}))["id"]
    assert content.answer("points", {"id": name, "from": 0})["points"].tolist() == [[0, 2], [500, 500], times]


def test_media_show_equal_hosts_once_and_join_the_parts_of_a_histogram():
    PIL.Image.new("L", (4, 4)).save(file := io.BytesIO(), "PNG")
    run, image = Source(ranks=2), {"image": base64.b64encode(file.getvalue()).decode()}
    for rank in (0, 1):
        counts = {"histogram": {"first": rank, "exponent": 0, "counts": [3]}, "is_part": True}
        run.add(metrics([4, 5], rank, text=[f"own {rank}", "<b>same"], picture=[None, image], weights=[None, counts]))
    content = run.board().content()
    text, picture, weights = part(content.answer("open", {}), "media")["items"]
    assert text["count"] == 2 and text["html"].count("&lt;b&gt;same") == 1 and "step 5" in text["html"]
    assert picture["html"].count("<img") == weights["html"].count("<img") == 1 and "only" not in weights["html"]
    earlier = content.answer("media", {"name": "text", "position": 0})["html"]
    assert re.findall(r"step 4, host \d|own \d", earlier) == ["step 4, host 0", "own 0", "step 4, host 1", "own 1"]
    assert "text at step 5: <b>same" in run.board().text()


def test_a_resumed_run_says_how_many_steps_its_time_is_for():
    assert "5 of 9 steps in 2.5" in Source(loop(0, 9), timings(range(5)), END).board().text()
    resumed = Source(loop(95, 300), timings(range(95, 243), 0.25), END).board().text()
    assert "243 of 300 steps · this run made 148 steps in 37" in resumed


def test_a_later_round_has_no_total_and_a_running_frame_has_its_time():
    run = Source(loop(0, 20, round=1), timings(range(17)))
    assert "17 of 20 steps · about" in run.board().text()
    run.add(loop(80, 100, round=5), timings(range(80, 97)))
    assert re.search(r"\n97 steps · .*as of \d\d:\d\d:\d\d", run.board().text()) and "left" not in run.board().text()
    assert "as of" in run.board().html()
    run.add(END)
    assert "as of" not in run.board().text() + run.board().html()


def test_states_differ_in_colour():
    states = ["running", "paused", "finished", "stopped", "interrupted", "failed", "unfinished", "out of reach"]
    assert len({re.search(r"color:(#\w+)", state_badge(state, False))[1] for state in states}) == 8


def test_an_overlay_has_whole_names_and_moves_while_a_run_does():
    names = [f"a-long-name-that-differs-only-at-its-very-end-{n}" for n in (1, 2)]
    going = Source(metrics([0], loss=[2]))
    view = ComparisonView(dict(zip(names, [Source(metrics([0], loss=[1]), END), going])))
    opened = (content := view.content()).answer("open", {})
    assert [pen["name"] for pen in part(opened, "charts")["pens"]] == names and view.png()
    assert opened["isMoving"] and not opened["buttons"] and f"The legend: {', '.join(names)}" in view.html()
    going.add(END)
    assert not content.news()["isMoving"] and content.news() is None


def test_an_early_infinity_hides_no_later_nan():
    inf, nan = float("inf"), float("nan")
    early = {f"m{n}": [1] * n + [inf] * (6 - n) for n in range(1, 4)}
    board = Source(metrics(range(6), best=[inf, 1, 1, 1, 1, nan], loss=[1] * 5 + [nan], **early)).board()
    assert "best became infinite at step 0. " in repr(board) and board.figures.first_nan == (0, "best became infinite")
    assert "loss and best became NaN at step 5. The charts mark the others." in repr(board)
