"""Works out what the thread that launches programs was doing at each moment."""

from __future__ import annotations

import numpy as np

from tpunb.profiling.analysis.records import Stall
from tpunb.profiling.analysis.steps import launches_of, main_program
from tpunb.profiling.notes import Activity, Compilation
from tpunb.profiling.spans import Cover, Spans
from tpunb.profiling.trace import Doing, Trace

_KINDS = list(Doing)
_NEARLY_ALL = 0.8
_SLACK = 0.05  # of a step


def _as_spans(trace: Trace, activities: list[Activity]) -> Spans:
    return Spans.of((trace.time_of(one.start_ns), trace.time_of(one.end_ns), n) for n, one in enumerate(activities))


def compilations_of(trace: Trace) -> list[Compilation]:
    """Those that tpunb has noted, or else the launches that have a compilation inside them."""
    if trace.notes and trace.notes.compilations is not None:
        return trace.notes.compilations
    launches, found = trace.doing.get(Doing.LAUNCH, Spans.of()), dict[float, Compilation]()
    launches, compiling = launches[launches.parents() < 0], trace.doing.get(Doing.COMPILE, Spans.of()).union()
    for start, end, position in zip(compiling.starts, compiling.ends, launches.index_at(compiling.starts)):
        function = "a program"
        if position >= 0:
            start, name = launches.starts[position], trace.event_names[launches.labels[position]]
            function = name.removeprefix("PjitFunction(").removesuffix(")")
        start_ns, end_ns = ((trace.started_ns or 0) + round(time * 1e9) for time in (start, end))
        samples = trace.notes.samples if trace.notes else []
        place = next((one.place for one in samples if one.end_ns > (start_ns + end_ns) // 2), None)
        found[start] = Compilation(function, start_ns, end_ns, place=place)
    return list(found.values())


class LoopThread:
    """`spans` are apart and in order, and their labels are positions in `table`."""

    def __init__(self, trace: Trace) -> None:
        samples = trace.notes.samples if trace.notes else []
        sampled = _as_spans(trace, samples)
        self.compilations = compilations_of(trace)
        known = dict(trace.doing)
        if samples:  # they tell input from tpunb's own transfers, which the trace's events don't
            known.pop(Doing.INPUT, None)
        elif inputs := known.get(Doing.INPUT):  # an annotation such as `train_batch` is around the step, and no input
            launches = launches_of(trace, main_program(trace)).starts
            known[Doing.INPUT] = inputs[
                np.searchsorted(launches, inputs.starts) == np.searchsorted(launches, inputs.ends)
            ]
        known[Doing.COMPILE] = Spans.of(
            (trace.time_of(one.start_ns), trace.time_of(one.end_ns), 0) for one in self.compilations
        )
        covers = {doing: spans.union() for doing, spans in known.items()}

        # Cut time wherever anything starts or ends, and give each piece its weightiest activity and its line.
        edges = np.unique(np.concatenate([np.r_[one.starts, one.ends] for one in (sampled, *covers.values())]))
        middles = (edges[:-1] + edges[1:]) / 2
        places = list(dict.fromkeys([None, *(sample.place for sample in samples)]))
        positions = {place: position for position, place in enumerate(places)}
        sample_at = sampled.index_at(middles)
        kinds = np.array([*(_KINDS.index(Doing[one.doing]) for one in samples), -1])[sample_at]
        lines = np.array([*(positions[one.place] for one in samples), 0])[sample_at]
        for doing, cover in covers.items():
            kinds = np.where(cover.index_at(middles) >= 0, np.maximum(kinds, _KINDS.index(doing)), kinds)
        pairs = kinds * len(places) + lines
        firsts = np.flatnonzero(np.diff(pairs, prepend=-len(places) - 1))
        joined = Spans(edges[firsts], np.r_[edges[firsts[1:]], edges[-1:]][: len(firsts)], pairs[firsts])
        joined = joined[joined.labels >= 0]
        used, labels = np.unique(joined.labels, return_inverse=True)
        self.spans = Spans(joined.starts, joined.ends, labels)
        self.table = [(_KINDS[pair // len(places)], places[pair % len(places)]) for pair in used.tolist()]

        if trace.notes and trace.notes.reads is not None:
            self._reads = _as_spans(trace, trace.notes.reads)
            self._read_places = [read.place for read in trace.notes.reads]
        else:
            self._reads = self.during(Doing.READ)
            self._read_places = [self.table[label][1] for label in self._reads.labels]

    def during(self, doing: Doing) -> Spans:
        return self.spans[np.isin(self.spans.labels, [n for n, (kind, _) in enumerate(self.table) if kind is doing])]

    def read_back(self, busy: Cover, steps: Spans) -> Stall | None:
        """The read that leaves a device without work in nearly every step, if there is one.

        The read of one step's result ends in the next step. One that ends while the device has work does no harm.
        """
        ends = self._reads.ends
        idle = Spans(np.r_[steps.starts[0], busy.ends], np.r_[busy.starts, steps.ends[-1]], np.arange(len(busy) + 1))
        idle = idle[idle.lengths > 0]
        # A read may seem to end just before the work does: clocks differ, and it waits for only one of the devices.
        slack = np.minimum(idle.lengths, _SLACK * steps.lengths.mean())
        nearly_idle = Spans(idle.starts - slack, idle.ends, idle.labels).union()
        in_step = np.where(nearly_idle.index_at(ends) >= 0, steps.index_at(ends), -1)
        chosen = np.flatnonzero(in_step >= 0)
        _, firsts = np.unique(in_step[chosen], return_index=True)
        if len(firsts) < max(2, _NEARLY_ALL * (len(steps) - 1)):
            return None
        chosen = chosen[firsts]
        waits = Spans(ends[chosen], nearly_idle.ends[nearly_idle.index_at(ends[chosen])], chosen)
        places = [self._read_places[position] for position in chosen]
        # Without the read, the device's work would overlap the wait that follows it. Only the shorter one is saved.
        cost = min((waits.lengths - busy.within(waits)).mean(), busy.within(steps).mean())
        return Stall(Doing.READ, max(set(places), key=places.count), float(cost))
