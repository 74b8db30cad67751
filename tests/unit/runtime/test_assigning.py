"""An assignment in a pause takes effect, or is refused with what to type. Each script adds its rate to a weight."""

import ast
import linecache
import re
import sys
import textwrap
from types import SimpleNamespace

import jax
import pytest

from tpunb.backends.jax import arrays, compiling
from tpunb.model.errors import TpunbError
from tpunb.process.references.statements import stack_at
from tpunb.runtime.assigning.assignments import Assignments
from tpunb.runtime.frame_variables import shown_in
from tpunb.runtime.weights.finding import LatestStep

PRELUDE = """
import dataclasses, functools, types, jax, numpy as np
def adder(rate):
    scaled = 1.0 * rate
    return lambda w: w + scaled
"""


class Script:
    """It calls `pause()` before each of its four steps. Before the second, the cells run."""

    def __init__(self, path, monkeypatch):
        self._path, self._monkeypatch = path, monkeypatch
        self.refusals, self.clears, self._pauses = [], 0, 0

    def run(self, source, *cells):
        """A cell of None types what the last refusal has said. Returns the weight at the end."""
        self._path.write_text(PRELUDE + textwrap.dedent(source))
        self._cells, scope = cells, {"__name__": "__main__", "pause": self._pause}
        exec(compile(self._path.read_text(), str(self._path), "exec"), scope)
        return float(scope["w"])

    def clear_caches(self):
        self.clears += 1
        jax.clear_caches()

    def _pause(self):
        self._pauses += 1
        stack = [
            level for level in stack_at(sys._getframe(1)) if str(self._path.parent) in level.frame.f_code.co_filename
        ]
        for cell in self._cells if self._pauses == 2 else ():
            try:
                self._run_cell(cell or re.search(r"%tpu (.*)", self.refusals[-1])[1], stack)
            except TpunbError as error:
                self.refusals.append(str(error))

    def _run_cell(self, cell, stack):
        backend, namespace = SimpleNamespace(arrays=arrays, compiler=compiling, trace_cache=self), {}
        self._monkeypatch.setitem(linecache.cache, "<cell 1>", (0, None, cell.splitlines(True), "<cell 1>"))
        users = [level.frame for level in reversed(stack) if level.frame.f_code.co_filename == str(self._path)]
        with shown_in(namespace, users) as shown:
            assignments = Assignments(backend, namespace, stack, shown, LatestStep())
            for statement in ast.parse(cell).body:
                code = compile(ast.Module([statement], []), "<cell 1>", "exec")
                assignments.before_statement(code)
                exec(code, namespace)
            assignments.at_request_end()


@pytest.fixture
def script(tmp_path, monkeypatch, caplog):
    yield Script(tmp_path / "fit.py", monkeypatch)
    assert not caplog.get_records("call")


CAPTURED = {
    "global": """
        lr, w = 1.0, 0.0
        step = jax.jit(lambda w: w + lr)
        for _ in range(4):
            pause()
            w = step(w)
    """,
    "closure": """
        def main(lr):
            step, w = jax.jit(lambda w: w + lr), 0.0
            for _ in range(4):
                pause()
                w = step(w)
            return w
        w = main(1.0)
    """,
    "the caller's global": """
        rate, w = 1.0, 0.0
        step = jax.jit(lambda w: w + rate)
        def epoch(w, lr):
            for _ in range(2):
                pause()
                w = step(w)
            return w
        for _ in range(2):
            w = epoch(w, rate)
    """,
}


@pytest.mark.parametrize("where", CAPTURED)
def test_a_value_that_the_step_has_captured_takes_effect(script, where):
    assert script.run(CAPTURED[where], "lr = 10.0") == 1 + 3 * 10 and not script.refusals


def test_a_later_statement_of_the_cell_finds_it_in_effect(script):
    assert script.run(CAPTURED["global"], "lr = 10.0\nw = step(w)") == 1 + 4 * 10


def test_a_function_of_the_script_can_assign_it(script):
    source = "def slow():\n    global lr\n    lr = 0.0" + textwrap.dedent(CAPTURED["global"])
    assert script.run(source, "slow()") == 1


def test_a_part_of_an_object_takes_effect(script):
    source = (
        CAPTURED["global"]
        .replace("lr, w = 1.0", "args, w = types.SimpleNamespace(lr=1.0)")
        .replace("+ lr", "+ args.lr")
    )
    assert script.run(source, "args.lr = 10.0") == 1 + 3 * 10


def test_assigning_the_weights_or_an_argument_compiles_nothing(script):
    source = """
        lr, w = 1.0, 0.0
        step, evaluate = jax.jit(lambda w, lr: w + lr), lambda: w
        for _ in range(4):
            pause()
            w = step(w, lr)
    """
    assert (script.run(source, "w, lr = w + 100, 10.0"), script.clears, script.refusals) == (131, 0, [])


BUILT = {
    "tx = adder(lr)": """
        def main(lr):
            tx, w = adder(lr), 0.0
            step = jax.jit(lambda w: tx(w))
            for _ in range(4):
                pause()
                w = step(w)
                logged.append(lr)
            return w
        logged = []
        w = main(1.0)
    """,
    "tx = adder(lr); step = jax.jit(tx)": """
        lr, w = 1.0, 0.0
        tx = adder(lr)
        step = jax.jit(tx)
        for _ in range(4):
            pause()
            w = step(w)
    """,
    "tx = adder(lr * 1)": """
        def train(tx, w=0.0):
            for _ in range(4):
                pause()
                w = tx(w)
            return w
        lr = 1.0
        w = train(adder(lr * 1))
    """,
    "tx = make()": """
        def make():
            return adder(lr)
        def epoch(tx, w):
            for _ in range(2):
                pause()
                w = tx(w)
            return w
        lr, w = 1.0, 0.0
        tx = make()
        for _ in range(2):
            w = epoch(tx, w)
    """,
    "step = jax.jit(lambda w: w + lr).lower(w).compile()": """
        lr, w = 1.0, np.float32(0)
        step = jax.jit(lambda w: w + lr).lower(w).compile()
        for _ in range(4):
            pause()
            w = step(w)
    """,
    "state = state.replace(tx=adder(lr))": """
        @dataclasses.dataclass(frozen=True)
        class State:
            w: object
            tx: object
            replace = dataclasses.replace
        lr = 1.0
        state = State(jax.numpy.zeros(()), adder(lr))
        for _ in range(4):
            pause()
            state = state.replace(w=state.tx(state.w))
        w = state.w
    """,
    "trainer.rate = lr": """
        class Trainer:
            def __init__(self, rate):
                self.rate, self.w, self.step = rate, jax.numpy.zeros(()), jax.jit(lambda w: w + self.rate)
            def train(self):
                for _ in range(4):
                    pause()
                    self.w = self.step(self.w)
        lr = 1.0
        trainer = Trainer(lr)
        trainer.train()
        w = trainer.w
    """,
}


@pytest.mark.parametrize("remedy", BUILT)
def test_what_was_built_from_it_refuses_it_and_says_what_to_type(script, remedy):
    assert script.run(BUILT[remedy], "lr = 10.0", "assert lr == 1", None) == 1 + 3 * 10
    (refusal,) = script.refusals
    assert refusal.startswith("`lr` is not changed") and f"%tpu lr = 10.0; {remedy}" in refusal


def test_a_refusal_leaves_the_run_as_it_was(script):
    source = BUILT["tx = adder(lr); step = jax.jit(tx)"]
    assert script.run(source, "lr = 10.0; tx = adder(lr)", "assert lr == tx(0) == 1") == 4 and len(script.refusals) == 1


def test_what_was_built_can_be_assigned_itself_or_kept(script):
    assert script.run(BUILT["tx = adder(lr)"], "tx = adder(10.0)", "lr = 5.0; tx = tx") == 31 and not script.refusals


def test_a_part_that_a_function_has_built_from_is_refused_and_put_back(script):
    source = """
        def make(config):
            return adder(config["lr"])
        config, w = {"lr": 1.0, "name": "a"}, 0.0
        tx = make(config)
        for _ in range(4):
            pause()
            w = tx(w)
    """
    assert script.run(source, "config['name'] = 'b'", "config['lr'] = 10.0", "assert config['lr'] == 1", None) == 31
    assert len(script.refusals) == 1


def test_the_copy_in_an_optimizers_state_is_assigned_too(script):
    pytest.importorskip("optax")
    source = """
        import optax
        lr, w = 2.0, jax.numpy.zeros(())
        tx = optax.inject_hyperparams(optax.sgd)(lr)
        opt_state = tx.init(w)
        for _ in range(4):
            pause()
            update, opt_state = tx.update(-np.float32(1), opt_state)
            w = w + update
    """
    assert script.run(source, "lr = 10.0; tx = tx", "lr = 10.0", None) == 2 + 3 * 10
    assert ["opt_state.hyperparams['learning_rate'] = lr" in refusal for refusal in script.refusals] == [True, True]


def test_an_attribute_that_a_constructor_has_built_from_is_refused(script):
    source = """
        class Trainer:
            def __init__(self, lr):
                self.lr, self.tx = lr, adder(lr)
            def fit(self, w):
                for _ in range(4):
                    pause()
                    w = self.tx(w)
                return w
        w = Trainer(1.0).fit(0.0)
    """
    assert script.run(source, "self.lr = 5.0", "self.lr = 10.0; self.tx = adder(self.lr)") == 31
    assert ["assign `self.tx` anew" in refusal for refusal in script.refusals] == [True]


def test_neither_a_logger_nor_a_starting_value_stands_in_the_way(script):
    source = """
        lr = 1.0
        log, title, w = list([lr]), f"rate {lr}", 0 * lr
        for _ in range(4):
            pause()
            w = w + lr
            log.append(title)
    """
    assert script.run(source, "lr = 10.0") == 31 and not script.refusals


EPOCHS = """
    def epoch(w, lr):
        for _ in range(2):
            pause()
            w = w + lr
        return w
    def main(rate, w=0.0):
        for number in range(2):
            {}
        return w
    args = types.SimpleNamespace(lr=1.0)
    w = main(args.lr)
"""


@pytest.mark.parametrize("call", ["w = epoch(w, rate)", "w = epoch(lr=rate, w=w)", "w = epoch(w, args.lr)"])
def test_a_parameter_keeps_its_new_value_in_later_epochs(script, call, capsys):
    assert script.run(EPOCHS.format(call), "lr = 10.0") == 31 and not capsys.readouterr().err


@pytest.mark.parametrize("call", ["w = epoch(w, rate + number)", "lr = 1.0 + number; w = epoch(w, lr)"])
def test_a_parameter_that_each_epoch_computes_anew_says_how_long_it_holds(script, call, capsys):
    assert script.run(EPOCHS.format(call), "lr = 10.0") == 1 + 10 + 2 + 2
    assert "`lr` has the new value only until" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("cell", "cause"), [("lr = 0.0", "The loop assigns it first"), ("total = 2", "already read it")]
)
def test_what_the_loop_overwrites_or_has_read_is_refused(script, cell, cause):
    source = """
        total, w = 4, 0.0
        for number in range(total):
            pause()
            lr = 1.0 + number
            w = w + lr
    """
    assert script.run(source, cell) == 1 + 2 + 3 + 4 and cause in script.refusals[0]


@pytest.mark.parametrize(("use", "result"), [("w + rate", 31), ("w + scaled", 4)])
def test_a_value_is_followed_into_a_library(script, tmp_path, monkeypatch, use, result):
    (library := tmp_path / "site-packages").mkdir()
    loop = f"    for _ in range(4):\n        pause()\n        w = {use}\n    return w"
    (library / "rated.py").write_text(f"def fit(pause, rate):\n    scaled = 1.0 * rate\n    w = 0.0\n{loop}")
    monkeypatch.syspath_prepend(library)
    monkeypatch.delitem(sys.modules, "rated", raising=False)
    assert script.run("import rated\nlr = 1.0\nw = rated.fit(pause, rate=lr)", "lr = 10.0") == result
    assert ["Stop the run" in refusal for refusal in script.refusals] == [True] * (result == 4)


ORDINARY = {
    "a first step before the loop": (
        """
        step = lambda state, lr: {**state, "w": state["w"] + lr}
        lr, state = 1.0, {"w": -1.0, "apply": adder(0)}
        state = step(state, lr)
        for _ in range(4):
            pause()
            state = step(state, lr)
        w = state["w"]
        """,
        "lr = 10.0",
    ),
    "an argument of a compiled step": (
        """
        args, w = types.SimpleNamespace(lr=1.0), np.float32(0)
        step = jax.jit(lambda w, lr: w + lr).lower(w, args.lr).compile()
        for _ in range(4):
            pause()
            w = step(w, args.lr)
        """,
        "args.lr = 10.0",
    ),
    "a logger that may be missing": (
        """
        lr, w = 1.0, 0.0
        log = list([lr])
        for _ in range(4):
            pause()
            w = w + lr
            if log is not None and w:
                log.append(w)
        """,
        "lr = 10.0",
    ),
    "a configuration with one new field": (
        """
        config, w = dataclasses.make_dataclass("Config", ["lr", "steps"], frozen=True)(1.0, 4), 0.0
        for _ in range(config.steps):
            pause()
            w = w + config.lr
        """,
        "config = dataclasses.replace(config, lr=10.0)",
    ),
    "the weights during an evaluation": (
        """
        w = jax.numpy.zeros(())
        step = jax.jit(lambda w: w + 1, out_shardings=w.sharding)
        for _ in range(int(w), 4):
            w = step(w)
            for batch in range(1):
                pause()
        """,
        "w = w + 27",
    ),
}


@pytest.mark.parametrize("case", ORDINARY)
def test_what_the_loop_will_use_is_not_refused(script, case, capsys):
    assert (script.run(*ORDINARY[case]), script.refusals, capsys.readouterr().err) == (31, [], "")


def test_a_configuration_is_refused_for_a_field_that_was_read(script):
    source, cell = ORDINARY["a configuration with one new field"]
    assert script.run(source, cell.replace("lr=10.0", "steps=2")) == 4 and "already read it" in script.refusals[0]


def test_a_cell_may_borrow_the_name_of_a_batch(script, capsys):
    source = CAPTURED["global"].replace("w = step(w)", "x = 0.0; w = step(w + x)")
    assert script.run(source, "x = 5.0\nprint(step(x))", "x = 5.0; x = x + 1") == 4 and len(script.refusals) == 1
    assert "won't use this `x`" in capsys.readouterr().err


def test_two_parameters_that_got_one_variable_stay_apart(script):
    source = """
        def fit(lr, floor, w=0.0):
            for _ in range(4):
                pause()
                w = w + max(lr, floor)
            return w
        base = 1.0
        w = fit(base, base)
    """
    assert script.run(source, "floor = 0.0") == 4


def test_weights_that_a_running_call_will_replace_are_refused(script):
    source = """
        def epoch(params):
            for _ in range(4):
                pause()
                params = params + 1
            return params
        w = jax.numpy.zeros(())
        for _ in range(1):
            w = epoch(w)
    """
    assert script.run(source, "w = w + 100", "params = params + 10") == 14
    assert ["A call has already taken it" in refusal for refusal in script.refusals] == [True]


@pytest.mark.parametrize(
    ("made", "part", "cell"),
    [
        ("dict", "['lr']", "config.update(lr=10.0)"),
        ("dict", "['lr']", "config |= {'lr': 10.0}"),
        ("dict", "['lr']", "for key in config: config[key] *= 10"),
        ("types.SimpleNamespace", ".lr", "setattr(config, 'lr', 10.0)"),
        ("types.SimpleNamespace", ".lr", "vars(config).update(lr=10.0)"),
    ],
)
def test_a_change_in_place_takes_effect_or_is_refused(script, made, part, cell):
    source = CAPTURED["global"].replace("lr, w = 1.0", f"config, w = {made}(lr=1.0)").replace("+ lr", f"+ config{part}")
    assert script.run(source, cell) == 31
    script._pauses, source = 0, source.replace(f"lambda w: w + config{part}", f"adder(config{part})")
    linecache.clearcache()
    assert script.run(source, cell, f"assert config{part} == 1", None) == 31 and len(script.refusals) == 1
