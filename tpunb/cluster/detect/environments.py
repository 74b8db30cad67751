"""The cluster environments that tpunb can detect.

They give the same answers as JAX's detectors, without importing JAX and without its long waits.
"""

from __future__ import annotations

import importlib.util
import json
import os
import re
import socket
import subprocess
from typing import Any, ClassVar

from tpunb.cluster import addresses
from tpunb.cluster.detect import machine
from tpunb.cluster.local.running import running_ray
from tpunb.model.errors import ConnectError
from tpunb.model.hosts import join_address
from tpunb.process.entry_points import KUBERNETES_PROBE

_TPU_PORT = 8482
_MPIRUN = "OMPI_MCA_orte_hnp_uri"
_JOB_PORTS = 61440  # the last 4,096 ports are shared out by job id


class ClusterEnv:
    """A base class that you subclass to teach `tpunb.detect` a new kind of cluster.

    Defining the subclass registers it in this process. Define `is_env_present`, `get_coordinator_address`,
    `get_process_count`, `get_process_id` and, optionally, `get_local_process_id`. These are the methods of JAX's
    class of the same name.

    Subclasses are tried before the built-in environments, and the most recently defined is tried first. The class
    attribute `name` is the value that `--method` takes; without it, the class's own name is used. A subclass that
    sets `opt_in_only_method = True` is tried only when it is asked for by name.

    Example:
        class Pbs(tpunb.ClusterEnv):
            name = "pbs"

            @classmethod
            def is_env_present(cls):
                return "PBS_JOBID" in os.environ

            # Also define get_coordinator_address, get_process_count and get_process_id.
    """

    name: ClassVar[str] = ""
    opt_in_only_method: ClassVar[bool] = False
    _added: ClassVar[dict[str, type[ClusterEnv]]] = {}

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.__module__ != __name__:
            cls.name = vars(cls).get("name") or cls.__name__
            cls._added.pop(cls.name, None)  # a cell that is run again replaces its class
            cls._added[cls.name] = cls

    @classmethod
    def why_absent(cls) -> str | None:
        """Returns why this process is not in this environment, or None if it is. Overriding this is optional."""
        return "its is_env_present() said no"

    @classmethod
    def is_env_present(cls) -> bool:
        """Returns whether this process is running in this environment."""
        return cls.why_absent() is None

    @classmethod
    def get_coordinator_address(
        cls, timeout_secs: int | None = None, override_coordinator_port: str | None = None
    ) -> str:
        """Returns the address of process 0, as `HOST:PORT`."""
        raise NotImplementedError("it must define get_coordinator_address")

    @classmethod
    def get_process_count(cls) -> int | None:
        """Returns the number of processes in the whole job."""
        raise NotImplementedError("it must define get_process_count")

    @classmethod
    def get_process_id(cls) -> int | None:
        """Returns the number of this process in the whole job, counting from 0."""
        raise NotImplementedError("it must define get_process_id")

    @classmethod
    def get_local_process_id(cls) -> int | None:
        """Returns the number of this process among those on this machine, or None if it is unknown."""
        return None


def _unset(*names: str) -> str | None:
    """Returns a message that names the first of these variables that is not set, or None if all are set."""
    return next((f"{name} is not set" for name in names if name not in os.environ), None)


def _number(name: str, text: str | None) -> int:
    """Parses a whole number. `name` says where the text came from, for the error message."""
    if not (text or "").strip().isdigit():
        raise ConnectError(f"{name} is {text!r}, and should be a whole number. Correct it, or choose another --method.")
    return int(text or "")


class _Described(ClusterEnv):
    """A base for the built-in environments.

    A subclass defines `coordinator`. It also lists in `variables` the environment variables that hold the process
    count, the process id and the local process id, in that order, or else it overrides `_read`.
    """

    variables: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def coordinator(cls) -> tuple[str, int]:
        raise NotImplementedError

    @classmethod
    def get_coordinator_address(
        cls, timeout_secs: int | None = None, override_coordinator_port: str | None = None
    ) -> str:
        host, port = cls.coordinator()
        return join_address(host, override_coordinator_port or port)

    @classmethod
    def _read(cls, position: int) -> int | None:
        """Returns the process count (position 0), the process id (1) or the local process id (2), if it is known."""
        if position >= len(cls.variables):
            return None
        name = cls.variables[position]
        return _number(name, os.getenv(name))

    @classmethod
    def get_process_count(cls) -> int | None:
        return cls._read(0)

    @classmethod
    def get_process_id(cls) -> int | None:
        return cls._read(1)

    @classmethod
    def get_local_process_id(cls) -> int | None:
        return cls._read(2)


class RayCluster(_Described):
    """A Ray cluster that RAY_ADDRESS names, or that this machine has already joined."""

    name = "ray"

    @classmethod
    def _address(cls) -> str | None:
        named = os.getenv("RAY_ADDRESS")
        return running_ray() if named in (None, "", "auto") else named

    @classmethod
    def why_absent(cls) -> str | None:
        return None if cls._address() else "RAY_ADDRESS is not set, and no Ray node is running here"

    @classmethod
    def get_coordinator_address(
        cls, timeout_secs: int | None = None, override_coordinator_port: str | None = None
    ) -> str:
        return cls._address() or ""


class OpenMpi(_Described):
    """A job that Open MPI's `mpirun` started."""

    name = "ompi"
    variables = ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK")

    @classmethod
    def why_absent(cls) -> str | None:
        reason = _unset(_MPIRUN)
        if reason and not _unset(*cls.variables):
            return f"{reason}, as under Open MPI 5; use --method mpi4py"
        return reason

    @classmethod
    def coordinator(cls) -> tuple[str, int]:
        uri = os.environ[_MPIRUN]
        match = re.match(r"(\d+)\..*?(?:tcp://([^,:]+)|tcp6://\[([^,\]]+))", uri)
        if not match:
            raise ConnectError(f"Can't find mpirun's address in {uri!r}. Set JAX_COORDINATOR_ADDRESS.")
        job_id, ipv4_host, ipv6_host = match.groups()
        return ipv4_host or ipv6_host, _JOB_PORTS + int(job_id) // 4096 % 4096


class Slurm(_Described):
    """A step of a Slurm job."""

    name = "slurm"
    variables = ("SLURM_NTASKS", "SLURM_PROCID", "SLURM_LOCALID")

    @classmethod
    def why_absent(cls) -> str | None:
        return _unset("SLURM_JOB_ID", "SLURM_STEP_NODELIST", *cls.variables)

    @classmethod
    def coordinator(cls) -> tuple[str, int]:
        # Each range is reduced to its first node: "a[01-04],b[7,9]" becomes "a01,b7".
        first_nodes = re.sub(r"\[(\w+)[^\]]*\]", r"\1", os.environ["SLURM_STEP_NODELIST"])
        job_id = _number("SLURM_JOB_ID", os.environ["SLURM_JOB_ID"])
        return first_nodes.partition(",")[0], _JOB_PORTS + job_id % 4096


class Mpi4py(_Described):
    """Any MPI job, as the mpi4py package sees it."""

    name = "mpi4py"
    opt_in_only_method = True

    @classmethod
    def why_absent(cls) -> str | None:
        return None if importlib.util.find_spec("mpi4py") else "the mpi4py package is not installed"

    @classmethod
    def coordinator(cls) -> tuple[str, int]:
        world = importlib.import_module("mpi4py.MPI").COMM_WORLD
        first_host, first_pid = world.bcast((socket.gethostname(), os.getpid()))
        return first_host, _JOB_PORTS + first_pid % 4096

    @classmethod
    def _read(cls, position: int) -> int:
        mpi = importlib.import_module("mpi4py.MPI")
        world = mpi.COMM_WORLD
        if position < 2:
            return int((world.size, world.rank)[position])
        return int(world.Split_type(mpi.COMM_TYPE_SHARED).rank)


class _TpuHosts(_Described):
    """A base for the environments that run one process per TPU host, on one slice or on several."""

    @classmethod
    def peers(cls) -> tuple[list[str], int]:
        """Returns the hosts of this slice, and the position of this host among them."""
        raise NotImplementedError

    @classmethod
    def coordinator(cls) -> tuple[str, int]:
        address = machine.tpu_setting("MEGASCALE_COORDINATOR_ADDRESS") or cls.peers()[0][0]
        return address.partition(":")[0], _TPU_PORT

    @classmethod
    def get_process_count(cls) -> int:
        hosts, _ = cls.peers()
        slice_count = _number("MEGASCALE_NUM_SLICES", machine.tpu_setting("MEGASCALE_NUM_SLICES") or "1")
        return len(hosts) * slice_count

    @classmethod
    def get_process_id(cls) -> int:
        hosts, worker = cls.peers()
        slice_id = _number("MEGASCALE_SLICE_ID", machine.tpu_setting("MEGASCALE_SLICE_ID") or "0")
        return len(hosts) * slice_id + worker


class GceTpu(_TpuHosts):
    """A Cloud TPU VM, which the metadata server describes."""

    name = "gcetpu"

    @classmethod
    def why_absent(cls) -> str | None:
        if reason := machine.why_not_ask():
            return reason
        return None if machine.metadata("agent-worker-number") else "the metadata is not a TPU VM's"

    @classmethod
    def peers(cls) -> tuple[list[str], int]:
        endpoints = (machine.metadata("worker-network-endpoints") or "localhost").split(",")
        worker = _number("The metadata's agent-worker-number", machine.metadata("agent-worker-number"))
        return [endpoint.rpartition(":")[2] for endpoint in endpoints], worker


class GkeTpu(_TpuHosts):
    """A TPU pod on Google Kubernetes Engine, which environment variables describe."""

    name = "gketpu"

    @classmethod
    def _hosts(cls) -> str:
        return os.getenv("TPU_PROCESS_ADDRESSES") or os.getenv("TPU_WORKER_HOSTNAMES") or ""

    @classmethod
    def why_absent(cls) -> str | None:
        if cls._hosts() == "localhost":
            return "TPU_WORKER_HOSTNAMES names only this machine"
        return _unset("TPU_WORKER_ID") if cls._hosts() else "TPU_WORKER_HOSTNAMES is not set"

    @classmethod
    def peers(cls) -> tuple[list[str], int]:
        return cls._hosts().split(","), _number("TPU_WORKER_ID", os.environ["TPU_WORKER_ID"])


class KubernetesJob(_Described):
    """An indexed Kubernetes Job or a JobSet.

    JAX's own detector asks the API server. It runs in a separate process, so that it can be given a time limit.
    """

    name = "k8s"
    _answer: ClassVar[list[Any]] = []

    @classmethod
    def why_absent(cls) -> str | None:
        missing = None if importlib.util.find_spec("kubernetes") else "the kubernetes package is not installed"
        return _unset("KUBERNETES_SERVICE_HOST", "JOB_COMPLETION_INDEX") or missing

    @classmethod
    def _ask(cls) -> list[Any]:
        """Returns the coordinator's address, the process count and the process id. The answer is cached."""
        if not cls._answer:
            done = subprocess.run(KUBERNETES_PROBE.command(), capture_output=True, text=True, timeout=60)
            if done.returncode:
                raise ConnectError(f"Can't read this pod's Job. {done.stderr.strip()[-1500:]}")
            cls._answer = json.loads(done.stdout.splitlines()[-1])
        return cls._answer

    @classmethod
    def coordinator(cls) -> tuple[str, int]:
        return addresses.parse_address(cls._ask()[0])

    @classmethod
    def _read(cls, position: int) -> int | None:
        _, count, process_id = cls._ask()
        return (count, process_id, None)[position]


class OverSsh(_Described):
    """Hosts that `tpunb up --ssh` started. They are numbered in the order in which they were given."""

    name = "ssh"
    variables = ("TPUNB_HOST_COUNT", "TPUNB_HOST_ID")

    @classmethod
    def why_absent(cls) -> str | None:
        return _unset("TPUNB_FIRST_HOST") and "`tpunb up --ssh` didn't start this process"

    @classmethod
    def coordinator(cls) -> tuple[str, int]:
        return os.environ["TPUNB_FIRST_HOST"], _TPU_PORT


class SingleHost(_Described):
    """One machine with its own TPU chips, as on Colab and Kaggle."""

    name = "single-host"

    @classmethod
    def why_absent(cls) -> str | None:
        return None if machine.chip_paths() else "this machine has no TPU chips"

    @classmethod
    def coordinator(cls) -> tuple[str, int]:
        return "localhost", _TPU_PORT

    @classmethod
    def _read(cls, position: int) -> int:
        return (1, 0, 0)[position]


BUILT_IN = (RayCluster, OpenMpi, Slurm, Mpi4py, GceTpu, GkeTpu, KubernetesJob, OverSsh, SingleHost)
