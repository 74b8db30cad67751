"""Describes a user's value by its name, without running its code: a `repr` or a property could launch a program."""

from __future__ import annotations

import builtins
import inspect
import keyword
import re
import types
from typing import Any

_MISSING = object()
_ARRAY_LIBRARIES = ("numpy", "jax", "jaxlib", "torch")
_FUNCTIONS = (
    types.FunctionType,
    types.BuiltinFunctionType,
    types.MethodType,
    types.MethodDescriptorType,
    types.ClassMethodDescriptorType,
    types.WrapperDescriptorType,
)
_PLAIN = (bool, int, float, str, type(None))
_LONGEST_DOCSTRING = 20_000
_MOST_WRAPPERS = 20


def kind_of(text: str, namespace: dict[str, Any]) -> str:
    """What the completion at the end of `text` is, in the words that front ends have icons for."""
    name = re.split(r"[^\w.]", text)[-1]
    if re.search(r"(?:^|\s)%%?\w+$", text) and name not in namespace:
        return "magic"
    if keyword.iskeyword(name):
        return "keyword"
    if (value := _find(name, namespace, imports=False)) is _MISSING:
        if re.match(r"\s*(?:import|from)\s", text):
            return "module"
        return "param" if text.endswith("=") else "path" if re.search(r"/[\w.-]*$", text) else "text"
    if _is(value, types.ModuleType):
        return "module"
    if _is(value, type):
        return "class"
    return "function" if _is(_unwrap(value), _FUNCTIONS) else "property" if _is_property(value) else "instance"


def describe(name: str, namespace: dict[str, Any]) -> dict[str, str]:
    """The sections of the help on a dotted name, by their titles. There are none if the name can't be followed."""
    if (value := _find(name, namespace, imports=True)) is _MISSING:
        return {}
    signature = _signature(value)
    sections = {
        "Signature": signature and name + signature,
        "Type": type(value).__name__,
        **_shape_and_dtype(value),
        "Docstring": _docstring(value)[:_LONGEST_DOCSTRING],
    }
    return {title: text for title, text in sections.items() if text}


def _is(value: Any, kinds: type | tuple[type, ...]) -> bool:
    return issubclass(type(value), kinds)  # `isinstance` would ask the value for its `__class__`


def _is_property(value: Any) -> bool:
    return hasattr(type(value), "__get__") and not callable(value)


def _find(name: str, namespace: dict[str, Any], imports: bool) -> Any:
    """The value of a dotted name; or, if it ends in a property, the property itself."""
    first, *rest = name.split(".")
    value = namespace.get(first, vars(builtins).get(first, _MISSING))
    for part in rest:
        if value is _MISSING or _is_property(value):
            return _MISSING
        value = _attribute(value, part, imports)
    return value


def _attribute(owner: Any, name: str, imports: bool) -> Any:
    if imports and _is(owner, types.ModuleType):  # a module may load its names on first use
        return getattr(owner, name, _MISSING)
    found = inspect.getattr_static(owner, name, _MISSING)
    if _is(found, (staticmethod, classmethod)):
        return found.__func__ if _is(found, staticmethod) else types.MethodType(found.__func__, owner)
    if _is(owner, type) or found is not inspect.getattr_static(type(owner), name, None):
        return found
    try:  # neither binding a method nor reading a slot runs any code
        return found.__get__(owner) if _is(found, (*_FUNCTIONS, types.MemberDescriptorType)) else found
    except (AttributeError, TypeError):  # an empty slot, or a function that can't be bound
        return found


def _unwrap(value: Any) -> Any:
    """The function inside decorators, such as `jax.jit`."""
    for _ in range(_MOST_WRAPPERS):
        inner = inspect.getattr_static(value, "__wrapped__", None)
        if _is(value, type) or not callable(inner):
            break
        value = inner
    return value


def _signature(value: Any) -> str:
    function = _unwrap(value)
    if not callable(function):
        return ""
    if not _is(function, (*_FUNCTIONS, type)):
        function = _attribute(function, "__call__", imports=False)
    try:
        signature = inspect.signature(function) if _is(function, (*_FUNCTIONS, type)) else None
    except (TypeError, ValueError):  # many built-in functions have none
        return ""
    if signature is None:
        return ""
    parameters = [
        one.replace(default=_show_default(one.default), annotation=_show_annotation(one.annotation))
        for one in signature.parameters.values()
    ]
    return str(
        signature.replace(parameters=parameters, return_annotation=_show_annotation(signature.return_annotation))
    )


class _Verbatim(str):
    """Text that a signature shows without quotes."""

    __repr__ = str.__str__


def _show_default(value: Any) -> Any:
    is_plain = type(value) in _PLAIN or (type(value) is tuple and all(type(item) in _PLAIN for item in value))
    return value if is_plain or _is(value, type) else _Verbatim(f"<{type(value).__name__}>")


def _show_annotation(value: Any) -> Any:
    if type(value) is str:
        return _Verbatim(value)
    is_type = value is None or _is(value, type) or type(value).__module__ in ("typing", "types")
    return value if is_type else inspect.Parameter.empty


def _docstring(value: Any) -> str:
    value = _unwrap(value)
    if _is(value, (*_FUNCTIONS, type, types.ModuleType, property, types.GetSetDescriptorType)):
        return inspect.getdoc(value) or ""
    text = inspect.getattr_static(value, "__doc__", None)
    return inspect.cleandoc(text) if type(text) is str else ""


def _shape_and_dtype(value: Any) -> dict[str, str]:
    """They are read only where an array library itself defines them, as it then computes nothing for them."""
    for name in ("shape", "dtype"):
        definer = next((kind for kind in type(value).__mro__ if name in vars(kind)), object)
        if definer.__module__.partition(".")[0] not in _ARRAY_LIBRARIES:
            return {}
    return {"Shape": str(list(value.shape)), "Dtype": str(value.dtype)} if hasattr(value, "shape") else {}
