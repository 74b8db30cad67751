"""Only a process with the connection's identity gets anything unpickled, or can read or change what passes."""

import contextlib
import pathlib
import pickle
import socket
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.processes import wait_until
from tests.support.sockets import serving
from tpunb.process import log
from tpunb.transport.blob_store import BlobStore
from tpunb.transport.identity import Identity
from tpunb.transport.link import Link, listen
from tpunb.transport.messages import FrameKind, encode, frame

OURS, OTHER = Identity.create(), Identity.create()


class Marker:
    """Unpickling it makes a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return pathlib.Path.touch, (self.path,)


@pytest.fixture(params=["controller", "blob store"])
def address(request):
    if request.param == "blob store":
        yield BlobStore("127.0.0.1", OURS).address
    else:
        with serving(OURS, lambda peer: object()) as (address, _):
            yield address


def without_checking_the_listener(sock, identity):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if identity:
        context = Identity(identity.pem).caller
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context.wrap_socket(sock)


CALLERS = {
    "another connection's identity": lambda sock: without_checking_the_listener(sock, OTHER),
    "no certificate": lambda sock: without_checking_the_listener(sock, None),
    "no TLS": lambda sock: sock,
}


@pytest.mark.parametrize("caller", CALLERS)
def test_a_wrong_secret_is_refused_before_anything_is_unpickled(address, caller, tmp_path):
    refusals = log.recent().count("Refused a caller")
    with (
        CALLERS[caller](socket.create_connection(address, 30)) as sock,
        contextlib.suppress(ssl.SSLError, ConnectionError),
    ):
        sock.sendall(frame(FrameKind.ONE_WAY, 0, encode(Marker(tmp_path / "stranger"))))
        while sock.recv(1000):
            pass
    wait_until(lambda: log.recent().count("Refused a caller") > refusals)
    with contextlib.closing(Link.dial(address, OURS)) as link:  # the same message does work with the right secret
        link.send(Marker(tmp_path / "friend"))
        wait_until((tmp_path / "friend").exists)
    assert not (tmp_path / "stranger").exists()


def test_a_caller_refuses_a_listener_with_a_wrong_secret(address):
    with pytest.raises(ConnectionRefusedError, match="doesn't know this connection's secret"):
        Link.dial(address, OTHER)


def test_what_passes_can_be_neither_read_nor_changed_on_the_way():
    seen, tamper = bytearray(), threading.Event()

    def relay(source, target, is_watched):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                seen.extend(data)
                target.sendall(data[:-1] + bytes([data[-1] ^ 1]) if is_watched and tamper.is_set() else data)
        target.shutdown(socket.SHUT_RDWR)

    (caller, near), (far, listener) = socket.socketpair(), socket.socketpair()
    with near, far, ThreadPoolExecutor(3) as pool:
        pool.submit(relay, near, far, True), pool.submit(relay, far, near, False)
        admitted = pool.submit(Link.admit, listener, OURS)
        with contextlib.closing(Link.secure(caller, OURS)) as sender, contextlib.closing(admitted.result()) as receiver:
            sender.send("the weights")
            assert receiver.receive() == "the weights" and b"the weights" not in seen
            tamper.set()
            sender.send("more weights")
            with pytest.raises(ssl.SSLError):
                receiver.receive()


def test_a_listener_that_never_answers_times_out(monkeypatch):
    monkeypatch.setattr("tpunb.transport.link.HANDSHAKE_SECONDS", 0.05)
    with listen("127.0.0.1") as silent, pytest.raises(TimeoutError):
        Link.dial(silent.getsockname(), OURS)


def test_the_key_is_not_in_its_repr_and_survives_pickling():
    assert OURS.caller and "KEY" not in repr(OURS) and pickle.loads(pickle.dumps(OURS)) == OURS
