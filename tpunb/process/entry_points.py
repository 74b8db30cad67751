"""Every place where one of tpunb's processes begins.

A process must not import the code of those that it starts: the notebook would load Ray, and the controller IPython. So
it names that code, and all such names are here.
"""

from __future__ import annotations

import importlib
import sys
from dataclasses import dataclass
from typing import Any

from tpunb.process.source import PACKAGE_ROOT


@dataclass(frozen=True)
class EntryPoint:
    """A function or a class, by its module and its name."""

    module: str
    name: str = "main"

    def load(self) -> Any:
        return getattr(importlib.import_module(self.module), self.name)

    @property
    def code(self) -> str:
        """A program that calls the function. Its first argument is the directory to import tpunb from."""
        import_tpunb = "import sys; sys.path.insert(0, sys.argv.pop(1)); import tpunb; del sys.path[0]"
        return f"{import_tpunb}; from {self.module} import {self.name}; {self.name}()"

    def command(self, *args: str) -> list[str]:
        """The command that calls the function of this very tpunb, without the working directory on its path."""
        return [sys.executable, "-P", "-c", self.code, PACKAGE_ROOT, *args]


# Child processes.
GATEWAY = EntryPoint("tpunb.gateway.main")
WORKER = EntryPoint("tpunb.worker.main")
COMPILER = EntryPoint("tpunb.planning.compiler_main")
SUPERVISOR = EntryPoint("tpunb.cluster.local.supervisor")
SWEEPER = EntryPoint("tpunb.process.machine.ending")
FORK_SERVER = EntryPoint("tpunb.cluster.local.fork_server", "serve")
HOOK_PROBE = EntryPoint("tpunb.cluster.doctor.probing")
WANDB_COPY = EntryPoint("tpunb.training.wandb_copy")
KUBERNETES_PROBE = EntryPoint("tpunb.backends.jax.kubernetes")

# Ray actors.
CONTROLLER = EntryPoint("tpunb.controller.actor", "Controller")
AGENTS = EntryPoint("tpunb.agent.agent", "Agents")
EXAMINER = EntryPoint("tpunb.cluster.doctor.examiner", "Examiner")

# The processes that Ray Train starts for `tpunb.submit`.
JOB_WORKER = EntryPoint("tpunb.worker.job", "run")
