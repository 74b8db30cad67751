"""Listening for SIGTERM."""

import signal

import pytest

from tpunb.training import preemption


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_notices_are_heard_until_the_last_loop_has_ended(order):
    before = signal.getsignal(signal.SIGTERM)
    stops = [preemption.listen(), preemption.listen()]
    stops[order[0]]()
    assert signal.getsignal(signal.SIGTERM) is not before
    signal.raise_signal(signal.SIGTERM)
    stops[order[1]]()
    assert preemption.notice.is_set() and signal.getsignal(signal.SIGTERM) is before
    preemption.notice.clear()
