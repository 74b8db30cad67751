"""Dashboards in a real kernel, with the test in the place of the page."""

import json
import re

import pytest

from tests.support.processes import wait_until

ENDLESS = "for i in tpunb.steps(None):\n    tpunb.report(loss=1 / (i + 1))\n    time.sleep(0.02)"


class Page:
    def __init__(self, kernel):
        self.kernel = kernel
        kernel.run("%env TPUNB_WIDGETS=1")
        kernel.run("from tpunb.views.live import page")
        self._bridge = kernel.run("print(page.current()._bridge.model_id)").text.strip()

    def ask(self, key, question):
        message = {"from": question, "key": key, "question": question, "arguments": {}}
        content = {"comm_id": self._bridge, "data": {"method": "custom", "content": message}}
        self.kernel.client.shell_channel.send(self.kernel.client.session.msg("comm_msg", content))

    def wait_for(self, wanted):
        """Reads what the kernel sends between cells, until `wanted(kind, content)` is true."""
        while True:
            message = self.kernel.client.get_iopub_msg(timeout=30)
            if wanted(message["msg_type"], message["content"]):
                return message["content"]


def keys_in(cell):
    return re.findall(r"tpunb-key-([\w-]+)", str(cell.messages))


@pytest.fixture
def page(kernel):
    yield Page(kernel)
    kernel.run("%env TPUNB_WIDGETS=0")


def test_the_stop_button_works_while_the_kernel_is_busy(kernel, page):
    def click(cell):
        if "loss" in cell.text:
            page.ask(keys_in(cell)[0], "Stop")
            return True

    cell = kernel.run(f"%%tpu_train --name busy-click\n{ENDLESS}", watch=click)
    assert "busy-click: stopped" in cell.text and "as of" not in cell.text
    assert len(keys_in(cell)) > 1 and len(set(keys_in(cell))) == 1


def test_a_background_runs_cell_stays_live_until_the_end(kernel, page):
    def has_points(kind, content):
        return (
            kind == "comm_msg"
            and '"title":"loss"' in content["data"]["content"]
            and "news" in content["data"]["content"]
        )

    cell = kernel.run(f"%%tpu_train --background --name behind\n{ENDLESS}")
    assert "behind: running" in cell.text and "as of" in cell.text
    page.ask(key := keys_in(cell)[0], "open")
    assert json.loads(page.wait_for(has_points)["data"]["content"])["news"]["buttons"] == ["Pause", "Stop"]
    page.ask(key, "Stop")
    last = page.wait_for(lambda kind, content: kind == "update_display_data" and "behind: stopped" in str(content))
    assert key in last["data"]["text/html"]


def test_without_a_page_not_waiting_shows_one_frame(kernel):
    assert ": running" not in kernel.run(f"%%tpu_train --background --name unseen\n{ENDLESS}").text
    wait_until(lambda: "loss" in kernel.run("%tpu_watch --no-wait").text)
    cell = kernel.run("%tpu_watch --no-wait unseen")
    assert "unseen: stopped" in kernel.run("%tpu_stop").text
    assert "unseen: running" in cell.text and "as of" in cell.text and not keys_in(cell)
