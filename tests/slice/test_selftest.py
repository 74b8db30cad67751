"""What the self-test finds on a runtime that behaves as a TPU is said to. Stand-ins play that runtime."""

import re

import pytest

from tpunb.cli import open_questions

SETUP = """
def failing_at(number, fail):
    calls = iter(range(9))
    return lambda value: fail() if next(calls) == number and host == 0 else jnp.ones(2)
def halt():
    raise RuntimeError("Core halted unexpectedly")
"""


@pytest.mark.parametrize(
    ("stand_in", "finding"),
    [
        ("failing_at(1, halt)", r"it failed:.*Core halted.*confirms"),
        ("failing_at(2, halt)", r"it ended, but the next launch on all hosts failed:.*Core halted.*confirms"),
        ("failing_at(2, lambda: jnp.zeros(2))", r"it ended, but .* gave a wrong value.*confirms"),
        ("failing_at(1, lambda: __import__('ctypes').PyDLL(None).sleep(600))", r"it hung for 1 s.*confirms"),
    ],
)
def test_a_halt_or_a_hang_is_a_finding(tpu, stand_in, finding, monkeypatch):
    if "hung" in finding:
        monkeypatch.setattr(open_questions, "_LAUNCH_SECONDS", 1)
    tpu.run(f"halve = {stand_in}")
    assert re.match(finding, open_questions.a_lone_launch(tpu), re.DOTALL)


def test_pinned_memory_that_one_host_keeps_is_found(tpu):
    assert "doesn't pile up" in open_questions.growth_of_pinned_memory(tpu)
    tpu.run("kept, read = [], arrays.read\narrays.read = lambda data: kept.append(np.tile(read(data), 2))", hosts=2)
    try:
        assert "It is KEPT" in open_questions.growth_of_pinned_memory(tpu)
    finally:
        tpu.run("arrays.read = read; del kept", hosts=2)


def test_fingerprints_that_differ_are_found(tpu):
    assert "are equal on all hosts" in open_questions.fingerprints_across_hosts(tpu)
    tpu.run("import types; jnp = types.SimpleNamespace(negative=jnp.abs, sum=jnp.sum)", hosts=3)
    assert "DIFFER between hosts 0-2 and host 3" in open_questions.fingerprints_across_hosts(tpu)
