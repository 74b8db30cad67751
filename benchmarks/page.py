"""How long the page takes over a frame while the user points and zooms, beside a frame in which nothing changes."""

import json
import tempfile
import time
from pathlib import Path

import numpy as np
from playwright.sync_api import expect

from benchmarks.timing import interleaved, report
from tests.support import REPOSITORY
from tests.support.lab import open_lab, run_cell, write_notebook

SHARDING = """
import sys; sys.path.insert(0, {repository!r})
from tests.support.topologies import slice_info
from tpunb.arrays.layout import Layout, LayoutKind, MeshInfo
from tpunb.views.arrays.sharding import ShardingView
mesh = MeshInfo(("data", "model"), ({count} // 8, 8), tuple(range({count})))
ShardingView(slice_info({name!r}), "w", Layout(({count} * 8, 4096), "float32", 32, LayoutKind.NAMED, mesh, (("data",), ("model",))))
"""
FRAMES = """async (element, action) => {
    const {x, y, width, height} = element.getBoundingClientRect(), start = performance.now();
    for (let n = 0; n < 60; n++) {
        const place = {clientX: x + width * (0.2 + n / 100), clientY: y + height * (0.2 + n / 100)};
        if (action === "point") element.dispatchEvent(new PointerEvent("pointermove", place));
        if (action === "zoom") element.dispatchEvent(new WheelEvent("wheel", {...place, ctrlKey: true, deltaY: n % 2 ? 20 : -20}));
        await new Promise(requestAnimationFrame);
    }
    return (performance.now() - start) / 60 / 1000;
}"""


def write_run(folder, name, steps):
    header = {
        "format": "tpunb-run",
        "version": 1,
        "id": name,
        "name": name,
        "time": 0,
        "slice": "v6e-4",
        "simulated": True,
    }
    lines = [header | {"ranks": 1, "peak_flops": 0, "tokens_per_step": None, "flops_per_step": None}]
    rng = np.random.default_rng(0)
    for first in range(0, steps, 10_000):
        numbers = np.arange(first, first + 10_000)
        loss = (2 + 3 * np.exp(-5 * numbers / steps) + rng.normal(0, 0.1, 10_000)).round(4)
        columns = {"step": numbers.tolist(), "time": numbers.tolist(), "values": {"loss": loss.tolist()}}
        lines.append({"type": "metrics", "host": 0, "rank": 0, **columns})
    path = Path(folder, f".tpunb/runs/{name}.jsonl")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))


def measure(title, element, action):
    contestants = {"tpunb": action, "an idle frame": "nothing"}
    element.scroll_into_view_if_needed()
    report(title, interleaved({name: lambda a=a: element.evaluate(FRAMES, a) for name, a in contestants.items()}, 3))


def wait_for_last_step(plot, steps):
    while f"step {steps - 1:,}" not in plot.inner_text():
        plot.scroll_into_view_if_needed()
        plot.dispatch_event("pointermove", {"clientX": 10_000})
        time.sleep(0.2)


def main():
    expect.set_options(timeout=300_000)
    with tempfile.TemporaryDirectory() as source, tempfile.TemporaryDirectory() as folder:
        for steps in (10**6, 10**7):
            write_run(folder, f"run{steps}", steps)
        with open_lab(write_notebook(Path(source, "page.ipynb"), ""), folder) as page:
            for name, count in (("v5p-2048", 1024), ("tpu7x-10240", 10_240)):
                cell = run_cell(page, SHARDING.format(repository=str(REPOSITORY), name=name, count=count))
                measure(f"Pointing among {count:,} devices, per frame", cell.locator(".panel").first, "point")
            for steps in (10**6, 10**7):
                plot = run_cell(page, f"%reload_ext tpunb\n%tpu_runs run{steps}").locator(".plot").first
                wait_for_last_step(plot, steps)
                for action in ("point", "zoom"):
                    measure(f"A curve of {steps:,} steps, per frame: {action}", plot, action)


if __name__ == "__main__":
    main()
