"""Mixes cells, pushes, runs, edits, pauses, undos and crashes, and compares the hosts with the model after each."""

import contextlib
import functools
import io
import itertools
import os
import random
import shutil
import signal
import sys
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import tpunb
from tests.support.processes import wait_until
from tests.support.weights.model import IN_PLACE, History, Run, Value, free_name

NAMES = ("state", "params", "ema")
SETUP = "import os, sys, tpunb, kinds, rates"
names, sizes, rates = st.sampled_from(NAMES), st.sampled_from([16, 16, 32]), st.sampled_from([1.0, 2.0, 3.0])
kinds = st.sampled_from(["dict", "donated", "TrainState", "NNX", "Ref"])

LOOP = "for _ in tpunb.steps(None):\n{indent}    {local} = kinds.advance({local}, lr * rates.rate())\n"
SCRIPT_LOOP = "while True:\n{indent}    {local} = kinds.advance({local}, {lr} * rates.rate())\n"
FORMS = {
    "cell": LOOP,
    "function": f"def train({{local}}):\n    {LOOP}    return {{local}}\n{{target}} = train({{source}})",
    "namesake": f"def own():\n    {{local}} = {{fresh}}\n    {LOOP}own()",
    "script": f"import kinds, rates\n{{local}} = {{fresh}}\n{SCRIPT_LOOP}",
    "script's function": f"import kinds, rates\ndef main():\n    {{local}} = {{fresh}}\n    {SCRIPT_LOOP}main()",
}


class Failed(BaseException):
    """Has the sequence and all that it printed. Hypothesis would run it again, which gives other timings."""


def action(**strategies):
    """A rule that says when it is taken."""

    def decorate(method):
        @functools.wraps(method)
        def printing(self, *args, **named):
            print(">>>", method.__name__, *args, named or "")
            method(self, *args, **named)

        return rule(**strategies)(printing)

    return decorate


def idle(machine):
    return machine.run is None


def paused(machine):
    return machine.run is not None and machine.run.is_paused


class Weights(RuleBasedStateMachine):
    scripts = itertools.count()

    def __init__(self, tpu, counts, crash_odds, log):
        super().__init__()
        self.tpu, self.counts, self.crash_odds = tpu, counts, crash_odds
        self.log = log
        log.truncate(log.seek(0))
        self.cells, self.protected, self.replaced = {}, {}, {}  # a donated variable's value is None
        self.run = self.handle = self.script = self.source = None
        self.numbers = itertools.count(1 << 16, 1 << 16)  # so far apart that no run gets from one to the next
        self.lr = self.file_rate = 1.0
        self.ancestors = set()  # others were built from these, so a pause may refuse to assign them
        self.crashes = ""  # when a worker is to be killed, which happens once at most

    def fresh(self, kind, size):
        return Value(kind, size, next(self.numbers))

    def look(self):
        views = self.tpu.eval(f"kinds.describe(globals(), {NAMES})")
        assert all(view == views[0] for view in views), views
        return {name: value and Value(*value) for name, value in views[0].items()}

    def assigned(self, name, value):
        self.cells[name] = value
        if name in self.protected:
            self.protected[name].note(value)

    def is_free(self, name):
        """Whether a cell means the cells' own variable by this name, and the run has nothing to do with that."""
        return self.run is None or name not in (self.run.local, self.run.target, self.source, *self.ancestors)

    @initialize(first=st.tuples(*[st.tuples(kinds, sizes, st.booleans())] * 3), dice=st.integers(0, 1 << 32))
    def begin(self, first, dice):
        self.counts["sequences"] += 1
        chance = random.Random(f"{first} {dice}")  # Hypothesis favours small numbers, and these choices cost time
        if chance.randrange(self.crash_odds) == 0:
            self.crashes = chance.choice(["when idle", "in a run", "in a retried run", "in a retried run"])
        self.edit_rate(1.0)
        self.tpu.run(f"tpunb.forget()\nfor _ in [_ for _ in globals() if _.startswith({NAMES})]: del globals()[_]")
        self.tpu.push({"lr": 1.0})
        for name, (kind, size, is_protected) in zip(NAMES, first):
            self.assign(name, kind, size)
            if is_protected:
                self.protect(name)
        for name in NAMES[:2]:  # so that there is something to undo
            self.step(name, True)
        if self.crashes.endswith("run") or chance.random() < 0.3:
            new = chance.choice(first)[:2]
            self.start(chance.choice(list(FORMS)), chance.choices(NAMES, k=3), new)

    def teardown(self):
        if isinstance(error := sys.exception(), Exception):
            raise Failed(self.log.getvalue()) from error
        try:
            if self.crashes and sys.exception() is None:
                self.crash(1, True)
                self.the_hosts_have_what_the_model_has()
            if self.run and sys.exception() is None:
                self.stop()
                self.the_hosts_have_what_the_model_has()
        except Exception as error:
            raise Failed(self.log.getvalue()) from error
        if self.handle and self.handle.state in ("running", "paused"):
            self.handle.stop()
        self.tpu.protect(off=True)
        if self.script:
            self.script.unlink()

    @invariant()
    def the_hosts_have_what_the_model_has(self):
        self.counts["actions"] += 1
        run, found = self.run, self.look()
        if run is None:
            assert found == self.cells, (found, self.cells)
            assert sorted(self.tpu.protect().names) == sorted(self.protected)
        else:
            free = [name for name in self.cells if self.is_free(name)]
            assert {name: found.get(name) for name in free} == {name: self.cells[name] for name in free}, found
            assert not run.is_paused or found[run.local] == run.value, (found, run)

    # Cells. They also run beside a run, and in a pause.

    @action(name=names, kind=kinds, size=sizes)
    def assign(self, name, kind, size):
        if self.is_free(name):
            self.assigned(name, value := self.fresh(kind, size))
            self.tpu.run(f"{name} = {value.code}")

    @action(name=names, assigns=st.sampled_from([True, True, True, False]))
    def step(self, name, assigns):
        if self.is_free(name) and (value := self.cells.get(name)):
            self.tpu.run(f"{name} = kinds.bump({name})" if assigns else f"kinds.bump({name});")
            lost = None if value.kind == "donated" else value
            self.assigned(name, value.plus(1) if assigns or value.kind in IN_PLACE else lost)

    @action(name=names, size=sizes)
    def push(self, name, size):
        if self.is_free(name):
            self.assigned(name, value := Value("dict", size, -next(self.numbers)))  # unlike any of a script's
            self.tpu.push({name: {"dict": np.full(size, value.number, np.float32)}})

    @action(name=names)
    def protect(self, name):
        if self.is_free(name) and self.cells.get(name):
            self.tpu.protect(name)
            self.protected.setdefault(name, History(self.cells[name]))

    @precondition(idle)
    @action(name=names)
    def unprotect(self, name):
        if self.protected.pop(name, None):
            self.tpu.protect(name, off=True)

    @action(name=names)
    def undo(self, name):
        if not self.is_free(name):
            return
        if name in self.protected and (value := self.protected[name].undo(self.cells.get(name) is not None)):
            self.cells[name] = value
        elif name not in self.protected and name in self.replaced:
            earlier = self.replaced.pop(name)
            self.replaced |= {name: self.cells[name]} if name in self.cells else {}
            self.cells[name] = earlier
        else:
            with pytest.raises(tpunb.TpunbError, match="no other value|not protected"):
                self.tpu.undo(name)
            return
        self.counts["undos"] += 1
        self.tpu.undo(name)

    @action(rate=rates, is_pushed=st.booleans())
    def set_rate(self, rate, is_pushed):
        if self.run is None or (self.run.is_paused and not self.run.is_script):
            self.tpu.push({"lr": rate}) if is_pushed else self.tpu.run(f"lr = {rate}")
            if self.run:
                self.run.assignments.append((self.run.steps, rate * self.pinned_rate))
            self.lr = rate

    @action(rate=rates)
    def edit_rate(self, rate):
        self.file_rate = rate
        Path("rates.py").write_text(f"def rate(): return {rate}  # {time.time_ns()}\n")
        if self.script:
            self.script.write_text(self.script.read_text().replace(" * rates", " * 7 * rates"))

    # Runs.

    @precondition(idle)
    @action(form=st.sampled_from(list(FORMS)), three=st.tuples(names, names, names), new=st.tuples(kinds, sizes))
    def start(self, form, three, new):
        local, source, target = three if form == "function" else (three[0],) * 3
        start = self.cells.get(source) if form in ("cell", "function") else self.fresh(*new)
        if start is None:
            return
        if start.kind in (*IN_PLACE, "donated") or target in self.protected:
            target = source  # the model has no two names for one object
        if self.script:
            self.script.unlink()
        if form not in ("cell", "function"):
            source = target = None
        self.ancestors |= {source} - {target}
        self.source, self.script, self.pinned_rate = source, None, self.file_rate
        self.run = run = Run(form, local, target, start, self.lr * self.file_rate, "retried" in self.crashes)
        run.history = self.protected.get(target)
        indent = "" if form in ("cell", "script") else "    "
        code = FORMS[form].format(
            local=local, source=source, target=target, fresh=start.code, lr=self.lr, indent=indent
        )
        code = f"import sys\nsys.steps_made = 0\n{code}"
        self.tpu.run("sys.steps_made = 0")
        self.counts[f"runs of a {form}"] += 1
        if run.is_script:
            self.script = Path(f"fit{next(self.scripts)}.py")
            self.script.write_text(code)
            self.handle = self.tpu.run_script(self.script, background=True, retries=int(run.has_retry))
        else:
            self.handle = self.tpu.train(code, background=True, retries=int(run.has_retry))
        self.pause()

    @precondition(lambda self: self.run and not self.run.is_paused)
    @action()
    def pause(self):
        run = self.run
        while True:
            assert self.handle.pause().state == "paused", self.handle.dashboard()
            (steps,) = set(self.tpu.eval("getattr(sys, 'steps_made', 0)"))
            if steps > run.steps:
                break
            self.handle.resume()
        run.steps, run.is_paused = steps, True
        namesake = self.protected.get(run.local) if run.local != run.target else None
        if run.history is None and namesake and namesake.newest.size == run.value.size:
            run.history, run.is_temporary = History(run.value, change=run), True
        if run.history:
            run.history.note(run.value, run)

    @precondition(paused)
    @action()
    def resume(self):
        self.handle.resume()
        self.run.is_paused = False

    @precondition(paused)
    @action()
    def protect_in_the_pause(self):
        run = self.run
        self.tpu.protect(run.local)
        run.history, run.is_temporary = run.history or History(run.value), False
        if run.target:
            self.protected[run.target] = run.history

    @precondition(paused)
    @action()
    def assign_in_the_pause(self):
        run = self.run
        if run.start.kind not in IN_PLACE or run.form != "function":  # where the caller would keep the old object
            value = self.fresh(*run.start[:2])
            self.tpu.run(f"{run.local} = {value.code}")
            run.assignments.append((run.steps, value))
            if run.history:
                run.history.note(value)

    @precondition(paused)
    @action()
    def undo_in_the_pause(self):
        run = self.run
        previous = run.history and run.history.previous
        if previous and previous[:2] == run.start[:2]:
            self.tpu.undo(run.local)
            run.assignments.append((run.steps, run.history.undo(True)))
            self.counts["undos in a pause"] += 1
        elif not previous and run.local not in self.replaced:
            with pytest.raises(tpunb.TpunbError, match="no other value|not protected"):
                self.tpu.undo(run.local)

    @precondition(lambda self: self.run and not self.crashes.endswith("run"))
    @action()
    def stop(self):
        run = self.run
        self.handle.stop()
        (run.steps,) = set(self.tpu.eval("sys.steps_made"))
        self.run, self.source = None, None
        if run.history:
            run.history.note(run.value, run)
        name, stays = run.target, run.history and not run.is_temporary
        if run.form == "script":
            if run.local in self.cells:
                self.replaced[run.local] = self.cells[run.local]
                assert f"replaced the cells' `{run.local}`" in repr(self.handle.dashboard())
            self.cells[run.local] = run.value
            if run.local in self.protected:
                self.protected[run.local].note(run.value)
        elif run.form == "script's function":
            assert self.look()[run.local] == run.value
            self.tpu.run("tpunb.forget()")
            self.replaced = {}
        if stays and not name:
            others = set(self.cells) - {run.local} if run.is_script else set(self.cells)
            name = free_name(run.local, self.scope_word(run), others | set(self.protected))
            if name != run.local and run.form == "script":
                self.tpu.protect(name, off=True)  # the model has no two names for one object
                self.tpu.run(f"del {name}")
                return
            self.protected[name] = run.history
        if name:
            self.cells[name] = run.value

    def scope_word(self, run):
        return {"namesake": "own", "script's function": "main"}.get(run.form) or self.script.stem

    # Crashes.

    @precondition(lambda self: self.crashes and idle(self) == (self.crashes == "when idle"))
    @action(host=st.integers(0, 1), replay=st.booleans())
    def crash(self, host, replay):
        self.crashes, run, mark = "", self.run, self.log.tell()
        pids = self.tpu.eval("os.getpid()")
        os.kill(pids[host], signal.SIGKILL)
        self.replaced = {}
        if run and run.has_retry and self.has_retried(pids):
            return
        if run:
            wait_until(lambda: self.handle.state == "failed")
        self.counts["restarts in a run" if run else "restarts"] += 1
        self.tpu.restart(replay=replay)
        printed = self.log.getvalue()[mark:] + (repr(self.handle.dashboard()) if run else "")
        if not replay:
            self.tpu.run(f"{SETUP}; lr = {self.lr}")
        self.run = self.source = None
        if run:
            self.take_run_variable(run, printed)
        self.check_unprotected(printed)
        assert self.tpu.pull("lr") == self.lr or run and run.has_retry and "`lr`" in printed

    def has_retried(self, pids):
        run, handle = self.run, self.handle

        def is_back():
            with contextlib.suppress(tpunb.TpunbError):  # it is restarting the slice
                return handle.state == "failed" or self.tpu.eval("os.getpid()") != pids

        wait_until(is_back, 30)
        if handle.state == "failed":
            assert run.is_script and run.assignments, handle.dashboard()  # as a script's steps can't be matched
            self.counts["refused retries"] += 1
            return False
        self.counts["retries"] += 1
        run.is_paused = False
        self.check_unprotected(repr(handle.dashboard()))
        self.pause()
        assert self.tpu.pull("lr") == self.lr  # now that it has passed the steps of all assignments
        return True

    def take_run_variable(self, run, printed):
        """The run's variable is back with a value that it had, under a name that cost no other variable its own."""
        found = self.look()
        name = run.target or free_name(run.local, self.scope_word(run), set(self.protected))
        if run.history and not run.target and f"{run.local}_in_" in printed:  # as a replayed push has its name
            name = next(one for one in found if one.startswith(f"{run.local}_in_") and one not in self.protected)
        if run.history:
            assert run.may_have_had(found[name]), (found, printed)
            run.history.note(found[name], run)
            self.protected[name] = run.history

    def check_unprotected(self, printed):
        """Protected variables are back. Any other one is gone, or has its latest value, or is named."""
        found = self.look()
        if self.run and self.run.is_script and found.get(self.run.local, self.run.start).number > 0:
            found.pop(self.run.local, None)  # the script's, which a cell sees if it has none
        for name in {*self.cells, *found} - {self.source}:
            if name in self.protected:
                self.cells[name] = self.protected[name].newest
            elif name in found:
                assert found[name] == self.cells.get(name) or f"`{name}`" in printed, (name, found, printed)
                self.cells[name] = found[name]
            else:
                self.cells.pop(name)


def try_sequences(tpu, count, first_seed=0, crash_odds=3):
    """Runs them in the present directory, and returns how often each thing happened. One in `crash_odds` may crash."""
    shutil.copy(Path(__file__).with_name("kinds.py"), ".")
    Path("rates.py").write_text("def rate(): return 1.0\n")
    tpu.sync()
    tpu.run(SETUP, setup=True)
    counts, log = Counter(), io.StringIO()
    chosen = settings(
        max_examples=count,
        stateful_step_count=16,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
        deadline=None,
        database=None,
        derandomize=False,
    )
    with contextlib.redirect_stdout(log), contextlib.redirect_stderr(log):
        run_state_machine_as_test(seed(first_seed)(lambda: Weights(tpu, counts, crash_odds, log)), settings=chosen)
    return counts
