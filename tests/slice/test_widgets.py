"""Widgets that are made on the hosts, seen from a front end that keeps their models as a page does."""

import pytest

from tests.slice.conftest import SAVING
from tests.support.kernel import Cell
from tests.support.slices import PRELUDE

VIEW = "application/vnd.jupyter.widget-view+json"


class Page:
    """Reads every message of the kernel's, whichever cell or thread it came from."""

    def __init__(self, kernel):
        self.kernel, self.models, self.messages = kernel, {}, []

    def send(self, kind, content, buffers=()):
        client, cell = self.kernel.client, Cell()
        request = client.session.msg(kind, content)
        client.session.send(client.shell_channel.socket, request, buffers=list(buffers))
        while True:
            message = client.get_iopub_msg(timeout=60)
            self._note(message["msg_type"], message["content"], message["buffers"])
            if message["parent_header"].get("msg_id") == request["msg_id"]:
                if message["content"].get("execution_state") == "idle":
                    return cell
                self.kernel._apply(cell, message["msg_type"], message["content"])

    def _note(self, kind, content, buffers):
        data = content.get("data", {})
        if kind == "comm_close":
            self.models.pop(content["comm_id"], None)
        elif kind in ("comm_open", "comm_msg") and "state" in data:
            for child in data["state"].get("children", ()):
                assert child.removeprefix("IPY_MODEL_") in self.models
            model = self.models.setdefault(content["comm_id"], {"id": content["comm_id"]})
            model |= data["state"] | {path[0]: bytes(buffer) for path, buffer in zip(data["buffer_paths"], buffers)}
        elif kind == "comm_msg":
            self.messages.append((data["content"], [bytes(buffer) for buffer in buffers]))
        elif VIEW in data:
            assert data[VIEW]["model_id"] in self.models

    def run(self, code):
        cell = self.send("execute_request", {"code": code, "silent": False, "stop_on_error": False})
        assert not cell.error, cell.traceback
        return cell

    def show(self, code):
        """The model of the one widget that the cell displays."""
        cell = self.run(f"%%tpu\nimport ipywidgets as ui\n{code}")
        (view,) = cell.data(VIEW)
        assert "[host" not in cell.text
        return self.models[view["model_id"]]

    def children(self, model):
        return [self.models[child.removeprefix("IPY_MODEL_")] for child in model["children"]]

    def set(self, model, **state):
        return self.send("comm_msg", {"comm_id": model["id"], "data": {"method": "update", "state": state}})

    def tell(self, model, content, buffers=()):
        data = {"method": "custom", "content": content}
        return self.send("comm_msg", {"comm_id": model["id"], "data": data}, buffers)


@pytest.fixture
def page(kernel):
    kernel.run("%env TPUNB_WIDGETS=1")
    yield Page(kernel)
    kernel.run("%env TPUNB_WIDGETS=0")


def texts(output):
    return [part.get("text") or part.get("evalue") or part["data"]["text/plain"] for part in output["outputs"]]


def test_one_slider_stands_for_all_hosts_and_its_callback_may_launch(page):
    slider = page.show(
        "if host == 2: extra = ui.IntSlider()\n"
        "slider, ones = ui.IntSlider(3, description=f'of {host}'), jax.jit(jnp.ones_like)(x)\n"
        "slider.observe(lambda change: print(int((ones * change.new).sum()) // x.size), 'value')\n"
        "slider"
    )
    assert (slider["value"], slider["description"]) == (3, "of 0")
    assert page.set(slider, value=7).lines == ["[hosts 0-3] 7"]
    page.run("%tpu slider.value = 9")
    assert slider["value"] == 9
    page.set(slider, value=500)
    assert slider["value"] == 100  # the hosts hold it to its limit
    page.run("%tpu slider.close()")
    assert slider["id"] not in page.models


def test_interact_shows_text_figures_and_errors(page):
    slider, output = page.children(
        page.show(
            "import matplotlib.pyplot as plt\n"
            "@ui.interact(n=(0, 4))\n"
            "def draw(n=2):\n"
            "    print('n is', n)\n"
            "    if n == 3: plt.plot([1, 2])\n"
            "    if n == 4 and host == 1: raise ValueError('only here')"
        )
    )
    assert texts(output) == ["n is 2\n"]
    assert page.set(slider, value=3).lines == []
    assert len(output["outputs"]) == 2 and "image/png" in output["outputs"][1]["data"]
    page.set(slider, value=4)
    assert texts(output) == ["[hosts 0,2-3]", "n is 4\n", "[host 1]", "n is 4\n", "only here"]


def test_a_callback_that_fails_or_diverges_is_reported(page):
    button = page.show("button = ui.Button(); button.on_click(lambda _: 1 / (host - 1)); button")
    assert "ZeroDivisionError" in page.tell(button, {"event": "click"}).traceback
    slider, _ = page.children(page.show("ui.interactive(lambda n=0: n and host == 0 and float(x.sum()), n=(0, 4))"))
    assert page.set(slider, value=1).error["ename"] == "DivergenceError"


def test_a_notebook_bar_is_a_widget_and_a_closed_one_leaves_no_error(page):
    box = page.show("from tqdm.notebook import tqdm\nfor _ in tqdm(range(20)): time.sleep(0.002 * host)")
    _, bar, _ = page.children(box)
    assert (bar["value"], bar["bar_style"]) == (20, "success")
    page.run("%tpu for _ in tqdm(range(3), leave=False): pass")


def test_anywidget_sends_messages_and_bytes_both_ways(page):
    model = page.show(
        "import anywidget, traitlets\n"
        "class Echo(anywidget.AnyWidget):\n"
        "    _esm, blob = 'export default {}', traitlets.Bytes(b'abc').tag(sync=True)\n"
        "echo = Echo()\n"
        "echo.on_msg(lambda _, content, buffers: echo.send(content * 2, [bytes(buffers[0])[::-1]]))\n"
        "echo"
    )
    assert model["blob"] == b"abc"
    page.tell(model, "ha", [b"12"])
    assert page.messages == [("haha", [b"21"])]


def test_a_slider_steers_a_background_run_at_one_step(page):
    slider = page.show("slider, seen = ui.IntSlider(1), []\nslider")
    page.run(
        "%%tpu_train --name steered --background\n"
        "for step in tpunb.steps(None): seen.append(slider.value); time.sleep(0.003 * host)"
    )
    assert not page.set(slider, value=5).error
    page.run("%tpu pass\n%tpu_stop")
    (line,) = page.run("%tpu seen.index(5)").lines
    assert line.startswith("[hosts 0-3] ")


def test_without_a_page_widgets_are_text(kernel):
    cell = kernel.run("%%tpu\nimport ipywidgets\nwith ipywidgets.Output(): print('seen')\nipywidgets.IntSlider(3)")
    assert cell.lines == ["[hosts 0-3] seen", "[hosts 0-3] IntSlider(value=3)"]
    assert not cell.data(VIEW)


def test_a_restart_turns_widgets_off(page):
    slider = page.show("ui.IntSlider(3)")
    page.run("%tpu_restart --replay")
    assert slider["disabled"] and slider["id"] in page.models
    assert "Run the cell that made it again" in page.set(slider, value=4).traceback


def test_widgets_come_back_with_a_named_connection(page, shared):
    connect = f"%tpu_connect {shared.address}"
    page.run(f"%tpu_disconnect\n{connect} --name widgets")
    try:
        slider = page.show("slider = ui.IntSlider(3)\nslider")
        page.run("%tpu_disconnect")
        assert slider["disabled"]
        page.run(f"{connect} --name widgets")
        assert not slider["disabled"]
        page.set(slider, value=4)
        assert page.run("%tpu slider.value").lines == ["[hosts 0-3] 4"]
    finally:
        page.run(f"%tpu_disconnect --release\n{connect}")
        page.run(f"%%tpu --setup\n{PRELUDE}{SAVING}")
