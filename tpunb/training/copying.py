"""Copies a run's metrics to TensorBoard and to Weights & Biases. Rank 0 does it, so it goes on without the notebook."""

from __future__ import annotations

import contextlib
import importlib.util
import json
import os
import re
import subprocess
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from tpunb.files.places import describe_failed_write
from tpunb.model.errors import TpunbError
from tpunb.process.entry_points import WANDB_COPY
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


def _lack_of(name: str, flag: str) -> TpunbError:
    return TpunbError(f"{flag} needs {name} on host 0. Install it there, or connect with --pip {name}.")


@contextlib.contextmanager
def _to_tensorboard(directory: str, run_name: str) -> Iterator[Copy]:
    folder = re.sub(r"[/\0]|^\.+$", "_", run_name)
    try:
        library = importlib.import_module("tensorboardX")
    except ImportError:
        raise _lack_of("tensorboardX", "--tensorboard") from None
    try:
        writer = library.SummaryWriter(os.path.join(os.path.expanduser(directory), folder), flush_secs=10)
        writer.flush()  # only this shows whether a bucket can be written
    except Exception as error:  # a bucket's client has errors of its own
        raise TpunbError(describe_failed_write(directory, error)) from None
    own_writers.add(writer.file_writer.event_writer)

    def copy(step: int, when: float, values: dict[str, Any]) -> None:
        for name, value in values.items():
            (writer.add_text if isinstance(value, str) else writer.add_scalar)(name, value, step, when)

    with writer:
        yield copy


@contextlib.contextmanager
def _to_wandb(project: str, run_name: str, run_id: str) -> Iterator[Copy]:
    if importlib.util.find_spec("wandb") is None:
        raise _lack_of("wandb", "--wandb")
    env = {name: value for name, value in os.environ.items() if name != "WANDB_SERVICE"}
    command = WANDB_COPY.command(project, run_name, run_id, *filter(None, sys.path))
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0, env=env) as child:
        rows, answers = child.stdin, child.stdout
        assert rows and answers
        if (answer := answers.readline()) != b"\n":
            raise TpunbError(
                f"Host 0 can't start a run in the W&B project {project!r}: {answer.decode().strip() or 'W&B crashed.'} "
                "To log in, connect with --env WANDB_API_KEY=KEY; to do without, with --env WANDB_MODE=offline."
            )

        def copy(step: int, when: float, values: dict[str, Any]) -> None:
            line = json.dumps({**values, "step": step}).encode() + b"\n"
            while line:
                line = line[rows.write(line) :]

        try:
            yield copy
        finally:
            with contextlib.suppress(BrokenPipeError):  # it has ended, and the run has warned of that
                rows.write(b"\n")  # closing is not enough, as the script's forked children have the pipe too
