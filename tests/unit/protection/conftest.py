import pytest

from tpunb.transport.blob_store import BlobStore
from tpunb.transport.identity import Identity


@pytest.fixture
def store():
    return BlobStore("127.0.0.1", Identity.create())
