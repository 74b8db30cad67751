"""Variables that shared a part share it again, and no variable gets a value that it should not have."""

import collections
import dataclasses
import gc
import weakref
from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import pytest

from tests.unit.protection.workers import ALONE, Worker
from tpunb.protection.assembly import Assembler
from tpunb.protection.rejoining import rejoin
from tpunb.protection.series import Entry
from tpunb.protection.sharing.holds import Holds
from tpunb.protection.snapshots import essence_of, take_apart_together


class Cells(Worker):
    """Protects all its variables. After a cell it copies those whose snapshots differ."""

    def __init__(self, store):
        super().__init__(store)
        self.variables, self.holds, self.seen = {}, Holds(), {}

    def settle(self):
        return self.series.settle(ALONE, lambda versions: versions[:2]).versions

    def run(self, code=""):
        exec(code, globals() | {"jnp": jnp, "np": np}, self.variables)
        entries = {}
        for name, one in take_apart_together(self.variables, self.around, self.holds).items():
            look = (
                one.body,
                list(map(bytes, one.buffers)),
                list(map(self.around.backend.mark_of, one.arrays)),
                one.links,
            )
            if self.seen.get(name) != look:
                self.seen[name], one.essence = look, essence_of(self.variables[name], one, self.around)
                entries[name] = Entry(one)
        self.settle()
        self.series.begin(entries, overlaps=False)
        return self.settle()

    def bring_back(self, versions, peers=ALONE):
        self.holds.give_up(versions)
        assembler = Assembler(self.around)
        for name, version in versions.items():
            with self.series.reading(version, assembler, self.variables.get(name)) as make:
                self.variables[name] = make()
        links = {name: self.series.links_of(version) for name, version in versions.items()}
        outcome = rejoin(self.variables, links, self.around, peers, self.holds)
        self.variables = outcome.values
        self.run()
        return outcome

    def undo(self, *names):
        return self.bring_back({name: self.settle()[name][1] for name in names})

    def eval(self, code):
        return eval(code, globals(), self.variables)


def after(store, *cells):
    worker = Cells(store)
    for cell in cells:
        worker.run(cell)
    return worker


def restarted(store, peers=ALONE):
    worker = Cells(store)
    worker.bring_back({name: versions[0] for name, versions in worker.settle().items()}, peers)
    return worker


Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True)
class Frozen:
    inner: object


KINDS = {  # how to make one, how to add 1 to it in place, and how to read it
    "dict": ("{'w': jnp.zeros(2)}", "{}['w'] += 1", "{}['w'][0]"),
    "list": ("[]", "{}.append(0)", "len({})"),
    "set": ("set()", "{0}.add(len({0}))", "len({})"),
    "array": ("np.zeros(2)", "{}[...] += 1", "{}[0]"),
    "object": ("SimpleNamespace(n=0)", "{}.n += 1", "{}.n"),
}
HOLDERS = {"a": "b", "{'p': a, 'step': 0}": "b['p']", "Pair(1, (Frozen([a]),))": "b.second[0].inner[0]"}


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize("kind", KINDS)
def test_a_shared_part_is_shared_after_a_restart_and_after_each_undo(store, kind, holder):
    (make, change, read), inside = KINDS[kind], HOLDERS[holder]
    assert len(after(store, f"a = {make}", f"b = {holder}").settle()["a"]) == 1  # which is no change of `a`
    worker = restarted(store)
    for names in ("a", "b", "ab"):
        worker.run(change.format("a"))
        assert worker.eval(read.format(inside)) == 1
        outcome = worker.undo(*names)
        assert worker.eval(f"a is {inside}") and worker.eval(read.format("a")) == 0
        assert len(outcome.taken_back) == (len(names) == 1) and not outcome.parted


def test_what_is_no_longer_shared_stays_apart_though_it_is_equal(store):
    after(store, "a = {'w': jnp.zeros(2)}; b = a", "b = dict(a)")
    assert restarted(store).eval("a is not b")


def test_an_inner_part_is_shared_by_three_wherever_they_have_it(store):
    after(store, "c = {'layer': [0]}; a = c['layer']; b = {(1, 2): c, 'again': a}; c['itself'] = c")
    is_shared = "b[1, 2] is c is c['itself'] and a is b['again'] is c['layer']"
    assert (worker := restarted(store)).eval(is_shared)
    worker.run("a[0] = 1")
    worker.undo("c")
    assert worker.eval(is_shared) and worker.eval("a") == [0]


@pytest.mark.parametrize(
    ("cell", "other", "is_shared"),
    [
        ("a = {'n': 1}", 0, True),
        ("a = {'n': 1}; b['n'] = 2", 2, False),
        ("for n in range(1, 5): b = a = {'n': n}", 4, False),  # one of these has the first one's address
        ("b = a = teacher", 9, False),
    ],
)
def test_an_undo_writes_into_nothing_but_the_object_that_both_have_kept(store, cell, other, is_shared):
    worker = after(store, "b = a = {'n': 0}; teacher = {'n': 9}", cell)
    assert not worker.undo("a").taken_back
    assert worker.eval("a['n'], b['n'], teacher['n'], a is b") == (0, other, 9, is_shared)


def test_two_that_go_back_to_different_times_keep_their_own_values(store):
    worker = after(store, "a = [0]; b = {'a': a, 'step': 0}", "a[0] = 1", "b['step'] = 1")
    assert worker.undo("a", "b").parted == {("b", "a")}
    assert worker.variables == {"a": [0], "b": {"a": [1], "step": 0}}


def test_nothing_is_joined_that_differs_on_another_rank(store):
    after(store, "b = a = [0]")
    other_rank = SimpleNamespace(tally=lambda vote: {vote: 0, type(vote)(): 1})
    assert restarted(store, other_rank).eval("a is not b")


def test_a_shared_dict_that_was_dropped_is_freed_by_the_next_collection(store):
    worker = after(store, "a = {'w': np.zeros(2)}; b = [a]; c = b")
    array = weakref.ref(worker.variables["a"]["w"])
    gc.collect()
    assert all(worker.holds.find(token) is not None for token in worker.holds.sharers)
    worker.variables.clear()
    gc.collect()
    assert array() is None


class Slotted:
    __slots__ = ("w",)


class Mixed(Slotted):
    """It has a `__dict__` too."""


class ReadOnly(dict):
    clear = update = None


def test_a_shared_object_with_slots_goes_back_whole(store):
    worker = after(store, "a = [Mixed()]; b = [a[0]]; a[0].n = 1; a[0].w = 1", "a[0].n = a[0].w = 2")
    worker.undo("a")
    assert worker.eval("a[0].n, a[0].w, a[0] is b[0]") == (1, 1, True)


def test_a_shared_dict_that_refuses_changes_goes_back(store):
    worker = after(store, "a = [ReadOnly(rates=[1])]; b = [a[0]]", "a[0]['rates'].append(2)")
    worker.undo("a")
    assert worker.eval("a[0], a[0] is b[0]") == ({"rates": [1]}, True)
