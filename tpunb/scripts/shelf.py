"""Keeps variables of ended scripts in this rank's agent, where they outlive the worker. It never votes.

Each variable is a copy of its own, so that it can come back alone. One more entry, the index, says what they all are.
"""

from __future__ import annotations

import contextlib
import copyreg
import dataclasses
import json
import sys
from collections.abc import Collection, Hashable, Iterator, Mapping
from types import ModuleType
from typing import Any, NoReturn, cast

import numpy as np

from tpunb.backends.training import Peers
from tpunb.guard import origins
from tpunb.model.errors import TpunbError
from tpunb.process.references.graph import Graph
from tpunb.protection.assembly import Assembler
from tpunb.protection.catalog import SET_ASIDE
from tpunb.protection.series import Entry
from tpunb.protection.snapshots import Snapshot, take_apart
from tpunb.protection.workshop import workshop_of
from tpunb.protocol.requests import new_id
from tpunb.runtime.context import Runtime
from tpunb.runtime.failures import headline
from tpunb.transport.vault import Version


class _Alone:
    def tally(self, value: Hashable) -> dict[Any, int]:
        return {value: 0}


class Shelf:
    def __init__(self, runtime: Runtime) -> None:
        workshop = workshop_of(runtime)
        self._runtime, self._series, self._around = runtime, workshop.series(SET_ASIDE), workshop.around
        self._versions: dict[str, Version] = {}

    def _settle(self, kept: Collection[str] | None = None) -> dict[str, str]:
        """Drops all copies but those that are `kept`. Returns why any of the latest are missing."""
        settled = self._series.settle(
            cast(Peers, _Alone()), lambda versions: versions if kept is None or versions[0].id.name in kept else []
        )
        self._versions = {key: versions[0] for key, versions in settled.versions.items() if versions}
        return settled.failures

    @property
    def nbytes(self) -> int:
        return sum(version.nbytes for version in self._versions.values())

    def read_index(self) -> Any:
        self._settle()
        indexes = [version for version in self._versions.values() if version.label]
        return json.loads(max(indexes, key=lambda version: version.id).label) if indexes else None

    def write_index(self, index: Any, keys: Collection[str]) -> None:
        """Frees the copies that are not among `keys`."""
        if keys:
            self._series.begin({(own := new_id()): Entry(Snapshot(), label=json.dumps(index))}, overlaps=False)
            self._settle({*keys, own})
        elif self._versions:
            self._settle(())

    def take_apart(self, value: Any, name: str, main: ModuleType | None) -> Snapshot:
        """Raises a TpunbError if the value can't be copied, or has arrays and can't be put together again."""

        def refuse(_: object) -> NoReturn:
            raise TypeError("it would be read whole")

        copyreg.pickle(np.memmap, refuse)
        try:
            snapshot = take_apart(value, name, self._around)
        finally:
            del copyreg.dispatch_table[np.memmap]
        if snapshot.arrays or snapshot.host_arrays:
            try:
                with _as_main(main):
                    load = self._assembler(main).prepare(None, [])
                    load(snapshot.body, snapshot.buffers, lambda number, _: snapshot.arrays[number])
            except Exception as error:
                raise TpunbError(f"`{name}` can't be unpickled ({headline(error)})") from None
        return snapshot

    def _assembler(self, main: ModuleType | None) -> Assembler:
        """It never writes into live objects: a model that is back already may have been trained since."""
        around = dataclasses.replace(self._around, namespace=vars(main)) if main else self._around
        return Assembler(around, defers=True)

    def may_have_weights(self, value: Any) -> bool:
        if isinstance(value, Iterator):  # whose arrays are data
            return False
        parts = Graph([value], np.ndarray, barred=("tpunb", "IPython")).objects
        return any(one.dtype.kind in "fV" if type(one) is np.ndarray else self._is_on_devices(one) for one in parts)

    def _is_on_devices(self, value: Any) -> bool:
        try:
            return self._around.backend.describe_array(value) is not None
        except TpunbError:  # it has been donated
            return False

    def put(self, snapshots: Mapping[str, Snapshot]) -> str:
        """Returns why that has failed, if it has."""
        self._settle()
        if shortage := self._series.shortage(snapshots):
            return shortage
        self._series.begin({key: Entry(snapshot) for key, snapshot in snapshots.items()}, overlaps=False)
        return next(iter(self._settle().values()), "")

    def get(self, key: str, main: ModuleType | None, label: str) -> Any:
        """The value's functions get the globals of `main`, or else the cells'. `label` is the same on all ranks."""
        with _as_main(main), self._series.reading(self._versions[key], self._assembler(main), None) as make:
            value = make()
        held = [origin for arrays in self._runtime.origins(value).values() for origin in arrays.values()]
        origins.rename(held, origins.number_for(label), are_new=True)
        return value


@contextlib.contextmanager
def _as_main(main: ModuleType | None) -> Iterator[None]:
    before = sys.modules["__main__"]
    sys.modules["__main__"] = main or before
    try:
        yield
    finally:
        sys.modules["__main__"] = before
