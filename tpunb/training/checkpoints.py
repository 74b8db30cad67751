"""`Checkpoints`: when to save, and the checks round the backend's own format."""

from __future__ import annotations

import os
import time
import uuid
import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np

from tpunb.arrays.values import digest
from tpunb.files.places import describe_failed_write
from tpunb.model.errors import TpunbError
from tpunb.model.hosts import name_ranks
from tpunb.runtime.context import require_runtime
from tpunb.training.exchanges import Peers, flush_together, tally

_VISIBLE_SECONDS = 3.0  # a network file system may show a new file late
_open: weakref.WeakSet[Checkpoints] = weakref.WeakSet()


def _fingerprint(part: Any) -> bytes | str:
    return digest(part) if isinstance(part, np.ndarray) and part.dtype != object else repr(part)


class Checkpoints:
    """Saves and restores sharded checkpoints. A save goes on in the background, and is either complete or absent.

    All hosts must make each call. JAX's checkpoints are plain Orbax ones, and torch's are distributed checkpoints.

    Args:
        dir: A directory that all hosts share, such as a `gs://` path.
        every: The number of steps from one checkpoint to the next.
        keep: How many of the latest checkpoints stay. With None, all do.

    Raises:
        TpunbError: The directory can't be written, or the hosts don't share it.

    Example:
        checkpoints = tpunb.Checkpoints("gs://bucket/run", every=500)
        state, start = checkpoints.restore(state)
        for step in tpunb.steps(start, 10_000):
            state = train_step(state, next(batches))
            checkpoints.save(step, state)
    """

    def __init__(self, dir: str | os.PathLike[str], every: int = 1, keep: int | None = 3) -> None:
        self._runtime = require_runtime("Checkpoints()")
        for name, value in (("every", every), ("keep", 1 if keep is None else keep)):
            if not isinstance(value, int) or value < 1:
                raise TpunbError(f"Checkpoints' {name} must be a whole number from 1 up, not {value!r}.")
        path = os.fspath(dir)
        self.dir = path.rstrip("/") if "://" in path else os.path.abspath(os.path.expanduser(path))
        self.every = every
        self._store = self._runtime.backend.training.checkpoint_store(self.dir)
        self._skipped: tuple[int, Any] | None = None
        self._save_next = False
        self._saved: int | None = None
        self._saved_identity: object = None  # stands for the state that was saved as that step
        self._finish_saves()  # opening clears away whatever is half written
        peers = Peers("Checkpoints")
        key = peers.broadcast(uuid.uuid4().hex)
        self._check_shared(f".tpunb-probe-{key}")
        self._store.open(keep, key, peers)
        _open.add(self)
        self._observe()

    def _finish_saves(self) -> None:
        for other in list(_open):
            if other.dir == self.dir:
                other._store.wait()

    def _identify(self, state: Any) -> object:
        """Something that is equal for two states only if they hold the same. It reads no array that spans hosts."""
        own_parts = {path: _fingerprint(part) for path, part in self._store.saved_once(state).items()}
        return own_parts, self._store.versions(state)

    def _check_alike(self, step: int, state: Any) -> None:
        """Raises if the ranks differ in a part of `state` of which only one rank's would be saved."""
        parts = self._store.saved_once(state)
        if len(self._runtime.hosts) == 1:
            return
        digests = frozenset((path, _fingerprint(part)) for path, part in parts.items())
        if len(answers := tally(f"Checkpoints.save({step})", digests)) > 1:
            (first, _), (second, rank), *_ = answers.items()
            raise TpunbError(
                f"state{min(first ^ second)[0]} differs between rank 0 and rank {rank}, and only one would be saved. "
                "Save tpunb.all_gather() of it, or make it an array that spans the hosts."
            )

    def _check_shared(self, name: str) -> None:
        """Raises unless every rank can see a file of this name that rank 0 writes."""
        directory, is_first = self._store.directory, self._runtime.rank == 0
        if is_first:
            try:
                directory.mkdir(parents=True, exist_ok=True)
                (directory / name).write_text("")
            except Exception as error:  # a bucket's client has errors of its own
                raise TpunbError(describe_failed_write(self.dir, error)) from None
        try:
            tally("Checkpoints()", None)
            probe = directory / name
            deadline = time.monotonic() + _VISIBLE_SECONDS
            while not (seen := probe.exists()) and time.monotonic() < deadline:
                time.sleep(0.1)
            answers = tally("Checkpoints()", seen)
        finally:
            if is_first:
                (directory / name).unlink()
        if False in answers:
            raise TpunbError(
                f"The hosts don't share their checkpoint directory: {name_ranks([answers[False]])} can't see a "
                "file that the first wrote there, so each would save only its own shards. Use a gs:// path or a "
                "shared file system."
            )

    def _observe(self) -> None:
        """Has the running request tell this of its steps and of its end."""
        observers = self._runtime.own_thread("Checkpoints").observers
        if _Observer(self) not in observers:
            observers.append(_Observer(self))

    @property
    def steps(self) -> list[int]:
        """The steps that are saved, or are being saved."""
        return self._store.steps()

    def restore(self, state: Any) -> tuple[Any, int]:
        """Reads the latest checkpoint, if there is one.

        Args:
            state: A state of the same structure. The restored arrays get its shardings and its dtypes.

        Returns:
            The restored state and the step to go on from. If there is no checkpoint, they are `state` and 0.

        Raises:
            TpunbError: The checkpoint doesn't have the structure or the shapes of `state`.

        Example:
            state, start = checkpoints.restore(state)
        """
        self._observe()
        self._finish_saves()
        tally("Checkpoints.restore()", None)  # so that no host looks while another is still saving
        self._store.reload()
        latest = max(self.steps, default=None)
        if len(answers := tally("Checkpoints.restore()", latest)) > 1:
            raise TpunbError(
                f"The hosts see different latest steps in {self.dir}: {list(answers)}. Run the cell again."
            )
        if latest is None:
            return state, 0
        restored = self._store.restore(latest, state)
        self._runtime.adopt(restored)
        self._runtime.note(f"Restored step {latest:,} from {self.dir}.")
        return restored, latest + 1

    def save(self, step: int, state: Any, force: bool = False) -> bool:
        """Saves the state if a checkpoint is due.

        Call it after every step, so that it can also save before a preemption.

        Args:
            step: The step that has just ended.
            state: The state that the step produced: a pytree of arrays, numbers and text, or a model or an optimizer.
            force: Whether to save even if no checkpoint is due.

        Returns:
            Whether it began a save.

        Raises:
            TpunbError: The directory has this step or a later one, or a part of `state` can't be saved or differs
                between the hosts. Giving the step and the state that were just saved is no error, and saves nothing.

        Example:
            checkpoints.save(step, state)
        """
        self._observe()
        step, urgent = int(step), self._save_next
        if step == self._saved:
            if force and self._identify(state) != self._saved_identity:
                raise TpunbError(
                    f"Can't save step {step} again: {self.dir} already has it, with another state. A checkpoint is "
                    "never overwritten. Save this state as a later step, or in another directory."
                )
            return False
        if not (force or urgent or (step + 1) % self.every == 0):
            self._skipped = step, state
            return False
        if (latest := max(self.steps, default=-1)) >= step:
            raise TpunbError(
                f"Can't save step {step}: {self.dir} already has step {latest}. Go on from it, with "
                "`state, start = checkpoints.restore(state)`, or choose another directory."
            )
        flush_together(f"Checkpoints.save({step})")
        if recorder := self._runtime.recorder:  # a run that resumes from here must already have these reports
            recorder.flush()
            recorder.urgent = True
        self._runtime.check_same(f"tpunb.Checkpoints.save({step})", "state", state)
        self._check_alike(step, state)
        self._store.save(step, state)
        self._saved_identity = self._identify(state)
        self._saved, self._skipped, self._save_next = step, None, False
        if urgent:
            self.wait()
            self._runtime.note(f"Saved step {step:,} after the preemption notice.")
        return True

    def wait(self) -> None:
        """Waits until the save in progress is complete. A cell also waits for that before it ends.

        Example:
            checkpoints.wait()
        """
        self._skipped = None
        self._store.wait()

    def _at_boundary(self, preempted: bool) -> None:
        """After a preemption notice, saves the step that was skipped, or else the next."""
        skipped, self._skipped = self._skipped, None  # held no longer, or it would double the state's memory
        if preempted:
            self._save_next = True
            if skipped and not self._runtime.backend.holds_donated(skipped[1]):
                self.save(*skipped)


@dataclass(frozen=True)
class _Observer:
    """The `StepObserver` of some checkpoints."""

    checkpoints: Checkpoints

    def at_boundary(self, preempted: bool) -> None:
        self.checkpoints._at_boundary(preempted)

    def at_request_end(self) -> None:
        self.checkpoints.wait()
