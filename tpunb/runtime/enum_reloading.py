"""Keeps enum members themselves through a reload. They compare by identity, so new ones would equal no old value."""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Iterator
from types import ModuleType
from typing import Any


def _enums(owner: Any, module: str, prefix: str = "") -> Iterator[Any]:
    for cls in list(vars(owner).values()):
        if issubclass(type(cls), type) and (cls.__module__, cls.__qualname__) == (module, prefix + cls.__name__):
            yield from [cls] if issubclass(cls, enum.Enum) else _enums(cls, module, f"{cls.__qualname__}.")


def _members(cls: Any) -> list[Any]:
    """With the combinations of flags that have been used."""
    return [*cls.__members__.values(), *cls._value2member_map_.values()]


def _adopt(cls: Any, earlier: dict[str, Any], undo: list[tuple[Any, type, dict[str, Any]]]) -> None:
    if issubclass(cls, enum.Flag):
        for member in earlier.values():
            with contextlib.suppress(ValueError):
                cls(member._value_)  # combinations are made when they are first used
    kept = {}
    for new in _members(cls):
        old = earlier.get(new._name_)
        if old is None or (cls._member_type_ is not object and old._value_ != new._value_):  # an int can't change
            continue
        with contextlib.suppress(TypeError):  # its bases have changed
            state = old, type(old), dict(vars(old))
            old.__class__ = cls
            undo.append(state)
            vars(old).update(vars(new))
            kept[id(new)] = old
    for table in (cls._member_map_, cls._value2member_map_):
        table.update({key: kept.get(id(member), member) for key, member in table.items()})
    for name, attribute in list(vars(cls).items()):
        if id(attribute) in kept:
            type.__setattr__(cls, name, kept[id(attribute)])
        elif isinstance(attribute, enum.property) and id(member := getattr(attribute, "member", None)) in kept:
            attribute.member = kept[id(member)]


@contextlib.contextmanager
def members_kept(module: ModuleType) -> Iterator[None]:
    """Each enum that `module` defines meanwhile takes over its forerunner's members, before any code can use it."""
    name = module.__name__
    earlier = {cls.__qualname__: {member._name_: member for member in _members(cls)} for cls in _enums(module, name)}
    create: Any = enum.EnumType.__new__
    undo: list[tuple[Any, type, dict[str, Any]]] = []

    def create_and_adopt(*args: Any, **options: Any) -> Any:
        if (cls := create(*args, **options)).__module__ == name:
            _adopt(cls, earlier.get(cls.__qualname__, {}), undo)
        return cls

    type.__setattr__(enum.EnumType, "__new__", staticmethod(create_and_adopt))
    try:
        yield
    except BaseException:
        for member, cls, attributes in reversed(undo):
            member.__class__ = cls
            vars(member).update(attributes)
        raise
    finally:
        type.__setattr__(enum.EnumType, "__new__", staticmethod(create))
