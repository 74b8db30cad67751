"""Runs the operations on arrays in this process, as if its CPU devices were those of a slice's only worker."""

import pickle
from types import SimpleNamespace

from tests.support.topologies import slice_info
from tpunb.arrays.assembly import Assembly
from tpunb.backends.jax import arrays
from tpunb.ops.context import OpContext
from tpunb.runtime.zooming.snapshots import Snapshots


class OneHost:
    """Stands in for a session."""

    closed = False

    def __init__(self, **variables):
        self.info, self.variables = slice_info("v6e-8"), variables
        remains = SimpleNamespace(replaced={}, error=None, kept={}, hidden={})
        runtime = SimpleNamespace(
            rank=0,
            ranks_on_machine=1,
            namespace=variables,
            backend=SimpleNamespace(arrays=arrays, launches=None, memory=dict),
            snapshots=Snapshots(),
            failures=SimpleNamespace(remains=remains),
            own_thread=lambda _: None,
        )
        leftovers = SimpleNamespace(shelf=SimpleNamespace(nbytes=0))
        states = type("States", (dict,), {"__missing__": lambda *_: leftovers})()
        shell, devices = SimpleNamespace(user_ns_hidden={}), {device.id: device for device in self.info.devices}
        self.host = OpContext(runtime, self.info, devices, shell, None, None, states, None)
        self.remote = SimpleNamespace(call=lambda _: None)

    def run_aside(self, op, *_):
        return pickle.loads(pickle.dumps(op.run(self.host)))

    def run(self, op):
        return {0: self.run_aside(op)}

    def pull(self, expr):
        assembly = Assembly(expr)
        assembly.add(0, pickle.loads(pickle.dumps(self.host.export(self.host.evaluate(expr), expr, 0, 2**30), 5)))
        return assembly.value(0)
