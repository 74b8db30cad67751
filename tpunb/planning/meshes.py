"""The shape of a mesh for a slice that is being planned."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping

from tpunb.model.errors import TpunbError
from tpunb.model.generations import SliceType


def parse_mesh(mesh: str | Mapping[str, int]) -> dict[str, int]:
    """Reads `data=16,model=4`. One size may be -1, for whatever is left."""
    text = mesh if isinstance(mesh, str) else _spell(mesh)
    matches = [re.fullmatch(r"\s*([^\s=,]+)\s*=\s*(-1|[1-9][0-9]{0,5})\s*", part) for part in text.split(",")]
    sizes = {match[1]: int(match[2]) for match in matches if match}
    if len(sizes) != len(matches) or list(sizes.values()).count(-1) > 1:
        raise TpunbError(
            f"Can't read {text!r} as a mesh. Name each axis once, as in data=16,model=4; one size may be -1."
        )
    return sizes


def _spell(sizes: Mapping[str, int]) -> str:
    return ",".join(f"{name}={size}" for name, size in sizes.items())


def fit_mesh(sizes: Mapping[str, int], kind: SliceType) -> dict[str, int]:
    count, fixed = kind.hosts * kind.devices_per_host, math.prod(size for size in sizes.values() if size > 0)
    fitted = {name: size if size > 0 else count // fixed for name, size in sizes.items()}
    if math.prod(fitted.values()) == count:
        return fitted
    first, *others = sizes
    left, suggested = count, {}
    for name in others:
        suggested[name] = math.gcd(abs(sizes[name]), left)
        left //= suggested[name]
    raise TpunbError(
        f"The mesh {_spell(sizes)} needs {'a multiple of ' * (-1 in sizes.values())}{fixed} devices, and a {kind.name} "
        f"has {count}. Try --mesh {_spell({first: left} | suggested)}; a size of -1 takes whatever is left."
    )
