"""The errors that tpunb raises."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator


class TpunbError(Exception):
    """Base of every tpunb error. The message gives the cause and the remedy."""

    def _render_traceback_(self) -> list[str]:
        # IPython shows these lines instead of a traceback through tpunb's own frames.
        return [f"\x1b[31m{type(self).__name__}\x1b[0m: {self}"]


class ConnectError(TpunbError):
    """A slice could not be found, reserved, started or reached."""


class _HostsError(TpunbError):
    def __init__(self, message: str, hosts: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.hosts = self.ranks = tuple(hosts)  # the session tells them apart, where they differ


class RemoteError(_HostsError):
    """User code raised on `.hosts`. The message holds one traceback for each distinct error."""


class DivergenceError(_HostsError):
    """The hosts were not about to launch the same program, so none of them did."""


class HostLostError(_HostsError):
    """The processes on `.hosts` are gone, and the slice needs a restart."""


class Interrupted(KeyboardInterrupt):
    """A KeyboardInterrupt that says where the hosts stopped."""

    def _render_traceback_(self) -> list[str]:
        return [f"\x1b[31mKeyboardInterrupt\x1b[0m: {self}"]


# Front ends and notebook runners know an interrupt by this name.
Interrupted.__name__ = "KeyboardInterrupt"


@contextlib.contextmanager
def needs_extra(extra: str, feature: str) -> Iterator[None]:
    """Turns a failed import into an error that names the extra to install."""
    try:
        yield
    except ImportError as error:
        raise TpunbError(
            f"{feature} needs tpunb's `{extra}` extra, as {error.name or error} is missing where it runs. "
            f'Install it there: pip install ".[{extra}]" in a clone of tpunb.'
        ) from None
