"""Which variable of a running function stands for a protected one. The expected value is what Python then assigns."""

import sys

import pytest

from tpunb.process import frame_locals
from tpunb.process.references.statements import stack_at
from tpunb.protection.variables import following
from tpunb.protection.variables.following import StandIn
from tpunb.protection.variables.homes import ABSENT, Variable
from tpunb.transport.serialization import remember_source

FUNCTIONS = """
import functools, types
def decorated(function):
    @functools.wraps(function)
    def wrapper(*args, **options):
        return function(*args, **options)
    return wrapper
def train(state):
    state = state + 1
    look()
    return state
def renaming(first, other):
    state, weights = -1, first + 1
    look()
    return "losses", (weights, state)
def epochs(start):
    params = start
    for _ in range(1):
        params = train(params)
    return params
def converting(rate, state):
    state += 1
    look()
    return int(state)
def unrelated():
    state = -1
    look()
def boxed(state):
    box = types.SimpleNamespace(params=state + 1)
    look()
    return box.params
@decorated
def wrapped(state):
    own = state + 1
    look()
    if own is None:
        return own
    return own
class Trainer:
    def fit(self, state):
        state += 1
        look()
        return [state][0]
def with_global():
    global state
    state = train(state)
def best_of(state):
    best = 0
    state += 1
    look()
    return best
convert = functools.partial(converting, 0.1)
def stale(state):
    own = state + 1
    look()
    return int(own)
"""


def read(variable):
    home = variable.home
    return (home if isinstance(home, dict) else frame_locals.read(home)).get(variable.name, ABSENT)


def run(line, look):
    source, namespace = f"{FUNCTIONS}state, other = 10, 20\n{line}\n", {}
    namespace["look"] = lambda: look(stack_at(sys._getframe(1)), namespace)
    remember_source(filename := f"<{line}>", source.splitlines(keepends=True))
    exec(compile(source, filename, "exec"), namespace)
    return namespace


@pytest.mark.parametrize(
    "line",
    [
        "state = train(state)",
        "state = train(other)",
        "other = train(state)",
        "train(state)",
        "unrelated()",
        "_, (state, other) = renaming(state, other)",
        "_, (other, _) = renaming(other, state)",
        "state = epochs(state)",
        "state: int = converting(0.1, state)",
        "state = converting(state=state, rate=other)",
        "state = int(train(state))",
        "state = boxed(state)",
        "state = wrapped(state)",
        "state = (Trainer()\n    .fit(state))",
        "with_global()",
        "state = convert(state)",
        "state = best_of(state)",
        "for _ in range(1):\n    other = other + 1; state = train(state)",
    ],
)
def test_the_stand_in_has_what_the_variable_gets(line):
    seen = []

    def look(stack, namespace):
        found = next(following.stand_ins(stack, StandIn(Variable(namespace, "state"), 0)), None)
        seen.append(found.value(read) if found else namespace["state"])

    assert [run(line, look)["state"]] == seen


def test_a_parameter_that_never_changes_stands_for_nothing():
    def look(stack, namespace):
        variable = Variable(namespace, "state")
        assert not list(following.stand_ins(stack, StandIn(variable, 0)))
        assert stack[following.assigning_level(stack, variable)].frame.f_code.co_name == "stale"

    assert run("state = stale(state)", look)["state"] == 11


@pytest.mark.parametrize(
    ("line", "inner", "outer"),
    [
        ("other = epochs(state)", "state", "other"),
        ("_, (other, _) = renaming(state, 0)", "weights", "other"),
        ("stale(other)", "state", "other"),  # which is only another name for it
        ("train(state)", "state", None),
        ("state = best_of(state)", "state", None),
        ("unrelated()", "state", None),
    ],
)
def test_a_functions_variable_leads_to_the_one_that_it_becomes(line, inner, outer):
    seen = []

    def look(stack, namespace):
        variable = Variable(stack[-1].frame, inner)
        seen.append(following.outermost(stack, variable, read) == (Variable(namespace, outer) if outer else variable))

    run(line, look)
    assert seen == [True]
