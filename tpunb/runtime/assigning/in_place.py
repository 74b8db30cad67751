"""Finds the settings that a statement may change without naming them, as `config.update(rate=0)` does."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import Any

from tpunb.process.references.statements import expressions_in, is_path

_MOST_SETTINGS = 1000  # anything larger is data
_SETTING_TYPES = (bool, int, float, str, tuple, type(None))


def changed_by(statement: ast.stmt) -> list[str]:
    """The paths of the objects that it may change."""
    stored = (one for one in expressions_in(statement) if isinstance(getattr(one, "ctx", None), ast.Store))
    owners = [one.value for one in stored if isinstance(one, ast.Subscript) and not is_path(one)]
    match statement:
        case ast.Expr(ast.Call(ast.Name("setattr"), [owner, *_])) | ast.AugAssign(owner, ast.BitOr()):
            owners.append(owner)
        case ast.Expr(ast.Call(ast.Attribute(ast.Call(ast.Name("vars"), [owner])) | ast.Attribute(owner))):
            owners.append(owner)
    return [ast.unparse(owner).removesuffix(".__dict__") for owner in owners if is_path(owner)]


def settings_in(path: str, owner: Any) -> Iterator[str]:
    """The paths of its plain items, or of its plain and public attributes."""
    is_dict = isinstance(owner, dict)
    parts = owner if is_dict else getattr(owner, "__dict__", {})
    for key, value in list(parts.items()) if len(parts) <= _MOST_SETTINGS else ():
        if isinstance(value, _SETTING_TYPES) and type(key) is str:
            if is_dict:
                yield f"{path}[{key!r}]"
            elif key.isidentifier() and not key.startswith("_"):
                yield f"{path}.{key}"
