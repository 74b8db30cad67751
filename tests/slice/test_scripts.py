"""`%tpu_run`, for scripts that need only JAX. `tests/system/test_script_libraries.py` has those that need more."""

import signal

import numpy as np
import pytest

import tpunb
from tests.support.scripts import TRAIN, weights_after
from tests.support.slices import write_files as write


@pytest.fixture(autouse=True)
def project(tpu, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path, {"train.py": TRAIN})
    yield tmp_path
    tpu.sync(off=True)


def test_a_script_runs_twice_with_its_steps_timed_and_leaves_its_globals(tpu):
    for steps in (7, 3):
        run = tpu.run_script("train.py", ["--steps", steps])
        np.testing.assert_array_equal(tpu.pull("final"), weights_after(steps))
        figures = run.dashboard().figures
        assert (run.state, figures.done, len(figures.waiting)) == ("finished", steps, 4) and figures.compile_seconds
        assert run.name.startswith("train") and tpu.pull("__name__, '__file__' in globals(), sys.argv") == (
            "__main__",
            False,
            [""],
        )


def test_the_straggler_is_named(tpu):
    assert tpu.run_script("train.py", ["--steps", 12, "--slow", 2]).dashboard().figures.stragglers == [2]


def test_the_step_is_the_program_that_carries_the_state(tpu, project):
    script = TRAIN.replace(
        "final, last_step = main()",
        """
scale, look = jax.jit(lambda a: 2 * a), jax.jit(lambda a: a.sum())
for _ in range(9): scale(jnp.ones(2)), jnp.ones(1000) + 1
state = jax.jit(lambda: jnp.arange(16.0), out_shardings=rows)()
for _ in range(4):
    state, _ = train_step(state, 1.0)
    look(state), look(state), look(state)
""",
    )
    write(project, {"mixed.py": script})
    assert tpu.run_script("mixed.py").dashboard().figures.done == 4


@pytest.mark.parametrize("how", ["tools/go.py", "tools.go"])
def test_it_sees_what_python_would_show_it_and_edits_are_kept_current(tpu, project, how):
    neighbour = "import near" if "/" in how else "from . import near"
    script = f"""import os, sys, pathlib
{neighbour}
near.calls.append(1)
seen = __name__, sys.argv[1:], os.path.relpath(sys.argv[0]), os.path.relpath(__file__), __package__ or None
read = near.N, near.calls, pathlib.Path(__file__).with_name("a.yaml").read_text(), open(sys.argv[1][9:]).read()
is_main = sys.modules["__main__"].__dict__ is globals()
"""
    for n in (1, 2):
        write(
            project,
            {
                "tools/go.py": script,
                "tools/near.py": f"N, calls = {n}, []",
                "tools/a.yaml": f"a{n}",
                "v.model": f"v{n}",
            },
        )
        tpu.run_script(how, ["--vocabs=v.model", "two words"], module="/" not in how)
        seen = (
            "__main__",
            ["--vocabs=v.model", "two words"],
            "tools/go.py",
            "tools/go.py",
            None if "/" in how else "tools",
        )
        assert tpu.eval("seen, read, is_main") == [(seen, (n, [1], f"a{n}", f"v{n}"), True)] * 4
    write(project, {"tools/near.py": "N = 3"})
    assert tpu.pull("near.N") == 3


def test_a_script_that_only_the_hosts_have_runs_from_there(tpu):
    for version in (1, 22):
        tpu.run(f"os.makedirs('theirs', exist_ok=True)\nopen('theirs/beside.py', 'w').write('N = {version}')")
        tpu.run("open('theirs/go.py', 'w').write('from beside import N');")
        tpu.run_script("theirs/go.py")
        assert tpu.eval("N") == [version] * 4


def test_what_a_script_changes_in_its_process_ends_with_it(tpu, project, capsys):
    script = """
import atexit, logging, os, signal, sys, threading, time, jax
signal.signal(signal.SIGUSR1, print); signal.signal(signal.SIGTERM, print); signal.alarm(100)
logging.basicConfig(level="INFO", format="log: %(message)s"); logging.getLogger("mine").addHandler(logging.StreamHandler())
logging.info("once")
atexit.register(print, "second"); atexit.register(print, "first")
threading.Thread(target=lambda: (time.sleep(0.2), print("thread"))).start()
os.environ["MINE"] = "1"; os.chdir("/"); sys.path.append("/nowhere")
jax.config.update("jax_enable_x64", True); jax.set_mesh(jax.make_mesh((16,), ("a",)))
sys.exit(0)
"""
    write(project, {"messy.py": script})
    state = """[str(signal.getsignal(n)) for n in (signal.SIGUSR1, signal.SIGTERM)], signal.alarm(0), str(logging.root.handlers),
        logging.root.level, len(logging.getLogger("mine").handlers), os.getenv("MINE"), os.getcwd(), "/nowhere" in sys.path,
        jax.config.jax_enable_x64, jax.sharding.get_abstract_mesh().axis_names"""
    tpu.run("import signal, logging")
    before = tpu.eval(f"({state})")
    for _ in range(2):
        assert tpu.run_script("messy.py").state == "finished"
        printed = capsys.readouterr()
        assert printed.out.endswith("[hosts 0-3] thread\n[hosts 0-3] first\n[hosts 0-3] second\n")
        assert printed.err.count("log: once") == 1 and tpu.eval(f"({state})") == before


def test_a_setting_that_comes_too_late_is_noticed(tpu, project):
    write(
        project, {"late.py": "import os\nos.environ['XLA_FLAGS'] += ' --a=1 --b'\nos.environ['JAX_PLATFORMS'] = 'cpu'"}
    )
    text = tpu.run_script("late.py").dashboard().text()
    assert "The script sets XLA_FLAGS, which" in text
    assert (
        f"    %tpu_connect {tpunb.client.connect.current_connection().address} --env 'XLA_FLAGS=--a=1 --b'\n"
        in text + "\n"
    )


@pytest.mark.parametrize(
    ("script", "options", "message"),
    [
        ("missing.py", {}, "There is no missing.py on the notebook's machine, and none on the hosts"),
        ("no.such", {"module": True}, "The hosts have no module no.such"),
        ("train.py", {"module": True, "args": "--steps 3"}, "Give a list"),
        ("a/b.py", {"module": True}, "leave out -m"),
        ("broken.py", {}, "broken.py has a syntax error on line 1.*Nothing was run"),
        ("train.py", {"args": ["--no-such-flag"]}, "SystemExit: 2"),
    ],
)
def test_mistakes(tpu, project, script, options, message):
    write(project, {"broken.py": "def ("} if script == "broken.py" else {})
    with pytest.raises(tpunb.TpunbError, match=message):
        tpu.run_script(script, **options)


def test_a_failure_shows_once_and_leaves_its_frames_variables(tpu):
    with pytest.raises(
        tpunb.RemoteError, match=r'(?s)\[hosts 0-3\] Traceback.*File "train.py", line \d+, in train'
    ) as caught:
        tpu.run_script("train.py", ["--fail", 2])
    assert "tpunb/" not in str(caught.value) and tpu.pull("step, label") == (2, "of main")
    with pytest.raises(tpunb.RemoteError):
        tpu.run("(lambda slip: 1 / 0)(1)")
    np.testing.assert_array_equal(tpu.pull("state"), weights_after(3))
    tpu.run("tpunb.forget()")
    assert tpu.pull("'state' in globals()") is False


def test_a_script_is_retried_after_a_lost_host(tpu, project, tmp_path_factory):
    marks = tmp_path_factory.mktemp("marks")
    crash = (
        f"if step == 3 and jax.process_index() == 1 and not os.listdir('{marks}'): os.mkdir('{marks}/a'); os.abort()"
    )
    write(project, {"train.py": TRAIN.replace('assert step != args.fail, "planted"', crash)})
    run = tpu.run_script("train.py", ["--steps", 6], retries=1)
    np.testing.assert_array_equal(tpu.pull("final"), weights_after(6))
    assert run.dashboard().figures.done == 6 and "Retry 1" in run.dashboard().text()


@pytest.mark.parametrize("step", ["state.sum()", "state + 1"])
def test_all_hosts_hear_of_one_hosts_preemption_at_one_step_and_again_the_next_time(tpu, project, step):
    script = TRAIN.replace(
        "final, last_step = main()",
        f"""
state = jax.jit(lambda: jnp.arange(16.0), out_shardings=rows)()
for step in itertools.count():
    {step}
    if jax.experimental.multihost_utils.reached_preemption_sync_point(step): break
    if step == 5 and jax.process_index() == 2: os.kill(os.getpid(), {int(signal.SIGTERM)})
""",
    )
    write(project, {"polite.py": script})
    for _ in range(2):
        tpu.run_script("polite.py")
        assert tpu.eval("step") == [6] * 4
    assert tpu.eval("__import__('signal').getsignal(15)") == [signal.SIG_DFL] * 4


def test_a_failed_script_hides_a_cells_variable_only_for_a_while(tpu):
    tpu.run("state = 'mine'")
    with pytest.raises(tpunb.RemoteError):
        tpu.run_script("train.py", ["--fail", 2])
    assert tpu.pull("state.shape") == (16,)
    tpu.run("step = tpunb.kept()['train']['step']; tpunb.forget()")
    assert tpu.pull("state, step, 'loss' in globals()") == ("mine", 2, False)


@pytest.mark.parametrize(("script", "module"), [("pkg/scratch.py", False), ("pkg.scratch", True)])
def test_an_ignored_script_has_its_neighbours_and_a_file_that_it_leaves_open_is_flushed(tpu, project, script, module):
    code = f"{'from pkg ' * module}import near\nlog = open('open.log', 'w')\nlog.write(near.WORD)"
    write(project, {".gitignore": "scratch*", "pkg/near.py": f"WORD = {script!r}", "pkg/scratch.py": code})
    tpu.run_script(script, module=module)
    assert tpu.eval("open('open.log').read()") == [script] * 4


def test_a_setting_is_noticed_in_the_installed_package_that_is_run(tpu, tmp_path_factory):
    installed, late = tmp_path_factory.mktemp("lib") / "site-packages", "import os\nos.environ['{}'] = 'late'\n"
    files = {"tool/__init__.py": late.format("TPU_OWN"), "tool/go.py": "import aid", "aid.py": late.format("TPU_AID")}
    write(installed, files)
    tpu.run(f"sys.path.append('{installed}')")
    assert "The script sets TPU_OWN, which" in tpu.run_script("tool.go", module=True).dashboard().text()
    tpu.run(f"sys.path.remove('{installed}'); del os.environ['TPU_OWN'], os.environ['TPU_AID']")
