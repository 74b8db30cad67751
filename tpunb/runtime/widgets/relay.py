"""Gives each widget that is made on this host an id that all hosts agree on, and a link to the page."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from tpunb.output.merge import widget_id
from tpunb.output.records import Clear, Display
from tpunb.process import frames, hooks
from tpunb.process.patches import Patches
from tpunb.protocol.requests import Request
from tpunb.protocol.topics import Publication
from tpunb.protocol.widgets import WIDGET_EVENTS, Kind, State, WidgetEvent
from tpunb.runtime.widgets.bars import fall_back_on_text
from tpunb.runtime.widgets.capture import Captures
from tpunb.runtime.widgets.comms import HostComm

frames.never_interrupt(__file__)


@dataclasses.dataclass
class _Serving:
    request_id: str = ""
    has_page: bool = False
    is_background: bool = False
    made: Counter[str] = dataclasses.field(default_factory=Counter)  # how many widgets, by their line and model


class HostWidgets:
    """It imports no library of widgets, and acts on each once the user's code has."""

    def __init__(self, rank: int, start_id: str, send: Callable[[object], None]) -> None:
        self.comms: dict[str, HostComm] = {}
        self._rank, self._start_id, self._send = rank, start_id, send
        self._serving = [_Serving()]  # the innermost request is last; the first entry is for threads between requests
        self._written: set[str] = set()  # the widgets whose outputs have changed since a request last ended
        self._captures = Captures({"stdout": sys.stdout, "stderr": sys.stderr}, self._reaches_page)

    def install(self) -> None:
        hooks.COMM.install_on_import(self._replace_comms)
        hooks.KERNEL_COMM.install_on_import(self._replace_comms)  # importing it puts its own function there
        hooks.OUTPUT_WIDGET.install_on_import(lambda patches, module: self._captures.install(module.Output, patches))
        hooks.TQDM.install_on_import(
            lambda patches, module: fall_back_on_text(module.tqdm_notebook, self._can_show_bar, patches)
        )

    def _replace_comms(self, patches: Patches, _: ModuleType) -> None:
        if hasattr(module := sys.modules.get("comm"), "create_comm"):
            patches.wrap(module, "create_comm", self._create_comm)

    @contextlib.contextmanager
    def serving(self, request: Request) -> Iterator[None]:
        self._serving.append(_Serving(request.id, request.has_page, request.background))
        self._serving[0].has_page |= request.has_page
        try:
            with self._captures.set_aside():
                yield
        finally:
            self._serving.pop()
            while self._written:
                self._publish(self._written.pop(), Kind.SETTLE, {})

    def show(self, record: Display | Clear) -> None:
        """Sends a display to the Output widget that is capturing, or else to the notebook."""
        if isinstance(record, Display) and not (self._can_show() and widget_id(record) in self.comms):
            data = {kind: value for kind, value in record.data.items() if "jupyter.widget" not in kind}
            record = dataclasses.replace(record, data=data)
        capture = self._captures.current
        if capture and not (isinstance(record, Display) and record.update):
            capture.show(record)
        else:
            self._send(record)

    def _can_show(self) -> bool:
        serving = self._serving[-1]  # nobody reads the displays of a background run
        return serving.has_page and (not serving.is_background or self._captures.current is not None)

    def _can_show_bar(self) -> bool:
        return self._can_show() and "ipywidgets.comm" in sys.modules  # before version 8.1 it needs a real kernel

    def _reaches_page(self, widget: Any) -> bool:
        return self._serving[-1].has_page and isinstance(widget.comm, HostComm)

    def _create_comm(self, original: Callable[..., Any], *args: Any, **options: Any) -> Any:
        if args or options.get("target_name") != HostComm.target_name:
            return original(*args, **options)
        data = options.get("data") or {}
        model_id = options.get("comm_id") or self._next_id(data.get("state", {}).get("_model_name"))
        comm = self.comms[model_id] = HostComm(model_id, functools.partial(self._publish, model_id))
        comm.open(data, buffers=options.get("buffers"))
        return comm

    def _next_id(self, model: str | None) -> str:
        """Widgets are counted for each line, so those that only one host makes don't shift the ids of the others."""
        serving, place = self._serving[-1], repr((frames.call_site(), model))
        serving.made[place] += 1
        name = f"{self._start_id} {serving.request_id} {place} {serving.made[place]}"
        return hashlib.blake2b(name.encode(), digest_size=16).hexdigest()

    def _publish(self, model_id: str, kind: Kind, state: State) -> None:
        if kind is Kind.CLOSE:
            self.comms.pop(model_id, None)
        elif "outputs" in state:
            self._written.add(model_id)
        self._send(Publication(WIDGET_EVENTS.name, WidgetEvent(self._rank, model_id, kind, state)))
