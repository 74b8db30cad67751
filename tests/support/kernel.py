"""A real kernel, driven as a front end drives one."""

import os
import queue
import re
import sys
from dataclasses import dataclass, field

import psutil
from jupyter_client import KernelManager


@dataclass
class Cell:
    """A cell's outputs, as the saved notebook would have them."""

    outputs: list = field(default_factory=list)
    messages: list = field(default_factory=list)
    error: dict | None = None
    clear_next: bool = False

    @property
    def text(self):
        parts = [o["text"] if "text" in o else o["data"].get("text/plain", "") + "\n" for o in self.outputs]
        return re.sub(r"\x1b\[[\d;]*m", "", "".join(part for part in parts if part != "\n"))

    @property
    def lines(self):
        return self.text.splitlines()

    @property
    def traceback(self):
        return re.sub(r"\x1b\[[\d;]*m", "", "\n".join(self.error["traceback"]))

    def data(self, kind):
        return [output["data"][kind] for output in self.outputs if kind in output.get("data", {})]


class Kernel:
    def __init__(self, cwd=None, **env):
        self.manager = KernelManager(transport="ipc", ip=f"/tmp/tpunb-test-{os.urandom(4).hex()}")
        self.manager.kernel_spec.argv[0] = sys.executable
        self.manager.start_kernel(cwd=cwd, env={**os.environ, "TPUNB_WIDGETS": "0", **env})
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(60)
        self.process = psutil.Process(self.manager.provisioner.pid)
        self._displays = {}
        self.run("%load_ext tpunb")

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=True)

    def run(self, code, fails=False, watch=None, answers=(), cell_id=None, allow_stdin=True):
        """`watch(cell)` is called as output arrives, until it returns true. An answer may be a function to call instead."""
        content = {"code": code, "silent": False, "allow_stdin": allow_stdin, "stop_on_error": False}
        request = self.client.session.msg("execute_request", content, metadata={"cellId": cell_id})
        self.client.shell_channel.send(request)
        cell, answers = Cell(), list(answers)
        while True:
            if self.client.stdin_channel.msg_ready():
                self.client.get_stdin_msg()
                answer = answers.pop(0)
                answer() if callable(answer) else self.client.input(answer)
            if watch and watch(cell):
                watch = None
            try:
                message = self.client.get_iopub_msg(timeout=0.05)
            except queue.Empty:
                assert self.manager.is_alive(), "the kernel died"
                continue
            if message["parent_header"].get("msg_id") != request["header"]["msg_id"]:
                continue
            if message["content"].get("execution_state") == "idle":
                break
            self._apply(cell, message["msg_type"], message["content"])
        while (reply := self.client.get_shell_msg(timeout=30))["parent_header"]["msg_id"] != request["msg_id"]:
            pass  # an answer to one of the start's questions
        assert (reply["content"]["status"] == "error") == fails, cell.traceback if cell.error else cell.text
        return cell

    def _apply(self, cell, kind, content):
        cell.messages.append((kind, content))
        display_id = content.get("transient", {}).get("display_id")
        if kind == "update_display_data":
            self._displays[display_id]["data"] = content["data"]
        elif kind == "clear_output":
            cell.outputs = []
        elif kind == "error":
            cell.error = content
        elif kind in ("stream", "display_data", "execute_result"):
            cell.outputs.append(output := dict(content))
            self._displays[display_id] = output

    def interrupt(self):
        self.manager.interrupt_kernel()
        return True

    def complete(self, code):
        return self.client.complete(code, reply=True, timeout=30)["content"]["matches"]
