"""One simulated v6e-16 for all the tests in this folder.

A test asks for `tpu` (the Python API), `kernel` (magics, in a real kernel) or `cluster` (the address of the free slice).
With the first two it starts from the variables of `PRELUDE`, and with `tpu` also from those of its module's `SETUP`,
whatever earlier tests did.
"""

from pathlib import Path

import pytest

import tpunb
from tests.support.kernel import Kernel
from tests.support.slices import PRELUDE, simulated_cluster
from tpunb.protocol.notebook import ReadReplay
from tpunb.protocol.setup_cells import SetupCell

# Saved variables are kept outside the namespace, where tests would see them.
SAVING = """
def restore_variables(name):
    saved, variables = sys.saved_variables, globals()
    variables.clear()
    variables.update(saved.get(name, saved[""]))
    variables["_in_use"] = []  # a variable of the cells' own keeps scripts in these workers; new ones take a second
    return name in saved
def save_variables(name):
    sys.saved_variables = {"": sys.saved_variables[""], name: dict(globals())}
sys.saved_variables = {"": dict(globals())}
"""


class SharedConnection:
    """A connection that lasts from test to test, as new workers would import the libraries again."""

    def __init__(self, address):
        self.address, self._tpu = address, None

    def prepare(self, setup):
        if self._tpu and self._tpu.closed:
            self.release()
        steps = self._tpu._session.remote.call(ReadReplay()) if self._tpu else []
        if sum(isinstance(step, SetupCell) for step in steps) > 1:  # setup cells can't be taken back
            self.release()
        if not self._tpu:
            self._tpu = tpunb.connect(self.address)
            self._tpu.run(PRELUDE + SAVING, setup=True)
        try:
            is_set_up = self._tpu.pull(f"restore_variables({setup!r})")
        except tpunb.HostLostError:
            self._tpu.restart(replay=True)
            is_set_up = False
        if not is_set_up:
            self._tpu.run(f"{setup}\nsave_variables({setup!r})")
        return self._tpu

    def release(self):
        if self._tpu:
            self._tpu.disconnect()
        self._tpu = None


@pytest.fixture(scope="package")
def shared(tmp_path_factory):
    with simulated_cluster(tmp_path_factory.mktemp("cwd")) as address:
        connection = SharedConnection(address)
        yield connection
        connection.release()


@pytest.fixture
def tpu(shared, request):
    failed_before = request.session.testsfailed
    yield shared.prepare(getattr(request.module, "SETUP", ""))
    if request.session.testsfailed > failed_before:  # it may have left work running
        shared.release()


@pytest.fixture
def cluster(shared):
    shared.release()
    return shared.address


@pytest.fixture(scope="module")
def connected_kernel(shared, tmp_path_factory):
    shared.release()
    with Kernel(cwd=tmp_path_factory.mktemp("notebook")) as kernel:
        kernel.run(f"%tpu_connect {shared.address}")
        kernel.run(f"%%tpu --setup\n{PRELUDE}{SAVING}")
        yield kernel
        kernel.run("%tpu_disconnect")


@pytest.fixture
def kernel(connected_kernel):
    connected_kernel.run("%tpu_auto off\n%reset -f\n%tpu restore_variables('');")
    return connected_kernel


def pytest_collection_modifyitems(items):
    """Runs the tests that ask for `tpu` first, as the others end its connection."""
    places = [place for place, item in enumerate(items) if item.path.parent == Path(__file__).parent]
    ours = sorted(
        (items[place] for place in places),
        key=lambda item: [name in item.fixturenames for name in ("cluster", "kernel")],
    )
    for place, item in zip(places, ours):
        items[place] = item
