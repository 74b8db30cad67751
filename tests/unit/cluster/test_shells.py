"""How `tpunb up --gcloud` reaches the hosts. The stand-in for gcloud follows the flags and the checks in its source."""

import json
import os
import sys

import pytest

import tpunb
from tpunb.cluster.launch.shells import Shell, TpuVm
from tpunb.cluster.launch.ssh import Hosts
from tpunb.cluster.launch.up import JOINING, NO_HEAD, NO_INPUT

GCLOUD = """#!{python}
import json, sys
node, words = {node}, sys.argv[1:]
if "describe" in words:
    sys.exit(print(json.dumps(node)))
if "--tunnel-through-iap" in words and words[0] != "alpha":
    sys.exit("unrecognized arguments: --tunnel-through-iap")
hosts = node["networkEndpoints"][:: max(1, len(node.get("networkConfigs", [])))]
print(hosts[int(words[-2].removeprefix("--worker="))]["ipAddress"], *words[words.index("--zone=z") + 1 : -3])
"""


@pytest.fixture
def describe(tmp_path, monkeypatch):
    def set_node(networks, **endpoint):
        endpoints = [{"ipAddress": f"10.{net}.0.{host}", **endpoint} for host in range(4) for net in range(networks)]
        node = {"networkEndpoints": endpoints} | ({"networkConfigs": [{}] * networks} if networks > 1 else {})
        (tmp_path / "gcloud").write_text(GCLOUD.format(python=sys.executable, node=json.dumps(node)))
        (tmp_path / "gcloud").chmod(0o755)

    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    return set_node


@pytest.mark.parametrize(("networks", "route"), [(1, None), (2, "internal_ip"), (4, "tunnel_through_iap")])
def test_each_host_is_reached_once_however_many_networks_it_has(describe, networks, route):
    describe(networks, accessConfig={"externalIp": "192.0.2.1"})
    shells = TpuVm("my-tpu", "z", **({route: True} if route else {})).shells(dry_run=False)
    flag = f" --{route.replace('_', '-')}" if route else ""
    assert [shell.run("true", b"", 60) for shell in shells] == [(True, f"10.0.0.{host}{flag}") for host in range(4)]
    assert not shells[0].hint


def test_a_slice_without_external_addresses_gets_a_hint(describe):
    describe(1)
    assert "add --tunnel-through-iap" in TpuVm("my-tpu", "z").shells(dry_run=False)[0].hint


def test_a_login_that_hangs_shows_what_it_has_said():
    shell = Shell("host", ("sh", "-c", "echo Connection timed out; exec sleep 60"))
    assert shell.run("true", b"", 2) == (False, "Connection timed out\n\nIt did not finish within 2 s.")


class Scripted:
    name, hint = "worker 0", ""

    def __init__(self, *answers):
        self.answers, self.inputs = list(answers), []

    def run(self, script, data, seconds):
        self.inputs.append(data)
        return self.answers.pop(0)


def test_a_lost_input_is_sent_again_and_one_slice_of_several_is_told_how_to_stand_alone(monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", "the token")
    shell = Scripted((True, ""), (True, ""), (False, NO_INPUT), (True, f"{JOINING} 10.0.0.1:6379.\n{NO_HEAD}"))
    with pytest.raises(tpunb.ConnectError, match="(?s)10.0.0.1:6379.*run this for slice 0 too.*--method ssh"):
        Hosts([shell], False, print).up([], None, [], 180)
    assert shell.inputs[2:] == [b"the token"] * 2
