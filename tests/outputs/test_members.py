import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.multiprocessing.reductions import StorageWeakRef

import torchpipes as tp
from tests.tape.support import assert_replays_autograd
from tests.training.steps.cases import LOSSES, SGD
from tests.training.steps.support import assert_matches_plain, fit, make_task
from torchpipes import nn, t_loss

BODY = nn("ensemble_scale", k=3) >> nn("batch_ensemble_linear", out_features=5) >> nn("tanh")
MEMBERS = BODY >> nn("ensemble_head")


def outputs_of(learner, task):
    return learner.network(torch.tensor(task.data(cols=task.feature_names).to_numpy("float32"))).detach()


@pytest.mark.parametrize("scale_input", [True, False])
@pytest.mark.parametrize("needs_grad", [True, False])
def test_the_rules_give_autograds_values_and_gradients(scale_input, needs_grad):
    torch.manual_seed(0)
    linear = nn("batch_ensemble_linear", out_features=5, scale_input=scale_input)
    network = (nn("ensemble_scale", k=3) >> linear >> nn("ensemble_head")).to_module([(None, 4, 2)], tp.tsk("iris"))
    assert_replays_autograd(network, torch.randn(7, 4, 2).requires_grad_(needs_grad))


def test_a_features_entries_start_with_one_draw():
    weight = nn("ensemble_scale", k=50).to_module([(None, 2, 3)]).ensemble_scale.weight.view(50, 2, 3)
    assert torch.equal(weight, weight[..., :1].expand_as(weight))
    assert len(weight.unique(dim=0)) == 4
    assert weight.abs().unique().tolist() == [1]


@pytest.mark.parametrize(("kind", "loss"), LOSSES)
def test_the_fast_step_equals_the_plain_one(kind, loss):
    step = assert_matches_plain(MEMBERS, make_task(kind, weights=True), head=False, loss=loss, optimizer=SGD, epochs=1)
    assert "4 of 4" in step


@pytest.mark.parametrize("kind", ["multiclass", "binary", "multilabel", "regr"])
def test_predictions_are_means_of_probabilities_or_values(kind):
    task = make_task(kind)
    learner = fit(MEMBERS, task, head=False, opt__lr=0.1)
    output, prediction = outputs_of(learner, task), learner.predict(task)
    if kind == "regr":
        expected = output.mean(1)[:, 0] * task.truth().std(ddof=0) + task.truth().mean()
        np.testing.assert_allclose(prediction.response, expected, rtol=1e-5)
    else:
        expected = (output.softmax(2) if kind == "multiclass" else output.sigmoid()).mean(1)
        np.testing.assert_allclose(prediction.prob.to_numpy()[:, -expected.shape[1] :], expected, atol=1e-6)


@pytest.mark.parametrize(
    ("loss", "factor"), [(None, 1), (F.cross_entropy, 1), (t_loss("cross_entropy", reduction="sum"), 46)]
)
def test_training_takes_the_members_mean_loss_and_validation_that_of_the_prediction(loss, factor):
    task = make_task("multiclass")
    learner = fit(MEMBERS, task, head=False, loss=loss, opt__lr=0, validate=task, measures_valid="classif.logloss")
    output, last = outputs_of(learner, task), learner.history.iloc[-1]
    each = [F.cross_entropy(own, task.encode_target()) for own in output.unbind(1)]
    assert last["train.loss"] == pytest.approx(factor * np.mean(each), rel=1e-5)
    assert last["valid.loss"] == pytest.approx(factor * last["valid.classif.logloss"], rel=1e-5)
    assert last["valid.loss"] < last["train.loss"]


def test_the_members_outputs_are_freed_batch_by_batch():
    task = make_task("multiclass")
    learner = fit(MEMBERS, task, head=False, batch_size_predict=10)
    outputs, n_alive = [], []

    def note(module, inputs, output):
        n_alive.append(sum(not one.expired() for one in outputs))
        outputs.append(StorageWeakRef(output.untyped_storage()))

    learner.network.register_forward_hook(note)
    learner.predict(task)
    assert n_alive == [0] * 5


def test_three_axes_without_an_ensembles_head_are_refused():
    with pytest.raises(tp.ShapeError, match=r'shape \(None, 3, 3\).*nn\("head"\)'):
        fit(BODY >> nn("linear", out_features=3), head=False)


def test_a_members_layer_needs_the_member_axis():
    with pytest.raises(tp.ShapeError, match=r'Put nn\("ensemble_scale"\) first'):
        nn("batch_ensemble_linear", out_features=2).shapes_out([(None, 4)])
