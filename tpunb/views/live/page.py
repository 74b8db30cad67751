"""The link between the kernel and the notebook's page.

A view's output is static HTML with a key in its class, and nothing else. So whatever is saved or exported has no widget
that could fail to load. One widget per kernel, the bridge, is never displayed: it only brings `js/` to the page. That
code finds each key, asks the kernel for the view's record, and lays a live view over the static one.
"""

from __future__ import annotations

import json
import os
import sys
import threading
import time
from collections import OrderedDict
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from tpunb.model.errors import TpunbError
from tpunb.process.background import start_thread
from tpunb.process.log import logger
from tpunb.views.live.shell_tap import ShellTap

WIDGET_TYPE = "application/vnd.jupyter.widget-view+json"
KERNEL_NAME = os.urandom(4).hex()  # keys begin with it, so that those of an earlier kernel are left alone
NEWS_SECONDS = 0.5
_VIEWS_KEPT = 200
_RESTORE_SECONDS = 1.5  # how long a reloaded page may take to restore the bridge by itself
_SCRIPTS = Path(__file__).with_name("js")
Record = dict[str, Any]


class Content(Protocol):
    """What stands behind a key. Its methods are called on threads of their own."""

    def answer(self, question: str, arguments: Record) -> Record:
        """The question "open" asks for the view's record. A TpunbError is shown to the user."""

    def news(self) -> Record | None:
        """What has changed since the last call. None means that nothing will, unless it is opened again."""


def _shell() -> Any:
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None


def widgets_wanted() -> bool:
    """Whether this code runs in a Jupyter kernel, and the user has not turned widgets off."""
    return hasattr(_shell(), "kernel") and os.getenv("TPUNB_WIDGETS") != "0"


def is_watching() -> bool:
    """Whether the running cell comes from a page. Under nbconvert a widget would be saved for nothing."""
    return widgets_wanted() and bool(_shell().parent_header.get("content", {}).get("allow_stdin"))


def widget_bundle(model_id: str) -> Record:
    """The display data for a widget. The text is empty, so a front end without widgets shows nothing."""
    return {WIDGET_TYPE: {"version_major": 2, "version_minor": 0, "model_id": model_id}, "text/plain": ""}


def with_key(html: str, key: str) -> str:
    return f'<div class="tpunb-view tpunb-key-{key}">{html}</div>'


class Page:
    """The kernel's end of the link. Any thread may use it."""

    def __init__(self, kernel: Any) -> None:
        self._contents: OrderedDict[str, Content] = OrderedDict()
        self._opened: set[str] = set()
        self._with_news: set[str] = set()  # the keys whose news a thread is sending
        self._offers = self._bridges = 0
        self._greeted_at = 0.0
        self._lock = threading.RLock()
        self._bridge: Any = None
        self.tap = ShellTap(kernel, self._on_message, lambda: start_thread("page", self._after_reload))
        self._open_bridge()

    def offer(self, content: Content) -> str:
        """Returns a key for `with_key`. A page that finds it shows `content`."""
        with self._lock:
            self._offers += 1
            key = f"{KERNEL_NAME}-{self._offers}"
            self._contents[key] = content
            if len(self._contents) > _VIEWS_KEPT:
                self._opened.discard(self._contents.popitem(last=False)[0])
        if "google.colab" in sys.modules:  # each of its cells is a page of its own, which loads only what it displays
            _shell().display_pub.publish(widget_bundle(self._bridge.model_id))
        return key

    def is_open(self, key: str) -> bool:
        """Whether a page has made this view live."""
        return key in self._opened

    def _open_bridge(self) -> None:
        import anywidget  # here, as it is slow to import
        import traitlets

        class Bridge(anywidget.AnyWidget):
            _esm = (_SCRIPTS / "loader.js").read_text("utf-8")
            files = traitlets.Dict().tag(sync=True)
            kernel_name = traitlets.Unicode().tag(sync=True)
            serial = traitlets.Int().tag(sync=True)

        with self._lock:
            old, self._bridges = self._bridge, self._bridges + 1
            files = {
                path.name: path.read_text("utf-8") for path in _SCRIPTS.iterdir() if path.suffix in (".js", ".css")
            }
            self._bridge = Bridge(files=files, kernel_name=KERNEL_NAME, serial=self._bridges)
            self.tap.listen_to(self._bridge)
        if old:
            old.close()

    def _after_reload(self) -> None:
        """A busy kernel doesn't tell a reloaded page of its widgets. A new bridge reaches the page all the same."""
        asked_at = time.monotonic()
        time.sleep(_RESTORE_SECONDS)
        if self._greeted_at < asked_at:
            self._open_bridge()

    def _on_message(self, message: Record) -> None:
        if message.get("question") == "hello":
            self._greeted_at = time.monotonic()
        else:
            start_thread("page", self._answer, message)

    def _answer(self, message: Record) -> None:
        key, question = message["key"], message["question"]
        try:
            with self._lock:
                if (content := self._contents.get(key)) is None:
                    raise TpunbError(f"Only the last {_VIEWS_KEPT} views stay live. Run this one's cell again.")
                self._contents.move_to_end(key)
            self._send({"to": message["from"], "answer": content.answer(question, message["arguments"])})
        except TpunbError as error:
            return self._send({"to": message["from"], "error": str(error)})
        except Exception as error:
            logger.exception("Can't answer the page's question %r.", question)
            return self._send({"to": message["from"], "error": f"{error!r}. %tpu_logs --internal has the details."})
        with self._lock:
            self._opened.add(key)
            if question != "open" or key in self._with_news:
                return
            self._with_news.add(key)
        try:
            self._send_news(key, content)
        finally:
            self._with_news.discard(key)

    def _send_news(self, key: str, content: Content) -> None:
        while key in self._contents:
            began = time.monotonic()
            if (news := content.news()) is None:
                return
            self._send({"key": key, "news": news})
            time.sleep(max(NEWS_SECONDS, 10 * (time.monotonic() - began)))  # it may share a machine with the run

    def _send(self, message: Record) -> None:
        """Arrays of numbers travel beside the JSON, as float64."""
        buffers: list[bytes] = []

        def set_aside(array: np.ndarray) -> Record:
            buffers.append(array.astype("<f8").tobytes())
            return {"float64Buffer": len(buffers) - 1}

        text = json.dumps(message, default=set_aside, allow_nan=False, separators=(",", ":"))
        with self._lock:
            self._bridge.send(text, buffers)


_page: Page | None = None


def current() -> Page:
    """This kernel's page. Call it only if `is_watching()`."""
    global _page
    _page = _page or Page(_shell().kernel)
    return _page
