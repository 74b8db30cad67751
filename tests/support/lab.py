"""JupyterLab on loopback, in a headless Chromium."""

import contextlib
import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import nbformat
from playwright.sync_api import sync_playwright

from tests.support.processes import wait_until

CHROMIUM = os.getenv("CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
_QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
_QUIET += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def open_lab(notebook, directory, theme="JupyterLab Light", height=1000):
    shutil.copy(notebook, directory)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    for plugin, values in {
        "apputils-extension/themes": {"theme": theme},
        "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
        "notebook-extension/tracker": {"windowingMode": "none"},
    }.items():
        settings = Path(directory, f".settings/@jupyterlab/{plugin}.jupyterlab-settings")
        settings.parent.mkdir(parents=True, exist_ok=True)
        settings.write_text(json.dumps(values))
    token = secrets.token_hex()
    env = os.environ | {"JUPYTER_TOKEN": token, "RAY_TMPDIR": str(directory)}
    env |= {
        f"JUPYTER{name}_DIR": f"{directory}/.settings"
        for name in ("LAB_SETTINGS", "LAB_WORKSPACES", "_CONFIG", "_RUNTIME")
    }
    command = [sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root", "--ip=127.0.0.1", f"--port={port}"]
    command += ["--expose-app-in-browser", "--LabApp.news_url=", "--LabApp.extension_manager=readonly"]
    command += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    with (
        subprocess.Popen(command, cwd=directory, env=env, stderr=subprocess.DEVNULL) as server,
        sync_playwright() as driver,
    ):
        try:
            wait_until(lambda: _is_listening(port))
            browser = driver.chromium.launch(executable_path=CHROMIUM, args=_QUIET)
            page = browser.new_page(viewport={"width": 1180, "height": height})
            page.set_default_timeout(120_000)
            page.goto(f"http://127.0.0.1:{port}/lab/tree/{Path(notebook).name}?token={token}")
            page.wait_for_function(
                "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status === 'idle'"
            )
            page.evaluate("jupyterapp.shell.collapseLeft()")
            yield page
        finally:
            server.terminate()


def run_all(page):
    page.evaluate("jupyterapp.commands.execute('notebook:run-all-cells')")


def cell(page, source):
    return page.locator(".jp-CodeCell").filter(has=page.locator(".cm-content", has_text=source)).first


def start_cell(page, source):
    """Adds a cell at the end and starts it."""
    page.evaluate(
        """source => {
            const notebook = jupyterapp.shell.currentWidget.content;
            notebook.model.sharedModel.addCell({cell_type: "code", source, metadata: {trusted: true}});
            notebook.activeCellIndex = notebook.widgets.length - 1;
            jupyterapp.commands.execute("notebook:run-cell");
        }""",
        source,
    )


def write_notebook(path, *sources):
    cells = [nbformat.v4.new_code_cell(source) for source in sources]
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernel}), path)
    return path


def run_cell(page, source):
    """Starts a new cell, and gives it."""
    number = page.locator(".jp-CodeCell").count()
    start_cell(page, source)
    return page.locator(".jp-CodeCell").nth(number)


def save_and_reload(page):
    page.evaluate("jupyterapp.shell.currentWidget.context.save()")
    page.reload()
    page.wait_for_function("window.jupyterapp?.shell.currentWidget?.context?.isReady")


def point_at(element, across, down):
    """Moves the pointer to a place in an element, given as shares of its width and its height."""
    element.scroll_into_view_if_needed()
    box = element.bounding_box()
    element.page.mouse.move(box["x"] + across * box["width"], box["y"] + down * box["height"])


def set_theme(page, theme):
    page.evaluate("theme => jupyterapp.commands.execute('apputils:change-theme', {theme})", theme)
    page.wait_for_function("theme => document.body.dataset.jpThemeName === theme", arg=theme)
    page.locator("#jupyterlab-splash").wait_for(state="detached")
