"""`breakpoint()`, `input()` and `%debug`, in a real kernel."""

from pathlib import Path

from tests.support.scripts import TRAIN


def test_a_breakpoint_pauses_a_cell_until_it_is_resumed(kernel):
    code = "%%tpu\ndef f(a):\n    print('before')\n    breakpoint()\n    return a.sum()\nprint(f(x * 2))\nx + 1"
    paused = kernel.run(code)
    assert paused.lines[0] == "[hosts 0-3] before" and paused.lines[1].startswith("Paused at cell ")
    assert paused.lines[1].endswith("line 4, in f: breakpoint()") and "%tpu_resume" in paused.lines[-1]
    assert "data" in kernel.run("%tpu_sharding a").text
    assert "skipped" in kernel.run("%tpu a = a * 2; breakpoint()").text
    resumed = kernel.run("%tpu_resume")
    assert resumed.lines[0] == "[hosts 0-3] 8064.0" and "float32[8, 8]" in resumed.text
    assert "Nothing is paused" in kernel.run("%tpu_resume", fails=True).traceback


def test_a_breakpoint_on_one_host_holds_the_others_where_they_wait_or_end(kernel):
    code = "%%tpu\nif host == 1: breakpoint()\nif host < 3:\n    done = True\nprint(x.sum())"
    lines = kernel.run(code).lines
    assert lines[0] == "Paused:" and "hosts 0,2-3 at" in lines[1] and lines[1].endswith("print(x.sum())")
    assert kernel.run("%tpu print(y.sum())").lines == ["[hosts 0-3] 201600.0"]
    assert kernel.run("%tpu_resume").lines == ["[hosts 0-3] 2016.0"]
    assert "hosts 0,2-3 at the end" in kernel.run("%%tpu\nif host == 1: breakpoint()\nafter = True").text
    assert kernel.run("%tpu print(y.sum())").lines == ["[hosts 0-3] 201600.0"]
    assert "has been stopped" in kernel.run("%tpu_stop").text
    assert kernel.run("print(__import__('tpunb').current().eval('\"after\" in globals()'))").lines == [
        "[True, False, True, True]"
    ]


def test_a_script_pauses_at_its_breakpoint_and_ctrl_c_keeps_its_locals(kernel):
    script = TRAIN.replace(
        'assert step != args.fail, "planted"', "if step == 2: breakpoint()\n        if step == 9: print('ninth')"
    )
    Path(kernel.process.cwd(), "a script.py").write_text(script)
    kernel.run("count = -1")
    paused = kernel.run("%tpu_run --name stepping 'a script.py' --steps {count}")
    assert "stepping: paused" in paused.text and "in train: if step == 2: breakpoint()" in paused.text
    assert kernel.run("%tpu print(step, state.min())").lines == ["[hosts 0-3] 2 3.0"]
    stopped = kernel.run("%tpu_resume", fails=True, watch=lambda cell: "ninth" in cell.text and kernel.interrupt())
    assert "All hosts stopped at a script.py, line 20, in train: for step in" in stopped.traceback
    assert kernel.run("%tpu print(step >= 9, state.min() - step)").lines == ["[hosts 0-3] True 1.0"]
    kernel.run("%tpu_sync --off")


def test_input_is_asked_once_and_a_password_is_kept_nowhere(kernel):
    code = """%%tpu_train --name asking
import getpass
first = input("only one? ") if host == 2 else None
tpunb.barrier(); time.sleep(0.1 * host)
answers = input("name? "), input("name? "), getpass.getpass()[::-1]
"""
    kernel.run(code, answers=["a", "b", "c", "hunter2"])
    shown = kernel.run("%tpu print(first, answers)").lines
    assert sorted(shown) == ["[host 2] a ('b', 'c', '2retnuh')", "[hosts 0-1,3] None ('b', 'c', '2retnuh')"]
    kept = "import tpunb\ntpu = tpunb.current()\nprint(tpunb.runs()['asking'].path.read_text(), dict(tpu.logs()), dict(tpu.logs(internal=True)))"
    assert "hunter2" not in kernel.run(kept).text


def test_ctrl_c_ends_a_question(kernel):
    stopped = kernel.run("%tpu input('well? ')", fails=True, answers=[kernel.interrupt])
    assert "All hosts stopped at" in stopped.traceback and kernel.run("%tpu print(1)").lines == ["[hosts 0-3] 1"]


def test_where_nobody_can_answer_nothing_waits(kernel):
    assert "breakpoint() is skipped" in kernel.run("%tpu breakpoint()", allow_stdin=False).text
    assert "A host has no keyboard" in kernel.run("%tpu input()", fails=True, allow_stdin=False).traceback


def test_debug_opens_the_remote_frames(kernel):
    kernel.run("%%tpu\ndef f(secret): assert host != 2\nf(40 + host)", fails=True)
    assert "42" in kernel.run("%debug", answers=["p secret", "q"]).lines
