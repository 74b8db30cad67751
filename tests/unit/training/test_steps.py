"""The numbers that `steps()` gives, and those under which a run records them, also after a retry."""

import contextlib
import itertools
import json
import linecache
import pickle
from types import SimpleNamespace
from unittest import mock

import pytest

from tpunb.guard.request_state import RequestState
from tpunb.guard.votes import Boundary
from tpunb.process.frames import starts_requests
from tpunb.protocol.requests import Earlier
from tpunb.run_log.history import rows
from tpunb.runtime import recorder
from tpunb.runtime.timing.rounds import Rounds
from tpunb.training import loop


class Crash(Exception):
    pass


class Run:
    """One rank without a cluster. Its weight `w` counts the steps that it has been trained for."""

    def __init__(self, source):
        self.source, self.log, self._landmarks, self._checkpoint = source, [], {}, None

    def _receive(self, entry):
        if not self._is_dead and entry.landmark:
            self._landmarks.update([pickle.loads(pickle.dumps(entry.landmark))])
        elif not self._is_dead:
            self.log.append(json.loads(entry.line))

    @starts_requests
    def attempt(self, crash_at=None, tells_of_checkpoints=True):
        """It crashes at the `crash_at`th call of `train` or `save`."""
        self._is_dead, calls = False, itertools.count(1)
        self.log += [{"type": "attempt"}] if self.log else []
        backend = mock.Mock(lazy=None, queue=None, **{"adds_up_arrays.return_value": False})
        log = recorder.Recorder(backend, "run", 0, 0, self._receive, Earlier(0, dict(self._landmarks)))
        state, agreed = RequestState("run", is_run=True), SimpleNamespace(boundary=Boundary())
        guard = SimpleNamespace(agree=lambda *_: agreed)
        runtime = SimpleNamespace(
            recorder=log,
            follower=None,
            tracker=None,
            backend=backend,
            guard=guard,
            held_seconds=0,
            own_thread=lambda _: state,
        )

        def may_crash():
            log.flush()
            if next(calls) == crash_at:
                self._is_dead = True
                raise Crash

        def train():
            may_crash()
            scope["w"] += 1
            log.report({"w": scope["w"]})

        def save(number):
            self._checkpoint = scope["w"], number
            if tells_of_checkpoints:
                log.numbering.note_saved(number)
            may_crash()

        w, last = self._checkpoint or (0, -1)
        log.numbering.note_restored(last)
        scope = {
            "steps": loop.steps,
            "train": train,
            "save": save,
            "w": w,
            "start": last + 1,
            "islice": itertools.islice,
        }
        name = f"<cell {hash(self.source)}.{len(self.log)}>"
        linecache.cache[name] = 0, None, self.source.splitlines(keepends=True), name
        with mock.patch.object(loop, "require_runtime", lambda _: runtime), contextlib.suppress(Crash):
            exec(compile(self.source, name, "exec"), scope)
        log.flush()
        state.suspend_loops()
        return scope

    @property
    def curve(self):
        return [(row["step"], row["w"]) for row in rows(self.log)]


@pytest.fixture(autouse=True)
def without_threads_and_clocks(monkeypatch):
    monkeypatch.setattr(recorder, "start_thread", lambda *args: None)
    monkeypatch.setattr(recorder.Recorder, "time_step", lambda *args: None)
    monkeypatch.setattr(loop, "Clocks", SimpleNamespace(read=lambda *_, **__: SimpleNamespace(wall=0, since=id)))
    monkeypatch.setattr(loop.nan_pause, "pause_if_due", lambda _: False)


EPOCH = "\n    for step in steps(4): train()\n    "
NAMED = {
    "range": f"for epoch in range(start, 5):{EPOCH}save(epoch)",
    "every other": f"for epoch in range(start, 5):{EPOCH}if epoch % 2: save(epoch)",
    "skipping": f"for epoch in range(5):\n    if epoch < start: continue{EPOCH}save(epoch)",
    "while": f"epoch = start\nwhile epoch < 5:{EPOCH}save(epoch)\n    epoch += 1",
    "function": f"def one():{EPOCH}\ndef main():\n  for epoch in range(start, 5):\n    one()\n    save(epoch)\nmain()",
    "afresh": f"for epoch in range(5):{EPOCH}",
    "own numbers": "for epoch in range(start, 5):\n  for step in steps(4 * epoch, 4 * epoch + 4): train()\n  save(epoch)",
    "zip": "for epoch in range(start, 5):\n  for step, _ in zip(steps(None), 'abcd'): train()\n  save(epoch)",
    "in mid-epoch": "for epoch in range(start // 4, 5):\n  for step in steps(w % 4, 4):\n    train()\n    save(w - 1)",
    "skipping steps": "for epoch in range(w // 4, 5):\n  for step in steps(4):\n    if step == w % 4: train(); save(w)",
}
UNNAMED = {  # only `Checkpoints` tells where these resume
    "remaining": f"for n in range(5 - start):{EPOCH}save(start + n)",
    "while True": f"while True:\n    if w == 20: break{EPOCH}if w % 8 == 0: save(w)",
    "constant": f"end, get = 20, lambda: w\nwhile get() < end:{EPOCH}if w % 8 == 0: save(w)",
    "held": "it = steps(None)\nfor epoch in range(start, 5):\n  for step, _ in zip(it, 'abcd'): train()\n  save(epoch)",
}


@pytest.mark.parametrize(("name", "tells"), [*itertools.product(NAMED, [False, True]), *((n, True) for n in UNNAMED)])
def test_a_retry_gives_the_curve_of_an_undisturbed_run_wherever_it_crashes(name, tells):
    for crash_at in range(1, 26):
        run = Run((NAMED | UNNAMED)[name])
        for crash in (crash_at, 7, None):
            run.attempt(crash, tells)
        assert run.curve == [(step, step + 1) for step in range(20)], crash_at


@pytest.mark.parametrize("scope", ["if True:", "def main():"])
@pytest.mark.parametrize(
    "head",
    [
        "for step, batch in zip(it, range(5)):",
        "for step, batch in zip(it, range(1, 6)):",
        "for batch, step in zip(range(5), it):",
        "for n, (step, batch) in enumerate(zip(it, [None] * 5)):",
        "pairs = zip(it, 'abcde')\n    for step, batch in pairs:",
        "for step in islice(it, 5):",
        "for step in [n for n in islice(it, 5)]:",
        "for step in (n // 2 for n in islice(map(lambda n: 2 * n, it), 5)):",
    ],
)
def test_a_held_iterator_skips_no_step_and_repeats_none(scope, head):
    source = f"seen = []\n{scope}\n  it = steps(20)\n  for epoch in range(3):\n    {head} seen.append(step)\n  seen.append(next(iter(it)))"
    assert Run(source + "\nmain()" * ("main" in scope)).attempt()["seen"] == list(range(16))


@pytest.mark.parametrize(
    ("loops", "firsts", "rounds"),
    [
        ([(0, 20, 20)] * 3, [0, 20, 40], 3),
        ([(1, 21, 20)] * 2, [1, 21], 2),
        ([(0, None, 7)] * 2, [0, 7], 2),  # each epoch ends with its data
        ([(11, 20, 9), (0, 20, 20)], [11, 20], 2),  # the first is resumed from a checkpoint
        ([(0, 20, 20), (20, 40, 20)], [0, 20], 2),
        ([(0, 1000, 150), (100, 1000, 30), (100, 1000, 900)], [0, 100, 100], 1),  # back to a checkpoint, twice
    ],
)
def test_epochs_count_on_and_a_rollback_keeps_its_numbers(loops, firsts, rounds):
    counter, found = Rounds(), []
    for start, stop, steps_made in loops:
        found.append(counter.begin(start, stop))
        counter.next_step = found[-1] + steps_made
    assert (found, counter.count) == (firsts, rounds)
