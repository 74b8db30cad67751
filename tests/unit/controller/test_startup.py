"""What a start refuses before it starts any worker."""

import asyncio
import types

import pytest

from tpunb.controller.fleet.startup import Startup
from tpunb.model.errors import ConnectError
from tpunb.model.generations import parse_type
from tpunb.model.options import ConnectOptions


def test_real_chips_take_no_hbm():
    found = types.SimpleNamespace(name="pod", type=parse_type("v6e-16"), simulated=False)
    startup = Startup([], [found], ConnectOptions(hbm=2**30), None)
    with pytest.raises(ConnectError, match="--hbm is for a simulation, and pod is a real v6e-16"):
        asyncio.run(startup.start_workers(None, None))
