import os
import sys
from contextlib import nullcontext
from pathlib import Path

import joblib
import pytest
import torch

import torchpipes as tp
from tests.evaluation.support import CV, IRIS, small
from tests.support import ending_workers, run_python
from torchpipes.learners import workers
from torchpipes.learners.fits import Fit


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
@pytest.mark.parametrize("backend", ["loky", "dask"])
def test_workers_get_ops_of_main_and_one_may_be_killed(backend, tmp_path):
    assert run_python(Path(__file__).with_name("on_workers.py"), backend, tmp_path) == "6 equal scores\n"
    assert (tmp_path / "killed").exists() == (backend == "dask")


def test_threads_as_workers_give_the_same_results_also_when_nested():
    bag = tp.bagging(small(tp.nn("dropout")), 2, n_jobs=2)
    with joblib.parallel_config(backend="threading"):
        found = tp.resample(IRIS, bag, CV, seed=1, n_jobs=2).aggregate("classif.logloss")
    assert found == tp.resample(IRIS, tp.bagging(small(tp.nn("dropout")), 2), CV, seed=1).aggregate("classif.logloss")


def test_workers_share_the_threads(monkeypatch):
    counts = []
    monkeypatch.setattr(torch, "get_num_threads", lambda: 8)
    monkeypatch.setattr(workers, "using_threads", lambda count: nullcontext(counts.append(count)))
    with joblib.parallel_config(backend="threading"):
        assert dict(workers.on_workers(abs, [-1, -2, -3, -4], 4)) == {0: 1, 1: 2, 2: 3, 3: 4}
    assert counts == [2] * 4


def test_only_the_piece_that_kills_its_worker_fails(monkeypatch):
    # Neither function refers to torchpipes, so the workers start without importing torch.
    monkeypatch.setattr(workers, "_in_worker", lambda work, piece, position, n_threads: (position, work(piece)))
    results = {}
    with ending_workers():
        for position, result in workers.on_workers(lambda piece: piece or os._exit(1), [0, 1, 3], 2):
            results[position] = Fit.failed(result).error if isinstance(result, Exception) else result
    assert (type(results[0]).__name__, results[1], results[2]) == ("TerminatedWorkerError", 1, 3)
