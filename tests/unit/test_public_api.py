"""The public names, their docstrings, and the reference that is made from them."""

import ast
import re
import runpy
import textwrap
from types import SimpleNamespace

import pytest

import tpunb
from tests.support import REPOSITORY

maker = SimpleNamespace(**runpy.run_path(str(REPOSITORY / "docs" / "make_reference.py")))
OBJECTS = dict(maker.public_objects(maker.IN_NOTEBOOK + maker.ON_HOSTS + maker.TORCH))
NOT_CREATED_BY_USERS = {"tpunb.Slice", "tpunb.Run", "tpunb.Ref", "tpunb.SliceInfo"}


def test_the_table_of_hooks_is_up_to_date():
    assert (REPOSITORY / "docs" / "hooks.md").read_text(encoding="utf-8") == maker.hooks_page(), "run `make reference`"


def test_the_reference_is_up_to_date():
    assert (REPOSITORY / "docs" / "reference.md").read_text(encoding="utf-8") == maker.reference(), (
        "run `make reference`"
    )


@pytest.mark.parametrize("title", sorted(OBJECTS.keys() - NOT_CREATED_BY_USERS))
def test_a_docstring_has_every_argument_the_result_and_an_example(title):
    item = OBJECTS[title]
    sections = maker.sections_of(item)
    assert list(maker.entries_of(sections.get("Args", ""))) == list(maker.parameters_of(item))
    assert ("Returns" in sections) == (item.is_function and str(item.returns) != "None")
    assert ast.parse(textwrap.dedent(sections["Example"])).body


@pytest.mark.parametrize("name", tpunb.__all__)
def test_an_editor_sees_the_same_object_as_a_program(name):
    value = getattr(tpunb, name)
    assert maker.PACKAGE[name].final_target.path == f"{value.__module__}.{value.__name__}"


def test_links_and_paths_in_the_docs_lead_somewhere():
    def anchors(page):
        headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
        return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}

    broken = []
    for page in (REPOSITORY / "README.md", *(REPOSITORY / "docs").glob("*.md")):
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            linked = page.parent / target if target else page
            if not linked.exists() or (anchor and anchor not in anchors(linked)):
                broken.append(f"{page.name}: {target}#{anchor}")
        for path in re.findall(r"`(\w+/[\w/]+\.py)`", page.read_text()):
            if not ((REPOSITORY / path).exists() or (REPOSITORY / "tpunb" / path).exists()):
                broken.append(f"{page.name}: {path}")
    assert not broken
