"""Which setup cells a restart replays."""

from tpunb.protocol.setup_cells import SetupCell, remember


def test_without_cell_ids_an_edit_is_told_from_a_sequel():
    cells = []
    for code in ["import os\nn = 1", "n = n + 1", "def f(): return 1", "import os\nn = 5", "def f(): return 2"]:
        cells = remember(cells, SetupCell(code))
    assert [cell.code for cell in cells] == ["import os\nn = 5", "n = n + 1", "def f(): return 2"]


def test_a_cell_with_several_setup_calls_keeps_them_all_and_no_import_is_lost():
    cells = []
    for call in [("a", "1", 0), ("b", "1", 1), ("c", "1", 2), ("z", "2", 0), ("A", "1", 0), ("B", "1", 1)]:
        cells = remember(cells, SetupCell(*call[:2], part=call[2]))
    assert [cell.code for cell in cells] == ["A", "B", "z"]
    assert len(remember([SetupCell("import os\nn = 1")], SetupCell("n = 2"))) == 2
