"""Expressions as users type them."""

import pytest

from tpunb.client.values import check_expression


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("w  # the weights", "w"),
        ("d['#1'] # one", "d['#1']"),
        ("d['#1']", "d['#1']"),
        ("f(a,  # one\n b)", "f(a,  # one\n b)"),
        ("w", "w"),
    ],
)
def test_a_comment_at_the_end_is_dropped(typed, meant):
    assert check_expression(typed) == meant
