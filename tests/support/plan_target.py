"""Takes the place of the TPU compiler, where a test is about the processes and the messages round it."""

from tpunb.arrays.layout import MeshInfo
from tpunb.model.generations import parse_type
from tpunb.planning.records import Compilation, Memory, PlanJob
from tpunb.process.entry_points import EntryPoint
from tpunb.protocol.requests import new_id
from tpunb.transport.serialization import pack


class Target:
    """It makes the call, and reports the result as the bytes of the arguments."""

    compiler, made_by, devices = "tpu", "a stand-in", ()

    def __init__(self, kind, sizes, explicit, is_candidate):
        self.mesh = sizes

    def compile(self, function, args, kwargs, variables, stage):
        stage("compiling")
        return Compilation(MeshInfo((), (), ()), memory=Memory(1, function(*args, **kwargs), 0))


def job(cell, mesh=None):
    return PlanJob(
        new_id(), EntryPoint(__name__, "Target"), parse_type("v6e-4"), mesh, cell=cell, variables=pack({}, "")
    )
