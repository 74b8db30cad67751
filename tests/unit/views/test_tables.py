"""Tables as text and as HTML."""

from xml.etree import ElementTree

from tpunb.views.view import Table


def test_a_short_row_ends_in_a_cell_that_takes_the_other_columns_and_widens_none():
    table = Table(("Mesh", "Bytes", "Fits"), [("a", 1, "yes"), ("b", "failed: <b>no</b> room")], numeric=[1])
    assert table.text().splitlines() == ["Mesh  Bytes  Fits", "a         1  yes", "b     failed: <b>no</b> room"]
    last = ElementTree.fromstring(table.html()).findall(".//td")[-1]
    assert (last.get("colspan"), last.text) == ("2", "failed: <b>no</b> room")


def test_rows_past_the_limit_are_counted():
    table = Table(("N", "Twice"), [(n, 2 * n) for n in range(1003)], numeric=[0, 1])
    assert table.text(limit=2).splitlines() == ["N  Twice", "0      0", "1      2", "… 1,001 more"]
