"""The IPython shell that runs cells on a host."""

from __future__ import annotations

import asyncio
import base64
import contextlib
import inspect
import io
import json
import os
import re
import shutil
import subprocess
import sys
import tokenize
from collections.abc import Callable, Coroutine
from types import CodeType
from typing import Any, NoReturn

import IPython
import psutil
from IPython.core import page
from IPython.core.compilerop import CachingCompiler
from IPython.core.completer import provisionalcompleter, rectify_completions
from IPython.core.displayhook import DisplayHook
from IPython.core.displaypub import DisplayPublisher
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from tpunb.model.errors import TpunbError
from tpunb.output.records import Clear, Display
from tpunb.process import hooks
from tpunb.process.frames import LeaveStatement, never_interrupt
from tpunb.process.patches import Patches

never_interrupt(__file__)
TEXT_CHARS = 100_000  # the most of one value's text that goes to the page


class _Publisher(DisplayPublisher):
    def publish(self, data: dict, metadata: dict | None = None, *_: Any, **options: Any) -> None:
        data = dict(data)
        if isinstance(data.get("text/plain"), str):
            data["text/plain"] = _shorten(data["text/plain"])
        plain_data, plain_metadata = json.loads(json.dumps((data, metadata or {}), default=_to_json))
        display_id = (options.get("transient") or {}).get("display_id")
        self.shell.send(Display(plain_data, plain_metadata, display_id, bool(options.get("update"))))

    def clear_output(self, wait: bool = False) -> None:
        self.shell.send(Clear(bool(wait)))


def _shorten(text: str) -> str:
    if len(text) <= TEXT_CHARS:
        return text
    note = f"… {len(text) - TEXT_CHARS:,} characters left out; %tpu_pull gives a whole value …"
    return f"{text[: TEXT_CHARS // 2]}\n{note}\n{text[-TEXT_CHARS // 2 :]}"


def _to_json(value: Any) -> Any:
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _is_silenced(code: str) -> bool:
    """Whether the cell ends in a semicolon, which hides its last value."""
    if ";" not in code:
        return False
    last = ""
    with contextlib.suppress(tokenize.TokenError, SyntaxError):  # a cell with magics is not plain Python
        for token in tokenize.generate_tokens(io.StringIO(code).readline):
            last = token.string if token.string.strip() and token.type != tokenize.COMMENT else last
    return last == ";"


class _LastExpression(DisplayHook):
    """Shows a value and keeps no history of it, which would hold arrays on the devices."""

    def __call__(self, value: Any = None) -> None:
        code, intercept = self.shell.cell
        if value is not None and not _is_silenced(code) and not intercept(value):
            data, metadata = self.compute_format_data(value)
            if data:
                self.shell.display_pub.publish(data, metadata)


class _Compiler(CachingCompiler):
    next_name: str | None = None

    def get_code_name(self, raw_code: str, transformed_code: str, number: int) -> str:
        name, self.next_name = self.next_name, None
        return name or super().get_code_name(raw_code, transformed_code, number)


class HostShell(InteractiveShell):
    send: Callable[[Display | Clear], None]
    before_statement: Callable[[CodeType], None]
    cell: tuple[str, Callable[[Any], bool]] = "", lambda value: False
    # An error that a magic such as %run or %%capture caught, and only showed. It must fail the cell.
    _swallowed: BaseException | None = None

    def system(self, command: str) -> None:
        """Runs a `!` line.

        IPython's own way either forks, which JAX's threads don't survive, or swallows interrupts.
        """
        process = subprocess.Popen(self.var_expand(command, depth=1), shell=True, executable=shutil.which("bash"))
        try:
            self.user_ns["_exit_code"] = process.wait()
        except KeyboardInterrupt:
            with contextlib.suppress(psutil.Error):  # it has ended by itself
                for started in (*psutil.Process(process.pid).children(recursive=True), process):
                    started.kill()
                process.wait()
            raise

    def transform_cell(self, raw_cell: str) -> str:
        """Turns a cell into Python, and puts back the blank lines at its start so that line numbers stay right."""
        lines = raw_cell.splitlines()
        blank_lines = next((number for number, line in enumerate(lines) if line.strip()), 0)
        return "\n" * blank_lines + super().transform_cell(raw_cell)

    def run(self, code: str, filename: str, intercept: Callable[[Any], bool] = lambda value: False) -> None:
        """Runs a cell, and raises what it raised. `intercept` may take over showing its last expression."""
        for name in re.findall(r"%(tpu_\w+)", code):
            self.register_magic_function(_notebook_only, magic_name=name)
        outer, self.cell, self.compile.next_name = self.cell, (code, intercept), filename
        try:
            result = self.run_cell(code)
        finally:
            self.cell, self.last_execution_result, self._swallowed = outer, None, None
        if (error := result.error_before_exec) is not None:
            raise error.with_traceback(None)
        if result.error_in_exec is not None:
            raise result.error_in_exec

    def call_back(self, callback: Callable[[], None]) -> None:
        """Runs a widget's callbacks. It raises the error of one that failed, which the widget only tries to show."""
        outer, self._swallowed = self._swallowed, None
        try:
            callback()
            self.events.trigger("post_execute")  # which shows matplotlib's figures
            if self._swallowed is not None:
                raise self._swallowed
        finally:
            self._swallowed = outer

    async def run_code(self, code: CodeType, result: Any = None, *, async_: bool = False) -> bool:
        if code.co_name.startswith("<cell line"):  # older IPython
            code = code.replace(co_name="<module>")
        try:
            self.before_statement(code)
            value = eval(code, self.user_global_ns, self.user_ns)
            if async_:
                await value
            if self._swallowed is not None:
                raise self._swallowed
        except LeaveStatement:
            pass
        except BaseException as error:
            if result is None:
                raise
            result.error_in_exec = self._swallowed = error
            return True
        return False

    def complete_code(self, code: str, cursor: int) -> tuple[int, list[str]]:
        with provisionalcompleter():
            found = list(rectify_completions(code, self.Completer.completions(code, cursor)))
        return (found[0].start if found else cursor), [completion.text for completion in found[:500]]

    def showtraceback(self, *args: Any, **kwargs: Any) -> None:
        """Keeps a cell's error for the notebook to show once for all hosts. Prints others, such as a repr's."""
        if any(frame.function in ("catch_format_error", "trigger") for frame in inspect.stack(0)[1:3]):
            sys.excepthook(*sys.exc_info())
        else:
            self._swallowed = args[0][1] if args and args[0] else sys.exception()

    def showsyntaxerror(self, *args: Any, **kwargs: Any) -> None:
        self._swallowed = sys.exception()

    showindentationerror = showsyntaxerror

    def _tee(self, channel: str) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()  # IPython would keep all printed text in memory

    def enable_gui(self, gui: str | None = None) -> None:
        pass

    def ask_exit(self) -> NoReturn:
        raise SystemExit


def _run_async(coroutine: Coroutine[Any, Any, Any], runner: asyncio.Runner = asyncio.Runner()) -> Any:  # noqa: B008
    loop = runner.get_loop()
    task = loop.create_task(coroutine)
    try:
        return loop.run_until_complete(task)
    except KeyboardInterrupt as interrupt:
        task.cancel()  # or the cell would go on during the next one that awaits
        result = loop.run_until_complete(task)
        result.error_in_exec = interrupt
        return result


def _notebook_only(line: str) -> NoReturn:
    raise TpunbError("The %tpu_ magics work in the notebook, not on the hosts. Move this one to a cell without %%tpu.")


def _look_for_tee(_: Patches) -> None:
    if IPython.version_info >= (9, 2) and not hasattr(InteractiveShell, "_tee"):  # earlier versions keep no text
        raise AttributeError("InteractiveShell has no _tee")


def create_shell(send: Callable[[Display | Clear], None]) -> HostShell:
    hooks.HOST_SHELL.install(_look_for_tee)
    os.environ["MPLBACKEND"] = "module://matplotlib_inline.backend_inline"
    config = Config()
    config.HistoryManager.enabled = False
    config.IPCompleter.use_jedi = False
    config.InteractiveShell.cache_size = 0
    shell = HostShell.instance(
        config=config,
        display_pub_class=_Publisher,
        displayhook_class=_LastExpression,
        compiler_class=_Compiler,
    )
    shell.send, shell.loop_runner = send, _run_async
    shell.set_hook("show_in_pager", page.as_hook(page.display_page), 90)
    return shell
