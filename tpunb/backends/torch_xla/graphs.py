"""Has the ranks compare the graph of each training step before `torch_xla.sync()` launches it.

Under SPMD all ranks must launch the same graph. torch_xla can't list the tensors that a sync will compute, so this
takes the parameters that an optimizer has updated since the last one. Their graph holds the forward pass, the backward
pass and the update.
"""

from __future__ import annotations

import re
import weakref
from typing import Any

import torch
import torch_xla
from torch.optim.optimizer import register_optimizer_step_post_hook

from tpunb.guard.guard import Guard
from tpunb.guard.origins import number_for
from tpunb.guard.votes import Program
from tpunb.model.units import count_of
from tpunb.process.patches import Patches

_OF_THIS_PROCESS = re.compile(r", (location|scope|device)=[^,\n]*")


class GraphCheck:
    def __init__(self, guard: Guard, patches: Patches) -> None:
        self._guard = guard
        self._stepped: list[weakref.ref[torch.optim.Optimizer]] = []
        self._digests: dict[bytes, int] = {}
        patches.wrap(torch_xla._XLAC, "_xla_step_marker", self._sync)  # which every way to sync calls
        register_optimizer_step_post_hook(self._note_step)

    def _note_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if (known := weakref.ref(optimizer)) not in self._stepped:
            self._stepped.append(known)

    def _sync(self, step_marker: Any, *args: Any, **options: Any) -> None:
        stepped, self._stepped = [known() for known in self._stepped], []
        groups = [group for optimizer in stepped if optimizer for group in optimizer.param_groups]
        if parameters := [parameter for group in groups for parameter in group["params"] if parameter.is_xla]:
            what = f"the graph that updates {count_of(len(parameters), 'parameter')}"
            self._guard.before_sync(Program(None, self._digest(parameters), what))
        step_marker(*args, **options)

    def _digest(self, parameters: list[Any]) -> int:
        # torch_xla's own hash is quick, but it also covers the process's runtime. So the graph's text is compared.
        quick = torch_xla._XLAC._get_graph_hash(parameters)
        if quick not in self._digests:
            text = torch_xla._XLAC._get_xla_tensors_text(parameters)
            self._digests[quick] = number_for(_OF_THIS_PROCESS.sub("", text))
        return self._digests[quick]
