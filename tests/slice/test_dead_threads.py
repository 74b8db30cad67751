"""A thread that dies on a host is never passed over in silence."""

import pytest

import tpunb
from tests.support.processes import wait_until
from tpunb.client.runs import catalog

SETUP = """
import contextlib, io
def in_a_thread(function, name=None):
    (thread := threading.Thread(target=function, name=name)).start()
    thread.join()
def load(): raise OSError("<bad> shard")
"""
DEATH = "The thread 'load' died on hosts 1-3: OSError: <bad> shard"


def test_a_cell_ends_with_a_warning_even_if_the_traceback_went_elsewhere(tpu, capsys):
    tpu.run("""
for _ in range(host): threading.Thread()  # so that the hosts number their threads differently
with contextlib.redirect_stderr(io.StringIO()):
    if host: in_a_thread(load)
    in_a_thread(sys.exit)  # which is how a thread may end itself
went_on = True
""")
    warning, advice = capsys.readouterr().err.splitlines()
    assert warning == f"Warning: {DEATH}" and "check the results" in advice
    assert tpu.eval("went_on") == [True] * 4 and not capsys.readouterr().err


def test_a_thread_that_wakes_the_cell_as_it_dies_is_reported_by_that_cell(tpu, capsys):
    tpu.run("""
def feed(done):
    try:
        if host: load()
    finally:
        done.set()
""")
    for _ in range(20):
        tpu.run("threading.Thread(target=feed, name='load', args=[done := threading.Event()]).start(); done.wait();")
        assert DEATH in capsys.readouterr().err


@pytest.mark.parametrize(
    ("code", "error"),
    [
        ("in_a_thread(lambda: sys.exit('no data'))", "SystemExit: no data"),
        ("import _thread; _thread.start_new_thread(load, ()); time.sleep(0.3)", "OSError: <bad> shard"),
    ],
)
def test_deaths_that_python_treats_otherwise(tpu, capsys, code, error):
    tpu.run(code)
    assert f"died on hosts 0-3: {error}" in capsys.readouterr().err


def test_the_logs_have_the_traceback_and_many_deaths_stay_short(tpu, capsys):
    tpu.run("for n in range(50): in_a_thread(load, f'reader {n}')", hosts=2)
    warning = capsys.readouterr().err.partition("Warning: ")[2].splitlines()
    assert warning[0].startswith("The thread 'reader 0' died on host 2") and len(warning) == 10
    assert "Exception in thread reader 49" in tpu.logs(hosts=2, grep="reader 49")[2]


def test_a_death_between_cells_is_told_by_the_next(tpu, capsys, tmp_path):
    tpu.run(f"""
def late():
    while not os.path.exists("{tmp_path}/go"): time.sleep(0.01)
    if host: load()
print("waiting")
(thread := threading.Thread(target=late, name="load")).start()
""")
    assert "died" not in capsys.readouterr().err
    (tmp_path / "go").touch()
    wait_until(lambda: all("OSError" in tpu.logs(hosts=host, tail=1)[host] for host in (1, 2, 3)))
    tpu.run("thread.join()")
    assert DEATH in capsys.readouterr().err


def test_a_run_says_so_wherever_its_state_is_shown(tpu, capsys):
    run = tpu.train("for step in tpunb.steps(3):\n    if host: in_a_thread(load)", name="starved")
    assert "starved: finished, but a thread died" in capsys.readouterr().err
    stored = tpunb.Run(run.path, run._follower.file.header)
    assert stored.state == "finished" and repr(stored) == "<tpunb.Run starved: finished, but a thread died>"
    assert repr(stored.dashboard()).count(DEATH) == 1 and "&lt;bad&gt; shard" in stored.dashboard().html()
    assert "finished, but a thread died" in repr(catalog.compare(["starved"]))
    assert repr(tpu.train("pass", name="healthy")) == "<tpunb.Run healthy: finished>"


def test_a_background_run_says_so_while_it_runs_and_after_it_has_ended(tpu, capsys):
    run = tpu.train("if host: in_a_thread(load)\nfor step in tpunb.steps(None): time.sleep(0.01)", background=True)
    wait_until(lambda: DEATH in repr(run.dashboard()))
    assert "running, but a thread died" in repr(run)
    run.stop()
    catalog.announce_failures()
    assert f"A thread died in the run {run.name}" in capsys.readouterr().err
