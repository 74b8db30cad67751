"""The ways to run a script on other hosts: ssh and gcloud."""

from __future__ import annotations

import json
import re
import shlex
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tpunb.model.errors import ConnectError


@dataclass(frozen=True)
class Shell:
    """A way to run a shell script on one host."""

    name: str
    prefix: tuple[str, ...]  # the words of the command that come before the script
    flag: str = ""  # joined to the front of the script, such as "--command="
    hint: str = ""  # what may keep a login from working

    def command(self, script: str) -> list[str]:
        return [*self.prefix, f"{self.flag}sh -c {shlex.quote(script)}"]

    def run(self, script: str, data: bytes, seconds: float) -> tuple[bool, str]:
        """Runs the script with `data` as its input. Returns whether it succeeded, and its output or what went wrong."""
        try:
            done = subprocess.run(
                self.command(script), input=data, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, timeout=seconds
            )
        except subprocess.TimeoutExpired as error:
            output = (error.output or b"").decode(errors="replace")
            return False, f"{output}\nIt did not finish within {seconds:g} s.".strip()
        except OSError as error:
            return False, f"Can't run {self.prefix[0]} on this machine: {error.strerror}. Install it."
        return done.returncode == 0, done.stdout.decode(errors="replace").strip()


def over_ssh(hosts: str, options: Sequence[str]) -> list[Shell]:
    """Returns one shell per host in the comma-separated `hosts`. Each of `options` is passed to `ssh -o`."""
    names = [name.strip() for name in hosts.split(",")]
    for name in names:
        if not re.fullmatch(r"\w[\w.@:%-]*", name) or names.count(name) > 1:
            raise ConnectError(f"Can't use {name!r} as a host. Give --ssh each once, as in user@host-0,user@host-1.")
    flags = [word for option in (*options, "BatchMode=yes", "ConnectTimeout=15") for word in ("-o", option)]
    return [Shell(name, ("ssh", *flags, name)) for name in names]


@dataclass(frozen=True)
class TpuVm:
    """A slice that `gcloud compute tpus tpu-vm` manages, and the way to its hosts."""

    name: str
    zone: str | None
    project: str | None = None
    internal_ip: bool = False
    tunnel_through_iap: bool = False

    def _command(self, verb: str, name: str) -> list[str]:
        track = ["alpha"] if self.tunnel_through_iap and verb == "ssh" else []  # only that track has the flag
        project = [f"--project={self.project}"] if self.project else []
        return ["gcloud", *track, "compute", "tpus", "tpu-vm", verb, name, f"--zone={self.zone}", *project]

    def _endpoints(self) -> list[dict[str, Any]]:
        """The first network interface of each host. gcloud lists all of them, host by host."""
        try:
            command = [*self._command("describe", self.name.rpartition("@")[2]), "--format=json"]
            done = subprocess.run(command, capture_output=True, text=True, timeout=120)
            node = json.loads(done.stdout)
            return node["networkEndpoints"][:: len(node.get("networkConfigs", ())) or 1]
        except (OSError, subprocess.TimeoutExpired) as error:
            raise ConnectError(f"Can't run gcloud: {error}. Install the Google Cloud CLI, or use --ssh.") from None
        except (ValueError, KeyError):
            raise ConnectError(
                f"gcloud lists no hosts for {self.name}. Is it READY? For TPUs that are Compute Engine instances, as "
                f"tpu7x is, use --ssh. {done.stderr.strip()[-600:]}"
            ) from None

    def shells(self, dry_run: bool) -> list[Shell]:
        """Returns one shell per worker. A dry run doesn't ask gcloud, and has one worker called "N"."""
        if not self.zone or not re.fullmatch(r"\w[\w@.-]*", self.name):
            raise ConnectError(
                f"Can't use --gcloud {self.name!r} with --zone {self.zone!r}. Give the TPU's name and its zone."
            )
        route = ["--internal-ip"] * self.internal_ip + ["--tunnel-through-iap"] * self.tunnel_through_iap
        workers: Sequence[object] = ["N"]
        hint = ""
        if not dry_run:
            endpoints = self._endpoints()
            workers = range(len(endpoints))
            if not route and not any(endpoint.get("accessConfig", {}).get("externalIp") for endpoint in endpoints):
                hint = f"{self.name} has no external addresses. From outside its network, add --tunnel-through-iap."
        login = [*self._command("ssh", self.name), *route, "--quiet"]
        return [Shell(f"worker {n}", (*login, f"--worker={n}"), "--command=", hint) for n in workers]
