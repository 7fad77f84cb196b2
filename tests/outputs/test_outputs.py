"""How the loss and the last layer decide what an output means."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from numpy.testing import assert_allclose
from sklearn.metrics import roc_auc_score

import torchpipes as tp
from tests.training.support import as_task, frame_of, learner_of, task_of, tensors_of
from torchpipes import nn, po

SIGMOID, SOFTMAX, HEAD = nn("sigmoid"), nn("softmax", dim=1), nn("head")


def trained(layers, task, **arguments):
    model = po("torch_model_regr" if task.task_type == "regr" else "torch_model_classif", epochs=2, seed=1)
    return tp.as_learner(po("torch_ingress_num") >> layers >> model, **arguments).train(task)


def raw_output(learner):
    return learner.network(tensors_of(frame_of())[0]).detach().numpy()


def negative_log(output, target):
    return F.nll_loss(output.log(), target)


@pytest.mark.parametrize(
    ("task", "last", "loss"),
    [
        (task_of("binary"), SIGMOID, torch.nn.BCELoss()),
        (task_of("binary"), SIGMOID, lambda output, target: (output - target) ** 2),
        (task_of("binary"), SIGMOID >> nn("hardtanh", min_val=0.01, max_val=0.99), F.binary_cross_entropy),
        (task_of("multi"), SOFTMAX, negative_log),
        (tp.as_task_multilabel(frame_of().drop(columns="y"), np.eye(24, 2)), SIGMOID, torch.nn.BCELoss),
    ],
)
def test_an_output_that_is_a_probability_is_predicted_as_it_is(task, last, loss):
    learner = trained(HEAD >> last, task, loss=loss)
    assert_allclose(learner.predict(task).values[:, -task.output_dim :], raw_output(learner), rtol=1e-5)


def test_log_probabilities_are_predicted_as_probabilities():
    learner = trained(HEAD >> nn("log_softmax", dim=1), task_of(), loss=torch.nn.NLLLoss)
    assert_allclose(learner.predict(task_of()).values, np.exp(raw_output(learner)), rtol=1e-5)


@pytest.mark.parametrize(
    ("target", "layers", "loss", "cause"),
    [
        ("multi", HEAD >> SOFTMAX, torch.nn.CrossEntropyLoss, "takes logits"),
        ("multi", HEAD >> SOFTMAX, partial(F.cross_entropy, label_smoothing=0.1), "takes logits"),
        ("binary", HEAD >> SIGMOID, torch.nn.BCEWithLogitsLoss(), "takes logits"),
        ("binary", HEAD >> SIGMOID, F.binary_cross_entropy_with_logits, "takes logits"),
        ("multi", HEAD, torch.nn.NLLLoss(), "does not end in a log_softmax"),
        ("multi", HEAD >> SOFTMAX, F.nll_loss, "does not end in a log_softmax"),
    ],
)
def test_an_output_that_a_torch_loss_would_misread_is_refused(target, layers, loss, cause):
    with pytest.raises(tp.GraphError, match=cause):
        trained(layers, task_of(target), loss=loss)


def test_a_poisson_loss_predicts_rates():
    task = as_task(frame_of().assign(y=np.arange(24.0) % 5))
    of_logs = trained(HEAD, task, loss=torch.nn.PoissonNLLLoss())
    assert_allclose(of_logs.predict(task).values, np.exp(raw_output(of_logs)), rtol=1e-5)
    for loss in (torch.nn.PoissonNLLLoss(log_input=False), tp.as_torch_loss(F.poisson_nll_loss, log_input=False)):
        of_rates = trained(HEAD >> nn("softplus"), task, loss=loss)
        assert_allclose(of_rates.predict(task).values, raw_output(of_rates), rtol=1e-5)
    with pytest.raises(tp.ParamError, match="takes counts"):
        trained(HEAD, task, loss=torch.nn.PoissonNLLLoss, scale_target=True)


def far_task():
    return as_task(frame_of("regr").assign(y=lambda frame: 1e6 + 1e4 * frame.y))


DEEP = nn("linear", out_features=4) >> nn("relu") >> HEAD


@pytest.mark.parametrize(
    ("layers", "loss"),
    [
        (HEAD, torch.nn.MSELoss()),
        (HEAD, torch.nn.L1Loss),
        (HEAD, F.mse_loss),
        (HEAD, torch.nn.HuberLoss()),
        ([HEAD, DEEP] >> nn("merge_sum"), "mse"),
    ],
)
def test_a_far_target_is_scaled(layers, loss):
    assert_allclose(trained(layers, far_task(), loss=loss).predict(far_task()).values, 1e6, rtol=0.2)


@pytest.mark.parametrize(
    ("layers", "loss", "fix"),
    [
        (HEAD, lambda output, target: output.exp() - target * output, "under a log link"),
        ([HEAD, HEAD >> nn("relu")] >> nn("merge_sum"), "mse", "last layer is not linear"),
    ],
)
def test_a_far_target_that_stays_unscaled_warns_unless_that_was_asked_for(layers, loss, fix):
    with pytest.warns(UserWarning, match=fix):
        trained(layers, far_task(), loss=loss)
    assert trained(layers, far_task(), loss=loss, scale_target=False).model.decoder.scale is None


@pytest.mark.parametrize("measure", ["classif.auc", roc_auc_score])
def test_a_leading_measure_that_the_validation_rows_cannot_give_is_refused(measure):
    task = task_of("binary")
    learner = learner_of(target="binary", patience=2, validate=task.filter(task.truth() == "no"))
    with pytest.raises(tp.DataError, match="validation rows cannot give it"):
        learner.configure(measures_valid=measure).train(task)
