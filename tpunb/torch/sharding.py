"""`fsdp`."""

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
from tpunb.training.collectives import Peers, tally

WRAPPERS = (XlaFullyShardedDataParallel, SpmdFullyShardedDataParallel)
Layers = str | type | Iterable[str | type] | None


def start_alike(model: Any) -> None:
    """Gives all ranks rank 0's weights and buffers. Only those that differ travel."""
    peers = Peers("torch.fsdp()")
    named = [(name, t) for name, t in itertools.chain(model.named_parameters(), model.named_buffers()) if not t.is_meta]
    # Under SPMD, what is already sharded is one value.
    named = [
        (name, t) for name, t in named if not (t.is_xla and "devices=" in torch_xla._XLAC._get_xla_sharding_spec(t))
    ]
    if len(tally("torch.fsdp()", tuple((name, tuple(t.shape), str(t.dtype)) for name, t in named))) > 1:
        raise TpunbError("The ranks have built different models. Build one of the same shapes and types on all.")
    versions = tally("torch.fsdp()", tuple(digest(tensors.to_numpy(tensor)) for _, tensor in named))
    with torch.no_grad():
        for (_, tensor), digests in zip(named, zip(*versions)):
            if len(set(digests)) > 1:
                tensor.copy_(peers.broadcast(tensor.detach().cpu()))


def tied_weights(model: Any) -> list[list[tuple[Any, str]]]:
    """For each parameter that has several places, the modules and their names for it."""
    places: dict[int, list[tuple[Any, str]]] = {}
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            places.setdefault(id(parameter), []).append((module, name))
    return [group for group in places.values() if len(group) > 1]


def _layer_classes(model: Any, layers: Layers) -> set[type]:
    present = {type(module) for module in model.modules()}
    wanted = (
        [layers] if isinstance(layers, str | type) else list(layers or getattr(model, "_no_split_modules", None) or ())
    )
    found = {
        layer: {
            kind for kind in present if kind.__name__ == layer or (isinstance(layer, type) and issubclass(kind, layer))
        }
        for layer in wanted
    }
    if layers and (missing := [layer for layer, kinds in found.items() if not kinds]):
        names = ", ".join(sorted(kind.__name__ for kind in present))
        raise TpunbError(
            f"The model has no layer of class {getattr(missing[0], '__name__', missing[0])!r}. It has {names}."
        )
    return set().union(*found.values())


def _policy(model: Any, layers: Layers, min_params: int | None) -> Callable[..., bool] | None:
    if min_params is not None:
        if layers or min_params < 1:
            raise TpunbError("Wrap by class (layers=) or by a positive size (min_params=), not by both.")
        return functools.partial(wrap.size_based_auto_wrap_policy, min_num_params=min_params)
    classes = _layer_classes(model, layers)
    return functools.partial(wrap.transformer_auto_wrap_policy, transformer_layer_cls=classes) if classes else None


def _keeping_ties(policy: Callable[..., bool], ties: list[list[tuple[Any, str]]]) -> Callable[..., bool]:
    """FSDP v1 can share a parameter only inside one wrapper."""

    def allows(module: Any, recurse: bool, unwrapped_params: int) -> bool:
        inside = set(module.modules())
        splits_a_tie = any(len({owner in inside for owner, _ in group}) > 1 for group in ties)
        return policy(module=module, recurse=recurse, unwrapped_params=unwrapped_params) and (
            recurse or not splits_a_tie
        )

    return allows


def shard_output(output: Any, mesh: Any, data_axis: str | None = None) -> None:
    """Splits the rows of the first tensor that has some, in a tensor, a tuple or a model's output."""
    parts = list(output.values()) if hasattr(output, "keys") else output
    first = next((part for part in pytree.tree_leaves(parts) if tensors.is_on_device(part) and part.ndim), None)
    if first is not None and not torch_xla._XLAC._get_xla_sharding_spec(tensors.unwrap(first)):
        xs.mark_sharding(first, mesh, ((data_axis, "fsdp") if data_axis else "fsdp", *[None] * (first.ndim - 1)))


def _under_spmd(model: Any, options: dict[str, Any]) -> None:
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
    """`model` under torch_xla's FSDP: v2 under SPMD, and v1 per chip. All ranks call it. Make the optimizer afterwards.

    Each of `layers` (classes or their names; by default the model's `_no_split_modules`), or each part with at
    least `min_params` parameters, is wrapped by itself, and with `checkpoint` is recomputed in the backward pass.
    `options` go to FSDP.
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
    wrapper = WRAPPERS[not world.per_chip]
    if checkpoint:
        options.setdefault("auto_wrapper_callable", lambda layer, **given: wrapper(checkpoint_module(layer), **given))
        if hasattr(getattr(model, "config", None), "use_cache"):
            model.config.use_cache = False
    if world.per_chip:
        narrow = next((p.dtype for p in model.parameters() if p.dtype in (torch.bfloat16, torch.float16)), None)
        if narrow:  # v1 keeps its shards in float32
            model.float()
        policy = policy and _keeping_ties(policy, tied_weights(model))
        return wrapper(model, auto_wrap_policy=policy, compute_dtype=compute_dtype or narrow, **options)
    _under_spmd(model, options)
    wrapped = wrapper(model, auto_wrap_policy=policy, **options)
    if compute_dtype not in (None, torch.float32):
        wrapped.forward = torch.autocast("xla", compute_dtype)(wrapped.forward)
    return wrapped
