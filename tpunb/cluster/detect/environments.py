"""The environments that tpunb knows. They agree with JAX's detectors, without its import or its long waits."""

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
from tpunb.model.errors import ConnectError
from tpunb.model.hosts import join_address
from tpunb.process.starting import module_command

_TPU_PORT = 8482
_MPIRUN = "OMPI_MCA_orte_hnp_uri"
_JOB_PORTS = 61440  # the last 4,096 ports are shared out by job id


class ClusterEnv:
    """Subclass it to teach `tpunb.detect` an environment. The methods are those of JAX's class of this name.

    Subclasses are tried before the built-in ones, the latest first. An opt-in one is tried only by its `name`.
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
        """Optional. Say why this is not the environment, or return None if it is."""
        return "its is_env_present() said no"

    @classmethod
    def is_env_present(cls) -> bool:
        return cls.why_absent() is None

    @classmethod
    def get_coordinator_address(
        cls, timeout_secs: int | None = None, override_coordinator_port: str | None = None
    ) -> str:
        """HOST:PORT of process 0."""
        raise NotImplementedError("it must define get_coordinator_address")

    @classmethod
    def get_process_count(cls) -> int | None:
        raise NotImplementedError("it must define get_process_count")

    @classmethod
    def get_process_id(cls) -> int | None:
        raise NotImplementedError("it must define get_process_id")

    @classmethod
    def get_local_process_id(cls) -> int | None:
        """Among the processes on this machine."""
        return None


def _unset(*names: str) -> str | None:
    return next((f"{name} is not set" for name in names if name not in os.environ), None)


def _number(name: str, text: str | None) -> int:
    if not (text or "").strip().isdigit():
        raise ConnectError(f"{name} is {text!r}, and should be a whole number. Correct it, or choose another --method.")
    return int(text or "")


class _Described(ClusterEnv):
    """One that gives its coordinator, and the names of the variables for its count, id and local id."""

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
        return next((_number(name, os.getenv(name)) for name in cls.variables[position:]), None)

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
    name = "ray"

    @classmethod
    def _address(cls) -> str | None:
        named = os.getenv("RAY_ADDRESS")
        return addresses.running_ray() if named in (None, "", "auto") else named

    @classmethod
    def why_absent(cls) -> str | None:
        return None if cls._address() else "RAY_ADDRESS is not set, and no Ray node is running here"

    @classmethod
    def get_coordinator_address(
        cls, timeout_secs: int | None = None, override_coordinator_port: str | None = None
    ) -> str:
        return cls._address() or ""


class OpenMpi(_Described):
    name = "ompi"
    variables = ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK")

    @classmethod
    def why_absent(cls) -> str | None:
        if (reason := _unset(_MPIRUN)) and not _unset(*cls.variables):
            return f"{reason}, as under Open MPI 5; use --method mpi4py"
        return reason

    @classmethod
    def coordinator(cls) -> tuple[str, int]:
        uri = os.environ[_MPIRUN]
        if not (match := re.match(r"(\d+)\..*?(?:tcp://([^,:]+)|tcp6://\[([^,\]]+))", uri)):
            raise ConnectError(f"Can't find mpirun's address in {uri!r}. Set JAX_COORDINATOR_ADDRESS.")
        return match[2] or match[3], _JOB_PORTS + int(match[1]) // 4096 % 4096


class Slurm(_Described):
    name = "slurm"
    variables = ("SLURM_NTASKS", "SLURM_PROCID", "SLURM_LOCALID")

    @classmethod
    def why_absent(cls) -> str | None:
        return _unset("SLURM_JOB_ID", "SLURM_STEP_NODELIST", *cls.variables)

    @classmethod
    def coordinator(cls) -> tuple[str, int]:
        firsts = re.sub(r"\[(\w+)[^\]]*\]", r"\1", os.environ["SLURM_STEP_NODELIST"])
        return firsts.partition(",")[0], _JOB_PORTS + _number("SLURM_JOB_ID", os.environ["SLURM_JOB_ID"]) % 4096


class Mpi4py(_Described):
    name = "mpi4py"
    opt_in_only_method = True

    @classmethod
    def why_absent(cls) -> str | None:
        return None if importlib.util.find_spec("mpi4py") else "the mpi4py package is not installed"

    @classmethod
    def coordinator(cls) -> tuple[str, int]:
        first = importlib.import_module("mpi4py.MPI").COMM_WORLD.bcast((socket.gethostname(), os.getpid()))
        return first[0], _JOB_PORTS + first[1] % 4096

    @classmethod
    def _read(cls, position: int) -> int:
        world = (mpi := importlib.import_module("mpi4py.MPI")).COMM_WORLD
        return int((world.size, world.rank)[position] if position < 2 else world.Split_type(mpi.COMM_TYPE_SHARED).rank)


class _TpuHosts(_Described):
    @classmethod
    def peers(cls) -> tuple[list[str], int]:
        """The hosts of this slice, and this one's place among them."""
        raise NotImplementedError

    @classmethod
    def coordinator(cls) -> tuple[str, int]:
        return (machine.tpu_setting("MEGASCALE_COORDINATOR_ADDRESS") or cls.peers()[0][0]).partition(":")[0], _TPU_PORT

    @classmethod
    def get_process_count(cls) -> int:
        return len(cls.peers()[0]) * _number("MEGASCALE_NUM_SLICES", machine.tpu_setting("MEGASCALE_NUM_SLICES") or "1")

    @classmethod
    def get_process_id(cls) -> int:
        hosts, worker = cls.peers()
        return len(hosts) * _number("MEGASCALE_SLICE_ID", machine.tpu_setting("MEGASCALE_SLICE_ID") or "0") + worker


class GceTpu(_TpuHosts):
    name = "gcetpu"

    @classmethod
    def why_absent(cls) -> str | None:
        return machine.why_not_ask() or (
            None if machine.metadata("agent-worker-number") else "the metadata is not a TPU VM's"
        )

    @classmethod
    def peers(cls) -> tuple[list[str], int]:
        endpoints = (machine.metadata("worker-network-endpoints") or "localhost").split(",")
        worker = _number("The metadata's agent-worker-number", machine.metadata("agent-worker-number"))
        return [endpoint.rpartition(":")[2] for endpoint in endpoints], worker


class GkeTpu(_TpuHosts):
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
    """An indexed Job or a JobSet. JAX's own detector asks the API server, in a process that can be given up on."""

    name = "k8s"
    _answer: ClassVar[list[Any]] = []

    @classmethod
    def why_absent(cls) -> str | None:
        missing = None if importlib.util.find_spec("kubernetes") else "the kubernetes package is not installed"
        return _unset("KUBERNETES_SERVICE_HOST", "JOB_COMPLETION_INDEX") or missing

    @classmethod
    def _ask(cls) -> list[Any]:
        if not cls._answer:
            done = subprocess.run(
                module_command("tpunb.backends.jax.kubernetes"), capture_output=True, text=True, timeout=60
            )
            if done.returncode:
                raise ConnectError(f"Can't read this pod's Job. {done.stderr.strip()[-1500:]}")
            cls._answer = json.loads(done.stdout.splitlines()[-1])
        return cls._answer

    @classmethod
    def coordinator(cls) -> tuple[str, int]:
        return addresses.parse_address(cls._ask()[0])

    @classmethod
    def _read(cls, position: int) -> int | None:
        return [*cls._ask()[1:], None][position]


class OverSsh(_Described):
    """The order in which `tpunb up --ssh` was given its hosts."""

    name = "ssh"
    variables = ("TPUNB_HOST_COUNT", "TPUNB_HOST_ID")

    @classmethod
    def why_absent(cls) -> str | None:
        return _unset("TPUNB_FIRST_HOST") and "`tpunb up --ssh` didn't start this process"

    @classmethod
    def coordinator(cls) -> tuple[str, int]:
        return os.environ["TPUNB_FIRST_HOST"], _TPU_PORT


class SingleHost(_Described):
    """As on Colab and Kaggle."""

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
