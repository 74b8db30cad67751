"""A worker's side of copies, in this process."""

from types import SimpleNamespace

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from tpunb.backends.jax import copying
from tpunb.protection.assembly import Assembler
from tpunb.protection.series import Entry, Series
from tpunb.protection.snapshots import take_apart
from tpunb.protection.surroundings import Surroundings
from tpunb.transport.blobs import LocalBlobs
from tpunb.transport.door import Door

ALONE = SimpleNamespace(tally=lambda value: {value: 0})
IN_ORDER = {number: number for number in range(12)}


class Worker:
    """A new one on the same store stands for a restart."""

    def __init__(self, store, places=IN_ORDER):
        self.around = Surroundings(copying, {}, places)
        self.series = Series("", LocalBlobs(Door(store.open_door()), store.address), self.around, 1)

    def versions(self):
        return self.series.settle(ALONE, lambda versions: versions).versions["x"]

    def copy(self, value, overlaps=False):
        self.series.settle(ALONE, lambda versions: versions)
        self.series.begin({"x": Entry(take_apart(value, "x", self.around))}, overlaps)

    def restore(self, present=None):
        with self.series.reading(self.versions()[0], Assembler(self.around), present) as make:
            return make()


def put(value, *spec, devices=range(4)):
    mesh = Mesh(np.array([jax.devices()[n] for n in devices]).reshape(2, 2), ("data", "model"))
    return jax.device_put(value, NamedSharding(mesh, P(*spec)))
