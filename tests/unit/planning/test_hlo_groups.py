"""The ways in which HLO spells a collective's groups."""

import itertools
import math

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tpunb.planning.hlo.groups import parse_groups


@given(st.lists(st.integers(1, 4), min_size=1, max_size=4), st.randoms())
def test_the_three_spellings_of_groups_agree(sizes, rng):
    count, inner = math.prod(sizes), rng.sample(range(len(sizes)), rng.randint(1, len(sizes)))
    outer = [dim for dim in range(len(sizes)) if dim not in inner]

    def places(dims):
        return [dict(zip(dims, at)) for at in itertools.product(*(range(sizes[dim]) for dim in dims))]

    def number(at):
        return int(np.ravel_multi_index([at[dim] for dim in range(len(sizes))], sizes))

    def spell(numbers):
        return ",".join(map(str, numbers))

    expected = tuple(tuple(number(a | b) for b in places(inner)) for a in places(outer))
    axes = spell(f"'axis_{dim}'={size}" for dim, size in enumerate(sizes))
    for text in (
        "{" + spell("{" + spell(group) + "}" for group in expected) + "}",
        f"[{len(expected)},{len(expected[0])}]<=[{spell(sizes)}]T({spell(outer + inner)})",
        f"mesh[{axes}] {{{spell(repr(f'axis_{dim}') for dim in inner)}}}",
    ):
        assert parse_groups(text, count) == expected, text


def test_mesh_groups_with_a_device_order_or_part_of_an_axis():
    assert parse_groups("mesh['a'=2,'b'=2], device_ids=([2,2]T(1,0)) {'a'}", 4) == ((0, 1), (2, 3))
    assert parse_groups("mesh['a'=4] {'a':(1)2}", 4) == ((0, 2), (1, 3))
