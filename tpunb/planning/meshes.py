"""Reads the shape of a mesh, and fits it in one way or in all to the slice that a plan is for."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterator, Mapping

from tpunb.model.errors import TpunbError
from tpunb.model.generations import SliceType

MOST_CANDIDATES = 500


def parse_mesh(mesh: str | Mapping[str, int]) -> dict[str, int]:
    """Reads axis sizes such as `data=16,model=4`. Sizes of -1 take the devices that are left."""
    text = spell(mesh) if isinstance(mesh, Mapping) else str(mesh)
    matches = [re.fullmatch(r"\s*([^\s=,]+)\s*=\s*(-1|[1-9][0-9]{0,5})\s*", part) for part in text.split(",")]
    sizes = {match[1]: int(match[2]) for match in matches if match}
    if len(sizes) != len(matches):
        raise TpunbError(
            f"Can't read {text!r} as a mesh. Name each axis once, as in data=16,model=4; a size may be -1."
        )
    return sizes


def spell(sizes: Mapping[str, int]) -> str:
    return ",".join(f"{name}={size}" for name, size in sizes.items())


def fit_mesh(sizes: Mapping[str, int], kind: SliceType) -> dict[str, int]:
    """Returns `sizes` with any -1 replaced, so that the mesh has as many devices as the slice.

    If the mesh can't fit, this raises a TpunbError that suggests a mesh that does.
    """
    count = kind.devices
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
        f"The mesh {spell(sizes)} needs {needed} devices, and a {kind.name} "
        f"has {count}. Try --mesh {spell({first: left} | suggested)}; a size of -1 takes whatever is left."
    )


def is_search(sizes: Mapping[str, int] | None) -> bool:
    return sizes is not None and list(sizes.values()).count(-1) > 1


def all_meshes(sizes: Mapping[str, int], kind: SliceType) -> list[dict[str, int]]:
    """Returns every way to share the devices that are left among the sizes of -1, with large first axes first."""
    first, *others = (name for name, size in sizes.items() if size < 0)
    try:
        left = fit_mesh({**sizes, **dict.fromkeys(others, 1)}, kind)[first]
    except TpunbError:
        fixed = abs(math.prod(sizes.values()))
        raise TpunbError(
            f"The mesh {spell(sizes)} needs a multiple of {fixed} devices, and a {kind.name} has {kind.devices}. "
            "Change a size, or make it -1 too."
        ) from None
    ways = list(itertools.islice(_factorings(left, 1 + len(others)), MOST_CANDIDATES + 1))
    if len(ways) > MOST_CANDIDATES:
        raise TpunbError(
            f"The mesh {spell(sizes)} divides a {kind.name} in more than {MOST_CANDIDATES} ways. Give an axis a size."
        )
    return [{**sizes, **dict(zip((first, *others), way))} for way in ways]


def _factorings(number: int, factors: int) -> Iterator[tuple[int, ...]]:
    if factors == 1:
        yield (number,)
        return
    for first in range(number, 0, -1):
        if number % first == 0:
            yield from ((first, *rest) for rest in _factorings(number // first, factors - 1))
