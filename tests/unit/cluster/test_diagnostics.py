"""The wording of the checks on hosts."""

import dataclasses
import os

import pytest

import tpunb
from tests.support.packages import metadata
from tests.support.processes import slow_python
from tests.support.slices import write_files
from tpunb.cluster.doctor import checks
from tpunb.cluster.doctor.diagnostics import findings
from tpunb.cluster.doctor.examiner import Examine, Examiner
from tpunb.cluster.doctor.facts import Holder, HostFacts
from tpunb.cluster.slices import POD_TYPE, SLICE_NAME, Node, describe_unknown_types, find_slices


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
        (False, "libtpu is 0.0.4, and jax was built for 0.0.42.*"),
    ]
    found = findings(hosts, {"Python": "3.12.1"})
    assert len(found) == len(expected)
    assert all(any(f.is_fatal == is_fatal and words in f.text for f in found) for is_fatal, words in expected)


@pytest.mark.parametrize(("setting", "warnings"), [(None, 1), ("250", 1), ("0", 0)])
def test_rays_memory_monitor_gets_a_warning(setting, warnings, monkeypatch):
    monkeypatch.delenv("RAY_memory_monitor_refresh_ms", raising=False)
    if setting:
        monkeypatch.setenv("RAY_memory_monitor_refresh_ms", setting)
    found = findings({0: Examiner("127.0.0.1").examine(Examine([], None))}, {})
    assert [one.is_fatal for one in found if "RAY_memory_monitor_refresh_ms=0" in one.text] == [False] * warnings


def test_torchs_versions_are_checked_in_the_interpreter_that_is_named(tmp_path):
    for name, version, requires in (("torch", "2.8.0", []), ("torch_xla", "2.9.0", ["libtpu==0.0.21; extra == 'tpu'"])):
        write_files(tmp_path, {f"{name}-{version}.dist-info/METADATA": metadata(name, version, requires)})
    facts = checks.facts(python=slow_python(tmp_path, f"export PYTHONPATH={tmp_path}"))
    assert (facts.versions["torch"], facts.versions["torch_xla"], facts.libtpu_wanted) == ("2.8.0", "2.9.0", "0.0.21")
    other = dataclasses.replace(facts, versions=facts.versions | {"torch": "2.9.1"})
    assert [found.text.partition(". ")[0] for found in findings({0: facts, 1: other}, {}) if found.is_fatal] == [
        "The hosts differ in torch: 2.8.0 on worker 0; 2.9.1 on worker 1",
        f"On worker 0 ({facts.hostname}), torch_xla 2.9.0 needs torch of the same release, and has 2.8.0",
    ]
    with pytest.raises(tpunb.ConnectError, match="Can't run /no/python on .*No such file"):
        checks.facts(python="/no/python")


def test_a_torch_xla_beside_jaxs_libtpu_is_taken_to_be_unused(tmp_path):
    packages = {"jax": "0.10.2", "torch_xla": "2.9.0", "libtpu": "0.0.42.1"}
    requires = {"jax": ["libtpu==0.0.42.*; extra == 'tpu'"], "torch_xla": ["libtpu==0.0.21; extra == 'tpu'"]}
    for name, version in packages.items():
        write_files(tmp_path, {f"{name}-{version}.dist-info/METADATA": metadata(name, version, requires.get(name, []))})
    facts = checks.facts(python=slow_python(tmp_path, f"export PYTHONPATH={tmp_path}"))
    assert facts.framework == "jax" and not findings({0: dataclasses.replace(facts, chips=4, proxies=())}, {})


def test_nodes_of_a_type_that_tpunb_does_not_know_are_named():
    nodes = [Node({SLICE_NAME: kind, POD_TYPE: kind}, {"TPU": 1}, 1) for kind in ("v9z-8", "v7x-2")]
    assert [found.type.name for found in find_slices(nodes)] == ["tpu7x-2"]
    (sentence,) = describe_unknown_types(nodes)
    assert sentence.startswith("This tpunb can't use the cluster's v9z-8 nodes. Unknown TPU type")
