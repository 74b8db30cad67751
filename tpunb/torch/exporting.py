"""`export`."""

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
from tpunb.model.errors import TpunbError
from tpunb.torch.sharding import WRAPPERS
from tpunb.training.collectives import Peers, tally


def _aliases(model: Any) -> Iterator[tuple[str, str]]:
    """FSDP v1 drops the further names of a tied weight."""
    names = {id(module): plain_name(f"{name}.").lstrip(".") for name, module in model.named_modules()}
    for module in model.modules():
        shared = (*vars(module).get("shared_full_param_infos", ()), *vars(module).get("_shared_param_infos", ()))
        for *_, owner, name, first_owner, first_name in shared:
            yield names[id(owner)] + name, names[id(first_owner)] + first_name


def _consolidate(model: Any) -> dict[str, Any]:
    """On rank 0. One tensor at a time is whole on the devices."""
    parts: list[dict[str, Any]] = [{} for _ in range(world.count)]
    for name, tensor in model.state_dict().items():
        is_shard = "_fsdp_shard" in name
        whole = (xm.all_gather(tensor) if is_shard else tensor).cpu()
        for part, piece in zip(parts, whole.chunk(world.count) if is_shard else [whole]) if world.rank == 0 else ():
            part[name] = piece
    if world.rank:
        return {}
    weights = {
        name: t.clone() for name, t in consolidate_sharded_state_dicts(parts, model.get_shard_metadata()).items()
    }
    return weights | {alias: weights[name] for alias, name in _aliases(model)}


def _gather(model: Any) -> dict[str, Any]:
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
    directory.mkdir(parents=True, exist_ok=True)
    if hasattr(inner, "save_pretrained"):
        inner.save_pretrained(directory, state_dict=weights)
    else:
        torch.save(weights, directory / "model.pt")
    if tokenizer is not None:
        tokenizer.save_pretrained(directory)


def export(model: Any, path: str | os.PathLike[str], tokenizer: Any = None) -> str:
    """Has rank 0 write the whole weights, under their original names, into the directory `path`. All ranks call it.

    A Transformers model is written for `from_pretrained`, and any other as a state dict, `model.pt`.
    """
    peers, url, inner, failure = Peers("torch.export()"), os.path.expanduser(path), model, None
    tally("torch.export()", None)
    torch_xla.sync(wait=True)
    weights = _consolidate(model) if isinstance(model, XlaFullyShardedDataParallel) else _gather(model)
    while isinstance(inner, WRAPPERS) or type(inner).__name__ == "XlaFlattenParamsWrapper":
        inner = inner.module
    try:
        if world.rank == 0 and "://" in url:
            with tempfile.TemporaryDirectory() as directory:
                _write(inner, weights, Path(directory), tokenizer)
                fsspec.core.url_to_fs(url)[0].put(directory + "/", url, recursive=True)
        elif world.rank == 0:
            _write(inner, weights, Path(url), tokenizer)
    except OSError as error:
        failure = str(error)
    if failure := peers.broadcast(failure):
        raise TpunbError(f"Can't write to {url}: {failure}. The model is untouched; choose another directory.")
    return url
