"""What the recorder sends while the devices are behind."""

import json
import time
from unittest import mock

import numpy as np

from tpunb.runtime import recorder


class Pending:
    shape, dtype, is_done = (), np.dtype("float32"), False

    def is_ready(self):
        return self.is_done

    def __array__(self, *args, **kwargs):
        return np.array(1.0)


def test_progress_does_not_outrun_the_curves(monkeypatch):
    monkeypatch.setattr(recorder, "start_thread", lambda *args: None)
    backend, sent = mock.Mock(lazy=None, **{"training.read_later": lambda value: value}), []
    log, losses = recorder.Recorder(backend, "run", 0, 0, lambda entry: sent.append(json.loads(entry.line)), 0), []
    for step in range(5):
        log.begin_step(step)
        losses.append(Pending())
        log.report({"loss": losses[-1]})
        log.time_step(step, 0.001, 0, 0)
        time.sleep(0.001)
    losses[0].is_done = losses[1].is_done = True
    log.flush(wait=False)
    log.flush()
    steps = [(entry["type"], entry["step"]) for entry in sent]
    assert steps == [("metrics", [0, 1]), ("steps", [0, 1]), ("metrics", [2, 3, 4]), ("steps", [2, 3, 4])]
