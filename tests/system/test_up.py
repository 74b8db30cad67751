"""From bare hosts to a collective, on machines that share only a network."""

import json
import re
import site
import sys
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import network
from tests.support.processes import wait_until
from tests.support.slices import PRELUDE

pytestmark = pytest.mark.timeout(600)
TOKEN = "5ecre7" * 8


def works(notebook, machine, address=None):
    """Connects, syncs a module, and runs a collective from it."""
    machine.write("/tmp/home/model.py", "def total(x): return x.sum()")
    text = notebook(f"tpu = tpunb.connect({address!r}, timeout=120); tpu.sync(); tpu.run({PRELUDE!r}, setup=True)")
    code = "tpu.run('import model, socket; print(model.total(x)); print(socket.gethostname())')"
    lines = notebook(code).splitlines()
    assert lines[0] == "[hosts 0-1] 2016.0" and {line.split()[-1] for line in lines[1:]} == {"tpu-0", "tpu-1"}
    return text


def test_gce_style_in_any_order_with_checks_and_a_partition(machines):
    first, second, _ = machines
    with first.python(SECRET="of the notebook") as notebook:
        assert "one of the 2 hosts of a v4-16" in notebook("tpunb.connect()", fails=True)
        assert notebook("print(tpunb.detect())").startswith(
            "Environment: gcetpu\nCoordinator: 10.77.0.1:8482 · Processes: 2"
        )
        for host in (first, second):
            host.write("/tmp/home/.ray/auth_token", TOKEN)
        early = second.start("tpunb up", https_proxy="http://10.77.0.9:1")
        assert "worker 1 of my-tpu (v4-16), by gcetpu" in early.stdout.readline()
        assert "%tpu_connect 10.77.0.1:6379" in first.run("tpunb up")
        assert "%tpu_connect ray://10.77.0.1:10001" in early.communicate()[0]
        assert "already worker 1" in second.run("tpunb up")
        assert re.search("my-tpu +v4-16 +2x2x2 +2 of 2 +free", first.run("tpunb status --wait 60"))

        pid = second.run("sleep 600 </dev/accel2 >/dev/null 2>&1 & echo $!").strip()
        holder = f"process {pid} (`sleep 600`) holds /dev/accel2"
        assert holder in notebook("tpunb.connect()", fails=True)
        with first.dropping("tcp dport 8471"):
            report = first.run("tpunb doctor", fails=True)
            assert holder in report and "warning: On worker 1 (tpu-1), https_proxy is set" in report
            assert "On worker 1 (tpu-1), there is no way to 10.77.0.1:8471" in report
            second.run(f"kill {pid}")
            assert "no way to 10.77.0.1:8471" in notebook("tpunb.connect()", fails=True)

        assert "https_proxy is set" in works(notebook, first)
        assert notebook('print(tpu.eval(\'os.getenv("SECRET"), os.getenv("TPU_NAME")\'))') == f"{[(None, None)] * 2}\n"
        assert "taken" in notebook("print(tpunb.detect())")
        assert TOKEN not in first.commands() + second.commands()
        assert notebook("print(tpu.eval('os.getenv(\"LD_PRELOAD\")'))") == "[None, None]\n"  # Ray's own allocator
        with second.dropping("ip saddr 10.77.0.1"):
            assert re.match("HostLostError: Lost host 1: its node", notebook("tpu.run('print(x.sum())')", fails=True))
        notebook("tpu.disconnect()")
    for host in (second, first):
        assert host.run(f"grep -rls {TOKEN} /tmp/tpunb-0 || true") == "/tmp/tpunb-0/up/token\n"
        host.run("sleep 601 >/dev/null 2>&1 & tpunb down")
        assert "raylet" not in host.commands() and "sleep 601" in host.commands()
    assert "nothing running" in first.run("tpunb down")


def test_gke_style_from_a_laptop_through_a_network_drop(machines):
    *hosts, laptop = machines
    env = {"TPU_SKIP_MDS_QUERY": "1", "TPU_WORKER_HOSTNAMES": "tpu-0,tpu-1", "TPU_ACCELERATOR_TYPE": "v4-16"}
    env |= {"TPU_TOPOLOGY": "2x2x2", "TPU_NAME": "group-0", "RAY_AUTH_TOKEN": TOKEN}
    pods = [host.start("echo $$; exec tpunb up --block", TPU_WORKER_ID=str(n), **env) for n, host in enumerate(hosts)]
    pids = [pod.stdout.readline() for pod in pods]
    assert all(any("foreground" in line for line in pod.stdout) for pod in pods)
    with laptop.python() as notebook:
        assert "needs a token" in notebook("tpunb.connect('ray://tpu-0')", fails=True)
        laptop.write("/tmp/home/.ray/auth_token", TOKEN + "\n")
        assert "group-0" in works(notebook, laptop, "ray://tpu-0")
        notebook("""
import numpy as np
tpu.push({"big": np.arange(2**20)})
assert tpu.pull("big[::-1]", host=1)[0] == 2**20 - 1 and tpu.ref("x")[3, 4] == 28 and tpu.inspect("x").stats.max == 63
assert tpu.comms("jnp.sum(x)").ops and len(tpu.train("for _ in tpunb.steps(3): tpunb.report(loss=x.sum())").metrics) == 6
""")

        def drop():
            wait_until(lambda: "yes" in hosts[1].run("test -e /tmp/begun && echo yes || true"))
            with laptop.dropping("ip saddr 10.77.0.1") as count_dropped:
                time.sleep(8)
                return count_dropped()

        with ThreadPoolExecutor(1) as pool:
            dropped = pool.submit(drop)
            cell = "open('/tmp/begun', 'a').write('once')\nfor n in range(40): print(n); time.sleep(0.1)"
            assert notebook(f"tpu.run({cell!r})").splitlines() == [f"[hosts 0-1] {n}" for n in range(40)]
            assert dropped.result() > 0
        assert hosts[1].run("cat /tmp/begun") == "once"
    for host, pod, pid in list(zip(hosts, pods, pids))[::-1]:
        host.run(f"kill {pid}")
        assert pod.wait() == 0 and "raylet" not in host.commands()


GCLOUD = """#!/bin/bash
[ "$4" = describe ] && exec echo '{{"networkEndpoints": [{{}}, {{}}, {{}}, {{}}], "networkConfigs": [{{}}, {{}}]}}'
[ "$1 $2 $3 $4 $5 $6" = "compute tpus tpu-vm ssh my-tpu --zone=z" ] || exit 9
exec ssh {options} "tpu-${{8#--worker=}}" "${{9#--command=}}"
"""


def test_over_ssh_and_gcloud(machines):
    *hosts, laptop = machines
    options = network.serve_ssh(hosts, [laptop])
    flags = " ".join(f"--ssh-option {option}" for option in options)
    minor = "{}.{}".format(*sys.version_info)
    for host in hosts:  # there is no package index here, so the environment already has what it will be asked for
        host.run(f"python -m venv --without-pip .tpunb/venv-{minor}")
        paths = f"{site.getsitepackages()[0]}\n{network.STAND_INS}"
        host.write(f"/tmp/home/.tpunb/venv-{minor}/lib/python{minor}/site-packages/all.pth", paths)
    report = laptop.run(f"tpunb up --ssh tpu-0,laptop,tpu-1 {flags}", fails=True)
    assert "failed on 1 of 3 hosts" in report and re.search(r"laptop:\n.*Connection refused", report)
    laptop.write("/tmp/bin/gcloud", GCLOUD.format(options=" ".join(f"-o {option}" for option in options)))
    laptop.run("chmod +x /tmp/bin/gcloud")
    dry = laptop.run("tpunb up --gcloud my-tpu --zone z --dry-run")
    assert "gcloud compute tpus tpu-vm ssh my-tpu" in dry and "raylet" not in hosts[0].commands()

    report = laptop.run(f"tpunb up --ssh tpu-1,tpu-0 {flags}")
    assert "2 of 2" in report and "%tpu_connect ray://10.77.0.1:10001" in report
    assert "2 of 2" in (report := report + laptop.run("tpunb up --gcloud my-tpu --zone z"))
    token = laptop.run("cat .ray/auth_token")
    assert len(token) == 64 and token not in report + hosts[0].commands() + hosts[0].run("cat /tmp/sshd.log")
    with laptop.python() as notebook:
        works(notebook, laptop, "ray://10.77.0.1:10001")
    laptop.run("tpunb down --gcloud my-tpu --zone z")
    assert not any("raylet" in host.commands() for host in hosts)


def test_under_mpirun_with_a_wrong_token_first(machines):
    *hosts, _ = machines
    agent = "ssh " + " ".join(f"-o {option}" for option in network.serve_ssh(hosts, hosts))
    mpirun = f"mpirun --allow-run-as-root --mca plm_rsh_agent '{agent}' --bind-to none -H tpu-0:2,tpu-1:2 --map-by node -x TPU_SKIP_MDS_QUERY=1"
    for host, token in zip(hosts, (TOKEN, "wrong")):
        host.write("/tmp/home/.ray/auth_token", token)
    code = "import os, tpunb; d = tpunb.detect('mpi4py'); os.write(1, f'{d.process_id, d.local_process_id, d.process_count} {d.coordinator_address}\\n'.encode())"
    lines = sorted(hosts[0].run(f'{mpirun} python -c "{code}"').splitlines())
    (coordinator,) = {line.split()[-1] for line in lines}
    assert lines == [f"{(n, n // 2, 4)} {coordinator}" for n in range(4)] and coordinator.startswith("tpu-0:")
    up = f"{mpirun} -n 2 tpunb up --simulate v4-16"
    assert "refused this host's token" in hosts[0].run(up, fails=True)
    hosts[1].write("/tmp/home/.ray/auth_token", TOKEN)
    assert "worker 1 of sim-v4-16 (simulated v4-16), by ompi" in hosts[0].run(up)
    with hosts[1].python() as notebook:
        assert "SIMULATED" in works(notebook, hosts[1])
    hosts[0].run("tpunb doctor --report /tmp/report.zip", RAY_AUTH_TOKEN=TOKEN)
    with zipfile.ZipFile(hosts[0].path("/tmp/report.zip")) as report:
        texts = {name: report.read(name).decode() for name in report.namelist()}
    assert "All is well" in texts["checks.txt"] and texts["selftest.txt"].count("\n  ok ") == 10
    assert texts["selftest.txt"].count("\n  found ") == 3 and "shows nothing about a TPU" in texts["selftest.txt"]
    assert "a lone launch: it worked, and so did the next" in texts["selftest.txt"]
    assert [json.loads(line)["hostname"] for line in texts["hosts.jsonl"].splitlines()] == ["tpu-0", "tpu-1"]
    assert "Started a worker" in texts["logs/host-1.log"] and "Interrupting" in texts["logs/controller.log"]
    assert "RAY_AUTH_TOKEN=[hidden]" in texts["environment.txt"] and TOKEN not in "".join(texts.values())


API_SERVER = """
import http.server, json, ssl
labels = {"job-name": "train-workers-0", "jobset.sigs.k8s.io/jobset-name": "train"}
owner = {"apiVersion": "batch/v1", "kind": "Job", "name": "train-workers-0", "uid": "1", "controller": True}
pods = {"items": [{"metadata": {"name": "pod", "labels": labels, "ownerReferences": [owner]}}]}
job = {"metadata": {"name": "train-workers-0", "labels": labels}, "spec": {"parallelism": 2, "template": {}}}
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200); self.send_header("Content-Type", "application/json"); self.end_headers()
        self.wfile.write(json.dumps(pods if "/pods" in self.path else job).encode())
server, tls = http.server.HTTPServer(("127.0.0.1", 6443), Handler), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
tls.load_cert_chain("ca.crt", "key")
server.socket = tls.wrap_socket(server.socket, server_side=True)
print(flush=True); server.serve_forever()
"""


def test_a_jobsets_pod(machines):
    pod, account = machines[2], "/run/secrets/kubernetes.io/serviceaccount"
    for name, text in {"token": "t", "namespace": "default", "api.py": API_SERVER}.items():
        pod.write(f"{account}/{name}", text)
    certificate = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key -out ca.crt -subj /CN=api -addext subjectAltName=IP:127.0.0.1"
    pod.start(f"cd {account}; {certificate} 2>/dev/null; python api.py").stdout.readline()
    env = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": "6443", "JOB_COMPLETION_INDEX": "1"}
    with pod.python(HOSTNAME="laptop", **env) as notebook:
        assert "k8s\nCoordinator: train-workers-0-0.train:55527 · Processes: 2 · This process: 1" in notebook(
            "print(tpunb.detect())"
        )
