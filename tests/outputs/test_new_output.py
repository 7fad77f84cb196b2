"""A kind of output that is wider than the target, has settings, and is chosen by its loss."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch

import torchpipes as tp
from torchpipes import lrn, nn, po
from torchpipes.outputs.classes import Multiclass
from torchpipes.outputs.loss import Gradient
from torchpipes.outputs.numbers import Numbers
from torchpipes.registry.lookups import output_kinds


class Quantiles(Numbers):
    default_id = "quantiles"

    def __init__(self, levels):
        self.levels = levels

    def width(self, task):
        return len(self.levels)


class Pinball(tp.TorchLoss):
    default_id, takes = "pinball", "any_units"

    class Params(tp.Params):
        levels: tuple[float, ...] = (0.1, 0.5, 0.9)

    def output_for(self, task):
        return Quantiles(self.param_vals.levels)

    def generate(self, task, per_row=False):
        def loss(output, target):
            terms = (output - target) * ((output > target).float() - torch.tensor(self.param_vals.levels))
            return terms if per_row else terms.mean()

        return loss

    def gradient(self, task):
        return Gradient(
            lambda output, target: (output > target).float() - torch.tensor(self.param_vals.levels), stacks=True
        )


@pytest.fixture(autouse=True)
def _registered(monkeypatch):
    monkeypatch.setitem(output_kinds.added, "quantiles", Quantiles)
    monkeypatch.setitem(tp.mlr3torch_losses.added, "pinball", Pinball)


X, NOISE = np.random.default_rng(0).normal(size=(2, 400))
TASK = tp.as_task_regr(pd.DataFrame({"x": X, "y": 1000 + 50 * X + 20 * NOISE}), "y")
GRAPH = po("torch_ingress_num") >> nn("head") >> po("torch_model_regr", epochs=20, seed=1)


def linear(**values):
    return tp.as_learner(GRAPH, loss="pinball", opt__lr=0.02, **values)


def test_it_sizes_the_head_and_takes_the_fast_step():
    fast, plain = (linear(step=step, validate=0.2).train(TASK) for step in ("auto", "plain"))
    values = fast.predict(TASK).values
    assert (TASK.truth().to_numpy()[:, None] < values).mean(0) == pytest.approx([0.1, 0.5, 0.9], abs=0.05)
    assert "1 of 1 layers replayed" in fast.model.step
    np.testing.assert_allclose(values, plain.predict(TASK).values, rtol=1e-3)


@pytest.mark.parametrize(
    "make",
    [
        lambda: tp.bagging(linear(epochs=1, loss__levels=(0.2, 0.8)), 2),
        lambda: lrn("regr.tabm", k=2, d_block=4, epochs=1, loss="pinball", loss__levels=(0.2, 0.8)),
    ],
    ids=["bag", "ensemble head"],
)
def test_it_composes(make):
    tp.check_learner(make(), TASK)
    assert make().train(TASK).predict(TASK).values.shape == (400, 2)


def test_a_bag_of_it_stacks_and_exports(tmp_path):
    bag = tp.bagging(linear(epochs=1), 2).train(TASK)
    assert bag.members[0].model.step.startswith("stacked")
    tp.export_onnx(bag, tmp_path / "model.onnx")
    [response] = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"numbers": X[:, None]})
    np.testing.assert_allclose(response, bag.predict(TASK).values, rtol=1e-5)


def test_without_a_key_it_is_not_saved(tmp_path):
    output_kinds.added["quantiles"] = Numbers
    with pytest.raises(tp.SaveError, match="Quantiles needs a default_id"):
        tp.save(linear(epochs=0).train(TASK), tmp_path / "model.zip")


def test_a_loss_that_changes_the_function_does_not_inherit_the_gradient():
    class Doubled(Pinball):
        def generate(self, task, per_row=False):
            return lambda *tensors: 2 * Pinball.generate(self, task, per_row)(*tensors)

    assert Doubled().gradient(TASK) is None


def with_gradient(change, **members):
    def gradient(self, task):
        return change(Pinball.gradient(self, task))

    return type("Changed", (Pinball,), {"gradient": gradient, **members})


@pytest.mark.parametrize(
    "change",
    [
        lambda one: one._replace(of=lambda *tensors: -one.of(*tensors)),
        lambda one: one._replace(has_one_term_a_row=True),
    ],
)
def test_a_wrong_gradient_is_refused(change):
    with pytest.raises(tp.TrainingError, match="not the one that autograd finds"):
        tp.as_learner(GRAPH, loss=with_gradient(change)).train(TASK)


def test_a_gradient_stacks_only_if_it_says_so():
    learner = tp.as_learner(GRAPH, loss=with_gradient(lambda one: one._replace(stacks=False)), epochs=1)
    assert "may depend on the training rows" in tp.resample(TASK, learner, tp.rsmp("cv", folds=2)).score()["step"][0]


def test_a_gradient_is_not_used_where_the_loss_runs_in_other_units_than_the_network():
    loss = with_gradient(lambda one: one, takes=None, output_for=lambda self, task: None)(levels=(0.9,))
    learner = tp.as_learner(GRAPH, loss=loss, epochs=1).train(TASK)
    assert learner.model.decoder.scale is not None and "replayed" not in learner.model.step


def test_a_target_transform_is_undone_for_an_output_with_its_own_prediction(monkeypatch):
    monkeypatch.setattr(Quantiles, "prediction", lambda _, task, output: tp.PredictionRegr(task, output[:, 1].numpy()))
    learner = tp.as_learner(po("targetmutate", trafo=np.log, inverter=np.exp) >> GRAPH, loss="pinball", opt__lr=0.02)
    assert learner.train(TASK).predict(TASK).response.mean() == pytest.approx(1000, rel=0.02)


def test_another_output_for_classes_is_left_uncalibrated():
    class Entropy(type(tp.t_loss("cross_entropy"))):
        def output_for(self, task):
            return Multiclass()

    with pytest.raises(tp.ParamError, match="calibrate=False"):
        lrn("classif.mlp", loss=Entropy, calibrate=True).train(tp.tsk("iris"))
    assert lrn("classif.auto", loss=Entropy, epochs=1, n_members=2).train(tp.tsk("iris")).state.calibration is None
