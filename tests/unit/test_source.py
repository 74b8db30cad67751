"""Rules for the source that no linter checks."""

import collections
import importlib.util
import re

import pytest

from tests.support import REPOSITORY
from tpunb.backends import specs
from tpunb.process import entry_points
from tpunb.process.entry_points import EntryPoint

FILES = sorted((REPOSITORY / "tpunb").rglob("*.py"))
NAMED = [*vars(entry_points).values(), *vars(specs).values(), *(spec.create for spec in specs.BACKENDS.values())]


@pytest.mark.parametrize("entry_point", [value for value in NAMED if isinstance(value, EntryPoint)], ids=str)
def test_an_entry_point_names_code_that_exists(entry_point):
    with open(importlib.util.find_spec(entry_point.module).origin) as file:  # read, as some need torch or libtpu
        assert re.search(rf"(?m)^(def|class) {entry_point.name}\b", file.read())


def test_each_suppressed_error_has_a_reason_beside_it():
    def has_reason(before, line, after):
        return "#" in line or before.strip().startswith("#") or (line.endswith("(") and "#" in after)

    without = []
    for path in FILES:
        lines = path.read_text().splitlines()
        for number, line in enumerate(lines):
            if "suppress(" in line and not has_reason(lines[number - 1], line, "".join(lines[number + 1 : number + 3])):
                without.append(f"{path.relative_to(REPOSITORY)}:{number + 1}")
    assert not without


def test_a_folder_holds_about_a_dozen_modules_at_most():
    counts = collections.Counter(path.parent for path in FILES if path.name != "__init__.py")
    assert max(counts.values()) <= 13, counts.most_common(1)
