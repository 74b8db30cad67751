"""A local Ray cluster that doesn't come up."""

import psutil
import pytest

import tpunb
from tests.support.processes import survivors
from tpunb.cluster.local.local_cluster import LocalCluster


def failed_start(node, seconds):
    """The error, and each report of progress."""
    cluster = LocalCluster.start([{"cpus": 1, "resources": {}, "labels": {}, "env": {}} | node], {}, None)
    supervisor, told = psutil.Process(cluster._process.pid), []
    try:
        with pytest.raises(tpunb.ConnectError) as caught:
            cluster.wait(seconds, told.append)
    finally:
        cluster.stop()
    assert not survivors([supervisor]) and not cluster.directory.exists()
    return str(caught.value), told


@pytest.mark.parametrize(
    ("node", "cause"),
    [
        ({"resources": {"CPU": 1}}, "`CPU` cannot be a custom resource"),
        ({"env": {"RAY_health_check_period_ms": "soon"}}, "Ray's gcs_server has ended, with status"),
        ({"resources": {"a,b": 1}}, "Ray's raylet has ended, with status"),
    ],
)
def test_a_failure_gives_its_cause_and_a_remedy_without_a_traceback(node, cause):
    message, _ = failed_start(node, 30)
    assert cause in message and "connect again" in message and len(message.splitlines()) == 2


def test_a_start_that_stands_still_says_where_and_keeps_telling_of_its_progress():
    message, told = failed_start({"ip": None, "join": ("127.0.0.1", 1)}, 3)
    assert f"no progress for 3 s ({told[-1]})" in message and "--timeout" in message
    assert told[0] == "loading Ray" and len(told) > 10
