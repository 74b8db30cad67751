"""Shipping a project's modules."""

import shutil

import pytest

import tpunb
from tests.support.slices import write_files as write

MODEL = """
import jax
from pkg.config import SCALE
class Layer:
    def describe(self): return {version}
def scale(x): return x * SCALE + {version}
step = jax.jit(lambda x: x.sum() + {version})
"""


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
        ("raise SystemExit", "[hosts 0-3] Reloading model raised SystemExit"),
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


def test_an_interrupted_reload_leaves_the_old_module_and_is_tried_again(tpu, project, tmp_path_factory):
    once = tmp_path_factory.mktemp("marks") / "once"
    stumble = f"import os\nif not os.path.exists(mark := f'{once}{{os.getpid()}}'):\n    os.mkdir(mark); raise KeyboardInterrupt\n"
    write(project, {"model.py": stumble + MODEL.format(version=5)})
    with pytest.raises(tpunb.RemoteError, match="KeyboardInterrupt"):
        tpu.run("pass")
    assert tpu.eval("model.scale(1), layer.describe()") == [(7, 5)] * 4


def test_a_directory_may_become_a_file_and_a_directory_again(tpu, project):
    write(project, {"pkg/part/a.txt": "inside"})
    assert tpu.pull("open('pkg/part/a.txt').read()") == "inside"
    shutil.rmtree(project / "pkg/part")
    write(project, {"pkg/part": "flat"})
    assert tpu.eval("open('pkg/part').read(), __import__('pkgutil').get_data('pkg', 'part')") == [("flat", b"flat")] * 4
    (project / "pkg/part").unlink()
    write(project, {"pkg/part/b.txt": "again"})
    assert tpu.pull("os.listdir('pkg/part')") == ["b.txt"]


def test_syncing_adds_and_relative_paths_work(tpu, project, tmp_path_factory, capsys):
    other = tmp_path_factory.mktemp("other")
    write(other, {"elsewhere.py": "n = 1"})
    write(project, {"configs/base.yaml": "rate: 1", "weights.npz": "0"})
    tpu.sync(other)
    assert "weights.npz: not code, settings or a text dataset" in capsys.readouterr().out
    tpu.sync("weights.npz")
    write(project, {"configs/base.yaml": "rate: 2", "pkg/config.py": "SCALE = 3"})
    seen = "__import__('elsewhere').n, scale(1), open('configs/base.yaml').read(), open('weights.npz').read()"
    assert tpu.eval(seen) == [(1, 4, "rate: 2", "0")] * 4
    assert len({str(project), *tpu.eval("os.getcwd()")}) == 5


def test_a_hosts_own_file_is_never_replaced_or_deleted(tpu, project, capsys):
    tpu.run("open('own.json', 'w').write('theirs');", hosts=1)
    write(project, {"own.json": "ours"})
    assert tpu.eval("open('own.json').read()") == ["ours", "theirs", "ours", "ours"]
    assert "[host 1] The working directory has its own own.json" in capsys.readouterr().err
    (project / "own.json").unlink()
    assert tpu.eval("os.path.exists('own.json')") == [False, True, False, False]
    tpu.run("os.remove('own.json')", hosts=1)


def test_an_edit_reloads_only_the_modules_that_depend_on_it(tpu, project):
    counting = "import sys; sys.loads.append(__name__)\n"
    write(project, {f"leaf{n}.py": counting for n in range(30)} | {"stem.py": f"import leaf7\n{counting}"})
    tpu.run(
        "sys.loads = []\nfor name in ['stem', *(f'leaf{n}' for n in range(30))]: __import__(name)\nsys.loads.clear()"
    )
    write(project, {"leaf7.py": counting + "# edited"})
    assert tpu.eval("sys.loads") == [["leaf7", "stem"]] * 4


def test_a_run_keeps_its_files_and_edits_wait_for_its_end(tpu, project, capsys):
    write(project, {"late.py": "n = 1", "rate.txt": "1"})
    seen = f"scale(0), __import__('late').n, open('rate.txt').read(), open('{project}/rate.txt').read()"
    run = tpu.train(f"for step in tpunb.steps(None): time.sleep(0.01)\nseen = {seen}", background=True)
    write(project, {"model.py": MODEL.format(version=2), "late.py": "n = 2", "rate.txt": "2"})
    assert [tpu.pull("scale(0)") for _ in range(2)] == [1, 1]
    tpu.sync()
    output = capsys.readouterr()
    assert output.err.count("Edits reach the hosts once it has ended") == 1 and "Will sync" in output.out
    run.stop()
    assert tpu.eval(f"seen, ({seen})") == [((1, 1, "1", "1"), (2, 2, "2", "2"))] * 4


def test_edits_reach_a_named_connection_after_coming_back_to_it(cluster, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write(tmp_path, {"lib.py": "n = 1"})
    with tpunb.connect(cluster, name="syncing") as tpu:
        tpu.sync()
        tpu.run("import lib")
        run = tpu.train("for step in tpunb.steps(None): __import__('time').sleep(0.01)", background=True)
    write(tmp_path, {"lib.py": "n = 2"})
    tpu = tpunb.connect(cluster, name="syncing")
    try:
        assert tpu.eval("lib.n") == [1] * 4 and f"Still syncing {tmp_path}" in capsys.readouterr().out
        tpunb.runs()[run.name].stop()
        assert tpu.eval("lib.n") == [2] * 4
    finally:
        tpu.disconnect(release=True)
