"""Rules for the source that no linter checks."""

import ast
import importlib.util
import re
import sys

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


def changes_to_libraries(source):
    """The attributes that a module assigns in what it has imported from outside tpunb and Python."""
    imported, own, changed = set(), set(), set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                if getattr(node, "module", alias.name).partition(".")[0] not in {"tpunb", *sys.stdlib_module_names}:
                    imported.add(alias.asname or alias.name.partition(".")[0])
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            changed.add(ast.unparse(node))
        elif isinstance(node, ast.Call) and ast.unparse(node.func) == "setattr":
            changed.add(ast.unparse(node.args[0]))
        elif isinstance(node, ast.arg) or (isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)):
            own.add(node.arg if isinstance(node, ast.arg) else node.id)
    return {name for name in changed if name.partition(".")[0] in imported - own and "(" not in name}


def test_another_library_is_patched_only_by_a_hook():
    assert changes_to_libraries("import jax.lax, os; jax.lax.f = os.g = 1; setattr(jax, 'a', 1)") == {
        "jax.lax.f",
        "jax",
    }
    meant_to_be_set = {"rank_zero_only.rank"}
    bypassing = {}
    for path in set(FILES) - set(REPOSITORY.glob("tpunb/process/*.py")):
        source = path.read_text()
        found = changes_to_libraries(source) - meant_to_be_set
        found |= set(re.findall(r"Patches\(\)\.|\bafter_import\b", source))
        if "Patches()" in source and not re.search(r"\.(install|require)\w*\(", source):
            found.add("Patches()")
        if found:
            bypassing[str(path.relative_to(REPOSITORY))] = found
    assert not bypassing, "see tpunb/process/patches.py"
