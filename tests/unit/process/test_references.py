"""Which objects only some owners hold, and putting others in their place."""

import collections
import dataclasses
import gc
import random
import weakref

from tpunb.process.references.graph import Graph
from tpunb.process.references.replacing import replace


class Leaf:
    pass


def test_what_only_the_owners_hold_is_what_would_go_with_them():
    for seed in range(12):
        rng = random.Random(seed)
        nodes = [[] for _ in range(12)] + [Leaf() for _ in range(8)]
        for _ in range(25):
            rng.choice(nodes[:12]).append(rng.choice(nodes[1:]))
        owner, outside = nodes[0], rng.sample(nodes[1:], 2)
        del nodes
        gc.collect()
        graph = Graph([owner], Leaf)
        only = set(map(id, graph.held_only_by_owners()))
        leaves = {id(leaf): weakref.ref(leaf) for leaf in graph.found()}
        del graph, owner
        gc.collect()
        assert only == {key for key, leaf in leaves.items() if leaf() is None}, (seed, outside)


@dataclasses.dataclass(frozen=True, slots=True)
class Slotted:
    value: object


@dataclasses.dataclass(frozen=True)
class Plain:
    value: object


Pair = collections.namedtuple("Pair", "first second")


def fail_with_holders():
    bare, captured = Leaf(), Leaf()
    nested = {"a": [Pair((bare, 1), collections.deque([Leaf()]))], "b": collections.OrderedDict(x=Leaf())}
    objects = Slotted(Leaf()), Plain(Leaf())
    generator = (lambda leaf: (yield leaf))(Leaf())
    raise ValueError(len([nested, objects, generator, lambda: captured]))


def test_every_kind_of_holder_lets_go_of_what_is_replaced():
    owner = []
    try:
        fail_with_holders()
    except ValueError as error:
        owner.append(error.__traceback__.tb_next)
    graph = Graph([owner], Leaf)
    old = [weakref.ref(leaf) for leaf in graph.held_only_by_owners()]
    replace(graph, {id(leaf()): "new" for leaf in old})
    del graph
    assert [leaf() for leaf in old] == [None] * 7
    variables = owner[0].tb_frame.f_locals
    assert variables["nested"] == {"a": [Pair(("new", 1), collections.deque(["new"]))], "b": {"x": "new"}}
    assert variables["nested"]["a"][0].first == ("new", 1) and variables["objects"] == (Slotted("new"), Plain("new"))
    assert (variables["bare"], variables["captured"], next(variables["generator"])) == ("new",) * 3
