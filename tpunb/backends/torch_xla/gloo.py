"""Makes torch_xla's collectives work across the processes of a simulated slice.

On CPU devices, collectives silently stay inside their own process. Here they go over gloo instead, or raise an error.
"""

from __future__ import annotations

import datetime
import functools
import ipaddress
import os
import socket
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr

from tpunb.backends.torch_xla.world import world
from tpunb.model.errors import TpunbError
from tpunb.model.hosts import ProcessConfig
from tpunb.process import hooks
from tpunb.process.patches import Patches

_REDUCTIONS = {
    "sum": torch.sum,
    "mul": torch.prod,
    "min": torch.amin,
    "max": torch.amax,
    "and": torch.all,
    "or": torch.any,
}
_REPLACED = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "collective_permute")
_NATIVE = (*_REPLACED, "send", "recv")
_OF_TORCH = (
    *("all_reduce", "all_reduce_coalesced", "all_gather", "all_gather_into_tensor", "all_to_all", "all_to_all_single"),
    *("broadcast", "reduce", "reduce_scatter", "reduce_scatter_tensor", "gather", "scatter", "send", "recv"),
)
_PATIENCE = datetime.timedelta(days=1)  # gloo need not time out, as tpunb says who waits for whom
Groups = list[list[int]] | None


def _join(store: Any, seat: ProcessConfig) -> Any:
    settings = dist.ProcessGroupGloo._Options()
    settings._devices, settings._timeout = [dist.ProcessGroupGloo.create_device(hostname=seat.ip)], _PATIENCE
    return dist.ProcessGroupGloo(store, seat.cpu_rank, seat.count, settings)


def _connect(seat: ProcessConfig) -> Any:
    """Returns a gloo process group that has all the processes of the slice."""
    host, port = seat.coordinator
    if ipaddress.ip_address(host).is_loopback:  # a TCPStore would ask the name server what 127.0.0.1 is called
        path = Path(tempfile.gettempdir(), f"tpunb-gloo-{seat.start_id}")
        store = dist.FileStore(str(path))
        store.set_timeout(_PATIENCE)
        group = _join(store, seat)
        group.barrier().wait()
        path.unlink(missing_ok=True)
        return group
    options = {}
    if seat.process_id == 0:  # left to itself, the store would listen on every interface
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        options["master_listen_fd"] = listener.detach()
    return _join(dist.TCPStore(host, port, seat.count, seat.process_id == 0, _PATIENCE, **options), seat)


class _Collectives:
    """Replacements for the collectives of `xla_model`, with the same signatures.

    All of them are built on `gather`, because speed does not matter in a simulation.
    """

    current: _Collectives

    def __init__(self, seat: ProcessConfig) -> None:
        self._group, self._rank, self._count = _connect(seat), seat.cpu_rank, seat.count
        _Collectives.current = self

    def __reduce__(self) -> tuple[Any, ...]:
        """FSDP keeps these methods in its modules. A copy of such a module uses those of the process that opens it."""
        return getattr, (_Collectives, "current")

    def _members(self, groups: Groups) -> list[int]:
        """Returns the ranks in this rank's group, or all ranks if there are no groups."""
        return next(group for group in groups if self._rank in group) if groups else list(range(self._count))

    def gather(self, tensor: Any, groups: Groups = None) -> list[Any]:
        """Returns a CPU copy of the tensor from each rank in this rank's group. Every rank must call it."""
        ours = tensor.detach().cpu().contiguous()
        data = ours.reshape(-1).view(torch.uint8)
        parts = [torch.empty_like(data) for _ in range(self._count)]
        self._group.allgather([parts], [data]).wait()
        return [parts[member].view(ours.dtype).reshape(ours.shape) for member in self._members(groups)]

    def _reduce(self, kind: str, tensor: Any, scale: float, groups: Groups) -> Any:
        total = _REDUCTIONS[kind](torch.stack(self.gather(tensor, groups)), dim=0)
        return (total if scale == 1 else total * scale).to(tensor.dtype)

    def all_reduce(
        self, reduce_type: str, inputs: Any, scale: float = 1.0, groups: Groups = None, pin_layout: bool = True
    ) -> Any:
        if isinstance(inputs, torch.Tensor):
            return self._reduce(reduce_type, inputs, scale, groups).to(inputs.device)
        with torch.no_grad():
            for tensor, value in zip(inputs, xm._maybe_convert_to_cpu([tensor.detach() for tensor in inputs])):
                tensor.copy_(self._reduce(reduce_type, value, scale, groups))
        return inputs

    def all_gather(
        self, value: Any, dim: int = 0, groups: Groups = None, output: Any = None, *_: Any, **__: Any
    ) -> Any:
        return _each(
            lambda tensor: torch.cat([torch.atleast_1d(p) for p in self.gather(tensor, groups)], dim), value, output
        )

    def reduce_scatter(
        self, reduce_type: str, input: Any, scale: float, scatter_dim: int, shard_count: int,
        groups: Groups = None, output: Any = None, *_: Any, **__: Any,
    ) -> Any:  # fmt: skip
        place = self._members(groups).index(self._rank)
        return _each(
            lambda t: self._reduce(reduce_type, t, scale, groups).chunk(shard_count, scatter_dim)[place], input, output
        )

    def all_to_all(
        self,
        value: Any,
        split_dimension: int,
        concat_dimension: int,
        split_count: int,
        groups: Groups = None,
        pin_layout: bool = True,
    ) -> Any:
        place = self._members(groups).index(self._rank)
        parts = [part.chunk(split_count, split_dimension)[place] for part in self.gather(value, groups)]
        return torch.cat(parts, concat_dimension).to(value.device)

    def collective_permute(self, value: Any, pairs: list[list[int]]) -> Any:
        parts = self.gather(value)
        return next((parts[source] for source, target in pairs if target == self._rank), parts[0] * 0).to(value.device)


def _each(compute: Callable[[Any], Any], value: Any, output: Any) -> Any:
    """Applies `compute` to a tensor, or to each tensor of a list. Results are copied into `output` if it is given."""
    if not isinstance(value, torch.Tensor):
        return [_each(compute, tensor, out) for tensor, out in zip(value, output or [None] * len(value))]
    result = compute(value).to(value.device)
    return result if output is None else output.copy_(result)


def _refuse(name: str, instead: str, *_: Any, **__: Any) -> None:
    raise TpunbError(f"{name} would not cross processes on a simulated slice. Use {instead}.")


def _only_on_cpu(name: str, original: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps one of torch's collectives so that it refuses XLA tensors."""

    @functools.wraps(original)
    def checked(*args: Any, **kwargs: Any) -> Any:
        if any(getattr(leaf, "is_xla", False) for leaf in torch.utils._pytree.tree_leaves((args, kwargs))):
            _refuse(f"{name} of XLA tensors", "xla_model's collectives, or CPU copies")
        return original(*args, **kwargs)

    return checked


def _guard_minibatches(send: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `send_cpu_data_to_device` so that it refuses minibatch shardings, except that of `shard_batches`."""

    def checked(data: Any, device: Any, input_sharding: Any = None) -> Any:
        if getattr(input_sharding, "minibatch", False) and not hasattr(input_sharding, "is_widened"):
            _refuse("A minibatch sharding", "tpunb.shard_batches")
        return send(data, device, input_sharding)

    return checked


def stand_in(seat: ProcessConfig) -> str:
    """Sets up the CPU devices, and replaces torch_xla's collectives and its answers about ranks.

    It must be called before the runtime starts. It returns a note for the connection's banner.
    """
    os.environ["CPU_NUM_DEVICES"] = str(1 if seat.per_chip else seat.type.devices_per_host)
    if seat.count == 1:
        return ""
    hooks.XLA_GLOO.require(functools.partial(_replace_collectives, seat, _Collectives(seat)))
    if seat.per_chip:
        return "Here torch_xla's collectives go over gloo, on CPU copies."
    return (
        "Here an SPMD mesh covers one host's devices. Each host computes the whole batch, which is gathered over gloo."
    )


def _replace_collectives(seat: ProcessConfig, collectives: _Collectives, patches: Patches) -> None:
    per_host = seat.type.devices_per_host if seat.per_chip else 1
    answers = {"process_index": seat.cpu_rank, "process_count": seat.count, "host_index": seat.cpu_rank // per_host}
    functional = torch.distributed._functional_collectives
    for module, names in (
        (dist, _OF_TORCH),
        (functional, ("all_reduce", "all_gather_tensor", "reduce_scatter_tensor")),
    ):
        for name in names:
            patches.replace(module, name, _only_on_cpu(f"{module.__name__}.{name}", getattr(module, name)))
    if seat.per_chip:
        answers |= {"world_size": seat.count, "global_device_count": seat.count, "global_ordinal": seat.cpu_rank}
        answers |= {"local_ordinal": seat.local, "local_process_count": per_host, "local_device_count": per_host}
        patches.add(xm, "get_local_ordinal", lambda *_: seat.local)
        for name in _REPLACED:
            patches.replace(xm, name, getattr(collectives, name))
        for name in dir(torch_xla._XLAC):
            if name.removeprefix("_xla_").startswith(_NATIVE):
                refuse = functools.partial(_refuse, name, f"xla_model's {', '.join(_REPLACED)}")
                patches.replace(torch_xla._XLAC, name, refuse)
    else:
        world.copies, world.widen = seat.count, lambda tensor: torch.cat(collectives.gather(tensor))
        patches.replace(xm, "send_cpu_data_to_device", _guard_minibatches(xm.send_cpu_data_to_device))
    for name, value in answers.items():
        patches.add(xr, name, lambda value=value: value)
