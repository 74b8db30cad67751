"""A remote cell feels local, in a real kernel."""

import json
import re
import time

import IPython
import pytest

from tests.support.processes import wait_until


def test_shared_text_appears_once_and_the_rest_in_host_order(kernel):
    cell = kernel.run(
        "%%tpu\ntime.sleep(0.2 * (3 - host))\nprint('start')\nprint('loss', host // 2)\nprint('end')\n6 * 7"
    )
    assert cell.lines == [
        "[hosts 0-3] start",
        "[hosts 0-1] loss 0",
        "[hosts 2-3] loss 1",
        "[hosts 0-3] end",
        "[hosts 0-3] 42",
    ]


def test_a_collective_prints_its_value_and_no_chatter(kernel):
    assert kernel.run("%tpu print(float(x.sum()), float(x.sum(0).max()))").lines == ["[hosts 0-3] 2016.0 280.0"]


@pytest.mark.parametrize(
    ("code", "error"),
    [
        ("%%capture\n1 / 0", "ZeroDivisionError"),
        ("%%capture\n1 +", "SyntaxError"),
        ("open(f'bad{host}.py', 'w').write('1 / 0')\n%run bad{host}.py\nprint('went on')", "ZeroDivisionError"),
        ("import dataclasses\n@dataclasses.dataclass(frozen=True)\nclass Cold(Exception): pass\nraise Cold", "Cold"),
        ("import weakref\ndead = weakref.proxy(lambda: 0)\ndead()", "ReferenceError"),
    ],
)
def test_awkward_errors_fail_the_cell_and_spare_the_host(kernel, code, error):
    cell = kernel.run(f"%%tpu\n{code}", fails=True)
    assert cell.error["ename"] == "RemoteError" and error in cell.traceback and "went on" not in cell.text
    kernel.run("%tpu globals().pop('dead', 0);")


def test_hosts_selects_by_process_index_not_worker_id(kernel):
    cell = kernel.run("%%tpu --hosts 0,2-3\nprint(jax.process_index(), os.environ['TPU_WORKER_ID'] == str(host))")
    assert cell.lines == ["[host 0] 0 False", "[host 2] 2 False", "[host 3] 3 False"]


def test_output_from_every_source_keeps_its_order(kernel):
    code = """%%tpu
import ctypes, logging, subprocess
print("python")
ctypes.CDLL(None).printf(b"native\\n")
subprocess.run(["echo", "subprocess"])
thread = threading.Thread(target=print, args=("thread",)); thread.start(); thread.join()
logging.getLogger("mine").warning("logged")
!echo shell
print("no newline", end="");
"""
    words = ["python", "native", "subprocess", "thread", "logged", "shell", "no newline"]
    assert kernel.run(code).lines == [f"[hosts 0-3] {word}" for word in words]
    assert kernel.run("%tpu os.write(2, b'native error\\n');").lines == ["[hosts 0-3] native error"]


def test_output_arrives_while_the_cell_runs(kernel, tmp_path):
    def release_once_seen(cell):
        return "early" in cell.text and not (tmp_path / "seen").touch()

    code = f"if host == 1: print('early', end='')\nwhile not os.path.exists('{tmp_path}/seen'): time.sleep(0.01)"
    assert kernel.run(f"%%tpu\n{code}", watch=release_once_seen).lines == ["[host 1] early"]


def test_what_a_thread_prints_between_cells_comes_with_the_next(kernel):
    kernel.run(
        "%tpu go = threading.Event(); late = threading.Thread(target=lambda: (go.wait(), print('late'))); late.start()"
    )
    kernel.run("import tpunb; tpunb.current().eval('threading.Timer(0.2, go.set).start()')")
    assert kernel.run("%tpu time.sleep(0); late.join()").lines == ["[hosts 0-3] late"]


def test_displays_update_also_from_a_later_cell(kernel):
    first = kernel.run(
        "%%tpu\nfrom IPython.display import *\nh = display(HTML('<b>1</b>'), display_id=True)\nh.update(HTML('<b>2</b>'))"
    )
    assert first.data("text/html") == ["<b>2</b>"]
    kernel.run("%tpu h.update(HTML('<b>3</b>'))")
    assert first.data("text/html") == ["<b>3</b>"]


def test_clear_output(kernel):
    code = "from IPython.display import clear_output\nfor i in range(4):\n  clear_output(wait=True); print(i); time.sleep(0.1)"
    assert kernel.run(f"%%tpu\n{code}").lines == ["[hosts 0-3] 3"]


def test_equal_figures_appear_once(kernel):
    cell = kernel.run("%%tpu\nimport matplotlib.pyplot as plt\nplt.plot([0, host == 3]);")
    assert len(cell.data("image/png")) == 2
    assert [line for line in cell.lines if line.startswith("[")] == ["[hosts 0-2]", "[host 3]"]


@pytest.mark.parametrize("module", ["tqdm", "tqdm.auto", "tqdm.notebook"])
def test_tqdm_is_one_bar(kernel, module):
    cell = kernel.run(f"%%tpu\nfrom {module} import tqdm\nfor _ in tqdm(range(20)): time.sleep(0.01 * (host + 1))")
    (bar,) = cell.lines
    assert re.match(r"\[hosts 0-3\] 100%\|█+\| 20/20", bar)
    frames = [content["data"]["text/plain"] for kind, content in cell.messages if "display" in kind]
    assert any("/20" in frame and "20/20" not in frame for frame in frames)


def test_ipython_syntax(kernel):
    assert "Wall time" in kernel.run("%%tpu --hosts 1\n%time 1 + 1").text
    assert "Evenly spaced".lower() in kernel.run("%%tpu\nnp.arange?").text.lower()
    assert kernel.run("%%tpu\nimport asyncio\nawait asyncio.sleep(0, 5)").lines == ["[hosts 0-3] 5"]
    assert kernel.run("%tpu {'a': f'{1}$x'}").lines == ["[hosts 0-3] {'a': '1$x'}"]
    assert kernel.run("%tpu sys.modules['__main__'].host == host, __name__").lines == ["[hosts 0-3] (True, '__main__')"]


def test_completion_of_remote_names(kernel):
    kernel.run("%tpu only_on_hosts = np.zeros(1)")
    assert kernel.complete("%%tpu\ny = only_on") == ["only_on_hosts"]
    assert kernel.complete("%tpu_pull only_on") == ["only_on_hosts"]
    assert [name.split(".")[-1] for name in kernel.complete("%%tpu\nonly_on_hosts.resh")] == ["reshape"]
    assert kernel.complete("only_on") == []


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("sys.exit(2)", "SystemExit: 2"),
        ("exit()", "SystemExit"),
        ("1 +", "SyntaxError"),
        ("%tpu_sharding x", "work in the notebook"),
    ],
)
def test_what_would_hang_or_kill_a_host_only_fails_the_cell(kernel, code, expected):
    assert expected in kernel.run(f"%%tpu\n{code}", fails=True).traceback
    assert kernel.run("%tpu int(x.sum())").lines == ["[hosts 0-3] 2016"]


def test_an_error_shows_once_with_source_hosts_and_earlier_prints(kernel):
    code = "print('before')\ndef check(n):\n    raise ValueError(f'bad {n}')\ncheck(host == 3)"
    cell = kernel.run(f"%%tpu\n{code}", fails=True)
    assert cell.error["ename"] == "RemoteError"
    assert cell.lines == ["[hosts 0-3] before"]
    assert re.findall(r"\[(.*)\] Traceback", cell.traceback) == ["hosts 0-2", "host 3"]
    assert cell.traceback.count("raise ValueError(f'bad {n}')") == 2
    assert set(re.findall(r'File "<(\w+)', cell.traceback)) == {"cell"} and ".py" not in cell.traceback


def test_debug_opens_pdb_on_the_host_that_raised(kernel):
    kernel.run("%%tpu\ndef f(secret):\n    assert host != 2\nf(host * 111)", fails=True)
    assert "222" in kernel.run("%tpu_debug", answers=["p secret", "q"]).lines


def test_the_debugger_computes_on_what_its_host_has_whole(kernel):
    kernel.run("%%tpu\nloss = x.sum()\nassert host != 2", fails=True)
    cell = kernel.run("%tpu_debug", answers=["p x * 2", "p float(loss / 2)", "q"])
    assert "DivergenceError" in cell.text and "1008.0" in cell.lines


def test_a_flood_shows_head_and_tail_and_the_logs_keep_it_all(kernel):
    cell = kernel.run("%%tpu\nsys.stdout.writelines(f'line {i}\\n' for i in range(200_000))")
    assert cell.lines[0] == "[hosts 0-3] line 0" and cell.lines[-1] == "[hosts 0-3] line 199999"
    (skipped,) = re.findall(r"([\d,]+) lines left out", cell.text)
    assert int(skipped.replace(",", "")) + len(cell.lines) - 1 == 200_000
    assert len(json.dumps(cell.messages)) < 1_000_000
    assert kernel.run("%tpu_logs --grep 'line 123456'").lines[1:] == ["[hosts 0-3] line 123456"]
    assert kernel.run("%tpu_logs --hosts 1 --tail 1").lines[1:] == ["[host 1] line 199999"]


def test_auto_mode(kernel):
    kernel.run("where = 'notebook'")
    kernel.run("%tpu_auto on")
    kernel.run("where = 'hosts'")
    assert kernel.run("print(where)").lines == ["[hosts 0-3] hosts"]
    assert kernel.run("%%local\nwhere").lines == ["'notebook'"]
    assert kernel.run("%%local\n%time print(where)").lines[0] == "notebook"
    assert kernel.run("got = %tpu_pull where\ngot").lines == ["'hosts'"]
    kernel.run("%tpu_auto off")
    assert kernel.run("where").lines == ["'notebook'"]


def test_a_name_of_the_other_side_gets_the_line_that_moves_it(kernel):
    kernel.run("only_here = 5\n%tpu only_there = 6")
    assert kernel.run("%%tpu\nprint(only_here)", fails=True).lines[-1].strip() == "%tpu_push only_here"
    assert kernel.run("print(only_there)", fails=True).lines[-1].strip() == "only_there = %tpu_pull only_there"


def test_code_travels_both_ways(kernel):
    kernel.run("class Here:\n    def twice(self, n): return 2 * n\ndef plus_host(n): return n + host\nhere = Here()")
    kernel.run("%tpu_push Here plus_host here")
    assert kernel.run("%tpu isinstance(here, Here), here.twice(plus_host(1)) - 2 * host").lines == [
        "[hosts 0-3] (True, 2)"
    ]
    kernel.run("%%tpu\nclass There:\n    def total(self): return self.w.sum()\nthere = There(); there.w = x")
    assert kernel.run("there, back = %tpu_pull there, here\nfloat(there.total()), type(back) is Here").lines == [
        "(2016.0, True)"
    ]
    kernel.run("def broken():\n    return 1 / 0\n%tpu_push broken")
    assert "return 1 / 0" in kernel.run("%tpu broken()", fails=True).traceback


def test_no_result_starts_a_jax_backend_in_the_notebook(kernel):
    kernel.run("""%%tpu
import dataclasses, optax
from flax import nnx
@dataclasses.dataclass
class Box: inside: object
def closure(held=x): return held
error = ValueError(jnp.ones(2))
objects = np.empty(1, object); objects[0] = x
nested = [Box({"a": (x, {1: [jnp.ones(3, jnp.bfloat16)]})}), closure, error, objects, jax.random.key(0), mesh,
          x.sharding, jax.devices(), jax.eval_shape(lambda: x), optax.adam(1.0).init(x),
          nnx.Linear(2, 2, rngs=nnx.Rngs(0)), functools.partial(max, x), x.addressable_shards[0], jax.jit(closure)]
""")
    kernel.run(
        "nested = %tpu_pull nested\nimport tpunb; tpunb.current().eval('nested'); tpunb.current().call(lambda: nested);"
    )
    cell = kernel.run(
        "from jax._src import xla_bridge\nfloat(nested[1]().sum()), xla_bridge.backends_are_initialized()"
    )
    assert cell.lines == ["(2016.0, False)"]


def test_connecting_again_keeps_the_variables(kernel, cluster):
    assert "Still connected" in kernel.run(f"%tpu_connect {cluster}").text
    assert "%tpu_disconnect first" in kernel.run("%tpu_connect --simulate v5e-4", fails=True).error["evalue"]
    kernel.run("%reload_ext tpunb")
    assert kernel.run("%tpu int(x.sum())").lines == ["[hosts 0-3] 2016"]


def test_ctrl_c_fails_the_cell_as_a_keyboard_interrupt(kernel):
    cell = kernel.run(
        "%%tpu\nprint('asleep')\ntime.sleep(600)", fails=True, watch=lambda c: c.text and kernel.interrupt()
    )
    assert cell.error["ename"] == "KeyboardInterrupt"
    assert "All hosts stopped at" in cell.traceback and "time.sleep(600)" in cell.traceback


def test_a_host_that_waits_alone_for_a_key_is_pointed_out_and_can_be_interrupted(kernel):
    notice = "host 2: waiting for other hosts at JAX's coordination service"
    code = "if host == 2: jax._src.distributed.global_state.client.blocking_key_value_get('never', 600_000)"
    cell = kernel.run(f"%%tpu\n{code}", fails=True, watch=lambda cell: notice in cell.text and kernel.interrupt())
    assert cell.error["ename"] == "KeyboardInterrupt" and "Host 2 stopped at" in cell.traceback


def test_a_late_host_is_waited_for_visibly(kernel, tmp_path):
    seen = []

    def release_once_explained(cell):
        if "Waiting for host 2" in cell.text:
            seen.append(cell.text)
            return not (tmp_path / "go").touch()

    code = f"while host == 2 and not os.path.exists('{tmp_path}/go'): time.sleep(0.05)\nint(x.sum())"
    start = time.monotonic()
    assert kernel.run(f"%%tpu\n{code}", watch=release_once_explained).lines == ["[hosts 0-3] 2016"]
    assert time.monotonic() - start > 10
    assert re.search(r"hosts 0-1,3: waiting at cell \d+, line 3 to run reduce_sum", seen[0])
    assert re.search(r"host 2: running, cell \d+, line 2: while host == 2", seen[0])


def test_replay_runs_an_edited_setup_cell_in_place_of_its_old_version(kernel):
    kernel.run("%%tpu --setup\norder = ['old']", cell_id="first")
    kernel.run("%%tpu --setup\norder.append('second')", cell_id="second")
    kernel.run("%%tpu --setup\norder = ['edited']", cell_id="first")
    kernel.run("%tpu not_setup = 1")
    kernel.run("%tpu_restart --replay")
    assert kernel.run("%tpu order, 'not_setup' in globals()").lines == ["[hosts 0-3] (['edited', 'second'], False)"]


def test_errors_have_the_prompts_number_and_the_editors_line(kernel):
    number = int(kernel.run("get_ipython().displayhook.exec_result.execution_count").text) + 1
    kernel.run("%%tpu\ndef fail():\n    1 / 0")
    shown = kernel.run("\n%tpu a = 1\n%tpu fail()", fails=True).traceback
    assert re.findall(r"<cell (.*)>., line (\d+)", shown) == [(f"{number + 1}.2", "3"), (str(number), "3")]
    assert shown.count("ZeroDivisionError") == 1
    assert f'<cell {number + 2}>", line 2' in kernel.run("%%tpu_train\n1 / 0", fails=True).traceback
    kernel.run("%tpu_auto on")
    assert f'<cell {number + 4}>", line 2' in kernel.run("\n1 / 0", fails=True).traceback


def test_help_and_kinds_of_remote_names(kernel):
    def help_on(code, cursor=None):
        data = kernel.client.inspect(code, cursor, reply=True, timeout=30)["content"]["data"]
        return re.sub(r"\x1b\[\d+m", "", data.get("text/plain", ""))

    kernel.run("%%tpu\n@jax.jit\ndef scaled(a, by=2):\n    'Scales it.'")
    kernel.run("here = 1")
    assert re.match(r"Signature: scaled\(a, by=2\)\n.*\nDocstring: Scales it", help_on("%%tpu\nscaled("))
    assert "Shape: [8, 8]\nDtype: float32" in help_on("%tpu_pull x") and "Shape" in help_on("%%tpu\nx + 1", 7)
    assert "int" in help_on("here") and not help_on("%%tpu\nhere")
    if IPython.version_info < (8, 6):
        return  # which has no kinds
    for code in ("%%tpu\nscale", "%%tpu\nx.resha"):
        reply = kernel.client.complete(code, reply=True, timeout=30)["content"]
        assert [match["type"] for match in reply["metadata"]["_jupyter_types_experimental"]] == ["function"]


def test_every_hook_that_the_kernel_has_tried_is_on(kernel):
    kernel.run("%tpu 1")
    kernel.run("import tpunb; assert not (failed := tpunb.current().status().failed_hooks), failed")


def test_a_flag_after_the_expression_is_explained(kernel):
    cell = kernel.run("%tpu_pull x --host 1", fails=True)
    assert "Flags go before it" in (cell.traceback if cell.error else cell.text)


def test_the_next_cell_tells_of_a_background_run_that_failed(kernel):
    kernel.run("%%tpu_train --background --name doomed\n1 / 0")
    wait_until(lambda: "The run doomed has failed" in kernel.run("pass").text)
    assert not kernel.run("pass").text


@pytest.mark.parametrize("code", ["\n\n1 / 0", "  \n\n    1 / 0", "\nif True:\n    1 / 0"])
def test_blank_lines_at_the_start_count_in_line_numbers(kernel, code):
    assert re.search(r"line 4, in <module>\n +1 / 0", kernel.run(f"%%tpu\n{code}", fails=True).traceback)


def test_a_huge_last_value_is_cut_and_says_so(kernel):
    text = kernel.run("%%tpu\n'a' + 'x' * 20_000_000 + 'z'").text
    assert len(text) < 101_000 and "'axx" in text and "xxz'" in text and "19,900,004 characters left out" in text


def test_the_internal_log_shows_and_saves(kernel, tmp_path):
    assert re.search(
        "(?s)── controller ──.*Attached to.*── host 3 ──.*Started a worker", kernel.run("%tpu_logs --internal").text
    )
    kernel.run(f"%tpu_logs --internal --hosts 1 --save {tmp_path}")
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        "internal-controller.log",
        "internal-host-1.log",
        "internal-notebook.log",
    ]
