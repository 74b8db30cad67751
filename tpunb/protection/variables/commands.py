"""What the user asks of protected variables: to protect them, to undo a change, and to bring them back."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Collection, Mapping, Sequence

from tpunb.backends.training import Peers
from tpunb.model.errors import TpunbError
from tpunb.protection import restoring, wording
from tpunb.protection.catalog import Copy, Protected, Report
from tpunb.protection.variables.following import StandIn
from tpunb.protection.variables.homes import ABSENT, Variable
from tpunb.protection.variables.protector import Change, Protector
from tpunb.protection.variables.table import live_stack
from tpunb.transport.vault import Version


def protect(protector: Protector, names: Sequence[str], request_id: str, peers: Peers) -> Report:
    table, keys, new, notes = protector.table, [], [], []
    for name in names:
        key = table.key_seen_as(name)
        proposal = table.propose(table.homes.visible(name))
        if len(peers.tally((key, proposal[0], proposal[1].title))) > 1:
            raise TpunbError(f"Can't protect `{name}`, as the hosts are paused in different functions. Pause again.")
        if key is None:
            table.add(*proposal)
            new.append(key := proposal[0])
        elif key not in protector.seen or protector.seen[key].version is None:
            protector.seen.pop(key, None)
        keys.append(key)
        table.entries[key] = table.entries[key]._replace(is_temporary=False)
        protector.expect_any_shapes(key)  # the user has seen the value
        table.homes.keep_lent(name, "before a stopped run's variable took its name")
        if table.entries[key].name != name:
            notes.append(f"`{name}` will become {table.entries[key].title}, so it is protected under that name.")
    run = protector.run_change
    changes = {
        key: run if run and key not in new else Change(request_id, "the start of protection", run and run.step)
        for key in keys
    }
    problems = dict.fromkeys(new, "")
    try:
        looks = protector.look()
        problems = {key: "it is not defined" for key in keys if key not in looks}
        for key in looks.keys() & keys:
            protector.note_shapes(key, looks[key])
        problems |= protector.copy(changes, looks, peers)
        text = wording.not_protected(problems, table.entries)
    finally:
        table.update({}, dropped=[key for key in new if key in problems])
    for key in new:
        if key in problems:
            protector.seen.pop(key, None)
    return Report("\n".join(notes), text)


def unprotect(protector: Protector, names: Sequence[str], peers: Peers) -> None:
    entries = protector.table.entries
    protector.forget([_key_of(protector, name, peers) for name in names] if names else list(entries), peers)


def _key_of(protector: Protector, name: str, peers: Peers) -> str:
    key = next(iter(peers.tally(next(iter(protector.table.keys_called(name)), None))))
    if key is None:
        raise TpunbError(wording.has_no_copies(name, protector.table.entries))
    return key


# After a restart.


def take_over(protector: Protector, entries: Mapping[str, Protected], peers: Peers) -> None:
    """Tells fresh workers what is protected."""
    protector.table.entries = dict(entries)
    versions = protector.settle(peers).versions
    protector.unrestored = {key: versions[key][0].id for key in entries if key in versions}


def restore_all(protector: Protector, peers: Peers, is_retry: bool, but: Collection[str]) -> str:
    """In a retry the run's functions make their variables again, and so does the run those in `but`."""
    table, versions = protector.table, protector.settle(peers).versions
    keys = [
        key
        for key, one in table.entries.items()
        if not (is_retry if one.scope or one.is_temporary else one.name in but)
    ]
    protector.unrestored = {key: one for key, one in protector.unrestored.items() if key in keys}
    lost = [key for key in keys if key not in versions]
    lines = [wording.lost([table.entries[key] for key in lost])]
    table.update({}, dropped=[key for key in lost if table.entries[key].scope or table.entries[key].is_temporary])
    targets = {key: versions[key][0] for key in keys if key in versions and key in protector.unrestored}
    titles = {key: table.entries[key] for key in targets}
    problems, sharing = _bring_back(protector, targets, peers, is_undo=False)
    table.update({key: table.entries[key]._replace(is_temporary=False) for key in targets})
    looks = protector.look()
    for key in targets.keys() - problems.keys():
        protector.note_value(key, looks[key], targets[key].id)
    return "\n".join(filter(None, [_describe(protector, targets, titles, problems), sharing, *lines]))


# Undoing.


def undo_targets(protector: Protector, keys: Collection[str], request_id: str, peers: Peers) -> dict[str, Version]:
    """The version that each variable would go back to. Its present value is copied first, for a second undo."""
    change = protector.run_change or Change(f"before {request_id}", "before an undo")
    looks = protector.look()
    for key in (protector.unrestored.keys() & looks.keys()) - protector.seen.keys():
        protector.note_value(key, looks[key], None)
    protector.copy(dict.fromkeys(keys, change), looks, peers)
    versions, targets = protector.settle(peers).versions, {}
    for key in keys:
        is_copied = key in protector.seen and protector.seen[key].version is not None
        unrestored = [one for one in versions.get(key, []) if one.id == protector.unrestored.get(key)]
        for version in (unrestored or versions.get(key, [])[is_copied:])[:1]:
            targets[key] = version
    return targets


def undo(protector: Protector, names: Sequence[str], request_id: str, peers: Peers) -> Report:
    """Without names, those go back that have changed last."""
    table, replaced = protector.table, protector.runtime.failures.remains.replaced
    swapped = [name for name in names if True in peers.tally(name in replaced and not table.key_seen_as(name))]
    keys = [_key_of(protector, name, peers) for name in names if name not in swapped] if names else list(table.entries)
    for name, key in zip([name for name in names if name not in swapped], keys):
        if True in peers.tally(table.key_seen_as(name) != key and name in _shown_names(protector)):
            raise TpunbError(wording.is_namesake(name, table.entries[key]))
    targets = undo_targets(protector, keys, request_id, peers) if keys else {}
    if names and (single := [table.entries[key] for key in keys if key not in targets]):
        raise TpunbError(
            f"{single[0].title} has had no other value since it was protected, so there is nothing to undo."
        )
    if not names:
        changed_at = {key: protector.seen[key].serial if key in protector.seen else math.inf for key in targets}
        targets = {key: one for key, one in targets.items() if changed_at[key] == max(changed_at.values())}
        if not targets:
            raise TpunbError(wording.nothing_to_undo(bool(table.entries), list(replaced)))
    titles = {key: table.entries[key] for key in targets}
    problems, sharing = _bring_back(protector, targets, peers, is_undo=True) if targets else ({}, "")
    done = {key: version for key, version in targets.items() if key not in problems}
    lines = [_describe(protector, targets, titles, problems), sharing, *(_swap(protector, name) for name in swapped)]
    if done:
        lines.append(_copy_undone(protector, done, request_id, peers))
    text = "\n".join(filter(None, lines))
    return Report(warning=text) if problems else Report(text)


def _shown_names(protector: Protector) -> Collection[str]:
    shown = protector.runtime.shown
    return shown.homes if shown and shown.is_paused else ()


def _copy_undone(protector: Protector, done: Mapping[str, Version], request_id: str, peers: Peers) -> str:
    """The values that were undone become the previous ones. Returns the words for that."""
    shown, entries = protector.runtime.shown, protector.table.entries
    is_beside_run = protector.runtime.recorder and not (shown and shown.is_paused)
    changes = {} if is_beside_run else dict.fromkeys(entries, Change(request_id, "an undo"))  # they may share parts
    changes |= {key: Change(request_id, version.source, version.step) for key, version in done.items()}
    for key in done:
        protector.seen.pop(key, None)
    protector.copy(changes, protector.look(), peers)
    versions = protector.settle(peers).versions
    previous = [Copy.of(entries[key], versions[key][1]) for key in done if len(versions.get(key, [])) > 1]
    return wording.next_undo(previous)


def _swap(protector: Protector, name: str) -> str:
    """Exchanges a variable's value with the one that a script has replaced."""
    homes, replaced = protector.table.homes, protector.runtime.failures.remains.replaced
    if name not in replaced:
        return ""
    with homes.assigning(homes.of_cells(name)) as holder:
        (value, source), present = replaced.pop(name), holder.get(name, ABSENT)
        holder[name] = value
    if present is not ABSENT:
        replaced[name] = present, "before the undo"
    protector.runtime.failures.bring_back(holder)
    return f"Restored `{name}` from {source}." + f" Another %tpu_undo {name} reverses that." * (name in replaced)


# Both.


def _bring_back(
    protector: Protector, versions: Mapping[str, Version], peers: Peers, is_undo: bool
) -> tuple[dict[str, str], str]:
    """Returns what went wrong, by key, and what to say of shared parts."""
    table, runtime, targets, adopted = protector.table, protector.runtime, [], dict[str, Protected]()
    places = {key: found.place for key, found in protector.find(live_stack()).items()}  # and not the values
    staying = {key: found.value for key, found in protector.find(live_stack()).items() if key not in versions}
    neighbours = restoring.Neighbours(staying, protector.holds)
    with contextlib.ExitStack() as stack:
        for key, version in versions.items():
            entry = table.entries[key]
            if key in places:
                variable = _assignable(protector, entry, places[key], peers)
            else:
                name = table.name_among_cells(key, peers, taken=[one.name for one in adopted.values()])
                variable, adopted[key] = table.homes.of_cells(name), Protected(name)
            targets.append(
                restoring.Target(version, stack.enter_context(table.homes.assigning(variable)), variable.name)
            )
        outcomes, rejoined = restoring.restore(runtime, protector.series, targets, neighbours, peers, is_undo)
    problems = {key: problem for key, problem in zip(versions, outcomes) if problem}
    for key, version in versions.items():
        if key not in problems:
            protector.unrestored.pop(key, None)
            protector.expect_any_shapes(key)
        elif not (is_undo and runtime.backend.parking):  # where it still has the value that was seen
            protector.seen.pop(key, None)
            protector.unrestored[key] = version.id
    table.update({key: entry for key, entry in adopted.items() if key not in problems})
    return problems, wording.shared_parts(rejoined.taken_back, rejoined.parted, table.entries)


def _assignable(protector: Protector, entry: Protected, place: StandIn, peers: Peers) -> Variable:
    shown, (variable, _, attributes) = protector.runtime.shown, place
    is_runs = variable.home is not protector.runtime.namespace
    if True in peers.tally(is_runs and not (shown and shown.is_paused)):
        raise TpunbError(f"The run is using {entry.title}. Hold it with %tpu_pause, and then %tpu_undo {entry.name}.")
    if True in peers.tally(bool(attributes)):
        part = ".".join([variable.name, *attributes])
        raise TpunbError(
            f"The run has {entry.title} as {part}, which an undo can't assign. End the run with %tpu_stop first."
        )
    return variable


def _describe(
    protector: Protector, versions: Mapping[str, Version], was: Mapping[str, Protected], problems: Mapping[str, str]
) -> str:
    entries = protector.table.entries
    good = [(Copy.of(was[key], version), entries[key]) for key, version in versions.items() if key not in problems]
    return wording.restored(good, {was[key]: why for key, why in problems.items()})
