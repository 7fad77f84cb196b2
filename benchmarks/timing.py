"""Timing rivals side by side."""

import gc
import statistics
import time
from itertools import chain


def medians(rivals, repeats):
    """The median seconds of each function, with the runs interleaved so that all meet the same noise."""
    seconds = {name: [] for name in rivals}
    for _ in range(repeats):
        for name, run in rivals.items():
            gc.collect()
            start = time.perf_counter()
            result = run()
            seconds[name].append(time.perf_counter() - start)
            del result
    return {name: statistics.median(times) for name, times in seconds.items()}


def print_table(header, rows):
    """Print rows as a Markdown table."""
    for row in chain([header, ["---"] * len(header)], rows):
        print("|", " | ".join(map(str, row)), "|", flush=True)
    print()
