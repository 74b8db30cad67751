"""Says which arrays hold NaNs, and how to go back to a copy without any."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from tpunb.arrays.reader import ArrayReader
from tpunb.arrays.reducing.stacks import HostStack, Stack
from tpunb.arrays.shards import distinct_shards, reduce_shards
from tpunb.arrays.statistics import holds_nan
from tpunb.backends.training import Peers
from tpunb.model.units import list_some
from tpunb.process.background import log_errors
from tpunb.protection.nans import has_nan
from tpunb.training.saving.checkpoints import Checkpoints, in_use
from tpunb.transport.vault import Version

_PATHS_SENT = 200


def describe(
    arrays: ArrayReader, variables: Mapping[str, Any], undo_targets: Mapping[str, Version], step: int, peers: Peers
) -> str:
    """All ranks call this. `undo_targets` has what each protected variable with NaNs would go back to."""
    own = list(_paths_with_nans(arrays, variables))[:_PATHS_SENT]
    found = list(dict.fromkeys(path for paths in peers.all_gather(own) for path in paths))
    lines = [f"NaNs are in {list_some(found, 6)}." if found else "No variable holds a NaN."]
    remedies = []
    for checkpoints in in_use(variables.values()):
        name = next((name for name, value in variables.items() if value is checkpoints), "checkpoints")
        if way_back := _way_back(checkpoints, step, peers):
            call = f"{name}.restore({{}}, step={way_back[1]})"
            remedies.append(f"{way_back[0]}\n    %tpu {_restoring_line(checkpoints, call, variables, found)}")
    if clean := {name: version for name, version in undo_targets.items() if not version.has_nan}:
        steps = {version.step for version in clean.values()} - {None}
        when = f"from step {max(filter(None, steps), default=0):,}" if steps else "from before the run"
        names = list_some([f"`{name}`" for name in clean])
        remedies.append(
            f"The newest copy of {names} without NaNs is {when}. To go back to it:\n    %tpu_undo {' '.join(clean)}"
        )
    none = "There is no copy without NaNs to go back to. %tpu_protect and Checkpoints(memory_every=...) make copies."
    return "\n".join([*lines, *(remedies or [none] * bool(found))])


def _restoring_line(checkpoints: Checkpoints, call: str, variables: Mapping[str, Any], with_nans: list[str]) -> str:
    """Restores the variables that were last given to `save`. `call` has a place for the state."""
    names = {id(value): name for name, value in reversed([*variables.items()])}
    whole, parts, is_tuple = checkpoints._given
    alike = [name for name, value in variables.items() if checkpoints._is_like_saved(value)]
    if names.get(whole) not in alike and parts and all(part in names for part in parts.values()):
        targets = ", ".join(names[part] for part in parts.values())
        if list(parts) == list(range(len(parts))):
            state = f"({targets}{',' * (len(parts) == 1)})" if is_tuple else f"[{targets}]"
            return f"{state}, _ = {call.format(state)}"
        state = ", ".join(f"{key!r}: {names[part]}" for key, part in parts.items())
        return f"back, _ = {call.format(f'{{{state}}}')}; {targets} = {', '.join(f'back[{key!r}]' for key in parts)}"
    alike.sort(key=lambda name: (name != names.get(whole), not any(path.startswith(name) for path in with_nans)))
    state = alike[0] if alike else "state"
    return f"{state}, _ = {call.format(state)}"


def _way_back(checkpoints: Checkpoints, step: int, peers: Peers) -> tuple[str, int] | None:
    versions = checkpoints._copies.versions(peers)
    if clean := [version.step or 0 for version in versions if not version.has_nan]:
        return f"The newest copy without NaNs is step {clean[0]:,}, in memory. To go back to it:", clean[0]
    first_bad = min([step, *(version.step or 0 for version in versions)])
    if earlier := [saved for saved in checkpoints.steps if saved < first_bad]:
        text = f"The newest checkpoint before them is step {earlier[-1]:,}, which has not been searched for NaNs."
        return f"{text} To go back to it:", earlier[-1]
    return None


def _has_nan(stack: Stack) -> bool:
    return has_nan(stack.values) if isinstance(stack, HostStack) else holds_nan(stack)  # the first is far quicker


def _paths_with_nans(arrays: ArrayReader, variables: Mapping[str, Any]) -> Iterator[str]:
    seen = set()
    for name, value in variables.items():
        with log_errors("looking for NaNs in a variable"):  # the user's objects can raise when they are looked at
            for path, leaf in arrays.leaves(value):
                array = arrays.as_array(leaf)
                if array and id(leaf) not in seen and not array.is_deleted:
                    seen.add(id(leaf))
                    if any(reduce_shards(_has_nan, array, distinct_shards(array))):
                        yield name + path
            yield from (name + path for path, values in arrays.host_leaves(value) if has_nan(values))
