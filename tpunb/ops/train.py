"""One attempt at a training run."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from tpunb.ops.base import Op
from tpunb.protocol.runs import RUN_ENTRIES, DatasetSource
from tpunb.training import datasets
from tpunb.training.recording import call_loop, recording
from tpunb.transport.serialization import Parcel

if TYPE_CHECKING:
    from tpunb.ops.context import OpContext


@dataclass(frozen=True)
class Train(Op[None]):
    """Runs a training loop and records its reports. A function's result is held under the run's id."""

    run_id: str
    loop: str | Parcel  # a cell's code, or a function with its config
    sources: dict[str, DatasetSource]

    is_run = True
    shows_earlier_output = True

    @property
    def source(self) -> str | None:
        return self.loop if isinstance(self.loop, str) else None

    def run(self, host: OpContext) -> None:
        with recording(host.runtime, lambda entry: host.topics.publish(RUN_ENTRIES, entry)):
            host.runtime.datasets = datasets.attach(host.runtime, self.sources, host.namespace)
            if isinstance(self.loop, str):
                host.shell.run(self.loop, host.request.filename)
            else:
                host.hold(self.run_id, call_loop(self.loop))
