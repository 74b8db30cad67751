"""Machines and pods that are taken away in mid-run, and the autoscaler that brings them."""

import json
import signal
import time

import numpy as np
import pytest

from tests.support import gcs, kuberay
from tests.support.processes import wait_until
from tests.support.slices import PRELUDE

pytestmark = pytest.mark.timeout(600)
TOKEN = {"RAY_AUTH_TOKEN": "5ecre7" * 8, "RAY_AUTH_MODE": "token"}
# It has no regular checkpoint. It ends three steps after it has resumed, and before that only for a lost host.
TRAINING = """
checkpoints = tpunb.Checkpoints("gs://bucket/run", every=10**9)
w, start = checkpoints.restore(x)
for step in tpunb.steps(start, start + 3 if start else None):
    w = (3 * w + w.max() + step) % 1009
    tpunb.report(top=w.max())
    time.sleep(0.05)
    checkpoints.save(step, w)
"""


def undisturbed(steps):
    w = np.arange(64, dtype=np.float32).reshape(8, 8)
    for step in range(steps):
        w = (3 * w + w.max() + step) % 1009
    return w.tolist()


def serve_bucket(machine):
    assert machine.start(f"exec python -m tests.support.gcs {machine.ip} 9023").stdout.readline() == "ready\n"
    return gcs.environment(f"{machine.ip}:9023")


def saved_steps(machine):
    listing = machine.run(f"wget -qO- http://{machine.ip}:9023/storage/v1/b/bucket/o")
    names = [item["name"].split("/") for item in json.loads(listing)["items"]]
    return [int(name[1]) for name in names if name[2:] == ["commit_success.txt"]]


def begin_run(notebook, address, env, **options):
    notebook(f"tpu = tpunb.connect({address!r}, env={env}, **{options}); tpu.run({PRELUDE!r}, setup=True)")
    notebook(f"run = tpu.train({TRAINING!r}, background=True, retries=1)")
    wait_until(lambda: int(notebook("print(len(run.metrics))")) > 10, 120)


def test_a_run_saves_when_its_machines_shut_down_and_goes_on_with_their_replacements(machines):
    *hosts, head = machines
    env = serve_bucket(head)
    head.run("tpunb up --head", **TOKEN)

    def boot():
        starts = [host.start(f"tpunb up --join {head.ip}:6379", **TOKEN) for host in hosts]
        assert all(start.wait() == 0 for start in starts)

    boot()
    with head.python(**TOKEN) as notebook:
        begin_run(notebook, f"{head.ip}:6379", env, timeout=120)
        for host in hosts:
            host.signal_all(signal.SIGTERM, signal.SIGHUP)
        wait_until(lambda: saved_steps(head), 30)
        for host in hosts:
            host.signal_all(signal.SIGKILL)
        last_saved = max(saved_steps(head))
        boot()
        notebook("run.wait()")
        assert notebook("print(run.state, tpu.eval('start'))") == f"finished {[last_saved + 1] * 2}\n"
        assert json.loads(notebook("print(tpu.pull('w').tolist())")) == undisturbed(last_saved + 4)


def test_a_run_saves_when_the_head_is_one_of_the_machines_and_the_nodes_end_after_their_grace(machines):
    *hosts, laptop = machines
    env = serve_bucket(laptop)
    assert all(start.wait() == 0 for start in [host.start("tpunb up --grace 20", **TOKEN) for host in hosts])
    with hosts[0].python(**TOKEN) as notebook:  # which is ended with everything else
        begin_run(notebook, None, env, name="kept", timeout=120)
        for host in hosts:
            host.signal_all(signal.SIGTERM, signal.SIGHUP)
    wait_until(lambda: not any("raylet" in host.commands() for host in hosts))
    assert saved_steps(laptop)


def test_under_kuberay_a_slice_is_added_passes_its_probes_and_saves_when_its_pods_are_deleted(machines):
    """The commands and the variables are those that KubeRay's operator and its TPU webhook give the pods."""
    *hosts, head = machines
    env, cluster = serve_bucket(head), kuberay.manifest("v4-16", "tpu-v4-podslice", "2x2x2", 2)
    common = TOKEN | {"RAY_CLUSTER_NAME": "slices", "RAY_USAGE_STATS_KUBERAY_IN_USE": "1"}
    common |= {"RAY_USAGE_STATS_REPORT_URL": "", "RAY_enable_worker_prestart": "0"}

    def start_pod(machine, name, group, flags, **more):
        machine.write("/tmp/home/ray_bootstrap_config.yaml", "{}")  # keeps Ray from asking cloud metadata servers
        command = f"ray start --block --node-ip-address={machine.ip} --dashboard-agent-listen-port=52365 {flags}"
        pod = machine.start(
            f"echo $$; exec {command} >/tmp/ray.log 2>&1",
            RAY_CLOUD_INSTANCE_ID=name,
            RAY_NODE_TYPE_NAME=group,
            **common,
            **more,
        )
        return pod.stdout.readline().strip()

    def passes_probe(machine, port, path):
        return "success" in machine.run(f"wget --tries 1 -T 2 -q -O- http://localhost:{port}/api/{path} || true")

    start_pod(
        head, "head", "headgroup", "--head --no-monitor --dashboard-host=0.0.0.0", **kuberay.head_environment(cluster)
    )
    wait_until(lambda: passes_probe(head, 8265, "gcs_healthz"), 120)
    head.run(f"until echo 2>/dev/null >/dev/tcp/{head.ip}/10001; do sleep 0.1; done")
    head.write("/tmp/cluster.json", json.dumps(cluster))
    command = f"exec python -m tests.support.kuberay {head.ip}:6379 /tmp/cluster.json >/tmp/patches 2>/tmp/scaler.log"
    head.start(command, **common, **kuberay.autoscaler_environment(cluster))
    with head.python(**TOKEN) as notebook:
        options = f"'ray://{head.ip}', accelerator='v4-16', env={env}"
        notebook("from concurrent.futures import ThreadPoolExecutor")
        notebook(f"connecting = ThreadPoolExecutor().submit(tpunb.connect, {options})")
        wait_until(lambda: head.run("cat /tmp/patches") or notebook("connecting.done() and connecting.result()"), 120)
        pids = []
        for number, host in enumerate(hosts):
            slice_env = {"TPU_NAME": "v4-16-0", "TPU_ACCELERATOR_TYPE": "v4-16", "TPU_TOPOLOGY": "2x2x2"}
            flags = f"--address={head.ip}:6379 --resources='{{\"TPU\": 4}}' --labels=ray.io/tpu-pod-type=v4-16"
            pids.append(start_pod(host, f"v4-16-{number}", "v4-16", flags, TPU_WORKER_ID=str(number), **slice_env))
            wait_until(lambda host=host: passes_probe(host, 52365, "local_raylet_healthz"), 120)
            time.sleep(3)  # so that the autoscaler sees the slice half there
        assert all(passes_probe(machine, 52365, "healthz") for machine in machines)
        notebook("connecting.result()")
        begin_run(notebook, f"ray://{head.ip}", env, accelerator="v4-16")
        assert head.run("cat /tmp/patches") == '["v4-16", "replicas", 1]\n'
        hosts[1].run(f"kill {pids[1]}")
        wait_until(lambda: saved_steps(head), 30)
