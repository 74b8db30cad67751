import os
import re

import pytest
from playwright.sync_api import expect

from tests.support import REPOSITORY
from tests.support.lab import CHROMIUM, cell, open_lab, run_all, start_cell

pytestmark = pytest.mark.skipif(not CHROMIUM and not os.getenv("CI"), reason="no chromium on PATH, or in $CHROMIUM")
QUICKSTART = REPOSITORY / "notebooks" / "01-quickstart.ipynb"


def test_the_quickstart_in_jupyterlab(tmp_path):
    expect.set_options(timeout=30_000)
    with open_lab(QUICKSTART, tmp_path) as page:
        run_all(page)
        expect(cell(page, "%tpu_status")).to_contain_text("Nothing is running")
        expect(cell(page, "%tpu_connect")).to_contain_text("SIMULATED")
        expect(cell(page, "%tpu_pull")).to_contain_text("Test accuracy: ")
        assert page.locator("[data-mime-type='application/vnd.jupyter.stderr']").count() == 0

        sharding = cell(page, "%tpu_sharding w")
        picture = sharding.locator("img")
        assert picture.evaluate("image => image.naturalWidth") > 1000
        before = picture.get_attribute("src")
        sharding.get_by_label("Device").select_option(index=6)
        expect(sharding).to_contain_text("on host 1, chip (3, 0, 0), holding [0:256, 3072:4096]")
        assert picture.get_attribute("src") != before
        sharding.get_by_label("Axis").select_option("data")
        expect(sharding).to_contain_text("on hosts 1,3")

        start_cell(page, "%tpu_sharding {'<img src=x class=injected>$a$': w, 'other': x}")
        tree = cell(page, "injected").locator(".jp-OutputArea").first
        expect(tree.locator("table")).to_contain_text("<img src=x class=injected>$a$")
        assert page.locator(".injected, mjx-container").count() == 0
        tree.get_by_label("Leaf").select_option("other")
        expect(tree).to_contain_text("other: float32[1536, 64], P(data, None)")

        start_cell(
            page,
            "%%tpu_train --name clicked\nimport time\nfor i in tpunb.steps(None): tpunb.report(loss=1 / (i + 1)); time.sleep(0.01)",
        )
        training = cell(page, "--name clicked")
        expect(training.locator("img[alt^='A curve']")).to_be_visible()
        training.get_by_role("button", name="Stop").click()
        expect(training).to_contain_text("clicked: stopped")
        expect(training.get_by_role("button", name="Stop")).to_have_count(0)
        assert_markup_stays_text(page)


def assert_markup_stays_text(page):
    markup = "<img src=x class=injected>"
    cells = [
        f"%%tpu\nglobals()['{markup}'] = x + 1; print('{markup}')",
        "%tpu_memory",
        f"%tpu_inspect {{'{markup}': x / 0}}",
        f"%%tpu\nraise ValueError('{markup}')",
        f"%%tpu_train --name '{markup}'\ntpunb.report({{'{markup}': 1, 'text': '{markup}'}})",
        f"%tpu_runs '{markup}'",
        "%tpu_logs --tail 5",
    ]
    for source in cells:
        start_cell(page, source)
        added = page.locator(".jp-CodeCell").last
        expect(added.locator(".jp-OutputArea").first).to_contain_text(markup)
        expect(added.locator(".jp-InputPrompt")).to_have_text(re.compile(r"\d"))
    assert page.locator(".injected").count() == 0
