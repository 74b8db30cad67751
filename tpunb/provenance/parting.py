"""Finds the step at which the metrics of two runs part."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tpunb.run_log.snapshot import Trace

_UNITS = (
    r"(?:wall|run|up|step)?time(?:stamp|r|s)?|timings?|duration|latency|m?s|sec(?:ond)?s?|minutes|hours?|bytes|[kmg]i?b"
)
_OF_THE_MACHINE = re.compile(
    rf"""_(?:{_UNITS}|wall|clock|mins?_left|dt|eta|elapsed|took|remaining|speed|throughput|perf|[fiqstw]ps|[mh]fu
    |[tgp]?flops?|util(?:i[sz]ation)?|goodput|mem(?:ory)?|hbm|rss
    |(?:per|it|toks?|tokens|steps?|samples|examples|imgs?|images)_min(?:ute)?)_""",
    re.VERBOSE,
)
_OF_THE_MODEL = re.compile(r"loss|reward|_acc(?:uracy)?_|error|_norm_|ssim")
_ENDS_IN_UNIT = re.compile(rf"_(?:{_UNITS})_$")


def is_of_the_machine(metric: str) -> bool:
    """Whether a metric's name says that it measures time, speed or memory, which differ in any two runs."""
    # The last word of a part says what is measured: `reward_time` and `time/loss_fn` are times, but `time_loss` isn't.
    if any(_ENDS_IN_UNIT.search(_in_words(part)) for part in metric.split("/")):
        return True
    return bool(_OF_THE_MACHINE.search(words := _in_words(metric))) and not _OF_THE_MODEL.search(words)


def _in_words(name: str) -> str:
    return re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", "_", f"_{name}_").lower()


class Parting(NamedTuple):
    """The first report of a metric that differs."""

    step: int
    metric: str
    values: tuple[float, float]
    rank: int | None  # None if the ranks of each run agree
    last_equal: int | None  # the step of the common report before it


@dataclass(frozen=True)
class Agreement:
    partings: Mapping[str, Parting]  # the earliest first
    compared: Mapping[str, np.ndarray]  # each metric's common steps
    left_out: Mapping[str, Sequence[str]]  # the other metrics, by the reason


def compare(
    one: Mapping[str, Sequence[Trace]], other: Mapping[str, Sequence[Trace]], rounded_in_one: Collection[str]
) -> Agreement:
    """Values are equal if they are the same number, or both NaN. Only the steps that both runs have count."""
    partings, compared, left_out = {}, dict[str, np.ndarray](), defaultdict(list)
    for name in {**one, **other}:
        reasons = {
            "time, speed or memory": is_of_the_machine(name),
            "only in one run": name not in one or name not in other,
            "only printed in one run": name in rounded_in_one,
        }
        if reason := next((reason for reason, holds in reasons.items() if holds), None):
            left_out[reason].append(name)
            continue
        found = []
        for rank, first, second in _by_rank(one[name], other[name]):
            steps, old, new = _common(first, second)
            if len(steps) > len(compared.get(name, ())):
                compared[name] = steps
            if (differs := (old != new) & ~(np.isnan(old) & np.isnan(new))).any():
                at = int(differs.argmax())
                earlier = int(np.searchsorted(steps, steps[at]))
                last_equal = int(steps[earlier - 1]) if earlier else None
                found.append(Parting(int(steps[at]), name, (float(old[at]), float(new[at])), rank, last_equal))
        if found:
            partings[name] = min(found, key=lambda parting: parting.step)
        elif name not in compared:
            left_out["no common step"].append(name)
    in_order = sorted(partings.values(), key=lambda parting: (parting.step, "loss" not in parting.metric.lower()))
    return Agreement({parting.metric: parting for parting in in_order}, compared, left_out)


def _by_rank(one: Sequence[Trace], other: Sequence[Trace]) -> Iterator[tuple[int | None, np.ndarray, np.ndarray]]:
    """A curve that all ranks share stands for each of them."""
    first, second = ({trace.rank: trace.points for trace in traces} for traces in (one, other))
    for rank in {**first, **second}:
        old, new = first.get(rank, first.get(None)), second.get(rank, second.get(None))
        if old is not None and new is not None:
            yield rank, old, new


def _common(one: np.ndarray, other: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The common steps in order, with both values. Several reports of one step are paired in their order."""
    one, other = _in_order(one), _in_order(other)
    steps = one[0]
    if len(steps) == len(other[0]) and np.array_equal(steps, other[0]):
        return steps, one[1], other[1]
    places = np.searchsorted(other[0], steps) + np.arange(len(steps)) - np.searchsorted(steps, steps)
    is_common = places < np.searchsorted(other[0], steps, "right")
    return steps[is_common], one[1][is_common], other[1][places[is_common]]


def _in_order(points: np.ndarray) -> np.ndarray:
    return points if (points[0, 1:] >= points[0, :-1]).all() else points[:2, np.argsort(points[0], kind="stable")]
