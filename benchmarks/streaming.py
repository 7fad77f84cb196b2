"""One epoch and a prediction on a memory-mapped array: the peak of the process's own memory. Linux only.

That is its anonymous resident memory, without the file's pages, which the system drops when it needs the room.
Each size runs in a fresh process. The file is written to a temporary folder, and removed.
"""

import argparse
import multiprocessing
import re
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
from timing import print_table

WIDTH, ROWS_PER_WRITE = 1024, 16384


def own_megabytes():
    return int(re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def write(path, gigabytes):
    """Random rows, whose class is the sign of the first number."""
    shape = (int(gigabytes * 1e9) // (4 * WIDTH), WIDTH)
    array, random = np.lib.format.open_memmap(path, "w+", np.float32, shape), np.random.default_rng(0)
    for start in range(0, len(array), ROWS_PER_WRITE):
        array[start : start + ROWS_PER_WRITE] = (
            random.random((ROWS_PER_WRITE, WIDTH), np.float32)[: len(array) - start] - 0.5
        )
    return array[:, 0] > 0


def measure(path, labels):
    import torchpipes as tp
    from torchpipes import nn, po

    graph = po("torch_ingress_ltnsr") >> nn("linear", out_features=64) >> nn("relu") >> nn("head")
    learner = tp.as_learner(graph >> po("torch_model_classif", epochs=1, seed=1, progress=False))
    readings, is_done = [own_megabytes()], threading.Event()

    def watch():
        while not is_done.wait(0.005):
            readings.append(own_megabytes())

    threading.Thread(target=watch, daemon=True).start()
    start = time.perf_counter()
    task = tp.as_task_classif({"x": tp.as_lazy_tensor(path), "y": labels}, "y")
    accuracy = learner.train(task).predict(task).score("classif.acc")
    is_done.set()
    seconds = time.perf_counter() - start
    return [f"{task.nrow:,}", f"{readings[0]:.0f}", f"{max(readings):.0f}", f"{seconds:.1f}", f"{accuracy:.3f}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, nargs="+", default=[0.4, 4])
    parser.add_argument("--folder", help="where the file goes; not a folder in memory")
    given = parser.parse_args()

    def row(gigabytes):
        with tempfile.TemporaryDirectory(dir=given.folder) as folder:
            labels = write(path := Path(folder, "rows.npy"), gigabytes)
            with multiprocessing.get_context("spawn").Pool(1) as fresh:
                return [gigabytes, *fresh.apply(measure, (path, labels))]

    print_table(["GB", "rows", "MB after imports", "MB at the peak", "seconds", "accuracy"], map(row, given.gigabytes))


if __name__ == "__main__":
    main()
