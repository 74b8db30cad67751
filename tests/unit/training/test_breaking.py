"""Stop leaves the loops around `steps()` exactly as `break` would, or not at all."""

import contextlib
import itertools
import linecache
import sys
import textwrap

import pytest

from tpunb.process.frames import starts_requests
from tpunb.training.breaking import Breaker, describe_skipped_code

LOOPS = [
    "for epoch in range(5):\n    stop_in(epoch)\n    log(epoch)\n    BREAK",
    "for epoch in iter(\n    range(5)\n):\n    for step in stop_in(epoch): log(step)\n    BREAK\nelse:\n    log('else')",
    "epoch = 0\nwhile True:\n    epoch += 1\n    stop_in(epoch)\n    BREAK\n    if epoch > 5: break",
    "epoch = 0\nwhile log(epoch) or epoch < 5:\n    epoch += 1\n    stop_in(epoch)\n    BREAK\n    if epoch: continue\n    log(0)",
    "for a in 'ab':\n  for b in 'cd':\n    for epoch in range(5):\n      stop_in(epoch)\n      BREAK\n    BREAK\n  log(a)\n  BREAK",
    "if log:\n  for epoch in range(5):\n    with noted():\n      stop_in(epoch)\n    BREAK\nelse:\n  log('else')",
]
FOLLOWING = [
    "log(epoch)",
    "log(\n    [epoch],\n)",
    "kept = (\n    epoch\n)\nlog(kept)",
    "with noted():\n    log(epoch)",
    "for other in 'xy':\n    log(other)",
    "log([n for n in range(epoch)])",
    "try:\n    log(epoch)\nfinally:\n    log('finally')",
    "@log\nclass Later: pass",
]
AROUND = ["BODY", "with noted():\n    log('first')\n    BODY", "try:\n    BODY\nfinally:\n    log('last')"]


def nest(template, body):
    line = next(line for line in template.split("\n") if "BODY" in line)
    return template.replace(line, textwrap.indent(body, line.partition("BODY")[0]))


@starts_requests  # or the test's own loops would be left too
def run(source, uses_breaker=True, edited=None):
    """What `source` logs when it is stopped in epoch 2."""
    logged, stops = [], []

    def stop_in(epoch):
        if epoch == 2 and not stops:
            stops.append(Breaker() if uses_breaker else None)
        return [0]

    @contextlib.contextmanager
    def noted():
        yield
        logged.append("exit")

    source = source.replace("BREAK", "pass" if uses_breaker else "if stops: break")
    linecache.cache["<epochs>"] = (0, None, (edited or source).splitlines(keepends=True), "<epochs>")
    names = {"log": lambda value: logged.append(str(value)), "stop_in": stop_in, "noted": noted, "stops": stops}
    trace = sys.gettrace()
    exec(compile(source, "<epochs>", "exec"), names | {"describe": describe_skipped_code})
    assert sys.gettrace() is trace
    return logged


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("scope", ["pass\nBODY", "def train():\n    BODY\ntrain()"])
def test_stop_is_a_break_whatever_follows_the_loop(scope):
    for loop, following, around in itertools.product(LOOPS, FOLLOWING, AROUND):
        source = nest(scope, nest(around, f"{loop}\n{following}"))
        assert run(source) == run(source, uses_breaker=False), source


def test_the_loops_of_callers_and_generators_and_one_line_loops_end_too():
    source = "def one(epoch):\n    stop_in(epoch)\n    log(epoch)\nfor epoch in range(5): one(epoch)\nlog('saved')"
    assert run(source) == ["0", "1", "2", "saved"]
    source = "def all():\n  for epoch in range(5):\n    stop_in(epoch)\n    yield epoch\n  yield 'end'\nfor n in all(): log(n)"
    assert run(source) == ["0", "1", "2", "end"]


@pytest.mark.parametrize(
    "around",
    [
        "with noted():\n    BODY\nlog('saved')",
        "try:\n    BODY\nfinally:\n    log('last')\nlog('saved')",
        "try:\n    pass\nfinally:\n    BODY\n    log('saved')",
        "def train():\n    BODY\ntrain()\nlog('saved')",
    ],
)
def test_a_loop_with_no_safe_way_out_goes_on(around):
    logged = run(nest(around, LOOPS[0]))
    assert logged[:5] == list("01234") and logged[-1] == "saved"


READS = "try:\n    log(best)\nexcept UnboundLocalError:\n    log('unbound')\nlog(sorted(locals()))"


def test_a_variable_that_was_never_assigned_stays_unbound():
    loop = "for epoch in range(5):\n    stop_in(epoch)\n    if epoch == 4: best = 1\n    BREAK"
    for following, around in itertools.product(FOLLOWING, AROUND):
        source = nest("def train():\n    BODY\ntrain()", nest(around, f"{loop}\n{following}\n{READS}"))
        assert "unbound" in run(source) and run(source) == run(source, uses_breaker=False), source


def test_no_code_runs_without_a_value_that_the_compiler_has_counted_on():
    loop = (
        "epoch = 0\nwhile True:\n    stop_in(epoch := epoch + 1)\n    if epoch < 4: continue\n    best = 1\n    break"
    )
    logged = run(nest("def train():\n    BODY\ntrain()", f"{loop}\n{READS}"))
    assert logged[0] == ("unbound" if sys.version_info < (3, 12) else "1")  # there, the loop goes on


def test_source_that_was_edited_is_not_trusted():
    source = "for epoch in range(4):\n    stop_in(epoch)\n    log(epoch)\nlog('saved')"
    assert run(source, edited=source.replace("    log", "log")) == [*"0123", "saved"]


def test_the_warning_names_the_first_statement_that_is_skipped():
    (warning,) = run("with noted():\n    for epoch in [0]:\n        log(describe())\n        pass\nsave = 1")[:1]
    assert "at epochs, line 3: log(describe())" in warning and "from epochs, line 5: save = 1" in warning
