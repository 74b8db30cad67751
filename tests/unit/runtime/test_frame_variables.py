"""These run on every supported Python, as 3.13 keeps a frame's variables in another way."""

import sys
import weakref

import pytest

from tpunb.process import frame_locals, frames, hooks, patches
from tpunb.process.references.assigning import assign
from tpunb.runtime.frame_variables import locals_of, shown_behind, shown_in


class Weights:
    pass


def look():
    return locals_of(sys._getframe(1))


def pause(code="pass", show=shown_in):
    """Runs a cell while the caller is paused."""
    frame = sys._getframe(1)
    with show(frame.f_globals, [frame]):
        exec(code, frame.f_globals)


class Ending:
    """An iterator that looks at the loop's variables when it has run out."""

    def __iter__(self):
        return self

    def __next__(self):
        frames.values_of(sys._getframe(1), ["lr"])
        raise StopIteration


@pytest.mark.parametrize("disturb", [look, pause, Ending, lambda: None], ids=["look", "pause", "loop", "plain Python"])
def test_what_a_function_took_from_locals_stays_as_it_was(disturb):
    def train(lr, steps):
        config = locals()
        del config["steps"]
        config["name"] = "first"
        lr, later = 0.5, 7
        for _ in disturb() or ():
            pass
        return config, (lr, steps, later)

    config, variables = train(0.1, 3)
    assert config == {"lr": 0.1, "name": "first", "disturb": disturb}
    assert variables == (0.5, 3, 7)


def test_only_a_functions_own_plain_variables_are_seen():
    def train(lr):
        shared = 1
        if not lr:
            unassigned = None  # noqa: F841
        (lambda: shared)()
        return look()

    assert train(0.1) == {"lr": 0.1, "shared": 1}
    scope = {"look": look}
    exec("seen = look()", scope)
    assert scope["seen"] == {}


def test_an_assignment_reaches_plain_and_shared_variables_of_a_paused_frame():
    def train(lr, decay):
        config = locals()
        pause("lr *= 2; decay = 9")
        return lr, (lambda: decay)(), config

    assert train(0.25, 1) == (0.5, 9, {"lr": 0.25, "decay": 1})
    assert "lr" not in globals()


def test_an_assignment_behind_a_running_frame_does_not_reach_it(capsys):
    def train(rate):
        pause("rate = 3", shown_behind)
        return rate

    assert (train(1), globals().pop("rate")) == (1, 3)
    assert "The run keeps its own `rate`" in capsys.readouterr().err


@pytest.mark.parametrize("disturb", [look, pause])
def test_a_frame_that_was_looked_at_lets_go_of_its_old_values(disturb):
    def train():
        weights = Weights()
        old = weakref.ref(weights)
        disturb()
        weights = Weights()
        return old()

    assert train() is None


@pytest.mark.parametrize("disturb", [locals_of, lambda frame: assign(frame, "lr", 2)], ids=["read", "assign"])
def test_a_shared_variable_that_is_written_meanwhile_keeps_its_value(disturb):
    def train(lr):
        loaded = 0

        def load():  # a profile function stands in for a thread that runs at every chance
            nonlocal loaded
            loaded += 1
            calls.append(1)

        frame, calls = sys._getframe(), []
        sys.setprofile(lambda at, *_: at is frame or load())
        try:
            disturb(frame)
        finally:
            sys.setprofile(None)
        return loaded, len(calls)

    loaded, calls = train(1)
    assert loaded == calls > 0


def test_an_assignment_that_has_no_effect_says_so(monkeypatch, capsys):
    monkeypatch.setattr(frame_locals, "write", lambda *_: None)
    monkeypatch.setattr(hooks.FRAME_LOCALS, "is_on", False)
    monkeypatch.setattr(patches, "_failures", {})
    assign(sys._getframe(), "weights", 1)
    assert "`weights` is not changed in test_an_assignment" in capsys.readouterr().err
    assert [failure.name for failure in patches.failed_hooks()] == [hooks.FRAME_LOCALS.name]
