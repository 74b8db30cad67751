"""Looking at other threads' frames."""

import subprocess
import sys

import pytest

from tpunb.process import frames

# A collection runs other code, such as JAX's callback, and then another thread may start. Here that happens at once.
LOOK = """
import _thread, gc, sys, threading, time
from tpunb.process import frames
from tpunb.runtime import dead_threads
def wait_in_a_handler():
    try: 1 / 0
    except ZeroDivisionError: time.sleep(600)
def start_a_thread(phase, info):
    if sys._getframe(1).f_code.co_filename in (frames.__file__, dead_threads.__file__):
        _thread.start_new_thread(int, ())
for _ in range(8):
    threading.Thread(target=wait_in_a_handler, daemon=True).start()
time.sleep(0.1)
tuples = [(n, n, n) for n in range(10_000)]  # so that Python has no spare ones, which it could reuse without collecting
gc.callbacks.append(start_a_thread)
gc.set_threshold(1)
found = {}
gc.callbacks.clear()
print(len(found), gc.isenabled())
"""


@pytest.mark.parametrize("look", ["frames.current_stack().threads", "dead_threads._handling_exceptions()"])
def test_a_garbage_collection_cannot_deadlock_it(look):
    assert subprocess.check_output([sys.executable, "-c", LOOK.format(look)], text=True, timeout=20) == "8 True\n"


def test_the_variables_of_a_loop_that_is_asking_for_more():
    seen = []

    class Numbers:
        def __init__(self):
            self.left = [(1, ("a", "b")), (0, ("c", "d"))]

        def __iter__(self):
            return self

        def __next__(self):
            if not self.left:
                raise StopIteration
            return self.left.pop()

        def __del__(self):
            seen.append(frames.values_of(frame := sys._getframe(1), frames.targets_of_waiting_loop(frame)))

    for _number, (_first, _second) in Numbers():
        pass
    for _ in Numbers():
        break
    assert seen == [[1, "a", "b"], []]


def test_each_further_round_of_a_loop_is_seen_without_its_source():
    loops = ["for _ in range(4): seen.append(0)", "while (\n len(seen) < 4\n):\n seen.append(0)"]
    for source in (*loops, "[seen.append(0) for _ in range(4)]"):
        seen, rounds = [], set()

        def trace(frame, event, arg, seen=seen, rounds=rounds):
            if event == "line" and frame.f_code.co_filename == "<gone>" and frames.loop_start(frame) is not None:
                rounds.add(len(seen))
            return trace

        code, earlier = compile(source, "<gone>", "exec"), sys.gettrace()
        sys.settrace(trace)
        exec(code, {"seen": seen})
        sys.settrace(earlier)
        assert rounds >= {1, 2, 3}, source
