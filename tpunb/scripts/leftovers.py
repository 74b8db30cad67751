"""The variables that scripts have left to the cells. They step aside for a later script, and come back when named.

In the same worker they wait outside the cells' variables, where their arrays can be parked. For new workers they go on
the `Shelf`, with those of the script's other globals that their functions read.
"""

from __future__ import annotations

import builtins
import contextlib
import os
import sys
import weakref
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, NamedTuple

from tpunb.backends.training import Peers
from tpunb.guard.request_state import RequestState
from tpunb.model.errors import TpunbError
from tpunb.model.units import list_some
from tpunb.process.frames import never_interrupt
from tpunb.protection.likeness import is_importable
from tpunb.protection.pinning.reading import Reads, words_in
from tpunb.protection.pinning.replayed import ReplayedVariables
from tpunb.protection.snapshots import Snapshot
from tpunb.protection.variables.looks import Look, find_problems
from tpunb.protocol.requests import Request, new_id
from tpunb.runtime.context import Runtime
from tpunb.runtime.failures import headline
from tpunb.runtime.frame_variables import is_plain_name
from tpunb.scripts.modules import Imports
from tpunb.scripts.script import Script
from tpunb.scripts.shelf import Shelf

never_interrupt(__file__)
_LISTING = frozenset({"globals", "locals", "vars", "dir", "who", "whos", "who_ls", "reset"})  # these use all variables
_EFFORT = 20_000  # objects, in the search for the globals that a value reads


class _Copy(NamedTuple):
    key: str
    needs: list[str]  # the globals that its functions read
    plain: str | None  # see `_as_plain`


@dataclass(eq=False)
class _Left:
    """What is left of one run of a script. Without a `target`, it has values of the cells' own."""

    target: str
    run_id: str
    imports: Imports = field(default_factory=lambda: Imports([], {}))
    away: set[str] = field(default_factory=set)  # the cells' variables of which there is only a copy
    protected: set[str] = field(default_factory=set)  # those that come back with their protection
    copies: dict[str, _Copy] = field(default_factory=dict)
    ids: dict[str, int] = field(default_factory=dict)  # of the values of those that are among the cells'
    waiting: dict[str, Any] = field(default_factory=dict)  # the same, while another script runs
    module: weakref.ref[ModuleType] | None = None  # it lives as long as one of the script's functions does
    pinned: ModuleType | None = None  # the same, while functions may yet come back

    @property
    def main(self) -> ModuleType | None:
        return self.module() if self.module else None

    @property
    def globals(self) -> dict[str, Any]:
        return vars(main) if (main := self.main) else {}

    def adopt(self, main: ModuleType) -> None:
        vars(main)["__main_module__"], self.module = main, weakref.ref(main)


class _Replaced(NamedTuple):
    """Stands for a value on the shelf among those that `%tpu_undo` can bring back."""

    left: _Left


class Shelving(NamedTuple):
    """What setting the variables aside has come to."""

    obstacle: str = ""  # a clause
    dropped: tuple[str, ...] = ()


class Leftovers:
    def __init__(self, runtime: Runtime, replayed: ReplayedVariables, is_protected: Callable[[str], bool]) -> None:
        self._is_protected = is_protected
        self._runtime, self._replayed, self.shelf = runtime, replayed, Shelf(runtime)
        self._namespace, self._replaced = runtime.namespace, runtime.failures.remains.replaced
        self.are_unwanted = False  # those of the script that is running
        self._lefts: list[_Left] = []
        self._index = self.shelf.read_index() or []
        for target, run_id, imports, away, protected, copies, replaced in self._index:
            copies = {name: _Copy(*copy) for name, copy in copies.items()}
            self._lefts.append(left := _Left(target, run_id, Imports(*imports), set(away), set(protected), copies))
            self._replaced |= {name: (_Replaced(left), source) for name, source in replaced.items()}

    def names(self) -> set[str]:
        """Those of the cells' variables that are as a script has left them."""
        return {name for left in self._lefts for name in self._present(left)}

    def _present(self, left: _Left) -> dict[str, Any]:
        found = {name: self._namespace[name] for name in left.ids if name in self._namespace}
        return {name: value for name, value in found.items() if id(value) == left.ids[name]}

    # Around a script.

    @contextlib.contextmanager
    def making_way(self, script: Script, main: ModuleType, imports: Imports) -> Iterator[None]:
        """Surrounds a script. One that only prints its help changes no variable."""
        self.are_unwanted = False
        if not script.asks_for_help:
            self._free_last_run(script.target)
        try:
            with self._giving_room():
                yield
        finally:
            if not self.are_unwanted:
                self._leave(_Left(script.target, self._runtime.own_thread("run_script").id, imports), main)

    def _free_last_run(self, target: str) -> None:
        """Or the devices would hold two runs' weights."""
        runtime = self._runtime
        runtime.failures.take_back_lent()  # which may hide those variables
        for left in self._lefts:
            left.ids |= {name: id(self._namespace[name]) for name in left.protected & self._namespace.keys()}
            left.protected = set()
        runtime.freed_by_script = self._free(target)
        runtime.failures.forget()

    @contextlib.contextmanager
    def _giving_room(self, but: Collection[str] = ()) -> Iterator[None]:
        """Has the scripts' variables wait outside the cells', so that their arrays can be parked."""
        parking = self._runtime.backend.parking
        moved = {left: {name for name in self._present(left) if self._may_wait(name, but)} for left in self._lefts}
        for left, names in moved.items():
            left.waiting |= {name: self._namespace.pop(name) for name in names}
        owners = [owner for left in moved for owner in (left.waiting, left.globals)]
        try:
            with parking.offering(owners) if parking else contextlib.nullcontext():
                if parking:
                    parking.note_new_idle()
                yield
        finally:
            for left, names in moved.items():
                self._take_waiting(left, (names & left.waiting.keys()) - self._namespace.keys())
                for name in names:
                    left.waiting.pop(name, None)

    def _may_wait(self, name: str, but: Collection[str]) -> bool:
        is_module = issubclass(type(self._namespace[name]), ModuleType)
        return not (is_module or name in but or self._is_protected(name))

    def _free(self, target: str, spared: Collection[str] = ()) -> set[str]:
        freed = set[str]()
        for left in (left for left in self._lefts if left.target == target):
            names = {name for name, value in self._present(left).items() if not isinstance(value, ModuleType)}
            for name in names.difference(spared):
                del self._namespace[name], left.ids[name]
            freed, left.away = freed | names, set()
        self._tidy()
        return freed

    def _take_waiting(self, left: _Left, names: Collection[str]) -> None:
        if not names:
            return
        taken = {name: left.waiting.pop(name) for name in names}
        if (parking := self._runtime.backend.parking) and parking.bring_back([taken, left.globals], is_pressing=False):
            self._runtime.failures.returns.expect()
        self._namespace.update(taken)
        left.ids |= {name: id(value) for name, value in taken.items()}

    def _leave(self, new: _Left, main: ModuleType) -> None:
        variables = {name: value for name, value in vars(main).items() if is_plain_name(name)}
        old = {name: self._namespace[name] for name in variables if name in self._namespace}
        old = {name: value for name, value in old.items() if not _is_same(value, variables[name])}
        for left in self._lefts:
            for name in left.away & variables.keys():
                if (plain := left.copies[name].plain) is None or plain != _as_plain(variables[name]):
                    old[name] = _Replaced(left)
            left.away -= variables.keys()
            left.ids = {name: one for name, one in left.ids.items() if name not in variables}
        script = os.path.basename(new.target)
        self._replaced |= {name: (value, f"before {script}") for name, value in old.items()}
        if names := sorted(old, key=lambda name: callable(variables[name])):
            self._runtime.note(
                f"The variables of {script} have replaced the cells' {list_some([f'`{n}`' for n in names], 8)}. "
                f"%tpu_undo {names[0] if len(names) == 1 else 'NAME'} brings the earlier value back.",
                is_about_variables=True,
            )
        self._namespace.update(variables)
        new.ids = {name: id(value) for name, value in variables.items() if not self._replayed.gives(name)}
        new.adopt(main)
        self._lefts.append(new)
        self._tidy()

    def before_request(self, request: Request, state: RequestState) -> None:
        """It is a `Watcher` only for what follows a request."""

    def after_request(self, request: Request, state: RequestState, error: BaseException | None) -> None:
        """A variable that a cell has deleted must not live on among the script's own globals."""
        for left in self._lefts:
            for name in left.ids.keys() - self._namespace.keys() - left.waiting.keys():
                if left.ids.pop(name) == id(left.globals.get(name)):
                    left.globals.pop(name, None)

    # Coming back.

    @property
    def are_any_away(self) -> bool:
        return any(left.copies or left.waiting for left in self._lefts)

    def bring_back(self, text: str, assigned: Collection[str], undone: Collection[str]) -> None:
        """Is called before a request that has this text, and that assigns those variables without reading them."""
        reads = Reads(effort=_EFFORT // 10).follow(words_in(text), self._namespace)
        wants_all = not _LISTING.isdisjoint(reads.names)
        shown = self._runtime.shown.homes if self._runtime.shown else {}
        for left in self._lefts:
            absent = left.away.union(left.waiting).difference(shown)
            lent = self._runtime.failures.remains.lent  # which only hide them
            outdated = {n for n in absent - lent.keys() if n in self._namespace and not self._replayed.gives(n)}
            outdated |= absent.intersection(assigned)
            left.away -= outdated
            for name in outdated:
                left.waiting.pop(name, None)
            wanted = {name for name in absent - outdated - lent.keys() if wants_all or name in reads.names}
            self._take_waiting(left, wanted & left.waiting.keys())
            for name in sorted(wanted & left.away):
                try:
                    with self._giving_room(but=self.names() if wants_all else reads.names):
                        self._namespace[name] = value = self._restore(left, name)
                except TpunbError as error:  # the request may be about to free the room, or to assign the name
                    print(error, file=sys.stderr)
                else:
                    left.away.remove(name)
                    left.ids[name] = id(value)
        for name in self._replaced.keys() & set(undone):
            if type((entry := self._replaced[name])[0]) is _Replaced:
                with self._giving_room(but=undone):
                    self._replaced[name] = self._restore(entry[0].left, name), entry[1]
        self._tidy()

    def _restore(self, left: _Left, name: str) -> Any:
        if left.target and not left.pinned:
            left.adopt(main := ModuleType("__main__"))
            left.pinned, vars(main)["__builtins__"] = main, builtins
        scope, read = left.globals, {need for copy in left.copies.values() for need in copy.needs}
        try:
            with left.imports.applied():
                for one in reversed(_with_needs(left, [name])):
                    if one not in scope:
                        value = self.shelf.get(left.copies[one].key, left.pinned, f"{left.run_id}/{one}")
                        if one not in read:  # so that it is freed when the cells drop it
                            return value
                        scope[one] = value
            return scope[name]
        except Exception as error:
            raise TpunbError(
                f"`{name}` was set aside for a later script, and can't come back. {headline(error)}\n"
                "Its copy is kept. Remove the cause, and name it again."
            ) from None

    def _on_shelf(self, left: _Left) -> dict[str, str]:
        """The replaced values that are its copies, each with what has replaced it."""
        entries = self._replaced.items()
        return {name: source for name, (one, source) in entries if type(one) is _Replaced and one.left is left}

    def _tidy(self) -> None:
        """Drops what no variable leads to any more, and brings the index up to date."""
        index = []
        for left in list(self._lefts):
            replaced = self._on_shelf(left)
            left.copies = {name: left.copies[name] for name in sorted(_with_needs(left, [*left.away, *replaced]))}
            if left.copies or left.protected:
                copies = {name: list(copy) for name, copy in left.copies.items()}
                names = sorted(left.away), sorted(left.protected)
                index.append([left.target, left.run_id, list(left.imports), *names, copies, replaced])
            else:
                left.pinned = None
                if not (left.ids or left.waiting or left.globals):
                    self._lefts.remove(left)
        if index != self._index:
            self.shelf.write_index(index, [copy.key for left in self._lefts for copy in left.copies.values()])
            self._index = index

    def drop_shelved(self) -> None:
        for left in self._lefts:
            left.away, left.protected = set(), set()
            for name in self._on_shelf(left):
                del self._replaced[name]
        self._tidy()

    # Going on the shelf.

    def shelve(self, next_target: str, is_forced: bool, peers: Peers) -> Shelving:
        """All ranks call this before new workers start. If there is an obstacle, nothing has changed.

        A value that can't be pickled, such as a writer, ends with its process, unless it may have weights.
        """
        cells, looks, needs, dropped = _Left("", new_id()), dict[str, Look](), dict[str, list[str]](), set[str]()
        shown = {left: self._present(left) for left in self._lefts if left.target not in ("", next_target)}
        shown[cells] = {n: v for n, v in self._namespace.items() if isinstance(v, ModuleType) and is_plain_name(n)}
        shown = {left: {n: v for n, v in values.items() if self._needs_copy(left, n)} for left, values in shown.items()}
        replaced = {name: value for name, (value, _) in self._replaced.items() if type(value) is not _Replaced}
        homes = {name: self._home_of(name, value) for name, value in replaced.items()}
        problems, plans = dict[str, str](), dict[_Left, dict[str, str]]()
        for left in dict.fromkeys([*self._lefts, *shown, *homes.values()]):
            own = shown.get(left, {}) | {name: replaced[name] for name in replaced if homes[name] is left}
            scope, plans[left] = left.globals, {}
            pending = [*own, *(name for name in left.copies if name in scope)]  # which may have changed since
            while pending:
                if (name := pending.pop()) in plans[left]:
                    continue
                value, key = own[name] if name in own else scope[name], f"{left.run_id}/{name}"
                try:
                    looks[key] = Look(None, self.shelf.take_apart(value, name, left.main), value=value)
                except TpunbError as error:
                    dropped |= {name} & own.keys()
                    if name in own and self.shelf.may_have_weights(value):
                        problems[name] = str(error)
                    continue
                reads = Reads(effort=_EFFORT).follow((), scope, [value]) if scope else Reads()
                plans[left][name], needs[key] = key, sorted(reads.names - reads.shared)
                pending += filter(scope.__contains__, needs[key])
        with_arrays = {key: look for key, look in looks.items() if look.snapshot and look.snapshot.arrays}
        torn = {key.rpartition("/")[2] for key in find_problems(self._runtime, with_arrays, peers)}
        problems |= {name: f"`{name}` differs between the hosts" for name in sorted(torn)}
        if (obstacle := _first(next(iter(problems.values()), ""), peers)) and not is_forced:
            return Shelving(obstacle)
        suffix = f"/{new_id()}"
        snapshots = {key + suffix: look.snapshot or Snapshot() for key, look in looks.items()}
        if shortage := _first(self.shelf.put(snapshots), peers):
            self._index = None  # so that whatever has arrived is freed
            self._tidy()
            if not is_forced:
                return Shelving(f"the earlier scripts' variables can't be set aside: {shortage}")
            dropped |= {name for values in (*shown.values(), replaced) for name in values}
        for left, keys in plans.items():
            keys = {name: key for name, key in keys.items() if not shortage and name not in torn}
            left.copies |= {n: _Copy(k + suffix, needs[k], _as_plain(looks[k].value)) for n, k in keys.items()}
            left.away |= shown.get(left, {}).keys() & keys.keys()
            left.protected = set(filter(self._is_protected, self._present(left)))
            for name in (name for name in replaced if homes[name] is left):
                source = self._replaced.pop(name)[1]
                self._replaced |= {name: (_Replaced(left), source)} if name in keys else {}
        self._lefts = list(plans)
        self._free(next_target, spared=[name for left in plans for name in left.protected])
        for name in (name for values in shown.values() for name in values):
            self._namespace.pop(name, None)
        return Shelving(dropped=tuple(sorted(dropped | torn)))

    def _needs_copy(self, left: _Left, name: str) -> bool:
        if self._replayed.gives(name) or self._is_protected(name) or name == "tpunb":
            return False
        return bool(left.target) != isinstance(self._namespace[name], ModuleType)

    def _home_of(self, name: str, value: Any) -> _Left:
        owners = (left for left in self._lefts if name in left.globals and left.globals[name] is value)
        return next(owners, None) or _Left("", new_id())


def _first(text: str, peers: Peers) -> str:
    return next(filter(None, peers.tally(text[:300])), "")


def _with_needs(left: _Left, names: list[str]) -> list[str]:
    """Those that have copies, each before the ones that it reads."""
    found = [name for name in dict.fromkeys(names) if name in left.copies]
    for name in found:  # which grows
        found += [need for need in left.copies[name].needs if need in left.copies and need not in found]
    return found


def _as_plain(value: Any) -> str | None:
    """Something that tells a number, a string, a module or an imported name from all others, in any process."""
    if type(value) in (int, float, str, bool, type(None)):
        return repr(value) if sys.getsizeof(value) < 1000 else None
    if isinstance(value, ModuleType):
        return f"module {value.__name__}"
    is_code = isinstance(value, type) or type(value).__name__.endswith(("function", "Function"))
    return f"{value.__module__} {value.__qualname__}" if is_code and is_importable(value) else None


def _is_same(old: Any, new: Any) -> bool:
    return old is new or (_as_plain(old) or "old") == _as_plain(new)
