"""Steps are timed by when the devices finish them. Here the time and the devices are made up."""

import itertools
import types
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tpunb.protocol.requests import Earlier
from tpunb.runtime import recorder
from tpunb.runtime.timing import device_clock


class Machine:
    """A host, and a device that runs its programs in order. Time passes in whole seconds."""

    def __init__(self, patch):
        self.now = self.idle_from = 0
        self._has_launched = False
        patch.setattr(device_clock, "time", types.SimpleNamespace(perf_counter=lambda: self.now))
        patch.setattr(device_clock, "start_thread", lambda *args: None)
        self.clock = device_clock.DeviceClock(self)

    def prepare(self):
        pass

    def fence(self):
        has_launched, self._has_launched, end = self._has_launched, False, self.idle_from
        fence = types.SimpleNamespace(is_ready=lambda: self.now >= end, wait=lambda: self.sleep(end - self.now))
        return [fence] * has_launched

    def launch(self, seconds):
        self.idle_from, self._has_launched = max(self.idle_from, self.now) + seconds, True

    def sleep(self, seconds):
        for _ in range(seconds):
            self.now += 1
            self.clock.catch_up()

    def block(self):
        self.sleep(self.idle_from - self.now)


def lengths(moments):
    assert all(moment.has_passed for moment in moments)
    return [later.since(earlier) for earlier, later in itertools.pairwise(moments)]


@pytest.fixture
def machine(monkeypatch):
    return Machine(monkeypatch)


def test_a_step_has_no_time_until_the_devices_finish_it_and_earlier_work_is_no_part_of_it(machine):
    machine.launch(100)
    moments = [machine.clock.read()]
    for seconds in (30, 30, 70):
        machine.launch(seconds)
        moments.append(machine.clock.read())
    machine.sleep(135)
    assert [moment.has_passed for moment in moments] == [True, True, False, False]
    machine.block()
    assert lengths(moments) == [30, 30, 70]


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 9), st.booleans()), min_size=1))
def test_steps_add_up_to_the_time_of_a_loop_that_blocks_at_its_end(steps):
    with pytest.MonkeyPatch.context() as patch:
        machine = Machine(patch)
        moments = [machine.clock.read()]
        for on_host, on_device, blocks in steps:
            machine.sleep(on_host)
            machine.launch(on_device)
            if blocks:
                machine.block()
            moments.append(machine.clock.read())
        machine.block()
    assert sum(lengths(moments)) == machine.now and min(lengths(moments)) >= 0


@pytest.mark.parametrize("pause", [1, 45, 500])
def test_a_pause_and_what_cells_launch_in_it_are_left_out_but_the_queue_behind_it_is_not(machine, pause):
    moments = [machine.clock.read()]
    for step in range(5):
        if step == 3:
            with machine.clock.stopped():
                machine.launch(7)
                machine.sleep(pause)
        machine.launch(30)
        moments.append(machine.clock.read())
    machine.block()
    assert lengths(moments) == [30] * 5


def test_counting_a_simulations_arrays_hides_no_steps_end(machine, monkeypatch):
    monkeypatch.setattr(recorder, "start_thread", lambda *args: None)
    # Like an array's address, it waits for the devices and lets no other thread run.
    backend = mock.Mock(lazy=None, queue=machine, usage=lambda: setattr(machine, "now", machine.idle_from))
    log = recorder.Recorder(backend, "run", 0, 0, lambda entry: None, Earlier())
    moments = [log.clock.read()]
    for _ in range(4):
        machine.launch(30)
        moments.append(log.clock.read())
    log.after_step(3)
    log.clock.catch_up()
    assert lengths(moments) == [30] * 4
