"""Takes the manual's pictures in JupyterLab, on a simulated slice. `make pictures` runs it."""

import tempfile
import time
from pathlib import Path

import nbformat
from playwright.sync_api import expect

from tests.support.lab import open_lab, point_at, run_all, run_cell, write_notebook
from tests.support.notebooks import NOTEBOOKS

IMAGES = Path(__file__).with_name("images")
WAVES = """%%tpu
import jax, jax.numpy as jnp
mesh = jax.make_mesh((4, 4), ("data", "model"), (jax.sharding.AxisType.Auto,) * 2)
make = lambda: (jnp.sin(jnp.arange(1024)[:, None] / 80) * jnp.cos(jnp.arange(2048) / 170)).at[700, 1300].set(jnp.nan)
w = jax.jit(make, out_shardings=jax.NamedSharding(mesh, jax.P("data", "model")))()"""
TRAINING = """%%tpu_train --name baseline --background --tokens-per-step 1024
batches = batches_from(0)
for step in tpunb.steps(2000):
    state, loss, grad_norm = train_step(state, next(batches), 1e-2)
    tpunb.report(loss=loss, grad_norm=grad_norm)"""


def cells_of(name, start):
    """The cells of an example notebook that begin with some text."""
    return [
        cell.source for cell in nbformat.read(NOTEBOOKS / f"{name}.ipynb", 4).cells if cell.source.startswith(start)
    ]


def shown(page, source, part=".view"):
    cell = run_cell(page, source)
    expect(cell.locator(part).first).to_be_visible()
    return cell


def save(cell, name):
    time.sleep(0.5)
    cell.locator(".jp-OutputArea-output").last.screenshot(path=IMAGES / f"{name}.png")


def take_the_first(page):
    run_all(page)
    cell = page.locator(".jp-CodeCell").last
    expect(cell.locator(".grid")).to_be_visible()
    page.locator(".jp-CodeCell").nth(1).evaluate("cell => cell.scrollIntoView()")
    point_at(cell.locator(".grid image").first, 0.34, 0.37)
    time.sleep(0.5)
    page.screenshot(path=IMAGES / "lab.png")


def take_arrays(page):
    cell = shown(page, "%tpu_mesh mesh")
    point_at(cell.get_by_text("2050", exact=True), 0.5, 0.5)
    save(cell, "mesh")
    cell = shown(page, "%tpu_inspect w")
    cell.get_by_role("button", name="NaN at").click()
    expect(cell.get_by_label("Index")).to_have_value("[700, 1300]")
    time.sleep(1)
    point_at(cell.locator(".grid image").first, 0.5, 0.5)
    save(cell, "inspect")
    run_cell(page, cells_of("03-seeing", "%%tpu --setup")[0])
    cell = shown(page, """%tpu_sharding params["layers"][0]["experts"]""")
    point_at(cell.locator(".panel").first, 0.5, 0.4)
    save(cell, "sharding")
    save(shown(page, "%tpu_sharding params"), "tree")


def take_programs(page):
    arrays, model = cells_of("05-planning", "%%tpu\n")[:2]
    run_cell(page, arrays)
    save(shown(page, "%tpu_collective --axis model all_to_all x", "img"), "collective")
    run_cell(page, model)
    cell = shown(page, "%tpu_comms train_step(state, batch)", "img")
    cell.evaluate("cell => cell.querySelectorAll('details').forEach(section => section.open = false)")
    save(cell, "comms")
    run_cell(page, """%tpu train_step = make_step(hidden_spec=P("data", None, "model"))""")
    save(shown(page, cells_of("05-planning", "%tpu_plan --mesh data=-1,model=4")[0], "details"), "plan")
    save(shown(page, cells_of("05-planning", "%tpu_plan --mesh data=-1,model=-1")[0], "img"), "search")


def take_dashboard(page):
    run_cell(page, "%tpu_disconnect\n%tpu_connect --simulate v4-16")
    run_cell(page, cells_of("04-training", "%%tpu --setup")[0])
    cell = shown(page, TRAINING)
    expect(cell.get_by_text("of 2,000 steps").last).to_contain_text("steps")
    time.sleep(35)
    point_at(cell.locator(".plot").first, 0.4, 0.5)
    save(cell, "dashboard")


def take_profile(page):
    run_cell(page, "%tpu_stop")
    run_cell(page, cells_of("08-profiling", "%%tpu\n")[0])
    run_cell(page, cells_of("08-profiling", "%%tpu_train")[0])
    cell = shown(page, "%tpu_profile --steps 3", ".timeline")
    point_at(cell.locator(".plot"), 0.45, 0.1)
    save(cell, "profile")


def main():
    expect.set_options(timeout=120_000)
    with tempfile.TemporaryDirectory() as source, tempfile.TemporaryDirectory() as folder:
        first = "%load_ext tpunb\n%tpu_connect --simulate v6e-16", WAVES, "%tpu_inspect w"
        with open_lab(write_notebook(Path(source, "slice.ipynb"), *first), folder, height=880) as page:
            take_the_first(page)
            page.set_viewport_size({"width": 1180, "height": 1700})
            for take in (take_arrays, take_programs, take_dashboard, take_profile):
                take(page)


if __name__ == "__main__":
    main()
