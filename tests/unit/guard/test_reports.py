"""A refusal speaks of the user's own names and values. Each host's cell runs here, until it calls `launch`."""

from types import SimpleNamespace

import pytest

from tpunb.backends.jax.guard import launches, stamps
from tpunb.guard.marks import Marker
from tpunb.guard.origins import Kind, Maker
from tpunb.guard.reports import Departure, describe_divergence
from tpunb.guard.votes import Divergence, Launch, Reason
from tpunb.runtime.clues import find_clues

SITE = (("<cell 1>", 1),)
PAIR = Maker(Kind.COMPUTED, "make()", SITE, name=7)


class Sharded:
    def __init__(self, position):
        self.origin = PAIR, position


def origins(value, quickly):
    parts = {f"[{key!r}]": part for key, part in value.items()} if type(value) is dict else {"": value}
    return {None: {path: part.origin for path, part in parts.items() if isinstance(part, Sharded)}}


def report(code, reason=Reason.PROGRAM, label="1"):
    backend = SimpleNamespace(origins=origins, origin=launches.origin, own_value=launches.own_value)
    launch = eval(compile("lambda *given: (_ for _ in ()).throw(KeyError(*given))", "<frozen>", "eval"))
    proposals, departures = {}, {}
    for host in range(3):
        variables = {"host": host, "launch": launch, "x": Sharded(0), "y": Sharded(1), "__name__": "__main__"}
        with pytest.raises(KeyError) as caught:
            exec(compile(code, "<cell 1>", "exec"), variables)
        given = caught.value.args if reason is Reason.ARGUMENTS else ()
        arguments = [getattr(value, "origin", None) or stamps.origin_of(value) for value in given]
        marks = tuple(Marker().mark(label, None, origin) for origin in arguments)
        proposals[host] = Launch(None, SITE, "f()", int(reason is Reason.PROGRAM and host > 0))
        departures[host] = Departure(True, ["line 1"], marks, find_clues(caught.value, arguments, backend))
    return describe_divergence(Divergence(reason, proposals), departures, 3)


RATE = "import dataclasses, functools, jax, numpy as np\nrate = 0.2 if host else 0.1\n"
CONFIG = "@dataclasses.dataclass\nclass Config:\n    lr: float\n    unused: bool\ncfg = Config(rate, host > 0)\n"


@pytest.mark.parametrize(
    ("code", "name"),
    [
        ("launch(jax.jit(lambda a: rate * a), host)", "`rate`"),
        ("def inner(a): return rate * a\n@jax.jit\ndef step(a): return inner(a)\nlaunch(step)", "`rate`"),
        ("def make(lr): return jax.jit(lambda a: lr * a)\nstep = make(rate)\nlaunch(step)", "`lr`"),
        ("def main(lr):\n    launch(lambda a: lr * a)\nmain(rate)", "`lr`"),
        ("def step(a, lr=rate): return a * lr\nlaunch(step)", "`lr`"),
        ("step = jax.jit(functools.partial(lambda a, lr: a * lr, lr=rate))\nlaunch(step)", "`lr` inside `step`"),
        (f"{CONFIG}launch(lambda a: a * cfg.lr)", "`cfg.lr`"),
        ("cfg = {'lr': rate, 'unused': host > 0}\nlaunch(lambda a: a * cfg['lr'])", "`cfg['lr']`"),
        ("class Model:\n    def __call__(self, a): return a * self.lr\nm = Model(); m.lr = rate\nlaunch(m)", "`m.lr`"),
        ("lr = jax.numpy.float32(rate); other = host > 0; launch(lambda a: a * lr)", "`lr`"),
        ("lr = np.float32(rate); launch(lambda rate: rate * lr)", "`lr`"),
    ],
)
def test_a_constant_that_differs_is_named_with_its_values(code, name):
    lead, _, rest = report(RATE + code).partition("\n\n")
    assert lead.splitlines()[1:] == [f"{name} is 0.1 on host 0 and 0.2 on hosts 1-2."]
    assert rest.startswith("  hosts 0-2: about to run f()\n")


def test_constants_that_cannot_be_shown_or_that_a_library_holds():
    assert "`mask` holds different numbers" in report(f"{RATE}mask = np.arange(9) * rate\nlaunch(lambda a: a * mask)")
    pytest.importorskip("optax")
    code = f"{RATE}import optax\ntx = optax.adam(rate)\nlaunch(lambda g, s: tx.update(g, s))"
    assert "inside `tx` is -0.1 on host 0 and -0.2 on hosts 1-2." in report(code)


def test_a_value_that_does_not_explain_the_difference_is_not_blamed():
    assert "`" not in report("last, same = host == 2, 1\nlaunch(lambda a: a * last * same)")


def test_different_arrays_have_the_users_names():
    text = report("chosen = y if host else x\nlaunch(chosen)", Reason.ARGUMENTS)
    assert text.startswith(
        "`chosen`, argument 1 of f(), is not the same array on all hosts: host 0 has `x`, hosts 1-2 have `y`."
    )
    assert "host 0: result 1 of make()" in text and "hosts 1-2: result 2 of make()" in text
    assert "The lines are the same" not in text
    text = report("state = {'w': x}; del x\nlaunch(y if host else state['w'])", Reason.ARGUMENTS, "w")
    assert text.startswith("The argument `w` of f() is") and "host 0 has `state['w']`, hosts 1-2 have `y`." in text


def test_a_number_that_differs_has_the_users_name():
    text = report(f"{RATE}launch(rate)", Reason.ARGUMENTS, "lr")
    assert text.startswith("`rate`, the argument `lr` of f(), is 0.1 on host 0 and 0.2 on hosts 1-2.")


def test_a_text_that_differs_is_not_quoted_as_it_may_be_a_secret():
    text = report(f"{RATE}token = f'secret-{{host > 0}}'\nlaunch(lambda a: (token, a * rate))")
    assert "secret-" not in text and "`rate` is 0.1 on host 0 and 0.2 on hosts 1-2.\n`token` differs between" in text
