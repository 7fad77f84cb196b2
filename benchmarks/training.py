"""Whole fits side by side, set-up included: microseconds a step, and the final training loss.

Each thread count runs in a process of its own that is held to that many cores, since JAX has no
other limit. The first fit of each library, with its imports, is not timed.
"""

import argparse
import multiprocessing
import os
from functools import partial


def compare(threads, names, options, peers, repeats):
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:threads])
    import threadpoolctl
    import torch
    import trainers
    from timing import medians, print_table
    from workloads import WORKLOADS

    torch.set_num_threads(threads)
    threadpoolctl.threadpool_limits(threads)
    variants = {"plain": {"step": "plain"}, "compile": {"compile": True}, "bfloat16": {"precision": "bfloat16"}}
    everywhere = {
        "torchpipes": trainers.torchpipes,
        **{option: partial(trainers.torchpipes, **variants[option]) for option in options},
        "hand-tuned": trainers.hand_tuned,
    }
    columns = {**everywhere, **(trainers.MLP_PEERS if peers else {})}

    def row(name):
        workload = WORKLOADS[name]
        fits = {who: make(workload) for who, make in (columns if workload.hidden else everywhere).items()}
        losses = {who: fit() for who, fit in fits.items()}
        seconds = medians(fits, repeats)
        cells = {who: f"{1e6 * time / workload.steps:,.0f} ({losses[who]:.2f})" for who, time in seconds.items()}
        gain = {
            who: time / seconds["torchpipes"] for who, time in seconds.items() if who not in ("torchpipes", *options)
        }
        ratios = [gain["hand-tuned"], gain.get("skorch"), min(gain.values())]
        return [name, *(cells.get(who, "") for who in columns), *(f"{one:.2f}" if one else "" for one in ratios)]

    header = [f"{threads} thread{'s' * (threads > 1)}", *columns, "x hand-tuned", "x skorch", "x fastest"]
    print_table(header, map(row, names or WORKLOADS))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help="by default, all")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--options", nargs="*", choices=["plain", "compile", "bfloat16"], default=[])
    parser.add_argument("--no-peers", action="store_true", help="only the hand-tuned loop")
    parser.add_argument("--repeats", type=int, default=3)
    given = parser.parse_args()
    for threads in given.threads:
        arguments = (threads, given.workloads, given.options, not given.no_peers, given.repeats)
        process = multiprocessing.get_context("spawn").Process(target=compare, args=arguments)
        process.start()
        process.join()
        if process.exitcode:
            raise SystemExit(process.exitcode)


if __name__ == "__main__":
    main()
