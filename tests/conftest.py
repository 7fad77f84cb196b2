import gc
import multiprocessing
import os
from pathlib import Path

import pytest
import tqdm

STARTUP = Path(__file__).with_name("startup")


def pytest_configure(config):
    gc.set_threshold(100_000)  # as startup/sitecustomize.py does for other processes
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(STARTUP), os.environ.get("PYTHONPATH")]))
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # numpy's idle threads spin, on another worker's core
    # A thread that outlives its test slows all later fits by a third, since they then read their code for draws.
    tqdm.tqdm.monitor_interval = 0
    # xdist would start with the files that have the most tests, and leave the slowest to one worker at the end.
    config.option.loadscopereorder = False


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk all that torch, pandas and scikit-learn have imported


@pytest.fixture(autouse=True)
def _no_start_method():
    """Python fixes one on the first use of multiprocessing, which would change how later tests' workers start."""
    multiprocessing.set_start_method(None, force=True)
