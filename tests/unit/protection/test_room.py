"""When room is short, the copies of finished runs go before those of a live one."""

from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from tpunb.backends.jax import copying
from tpunb.protection.series import Series
from tpunb.protection.states import StateCopies
from tpunb.transport.blob_store import BlobStore
from tpunb.transport.blobs import LocalBlobs
from tpunb.transport.door import Door
from tpunb.transport.identity import Identity

ALONE = SimpleNamespace(tally=lambda value: {value: 0})


@pytest.fixture
def save(monkeypatch):
    """Saves so many megabytes, where 3.5 fit. It returns the shortage, the directories that are left, and the notes."""
    monkeypatch.setattr(Series, "_limit", lambda _: 3.5e6)
    store, generator = BlobStore("127.0.0.1", Identity.create()), np.random.default_rng(0)
    runtime = mock.Mock(blobs=LocalBlobs(Door(store.open_door()), store.address), namespace={}, device_places={})
    runtime.backend.copying = copying

    def save(directory, megabytes, request, beside=None):
        runtime.guard.state.id, runtime.recorder = request, beside and SimpleNamespace(request_id=beside)
        runtime.note.reset_mock()
        copies = StateCopies(runtime, directory)
        shortage = copies.save(0, generator.random(megabytes * 125_000), ALONE, None)
        copies.wait()
        return shortage, sorted(store.vault.listings()), [call.args[0] for call in runtime.note.call_args_list]

    return save


def test_the_oldest_go_first_and_only_as_many_as_it_takes(save):
    for name in "cba":
        assert not save(f"/{name}", 1, request=name)[0]
    shortage, left, notes = save("gs://d", 2, request="d")
    assert (shortage, left) == ("", ["/a", "gs://d"])
    assert ["of /c were dropped" in notes[0], "of /b were dropped" in notes[1], len(notes)] == [True, True, 2]


def test_none_go_for_nothing_and_those_of_running_code_stay(save):
    save("/run", 2, request="run")
    save("/old", 1, request="old")
    shortage, left, notes = save("/cell", 2, request="cell", beside="run/1")  # which is a retry of that run
    assert "it needs 1.91 MiB" in shortage and (left, notes) == (["/old", "/run"], [])
    assert save("/cell", 1, request="cell", beside="run/1")[:2] == ("", ["/cell", "/run"])
