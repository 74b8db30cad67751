"""Ends what a worker has started, also when its agent is killed and can't."""

from __future__ import annotations

import contextlib
import subprocess

from tpunb.process.entry_points import SWEEPER
from tpunb.process.machine.ending import end_session

# It remembers the last line of its input, and runs its arguments with that when the input ends. It waits in a shell,
# which costs next to nothing, and in the background, as Ray kills the children of an actor that it ends.
_WAIT = """
trap '' TERM HUP
exec 3<&0
(while read -r line; do session=$line; done <&3; [ -z "$session" ] || exec "$@" "$session") &
"""


class Sweeper:
    """A process that outlives this one, for just long enough to end the session that it was last told to watch."""

    def __init__(self) -> None:
        shell = subprocess.Popen(
            ["/bin/sh", "-c", _WAIT, "tpunb-sweeper", *SWEEPER.command()],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        shell.wait()
        assert shell.stdin
        self._input = shell.stdin

    def watch(self, session: int | None) -> None:
        with contextlib.suppress(
            BrokenPipeError
        ):  # someone has killed it, which matters only if the agent is killed too
            self._input.write(f"{session or ''}\n".encode())

    def sweep(self, session: int) -> None:
        """Ends the session now. Its number may then become another's, so it is no longer watched."""
        end_session(session)
        self.watch(None)
