"""A user's script, whose op lives in `__main__`. Run it with a backend and a folder."""

import os
import signal
import sys
from pathlib import Path

import joblib
import torch

import torchpipes as tp

backend, folder = sys.argv[1], Path(sys.argv[2])
MAIN = os.getpid()


class Doubling(torch.nn.Module):
    def forward(self, input):
        return 2 * input


class KillsItsWorkerOnce(tp.PipeOp):
    def _train(self, inputs):
        is_midway = os.getpid() != MAIN and 0 not in inputs[0].row_ids
        if backend == "dask" and is_midway and not (folder / "killed").exists():
            (folder / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return inputs

    def _predict(self, inputs):
        return inputs


def scores(n_jobs):
    doubling = tp.pipeop_torch("doubling", Doubling, shapes_out=lambda shapes_in: [shapes_in[0]])
    start = KillsItsWorkerOnce() >> tp.po("torch_ingress_num") >> doubling() >> tp.nn("dropout")
    graph = start >> tp.nn("head") >> tp.po("torch_model_classif", epochs=2)
    learners = [tp.as_learner(graph, id=step, step=step) for step in ("auto", "plain")]
    result = tp.benchmark(tp.tsk("iris"), learners, tp.rsmp("cv", folds=3), seed=1, n_jobs=n_jobs)
    return result.score("classif.logloss").drop(columns="seconds")


if __name__ == "__main__":
    if backend == "dask":
        from dask.distributed import Client, LocalCluster

        options = {
            "host": "127.0.0.1",
            "dashboard_address": None,
            "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},
        }
        cluster = LocalCluster(n_workers=2, threads_per_worker=1, local_directory=folder, **options)
        with cluster, Client(cluster), joblib.parallel_config(backend="dask"):
            found = scores(-1)
    else:
        found = scores(2)
    assert found.equals(scores(1)), found
    print(found["classif.logloss"].count(), "equal scores")
