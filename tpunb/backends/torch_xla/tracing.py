"""Finds the program that a call would launch.

torch_xla records operations only while they are called, so this module makes the call and then undoes its effects.
"""

from __future__ import annotations

import contextlib
import gc
import warnings
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import torch_xla
import torch_xla.core.xla_model as xm

from tpunb.backends.torch_xla import tensors
from tpunb.model.errors import TpunbError
from tpunb.planning.records import Compiled


def instances(kind: type) -> list[Any]:
    """Returns every object of this class, or of a subclass, that the garbage collector tracks."""
    return [found for found in gc.get_objects() if issubclass(type(found), kind)]


def live_tensors() -> list[Any]:
    """Returns the plain XLA tensors and parameters that exist in this process."""
    plain = [found for found in instances(torch.Tensor) if type(found) in (torch.Tensor, torch.nn.Parameter)]
    return [tensor for tensor in plain if tensor.is_xla]


@contextlib.contextmanager
def _undone() -> Iterator[None]:
    """Restores tensors, gradients, optimizers and random state when the block ends."""
    torch_xla.sync(wait=True)
    live = [tensor for tensor in live_tensors() if tensor.is_leaf and not tensors.is_pending(tensor)]
    gradients = [(tensor, tensor.grad) for tensor in live if tensor.requires_grad]
    states = [
        (optimizer, {p: dict(s) for p, s in optimizer.state.items()}) for optimizer in instances(torch.optim.Optimizer)
    ]
    kept = (value for _, state in states for values in state.values() for value in values.values())
    # Gradients may have no Python object of their own, and an optimizer's state may be on the CPU.
    others = [*(grad for _, grad in gradients), *kept]
    unique = {id(value): value for value in (*live, *others)}.values()
    copies = [(tensor, tensor._version, tensor.detach().clone()) for tensor in unique if torch.is_tensor(tensor)]
    seed = xm.get_rng_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        xm.set_rng_state(seed)
        with torch.no_grad():
            for tensor, version, copy in copies:
                if tensor._version != version or (tensor.is_xla and tensors.is_pending(tensor)):
                    tensor.copy_(copy)
        for tensor, grad in gradients:
            tensor.grad = grad
        for optimizer, state in states:
            optimizer.state.clear()
            optimizer.state.update(state)


def compile_call(function: Any, args: tuple, kwargs: dict[str, Any], wanted: bool) -> Compiled | None:
    """Records a call and undoes it. Returns the program that it would launch, or None if `wanted` is false."""
    with _undone(), mock.patch.object(torch_xla._XLAC, "_xla_step_marker"), warnings.catch_warnings(action="ignore"):
        debugging = torch_xla._XLAC._get_ir_debug()
        torch_xla._XLAC._set_ir_debug(True)  # for source lines
        try:
            result = function(*args, **kwargs)
        finally:
            torch_xla._XLAC._set_ir_debug(debugging)
        live = live_tensors()
        gradients = [tensor.grad for tensor in live if tensor.is_leaf and tensor.grad is not None]
        outputs = [*(leaf for _, leaf in tensors.leaves(result)), *live, *gradients]
        pending = [tensor for tensor in map(tensors.unwrap, outputs) if tensors.is_pending(tensor)]
        if not pending:
            raise TpunbError(
                "The call left nothing for the devices to compute. Have it return tensors, not their values."
            )
        text = torch_xla._XLAC._get_xla_tensors_hlo(pending) if wanted else None
        del result, outputs, pending, gradients, live
    return None if text is None else Compiled(text, tensors.default_mesh())
