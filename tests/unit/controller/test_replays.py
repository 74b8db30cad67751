"""Which pushes and values a controller keeps for replays."""

import dataclasses
from types import SimpleNamespace

from tests.unit.controller.conftest import request
from tpunb.controller import replays
from tpunb.protocol.requests import Outcome, Request
from tpunb.protocol.setup_cells import LatestValue, LatestValues, SetupCell
from tpunb.transport.serialization import Parcel


def keeper():
    return replays.Replays(SimpleNamespace(reservation=object(), ranks=[0, 1], tell_agents=lambda message: None))


def finish(kept, sent):
    kept.note_finished(SimpleNamespace(request=sent), Outcome())


def push(kept, name, nbytes=1):
    sent = request(name, is_push=True, assigns=(name,))
    finish(kept, dataclasses.replace(sent, body=Parcel(bytes(nbytes), [], {})))


def sizes(plan):
    return [(*step.assigns, step.body.nbytes) for step in plan if isinstance(step, Request)]


def test_small_pushes_keep_to_the_limit_and_the_largest_make_way(monkeypatch):
    monkeypatch.setattr(replays, "_OWN_BYTES", 1000)
    kept = keeper()
    for name, nbytes in {"a": 400, "b": 500, "c": 300, "d": 300, "lr": 8}.items():
        push(kept, name, nbytes)
    assert sizes(kept.plan()) == [("c", 300), ("d", 300), ("lr", 8)]
    assert [step[:14] for step in kept.plan()[:2]] == ["Push `a` again", "Push `b` again"]


def test_a_push_is_superseded_only_until_the_next_setup_cell_and_not_for_a_run_that_is_going():
    kept = keeper()
    push(kept, "lr", 1)
    kept.remember_cell(SetupCell("tx = adam(lr)"))
    push(kept, "lr", 2)
    push(kept, "lr", 3)
    with kept.pinned():
        push(kept, "lr", 4)
        assert sizes(kept.pinned_plan(["lr"], [])) == [("lr", 1), ("lr", 3)]
        assert sizes(kept.pinned_plan([], []))[-1] == sizes(kept.plan())[-1]  # as the run doesn't read it
    assert sizes(kept.plan()) == [("lr", 1), ("lr", 4)]


def test_a_value_counts_once_its_cell_has_ended_and_until_then_its_variable_is_named():
    kept = keeper()
    for rank in (0, 1):
        kept.note_latest(LatestValues("cell", rank, {"lr": LatestValue(b"", False), "w": None, "safe": None}, ()))
    assert "value of `lr` and `w`, only" in kept.plan(protected=["safe"])[-1]
    finish(kept, request("cell"))
    given, note = kept.plan(protected=["safe"])
    assert (given.assigns, given.ranks) == (("lr",), None) and "value of `w`, only" in note
