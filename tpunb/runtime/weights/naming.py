"""How cells reach the weights, and the sentence that says so."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from tpunb.model.units import format_bytes, list_some
from tpunb.runtime.frame_variables import ScopeNames
from tpunb.runtime.weights.finding import Holder

_ABSENT = object()


def expression_for(holder: Holder, seen: Mapping[str, Any], scopes: ScopeNames) -> str:
    """`seen` has the variables as cells will see them."""
    if holder.is_global or seen.get(holder.name, _ABSENT) is holder.value:
        return holder.name
    return f"tpunb.kept()[{scopes[holder.frame]!r}][{holder.name!r}]"


def describe(holders: Sequence[Holder], seen: Mapping[str, Any], scopes: ScopeNames) -> str:
    """It is empty if there are no holders."""
    named: dict[str, list[str]] = {}
    for one in holders:
        named.setdefault(_where(one), []).append(f"`{expression_for(one, seen, scopes)}` ({format_bytes(one.nbytes)})")
    parts = [list_some(names) + where for where, names in named.items()]
    return f"The newest weights are {', and '.join(parts)}." if parts else ""


def _where(holder: Holder) -> str:
    if holder.is_global:
        return ""
    package = str(holder.frame.f_globals.get("__name__")).partition(".")[0]
    return f", in {holder.frame.f_code.co_name}()" + ("" if holder.is_users else f" of {package}")
