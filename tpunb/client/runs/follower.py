"""Keeps a run's file and its history up to date, and asks the controller to pause, resume or stop the run."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tpunb.client.display import frontend
from tpunb.client.runs.log_copy import LogCopy
from tpunb.model.errors import LeaseLostError, TpunbError
from tpunb.process.background import start_thread
from tpunb.process.log import logger
from tpunb.protocol.pausing import PauseRun, Resume
from tpunb.protocol.runs import RUN_NEWS, ReadRunLog, RunLogPart, StopRun
from tpunb.run_log.entries import Header, encode_entry
from tpunb.run_log.history import History, entries, rows
from tpunb.run_log.snapshot import OUT_OF_REACH, Snapshot
from tpunb.views.runs.wording import describe_unfinished

if TYPE_CHECKING:  # opening a stored run doesn't need it
    from tpunb.client.session.session import Session

_SLOW_READ_BYTES = 50 * 2**20
_LOOK_SECONDS = 3.0  # without news, this is how soon a lost network is noticed, and its return
_OWN_PATIENCE, _USERS_PATIENCE, _LEAST_PATIENCE = 10.0, 40.0, 2.0


class Follower:
    """Any thread may use it. `history`, `state` and `snapshot` never wait for the network."""

    def __init__(self, path: Path, header: Header) -> None:
        self.name: str = header["name"]
        self.id: str = header["id"]
        self.file = LogCopy(path, header)
        self.session: Session | None = None  # set until the end of the log has been copied
        self.collect_job: Callable[[], None] | None = None  # only a job has it, until its end
        self.is_unattended = False  # no cell waits for it, so nobody would see it fail
        self.is_pause_asked = self.is_on_page = False
        self._history, self._read_to = History(header), 0
        self._last: Snapshot | None = None
        self._copying = threading.RLock()  # held through calls to the controller, and taken before the other
        self._reading = threading.Lock()  # guards the file and the history
        self._has_news = threading.Event()
        self._unsubscribe: Callable[[], None] | None = None
        self._owner: object = None
        self._cut_off: str | None = None  # why the last attempt to copy failed
        self._cut_off_at = 0.0

    # Copying the controller's log.

    def follow(self, session: Session, owner: object) -> None:
        """Copies the log whenever there is news. `owner` is kept alive for as long as that goes on."""
        has_news = threading.Event()

        def on_news(run_id: str) -> None:
            if run_id == self.id:
                has_news.set()

        def keep_up() -> None:
            while self._has_news is has_news:
                has_news.wait(_LOOK_SECONDS)
                has_news.clear()
                self.catch_up(quiet=True)

        with self._copying, self._reading:
            self._stop_following()
            self.file.forget_progress()
            self._history, self._read_to, self._last = History(self.file.header), 0, None  # it may have changed
            self.session, self._owner, self._has_news, self._cut_off = session, owner, has_news, None
            self._unsubscribe = session.topics.subscribe(RUN_NEWS, on_news)
        start_thread("run", keep_up)

    def _stop_following(self) -> None:
        if self._unsubscribe:
            self._unsubscribe()
        self.session = self._unsubscribe = self._owner = None
        had_news, self._has_news = self._has_news, threading.Event()
        had_news.set()

    def catch_up(self, quiet: bool = False) -> None:
        """Brings the file up to date. If that fails, the run is out of reach until a later attempt succeeds.

        `quiet` is for a thread that the user isn't waiting for.
        """
        with self._turn_to_copy(quiet):
            if (session := self.session) is None:
                with self._reading:
                    return self.file.append(b"")  # which saves what a full disk has refused
            self._cut_off_at = self._cut_off_at if self._cut_off else time.monotonic()
            left = self._cut_off_at + (_OWN_PATIENCE if quiet else _USERS_PATIENCE) - time.monotonic()

            def read(offset: int) -> RunLogPart:
                return session.remote.call(
                    ReadRunLog(self.id, offset), patience=max(round(left), _LEAST_PATIENCE), quiet=quiet
                )

            try:
                last = self.file.catch_up(read, self._reading)
            except (TpunbError, OSError) as error:
                if not self._cut_off:
                    logger.warning("Can't copy the log of the run %s: %s", self.name, error)
                self._cut_off = str(error)
                if isinstance(error, LeaseLostError):  # another notebook has the connection now
                    self._stop_following()
                return
            self._cut_off, self._history.unfinished_output = None, last.unfinished
            if last.is_last:
                self._finish(session)

    @contextlib.contextmanager
    def _turn_to_copy(self, quiet: bool) -> Iterator[None]:
        if not quiet and self._copying.acquire(timeout=_LOOK_SECONDS):
            self._copying.release()
        elif not quiet:
            frontend.write("stderr", f"Waiting for the cluster to send news of the run {self.name}.\n")
        with self._copying:
            yield

    def _finish(self, session: Session) -> None:
        if self.file.header.get("help") and not (self.history().timings or self._history.metrics):
            with self._reading:
                self.file.discard()
        collect, self.collect_job = self.collect_job, None
        self._stop_following()
        try:
            session.refresh()  # a retry has started new processes
            if collect:
                collect()
        except TpunbError as error:
            logger.warning("Can't finish following the run %s: %s", self.name, error)

    def leave(self, is_released: bool) -> None:
        """Takes the last copy before its session closes. If the slice is released, that is the run's end."""
        with self._turn_to_copy(quiet=False):
            self.catch_up()
            with self._reading:
                if self.session and is_released and not self._cut_off:
                    self.file.append(encode_entry({"type": "end", "time": time.time(), "state": "stopped"}))
                self._stop_following()

    # Reading what has arrived.

    def history(self) -> History:
        with self._reading:
            return self._read()

    def _read(self) -> History:
        if self.session and not self.file.is_as_copied():
            self._has_news.set()  # the next copy mends it
        elif self._history.end is None:
            noted_at = self._read_to + _SLOW_READ_BYTES
            for line in self.file.lines(self._read_to):
                if self._read_to < noted_at <= self._read_to + len(line):
                    frontend.write("stdout", f"Reading the long log of {self.name} …\n")
                self._read_to += len(line)
                self._history.add_line(line)
        return self._history

    def rows(self) -> tuple[list[dict[str, Any]], int]:
        """A row for each report, and the number of lines that can't be read."""
        damaged: list[bytes] = []
        with self._copying, self._reading:
            return rows(entries(self.file.lines(), damaged.append)), len(damaged)

    def state(self) -> str:
        with self._reading:
            return self._state()

    def _state(self) -> str:
        is_followed, loaded = self.session is not None, self._read()  # in this order, as the end may come between them
        if loaded.end:
            return loaded.end["state"]
        if not is_followed:
            return "unfinished"
        return OUT_OF_REACH if self._cut_off else "paused" if loaded.paused else "running"

    def snapshot(self) -> Snapshot:
        with self._reading:
            if self._last is None or self._last.end is None:  # nothing changes after the end
                state = self._state()
                self._last = Snapshot.of(self._history, state, can_pause=self.collect_job is None)
            return self._last

    def out_of_reach(self) -> TpunbError:
        if self._cut_off:
            return TpunbError(f"Lost track of {self.name} before it ended. {self._cut_off}")
        return TpunbError(describe_unfinished(self.file.header | {"name": self.name}))

    # Steering.

    def going_session(self, verb: str) -> Session:
        self.catch_up(quiet=threading.current_thread() is not threading.main_thread())
        state, session = self.state(), self.session
        if state in ("unfinished", OUT_OF_REACH):
            raise self.out_of_reach()
        if session is None or state not in ("running", "paused"):
            raise TpunbError(f"{self.name} can't be {verb}, as it has ended ({state}). %tpu_watch shows it.")
        return session

    def stop(self) -> None:
        if session := self.session:
            session.remote.call(StopRun(self.id))
        elif self.state() == "unfinished":
            raise self.out_of_reach()

    def pause(self) -> None:
        while self.ask_to_pause():  # a run that is restarting doesn't remember the wish
            time.sleep(0.05)

    def ask_to_pause(self) -> str | None:
        """Returns where the hosts are, if they have not paused within a second."""
        session, self.is_pause_asked = self.going_session("paused"), True
        return session.remote.call(PauseRun(self.id))

    def resume(self, in_background: bool = True) -> None:
        """With `in_background`, a run that a cell has waited for goes on without one."""
        self.going_session("resumed").remote.call(Resume(self.id, in_background))
        self.catch_up(quiet=True)  # or the pause that is over would seem to be a new one
        self.is_pause_asked = False
        self.is_unattended |= in_background
