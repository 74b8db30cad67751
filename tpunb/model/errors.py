"""The errors that tpunb raises."""

from __future__ import annotations

import contextlib
import re
import textwrap
from collections.abc import Iterable, Iterator

_WIDTH = 110
_RED, _GREEN, _CYAN, _BOLD, _PLAIN = "\x1b[31m", "\x1b[32m", "\x1b[36m", "\x1b[1m", "\x1b[0m"
_HOSTS = r"\[(?:host|rank)s? [^\]\n]+\]"
# The parts of a traceback that stand out: its hosts, each frame's place, and the exception after the last frame.
_COLOURS = (
    (rf"(?m)^((?:{_HOSTS})? +File .*\n(?:  .*\n)*)([\w.<>]+)(?=:|$)", rf"\1{_RED}\2{_PLAIN}"),
    (r'(File )("[^"\n]+", line \d+)(, in )(.+)', rf"\1{_GREEN}\2{_PLAIN}\3{_CYAN}\4{_PLAIN}"),
    (r'(?m)(File )("[^"\n]+", line \d+)$', rf"\1{_GREEN}\2{_PLAIN}"),
    (r"(?m)^( +)([~^]+)$", rf"\1{_RED}\2{_PLAIN}"),
    (rf"(?m)^{_HOSTS}", rf"{_BOLD}\g<0>{_PLAIN}"),
)


def _render(error: BaseException) -> list[str]:
    """An error's lines for IPython, wrapped because JupyterLab would break long ones inside words.

    Tracebacks, indented lines and lines to copy are not wrapped.
    """
    name, text = type(error).__name__, f": {error}"
    if re.search(r'Traceback \(most recent|  File ".*", line \d', text):
        # The message begins with the exception for the sake of logs, and the traceback below ends with it.
        text = re.sub(rf"\A: .*\n\n(?={_HOSTS} )", "\n", text) if isinstance(error, RemoteError) else text
        for pattern, coloured in _COLOURS:
            text = re.sub(pattern, coloured, text)
    else:
        wrapper = textwrap.TextWrapper(_WIDTH, break_long_words=False, break_on_hyphens=False)
        lines = (name + text).split("\n")
        lines = [line if line.startswith(" ") or "%tpu " in line else wrapper.fill(line) for line in lines]
        text = "\n".join(lines).removeprefix(name)
    return [f"{_RED}{name}{_PLAIN}{text}"]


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


class UnequalLaunches(TpunbError):
    """Simulated hosts have launched different programs although the guard was on. A real slice would have halted."""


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
