"""What all series of one worker have in common."""

from __future__ import annotations

import contextlib
import functools

from tpunb.protection.series import Series
from tpunb.protection.surroundings import Surroundings
from tpunb.runtime.context import Runtime


class Workshop:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._series = runtime, dict[str, Series]()
        self.around = Surroundings(runtime.backend.copying, runtime.namespace, runtime.device_places)

    def series(self, name: str) -> Series:
        if name not in self._series:
            self._series[name] = Series(name, self._runtime.blobs, self.around, self._runtime.ranks_on_machine)
        return self._series[name]

    def drop_all_but(self, spared: str) -> None:
        """Also drops the series that earlier workers have made."""
        with contextlib.closing(self._runtime.blobs.open_vault(spared)) as vault:
            names = vault.listings().keys() - {spared}
        for name in names:
            self.series(name).drop()


@functools.cache
def workshop_of(runtime: Runtime) -> Workshop:
    return Workshop(runtime)
