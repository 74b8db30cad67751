"""Naming and folding the leaves of a pytree."""

import itertools
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tpunb.arrays import trees
from tpunb.arrays.layout import Layout, LayoutKind, MeshInfo
from tpunb.model.hosts import parse_hosts

MESH = MeshInfo(("a", "b"), (2, 2), (0, 1, 2, 3))
LAYOUTS = [Layout((4, 4), "float32", 32, LayoutKind.NAMED, MESH, spec) for spec in ((("a",), ()), ((), ("b",)))]


def named_by(row):
    """The leaves that a reader takes a row's name to stand for."""
    layers, experts = (parse_hosts(numbers, 10) for numbers in re.findall(r"[\d,-]+", row.path))
    return {f"['l{layer}']['e{expert}']" for layer, expert in itertools.product(layers, experts)}


@given(st.lists(st.sampled_from(LAYOUTS), min_size=12, max_size=12))
def test_each_row_names_exactly_its_members(layouts):
    leaves = {f"['l{n // 4}']['e{n % 4}']": layout for n, layout in enumerate(layouts)}
    rows = trees.fold(list(leaves.items()))
    assert sorted(path for row in rows for path in row.members) == sorted(leaves)
    for row in rows:
        assert named_by(row) == set(row.members) and {leaves[path] for path in row.members} == {row.layout}
    assert len(rows) == 1 or len(set(layouts)) > 1


@pytest.mark.parametrize(
    ("root", "path", "name"),
    [
        ("d", "['value']", "d.value"),
        ("d", "['w']['value']", "d.w.value"),
        ("net", "['layers'][0]['kernel'].value", "net.layers[0].kernel"),
        ("state['a']", "[1]", "state['a'][1]"),
        ("{'b': w}", "['b']", "b"),
        ("w + 1", "", "w + 1"),
    ],
)
def test_a_leaf_is_named_from_its_variable_on(root, path, name):
    assert trees.full_name(root, path) == name
