"""What mypy can't see: that every call has a handler, and that the handler returns what the call promises."""

import importlib
import typing

import pytest

from tpunb.transport.messages import Call, routes

MODULES = (
    *("agent.agent", "agent.capture", "cluster.doctor.examiner", "controller.actor", "controller.host_api"),
    *("controller.notebook_api", "controller.runs.job_run", "guard.deciding.star", "worker.main"),
)
CLASSES = {
    cls for name in MODULES for cls in vars(importlib.import_module(f"tpunb.{name}")).values() if isinstance(cls, type)
}
ROUTES = sorted(
    ((kind, method) for cls in CLASSES for kind, method in routes(cls).items()), key=lambda pair: pair[1].__qualname__
)


def promised(kind):
    for base in vars(kind).get("__orig_bases__", ()):
        if issubclass(typing.get_origin(base) or object, Call):
            return typing.get_args(base)[0]
    return type(None)


@pytest.mark.parametrize(("kind", "method"), ROUTES, ids=[method.__qualname__ for _, method in ROUTES])
def test_a_handler_returns_what_its_message_promises(kind, method):
    returned = typing.get_type_hints(method)["return"]
    passes_on = kind.__name__ in ("AskAgent", "FileCall", "ForWorker")
    assert returned == (typing.Any if passes_on else promised(kind))


def test_every_call_has_a_handler():
    calls = {kind for kind in Call.__subclasses__() if kind.__module__.startswith("tpunb.")}
    unhandled = {kind.__name__ for kind in calls - {kind for kind, _ in ROUTES}}
    # The blob store, the gateway and the vault match on these themselves.
    vaults = {"_ListPieces", "_GetPiece", "_PutVersions", "_DropVersions", "_HoldSeries"}
    assert unhandled == {"GetBlob", "KillController", *vaults}
