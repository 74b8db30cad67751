"""Wraps a model in the version of torch_xla's FSDP that suits the connection's mode."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch_xla
import torch_xla.distributed.spmd as xs
from torch.utils import _pytree as pytree
from torch_xla.distributed.fsdp import XlaFullyShardedDataParallel, checkpoint_module, wrap
from torch_xla.experimental.spmd_fully_sharded_data_parallel import SpmdFullyShardedDataParallel

from tpunb.arrays.values import digest
from tpunb.backends.torch_xla import tensors
from tpunb.backends.torch_xla.world import global_mesh, world
from tpunb.model.errors import TpunbError
from tpunb.training.exchanges import Peers, tally

WRAPPERS = (XlaFullyShardedDataParallel, SpmdFullyShardedDataParallel)
Layers = str | type | Iterable[str | type] | None


def start_alike(model: Any) -> None:
    """Gives every rank the weights and buffers of rank 0. Only the tensors that differ are sent."""
    peers = Peers("torch.fsdp()")
    named = [(name, t) for name, t in itertools.chain(model.named_parameters(), model.named_buffers()) if not t.is_meta]
    # Under SPMD, a tensor that is already sharded is one global value, so it can't differ between ranks.
    named = [
        (name, t) for name, t in named if not (t.is_xla and "devices=" in torch_xla._XLAC._get_xla_sharding_spec(t))
    ]
    structure = tuple((name, tuple(t.shape), str(t.dtype)) for name, t in named)
    if len(tally("torch.fsdp()", structure)) > 1:
        raise TpunbError("The ranks have built different models. Build one of the same shapes and types on all.")
    versions = tally("torch.fsdp()", tuple(digest(tensors.to_numpy(tensor)) for _, tensor in named))
    with torch.no_grad():
        for (_, tensor), digests in zip(named, zip(*versions)):
            if len(set(digests)) > 1:
                tensor.copy_(peers.broadcast(tensor.detach().cpu()))


def tied_weights(model: Any) -> list[list[tuple[Any, str]]]:
    """Returns one group per shared parameter. A group lists each module that has it, with its name there."""
    places: dict[int, list[tuple[Any, str]]] = {}
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            places.setdefault(id(parameter), []).append((module, name))
    return [group for group in places.values() if len(group) > 1]


def _layer_classes(model: Any, layers: Layers) -> set[type]:
    """Returns the classes in the model that match `layers`, or by default the model's `_no_split_modules`."""
    present = {type(module) for module in model.modules()}
    if isinstance(layers, str | type):
        wanted = [layers]
    else:
        wanted = list(layers or getattr(model, "_no_split_modules", None) or ())

    def matches(kind: type, layer: str | type) -> bool:
        return kind.__name__ == layer or (isinstance(layer, type) and issubclass(kind, layer))

    found = {layer: {kind for kind in present if matches(kind, layer)} for layer in wanted}
    missing = [layer for layer, kinds in found.items() if not kinds]
    if layers and missing:
        names = ", ".join(sorted(kind.__name__ for kind in present))
        missing_name = getattr(missing[0], "__name__", missing[0])
        raise TpunbError(f"The model has no layer of class {missing_name!r}. It has {names}.")
    return set().union(*found.values())


def _policy(model: Any, layers: Layers, min_params: int | None) -> Callable[..., bool] | None:
    """Returns FSDP's `auto_wrap_policy` for these arguments, or None if only the whole model is to be wrapped."""
    if min_params is not None:
        if layers or min_params < 1:
            raise TpunbError("Wrap by class (layers=) or by a positive size (min_params=), not by both.")
        return functools.partial(wrap.size_based_auto_wrap_policy, min_num_params=min_params)
    classes = _layer_classes(model, layers)
    return functools.partial(wrap.transformer_auto_wrap_policy, transformer_layer_cls=classes) if classes else None


def _keeping_ties(policy: Callable[..., bool], ties: list[list[tuple[Any, str]]]) -> Callable[..., bool]:
    """Returns a policy like `policy` that never wraps only some of the modules that share a parameter.

    FSDP v1 can share a parameter only inside one wrapper.
    """

    def allows(module: Any, recurse: bool, unwrapped_params: int) -> bool:
        inside = set(module.modules())
        splits_a_tie = any(len({owner in inside for owner, _ in group}) > 1 for group in ties)
        allowed = policy(module=module, recurse=recurse, unwrapped_params=unwrapped_params)
        return allowed and (recurse or not splits_a_tie)

    return allows


def shard_output(output: Any, mesh: Any, data_axis: str | None = None) -> None:
    """Shards by rows the first non-scalar device tensor in a layer's output, unless it already has a sharding."""
    parts = list(output.values()) if hasattr(output, "keys") else output
    first = next((part for part in pytree.tree_leaves(parts) if tensors.is_on_device(part) and part.ndim), None)
    if first is not None and not torch_xla._XLAC._get_xla_sharding_spec(tensors.unwrap(first)):
        row_axes = (data_axis, "fsdp") if data_axis else "fsdp"
        xs.mark_sharding(first, mesh, (row_axes, *[None] * (first.ndim - 1)))


def _under_spmd(model: Any, options: dict[str, Any]) -> None:
    """Prepares for FSDP v2: moves tied weights to the device, and adds the mesh and `shard_output` to `options`."""
    for (module, name), *others in tied_weights(model):  # moving a module would give each place a copy of its own
        old = getattr(module, name)
        moved = old if old.is_xla else torch.nn.Parameter(old.detach().to("xla"), old.requires_grad)
        for owner, alias in ((module, name), *others):
            setattr(owner, alias, moved)
    options["mesh"] = options.get("mesh") or global_mesh()
    options.setdefault("shard_output", functools.partial(shard_output, data_axis=options.get("extra_data_axis")))


def fsdp(
    model: Any,
    layers: Layers = None,
    *,
    min_params: int | None = None,
    checkpoint: bool = False,
    compute_dtype: Any = None,
    **options: Any,
) -> Any:
    """Shards a model over all devices with torch_xla's FSDP: v2 under SPMD, and v1 under `--per-chip`.

    All ranks must call it. Create the optimizer afterwards, from the parameters of the result. Tied weights stay
    tied. Weights and buffers that differ from rank 0's are replaced by rank 0's; seed all ranks alike to skip that
    transfer. Under SPMD it uses the global mesh, and sets one along the axis `fsdp` if there is none.

    Args:
        model: The `torch.nn.Module` to shard. No part of it may be wrapped in FSDP already.
        layers: The class or classes, or their names, of the layers that each get a wrapper of their own. If neither
            this nor `min_params` is given, the model's `_no_split_modules` is used, if it has one.
        min_params: Gives a wrapper of its own to each part with at least this many parameters, instead of `layers`.
        checkpoint: Whether to recompute the wrapped layers in the backward pass, to save memory. This also turns off
            the model's `config.use_cache`, if it has one.
        compute_dtype: The type to compute in, such as `torch.bfloat16`. Under `--per-chip`, a model with 16-bit
            parameters is converted to float32, and computes in its original type unless this is given.
        **options: Further arguments for torch_xla's FSDP class. An `auto_wrap_policy` replaces `layers` and
            `min_params`.

    Returns:
        The wrapped model, to use in place of `model`.

    Raises:
        TpunbError: when `model` is not a module or is already wrapped; when the ranks have built different models;
            when one of `layers` is not in the model; when `min_params` is below 1 or is given with `layers`; when
            `checkpoint` is set and no layers are chosen; or when `options` has `sharding_groups`, `sharding_rank`
            or `sharding_world_size`.

    Example:
        model = tpunb.torch.fsdp(Net(), layers="Block", checkpoint=True)
        optimizer = torch.optim.AdamW(model.parameters())
    """
    if not isinstance(model, torch.nn.Module) or any(isinstance(module, WRAPPERS) for module in model.modules()):
        raise TpunbError(
            f"fsdp takes a module that isn't wrapped yet, not this {type(model).__name__}. Build a new one."
        )
    if odd := options.keys() & {"sharding_groups", "sharding_rank", "sharding_world_size"}:
        raise TpunbError(f"fsdp can't take {min(odd)}: checkpoints and export need weights split over all ranks.")
    policy = options.pop("auto_wrap_policy", None) or _policy(model, layers, min_params)
    if checkpoint and policy is None:
        raise TpunbError(
            "checkpoint=True recomputes the wrapped layers, and none is named. Give layers= or min_params=."
        )
    start_alike(model)
    wrapper = XlaFullyShardedDataParallel if world.per_chip else SpmdFullyShardedDataParallel
    if checkpoint:
        options.setdefault("auto_wrapper_callable", lambda layer, **given: wrapper(checkpoint_module(layer), **given))
        if hasattr(getattr(model, "config", None), "use_cache"):
            model.config.use_cache = False
    if world.per_chip:
        narrow = next((p.dtype for p in model.parameters() if p.dtype in (torch.bfloat16, torch.float16)), None)
        if narrow:  # v1 keeps its shards in float32
            model.float()
        if policy:
            policy = _keeping_ties(policy, tied_weights(model))
        return wrapper(model, auto_wrap_policy=policy, compute_dtype=compute_dtype or narrow, **options)
    _under_spmd(model, options)
    wrapped = wrapper(model, auto_wrap_policy=policy, **options)
    if compute_dtype not in (None, torch.float32):
        wrapped.forward = torch.autocast("xla", compute_dtype)(wrapped.forward)
    return wrapped
