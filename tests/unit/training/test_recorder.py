"""When the recorder sends steps."""

import json
import time
from unittest import mock

import numpy as np
import pytest

from tpunb.protocol.requests import Earlier
from tpunb.runtime import recorder


class Pending:
    shape, dtype, is_done = (), np.dtype("float32"), False

    def is_ready(self):
        return self.is_done

    def __array__(self, *args, **kwargs):
        return np.array(1.0)


def test_progress_does_not_outrun_the_curves(monkeypatch):
    monkeypatch.setattr(recorder, "start_thread", lambda *args: None)
    backend, sent = mock.Mock(lazy=None, queue=None, **{"training.read_later": lambda value: value}), []
    log, losses = (
        recorder.Recorder(backend, "run", 0, 0, lambda entry: sent.append(json.loads(entry.line)), Earlier()),
        [],
    )
    for step in range(5):
        log.begin_step(step)
        losses.append(Pending())
        log.report({"loss": losses[-1]})
        log.time_step(step, recorder.Timing(log.clock.read(), log.clock.read(), 0, 0))
        time.sleep(0.001)
    losses[0].is_done = losses[1].is_done = True
    log.flush(wait=False)
    log.flush()
    steps = [(entry["type"], entry["step"]) for entry in sent]
    assert steps == [("metrics", [0, 1]), ("steps", [0, 1]), ("metrics", [2, 3, 4]), ("steps", [2, 3, 4])]


@pytest.mark.parametrize(("fences", "marks"), [(None, [False] * 3), ([(), (), None, ()], [True, False, False])])
def test_a_step_is_marked_as_fenced_only_if_both_its_ends_were(monkeypatch, fences, marks):
    monkeypatch.setattr(recorder, "start_thread", lambda *args: None)
    backend, sent = mock.Mock(lazy=None, queue=fences and mock.Mock(**{"fence.side_effect": fences})), []
    backend.adds_up_arrays.return_value = False
    log = recorder.Recorder(backend, "run", 0, 0, lambda entry: sent.append(json.loads(entry.line)), Earlier())
    moments = [log.clock.read() for _ in range(4)]
    for step in range(3):
        log.time_step(step, recorder.Timing(*moments[step : step + 2], 0, 0))
        log.flush()
    log.clock.close()
    assert [entry["fenced"] for entry in sent] == marks
