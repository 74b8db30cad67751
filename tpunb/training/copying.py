"""Copies a run's metrics to TensorBoard and to Weights & Biases. Rank 0 does it, so it goes on without the notebook."""

from __future__ import annotations

import contextlib
import importlib
import os
import re
import weakref
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from tpunb.files.places import describe_failed_write
from tpunb.model.errors import TpunbError
from tpunb.run_log.copies import Copies

Copy = Callable[[int, float, dict[str, Any]], None]  # takes a report's step, its time and its values
# Their numbers must not be taken for a script's, and recorded again.
own_writers: weakref.WeakSet[Any] = weakref.WeakSet()


@contextlib.contextmanager
def open_copies(copies: Copies) -> Iterator[Copy]:
    with contextlib.ExitStack() as stack:
        targets = []
        if copies.tensorboard:
            targets.append(stack.enter_context(_to_tensorboard(copies.tensorboard, copies.run_name)))
        if copies.wandb:
            targets.append(stack.enter_context(_to_wandb(copies.wandb, copies.run_name, copies.run_id)))

        def copy(step: int, when: float, values: dict[str, Any]) -> None:
            # Images and histograms, which are dicts, stay in the run's own log.
            plain = {name: value for name, value in values.items() if not isinstance(value, dict | None)}
            for target in targets if plain else ():
                target(step, when, plain)

        yield copy


def _library(name: str, flag: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise TpunbError(f"{flag} needs {name} on host 0. Install it there, or connect with --pip {name}.") from None


@contextlib.contextmanager
def _to_tensorboard(directory: str, run_name: str) -> Iterator[Copy]:
    folder = re.sub(r"[/\0]|^\.+$", "_", run_name)
    library = _library("tensorboardX", "--tensorboard")
    try:
        writer = library.SummaryWriter(os.path.join(os.path.expanduser(directory), folder), flush_secs=10)
        writer.flush()  # only this shows whether a bucket can be written
    except Exception as error:  # a bucket's client has errors of its own
        raise TpunbError(describe_failed_write(directory, error)) from None
    own_writers.add(writer)

    def copy(step: int, when: float, values: dict[str, Any]) -> None:
        for name, value in values.items():
            (writer.add_text if isinstance(value, str) else writer.add_scalar)(name, value, step, when)

    with writer:
        yield copy


@contextlib.contextmanager
def _to_wandb(project: str, run_name: str, run_id: str) -> Iterator[Copy]:
    wandb = _library("wandb", "--wandb")
    settings = wandb.Settings(console="off", silent=True, login_timeout=1)
    try:
        # A retry goes on with the same run, and a run that the user's code starts is left alone.
        run = wandb.init(
            project=project, name=run_name, id=run_id, resume="allow", reinit="create_new", settings=settings
        )
    except wandb.Error as error:
        raise TpunbError(
            f"Host 0 can't start a run in the W&B project {project!r}: {error} To log in, connect with "
            "--env WANDB_API_KEY=KEY; to do without, with --env WANDB_MODE=offline."
        ) from None
    own_writers.add(run)
    run.define_metric("*", step_metric="step")  # W&B's own step can never go back, as it does in a retry
    with run:
        yield lambda step, when, values: run.log({**values, "step": step})
