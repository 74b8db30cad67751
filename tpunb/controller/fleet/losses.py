"""Puts the loss of hosts into words."""

from __future__ import annotations

import re

from tpunb.controller.fleet.rank_handle import RankHandle
from tpunb.model.errors import HostLostError
from tpunb.model.grouping import group_by_value
from tpunb.model.hosts import name_ranks
from tpunb.output.native_log_filter import NativeLogFilter

_LAST_LINES = 12


def last_output(text: str) -> str:
    """The end of what a lost worker printed, indented for a message."""
    # Of a crash's dump, the frames of libraries would only push its cause and the user's out of sight.
    text = re.sub(r'(?m)^(  File ".*/(tpunb|site-packages)/.*|  File "<string>".*|Extension modules: .*)$', "", text)
    lines = [line.rpartition("\r")[2][:300] for line in NativeLogFilter().strip(text).split("\n") if line.strip()]
    return "".join(f"\n    {line}" for line in lines[-_LAST_LINES:])


def report_loss(handles: list[RankHandle], between_cells: bool, copies: str = "") -> HostLostError:
    lost = {handle.rank: handle.loss for handle in handles if handle.loss}
    # Those that ended only because a peer did are no news.
    first = {rank: loss for rank, loss in lost.items() if not loss.has_followed_a_peer} or lost
    paragraphs = []
    for cause, ranks in group_by_value({rank: loss.cause for rank, loss in first.items()}).items():
        paragraphs.append(f"Lost {name_ranks(ranks)}{' between cells' if between_cells else ''}: {cause}.")
        if output := last_output(first[ranks[0]].output):
            paragraphs.append(f"  Last output of {name_ranks(ranks[:1])}:{output}")
    paragraphs.append(
        "A slice can't go on without all its hosts. Run %tpu_restart, with --replay to rerun the setup cells."
    )
    return HostLostError("\n".join(filter(None, [*paragraphs, copies])), first)
