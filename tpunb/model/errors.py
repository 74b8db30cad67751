"""The errors that tpunb raises."""

from __future__ import annotations

import contextlib
import textwrap
from collections.abc import Iterable, Iterator

_WIDTH = 110


def _render(error: BaseException) -> list[str]:
    """An error's lines for IPython, wrapped because JupyterLab would break long ones inside words.

    Tracebacks, indented lines and lines to copy stay as they are.
    """
    name, lines = type(error).__name__, f"{type(error).__name__}: {error}".split("\n")
    if "Traceback (most recent" not in str(error):
        wrapper = textwrap.TextWrapper(_WIDTH, break_long_words=False, break_on_hyphens=False)
        lines = [line if line.startswith(" ") or "%tpu " in line else wrapper.fill(line) for line in lines]
    return [f"\x1b[31m{name}\x1b[0m" + "\n".join(lines).removeprefix(name)]


class TpunbError(Exception):
    """The base of every tpunb error, and the error for bad input. Its message gives the cause and the remedy."""

    def _render_traceback_(self) -> list[str]:
        # IPython shows these lines instead of a traceback through tpunb's own frames.
        return _render(self)


class ConnectError(TpunbError):
    """A slice could not be found, reserved, started or reached."""


class LeaseLostError(ConnectError):
    """Another notebook has taken the connection over."""


class _HostsError(TpunbError):
    def __init__(self, message: str, hosts: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.hosts = self.ranks = tuple(hosts)  # the session tells them apart, where they differ


class RemoteError(_HostsError):
    """Code raised an exception on some hosts, or they couldn't do what was asked. Each distinct error is shown once.

    Attributes:
        hosts: The numbers of those hosts.
        ranks: The numbers of their processes, which differ from the hosts' only under `per_chip`.
    """


class DivergenceError(_HostsError):
    """The hosts disagreed on a program, on its arguments or on an array that was to leave the slice, and were stopped.

    Attributes:
        hosts: The numbers of those hosts.
        ranks: The numbers of their processes, which differ from the hosts' only under `per_chip`.
    """


class HostLostError(_HostsError):
    """The processes of some hosts are gone, and the slice needs a restart.

    Attributes:
        hosts: The numbers of those hosts.
        ranks: The numbers of their processes, which differ from the hosts' only under `per_chip`.
    """


class Interrupted(KeyboardInterrupt):
    """A KeyboardInterrupt that says where the hosts stopped."""

    def _render_traceback_(self) -> list[str]:
        return _render(self)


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
