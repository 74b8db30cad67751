"""Writes a model's whole weights to one directory, however the model is sharded."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import fsspec
import torch
import torch_xla
import torch_xla.core.xla_model as xm
from torch_xla.distributed.fsdp import XlaFullyShardedDataParallel
from torch_xla.distributed.fsdp.state_dict_utils import consolidate_sharded_state_dicts

from tpunb.backends.torch_xla.tensors import plain_name
from tpunb.backends.torch_xla.world import world
from tpunb.files.places import describe_failed_write
from tpunb.model.errors import TpunbError
from tpunb.torch.sharding import WRAPPERS
from tpunb.training.exchanges import Peers, tally


def _aliases(model: Any) -> Iterator[tuple[str, str]]:
    """Yields each further name of a tied weight together with its first name. FSDP v1 keeps only the first."""
    names = {id(module): plain_name(f"{name}.").lstrip(".") for name, module in model.named_modules()}
    for module in model.modules():
        shared = (*vars(module).get("shared_full_param_infos", ()), *vars(module).get("_shared_param_infos", ()))
        for *_, owner, name, first_owner, first_name in shared:
            yield names[id(owner)] + name, names[id(first_owner)] + first_name


def _consolidate(model: Any) -> dict[str, Any]:
    """Returns the whole weights of an FSDP v1 model on rank 0, and an empty dict on the other ranks.

    All ranks must call it. Only one tensor at a time is whole on the devices.
    """
    parts: list[dict[str, Any]] = [{} for _ in range(world.count)]
    for name, tensor in model.state_dict().items():
        is_shard = "_fsdp_shard" in name
        whole = (xm.all_gather(tensor) if is_shard else tensor).cpu()
        if world.rank == 0:
            pieces = whole.chunk(world.count) if is_shard else [whole]
            for part, piece in zip(parts, pieces):
                part[name] = piece
    if world.rank:
        return {}
    weights = {
        name: t.clone() for name, t in consolidate_sharded_state_dicts(parts, model.get_shard_metadata()).items()
    }
    return weights | {alias: weights[name] for alias, name in _aliases(model)}


def _gather(model: Any) -> dict[str, Any]:
    """Returns the weights of a model that is not under FSDP v1, on the CPU and under their plain names.

    All ranks must call it, but only rank 0 gets tensors. The others keep just the sizes, to save memory.
    """
    copies: dict[int, Any] = {}
    weights = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if "_fsdp_shard" in name:
            raise TpunbError(f"{plain_name(name)} is split by an FSDP wrapper inside the model. Export that wrapper.")
        if id(tensor) not in copies:  # on all ranks, as it launches a gather
            copies[id(tensor)] = tensor.detach().cpu() if world.rank == 0 else tensor.detach().cpu().numel()
        weights[plain_name(name)] = copies[id(tensor)]
    return weights


def _write(inner: Any, weights: dict[str, Any], directory: Path, tokenizer: Any) -> None:
    """Writes the weights with `save_pretrained` if the unwrapped model `inner` has it, and otherwise as `model.pt`."""
    directory.mkdir(parents=True, exist_ok=True)
    if hasattr(inner, "save_pretrained"):
        inner.save_pretrained(directory, state_dict=weights)
    else:
        torch.save(weights, directory / "model.pt")
    if tokenizer is not None:
        tokenizer.save_pretrained(directory)


def export(model: Any, path: str | os.PathLike[str], tokenizer: Any = None) -> str:
    """Writes a model's whole weights, under their original names, into one directory.

    All ranks must call it, and rank 0 does the writing. A Transformers model is written in the form that
    `from_pretrained` reads. Any other model is written as a state dict, in `model.pt`.

    Args:
        model: The module to export. If it is under FSDP, give the outermost wrapper, which `tpunb.torch.fsdp` returns.
        path: A directory on the disk of rank 0's host, or a URL such as `gs://bucket/final`.
        tokenizer: A tokenizer or processor to save into the same directory, with its `save_pretrained`.

    Returns:
        The path as a string, with `~` expanded.

    Raises:
        TpunbError: when the directory can't be written, or when an FSDP v1 wrapper is inside `model` but not
            around it.

    Example:
        tpunb.torch.export(model, "gs://bucket/final", tokenizer)
    """
    peers = Peers("torch.export()")
    url = os.path.expanduser(path)
    tally("torch.export()", None)
    torch_xla.sync(wait=True)
    weights = _consolidate(model) if isinstance(model, XlaFullyShardedDataParallel) else _gather(model)
    inner = model
    while isinstance(inner, WRAPPERS) or type(inner).__name__ == "XlaFlattenParamsWrapper":
        inner = inner.module
    failure = None
    try:
        if world.rank == 0 and "://" in url:
            with tempfile.TemporaryDirectory() as directory:
                _write(inner, weights, Path(directory), tokenizer)
                fsspec.core.url_to_fs(url)[0].put(directory + "/", url, recursive=True)
        elif world.rank == 0:
            _write(inner, weights, Path(url), tokenizer)
    except Exception as error:  # a bucket's client has errors of its own
        failure = describe_failed_write(url, error)
    if failure := peers.broadcast(failure):
        raise TpunbError(f"{failure}\nThe model is untouched.")
    return url
