"""Parses a magic's line. Flags come first, and any code after them is passed on untouched."""

from __future__ import annotations

import argparse
import difflib
import functools
import re
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

from IPython.core.error import UsageError
from IPython.core.magic import no_var_expand

_WORD = re.compile(r"""\s*((?:\\.|[^\s'"]|'[^']*'|"(?:[^"\\]|\\.)*")+)""")
Argument = tuple[str, dict[str, Any]]


def argument(name: str, help: str, **options: Any) -> Argument:
    """Declares an argument of a magic. `options` are passed to argparse's `add_argument`."""
    return name, {"help": help, **options}


def switch(name: str, help: str) -> Argument:
    """Declares a flag that takes no value."""
    return argument(name, help, action="store_true")


class _HelpShown(Exception):
    """The parser has printed its help, so the magic must not run."""


class _Parser(argparse.ArgumentParser):
    """An argument parser that raises exceptions where argparse would exit the process."""

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{self.prog}: {message}. See {self.prog} --help.")

    def exit(self, status: int = 0, message: str | None = None) -> NoReturn:
        raise _HelpShown


@dataclass(frozen=True)
class Magic:
    """One magic: the function that runs it, and the arguments that it takes.

    `rest` names the code that ends the line, such as "EXPR". The name is in brackets if that code is optional.
    """

    name: str
    kind: str  # "line", "cell" or "line_cell"
    function: Callable[..., Any]
    arguments: tuple[Argument, ...]
    rest: str | None
    cell_runs_on_hosts: bool  # if so, names in the cell are completed from the hosts' variables

    @functools.cached_property
    def parser(self) -> _Parser:
        prog = ("%%" if self.kind == "cell" else "%") + self.name
        parser = _Parser(prog, description=(self.function.__doc__ or "").replace("%(", "%%("), allow_abbrev=False)
        for name, options in self.arguments:
            parser.add_argument(name, **options)
        if self.rest:
            usage = " ".join(parser.format_usage().split()[1:])
            parser.usage = f"{usage} {self.rest}".replace("%", "%%")
        return parser

    def parse(self, line: str, expand: Callable[[str], str] = str) -> argparse.Namespace:
        """Parses a line. `expand` is applied to each word of the arguments, but never to the code at the end."""
        words, rest = self._split(line)
        args = self.parser.parse_args([expand(word) for word in words])
        if self.rest:
            args.rest = rest
            if not rest and not self.rest.startswith("["):
                self.parser.error(f"{self.rest} is missing")
        return args

    def _split(self, line: str) -> tuple[list[str], str]:
        """Splits a line into the words for argparse and the code that follows them."""
        takes_value = {
            name: options.get("action") != "store_true" for name, options in self.arguments if name[0] == "-"
        }
        takes_value |= {"--help": False, "-h": False}
        positionals = sum(name[0] != "-" for name, _ in self.arguments)
        words: list[str] = []
        position, needs_value = 0, False
        while (match := _WORD.match(line, position)) and not match[1].startswith("#"):
            flag, equals, _ = match[1].partition("=")
            if needs_value:
                needs_value = False
            elif flag in takes_value:
                needs_value = takes_value[flag] and not equals
            elif re.match(r"--[A-Za-z]", flag):
                close = difflib.get_close_matches(flag, takes_value, n=1)
                self.parser.error(f"there is no flag {flag}" + (f"; did you mean {close[0]}" if close else ""))
            elif self.rest and positionals <= 0:
                break
            else:
                positionals -= 1
            try:
                words.append("".join(shlex.split(match[1])))
            except ValueError as error:
                self.parser.error(f"can't read {match[1]}: {str(error).lower()}")
            position = match.end()
        rest = line[position:].strip()
        if rest.startswith("#"):
            return words, ""
        if rest and not self.rest:
            self.parser.error(f"the quote in {rest} is never closed")
        return words, rest

    def bind(self, shell: Any) -> Callable[..., Any]:
        """Returns the function to register with IPython, which parses the line and runs the magic in `shell`."""

        @no_var_expand  # IPython would also expand braces and dollar signs in the code
        def run(line: str, cell: str | None = None) -> Any:
            try:
                args = self.parse(line, functools.partial(_expand, shell))
            except _HelpShown:
                return None
            return self.function(shell, args) if self.kind == "line" else self.function(shell, args, cell)

        run.__doc__ = self.parser.format_help()
        run.__name__ = self.name
        return run


def _expand(shell: Any, word: str) -> str:
    return shell.var_expand(word) if "$" in word or "{" in word else word


def split_command(shell: Any, line: str) -> list[str]:
    """Splits a command line as a shell does, and puts in the notebook's variables for `{name}` and `$name`.

    Nothing in single quotes is replaced, and neither is `${name}`, which is OmegaConf's own syntax.
    """
    words, position = [], 0
    while (match := _WORD.match(line, position)) and not match[1].startswith("#"):
        word, position = match[1], match.end()
        try:
            plain = "".join(shlex.split(word))
        except ValueError as error:
            raise UsageError(f"Can't read {word}: {str(error).lower()}.") from None
        is_literal = "'" in word or not re.search(r"(?<!\$)\{[A-Za-z_][\w.]*\}|\$[A-Za-z_]", word) or "${" in word
        words.append(plain if is_literal else shell.var_expand(plain))
    if (rest := line[position:].strip()) and not rest.startswith("#"):
        raise UsageError(f"The quote in {rest} is never closed.")
    return words


MAGICS: list[Magic] = []


def magic(
    *arguments: Argument, kind: str = "line", rest: str | None = None, cell_runs_on_hosts: bool = False
) -> Callable[[Any], Any]:
    """Returns a decorator that adds a function to `MAGICS`, as a magic with the function's name."""

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        MAGICS.append(Magic(function.__name__, kind, function, arguments, rest, cell_runs_on_hosts))
        return function

    return register


def flags(args: argparse.Namespace) -> dict[str, Any]:
    """Returns the parsed arguments as keywords, without `rest` and without those that are None."""
    return {name: value for name, value in vars(args).items() if value is not None and name != "rest"}


def split_names(words: list[str]) -> list[str]:
    """Returns the names in `words`, which may be separated by spaces or by commas."""
    return [name for word in words for name in word.split(",") if name]


HOSTS = argument("--hosts", "only these hosts, such as 0,2-3", metavar="HOSTS")
RANKS = argument("--ranks", "only these processes, under --per-chip", metavar="RANKS")
RANK = argument("--rank", "choose by process and not by host, under --per-chip", type=int, metavar="N")
NO_GUARD = switch("--no-guard", "launch programs without the hosts agreeing first")
TRUST_REPLICAS = switch("--trust-replicas", "only warn if a value that should be equal on all hosts differs")
