"""Contestants take turns, so that a busy moment falls on all of them."""

import statistics
import time


def interleaved(contestants, rounds, repeat=1):
    """The median seconds of each callable. One that returns a float has timed itself."""
    samples = {name: [] for name in contestants}
    for number in range(rounds + 1):
        for name, run in contestants.items():
            for _ in range(repeat):
                start = time.perf_counter()
                result = run()
                if number:  # the first round warms up
                    samples[name].append(result if isinstance(result, float) else time.perf_counter() - start)
                del result
    return {name: statistics.median(values) for name, values in samples.items()}


def report(title, seconds):
    print(f"\n{title}")
    for name, value in seconds.items():
        print(f"  {name:24} {value * 1e3:9.2f} ms  {value / seconds['tpunb']:6.2f} x tpunb", flush=True)
