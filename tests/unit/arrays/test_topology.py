"""Distances between chips."""

from tpunb.arrays.topology import distance
from tpunb.model.generations import parse_type


def test_wraparound_shortens_distances():
    assert distance(parse_type("v6e-128"), (0, 0, 0), (7, 15, 0)) == 7 + 1
    assert distance(parse_type("v5p-128"), (0, 0, 0), (3, 3, 2)) == 1 + 1 + 2
    assert distance(parse_type("v5p-64"), (0, 0, 0), (1, 3, 3)) == 7
