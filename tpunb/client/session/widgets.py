"""Keeps the page's widgets in step with those on the hosts. `protocol/widgets.py` explains how."""

from __future__ import annotations

import functools
import importlib.metadata
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from tpunb.client.session.remote import Remote
from tpunb.model.errors import TpunbError
from tpunb.ops.widgets import TellWidget
from tpunb.process import hooks
from tpunb.process.log import logger
from tpunb.protocol.widgets import ReadWidgets, State, WidgetNews
from tpunb.views.live.page import widgets_wanted

if TYPE_CHECKING:
    from tpunb.client.display.proxy import Proxy

_REFERENCE = "IPY_MODEL_"
_retired: dict[str, Proxy] = {}  # they come back to life if this kernel attaches to their connection again


def has_page() -> bool:
    """Whether a front end is there that can show the hosts' widgets."""
    return widgets_wanted() and _has_current_ipywidgets()


@functools.cache
def _has_current_ipywidgets() -> bool:
    """The front end that goes with version 7 can't draw the widgets of version 8."""
    return not importlib.metadata.version("ipywidgets").startswith("7.")


class PageWidgets:
    """Any thread may use it. It asks the controller nothing until the hosts have displayed a widget."""

    def __init__(self, remote: Remote, tell_hosts: Callable[[TellWidget], None]) -> None:
        self._remote, self._tell_hosts = remote, tell_hosts
        self._proxies: dict[str, Proxy] = {}
        self._version = self._restarts = 0
        self._is_in_use, self._is_closed = bool(_retired), False
        self._lock = threading.RLock()

    def bring(self, model_id: str) -> None:
        """Gives the page a widget that is about to be displayed."""
        self._is_in_use = True
        if model_id not in self._proxies:
            self.update()

    def is_open(self, model_id: str) -> bool:
        return model_id in self._proxies

    def update(self) -> None:
        if not self._is_in_use:
            return
        with self._lock:
            try:
                news = self._remote.call(ReadWidgets(self._version), patience=5, quiet=True)
            except TpunbError as error:  # the user's next call reports that, if it lasts
                return logger.info("Can't read the widgets: %s", error)
            if not self._is_closed:
                self._apply(news)

    def _apply(self, news: WidgetNews) -> None:
        if news.restarts != self._restarts:
            self._retire_all()
        self._version, self._restarts = news.version, news.restarts
        waiting = dict(news.changed)
        for model_id in news.changed:
            self._change(model_id, waiting)
        for model_id, message in news.messages:
            if proxy := self._proxies.get(model_id):
                proxy.send(message["content"], message["buffers"])
        for model_id in news.closed:
            if proxy := self._proxies.pop(model_id, None):
                proxy.close()

    def _change(self, model_id: str, waiting: dict[str, State]) -> None:
        """Opens or changes a widget, after those that it refers to."""
        if not hooks.WIDGET_PROXY.install_once():
            return
        from tpunb.client.display.proxy import Proxy  # here, as ipywidgets is slow to import

        if (state := waiting.pop(model_id, None)) is None:
            return
        for other in _references(state):
            self._change(other, waiting)
        proxy = self._proxies.get(model_id) or _retired.pop(model_id, None) or Proxy(model_id, state)
        proxy.tell_hosts, self._proxies[model_id] = self._tell_hosts, proxy
        proxy.change(state)

    def _retire_all(self) -> dict[str, Proxy]:
        proxies, self._proxies = self._proxies, {}
        for proxy in proxies.values():
            proxy.retire()
        return proxies

    def close(self, release: bool) -> None:
        with self._lock:
            self._is_closed = True
            proxies = self._retire_all()
            if not release:
                _retired.update(proxies)


def _references(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _references(part)
    elif isinstance(value, str) and value.startswith(_REFERENCE):
        yield value.removeprefix(_REFERENCE)
