import copy

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F

import torchpipes as tp
from tests.training.support import (
    Net,
    as_task,
    assert_close,
    assert_identical,
    by_hand,
    flat,
    frame_of,
    initial_network,
    sgd,
    task_of,
    tensors_of,
)
from torchpipes import lrn, nn, po, t_loss

PLAIN = {"x": po("torch_ingress_num")}
IN_ORDER = {"epochs": 3, "batch_size": 8, "shuffle": False, "optimizer": tp.t_opt("sgd", lr=0.1), "device": "cpu"}


@pytest.mark.parametrize(
    ("n_features", "n_outputs", "values", "n_weights"),
    [
        (4, 3, {"neurons": [5]}, 43),
        (784, 10, {"neurons": [100, 200], "p": 0.3}, 100_710),
        (4, 3, {"neurons": [10], "n_layers": 2}, 193),
        (10, 1, {"neurons": [50, 50]}, 3151),
        (4, 3, {"neurons": []}, 15),
        (4, 3, {"n_layers": 0}, 15),
        (4, 3, {}, 17_539),
    ],
)
def test_mlp_weight_counts(n_features, n_outputs, values, n_weights):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(20, n_features))).add_prefix("x")
    task = as_task(frame.assign(y=np.arange(20) % n_outputs if n_outputs > 1 else frame.x0))
    assert len(flat(lrn(f"{task.task_type}.mlp", epochs=0, **values).train(task))) == n_weights


@pytest.mark.parametrize("activation", ["leaky_relu", torch.nn.LeakyReLU])
def test_mlp_layers(activation):
    values = {"neurons": 4, "p": 0.25, "activation": activation, "activation_args": {"negative_slope": 0.3}}
    layers = list(lrn("classif.mlp", epochs=0, **values).train(task_of()).network.children())
    assert [type(layer).__name__ for layer in layers] == ["Linear", "LeakyReLU", "Dropout", "Linear"]
    assert (layers[1].negative_slope, layers[2].p) == (0.3, 0.25)


def test_mlp_repeats_only_one_width():
    with pytest.raises(tp.ParamError, match="n_layers repeats one width"):
        lrn("classif.mlp", neurons=[3, 4], n_layers=2).train(task_of())


@pytest.mark.parametrize("target", ["multi", "binary", "regr"])
@pytest.mark.parametrize("weights", [np.ones(24), np.arange(24.0)])
def test_featureless_predicts_the_shares_or_the_mean(target, weights):
    frame = frame_of(target).assign(a=np.nan, text="t", w=weights)
    task = as_task(frame, weights="w")
    prediction = lrn(f"{task.task_type}.torch_featureless", epochs=3).train(task).predict(task)
    truth, predicted = (
        (frame.y, prediction.response) if target == "regr" else (pd.get_dummies(frame.y), prediction.prob)
    )
    np.testing.assert_allclose(predicted - np.average(truth, 0, weights), 0, atol=0.01)


def test_featureless_learns_the_optimum_of_its_loss():
    task = task_of("regr", n=200)
    learner = lrn("regr.torch_featureless", loss=t_loss("quantile", quantile=0.9), batch_size=200, opt__lr=0.05)
    assert (task.truth() < learner.train(task).predict(task).response).mean() == pytest.approx(0.9, abs=0.03)


def test_a_module_instance_is_copied_with_its_weights_for_each_fit():
    module = initial_network()
    before = copy.deepcopy(module.state_dict())
    learner = lrn("classif.module", module, PLAIN, **IN_ORDER)
    for _ in range(2):
        assert_close(learner.train(task_of()), by_hand("multi", F.cross_entropy, sgd))
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)


def test_a_module_class_is_the_network_and_its_arguments_are_parameters():
    learner = lrn("classif.module", Net, epochs=0).configure(p=0.4).train(task_of())
    assert (type(learner.network), learner.network.dropout.p) == (Net, 0.4)
    with pytest.raises(tp.ParamError, match="p='high' is invalid"):
        learner.configure(p="high")


def test_a_function_may_make_the_module_with_lazy_layers():
    def train():
        return lrn("classif.module", lambda task: torch.nn.LazyLinear(task.output_dim), seed=1, epochs=1).train(
            task_of()
        )

    assert train().network.weight.shape == (3, 3)
    assert_identical(train(), train())


class TwoInputs(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.embedding = torch.nn.Linear(3, 3), torch.nn.Embedding(5, 3)

    def forward(self, numbers, codes, mask=None):
        return self.linear(numbers) + self.embedding(codes).sum(dim=1)


def test_several_inputs_are_matched_by_name():
    frame = frame_of()
    task = as_task(frame.assign(leak=frame.y.astype("category")))
    tokens = {"codes": po("torch_ingress_categ"), "numbers": po("scale") >> po("torch_ingress_num")}
    learner = lrn("classif.module", TwoInputs, tokens, epochs=20, opt__lr=0.2, seed=1)
    assert learner.train(task).predict(task).score("classif.acc") == 1


class Finished(torch.nn.Module):
    """The usual network, with a function applied to its output."""

    def __init__(self, target, finish):
        super().__init__()
        self.body, self.finish = initial_network(target), finish

    def forward(self, x):
        return self.finish(self.body(x))


@pytest.mark.parametrize("pack", [lambda *both: both, lambda *both: dict(enumerate(both))])
def test_a_custom_loss_gets_all_outputs_and_the_first_is_predicted(pack):
    def loss(outputs, y):
        return F.cross_entropy(outputs[0], y) + outputs[1]

    def finish(logits):
        return pack(logits, logits.square().mean())

    learner = lrn(
        "classif.module", Finished("multi", finish), PLAIN, loss=loss, measures_train="classif.ce", **IN_ORDER
    )
    expected = by_hand("multi", lambda output, y: loss(finish(output), y), sgd)
    assert_close(learner.train(task_of()), expected)
    prob = expected(tensors_of(frame_of())[0]).softmax(dim=1).detach()
    np.testing.assert_allclose(learner.predict(task_of()).prob, prob, atol=1e-5)


@pytest.mark.parametrize(
    ("target", "loss"),
    [("regr", None), ("regr", lambda output, y: ((output - y) ** 2).mean()), ("binary", None), ("multi", None)],
)
@pytest.mark.parametrize("batch_size", [8, 23])
def test_a_squeezed_output_is_aligned_with_the_target(target, loss, batch_size):
    task = task_of(target)
    arguments = {**IN_ORDER, "loss": loss, "batch_size": batch_size}
    squeezed, plain = (
        lrn(f"{task.task_type}.module", Finished(target, finish), PLAIN, **arguments).train(task)
        for finish in (torch.squeeze, torch.clone)
    )
    assert_close(squeezed, plain)
    assert squeezed.predict(task, [3]).response.shape == (1,)


def test_a_column_of_a_linear_layer_counts_as_linear():
    learner = lrn("regr.module", Finished("multi", lambda output: output[:, 0]), epochs=0)
    assert learner.train(task_of("regr")).model.decoder.center.item() == pytest.approx(frame_of("regr").y.mean())


@pytest.mark.parametrize(
    ("finish", "loss", "error", "message"),
    [
        (lambda out: out.repeat(1, 2), None, tp.ShapeError, r"shape \(None, 2\)"),
        (lambda out: out[:2], None, tp.ShapeError, "must keep the rows"),
        (lambda out: (out, out), None, tp.ShapeError, "returns several"),
        (lambda out: None, None, tp.ShapeError, "must return a tensor"),
        (lambda out: out @ out, None, tp.TrainingError, "fails on"),
        (lambda out: (out[:, 0], out), lambda outs, y: (outs[0] - y).abs().mean(), tp.ShapeError, "broadcasts"),
    ],
)
def test_a_faulty_module_is_refused(finish, loss, error, message):
    with pytest.raises(error, match=message):
        lrn("regr.module", Finished("regr", finish), loss=loss).train(task_of("regr"))


def test_a_module_may_not_change_its_input():
    module = torch.nn.Sequential(torch.nn.ReLU(inplace=True), torch.nn.Linear(3, 3))
    with pytest.raises(tp.GraphError, match="in place"):
        lrn("classif.module", module).train(task_of())


@pytest.mark.parametrize(
    ("tokens", "message"),
    [
        ({"numbers": po("torch_ingress_num"), "kinds": po("torch_ingress_categ")}, "are 'numbers', 'codes'"),
        ({"numbers": po("torch_ingress_num"), "mask": po("torch_ingress_categ")}, "are 'numbers', 'codes'"),
        ({"numbers": po("torch_ingress_num") >> nn("relu"), "codes": po("torch_ingress_categ")}, "end in an ingress"),
    ],
)
def test_faulty_ingress_tokens_are_refused(tokens, message):
    with pytest.raises(tp.ParamError, match=message):
        lrn("classif.module", TwoInputs, tokens).train(task_of())


def test_a_module_argument_cannot_be_hidden_by_a_training_parameter():
    with pytest.raises(tp.ParamError, match="the module takes 'threshold'"):
        lrn("classif.module", lambda threshold=0.1: torch.nn.Softshrink(threshold))
    learner = lrn("classif.module", torch.nn.Linear, in_features=3, out_features=3, epochs=0, device="cpu")
    assert len(flat(learner.train(task_of()))) == 12
