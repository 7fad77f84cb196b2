"""A kind of output that is wider than the target, has settings, and is chosen by its loss."""

from dataclasses import dataclass

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch

import torchpipes as tp
from torchpipes import lrn, nn, po
from torchpipes.outputs.loss import Gradient
from torchpipes.outputs.numbers import Numbers
from torchpipes.registry.lookups import output_kinds


@dataclass(frozen=True)
class Quantiles(Numbers):
    default_id = "quantiles"
    levels: tuple[float, ...]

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
        return Gradient(lambda output, target: (output > target).float() - torch.tensor(self.param_vals.levels))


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
