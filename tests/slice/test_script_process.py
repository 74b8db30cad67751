"""A script's life is that of a `python` process: in new workers, in workers that cells hold on to, and afterwards."""

import ast
import subprocess
import sys

import numpy as np
import pytest

import tpunb
from tests.support.scripts import TRAIN, weights_after
from tests.support.slices import write_files as write

IMPORTS = """
import asyncio, builtins, decimal, gc, locale, logging, multiprocessing, os, random, resource, signal, socket, sys
import tempfile, threading, time, warnings, jax, numpy as np, psutil
from jax._src import monitoring
"""
# A part of a process: how to read it, and how a script changes it.
PARTS = {
    "handler": ("str(signal.getsignal(signal.SIGUSR2))", "signal.signal(signal.SIGUSR2, print)"),
    "mask": ("len(signal.pthread_sigmask(0, ()))", "signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])"),
    "wakeup": (
        "signal.set_wakeup_fd(fd := signal.set_wakeup_fd(-1)) < 0 < fd",
        "signal.set_wakeup_fd(os.pipe2(os.O_NONBLOCK)[1])",
    ),
    "timer": ("signal.getitimer(signal.ITIMER_VIRTUAL)[1]", "signal.setitimer(signal.ITIMER_VIRTUAL, 900, 900)"),
    "umask": ("(mask := os.umask(0), os.umask(mask))[0]", "os.umask(0o77)"),
    "limit": ("resource.getrlimit(resource.RLIMIT_FSIZE)", "resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 40, -1))"),
    "environment": ("os.getenv('MINE')", "os.environ['MINE'] = '1'"),
    "zone": ("time.timezone", "os.environ['TZ'] = 'AAA3'; time.tzset()"),
    "locale": ("locale.setlocale(locale.LC_NUMERIC)", "locale.setlocale(locale.LC_NUMERIC, 'C.UTF-8')"),
    "warnings": (
        "[f[0] for f in warnings.filters if f[2] is BytesWarning]",
        "warnings.simplefilter('once', BytesWarning)",
    ),
    "logging": ("len(logging.getLogger('mine').filters)", "logging.getLogger('mine').addFilter(bool)"),
    "recursion": ("sys.getrecursionlimit() == 5432", "sys.setrecursionlimit(5432)"),
    "profile": ("threading.getprofile() is None", "threading.setprofile(lambda *a: None)"),
    "hooks": ("sys.excepthook is id, sys.unraisablehook is id", "sys.excepthook = sys.unraisablehook = id"),
    "finder": (
        "any(type(one).__name__ == 'Mine' for one in sys.meta_path)",
        "sys.meta_path.append(type('Mine', (), {'find_spec': lambda *a: None})())",
    ),
    "gc": ("gc.isenabled(), gc.get_threshold()[0] == 9", "gc.disable(); gc.set_threshold(9)"),
    "random": ("random.getstate() == random.Random(1).getstate()", "random.seed(1)"),
    "numpy": (
        "np.random.get_state()[1][:2].tolist() == [1, 1812433254], np.geterr()['over'], np.get_printoptions()['precision']",
        "np.random.seed(1); np.seterr(over='raise'); np.set_printoptions(precision=2)",
    ),
    "decimal": ("decimal.getcontext().prec", "decimal.getcontext().prec = 5"),
    "timeout": ("socket.getdefaulttimeout()", "socket.setdefaulttimeout(77)"),
    "start method": ("multiprocessing.get_start_method(True)", "multiprocessing.set_start_method('spawn')"),
    "children": ("len(multiprocessing.active_children())", "pool = multiprocessing.get_context('fork').Pool(1)"),
    "subprocess": (
        "sum(one.cmdline() == ['sleep', '5'] for one in psutil.Process().children() if one.status() != 'zombie')",
        "psutil.Popen(['sleep', '5'], stdout=-3, stderr=-3); time.sleep(0.05)",
    ),
    "builtins": ("print.__name__, hasattr(builtins, 'mine')", "builtins.print = builtins.mine = lambda *a: None"),
    "patch": ("os.getlogin.__name__", "os.getlogin = lambda: 'me'"),
    "listener": (
        "len(monitoring.get_scalar_listeners())",
        "jax.monitoring.register_scalar_listener(lambda *a, **k: 0)",
    ),
    "absl": ("jax.config.jax_enable_x64", "jax.config.parse_flags_with_absl()"),
    "stdin": ("sys.stdin.closed", "sys.stdin.close()"),
    "descriptor": (
        "os.path.samestat(os.fstat(2), os.stat(os.devnull))",
        "os.dup2(os.open(os.devnull, os.O_WRONLY), 2)",
    ),
}
LOOK = "{" + ", ".join(f"{name!r}: ({read})" for name, (read, _) in PARTS.items()) + "}"
MESSY = f"""{IMPORTS}
seen = [{LOOK}, signal.getsignal(signal.SIGINT) is signal.default_int_handler, asyncio.get_event_loop().is_closed()]
asyncio.run(asyncio.sleep(0))
if child := os.fork():
    seen.append(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
else:
    sys.exit(7)
{chr(10).join(change for _, change in PARTS.values())}
seen.append({LOOK})
kept, log = os.dup(1), tempfile.NamedTemporaryFile("r")
os.dup2(os.open(log.name, os.O_WRONLY), 1)
sys.stdout.write("to the file"), sys.stdout.flush()
os.dup2(kept, 1)
seen.append(log.read())
sys.stdout = open(sys.stdout.fileno(), "w")
sys.stdout.write(repr(seen))
"""


@pytest.fixture
def project(tpu, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path, {"train.py": TRAIN, "pid.py": "import os\npid = os.getpid()"})
    tpu.run("tpunb.forget()")
    yield tmp_path
    tpu.sync(off=True)


def pids(tpu):
    return set(tpu.eval("__import__('os').getpid()"))


def test_each_part_of_a_process_is_as_under_python_and_ends_with_the_script(tpu, project, capsys):
    write(project, {"messy.py": MESSY})
    command = [sys.executable, "messy.py", "--jax_enable_x64=true"]
    printed = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=True).stdout
    before, *_, after, _ = expected = ast.literal_eval(printed)
    assert all(before[name] != after[name] for name in PARTS)
    tpu.run(IMPORTS)
    workers, cells = pids(tpu), tpu.eval(LOOK)
    for _ in range(2):
        tpu.run_script("messy.py", command[2:])
        for own, plain in zip(tpu.eval("seen")[1], expected, strict=True):
            assert own == plain
        assert tpu.eval(LOOK)[1] == cells[1] and pids(tpu) == workers
        tpu.run("print('out'); os.write(2, b'err\\n'); sys.stdout.buffer.write(b'raw\\n');")
        printed = capsys.readouterr()
        assert "to the file" in printed.out and "] out\n" in printed.out and "] raw\n" in printed.out
        assert "] err\n" in printed.err


def test_what_a_script_has_going_ends_with_it(tpu, project, capsys):
    script = """
import concurrent.futures, gzip, os, threading, time, tqdm
packed = gzip.open("packed.gz", "wt"); packed.write("whole")
def spin():
    while True: time.sleep(0.001)
spinner = threading.Thread(target=spin, daemon=True); spinner.start()
pool = concurrent.futures.ThreadPoolExecutor(); pool.submit(lambda: (time.sleep(0.2), print("task")))
bar = tqdm.tqdm(total=5); bar.update(2)
"""
    write(project, {"busy.py": script, "abrupt.py": "import atexit, os\natexit.register(print, 'late')\nos._exit(0)"})
    tpu.run_script("busy.py")
    assert "task" in capsys.readouterr().out
    tpu.run("spinner.join(20); bar.close()")
    assert tpu.eval("spinner.is_alive(), gzip.open('packed.gz', 'rt').read()") == [(False, "whole")] * 4
    assert capsys.readouterr().err == ""
    assert tpu.run_script("abrupt.py").state == "finished" and "late" not in capsys.readouterr().out


def test_the_next_script_gets_new_workers_and_the_cells_lose_nothing(tpu, project, capsys):
    first = f"""{TRAIN}
import dataclasses, threading
@dataclasses.dataclass
class Model:
    weights: object
    def total(self):
        return factor * float(self.weights.sum())
factor, model, lock, x = 2, Model(final), threading.Lock(), final
os.environ["FLAVOUR"] = "plain"
import flavoured
flavour = flavoured.Flavour()
"""
    write(
        project, {"train.py": first, "other.py": "import jax\nfactor, live = 100, {a.shape for a in jax.live_arrays()}"}
    )
    write(project, {"flavoured.py": "import os\nclass Flavour: name = os.environ['FLAVOUR']"})
    tpu.run("kept, mine = x + 1, 1")
    tpu.protect("kept")
    tpu.push({"pushed": 5})
    workers = pids(tpu)
    tpu.run_script("train.py", ["--steps", 3], fresh=True)
    assert "Starting new workers for train.py, without `_in_use` and `mine`" in capsys.readouterr().out
    assert workers.isdisjoint(workers := pids(tpu))
    for missing in ({"script": "missing.py"}, {"script": "no.such", "module": True, "fresh": True}):
        with pytest.raises(tpunb.TpunbError, match="no missing.py|no module"):
            tpu.run_script(**missing)
    assert pids(tpu) == workers
    tpu.run_script("other.py")
    assert "Starting new workers for other.py, without `lock`.\n" in capsys.readouterr().out
    assert workers.isdisjoint(pids(tpu)) and (16,) not in tpu.pull("live")
    assert "(set aside" in tpu.memory().text()
    tpu.run("final.shape", hosts=1)
    np.testing.assert_array_equal(tpu.pull("final + 0"), weights_after(3))
    assert tpu.pull("model.total(), factor, x.shape, pushed") == (2 * weights_after(3).sum(), 100, (16,), 5)
    assert tpu.pull("kept")[0, 0] == 1 and tpu.pull("flavour.name, os.getenv('FLAVOUR')") == ("plain", None)
    tpu.undo("factor", "x")
    assert tpu.pull("factor, x.shape") == (2, (8, 8))
    tpu.protect(off=True)
    tpu.restart(replay=True)
    assert tpu.pull("'final' in globals()") is False


@pytest.mark.parametrize(
    ("cell", "cause"),
    [("mine = 1", "`mine`"), ("os.environ['MINE'] = '1'", "changes to os.environ"), ("", "the values of handles")],
)
def test_what_the_cells_hold_keeps_the_workers_and_an_error_says_so(tpu, project, cell, cause):
    write(project, {"fails.py": "1 / 0"})
    tpu.run("del _in_use")
    handle = tpu.run(cell) if cell else tpu.ref("x")
    workers = pids(tpu)
    tpu.run_script("pid.py")
    with pytest.raises(tpunb.RemoteError, match=f"(?s)ZeroDivisionError.*{cause}.*--fresh"):
        tpu.run_script("fails.py")
    assert set(tpu.eval("pid")) == workers == pids(tpu)
    tpu.run("os.environ.pop('MINE', None);")
    del handle


@pytest.mark.parametrize("status", [0, 1], ids=["argparse", "absl"])
def test_asking_a_script_for_help_costs_no_weights(tpu, project, status):
    write(project, {"train.py": f"import sys\nfinal = None\nif '--help' in sys.argv: sys.exit({status})\n{TRAIN}"})
    tpu.run_script("train.py", ["--steps", 3])
    tpu.run("del _in_use")
    assert tpu.run_script("train.py", ["--help"]).state == "finished"
    np.testing.assert_array_equal(tpu.pull("final + 0"), weights_after(3))


@pytest.mark.parametrize("flaw", ["__reduce__", "__setstate__"])
def test_weights_that_cannot_be_set_aside_keep_the_workers(tpu, project, flaw):
    script = f"import jax\nclass Odd: {flaw} = lambda *_: 1 / 0\nodd = Odd()\nodd.weights = jax.numpy.ones(3)"
    write(project, {"odd.py": script, "fails.py": "1 / 0"})
    tpu.run_script("odd.py")
    tpu.run("del _in_use")
    with pytest.raises(tpunb.RemoteError, match=r"since `odd.*pickled.*--fresh"):
        tpu.run_script("fails.py")
    assert tpu.pull("odd.weights").tolist() == [1, 1, 1]


@pytest.mark.parametrize("is_paused", [False, True])
def test_stop_reaches_the_scripts_own_handler_at_one_step(tpu, project, is_paused):
    script = TRAIN.replace(
        "final, last_step = main()",
        """
import signal
asked = []
signal.signal(signal.SIGINT, lambda *_: asked.append(True))
state = jax.jit(lambda: jnp.arange(16.0), out_shardings=rows)()
for step in itertools.count(1):
    state, _ = train_step(state, 1.0)
    time.sleep(0.002 * jax.process_index())
    if asked: break
saved = step, float(state.sum())
""",
    )
    write(project, {"polite.py": script})
    run = tpu.run_script("polite.py", background=True).pause()
    if not is_paused:
        run.resume()
    assert run.stop().state == "stopped"
    ((step, total),) = set(tpu.eval("saved"))
    assert total == weights_after(step).sum() and tpu.eval("asked") == [[True]] * 4


def test_scripts_that_each_fill_the_devices_take_turns_and_keep_their_weights(cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = """
import jax, jax.numpy as jnp
rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("all",)), jax.P("all"))
def make(): return jax.jit(lambda: jnp.full(16 * 600_000, {0}.0), out_shardings=rows)()
w{0} = make()
"""
    write(tmp_path, {f"s{n}.py": script.format(n) for n in (1, 2, 3)})
    with tpunb.connect(cluster, hbm="4MiB") as tpu:
        tpu.run_script("s1.py")
        tpu.run_script("s2.py")
        assert tpu.pull("w1.max()") == 1
        tpu.run("mine = 1; del w1")
        tpu.run_script("s3.py")
        tpu.run("del w3")
        tpu.run("assert w2.max() == 2")
