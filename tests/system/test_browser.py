"""Views in JupyterLab, in Chromium. The tests share one page, and the last of them ends its kernel."""

import os
import re
import subprocess
import sys

import nbformat
import numpy as np
import pytest
from playwright.sync_api import expect

from tests.support import REPOSITORY
from tests.support.lab import CHROMIUM, cell, open_lab, point_at, run_all, run_cell, save_and_reload, set_theme
from tests.support.processes import wait_until
from tests.support.traces import save_session, steady

pytestmark = pytest.mark.skipif(not CHROMIUM and not os.getenv("CI"), reason="no chromium on PATH, or in $CHROMIUM")
QUICKSTART = REPOSITORY / "notebooks" / "01-quickstart.ipynb"
MARKUP = "<img src=x class=injected>$a$"
VALUES = """%%tpu
data = np.arange(1024 * 2048, dtype=np.float32).reshape(1024, 2048); data[700, 1500] = np.nan
v = jax.make_array_from_callback(data.shape, on("data", "model"), lambda index: data[index])
"""
ENDLESS = """%%tpu_train --name {}
import time
for i in tpunb.steps(None): tpunb.report(loss=1 / (i + 1), mine=i + tpunb.host_index(), word=f"w{{i}}"); time.sleep(0.02)"""

OUTAGE = """%tpu print("beside", "the run")
import tpunb, unittest.mock
outage = unittest.mock.patch.object(tpunb.current()._session.remote, "_call_once", side_effect=ConnectionRefusedError)
outage.start();"""
ROWS_OF_BLUE = """canvas => {
    const {data, width} = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
    const rows = new Set();
    for (let n = 0; n < data.length; n += 4) if (data[n + 3] > 80 && data[n + 2] > data[n] + 80) rows.add(n / 4 / width | 0);
    return rows.size;
}"""
BRIGHTEST = """canvas => {
    const {data} = canvas.getContext("2d").getImageData(0, 0, 35, 100);  // the labels of the y axis
    return Math.max(...data.filter((_, n) => n % 4 === 0 && data[n + 3] > 100));
}"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("lab")


@pytest.fixture(scope="module")
def lab(folder):
    expect.set_options(timeout=40_000)
    with open_lab(QUICKSTART, folder) as page:
        page.set_viewport_size({"width": 900, "height": 1100})
        run_all(page)
        expect(cell(page, "%tpu_status")).to_contain_text("Nothing is running", timeout=120_000)
        yield page


@pytest.fixture
def page(lab):
    """Fails the test if tpunb's code raises in the page, or if anything is fetched from elsewhere."""
    troubles = []

    def on_error(error):
        troubles.extend([error.stack] if "blob:" in (error.stack or "") else [])

    def on_request(request):
        troubles.extend([] if re.match(r"(blob:)?http://127\.0\.0\.1:|data:", request.url) else [request.url])

    lab.on("pageerror", on_error)
    lab.on("request", on_request)
    yield lab
    lab.remove_listener("pageerror", on_error)
    lab.remove_listener("request", on_request)
    assert not troubles


def live(code_cell):
    view = code_cell.locator(".view").first
    expect(view).to_be_visible()
    return view


def step_of(view):
    match = re.search(r"([\d,]+) steps", view.inner_text())
    return int(match[1].replace(",", "")) if match else 0


def wait_for_steps(view, more=20):
    before = step_of(view)
    wait_until(lambda: step_of(view) > before + more)


def test_the_quickstart_runs(page):
    expect(cell(page, "%tpu_connect")).to_contain_text("SIMULATED")
    expect(cell(page, "%tpu_pull")).to_contain_text("Test accuracy: ")
    assert page.locator("[data-mime-type='application/vnd.jupyter.stderr']").count() == 0


def test_a_shard_a_chip_a_host_and_a_row_light_each_other(page):
    view = live(cell(page, "%tpu_sharding w"))
    readout, (tiles, chips) = view.locator(".readout"), view.locator(".panel").all()
    view.get_by_text("Slices by device").click()
    point_at(chips.get_by_text("2049", exact=True), 0.5, 0.5)
    expect(readout).to_have_text(
        "device 2049 · host 1 · chip (3, 0, 0) · data=0, model=3 · holds [0:256, 3072:4096] · 1 MiB"
    )
    expect(view.locator("tr.lit")).to_contain_text("[0:256, 3072:4096]")
    lit, label = tiles.locator(".lit").bounding_box(), tiles.get_by_text("device 2049").bounding_box()
    assert lit["x"] < label["x"] < lit["x"] + lit["width"] and lit["y"] < label["y"] < lit["y"] + lit["height"]
    point_at(chips.get_by_text("host 2"), 0.5, 0.5)
    expect(view.locator("tr.lit")).to_have_count(4)
    view.locator("tbody tr").last.hover()
    expect(readout).to_contain_text("device 6147 · host 3")

    page.mouse.move(0, 0)
    view.get_by_label("Colour by").select_option("groups along data")
    view.get_by_label("Who holds").click()
    page.keyboard.type("300, -1\n")
    expect(readout).to_contain_text("w[300, 4095] is on device 2051 · host 1 · chip (3, 1, 0)")
    expect(readout).to_contain_text("its group is 2049, 2051, 6145, 6147")
    expect(view.locator("details")).to_have_attribute("open", "")
    cells_before = page.locator(".jp-CodeCell").count()
    page.keyboard.type("abdd\n")  # which are commands of JupyterLab's, too
    expect(view.locator(".refusal")).to_contain_text("Can't read '300, -1abdd' as an index")
    expect(view.get_by_label("Who holds")).to_have_value("300, -1")
    assert page.locator(".jp-CodeCell").count() == cells_before

    tiles.focus()
    for key in ("ArrowRight", "ArrowRight", "ArrowDown"):
        page.keyboard.press(key)
    expect(readout).to_contain_text("holds [256:512, 1024:2048]")


def test_values_zoom_down_to_numbers(page):
    run_cell(page, VALUES)
    view = live(run_cell(page, "%tpu_inspect v"))
    readout, index, grid = view.locator(".readout"), view.get_by_label("Index"), view.locator(".grid")
    point_at(grid.locator("image").first, 0.003, 0.004)
    expect(readout).to_contain_text(f"[0:13, 0:16]: mean {6 * 2048 + 7.5}, min 0, max {12 * 2048 + 15} · device 0")

    view.get_by_role("button", name="NaN at [700, 1500]").click()
    expect(grid.get_by_text(str(699 * 2048 + 1500))).to_be_visible()
    point_at(grid.locator("image").first, 0.5, 0.5)
    expect(readout).to_have_text("[700, 1500] = NaN · device 6144 · host 3")
    page.mouse.down()
    point_at(grid.locator("image").first, 0.5 - 2 / 7, 0.5)
    page.mouse.up()
    expect(index).to_have_value("[695:706, 1499:1506]")

    view.get_by_role("button", name="Show all").click()
    expect(index).to_have_value("[:, :]")
    grid.focus()
    point_at(grid.locator("image").first, 0.25, 0.25)
    page.mouse.wheel(0, -173)  # half as far in each direction
    expect(index).to_have_value(re.compile(r"\[1[23]\d:6[34]\d, 2[56]\d:12[789]\d\]"))
    view.get_by_label("Show", exact=True).select_option("histogram")
    rows, columns = np.diff(np.array(re.findall(r"\d+", index.input_value()), int).reshape(2, 2)).ravel()
    expect(view).to_contain_text(f"{rows * columns:,} finite values")
    expect(view.get_by_role("button", name="Zoom in")).to_be_disabled()

    expect(run_cell(page, "%tpu tpunb.forget()").locator(".jp-InputPrompt")).to_have_text(re.compile(r"\d"))
    view.get_by_role("button", name="NaN at [700, 1500]").click()  # the hosts now have no copy to zoom into
    expect(index).to_be_disabled()
    expect(index).to_have_value("[:, :]")
    expect(view.locator(".tools button:enabled")).to_have_count(0)
    point_at(grid.locator("image").first, 0.003, 0.004)
    expect(readout).to_contain_text("[0:13, 0:16]: mean")
    view.get_by_label("Show", exact=True).select_option("mean")
    expect(grid).to_contain_text("Each cell is the mean")
    expect(view.locator(".refusal")).to_contain_text("run %tpu_inspect again")


@pytest.mark.parametrize(
    ("array", "read"),
    [
        ("np.float32([1, 9 + 100 * tpunb.host_index(), 1])", "[1] = 9 to 309, as the hosts differ"),
        ("np.array([1, 2**62 + 3, 1])", "[1] = 4.611686018427388e+18"),
    ],
)
def test_a_value_that_is_not_one_exact_number_is_not_read_as_one(page, array, read):
    view = live(run_cell(page, f"%tpu_inspect {array}"))
    point_at(view.locator(".grid image").first, 0.5, 0.5)
    expect(view.locator(".readout")).to_have_text(read)


def test_a_curve_has_gaps_where_it_has_no_values_to_draw(page):
    loop = "for n in tpunb.steps(100): tpunb.report(loss=np.nan if 20 <= n < 40 else -1 if 60 <= n < 80 else n + 1)"
    view = live(run_cell(page, f"%%tpu_train\n{loop}"))
    expect(view).to_contain_text("finished")
    view.get_by_label("Scale").select_option("log")
    view.scroll_into_view_if_needed()
    expect(view).to_contain_text("log scale, without values ≤ 0")
    is_blue = """canvas => {
        const {data, width} = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
        const columns = Array(width).fill(0);
        for (let n = 0; n < data.length; n += 4) if (data[n + 3] > 80 && data[n + 2] > data[n] + 80) columns[n / 4 % width] = 1;
        return columns.join("");
    }"""
    wait_until(lambda: len(re.findall("1+", view.locator("canvas").first.evaluate(is_blue))) == 3)


def test_a_smoothed_constant_is_flat_and_charts_follow_the_theme(page):
    view = live(run_cell(page, "%%tpu_train\nfor n in tpunb.steps(100): tpunb.report(lr=3e-4)"))
    expect(view).to_contain_text("finished")
    canvas = view.locator("canvas").first
    canvas.scroll_into_view_if_needed()
    view.get_by_label("Smoothing").fill("1")
    point_at(canvas, 0.5, 0.5)
    expect(view.locator(".values").first).to_contain_text("(smoothed 0.0003)")
    assert 1 <= canvas.evaluate(ROWS_OF_BLUE) <= 3
    set_theme(page, "JupyterLab Dark")
    wait_until(lambda: canvas.evaluate(BRIGHTEST) > 200 and canvas.evaluate(ROWS_OF_BLUE))
    set_theme(page, "JupyterLab Light")
    wait_until(lambda: canvas.evaluate(BRIGHTEST) < 200 and canvas.evaluate(ROWS_OF_BLUE))


def test_a_second_view_of_an_output_leaves_the_first_its_controls(page):
    added = run_cell(page, "%tpu_mesh mesh  ")
    live(added)
    added.locator(".jp-InputPrompt").click()
    page.evaluate("jupyterapp.commands.execute('notebook:create-output-view')")
    expect(page.locator(".jp-LinkedOutputView").get_by_label("Colour by")).to_be_visible()
    expect(added.get_by_label("Colour by")).to_be_visible()
    page.locator("#jp-main-dock-panel .lm-TabBar-tab", has_text="Output View").locator(
        ".lm-TabBar-tabCloseIcon"
    ).click()
    added.get_by_label("Colour by").select_option("groups along model")
    expect(added).to_contain_text("4 groups of 4 devices")


def test_a_tree_sorts_filters_and_opens_its_leaves(page):
    view = live(run_cell(page, f"%tpu_sharding {{'{MARKUP}': x, 'big': w, 'layers': [params] * 3}}"))
    names = view.locator(".name")
    view.get_by_role("button", name="Per device").click()
    expect(names.first).to_have_text("big")
    view.get_by_label("Filter").fill("layers[1].out")
    expect(names).to_have_text(["layers[0-2].out ×3", "layers[1].out"])
    names.last.click()
    expect(view.locator(".detail .heading")).to_contain_text("layers[1].out: float32[128, 10], P(model, None)")
    view.get_by_label("Filter").fill("img")
    expect(names).to_contain_text([MARKUP])
    assert page.locator(".injected, mjx-container").count() == 0


def test_a_background_dashboard_moves_beside_other_cells_and_after_a_reload(page):
    view = live(run_cell(page, ENDLESS.format("behind --background")))
    busy = run_cell(page, "import os, time\nwhile not os.path.exists('enough'): time.sleep(0.1)")
    wait_for_steps(view)
    expect(busy.locator(".jp-InputPrompt")).to_have_text("[*]:")
    loss, mine = (view.locator(".chart", has=page.locator("b", has_text=name)).first for name in ("loss", "mine"))
    point_at(loss.locator(".plot"), 0.5, 0.5)
    expect(mine.locator(".values > div")).to_have_count(4)
    value, step = re.match(r"([\d.e-]+) at step (\d+)", loss.locator(".values").inner_text()).groups()
    assert float(value) == pytest.approx(1 / (int(step) + 1), rel=1e-6)
    expect(loss.locator(".values")).not_to_contain_text(re.compile(rf"at step {step}\b"))  # the axis grows under it

    view.get_by_role("button", name="host 1").click()
    point_at(loss.locator(".plot"), 0.4, 0.5)
    page.mouse.down()
    point_at(loss.locator(".plot"), 0.7, 0.5)
    page.mouse.up()
    expect(view.get_by_role("button", name="Reset zoom")).to_be_visible()
    expect(mine.locator(".values > div")).to_contain_text(["host 0", "host 2", "host 3"])
    view.get_by_label("Scale").select_option("log")
    expect(loss).to_contain_text("log scale")
    view.get_by_label("Earlier reports of word").fill("0")
    expect(view.locator(".reel")).to_contain_text("w0")

    save_and_reload(page)  # while the kernel is still busy
    view = live(cell(page, "--name behind"))
    wait_for_steps(view)
    view.get_by_role("button", name="Stop").click()
    expect(view.locator(".heading")).to_contain_text("stopped")
    expect(view.get_by_role("button", name="Stop")).to_be_hidden()
    page.evaluate("jupyterapp.serviceManager.contents.save('enough', {type: 'file', format: 'text', content: ''})")


def test_pause_frees_the_notebook_and_a_dashboard_outlives_a_lost_network(page):
    view = live(run_cell(page, ENDLESS.format("held")))
    heading = view.locator(".heading")
    wait_for_steps(view, 5)
    view.get_by_role("button", name="Pause").click()
    expect(heading).to_contain_text("paused")
    looked = run_cell(page, "%tpu print('held after', i + 1, 'steps')")
    expect(looked).to_contain_text(re.compile(r"held after \d+ steps"))
    wait_until(lambda: f"held after {step_of(view)} steps" in looked.inner_text())
    view.get_by_role("button", name="Resume").click()
    wait_for_steps(view, 5)

    expect(run_cell(page, OUTAGE)).to_contain_text("[hosts 0-3] beside the run")
    expect(heading).to_contain_text("out of reach")
    expect(heading.get_by_role("button")).to_have_count(0)
    run_cell(page, "outage.stop()")
    wait_for_steps(view, 5)
    stopped = run_cell(page, "%tpu_stop")
    expect(heading).to_contain_text("stopped")
    expect(stopped).to_contain_text("per step")
    assert stopped.locator("canvas, img").count() == 0


def test_stop_works_in_the_foreground_and_views_work_after_a_reload(page):
    view = live(run_cell(page, ENDLESS.format("clicked")))
    wait_for_steps(view)
    view.get_by_role("button", name="Stop").click()
    expect(view.locator(".heading")).to_contain_text("stopped")
    expect(cell(page, "--name clicked").locator(".jp-InputPrompt")).to_have_text(re.compile(r"\d"))
    save_and_reload(page)
    view = live(cell(page, "%tpu_mesh mesh"))
    view.get_by_label("Colour by").select_option("groups along model")
    expect(view).to_contain_text("4 groups of 4 devices that communicate along model")


def test_a_profiles_timeline_answers_the_pointer_and_the_keys(page, folder):
    late = steady(gap=6, first=7)
    late.tpu.op(MARKUP, "loop fusion", 34, 4)  # in the idle time of the step that is drawn
    for start in range(1, 81, 16):  # among more operations than the table is sent at first
        late.tpu.op("fusion.9", "loop fusion", start + 0.2, 0.5)
    for number in range(30):
        late.tpu.op(f"long.{number}", "loop fusion", 100 + 3 * number, 3)
    save_session(folder / "logs", [steady(wait=7), late])
    view = live(run_cell(page, "%tpu_profile --open logs"))
    plot, readout = view.locator(".timeline .plot"), view.locator(".timeline .readout")
    point_at(plot, 0.9, 0.25)
    expect(readout).to_contain_text(
        "psum.2 · 7 ms (44% of the step), from 9 ms · host 0, TPU:0 · all-reduce, from model.py, line 20"
    )
    point_at(plot, 0.25, 0.65)
    expect(readout).to_contain_text(MARKUP)
    page.mouse.down(click_count=2)
    page.mouse.up(click_count=2)
    expect(view.locator(".timeline .tools")).to_contain_text("8 ms of 16 ms")
    plot.press("ArrowRight")
    expect(readout).to_contain_text("fusion.1 · 9 ms (56% of the step), from 6 ms · host 1")
    plot.press("Escape")
    expect(view.locator(".timeline .tools")).not_to_contain_text("of 16 ms")

    page.mouse.move(0, 0)
    view.get_by_label("Filter").first.fill("fusion.9")
    view.get_by_role("button", name="fusion.9").click()
    expect(readout).to_contain_text("fusion.9 · 500 µs (3.1% of the step)")
    expect(view.locator(".timeline .tools")).to_contain_text("2 ms of 16 ms")
    expect(plot).to_be_in_viewport()

    # The brightest pixel of the first host's name:
    ink = "canvas => Math.max(...canvas.getContext('2d').getImageData(0, 0, 30, 17).data.filter((_, n) => n % 4 == 0))"
    for theme, is_bright in (("Dark", True), ("Light", False)):
        page.evaluate(f"jupyterapp.commands.execute('apputils:change-theme', {{theme: 'JupyterLab {theme}'}})")
        wait_until(lambda: (plot.locator("canvas").evaluate(ink) > 128) == is_bright)  # noqa: B023
        expect(page.locator("#jupyterlab-splash")).to_have_count(0)
    assert view.locator(".injected").count() == 0


def test_markup_stays_text(page):
    cells = [
        f"%%tpu\nglobals()['{MARKUP}'] = x + 1; print('{MARKUP}')",
        "%tpu_memory",
        f"%tpu_inspect {{'{MARKUP}': x / 0}}",
        f"%%tpu\nraise ValueError('{MARKUP}')",
        f"%%tpu_train --name '{MARKUP[:-3]}'\ntpunb.report({{'{MARKUP}': 1, 'text': '{MARKUP}'}})",
        f"%tpu_runs '{MARKUP[:-3]}' clicked",
        "%tpu_logs --tail 5",
    ]
    for source in cells:
        added = run_cell(page, source)
        expect(added.locator(".jp-InputPrompt")).to_have_text(re.compile(r"\d"))
        is_view = re.match("%tpu_(memory|inspect|runs)|%%tpu_train", source)
        expect(live(added) if is_view else added.locator(".jp-OutputArea").first).to_contain_text(MARKUP[:-3])
    assert page.locator(".injected, mjx-container").count() == 0


def assert_static(page):
    picture = cell(page, "%tpu_sharding w").locator("img").first
    expect(picture).to_be_visible()
    assert picture.evaluate("image => image.naturalWidth") > 800
    expect(page.locator(".view")).to_have_count(0)
    assert page.locator(".jp-OutputArea").get_by_text(re.compile("Loading widget|Error displaying")).count() == 0
    assert page.locator(".jp-OutputArea button, .jp-OutputArea select").count() == 0


def test_without_its_kernel_a_view_is_its_picture(page, folder):
    live(cell(page, "%tpu_sharding w"))
    page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
    assert_static(page)
    save_and_reload(page)
    assert_static(page)

    saved = folder / QUICKSTART.name
    assert "jupyter.widget" not in saved.read_text()
    untrusted = nbformat.read(saved, 4)
    untrusted.cells[0].source += " "  # which breaks its signature
    nbformat.write(untrusted, saved)
    page.reload()
    assert_static(page)
    subprocess.run([sys.executable, "-m", "nbconvert", "--to", "html", saved], check=True, capture_output=True)
    assert saved.with_suffix(".html").read_text().count("data:image/png") >= 8
