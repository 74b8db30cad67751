"""Seeded small programs, run as they are and with a mistake on some hosts. The oracle is the same code on NumPy."""

import random
import re
from collections import Counter
from dataclasses import dataclass

import numpy as np

import tpunb
from tests.support.slices import BLOCKS

# Integers wrap around in the same way in JAX and NumPy, so every comparison is exact.
SHARED = """
def data(seed): return np.random.default_rng(seed).integers(-9, 10, (8, 8), dtype=np.int32)
def row(seed): return data(seed)[0]
def add(a, b): return a + b
def subtract(a, b): return a - b
def center(a): return a - a.max()
def shift(a): return a + a.sum(0, dtype=np.int32)
def total(a): return a.sum(dtype=np.int32)
"""
ON_HOSTS = f"""{SHARED}{BLOCKS}
from concurrent.futures import ThreadPoolExecutor
add, subtract, center, shift, total = map(jax.jit, (add, subtract, center, shift, total))
axpy = jax.jit(lambda a, b, c: a * c + b)
def build(seed, *spec): return put(data(seed), *spec, mesh=blocks)
def place(seed, *spec): return jax.device_put(data(seed), NamedSharding(blocks, P(*spec)))
weights = put(np.arange(1, 65, dtype=np.int32).reshape(8, 8), "data", mesh=blocks)
whole = build(0)
def on_device(seed): return jnp.asarray(row(seed))
def in_thread(function, a):
    with ThreadPoolExecutor(1) as pool: return pool.submit(function, a).result()
"""
ON_NUMPY = f"""{SHARED}
host = 0
def axpy(a, b, c): return a * c + b
def build(seed, *spec): return data(seed)
place, on_device, whole = build, row, data(0)
def in_thread(function, a): return function(a)
"""
VARIABLES = ("u", "v", "w")
START = "u = build(1, 'data', 'model')\nv = build(2, 'data')\nw = build(3)"

# Each form of statement, with its weight. A capital word is filled in, and is a place for a mistake. On the mesh
# `blocks`, two hosts share each shard of a build that splits only `data`. `seed` is no such place, as hosts may give
# different data to shards of their own.
FORMS = {
    "{out} = build({seed}, 'data', 'model')": 2,
    "{out} = build({SEED}, 'data')": 2,
    "{out} = build({SEED})": 2,
    "{out} = place({seed}, 'data', 'model')": 1,
    "{out} = {ARRAY}": 2,
    "{out} = {ARRAY} + {ARRAY}": 3,
    "{out} = {ARRAY} * {NUMBER}": 3,
    "{out} = {BINARY}({ARRAY}, {ARRAY})": 3,
    "{out} = axpy({ARRAY}, {ARRAY}, {NUMBER})": 3,
    "{out} = {ARRAY} + row({SEED})": 2,
    "{out} = {ARRAY} - on_device({SEED})": 2,
    "{out} = {COLLECTIVE}({ARRAY})": 4,
    "{out} = {ARRAY} + total({ARRAY})": 2,
    "{out} = in_thread(center, {ARRAY})": 0.3,
    "for _ in range({NUMBER}): {out} = {out} + {ARRAY}": 2,
    "for _ in range({NUMBER}): {out} = center({out} * {NUMBER})": 1,
    "if host == 0: peek = whole * 2 + {number}": 1,
}
CHOICES = {
    "ARRAY": VARIABLES,
    "NUMBER": ("1", "2", "3"),
    "SEED": ("4", "5", "6"),
    "BINARY": ("add", "subtract"),
    "COLLECTIVE": ("center", "shift"),
}
_SLOT = re.compile(r"«(\w+):(\w+)»")


@dataclass(frozen=True)
class Case:
    right: list[str]
    mutated: list[str]
    mistake: str


def generate(seed):
    rng = random.Random(seed)
    lines = [_statement(rng) for _ in range(rng.randint(3, 7))]
    right = [_SLOT.sub(r"\2", line) for line in lines]
    at = rng.randrange(len(lines))
    slots = list(_SLOT.finditer(lines[at]))
    some = tuple(rng.sample(range(4), rng.randint(1, 3)))
    mistake = rng.choice(["skip", "raise", "repeat", *["slot"] * 5 * bool(slots)])
    if mistake == "slot":
        slot = rng.choice(slots)
        mistake, other = slot[1].lower(), rng.choice([choice for choice in CHOICES[slot[1]] if choice != slot[2]])
        some = some[:1] if mistake == "seed" else some  # two could be all the holders of a shard
        choice = f"({other} if host in {some} else {slot[2]})"
        changed = _SLOT.sub(r"\2", lines[at][: slot.start()] + choice + lines[at][slot.end() :])
    elif mistake == "raise":
        changed = f"if host in {some}: raise ValueError('planted')\n{right[at]}"
    else:
        changed = f"for _ in range({0 if mistake == 'skip' else 2} if host in {some} else 1):\n    {right[at]}"
    return Case(right, [*right[:at], changed, *right[at + 1 :]], mistake)


def _statement(rng):
    form = rng.choices(list(FORMS), list(FORMS.values()))[0]
    form = re.sub(r"\{([A-Z]+)\}", lambda slot: f"«{slot[1]}:{rng.choice(CHOICES[slot[1]])}»", form)
    return form.format(out=rng.choice(VARIABLES), seed=rng.randrange(10, 99), number=rng.randrange(3))


class _Recording(dict):
    """A namespace that remembers every value that each name has had."""

    def __init__(self):
        super().__init__()
        self.history = {}

    def __setitem__(self, name, value):
        self.history.setdefault(name, []).append(value)
        super().__setitem__(name, value)


def oracle(lines):
    """Every value that each variable takes on one machine, in order."""
    functions, variables = {"np": np}, _Recording()
    exec(ON_NUMPY, functions)
    with np.errstate(over="ignore"):
        exec("\n".join([START, *lines]), functions, variables)
    return variables.history


def _read(tpu, name, way):
    """Takes a variable off the slice in one of three ways. Gives the reading, and how to get it from the true value."""
    if way == 0:
        return tpu.pull(name), lambda value: value
    if way == 1:
        return np.asarray(tpu.ref(name)[1:7]), lambda value: value[1:7]
    weights = np.arange(1, 65, dtype=np.int32).reshape(8, 8)
    sums = tpu.eval(f"int(total({name} * weights))")  # which are sharded, so that the sum has a collective
    return sums, lambda value: [(value * weights).sum(dtype=np.int32)] * 4


def trial(tpu, seed):
    """Runs one program, mutated if the seed is odd. Returns what became of it, or raises AssertionError."""
    case = generate(seed // 2)
    lines = case.mutated if seed % 2 else case.right
    history, code = oracle(case.right), "\n".join(lines)
    tpu.run(START)
    errors = []
    try:
        tpu.run(code)
    except tpunb.DivergenceError as error:
        errors.append(error)
    except tpunb.RemoteError as error:
        assert "planted" in str(error), f"seed {seed}:\n{code}\n{error}"
        errors.append(error)
    has_finished = not errors
    for way, name in enumerate(VARIABLES, seed // 2):
        try:
            got, expect = _read(tpu, name, way % 3)
        except tpunb.DivergenceError as error:
            errors.append(error)
            continue
        allowed = history[name][-1:] if has_finished else history[name]  # a failed cell may have stopped anywhere
        assert any(np.array_equal(got, expect(value)) for value in allowed), f"seed {seed}: wrong `{name}`:\n{code}"
    if seed % 2 == 0:
        assert not errors, f"seed {seed}: a false alarm:\n{code}\n{errors[0]}"
        return "right program, right values"
    if not errors:
        return "mutated, right values"
    return "mutated, refused later" if has_finished else "mutated, cell failed"


def run_trials(tpu, seeds):
    tpu.run(ON_HOSTS)
    return Counter(trial(tpu, seed) for seed in seeds)
