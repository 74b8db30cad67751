"""`Checkpoints`: when to save, and the checks round the backend's own format."""

from __future__ import annotations

import os
import time
import uuid
import weakref
from typing import Any

import numpy as np

from tpunb.arrays.values import digest
from tpunb.model.errors import TpunbError
from tpunb.model.hosts import name_ranks
from tpunb.runtime.context import require_runtime
from tpunb.training.collectives import Peers, tally

_VISIBLE_SECONDS = 3.0  # a network file system may show a new file late
_open: weakref.WeakSet[Checkpoints] = weakref.WeakSet()


def _fingerprint(part: Any) -> bytes | str:
    return digest(part) if isinstance(part, np.ndarray) and part.dtype != object else repr(part)


class Checkpoints:
    """Sharded, asynchronous and atomic checkpoints in a directory that all hosts share. All hosts make each call.

    `save` keeps every `every`-th step, and the last `keep` of those stay (all, with None).
    """

    def __init__(self, dir: str | os.PathLike[str], every: int = 1, keep: int | None = 3) -> None:
        self._runtime = require_runtime("Checkpoints()")
        for name, value in (("every", every), ("keep", 1 if keep is None else keep)):
            if not isinstance(value, int) or value < 1:
                raise TpunbError(f"Checkpoints' {name} must be a whole number from 1 up, not {value!r}.")
        path = os.fspath(dir)
        self.dir, self.every = path if "://" in path else os.path.abspath(os.path.expanduser(path)), every
        self._store = self._runtime.backend.checkpoint_store(self.dir)
        self._skipped: tuple[int, Any] | None = None
        self._save_next = False
        self._saved: int | None = None
        self._finish_saves()  # opening clears away whatever is half written
        key = (peers := Peers("Checkpoints")).broadcast(uuid.uuid4().hex)
        self._check_shared(f".tpunb-probe-{key}")
        self._store.open(keep, key, peers)
        _open.add(self)
        self._enlist()

    def _finish_saves(self) -> None:
        for other in list(_open):
            if other.dir == self.dir:
                other._store.wait()

    def _check_alike(self, step: int, state: Any) -> None:
        parts = self._store.saved_once(state) if len(self._runtime.hosts) > 1 else {}
        digests = frozenset((path, _fingerprint(part)) for path, part in parts.items())
        if len(answers := tally(f"Checkpoints.save({step})", digests)) > 1:
            (first, _), (second, rank), *_ = answers.items()
            raise TpunbError(
                f"state{min(first ^ second)[0]} differs between rank 0 and rank {rank}, and only one would be saved. "
                "Save tpunb.all_gather() of it, or make it an array that spans the hosts."
            )

    def _check_shared(self, name: str) -> None:
        directory, is_first = self._store.directory, self._runtime.rank == 0
        if is_first:
            try:
                directory.mkdir(parents=True, exist_ok=True)
                (directory / name).write_text("")
            except OSError as error:
                raise TpunbError(f"Can't write to {self.dir}: {error}. Choose another directory.") from None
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

    def _enlist(self) -> None:
        """Has the running cell tell it of step boundaries, and wait for its save before ending."""
        enlisted = self._runtime.own_thread("Checkpoints").checkpoints
        if self not in enlisted:
            enlisted.append(self)

    @property
    def steps(self) -> list[int]:
        """Those that are saved, or being saved."""
        return self._store.steps()

    def restore(self, state: Any) -> tuple[Any, int]:
        """The latest checkpoint, sharded as `state` is, and the step to go on from; with none, `(state, 0)`."""
        self._enlist()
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
        self._runtime.note(f"Restored step {latest:,} from {self.dir}.")
        return restored, latest + 1

    def save(self, step: int, state: Any, force: bool = False) -> bool:
        """Call it after every step, with the state that the step produced. Returns whether it began a save."""
        self._enlist()
        step, urgent = int(step), self._save_next
        if step == self._saved:
            return False
        if not (force or urgent or (step + 1) % self.every == 0):
            self._skipped = step, state
            return False
        if (latest := max(self.steps, default=-1)) >= step:
            raise TpunbError(
                f"Can't save step {step}: {self.dir} already has step {latest}. Go on from it, with "
                "`state, start = checkpoints.restore(state)`, or choose another directory."
            )
        if self._runtime.backend.is_lazy:
            tally(f"Checkpoints.save({step})", None)
            self._runtime.backend.flush()
        if recorder := self._runtime.recorder:  # a run that resumes from here must already have these reports
            recorder.flush()
            recorder.urgent = True
        self._check_alike(step, state)
        self._store.save(step, state)
        self._saved, self._skipped, self._save_next = step, None, False
        if urgent:
            self.wait()
            self._runtime.note(f"Saved step {step:,} after the preemption notice.")
        return True

    def wait(self) -> None:
        """Returns once the save in progress is complete. A cell also waits for that before it ends."""
        self._skipped = None
        self._store.wait()

    def at_boundary(self, preempted: bool) -> None:
        skipped, self._skipped = self._skipped, None  # held no longer, or it would double the state's memory
        if preempted:
            self._save_next = True
            if skipped and not self._runtime.backend.holds_donated(skipped[1]):
                self.save(*skipped)
