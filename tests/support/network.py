"""Machines made of namespaces: each has its own address, name, processes, /tmp, /dev and home. Nothing leads out."""

import contextlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.support import REPOSITORY
from tests.support.needs import HAS_LIBTPU
from tests.support.packages import metadata
from tpunb.cluster.doctor.checks import libtpu_wanted

STAND_INS = "/tmp/stand-ins"  # on each machine
ADDRESSES = {
    "metadata.google.internal": "10.77.0.254",
    "tpu-0": "10.77.0.1",
    "tpu-1": "10.77.0.2",
    "laptop": "10.77.0.9",
}
ENV = {
    "HOME": "/tmp/home",
    "PATH": f"/tmp/bin:{Path(sys.executable).parent}:/usr/sbin:/usr/bin:/sbin:/bin",
    "PYTHONPATH": f"{REPOSITORY}:{STAND_INS}",
    "LANG": "C.UTF-8",
    "JAX_PLATFORMS": "cpu",
    "JAX_NUM_CPU_DEVICES": "4",
    "PJRT_NPROC": "32",
    "RAY_USAGE_STATS_ENABLED": "0",
    "PIP_NO_INDEX": "1",
}
_BOOT = """
set -e
hostname {name}; ip link set lo up
mount --bind /tmp /mnt; mount -t tmpfs none /tmp
for kept in {kept}; do mkdir -p $kept; mount --bind /mnt${{kept#/tmp}} $kept; done
umount /mnt; mount --rbind /dev /mnt; mount -t tmpfs none /dev
for device in null zero random urandom tty; do touch /dev/$device; mount --bind /mnt/$device /dev/$device; done
mkdir /dev/shm /dev/pts /tmp/home /tmp/bin; mount -t tmpfs none /dev/shm; ln -s /proc/self/fd /dev/fd
mount -t devpts -o newinstance none /dev/pts; ln -s pts/ptmx /dev/ptmx
mount -t tmpfs none /run; mkdir /run/sshd
printf {hosts} >/tmp/hosts; mount --bind /tmp/hosts /etc/hosts
{chips}
echo ready
while true; do sleep 1000 & wait; done 2>/dev/null
"""
_REPL = """
import contextlib, io, json, os, sys, tpunb
answers = os.fdopen(os.dup(1), "w")
for line in sys.stdin:
    value, text = None, io.StringIO()
    with contextlib.redirect_stdout(text), contextlib.redirect_stderr(text):
        try:
            exec(json.loads(line))
        except Exception as error:
            value = f"{type(error).__name__}: {error}"
    print(json.dumps([value, text.getvalue()]), file=answers, flush=True)
"""


def require():
    """Skips the test where namespaces can't be made. In CI that would hide it for good, so there it fails."""
    missing = [tool for tool in ("ip", "nft", "sshd", "mpirun", "wget") if not shutil.which(tool, path=ENV["PATH"])]
    if reason := "network namespaces need root" if os.geteuid() else missing and f"{missing[0]} is not installed":
        (pytest.fail if os.getenv("CI") else pytest.skip)(reason)


class Machine:
    def __init__(self, name, stack):
        self.name, self.ip, self._stack = name, ADDRESSES[name], stack
        kept = {str(path) for path in (REPOSITORY, sys.prefix, sys.base_prefix) if str(path).startswith("/tmp/")}
        boot = _BOOT.format(
            name=name,
            kept=shlex.join(sorted(kept)),
            hosts=shlex.quote("127.0.0.1 localhost\n" + "".join(f"{ip} {host}\n" for host, ip in ADDRESSES.items())),
            chips="touch /dev/accel0 /dev/accel1 /dev/accel2 /dev/accel3" * name.startswith("tpu"),
        )
        flags = ["--net", "--mount", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]
        outer = stack.enter_context(
            subprocess.Popen(["unshare", *flags, "bash", "-c", boot], stdout=subprocess.PIPE, env=ENV)
        )
        stack.callback(outer.kill)
        assert outer.stdout.readline() == b"ready\n"
        (self.init,) = psutil.Process(outer.pid).children()
        if not HAS_LIBTPU:  # a host with chips must have it installed, although these chips never load it
            version = libtpu_wanted("jax").rstrip(".*")
            self.write(f"{STAND_INS}/libtpu-{version}.dist-info/METADATA", metadata("libtpu", version))

    def start(self, command, **env):
        enter = ["nsenter", f"--target={self.init.pid}", "--net", "--mount", "--uts", "--pid"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        return subprocess.Popen([*enter, "bash", "-c", f"cd; {command}"], env=ENV | env, text=True, **pipes)

    def run(self, command, fails=False, **env):
        with self.start(command, **env) as process:
            output = process.communicate()[0]
        assert bool(process.returncode) == fails, output
        return output

    def path(self, path):
        """Where the tests find one of this machine's files."""
        return Path(f"/proc/{self.init.pid}/root", path.lstrip("/"))

    def write(self, path, text):
        (target := self.path(path)).parent.mkdir(parents=True, exist_ok=True)
        target.write_text(text)

    def processes(self):
        """All that the tests have started on this machine."""
        namespace = os.readlink(f"/proc/{self.init.pid}/ns/pid")
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(OSError):  # it has ended, or is another user's
                if process != self.init and os.readlink(f"/proc/{process.pid}/ns/pid") == namespace:
                    found.append(process)
        return found

    def signal_all(self, *numbers):
        """Does what systemd does when a machine shuts down."""
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                for number in numbers:
                    process.send_signal(number)

    def commands(self):
        return self.run("cat /proc/[0-9]*/cmdline 2>/dev/null | tr '\\0' ' '")

    @contextlib.contextmanager
    def python(self, **env):
        """Gives a function that runs code in one process, and returns what it printed, or its error if it `fails`."""
        with self.start(f"exec python -c {shlex.quote(_REPL)} 2>/tmp/python.log", **env) as process:

            def run(code, fails=False):
                print(json.dumps(code), file=process.stdin, flush=True)
                error, text = json.loads(process.stdout.readline())
                assert bool(error) == fails, error or text
                return error or text

            yield run

    @contextlib.contextmanager
    def dropping(self, match):
        """Drops the incoming packets that match, and gives a function that counts them."""
        self.run(
            f"nft 'add table ip cut; add chain ip cut in {{ type filter hook input priority 0; }}; add rule ip cut in {match} counter drop'"
        )
        try:
            yield lambda: int(re.search(r"packets (\d+)", self.run("nft list table ip cut"))[1])
        finally:
            self.run("nft delete table ip cut")


@contextlib.contextmanager
def network():
    """Two hosts of a v4-16, and a laptop."""
    with contextlib.ExitStack() as stack:
        switch, *machines = (Machine(name, stack) for name in ADDRESSES)
        switch.run(f"ip link add wires type bridge && ip addr add {switch.ip}/24 dev wires && ip link set wires up")
        for number, machine in enumerate(machines):
            wire = f"ip link add w{number} type veth peer name eth0 netns {machine.init.pid} && ip link set w{number} master wires up"
            subprocess.run(["nsenter", f"--target={switch.init.pid}", "--net", "bash", "-c", wire], check=True, env=ENV)
            machine.run(f"ip addr add {machine.ip}/24 dev eth0 && ip link set eth0 up")
        switch.run(
            "python -m tests.support.metadata >/dev/null 2>&1 & until echo 2>/dev/null >/dev/tcp/10.77.0.254/80; do sleep 0.05; done"
        )
        yield machines


def serve_ssh(hosts, clients):
    """Returns the options with which `clients` log in to `hosts`."""
    key = clients[0].run("ssh-keygen -q -t ed25519 -N '' -f /tmp/key && cat /tmp/key")
    public = clients[0].run("cat /tmp/key.pub")
    settings = " ".join(f"{name}={value}" for name, value in ENV.items())
    for machine in {*hosts, *clients}:
        machine.write("/tmp/key", key)
        machine.run("chmod 600 /tmp/key")
    for host in hosts:
        host.write("/tmp/authorized", public)
        host.write(
            "/tmp/sshd",
            f"HostKey /tmp/key\nAuthorizedKeysFile /tmp/authorized\nStrictModes no\nUsePAM yes\nSetEnv {settings}\n",
        )
        host.run("/usr/sbin/sshd -f /tmp/sshd -E /tmp/sshd.log")
    return ["IdentityFile=/tmp/key", "StrictHostKeyChecking=no", "UserKnownHostsFile=/dev/null", "LogLevel=ERROR"]
