"""Merging the hosts' lines."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tqdm import tqdm

from tpunb.output.merge import display_item, line_item, merge, merge_unfinished
from tpunb.output.native_log_filter import NativeLogFilter
from tpunb.output.records import Display
from tpunb.views.pages import pieces


def merged(*outputs):
    items = {rank: [line_item("stdout", line) for line in lines] for rank, lines in enumerate(outputs)}
    return [(ranks, item.text) for ranks, item in merge(items)]


@given(st.lists(st.lists(st.sampled_from("abcde"), max_size=60), min_size=1, max_size=5))
def test_merging_loses_and_reorders_nothing(outputs):
    result = merged(*outputs)
    for rank, lines in enumerate(outputs):
        assert [text for ranks, text in result if rank in ranks] == lines


@given(st.lists(st.sets(st.integers(0, 4), min_size=1), max_size=100))
def test_what_several_hosts_print_appears_once(printers):
    outputs = [[str(line) for line, ranks in enumerate(printers) if rank in ranks] for rank in range(5)]
    assert sorted(merged(*outputs), key=lambda pair: int(pair[1])) == [
        (sorted(r), str(n)) for n, r in enumerate(printers)
    ]


def test_lines_that_differ_stay_together_in_host_order():
    assert [text for _, text in merged(["x", "a0", "b0", "y"], ["x", "a1", "b1", "y"])] == [
        "x",
        "a0",
        "b0",
        "a1",
        "b1",
        "y",
    ]


def test_only_clocks_and_native_chatter_are_ignored():
    assert merged(["ids [0, 1]"], ["ids [2, 3]"]) == [([0], "ids [0, 1]"), ([1], "ids [2, 3]")]
    bars = [[tqdm.format_meter(5, 9, seconds, unit=" rows")] for seconds in (0.1, 4000)]
    assert [ranks for ranks, _ in merged(*bars)] == [[0, 1]]
    python, native = (f"I1225 08:00:00.1 77 train.{kind}:3] hello\n" for kind in ("py", "cc"))
    assert NativeLogFilter().strip(python + native) == python


def test_the_slowest_of_bars_with_scaled_counts_is_shown():
    bars = [" 60%|###  | 1.20k/2.00k [00:01<00:01, 1.2kit/s]", " 45%|##   | 900/2.00k [00:01<00:01, 900it/s]"]
    ((ranks, item),) = merge_unfinished({rank: [("stderr", bar)] for rank, bar in enumerate(bars)})
    assert (ranks, item.text) == ([0, 1], bars[1])


def test_log_lines_are_merged_if_only_their_stamps_differ():
    absl, xla = "{}1227 10:11:{}.131415 {:7} train.py:7] {}", "2026-12-27 10:11:{}.131415: W cpu_client.cc:7] slow"
    ours = [absl.format("I", 12, 140, "same"), xla.format(12), absl.format("I", 12, 140, "loss 1")]
    theirs = [absl.format("I", 13, 98765, "same"), xla.format(14), absl.format("I", 12, 140, "loss 2")]
    assert merged(ours, theirs) == [([0, 1], ours[0]), ([0, 1], ours[1]), ([0], ours[2]), ([1], theirs[2])]
    assert len(merged([absl.format("I", 12, 140, "same")], [absl.format("E", 12, 140, "same")])) == 2


def test_a_styled_table_appears_once_and_has_a_label_only_where_hosts_differ():
    pandas, _ = pytest.importorskip("pandas"), pytest.importorskip("jinja2")

    def shown(*numbers):
        tables = [pandas.DataFrame({"a": [1, number]}).style.highlight_max() for number in numbers]
        displays = [Display({"text/html": table._repr_html_(), "text/plain": repr(table)}) for table in tables]
        items = {rank: [display_item(display)] for rank, display in enumerate(displays)}
        return [kind if kind == "display" else text for kind, text in pieces(merge(items), True, len(numbers))]

    assert shown(2, 2, 2) == ["display"]
    assert shown(2, 2, 3) == ["[hosts 0-1]", "display", "[host 2]", "display"]
