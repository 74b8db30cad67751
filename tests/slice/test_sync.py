"""Shipping a project's modules."""

import pytest

import tpunb

MODEL = """
import jax
from pkg.config import SCALE
class Layer:
    def describe(self): return {version}
def scale(x): return x * SCALE + {version}
step = jax.jit(lambda x: x.sum() + {version})
"""


def write(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)


@pytest.fixture
def project(tpu, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(
        tmp_path,
        {"model.py": MODEL.format(version=1), "pkg/__init__.py": "", "pkg/config.py": "SCALE = 2", "pkg/a.txt": "data"},
    )
    tpu.sync()
    tpu.run(
        "import model\nfrom model import Layer, scale, step\nlayer, traced = Layer(), jax.jit(lambda a: scale(a).sum())"
    )
    yield tmp_path
    tpu.sync(off=True)


def test_an_edit_reaches_old_objects_and_compiled_code_and_spares_the_weights(tpu, project):
    state = "layer.describe(), int(step(x)), int(traced(x))"
    assert tpu.eval(state) == [(1, 2017, 2 * 2016 + 64)] * 4
    for version in (2, 3):  # within one second, and of one size
        write(project, {"model.py": MODEL.format(version=version)})
        assert tpu.eval(state) == [(version, 2016 + version, 2 * 2016 + 64 * version)] * 4
    write(project, {"pkg/config.py": "SCALE = 5"})
    assert tpu.eval("scale(1), __import__('pkgutil').get_data('pkg', 'a.txt')") == [(8, b"data")] * 4


@pytest.mark.parametrize("base", ["Enum", "IntEnum", "Flag"])
def test_enum_values_still_match_after_an_edit(tpu, project, base):
    text = f"import enum\nclass Act(enum.{base}):\n    RELU = 1\n    GELU = 2\n    name = 8\n{{}}\nTABLE = {{{{Act.RELU: 'relu'}}}}\n"
    module = f"acts_{base}"
    write(project, {f"{module}.py": text.format("")})
    tpu.run(f"import {module} as acts\nheld = acts.Act.RELU, acts.Act.name, acts.Act({3 if base == 'Flag' else 2})")
    for edit in ("    TANH = 4", "1 / 0", "    def twice(self): return 2 * self.value"):
        write(project, {f"{module}.py": text.format(edit)})
        check = "[(old is acts.Act(old.value), type(old) is acts.Act) for old in held], held[1] is acts.Act.name, acts.TABLE[held[0]]"
        assert tpu.eval(check) == [([(True, True)] * 3, True, "relu")] * 4
    assert tpu.pull("held[1].twice()") == 16


def test_an_import_cycle_gets_new_values(tpu, project):
    files = {"__init__": "from .config import RATE\nfrom . import user", "user": "from ring import RATE"}
    write(project, {f"ring/{name}.py": text for name, text in (files | {"config": "RATE = 1"}).items()})
    tpu.run("import ring")
    write(project, {"ring/config.py": "RATE = 2"})
    assert tpu.eval("ring.RATE, ring.user.RATE") == [(2, 2)] * 4


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("def (", "model.py has a syntax error on line 1"),
        ("1 / 0", "[hosts 0-3] Reloading model raised ZeroDivisionError"),
    ],
)
def test_a_broken_module_leaves_the_old_one_and_says_so_until_it_is_fixed(tpu, project, capsys, text, message):
    write(project, {"model.py": text})
    for _ in range(2):
        assert tpu.eval("model.scale(1)") == [3] * 4 and message in capsys.readouterr().err
    write(project, {"model.py": MODEL.format(version=4)})
    assert tpu.eval("model.scale(1)") == [6] * 4 and not capsys.readouterr().err


def test_only_changes_travel_and_deletions_and_restarts_are_followed(tpu, project):
    write(project, {"extra.py": "n = 1"})
    written = "os.stat(model.__file__).st_ino"
    before = tpu.eval(written)
    tpu.run("import extra")
    (project / "extra.py").unlink()
    with pytest.raises(tpunb.RemoteError, match="No module named 'extra'"):
        tpu.run("import extra")
    assert tpu.eval(written) == before
    tpu.sync(off=True)
    tpu.restart(replay=True)
    assert (
        tpu.eval("__import__('model').scale(1), __import__('importlib.util').util.find_spec('extra')")
        == [(3, None)] * 4
    )


def test_limits(tpu, project):
    write(project, {"pkg/weights.bin": "0" * 5000})
    with pytest.raises(tpunb.TpunbError, match=r"over the limit of 4 KiB. The largest are \S*pkg/weights.bin"):
        tpu.sync(max_bytes="4KiB")
    with pytest.raises(tpunb.TpunbError, match="There is no .*missing to sync"):
        tpu.sync("missing")


def test_every_call_that_evaluates_code_sees_an_edit(tpu, project):
    @tpunb.colocated
    def scaled(array):
        return __import__("model").scale(array)

    handle = tpu.ref("x")
    scaled(handle).wait()  # later calls are posted
    calls = [
        lambda: tpu.inspect("model.scale(x)").stats.min,
        lambda: tpu.ref("model.scale(x)")[0, 0],
        lambda: scaled(handle)[0, 0],
        lambda: len(tpu.sharding("[x] * model.scale(0)").leaves),
        lambda: tpu.mesh("Mesh(jax.devices(), f'axis{model.scale(0)}')").axes[0].name.removeprefix("axis"),
    ]
    for version, call in enumerate(calls, 2):
        write(project, {"model.py": MODEL.format(version=version)})
        assert int(call()) == version
