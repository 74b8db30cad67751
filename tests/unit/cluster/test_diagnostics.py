"""The wording of the checks on hosts."""

import os

from tpunb.cluster.doctor import checks
from tpunb.cluster.doctor.diagnostics import findings
from tpunb.cluster.doctor.facts import Holder, HostFacts


def test_mismatches_a_kernel_on_the_chips_and_a_stale_lock(monkeypatch, tmp_path):
    (lock := tmp_path / "lock").touch()
    monkeypatch.setattr(checks, "LOCK", str(lock))
    assert checks.lock_problem() is None
    monkeypatch.setattr(os, "getuid", lambda: lock.stat().st_uid + 1)
    monkeypatch.setattr(os, "access", lambda *_: False)
    versions = {"Python": "3.11.7", "jax": "0.10.2", "libtpu": "0.0.42.1"}
    kernel = Holder(7, "python -m ipykernel_launcher", ("/dev/vfio/0",))
    hosts = {
        0: HostFacts("a", versions, "0.0.42.*", chips=4, holders=(kernel,), lock_problem=checks.lock_problem()),
        1: HostFacts("b", versions | {"Python": "3.11.9", "libtpu": "0.0.4"}, "0.0.42.*", chips=4),
    }
    expected = [
        (True, "differ in libtpu: 0.0.42.1 on worker 0; 0.0.4 on worker 1"),
        (False, "hosts have Python 3.11, and this machine has 3.12"),
        (
            True,
            "On worker 0 (a), process 7 (`python -m ipykernel_launcher`) holds /dev/vfio/0. That is a notebook's kernel",
        ),
        (True, "was left by user"),
        (False, "libtpu is 0.0.4, and the framework was built for 0.0.42.*"),
    ]
    found = findings(hosts, {"Python": "3.12.1"})
    assert len(found) == len(expected)
    assert all(any(f.is_fatal == is_fatal and words in f.text for f in found) for is_fatal, words in expected)
