"""`tpunb doctor --selftest`: the core promises, checked on a live slice against NumPy and the runtime."""

from __future__ import annotations

import _thread
import threading
import time
from collections.abc import Callable

import numpy as np

import tpunb
from tpunb.cli import open_questions
from tpunb.cli.clusters import say
from tpunb.cli.report import Report
from tpunb.client.slice import Slice
from tpunb.model.errors import DivergenceError, TpunbError

_SETUP = """
import jax, jax.numpy as jnp, time
rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("all",)), jax.P("all"))
x = jax.jit(lambda: jnp.arange(8.0 * jax.device_count()), out_shardings=rows)()
step = jax.jit(lambda w: w + 1, donate_argnums=0)
halve = jax.jit(lambda w: w / 2)
"""


class _Skipped(Exception):
    """A check does not apply to this slice. The message gives the reason."""


def _expect(found: object, expected: object) -> None:
    if not np.array_equal(found, expected):  # type: ignore[arg-type]
        raise TpunbError(f"expected {str(expected)[:200]}, and got {str(found)[:200]}")


def _values(tpu: Slice) -> np.ndarray:
    """Returns the values that the array `x` of `_SETUP` should hold."""
    return np.arange(8.0 * len(tpu.info.devices))


def hosts_are_numbered_by_jax(tpu: Slice) -> None:
    _expect(tpu.eval("jax.process_index()"), [host.rank for host in tpu.info.hosts])


def chips_match_the_topology(tpu: Slice) -> None:
    info = tpu.info
    if info.simulated:
        raise _Skipped("a simulation takes its coordinates from the same table")
    expected = {info.type.locate(host, n) for host in range(info.type.hosts) for n in range(info.type.devices_per_host)}
    found = {(device.coords, device.core) for device in info.devices}
    _expect(sorted(map(str, found)), sorted(map(str, expected)))


def colocated_cpus_are_on_the_same_host(tpu: Slice) -> None:
    tpu.run("from jax.experimental.colocated_python import colocated_cpu_devices")
    own = "set(colocated_cpu_devices(jax.local_devices())) == set(jax.local_devices(backend='cpu'))"
    _expect(tpu.eval(own), [True] * len(tpu.info.hosts))


def memory_is_measured(tpu: Slice) -> None:
    _expect(tpu.memory().measured, True)


def a_sum_crosses_hosts(tpu: Slice) -> None:
    _expect(np.allclose(tpu.eval("float(x.sum())"), _values(tpu).sum(), rtol=1e-5), True)


def a_pull_is_whole(tpu: Slice) -> None:
    _expect(tpu.pull("x"), _values(tpu))


def collectives_are_listed(tpu: Slice) -> None:
    view = tpu.comms("jnp.sum(x)")
    expected_kinds = ["all-reduce"] if len(tpu.info.devices) > 1 else []
    kinds_match = [op.kind for op in view.ops] == expected_kinds
    _expect([kinds_match, not view.unread], [True, True])


def the_guard_refuses_a_stray_launch(tpu: Slice) -> None:
    if len(tpu.info.hosts) == 1:
        raise _Skipped("one host can't diverge")
    try:
        tpu.run("if jax.process_index() == 0: x.sum()\nx.sum()")
    except DivergenceError:
        return a_sum_crosses_hosts(tpu)
    raise TpunbError("it was not refused")


def one_host_can_log_alone(tpu: Slice) -> None:
    """The guard has it run on that host's own devices, as the argument is replicated."""
    if len(tpu.info.hosts) == 1:
        raise _Skipped("there is only one host")
    tpu.run("total = x.sum()\nif jax.process_index() == 0: float(total / 2)")
    _expect(tpu.eval("float(total / 2)"), [_values(tpu).sum() / 2] * len(tpu.info.hosts))


def an_interrupt_keeps_donated_weights(tpu: Slice) -> None:
    tpu.run("w, n = step(x * 0) - 1, 0")
    press = threading.Timer(1.5, _thread.interrupt_main)
    press.start()
    try:
        tpu.run("while True:\n    new = step(w); time.sleep(0.001)\n    w, n = new, n + 1")
    except KeyboardInterrupt:
        steps = tpu.eval("n")
        # Every host's counter and every weight must equal the number of steps taken.
        _expect([*steps, *tpu.pull("w")], [steps[0]] * (len(steps) + len(_values(tpu))))
    finally:
        press.cancel()


def a_restart_frees_the_chips(tpu: Slice) -> None:
    tpu.restart(replay=True)
    a_sum_crosses_hosts(tpu)


_CHECKS: tuple[Callable[[Slice], str | None], ...] = (
    hosts_are_numbered_by_jax,
    chips_match_the_topology,
    colocated_cpus_are_on_the_same_host,
    memory_is_measured,
    a_sum_crosses_hosts,
    a_pull_is_whole,
    collectives_are_listed,
    the_guard_refuses_a_stray_launch,
    one_host_can_log_alone,
    an_interrupt_keeps_donated_weights,
    open_questions.fingerprints_across_hosts,
    open_questions.growth_of_pinned_memory,
    open_questions.a_lone_launch,  # after which only a restart can be relied on
    a_restart_frees_the_chips,
)


def _run_checks(tpu: Slice, tell: Callable[[str], None]) -> bool:
    info, failed = tpu.info, 0
    tell(f"Self-test of tpunb {tpunb.__version__} on {info.title}, {info.framework}, {info.devices[0].kind} devices")
    tpu.run(_SETUP, setup=True)
    for check in _CHECKS:
        start, name = time.monotonic(), check.__name__.replace("_", " ")
        try:
            if finding := check(tpu):
                tell(f"  found    {name}: {finding}")
            else:
                tell(f"  ok       {name} ({time.monotonic() - start:.1f} s)")
        except _Skipped as reason:
            tell(f"  skipped  {name}: {reason}")
        except TpunbError as error:
            tell(f"  FAILED   {name}: {error}")
            failed += 1
    if info.simulated:
        tell("What was found here is true of CPU devices, and shows nothing about a TPU.")
    tell(f"{failed} of {len(_CHECKS)} checks failed." if failed else "No check failed.")
    return not failed


def selftest(address: str | None, simulate: str | None, python: str | None, report: Report) -> bool:
    """Connects, runs every check and prints its result. Returns whether no check failed."""

    def tell(text: str) -> None:
        say(text)
        report.add("selftest.txt", text)

    try:
        with tpunb.connect(address, simulate=simulate, python=python) as tpu:
            try:
                for failure, places in tpu.status().failed_hooks.items():  # type: ignore[union-attr]
                    tell(f"warning: {failure.describe(' and '.join(places))}")
                return _run_checks(tpu, tell)
            finally:
                for name, text in tpu.logs(internal=True, tail=None).items():
                    if name != "notebook":  # which is this process
                        report.add(f"logs/{name}.log".replace(" ", "-"), text)
    except TpunbError as error:
        tell(f"PROBLEM: the self-test could not run. {error}")
        return False
