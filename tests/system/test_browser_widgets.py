"""Widgets that are made on the hosts, in JupyterLab."""

import os
import re

import nbformat
import pytest
from playwright.sync_api import expect

from tests.support.lab import CHROMIUM, cell, open_lab, run_all, run_cell
from tests.support.notebooks import NOTEBOOKS

pytestmark = pytest.mark.skipif(not CHROMIUM and not os.getenv("CI"), reason="no chromium on PATH, or in $CHROMIUM")
CELLS = [
    "%load_ext tpunb\n%tpu_connect --simulate v4-16 --name test-widgets --idle 60s",
    """%%tpu
import anywidget, ipywidgets, time, traitlets
from tqdm.notebook import tqdm
for _ in tqdm(range(20)): time.sleep(0.02)""",
    """%%tpu
@ipywidgets.interact(n=(0, 9))
def total(n=2): print("<b>total</b>", sum(tpunb.all_gather(n)))""",
    """%%tpu
class Counter(anywidget.AnyWidget):
    _esm = '''export default {render({model, el}) {
        const button = el.appendChild(document.createElement("button"));
        const draw = () => button.textContent = `doubled: ${model.get("doubled")}`;
        button.onclick = () => model.send("click"); model.on("change:doubled", draw); draw() }}'''
    doubled = traitlets.Int(1).tag(sync=True)
counter = Counter()
counter.on_msg(lambda *_: setattr(counter, "doubled", 2 * counter.doubled))
counter""",
    """%%tpu
print("only on host", tpunb.host_index())  # from here on, the cell's output is redrawn in place
display(first := ipywidgets.Label("first")); time.sleep(1); first.close()
display(ipywidgets.Label("in the place of the " + "first"))""",
    "%%tpu\nrate, log = ipywidgets.IntText(1), ipywidgets.Output()\nipywidgets.VBox([rate, log])",
    """%%tpu_train --background
for step in tpunb.steps(None):
    with log: log.clear_output(wait=True); print("the run uses", rate.value)
    time.sleep(0.05)""",
]


def test_widgets_of_the_hosts_in_jupyterlab(tmp_path):
    expect.set_options(timeout=60_000)
    path = tmp_path / "source" / "widgets.ipynb"
    path.parent.mkdir()
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    nbformat.write(nbformat.v4.new_notebook(cells=[*map(nbformat.v4.new_code_cell, CELLS)], metadata=kernel), path)
    with open_lab(path, tmp_path, height=1700) as page:
        run_all(page)
        bar, total, counter, steering = (
            cell(page, source).locator(".jp-OutputArea").first for source in ("tqdm", "interact", "Counter", "VBox")
        )
        expect(bar).to_contain_text("20/20")
        expect(total).to_contain_text("<b>total</b> 4")
        expect(steering).to_contain_text("the run uses 1")
        expect(page.get_by_text("in the place of the first")).to_be_visible()
        total.get_by_role("slider").press("ArrowRight")
        expect(total).to_contain_text("<b>total</b> 6")
        counter.get_by_role("button").click()
        expect(counter).to_contain_text("doubled: 2")

        page.evaluate("jupyterapp.commands.execute('docmanager:save')")
        page.reload()
        expect(total).to_contain_text("<b>total</b> 6")
        steering.locator("input").fill("7")
        steering.locator("input").press("Enter")
        expect(steering).to_contain_text("the run uses 7")

        def steer(*values):
            for value in values:
                steering.locator("input").fill(value)
                steering.locator("input").press("Enter")
                expect(steering).to_contain_text(f"the run uses {value}")

        watching = run_cell(page, "%tpu_watch")
        expect(watching.get_by_role("button", name="Stop")).to_be_visible()
        steer("8", "9")

        page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
        expect(steering.locator(".widget-text")).to_have_attribute("inert", "")
        expect(watching).to_contain_text("a still picture")
        expect(run_cell(page, CELLS[0])).to_contain_text("is still running. %tpu_watch shows it.")
        steering = run_cell(page, "%tpu_stop\n%tpu ipywidgets.VBox([rate, log])").locator(".jp-OutputArea").first
        foreground = run_cell(page, CELLS[-1].replace(" --background", ""))
        expect(foreground.get_by_role("button", name="Stop")).to_be_visible()
        steer("10", "11")
        foreground.get_by_role("button", name="Stop").click()

        expect(run_cell(page, "%tpu_disconnect --release").locator(".jp-InputPrompt")).to_have_text(re.compile(r"\d"))
        expect(steering.locator("input")).to_be_disabled()
        expect(foreground.get_by_label("Smoothing")).to_be_visible()
        page.evaluate("jupyterapp.shell.currentWidget.sessionContext.shutdown()")
        expect(page.locator(".view")).to_have_count(0)
        expect(foreground.locator("img").first).to_be_visible()


@pytest.mark.parametrize("name", ["04-training"])
def test_run_all_takes_the_slider_and_goes_on_after_stop(name, tmp_path):
    expect.set_options(timeout=180_000)
    with open_lab(NOTEBOOKS / f"{name}.ipynb", tmp_path) as page:
        run_all(page)
        resumed = cell(page, "--name resumed")
        expect(resumed).to_contain_text("rate 0.01")
        cell(page, "FloatLogSlider").get_by_role("slider").press("ArrowLeft")
        expect(resumed).to_contain_text(f"rate {10**-2.05:.4g}")
        resumed.get_by_role("button", name="Stop").click()
        expect(cell(page, "waiting for step").locator(".jp-OutputArea")).to_contain_text("the run is stopped")
        expect(cell(page, "def next_token").locator(".jp-OutputArea")).to_contain_text("checkpoints kept")
