"""A cell's pytree classes and jitted functions, carried to a process that has never seen them."""

import pickle
import subprocess
import sys

import jax

from tpunb.backends.jax.planning.pickling import carry

CELL = """
import collections, dataclasses, functools, jax
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class State:
    name: str = dataclasses.field(metadata={"static": True})
    w: object
    b: object
@jax.tree_util.register_pytree_node_class
class Box:
    def __init__(self, inside, label): self.inside, self.label = inside, label
    def tree_flatten(self): return (self.inside,), self.label
    @classmethod
    def tree_unflatten(cls, label, children): return cls(*children, label)
class Keyed(Box): pass
jax.tree_util.register_pytree_with_keys(
    Keyed, lambda k: ([(jax.tree_util.GetAttrKey("inside"), k.inside)], k.label), lambda label, c: Keyed(*c, label))
Pair = collections.namedtuple("Pair", "a b")
tree = State("net", Box(1.0, "box"), Pair(Keyed(2.0, "keyed"), 3.0))
double = jax.jit(lambda tree: jax.tree.map(lambda leaf: 2 * leaf, tree))
"""
OPEN = """
import pickle, sys, jax
tree, double = pickle.load(sys.stdin.buffer).open()
out = double.lower(tree).compile()(tree)
print(out.name, out.w.label, out.b.a.label, *map(float, jax.tree.leaves(out)))
"""


def test_pytree_classes_keep_their_children_and_their_static_parts():
    exec(CELL, cell := {"__name__": "__main__"})
    assert jax.tree.leaves(cell["tree"]) == [1, 2, 3]
    carried = pickle.dumps(carry((cell["tree"], cell["double"]), "the call"))
    assert subprocess.check_output([sys.executable, "-c", OPEN], input=carried) == b"net box keyed 2.0 4.0 6.0\n"
