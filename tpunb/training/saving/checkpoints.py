"""`Checkpoints`: when to save, and the checks round the backend's own format."""

from __future__ import annotations

import os
import time
import uuid
import weakref
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tpunb.arrays.values import digest
from tpunb.files.places import describe_failed_write
from tpunb.model.errors import TpunbError
from tpunb.model.hosts import name_ranks
from tpunb.model.units import list_some
from tpunb.protection.states import copies_of
from tpunb.runtime.context import require_runtime
from tpunb.training.exchanges import Peers, flush_together, tally
from tpunb.training.saving import nan_pause
from tpunb.training.saving.replacement import Replacement
from tpunb.transport.vault import Version

_VISIBLE_SECONDS = 3.0  # a network file system may show a new file late
_open: weakref.WeakSet[Checkpoints] = weakref.WeakSet()


def _fingerprint(part: Any) -> bytes | str:
    return digest(part) if isinstance(part, np.ndarray) and part.dtype != object else repr(part)


def _list_steps(steps: Collection[int]) -> str:
    return list_some([str(step) for step in sorted(steps, reverse=True)], 6) or "none"


class _Given(NamedTuple):
    """The ids of a state and of its parts, by which the user's variables are found. It keeps nothing alive."""

    whole: int
    parts: dict[Any, int]
    is_tuple: bool

    @classmethod
    def of(cls, state: Any) -> _Given:
        parts = state if type(state) is dict else dict(enumerate(state)) if type(state) in (tuple, list) else {}
        return cls(id(state), {key: id(part) for key, part in parts.items()}, type(state) is tuple)


def in_use(variables: Iterable[Any]) -> list[Checkpoints]:
    """Those that the present run has used, or that are variables: one for each directory, in one order on all ranks.

    Any other may only be waiting for the garbage collector, which comes at another time on each rank.
    """
    ids = set(map(id, variables))
    used = (one for one in _open if id(one) in ids or one._runtime.recorder in one._runs)
    return [one for _, one in sorted({one.dir: one for one in used}.items())]


class Checkpoints:
    """Saves and restores sharded checkpoints. A save goes on in the background, and is either complete or absent.

    All hosts must make each call. JAX's checkpoints are plain Orbax ones, and torch's are distributed checkpoints.

    Args:
        dir: A directory that all hosts share, such as a `gs://` path.
        every: The number of steps from one checkpoint to the next.
        keep: How many of the latest checkpoints stay. With None, all do.
        memory_every: The number of steps from one copy in the hosts' memory to the next. Such a copy costs far less
            than a checkpoint, and outlives a crash or a restart, but not the loss of a machine.

    Raises:
        TpunbError: The directory can't be written, or the hosts don't share it.

    Example:
        checkpoints = tpunb.Checkpoints("gs://bucket/run", every=500, memory_every=10)
        state, start = checkpoints.restore(state)
        for step in tpunb.steps(start, 10_000):
            state = train_step(state, next(batches))
            checkpoints.save(step, state)
    """

    def __init__(
        self, dir: str | os.PathLike[str], every: int = 1, keep: int | None = 3, memory_every: int | None = None
    ) -> None:
        self._runtime = require_runtime("Checkpoints()")
        for name, value in (("every", every), ("keep", keep), ("memory_every", memory_every)):
            if (value is not None or name == "every") and (not isinstance(value, int) or value < 1):
                raise TpunbError(f"Checkpoints' {name} must be a whole number from 1 up, not {value!r}.")
        path = os.fspath(dir)
        self.dir = path.rstrip("/") if "://" in path else os.path.abspath(os.path.expanduser(path))
        self.every, self.memory_every = every, memory_every
        self._copies = copies_of(self._runtime, self.dir)
        self._has_warned_of_copies = False
        self._paths: list[str] | None = None
        self._given = _Given.of(None)
        self._store = self._runtime.backend.training.checkpoint_store(self.dir)
        self._skipped: tuple[int, Any] | None = None
        self._save_next = False
        self._saved: int | None = None
        self._saved_identity: object = None  # stands for the state that was saved as that step
        self._finish_saves()  # opening clears away whatever is half written
        peers = Peers("Checkpoints")
        key = peers.broadcast(uuid.uuid4().hex)
        is_new = peers.broadcast("://" not in self.dir and not self._store.directory.exists())
        self._check_shared(f".tpunb-probe-{key}")
        self._store.open(keep, key, peers)
        self._copies.drop_if_outlived(peers, is_new, self.steps)
        self._runs: weakref.WeakSet[object] = weakref.WeakSet()  # the recorders of those that have used it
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

    def _is_like_saved(self, value: Any) -> bool:
        """Whether `value` has the arrays of the state that was last given to `save`, by their paths."""
        return bool(self._paths) and [path for path, _ in self._runtime.backend.arrays.leaves(value)] == self._paths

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
        if recorder := self._runtime.recorder:
            self._runs.add(recorder)

    @property
    def steps(self) -> list[int]:
        """The steps that are saved, or are being saved."""
        return self._store.steps()

    def restore(self, state: Any, step: int | None = None) -> tuple[Any, int]:
        """Reads the newest whole copy, from the hosts' memory or from the disk, if there is one.

        If the devices have no room for both states, the given one moves to the hosts' memory first.

        Args:
            state: A state of the same structure. The restored arrays get its shardings, layouts and dtypes, and a
                Python number in it takes the saved value as it is. A `jax.Ref` in it is filled in place.
            step: The step to read, in place of the newest.

        Returns:
            The restored state and the step to go on from. If there is no checkpoint, they are `state` and 0.

        Raises:
            TpunbError: The checkpoint doesn't have the structure or the shapes of `state`, or there is no such step.
                Or a dtype of `state` can't hold a saved value. A float may be rounded, and nothing else may change.

        Example:
            state, start = checkpoints.restore(state)
        """
        self._observe()
        self._finish_saves()
        peers = Peers("Checkpoints.restore()")
        # This is a vote, so no host looks at the disk while another is still saving.
        in_memory = {version.step or 0: version for version in self._copies.versions(peers)}
        self._store.reload()
        chosen = max([*self.steps, *in_memory], default=None) if step is None else step
        if len(answers := peers.tally((chosen, chosen in self.steps))) > 1:
            steps = [one for one, _ in answers]
            raise TpunbError(f"The hosts see different latest steps in {self.dir}: {steps}. Run the cell again.")
        follower = self._runtime.own_recorder and self._runtime.follower
        if chosen is None:
            if follower:
                follower.note_restore(state, is_found=False)
            if self.memory_every and self._runtime.recorder and self._runtime.recorder.is_retry:
                self._runtime.note(f"There is no copy in memory, and no checkpoint in {self.dir}. Starting afresh.")
            return state, 0
        if chosen not in in_memory and chosen not in self.steps:
            raise TpunbError(
                f"There is no step {step!r} to restore. The hosts' memory has {_list_steps(in_memory)}, and {self.dir} "
                f"has {_list_steps(self.steps)}."
            )
        self._skipped = None
        with Replacement(self._runtime) as replacement:
            replacement.make_way_for_twin(state)
            if chosen in in_memory:
                restored = self._restore_from_memory(in_memory[chosen], state)
            else:
                restored = self._store.restore(chosen, state)
        if chosen in in_memory:
            source = "the hosts' memory."
            if in_memory[chosen].has_nan:
                clean = [number for number, version in in_memory.items() if not version.has_nan]
                source += " It has NaNs." + (f" restore(state, step={max(clean)}) takes one without." if clean else "")
        else:
            source = f"{self.dir}."
            if self.memory_every and not in_memory:
                source = f"the disk, in {source} There is no copy in memory, as after the loss of a node."
        self._copies.restored = chosen
        if recorder := self._runtime.own_recorder:
            recorder.numbering.note_restored((self.dir, int(chosen)))
        self._runtime.adopt(restored)
        self._runtime.note(f"Restored step {chosen:,} from {source}")
        if follower:
            follower.note_restore(restored, is_found=True)
        return restored, int(chosen) + 1

    def _restore_from_memory(self, version: Version, like: Any) -> Any:
        parts = self._copies.read(version)
        try:
            return self._store.from_parts(parts, like)
        except ValueError as error:
            raise TpunbError(
                f"Step {version.step} in the hosts' memory doesn't match the state that was given: {error}. Give a "
                "state of the structure and shapes that were saved, or choose another directory."
            ) from None

    def _copy_to_memory(self, step: int, state: Any) -> None:
        what = f"Checkpoints.save({step})"
        flush_together(what)
        # A run that resumes from here must already have this step's reports. The copy's own thread waits for them.
        flush_reports = None
        if recorder := self._runtime.recorder:
            recorder.urgent, flush_reports = True, recorder.flush
            if self._runtime.backend.lazy:  # under which only this thread may
                recorder.flush()
                flush_reports = None
        self._runtime.check_same(f"tpunb.{what}", "state", state)
        self._copies.has_disk |= any(saved != self._saved for saved in self.steps)  # the latest may be unfinished
        problem = self._copies.save(step, self._store.to_parts(state), Peers(what), flush_reports)
        if problem and not self._has_warned_of_copies:
            self._has_warned_of_copies = True
            self._runtime.note(f"A copy in memory was not made at step {step:,}, as {problem}. Earlier ones are kept.")

    def save(self, step: int, state: Any, force: bool = False) -> bool:
        """Saves the state if a checkpoint is due.

        Call it after every step, so that it can also save before a preemption.

        Args:
            step: The step that has just ended.
            state: The state that the step produced: a pytree of arrays, numbers and text, or a model or an optimizer.
            force: Whether to save even if no checkpoint is due.

        Returns:
            Whether it began a save to the disk.

        Raises:
            TpunbError: The directory has this step or a later one, or a part of `state` can't be saved or differs
                between the hosts. Giving the step and the state that were just saved is no error, and saves nothing.

        Example:
            checkpoints.save(step, state)
        """
        self._observe()
        step, urgent = int(step), self._save_next
        self._given = _Given.of(state)
        if self._paths is None:
            self._paths = [path for path, _ in self._runtime.backend.arrays.leaves(state)]
        if step == self._saved:
            if force and self._identify(state) != self._saved_identity:
                raise TpunbError(
                    f"Can't save step {step} again: {self.dir} already has it, with another state. A checkpoint is "
                    "never overwritten. Save this state as a later step, or in another directory."
                )
            return False
        is_copy_due = self.memory_every and (step + 1) % self.memory_every == 0
        is_due = force or urgent or (step + 1) % self.every == 0
        if (is_due or is_copy_due) and not force and nan_pause.is_coming(self._runtime):
            return False  # this state would push out one without NaNs
        if (is_due or is_copy_due) and (recorder := self._runtime.own_recorder):
            recorder.numbering.note_saved((self.dir, step))
        if not is_due:
            if is_copy_due:
                self._copy_to_memory(step, state)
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
        if is_copy_due:  # which is whole long before the checkpoint is
            self._copy_to_memory(step, state)
        self._store.save(step, state)
        self._copies.has_disk |= self._saved is not None  # which that call has waited for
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
        self._copies.wait()
        self._store.wait()
        self._copies.has_disk |= self._saved is not None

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
