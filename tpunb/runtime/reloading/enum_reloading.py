"""Keeps the same enum member objects through a reload.

Members compare by identity, so a new member would not be equal to a value from before the reload.
"""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from tpunb.process import hooks
from tpunb.process.patches import Patches


def _enums(owner: Any, module: str, prefix: str = "") -> Iterator[Any]:
    """Yields the enums that `module` defines inside `owner`, including those that are nested in classes."""
    for cls in list(vars(owner).values()):
        if issubclass(type(cls), type) and (cls.__module__, cls.__qualname__) == (module, prefix + cls.__name__):
            if issubclass(cls, enum.Enum):
                yield cls
            else:
                yield from _enums(cls, module, f"{cls.__qualname__}.")


def _members(cls: Any) -> list[Any]:
    """Returns an enum's members, including the combinations of flags that have been used."""
    return [*cls.__members__.values(), *cls._value2member_map_.values()]


def _adopt(cls: Any, earlier: dict[str, Any], undo: list[tuple[Any, type, dict[str, Any]]]) -> None:
    """Replaces the members of the new enum `cls` with the `earlier` members of the same names, where possible.

    The previous class and attributes of each member that is changed are appended to `undo`.
    """
    if issubclass(cls, enum.Flag):
        for member in earlier.values():
            with contextlib.suppress(ValueError):  # the new enum may no longer have these flags
                cls(member._value_)  # combinations are made when they are first used
    kept = {}
    for new in _members(cls):
        old = earlier.get(new._name_)
        if old is None or (cls._member_type_ is not object and old._value_ != new._value_):  # an int can't change
            continue
        with contextlib.suppress(TypeError):  # the class can't be replaced if the enum's bases have changed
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
        elif isinstance(attribute, enum.property):
            member = getattr(attribute, "member", None)
            if id(member) in kept:
                attribute.member = kept[id(member)]


@contextlib.contextmanager
def members_kept(module: ModuleType) -> Iterator[None]:
    """Makes each enum that `module` defines during the block take over the members of its previous version.

    That happens when the class is created, before any code can use it. If the block raises, the members are put back.
    """
    name, patches = module.__name__, Patches()
    earlier: dict[str, dict[str, Any]] = {}
    create: Any = enum.EnumType.__new__
    undo: list[tuple[Any, type, dict[str, Any]]] = []

    def create_and_adopt(*args: Any, **options: Any) -> Any:
        cls = create(*args, **options)
        if cls.__module__ == name:
            _adopt(cls, earlier.get(cls.__qualname__, {}), undo)
        return cls

    def patch(own: Patches) -> None:
        for cls in _enums(module, name):
            earlier[cls.__qualname__] = {member._name_: member for member in _members(cls)}
        own.replace(enum.EnumType, "__new__", staticmethod(create_and_adopt))

    hooks.ENUM_MEMBERS.install(patch, within=patches)
    try:
        yield
    except BaseException:
        for member, cls, attributes in reversed(undo):
            member.__class__ = cls
            vars(member).update(attributes)
        raise
    finally:
        patches.undo()
