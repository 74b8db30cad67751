import importlib
import sys
import types

import pytest

from tpunb.process import patches as registry
from tpunb.process.patches import Hook, HookFailure, Patches, failed_hooks


@pytest.fixture(autouse=True)
def no_failures(monkeypatch):
    monkeypatch.setattr(registry, "_failures", {})


@pytest.fixture
def library(monkeypatch):
    module = types.ModuleType("some_library")
    module.first, module.second = (lambda: 1), (lambda: 2)
    monkeypatch.setitem(sys.modules, "some_library", module)
    return module


@pytest.fixture
def provide(tmp_path, monkeypatch, request):
    """Writes a module into a folder that comes first on the path, and imports it afresh."""
    name = request.node.originalname

    def provide(folder, source):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / f"{name}.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path / folder)
        sys.modules.pop(name, None)
        return importlib.import_module(name)

    provide.hook = Hook("its switch", name, (f"{name}:switch",), "It stays off.")
    yield provide
    sys.modules.pop(name, None)


def hook_on(name):
    return Hook(name, "some_library", (f"some_library:{name}",), "It says less.")


def test_a_hook_that_fails_is_undone_alone_and_recorded(library):
    def patch_and_try(patches):
        patches.wrap(library, "second", lambda original: original() * 10)
        raise TypeError("it takes other arguments")

    assert hook_on("first").install(lambda patches: patches.wrap(library, "first", lambda original: original() * 10))
    assert not hook_on("second").install(patch_and_try)
    assert (library.first(), library.second()) == (10, 2)
    assert failed_hooks() == (HookFailure("second", "TypeError: it takes other arguments", "It says less."),)


def test_a_hook_whose_name_is_gone_is_off_until_it_installs(library):
    hook = hook_on("third")
    assert not hook.install(lambda patches: patches.replace(library, "first", None))
    assert not hook.is_on and library.first() == 1
    assert "has no attribute 'third'" in failed_hooks()[0].cause
    library.third = 3
    assert hook.install() and hook.is_on and not failed_hooks()


def test_a_hook_is_undone_with_the_patches_that_it_is_within(library):
    mine = Patches()
    hook_on("first").install(lambda patches: patches.replace(library, "first", lambda: 5), within=mine)
    assert library.first() == 5
    mine.undo()
    assert library.first() == 1


def test_a_library_that_has_changed_still_imports(provide):
    provide.hook.install_on_import(lambda patches, module: patches.replace(module, "switch", True))
    assert provide("site-packages", "value = 7").value == 7
    assert [failure.name for failure in failed_hooks()] == ["its switch"]


def test_a_users_module_of_the_same_name_is_no_failure_and_the_library_is_hooked_later(provide):
    provide.hook.install_on_import(lambda patches, module: patches.replace(module, "switch", True))
    assert provide("project", "value = 7").value == 7
    assert not failed_hooks()
    assert provide("site-packages", "switch = False").switch
