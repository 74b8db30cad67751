"""What a program does, as far as that tells a training step from an evaluation. It is read from the jaxpr."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from jax.extend import core

from tpunb.process import hooks
from tpunb.process.patches import Patches

_ATTRIBUTE = "_tpunb_traits"
_LOOPS = ("scan", "while")
_thread = threading.local()


class Traits(NamedTuple):
    unchanged: frozenset[int] = frozenset()  # the outputs that are only its inputs, as NNX and refs give back
    learns: bool = False  # it computes a gradient
    gives_gradients: bool = False
    loops: bool = False
    body: Any = None  # the `DebugInfo` of the loop's body, if the program is nothing but a loop


def of(executable: Any) -> Traits:
    """A program that was compiled by another process has none."""
    return getattr(executable, _ATTRIBUTE, Traits())


def patch(patches: Patches) -> None:
    from jax._src.interpreters import pxla

    patches.wrap(pxla, "_cached_lowering_to_hlo", _read)  # its jaxpr has the outputs that the executable will have
    patches.wrap(pxla, "lower_sharding_computation", _lower)
    patches.wrap(pxla.MeshComputation, "compile", _compile)


def _read(to_hlo: Callable[..., Any], closed: Any, *args: Any, **options: Any) -> Any:
    lowered = to_hlo(closed, *args, **options)
    try:
        _thread.traits = _traits_of(closed.jaxpr)
    except Exception as error:
        hooks.JAX_TRAITS.fail(error)
    return lowered


def _lower(lower: Callable[..., Any], *args: Any, **options: Any) -> Any:
    computation = lower(*args, **options)
    setattr(computation, _ATTRIBUTE, vars(_thread).pop("traits", Traits()))
    return computation


def _compile(compile: Callable[..., Any], computation: Any, *args: Any, **options: Any) -> Any:
    executable = compile(computation, *args, **options)
    setattr(executable, _ATTRIBUTE, of(computation))
    return executable


def _traits_of(jaxpr: Any) -> Traits:
    inputs, outputs = set(map(id, jaxpr.invars)), set(map(id, jaxpr.outvars))
    equations = list(_equations(jaxpr, set()))
    is_one_loop = len(jaxpr.eqns) == 1 and jaxpr.eqns[0].primitive.name in _LOOPS
    return Traits(
        frozenset(place for place, output in enumerate(jaxpr.outvars) if id(output) in inputs),
        any(map(_is_backward, equations)),
        any(_is_backward(one) for one in jaxpr.eqns if not outputs.isdisjoint(map(id, one.outvars))),
        any(one.primitive.name in _LOOPS for one in equations),
        _body_of(jaxpr.eqns[0].params).jaxpr.debug_info if is_one_loop else None,
    )


def _body_of(params: dict[str, Any]) -> Any:
    return params["jaxpr"] if "jaxpr" in params else params["body_jaxpr"]


def _equations(jaxpr: Any, seen: set[int]) -> Iterator[Any]:
    seen.add(id(jaxpr))
    yield from jaxpr.eqns
    for inner in core.subjaxprs(jaxpr):
        if id(inner) not in seen:
            yield from _equations(inner, seen)


def _is_backward(equation: Any) -> bool:
    names = equation.source_info.name_stack.stack
    return any(part.name == "transpose" and type(part).__name__ == "Transform" for part in names)
