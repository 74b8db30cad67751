"""A change that the user has made to a widget on the page."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from tpunb.ops.base import Op
from tpunb.protocol.widgets import State
from tpunb.runtime.widgets.relay import HostWidgets

if TYPE_CHECKING:
    from tpunb.ops.context import OpContext


@dataclass(frozen=True)
class TellWidget(Op[None]):
    """Gives a widget a message from the page. All ranks get it in the same order, so callbacks may launch programs."""

    between_steps = True

    model_id: str
    data: State
    buffers: list[bytes]

    def run(self, host: OpContext) -> None:
        if comm := host.states[HostWidgets].comms.get(self.model_id):  # only some ranks may have made it
            host.shell.call_back(lambda: comm.receive(self.data, self.buffers))
