"""A run, live or stored."""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tpunb.client.display import frontend
from tpunb.client.runs import attending, store
from tpunb.client.runs.live_dashboard import LiveDashboard
from tpunb.client.runs.log_copy import LogCopy
from tpunb.client.runs.source import RunSource
from tpunb.model import errors
from tpunb.model.errors import Interrupted, TpunbError, needs_extra
from tpunb.process.log import logger
from tpunb.protocol.outcomes import WHILE_PAUSED
from tpunb.protocol.pausing import FindPaused, PauseRun, Resume
from tpunb.protocol.runs import RUN_NEWS, ReadRunLog, RunLogPart, StopRun
from tpunb.provenance.record import Provenance
from tpunb.run_log import history
from tpunb.run_log.entries import DELAY, Header, encode_entry
from tpunb.run_log.per_step import per_step as rows_per_step
from tpunb.run_log.snapshot import Snapshot
from tpunb.run_log.summary import Summary
from tpunb.views.runs.comparison import ComparisonView
from tpunb.views.runs.dashboard import Dashboard
from tpunb.views.runs.wording import state_title

if TYPE_CHECKING:  # opening a stored run needs neither
    import pandas

    from tpunb.client.session.session import Session

_SLOW_READ_BYTES = 50 * 2**20


class Run:
    """A training run, with its metrics and its state.

    You get one from `tpu.train`, `tpu.run_script`, `tpunb.submit` or `tpunb.runs`, and don't create it yourself.
    Each run is stored in a file, which tpunb keeps up to date while the notebook is connected.

    Attributes:
        name: The name under which it is stored.

    Example:
        run = tpu.train(loop, background=True)
        run.wait()
        run.to_pandas().plot(x="step", y="loss")
    """

    def __init__(self, path: Path, header: Header, session: Session | None = None) -> None:
        self.name: str = header["name"]
        self._id: str = header["id"]
        self._file = LogCopy(path, header)
        self._history, self._read_to = history.History(header), 0
        self._lock = threading.RLock()  # the topics' thread copies the log too
        self._get_result: Callable[[], Any] | None = None
        self._on_end: Callable[[], None] | None = None
        self._session: Session | None = None  # set until the end of the log has been copied
        self._unsubscribe: Callable[[], None] | None = None
        self._cut_off: str | None = None  # why the last attempt to copy failed
        self._has_warned_of_disk = False
        self._pause_told_of: str | None = None
        self._delay_told_of: str | None = None
        if session:
            self._follow(session)

    @property
    def path(self) -> Path:
        """The run's file."""
        return self._file.path

    # Keeping the file up to date.

    def _follow(self, session: Session) -> None:
        """Copies the run's log from this session's controller, now and whenever there is news."""

        def on_news(run_id: str) -> None:
            if run_id == self._id:
                self._copy(quiet=True)

        with self._lock:
            self._stop_following()
            self._file.forget_progress()
            self._history, self._read_to = history.History(self._file.header), 0  # the file may have changed meanwhile
            self._session, self._cut_off = session, None
            self._unsubscribe = session.topics.subscribe(RUN_NEWS, on_news)

    def _stop_following(self) -> None:
        if self._unsubscribe:
            self._unsubscribe()
        self._session = self._unsubscribe = None

    def _copy(self, quiet: bool = False) -> None:
        """Brings the file up to date.

        If that fails, the run stays attached to its session, and the next call tries again.
        """
        with self._lock:
            if (session := self._session) is None:
                return self._file.append(b"")  # which saves what a full disk has refused

            def read(offset: int) -> RunLogPart:
                return session.remote.call(
                    ReadRunLog(self._id, offset), patience=2 if self._cut_off else 40, quiet=quiet
                )

            try:
                last = self._file.catch_up(read)
            except (TpunbError, OSError) as error:
                logger.warning("Can't copy the log of the run %s: %s", self.name, error)
                self._cut_off = str(error)
                return
            self._cut_off, self._history.unfinished_output = None, last.unfinished
            if last.is_last:
                self._stop_following()
                self._after_end(session)

    def _after_end(self, session: Session) -> None:
        if self._file.header.get("help") and not (self._read_file().timings or self._history.metrics):
            self._file.discard()
        try:
            session.refresh()  # a retry has started new processes
            if self._on_end:
                self._on_end()
        except TpunbError as error:
            logger.warning("Can't finish following the run %s: %s", self.name, error)

    def _leave(self, is_released: bool) -> None:
        """Takes the last copy before its session closes. If the slice is released, that is the run's end."""
        with self._lock:
            self._copy()
            if self._session and is_released and not self._cut_off:
                self._file.append(encode_entry({"type": "end", "time": time.time(), "state": "stopped"}))
            self._stop_following()

    def _warn_of_disk(self) -> None:
        if self._file.disk_error and not self._has_warned_of_disk:
            frontend.write(
                "stderr",
                f"Warning: can't write to {self.path}: {self._file.disk_error}. The rest of the run "
                f"{self.name} is only in this kernel's memory. Make room, and then read the run's .state or .metrics "
                "to have it saved.\n",
            )
        self._has_warned_of_disk = self._file.disk_error is not None

    def _load(self) -> history.History:
        with self._lock:
            self._copy()
            self._warn_of_disk()
            return self._read_file()

    def _read_file(self) -> history.History:
        with self._lock:
            if self._history.end is None:
                noted_at = self._read_to + _SLOW_READ_BYTES
                for line in self._file.lines(self._read_to):
                    if self._read_to < noted_at <= self._read_to + len(line):
                        frontend.write("stdout", f"Reading the long log of {self.name} …\n")
                    self._read_to += len(line)
                    for entry in history.entries([line]):
                        self._history.add(entry)
            return self._history

    def _tell_of_pause(self) -> None:
        """Says once that the run is paused. It asks nothing of the cluster, as it is called before every cell."""
        paused = self._read_file().paused
        if paused and paused is not self._pause_told_of:
            frontend.write("stderr", f"The run {self.name} has paused by itself. {paused}\n{WHILE_PAUSED}\n")
        self._pause_told_of = paused

    def _tell_of_delay(self) -> bool:
        """Says why a pause or a stop takes a while, if that is known."""
        earlier, delay = self._delay_told_of, self._load().warnings.get(DELAY)
        self._delay_told_of = delay
        if delay and delay is not earlier:
            frontend.write("stderr", f"{delay}\n")
        return bool(delay)

    def _state_of(self, loaded: history.History) -> str:
        if loaded.end:
            return loaded.end["state"]
        if self._session is None or self._cut_off:
            return "unfinished"
        return "paused" if loaded.paused else "running"

    def _snapshot(self) -> Snapshot:
        """Threads call it too, so it writes nothing into a cell's output."""
        with self._lock:
            self._copy(quiet=True)
            loaded = self._read_file()
            return Snapshot.of(loaded, self._state_of(loaded))

    def _source(self) -> RunSource:
        return RunSource(self, functools.partial(Run, self.path, self._history.header))

    def _summariser(self) -> Callable[[], Summary]:
        """What gives the run's row in a list. A stored run's file is only skimmed, and not before that is called."""
        if self._session or self._file.disk_error:
            return self._snapshot().summary
        return functools.partial(store.summary, self.path, self._history.header)

    # What users call.

    @property
    def state(self) -> str:
        """One of `running`, `paused`, `finished`, `stopped`, `interrupted` and `failed`.

        It is `unfinished` if the run has no known end, and this notebook is not connected to it.
        """
        with self._lock:
            return self._state_of(self._load())

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """A dict for each report of each rank, by step.

        It has the reported keys, and `step`, `host`, `rank` and `time`.
        """
        with self._lock:
            self._copy()
            self._warn_of_disk()
            return history.rows(history.entries(self._file.lines()))

    @property
    def result(self) -> Any:
        """What the training function returned on host 0, or Ray's `Result` for a job. Reading it waits for the end."""
        self.wait()
        if self._get_result is None:
            raise TpunbError(f"{self.name} has no result here. Only the Run from tpu.train or tpunb.submit has one.")
        return self._get_result()

    @property
    def provenance(self) -> Provenance:
        """What the run was. A part that it has no record of is None.

        It has the texts `command` and `slice`; the dicts `flags`, `options` (tpunb's own flags), `variables`, `source`,
        `packages` and `environment`; `git`, with `id`, `branch` and `uncommitted`; and `cuts`, which says what was
        left out.
        """
        with self._lock:
            loaded = self._load()
            return Provenance.of(loaded.header, loaded.provenance)

    def compare(self, other: Run) -> ComparisonView:
        """Finds what differed between this run and another, and the first step at which their metrics part.

        Args:
            other: The other run.

        Returns:
            The view that `%tpu_runs A B` shows.

        Example:
            tpunb.runs()["train"].compare(tpunb.runs()["train-2"]).first_step
        """
        if not isinstance(other, Run):
            raise TpunbError(f"A run is compared with another Run, not with {other!r}. tpunb.runs() has them by name.")
        name = other.name + " (the other)" * (other.name == self.name)
        return ComparisonView({self.name: self._source(), name: other._source()})

    def to_pandas(self, per_step: bool = False) -> pandas.DataFrame:
        """Makes a table of the run's metrics.

        Args:
            per_step: Whether to merge all reports of a step into one row, without `host` and `rank`. Numbers that
                differ are averaged, and of texts and images the first is taken.

        Returns:
            A `pandas.DataFrame` with a row for each dict of `metrics`, or for each step.

        Raises:
            TpunbError: pandas is not installed.

        Example:
            run.to_pandas(per_step=True).plot(x="step", y="loss")
        """
        with needs_extra("train", "Run.to_pandas"):
            import pandas
        return pandas.DataFrame(rows_per_step(self.metrics) if per_step else self.metrics)

    def wait(self, timeout: float | None = None) -> Run:
        """Waits until the run has ended.

        Args:
            timeout: The most seconds to wait. With None there is no limit.

        Returns:
            The run itself.

        Raises:
            TimeoutError: The run is still going after `timeout`.
            TpunbError: The run has failed, and this is its error; or it is paused, or out of this notebook's reach.

        Example:
            tpu.train(loop, background=True).wait()
        """
        start, announced = time.monotonic(), False
        while self.state == "running":
            if timeout is not None and time.monotonic() - start > timeout:
                raise TimeoutError(f"{self.name} is still running after {timeout:g} s. run.stop() ends it.")
            announced |= self._tell_of_delay()
            if time.monotonic() - start > 5 and not announced:
                frontend.write("stderr", f"Waiting for the run {self.name} to end. Interrupt to stop waiting.\n")
                announced = True
            time.sleep(0.05)
        end = self._history.end
        if end is None and self.state == "paused":
            raise TpunbError(f"{self.name} won't end, as it is paused. {self._history.paused}\n{WHILE_PAUSED}")
        if end is None:
            raise self._out_of_reach()
        if end["state"] == "failed":
            kind = getattr(errors, end["error"], TpunbError)
            raise (kind if issubclass(kind, TpunbError) else TpunbError)(end["message"])
        return self

    def _out_of_reach(self) -> TpunbError:
        if self._cut_off:
            return TpunbError(f"Lost track of {self.name} before it ended. {self._cut_off}")
        line = self._history.header.get("connect") or "%tpu_connect --name NAME"
        return TpunbError(
            f"The run {self.name} has no recorded end, and this notebook is not connected to it. It may still be "
            f"running. Use the notebook that started it, or come back to its connection with: {line}"
        )

    def stop(self, wait: bool = True) -> Run:
        """Ends the run's `tpunb.steps` loop at the same step on all hosts. The code after the loop still runs.

        A script without such a loop gets a SIGINT between two steps, and its variables are kept.

        Args:
            wait: Whether to return only once the run has ended.

        Returns:
            The run itself.

        Raises:
            TpunbError: The run has no recorded end, and this notebook is not connected to it.

        Example:
            run.stop()
        """
        if session := self._session:
            session.remote.call(StopRun(self._id))
        elif self.state == "unfinished":
            raise self._out_of_reach()
        return self.wait() if wait else self

    def pause(self) -> Run:
        """Holds all hosts at one place between two steps. Cells and views then see the variables of the paused code.

        Returns:
            The run itself, once it is paused.

        Raises:
            TpunbError: The run has ended, or is a Ray Train job.

        Example:
            run.pause()
            tpu.sharding("state")
        """
        session, start, has_told = self._going_session("paused"), time.monotonic(), False
        try:
            while places := session.remote.call(PauseRun(self._id)):
                has_told |= self._tell_of_delay()
                if time.monotonic() - start > 3 and not has_told:
                    frontend.write("stderr", f"Waiting for {self.name} to reach the end of a step.\n{places}\n")
                    has_told = True
                time.sleep(0.05)
        except KeyboardInterrupt:
            session.remote.call(Resume(self._id))
            raise Interrupted(f"Stopped waiting. {self.name} goes on.") from None
        self._going_session("paused")
        self._pause_told_of = self._history.paused
        frontend.write("stdout", f"{self._history.paused}\n{WHILE_PAUSED}\n")
        return self

    def resume(self) -> Run:
        """Lets a paused run go on. One that was started in the foreground is shown and waited for again.

        Returns:
            The run itself.

        Raises:
            TpunbError: The run is not paused.
            RemoteError: The run was in the foreground, and then raised an exception.

        Example:
            run.resume()
        """
        session = self._going_session("resumed")
        paused = session.remote.call(FindPaused())
        if paused is None or paused.id != self._id:
            raise TpunbError(f"{self.name} is not paused. %tpu_pause pauses it.")
        session.settle()
        session.remote.call(Resume(self._id))
        if paused.is_background:
            frontend.write("stdout", f"{self.name} goes on in the background.\n")
        else:
            board, output = self._live_dashboard(with_output=False), session.output(None)
            session.raise_if_failed(attending.show_until_end(session.remote, self._id, board, output, paused.cursor))
        return self

    def _going_session(self, verb: str) -> Session:
        state, session = self.state, self._session
        if state == "unfinished":
            raise self._out_of_reach()
        if session is None or state not in ("running", "paused"):
            raise TpunbError(f"{self.name} can't be {verb}, as it has ended ({state}). %tpu_watch shows it.")
        return session

    def watch(self, wait: bool = True) -> None:
        """Shows the run's dashboard, live until the run ends. Interrupting stops only the watching.

        Args:
            wait: Whether to return only once the run has ended or paused. With False, the dashboard stays live in a
                notebook while you run other cells. Elsewhere it is shown once.

        Example:
            tpunb.runs()["baseline"].watch()
        """
        board = self._live_dashboard(with_output=True)
        if not wait:
            return board.leave_running()
        try:
            while self.state == "running":
                board.draw()
                time.sleep(0.1)
        except KeyboardInterrupt:
            raise Interrupted(f"Stopped watching. {self.name} goes on; %tpu_stop ends it.") from None
        finally:
            board.draw(final=True)

    def _live_dashboard(self, with_output: bool) -> LiveDashboard:
        return LiveDashboard(self._source(), with_output)

    def dashboard(self, with_output: bool = True) -> Dashboard:
        """Makes the run's dashboard as it stands now.

        Args:
            with_output: Whether to include the last lines that the hosts printed, and the error if the run failed.

        Returns:
            A view that shows itself as the last expression of a cell.

        Example:
            run.dashboard()
        """
        source = self._source()
        board = Dashboard(source.snapshot(), source, with_output)
        self._warn_of_disk()
        return board

    def __repr__(self) -> str:
        with self._lock:
            loaded = self._load()
            return f"<tpunb.Run {self.name}: {state_title(self._state_of(loaded), bool(loaded.dead_threads))}>"
