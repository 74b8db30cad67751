"""Says where a run's metrics are copied to. `training/copying.py` copies them."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace

from tpunb.model.errors import TpunbError
from tpunb.run_log.entries import Header


@dataclass(frozen=True)
class Copies:
    tensorboard: str | None = None  # a directory, in which the run gets one of its own
    wandb: str | None = None  # a project
    run_name: str = ""
    run_id: str = ""

    @classmethod
    def of(cls, tensorboard: str | os.PathLike[str] | None, wandb: str | None) -> Copies:
        if tensorboard is not None and not (isinstance(tensorboard, str | os.PathLike) and os.fspath(tensorboard)):
            raise TpunbError(f"tensorboard takes a directory on host 0, such as logs, and not {tensorboard!r}.")
        if wandb is not None and not (isinstance(wandb, str) and wandb):
            raise TpunbError(f"wandb takes the name of a project, and not {wandb!r}.")
        return cls(None if tensorboard is None else os.fspath(tensorboard), wandb)

    def for_run(self, header: Header) -> Copies:
        return replace(self, run_name=header["name"], run_id=header["id"])

    def __bool__(self) -> bool:
        return bool(self.tensorboard or self.wandb)
