"""Names what makes a profile's steps slow, and what to do about it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from tpunb.model.stacks import Place
from tpunb.model.units import count_of, format_bytes, format_duration, list_some
from tpunb.profiling.analysis.profile import Profile
from tpunb.profiling.analysis.records import CollectiveTime, HostSummary, Stall
from tpunb.profiling.trace import Doing, is_program_of

_NOTABLE_SHARE = 0.1  # of a step
_NOTABLE_SECONDS_ON_CPU = 0.01  # a process that shares its core is held up for nearly this long by chance
_LARGE_BYTES = 256 << 10  # a smaller collective's time is latency, or a wait for its peers
_PREFETCH = "tpunb.shard_batches, which prepares batches ahead on another thread"

# By the kind of a collective: the kind of its finding, the headline and the remedy.
_EXPOSED = {
    "all-gather": (
        "gather",
        "A gather is exposed",
        "If the array need not be whole, keep it sharded, with out_shardings or with_sharding_constraint. If it must, "
        "gather it once outside the loop, or give each device a larger batch to compute meanwhile.",
    ),
    "all-to-all": (
        "resharding",
        "Resharding holds the devices up",
        "Make the array in the sharding in which it is used, with out_shardings, or reshard it once outside the loop. "
        "If it must move in every step, move it in a smaller dtype, or over a mesh axis with fewer devices.",
    ),
}


class Finding(str):
    """A sentence or two on what is slow, and then the remedy. `kind` says which check found it."""

    kind: str
    headline: str
    problem: str
    remedy: str
    place: Place | None
    seconds: float  # that it costs in each step


def _finding(kind: str, seconds: float, headline: str, problem: str, place: Place | None, remedy: str) -> Finding:
    where = f" See {place.in_short}\n" if place else " "
    finding = Finding(f"{headline}. {problem}{where}{remedy}")
    vars(finding).update(kind=kind, headline=headline, problem=problem, remedy=remedy, place=place, seconds=seconds)
    return finding


def find(profile: Profile) -> list[Finding]:
    """Returns the findings, with the costliest first."""
    if not profile.steps:
        return []
    checks = (_late_host, _starved, _slow_python, _exposed_collectives, _read_back, _recompiling)
    return sorted((found for check in checks for found in check(profile)), key=lambda found: -found.seconds)


def _is_notable(profile: Profile, seconds: float, share: float = _NOTABLE_SHARE) -> bool:
    return seconds > max(share * profile.split.seconds, _NOTABLE_SECONDS_ON_CPU * profile.is_cpu)


def _of_step(profile: Profile, seconds: float) -> str:
    share = min(1, seconds / (profile.split.seconds or 1))
    of_step = " of an average step" if profile.outlier else " of each step" * profile.has_steps
    return f"{format_duration(seconds)}{of_step} ({share:.0%})"


def _longest(host: HostSummary, *kinds: Doing) -> Stall | None:
    return next((stall for stall in host.stalls if stall.doing in kinds), None)


def _on_hosts(profile: Profile, hosts: list[HostSummary]) -> str:
    return "" if len(hosts) == len(profile.working) else f" on {list_some([host.name for host in hosts])}"


def _late_stall(profile: Profile) -> Stall | None:
    """What the late host's Python does, if that is why it is late."""
    if not profile.late:
        return None
    stall = _longest(profile.late.host, Doing.PYTHON, Doing.INPUT, Doing.READ)
    return stall if stall and stall.seconds > profile.late.seconds / 2 else None


def _is_late_for_input(profile: Profile) -> bool:
    stall = _late_stall(profile)
    return stall is not None and stall.doing is Doing.INPUT


def _input_remedy(stall: Stall | None) -> str:
    faster = "load in several threads or processes, or do the preprocessing beforehand."
    if stall and stall.is_prefetched:
        return f"tpunb.shard_batches already loads ahead, but a batch takes longer than a step. So {faster}"
    return f"Give the batches to {_PREFETCH}. If a batch takes longer than a step, also {faster}"


def _late_host(profile: Profile) -> Iterator[Finding]:
    """A host that its input makes late is part of that finding."""
    if not profile.late or _is_late_for_input(profile):
        return
    host, seconds = profile.late
    others = [other.split for other in profile.working if other is not host]
    more_compute = host.split.compute - sum(split.compute for split in others) / len(others)
    stall = _late_stall(profile)
    problem, place = f"The other hosts wait for it for {_of_step(profile, seconds)}.", None
    if more_compute > seconds / 2:
        problem += f" Its devices compute for {format_duration(more_compute)} longer than theirs."
        remedy = "Give all hosts the same work. If they have it, a chip is slow: ask for that host to be replaced."
    elif stall:
        problem, place = f"{problem} Meanwhile it is {stall.doing}.", stall.place
        remedy = "Move that work to another thread, share it among the hosts, or do it only every so many steps."
    else:
        problem += " Its devices stand idle meanwhile."
        remedy = "Look for work that only this host does, such as logging, and for other processes on its machine."
    yield _finding("late host", seconds, f"{host.name.capitalize()} is late", problem, place, remedy)


def _starved(profile: Profile) -> Iterator[Finding]:
    late = profile.late.host if profile.late and _is_late_for_input(profile) else None
    if hosts := [host for host in profile.working if host is late or _is_notable(profile, host.split.input)]:
        worst = max(hosts, key=lambda host: host.split.input)
        stall, seconds = _longest(worst, Doing.INPUT), worst.split.input
        problem = f"They wait for a batch for {_of_step(profile, seconds)}{_on_hosts(profile, hosts)}."
        problem += f" That makes {late.name} late, and the other hosts wait for it." if late else ""
        place = stall.place if stall else None
        yield _finding("input", seconds, "The input starves the devices", problem, place, _input_remedy(stall))


def _slow_python(profile: Profile) -> Iterator[Finding]:
    """A line that is slow on the late host alone is part of that finding."""
    stalls = [(host, _longest(host, Doing.PYTHON)) for host in profile.working]
    slow = [(host, one) for host, one in stalls if one and _is_notable(profile, one.seconds, 2 * _NOTABLE_SHARE)]
    if any(not profile.late or host is not profile.late.host for host, _ in slow):
        stall = max((one for _, one in slow), key=lambda one: one.seconds)
        where = _on_hosts(profile, [host for host, _ in slow])
        problem = f"They have nothing to do for {_of_step(profile, stall.seconds)}{where}, while one line runs."
        remedy = f"If it prepares input, move it into a generator for {_PREFETCH}. Otherwise do it less often."
        yield _finding("python", stall.seconds, "Python keeps the devices idle", problem, stall.place, remedy)


def _exposed_collectives(profile: Profile) -> Iterator[Finding]:
    def is_exposed(one: CollectiveTime) -> bool:
        return (one.nbytes is None or one.nbytes >= _LARGE_BYTES) and one.hidden_seconds < 0.8 * one.seconds

    exposed = sorted(filter(is_exposed, profile.collectives), key=lambda one: -one.exposed_per_step)
    for collective, (kind, headline, remedy) in _EXPOSED.items():
        same = [one for one in exposed if one.kind == collective]
        seconds = sum(one.exposed_per_step for one in same)
        if not _is_notable(profile, seconds):
            continue
        worst = same[0]
        size = f" of {format_bytes(worst.nbytes)}" if worst.nbytes else ""
        axes = f" over {' × '.join(worst.axes)}" if worst.axes else ""
        what = f"{collective}{size}{axes}{'' if worst.place else f' ({worst.name})'}"
        which = f"an {what}" if len(same) == 1 else f"{len(same)} {collective}s, above all an {what},"
        problem = f"The devices wait for {which} for {_of_step(profile, seconds)}."
        problem += f" Computing hides {worst.hidden_seconds / worst.seconds:.0%} of it."
        yield _finding(kind, seconds, headline, problem, worst.place, remedy)


def _read_back(profile: Profile) -> Iterator[Finding]:
    if hosts := [host for host in profile.working if host.read_back]:
        stall = max((host.read_back for host in hosts if host.read_back), key=lambda stall: stall.seconds)
        problem = (
            f"So Python and the devices take turns{_on_hosts(profile, hosts)}. Working at the same time would save "
            f"{_of_step(profile, stall.seconds)}."
        )
        remedy = "Give the array itself to tpunb.report, which reads it later, or read it only every so many steps."
        headline = "The loop reads a value back every step"
        yield _finding("read back", stall.seconds, headline, problem, stall.place, remedy)


def _recompiling(profile: Profile) -> Iterator[Finding]:
    """One recompilation is common, as when a step's outputs are sharded unlike its first inputs."""
    again = [one for one in profile.compilations if one.cause]
    if profile.ops and not any(host.knows_causes for host in profile.hosts):
        again = [one for one in profile.compilations if is_program_of(profile.ops[0].program, one.function)][1:]
    counts = Counter((one.function, one.place) for one in again)
    for (function, place), count in counts.most_common(1):
        if count > 1:
            same = [one for one in again if (one.function, one.place) == (function, place)]
            seconds = sum(one.seconds for one in same)
            problem = f"That took {format_duration(seconds)} for {count_of(count, 'compilation')}. {same[-1].cause}"
            remedy = (
                "Pad arrays to one shape, pass values that change as arrays and not as static arguments, and call "
                "jax.jit once, outside the loop."
            )
            steps = len({*profile.compiling_steps, *(step.number for step in profile.steps)})
            yield _finding(
                "recompiling",
                seconds / steps,
                f"{function} is compiled again and again",
                problem.rstrip(),
                place,
                remedy,
            )
