"""Dropping native libraries' start-up messages."""

import random

from tpunb.output.native_log_filter import NativeLogFilter


def test_gloo_chatter_is_removed_however_its_threads_interleave():
    rng = random.Random(0)
    for _ in range(100):
        message = [
            "[Gloo] Rank ",
            "12",
            " is connected to ",
            "3",
            " peer ranks. ",
            "Expected number of connected peer ranks is : ",
            "3",
            "\n",
        ]
        threads, chatter = [list(message) for _ in range(4)], NativeLogFilter()
        kept = chatter.strip("7\n")
        while threads := [thread for thread in threads if thread]:
            kept += chatter.strip(rng.choice(threads).pop(0))
        assert kept + chatter.strip("42\n") == "7\n42\n"
