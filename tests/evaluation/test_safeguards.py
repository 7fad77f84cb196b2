import os

import pytest
import torch

import torchpipes as tp
from tests.support import ending_workers
from torchpipes import nn, po

FRAME = tp.tsk("iris").data()
TASK = tp.as_task_classif(FRAME, "species")


def learner(layer=None, **values):
    graph = po("torch_ingress_num") >> (layer or nn("relu", id="act")) >> nn("head") >> po("torch_model_classif")
    return tp.as_learner(graph, **{"epochs": 1, "opt__lr": tp.to_tune(0.01, 0.1), **values})


def mine(metric):
    return tp.as_measure(metric, id="mine", minimize=True)


@pytest.mark.parametrize(
    ("change", "part"),
    [
        ({"task": tp.as_task_classif(FRAME.assign(sepal_width=FRAME["sepal_width"] + 1), "species")}, "task"),
        ({"task": tp.as_task_classif(FRAME.assign(w=FRAME["sepal_width"]), "species", weights="w")}, "task"),
        ({"learner": learner(nn("sigmoid", id="act"))}, "learner"),
        ({"measures": mine(lambda truth, response, sample_weight=None: 2.0)}, "measures"),
    ],
)
def test_a_storage_of_another_search_is_refused(tmp_path, change, part):
    search = {"task": TASK, "learner": learner(), "measures": mine(lambda truth, response, sample_weight=None: 1.0)}
    shared = {"resampling": "holdout", "n_evals": 1, "seed": 1, "storage": tmp_path / "search.db"}
    tp.tune(**search, **shared)
    assert len(tp.tune(**search | {"learner": learner()}, **shared).archive) == 1
    with pytest.raises(tp.Error, match=part):
        tp.tune(**search | change, **shared)


def test_a_fixed_validation_task_cannot_hold_test_rows():
    with pytest.raises(tp.Error, match="validation task has test rows"):
        tp.resample(TASK, learner(opt__lr=0.1, validate=TASK.filter(range(0, 150, 2))), "holdout", seed=1)
    apart = learner(opt__lr=0.1, validate=TASK.filter(range(0, 150, 2)))
    assert 0 <= tp.resample(TASK.filter(range(1, 150, 2)), apart, "holdout", seed=1).aggregate() <= 1


def test_a_tuned_learner_keeps_the_validation_that_its_schedule_needs():
    values = {"epochs": tp.to_tune(upper=3, internal=True), "patience": 2, "callbacks": "lr_reduce_on_plateau"}
    tuned = tp.tune(TASK, learner(validate="test", **values), "holdout", n_evals=1, seed=1)
    assert "valid.loss" in tuned.learner.train(TASK).history


def test_a_member_that_kills_its_worker_fails_alone():
    main = os.getpid()

    def maybe_exit(x, dies=False):
        return os._exit(1) if dies and os.getpid() != main and torch.is_grad_enabled() else x

    layer = nn("fn", maybe_exit, shapes_out=lambda shapes_in: shapes_in, dies=tp.to_tune([False, True]))
    with ending_workers(), pytest.warns(RuntimeWarning, match="1 of 2 candidates failed"):
        tuned = tp.tune(TASK, learner(layer, opt__lr=0.1), "holdout", method="grid", n_jobs=2, seed=1)
    assert dict(zip(tuned.archive["fn.dies"], tuned.archive["status"], strict=True)) == {
        False: "complete",
        True: "failed",
    }
