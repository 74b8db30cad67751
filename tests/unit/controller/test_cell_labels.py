import pytest

from tpunb.client.display.frontend import lines_before
from tpunb.controller.scheduling.cell_labels import CellLabels
from tpunb.ops.cells import RunCell


def test_other_code_under_the_same_number_gets_another_label():
    labels, given = CellLabels(), []
    for code, number in [("a", None), ("a", 26), ("b", 26), ("c", None), ("b", 26), ("d", 1), ("a", 26)]:
        labels.assign(request := RunCell(code, number).in_envelope("id", "session", None))
        given.append(request.label)
    assert given == ["1", "26", "26.2", "27", "26.2", "1.2", "26"]
    assert labels.recent_files[:3] == ("<cell 26>", "<cell 1.2>", "<cell 26.2>")


@pytest.mark.parametrize(
    ("code", "cell", "count"),
    [
        ("a\nb\n", "%%tpu\na\nb", 1),
        ("\na\n\n", "\n\n%%tpu_train --name a\n\na\n\n", 3),
        ("a\n", "\n\na", 2),
        ("a", "a = 1\n%tpu b + a\nif a:\n    %tpu --hosts 1 a\nb", 3),
        ("\na\n", 'b = 1\ntpu.run("""\na\n""")', 1),
        ("a", "b = 1\ntpu.run(code)", 0),
    ],
)
def test_code_is_found_in_its_cell(code, cell, count):
    assert lines_before(code, cell) == count
