"""Blob stores, and parcels inside records."""

import contextlib
import pickle
import socket
import time

import numpy as np
import pytest

from tests.support.processes import free_port
from tpunb.model.errors import TpunbError
from tpunb.transport import blobs
from tpunb.transport.blob_store import BlobStore
from tpunb.transport.blobs import BlobId, LocalBlobs
from tpunb.transport.door import Door
from tpunb.transport.identity import Identity
from tpunb.transport.link import Link
from tpunb.transport.serialization import Parcel, pack, unpack, unwrap, wrap

IDENTITY, DATA = Identity.create(), np.arange(100_000)
PARCEL = pack(DATA, "")


def dial(address):
    return Link.dial(address, IDENTITY)


@pytest.fixture(scope="module")
def all_stores():
    return [BlobStore("127.0.0.1", IDENTITY) for _ in range(9)]


@pytest.fixture
def stores(all_stores):
    for store in all_stores:
        store.clear()
    return all_stores


@contextlib.contextmanager
def worker_of(store):
    with contextlib.closing(Door(store.open_door())) as door:
        yield LocalBlobs(door, store.address)


def test_one_upload_reaches_every_store_and_each_copy_is_taken_once(stores):
    blob = BlobId.create("tree", PARCEL, None)
    blobs.deliver(dial, [store.address for store in stores], blob, PARCEL)
    for store in stores:
        with worker_of(store) as worker:
            np.testing.assert_array_equal(unpack(worker.open(blob, take=True), ""), DATA)
            with pytest.raises(TpunbError, match="no longer on its host"):
                worker.open(blob, take=True)
        assert store.nbytes == 0


def test_a_blob_outlives_its_worker_and_reaches_the_notebook_and_other_hosts(stores):
    with worker_of(stores[0]) as worker:
        blob = worker.share(PARCEL, "result")
        assert isinstance(worker.share(pack(DATA[:10], ""), "result"), Parcel)
    with worker_of(stores[1]) as other:
        np.testing.assert_array_equal(unpack(other.open(blob, take=False), ""), DATA)
    np.testing.assert_array_equal(unpack(blobs.fetch(dial, blob, take=True), ""), DATA)
    assert stores[0].nbytes == stores[1].nbytes == 0


def test_dropping_an_owner_frees_its_blobs_and_those_that_come_late(stores):
    with worker_of(stores[0]) as worker:
        for owner in ("one/a", "one/b", "two/a"):
            worker.share(PARCEL, owner)
        worker.drop("one/")
        worker.share(PARCEL, "one/c")
    assert stores[0].nbytes == PARCEL.nbytes


def test_a_failure_deep_in_the_tree_names_the_store(stores):
    gone = "127.0.0.1", free_port()
    with pytest.raises(blobs.TransferFailed) as caught:
        blobs.deliver(dial, [*(store.address for store in stores), gone], BlobId.create("lost", PARCEL, None), PARCEL)
    assert caught.value.address == gone


def test_parcels_inside_a_record_stay_packed_and_uncopied():
    outer = wrap({"first": PARCEL, "second": [pack("text", "")]})
    assert len(outer.body) < 1000 and any(np.shares_memory(np.frombuffer(b, np.uint8), DATA) for b in outer.buffers)
    record = unwrap(pickle.loads(pickle.dumps(outer.copy())))
    assert unpack(record["second"][0], "") == "text"
    arrived = unpack(record["first"], "")
    assert (arrived == DATA).all() and arrived.flags.writeable


def test_a_default_timeout_that_the_user_sets_breaks_nothing(stores):
    large = pack(np.arange(2**21), "")
    with worker_of(stores[0]) as worker:
        socket.setdefaulttimeout(5)
        try:
            ours = worker._door.knock()
        finally:
            socket.setdefaulttimeout(None)
        with contextlib.closing(Link(ours)) as link:
            time.sleep(0.05)  # so that the store's first read finds nothing
            link.send(blobs.PutBlob(BlobId.create("default", large, None)))
            blobs.send_parcel(link, large)
            link.receive()
    assert stores[0].nbytes == large.nbytes
