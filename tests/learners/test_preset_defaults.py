import pickle
from typing import ClassVar

import pytest

import torchpipes as tp
from tests.training.support import task_of
from torchpipes import nn, po, t_clbk
from torchpipes.learners.preset import Preset


class Scheduled(Preset):
    default_id = "classif.scheduled"
    default_optimizer = "adamw"
    default_callbacks = ("lr_step",)
    training_defaults: ClassVar = {
        "epochs": 2,
        "patience": 5,
        "measures_valid": "classif.ce",
        "opt.lr": 0.5,
        "loss.label_smoothing": 0.2,
        "cb.lr_step.step_size": 7,
    }
    default_search_space: ClassVar = {"opt.lr": tp.to_tune(0.1, 0.2), "opt.eps": tp.to_tune([1e-3])}

    def _network(self, param_vals):
        return po("torch_ingress_num") >> nn("head")


def job_of(**arguments):
    return Scheduled(**arguments).prepare(task_of()).job


def test_the_defaults_reach_the_job_but_do_not_count_as_set():
    job, learner = job_of(), pickle.loads(pickle.dumps(Scheduled(seed=1)))
    assert (job.settings.epochs, job.optimizer.id, job.optimizer.param_vals.lr) == (2, "adamw", 0.5)
    assert (job.loss.param_vals.label_smoothing, job.callbacks[0].param_vals.step_size) == (0.2, 7)
    assert dict(learner.train(task_of()).param_set.values) == {"seed": 1}
    assert (learner.param_set["opt.lr"], learner.param_set.table().default["epochs"]) == (0.5, "2")
    assert tp.lrn("classif.mlp").param_set["epochs"] == 200


def test_a_value_overrides_a_default_until_it_is_unset():
    learner = Scheduled(epochs=3)
    assert learner.train(task_of()).model.epochs == 3
    del learner.param_set.values["epochs"]
    assert learner.train(task_of()).model.epochs == 2


def test_the_defaults_of_a_replaced_part_lapse():
    job = job_of(optimizer="sgd", loss="cross_entropy", callbacks=t_clbk("lr_step", step_size=2))
    assert (job.optimizer.param_vals.lr, job.loss.param_vals.label_smoothing) == (0.001, 0)
    assert [callback.param_vals.step_size for callback in job.callbacks] == [2]


@pytest.mark.parametrize(
    ("given", "ids"), [("progress", ["lr_step", "progress"]), ("lr_linear", ["lr_linear"]), ([], [])]
)
def test_callbacks_join_or_replace_the_presets_own(given, ids):
    assert [callback.id for callback in job_of(callbacks=given).callbacks] == ids


def test_without_validation_the_default_measure_lapses():
    assert job_of(patience=0).valid is None


@pytest.mark.parametrize(
    ("learner", "searched"),
    [
        (Scheduled(), {"opt.lr", "opt.eps"}),
        (Scheduled(opt__lr=0.3), {"opt.eps"}),
        (Scheduled(epochs=tp.to_tune([1])), {"epochs"}),
        (tp.bagging(Scheduled(), folds=2), {"opt.lr", "opt.eps"}),
    ],
)
def test_tune_falls_back_on_the_default_search_space(learner, searched):
    before = dict(learner.param_set.values)
    assert set(tp.tune(task_of(), learner, tp.rsmp("holdout"), "classif.ce", n_evals=1, seed=1).best_params) == searched
    assert dict(learner.param_set.values) == before
