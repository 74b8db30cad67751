"""The widget in the kernel that stands for one on the hosts. Importing this module imports ipywidgets."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import ipywidgets
from ipywidgets.widgets.widget import _remove_buffers

from tpunb.client.display import frontend
from tpunb.model.errors import TpunbError
from tpunb.ops.widgets import TellWidget
from tpunb.protocol.widgets import State
from tpunb.views.live.page import KERNEL_NAME
from tpunb.views.live.shell_tap import CONTROLS


class Proxy(ipywidgets.Widget):
    """It is a real widget, so ipywidgets gives it to a page that was reloaded. Its state is a plain dict."""

    def __init__(self, model_id: str, state: State) -> None:
        self.tell_hosts: Callable[[TellWidget], None] | None = None
        self._state = dict(state)
        for name in ("_model_name", "_model_module", "_model_module_version"):
            self.set_trait(name, state.get(name, ""))
        super().__init__(model_id=model_id)
        CONTROLS[model_id] = self

    def get_state(self, key: str | Iterable[str] | None = None, drop_defaults: bool = False) -> State:
        state = dict(self._state)
        if "disabled" in state:  # by this class the page turns it off, should the kernel end first
            state["_dom_classes"] = [*state.get("_dom_classes", ()), f"tpunb-control-{KERNEL_NAME}"]
        return state if key is None else {name: state[name] for name in ([key] if isinstance(key, str) else key)}

    def change(self, state: State) -> None:
        """Sends the page what it doesn't have. A value that came from it must not pull a moving slider back."""
        keys = [key for key, value in state.items() if key not in self._state or self._state[key] != value]
        self._state.update(state)
        if keys:
            self.send_state(keys)

    def retire(self) -> None:
        """Leaves the widget on the page, where it may show a result, but turns it off."""
        self.tell_hosts = None
        if "disabled" in self._state:
            self.change({"disabled": True})

    def take(self, data: State) -> None:
        try:
            if data["method"] == "update":
                self.set_state(data["state"])
            else:
                self._handle_custom_msg(data["content"], [])
        except TpunbError as error:
            frontend.write("stderr", f"A widget's change failed: {error}\n")

    # ipywidgets calls these two with the page's messages, and shows their errors.

    def set_state(self, sync_data: State) -> None:
        state, paths, buffers = _remove_buffers(sync_data)
        self._state.update(sync_data)
        self._send({"method": "echo_update", "state": state, "buffer_paths": paths}, buffers)
        self._pass_on({"method": "update", "state": state, "buffer_paths": paths}, buffers)

    def _handle_custom_msg(self, content: Any, buffers: list[Any]) -> None:
        self._pass_on({"method": "custom", "content": content}, buffers)

    def _pass_on(self, data: State, buffers: list[Any]) -> None:
        if self.tell_hosts is None:
            raise TpunbError("This widget's slice was restarted or disconnected. Run the cell that made it again.")
        self.tell_hosts(TellWidget(self.model_id, data, [bytes(buffer) for buffer in buffers]))
