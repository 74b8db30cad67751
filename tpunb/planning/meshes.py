"""Reads the shape of a mesh, and fits it to the slice that a plan is for."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping

from tpunb.model.errors import TpunbError
from tpunb.model.generations import SliceType


def parse_mesh(mesh: str | Mapping[str, int]) -> dict[str, int]:
    """Reads axis sizes such as `data=16,model=4`. One size may be -1, which takes the devices that are left."""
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
    """Returns `sizes` with any -1 replaced, so that the mesh has as many devices as the slice.

    If the mesh can't fit, this raises a TpunbError that suggests a mesh that does.
    """
    count = kind.hosts * kind.devices_per_host
    fixed = math.prod(size for size in sizes.values() if size > 0)
    fitted = {name: size if size > 0 else count // fixed for name, size in sizes.items()}
    if math.prod(fitted.values()) == count:
        return fitted
    first, *others = sizes
    left, suggested = count, {}
    for name in others:
        suggested[name] = math.gcd(abs(sizes[name]), left)
        left //= suggested[name]
    needed = f"a multiple of {fixed}" if -1 in sizes.values() else str(fixed)
    raise TpunbError(
        f"The mesh {_spell(sizes)} needs {needed} devices, and a {kind.name} "
        f"has {count}. Try --mesh {_spell({first: left} | suggested)}; a size of -1 takes whatever is left."
    )
