"""A run's own variables that have the name of a protected one. Protection never passes to them."""

from __future__ import annotations

from collections.abc import Sequence
from types import FrameType

from tpunb.backends.training import Peers
from tpunb.process import frames
from tpunb.process.references.statements import Level
from tpunb.protection import wording
from tpunb.protection.variables import following
from tpunb.protection.variables.homes import ABSENT, Variable
from tpunb.protection.variables.protector import Protector
from tpunb.protection.variables.table import Found, Table, live_stack, scope_of


def protect_alike(protector: Protector, peers: Peers) -> list[str]:
    """One that has the same shapes too may be what the user meant, so it gets copies of its own. Returns notes."""
    if protector.run_change is None:
        return []
    table, stack, proposals, notes = protector.table, live_stack(), {}, []
    for key, found in protector.find(stack).items():
        if protector.has_arrays(key) and not (found.is_followed or table.entries[key].is_temporary):
            _, other = _innermost(table, stack, found)
            if other and protector.is_like(key, table.homes.read(other)):
                proposals[key] = table.propose(other)
    if len(peers.tally(tuple((key, entry.title) for key, (_, entry, _) in proposals.items()))) == 1:
        for key, (new, entry, home) in proposals.items():
            if new not in table.entries:
                table.add(new, entry._replace(is_temporary=True), home)
                table.update({})
                notes.append(wording.protected_too(entry, table.entries[key]))
    return notes


def rival(table: Table, stack: Sequence[Level], found: Found) -> str:
    """The function or script that the user may take to be training a variable which it leaves alone."""
    own = found.place.variable
    if (depth := following.assigning_level(stack, own)) is not None:
        namesake = Variable.seen_from(stack[depth].frame, own.name)
        return "" if namesake != own and table.key_of(namesake) else scope_of(stack[depth].frame).title
    frame, other = _innermost(table, stack, found)
    if not (frame and other):
        return ""
    return (scope_of(frame) if other.home is frame else scope_of(frame)._replace(function="<module>")).title


def _innermost(table: Table, stack: Sequence[Level], found: Found) -> tuple[FrameType | None, Variable | None]:
    """A variable of the user's running code that shares its name but not its value, and is not protected."""
    own = found.place.variable
    for frame, _, _ in reversed(stack):
        if frame is own.home:  # the loop is further in
            break
        if frames.is_user_file(frame.f_code.co_filename) and (other := Variable.seen_from(frame, own.name)) != own:
            value = table.homes.read(other)
            is_cells = other == table.homes.of_cells(own.name)
            if not is_cells and value is not ABSENT and value is not found.value and table.key_of(other) is None:
                return frame, other
    return None, None
