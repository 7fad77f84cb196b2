"""Users' ops, functions and classes: saved by key, or refused with the fix."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pytest
import torch
from sklearn.kernel_approximation import Nystroem
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.svm import SVC

import torchpipes as tp
from tests.graph.support import same_shape
from tests.saving.support import FRAME, QUICK, TASKS, assert_same_predictions, assert_survives, reloaded
from torchpipes import lrn, nn, po, ppl, t_clbk


def learner_with(layer=None, before=None, **values):
    parts = [ppl("robustify"), before, po("torch_ingress_num"), layer, nn("head"), po("torch_model_classif")]
    return tp.as_learner(tp.chain_graphs(parts), **QUICK, **values)


class Gate(torch.nn.Module):
    def __init__(self, shapes_in, task, gain: float = 2.0):
        super().__init__()
        self.gain, self.weight = gain, torch.nn.Parameter(torch.randn(shapes_in[0][1]))
        self.register_buffer("seen", torch.tensor(np.unique(task.columns["visits"].read())))  # sized by the rows

    def forward(self, input):
        return self.gain * input * self.weight + self.seen.float().square().mean()


def test_a_custom_op_needs_its_key_at_saving_and_at_loading(tmp_path):
    kind = tp.pipeop_torch("nn_gate", Gate, shapes_out=same_shape)
    learner = learner_with(kind(gain=3))
    with pytest.raises(tp.SaveError, match=r"tp.mlr_pipeops.add\('nn_gate', PipeOpTorchGate\)(.|\n)*ops/nn_gate"):
        tp.save(learner, tmp_path / "model.zip")
    tp.mlr_pipeops.add("nn_gate", kind)
    assert_survives(learner, tmp_path)
    tp.mlr_pipeops.remove("nn_gate")
    with pytest.raises(tp.LoadError, match=r"Register it first: tp.mlr_pipeops.add\('nn_gate'"):
        tp.load(tmp_path / "model.zip")
    tp.mlr_pipeops.add("nn_gate", tp.pipeop_torch("nn_gate", Gate, shapes_out=same_shape))
    assert_same_predictions(learner, tp.load(tmp_path / "model.zip"))


def double(x):
    return 2 * x


def squared_error(output, target):
    return (output.sum(1) - target).square().mean()


def numbers(task):
    return task.feature_names[:2]


def widen(i):
    return {"linear.out_features": 2 + i}


def decay(step):
    return 0.5**step


def stop(ctx):
    ctx.terminate = True


USES = {
    double: lambda: learner_with(nn("fn", double)),
    squared_error: lambda: learner_with(loss=squared_error),
    numbers: lambda: learner_with(before=po("select", selector=numbers)),
    widen: lambda: learner_with(nn("block", nn("linear"), n_blocks=2, trafo=widen)),
    stop: lambda: learner_with(callbacks=tp.torch_callback("stop", weight=3, on_epoch_end=stop)),
    decay: lambda: learner_with(callbacks=t_clbk("lr_lambda", lr_lambda=decay, step_on_epoch=False)),
}


@pytest.mark.parametrize("function", USES, ids=lambda function: function.__name__)
def test_a_function_needs_its_key_at_saving_and_at_loading(function, tmp_path):
    with pytest.raises(tp.SaveError, match=rf'tp.mlr_functions.add\("{function.__name__}", {function.__name__}\)'):
        tp.save(USES[function](), tmp_path / "model.zip")
    assert not list(tmp_path.iterdir())
    tp.mlr_functions.add("mine", function)
    assert_survives(USES[function](), tmp_path)
    tp.mlr_functions.remove("mine")
    with pytest.raises(tp.LoadError, match=r"tp.mlr_functions.add\('mine'"):
        tp.load(tmp_path / "model.zip")


def test_a_refusal_hands_over_a_lambda_to_register(tmp_path):
    learner = learner_with(nn("fn", lambda x: -x))
    with pytest.raises(tp.SaveError, match="<lambda> needs a key") as refusal:
        tp.save(learner, tmp_path / "model.zip")
    tp.mlr_functions.add("negate", refusal.value.culprit)
    assert_survives(learner, tmp_path)


def test_a_registered_object_brings_its_functions_along(tmp_path):
    tp.mlr_pipeops.add("nn_cube", nn("fn", lambda x, power=3: x**power))
    tp.mlr3torch_callbacks.add("stop", tp.torch_callback("stop", on_epoch_end=stop))
    assert_survives(learner_with(nn("cube", power=2), callbacks="stop"), tmp_path)


@dataclass
class Bounds:
    highest: np.float32


class Cap(tp.PipeOpColumnwise):
    default_id, kinds = "cap", ("numeric",)

    def _fit_column(self, name, column):
        return Bounds(np.float32(np.median(column.read())))

    def _transform_column(self, name, column, learned):
        return {name: column.map(lambda values: np.minimum(values, learned.highest))}


def test_an_ops_state_may_hold_a_registered_dataclass(tmp_path):
    tp.mlr_pipeops.add("cap", Cap)
    with pytest.raises(tp.SaveError, match=r'add\("Bounds", Bounds\)(.|\n)*cap/state/learned/age'):
        tp.save(learner_with(before=Cap()).train(TASKS["classif"]), tmp_path / "model.zip")
    tp.mlr_functions.add("bounds", Bounds)
    loaded = assert_survives(learner_with(before=Cap()), tmp_path)
    assert type(loaded.graph_model.state["cap"]["learned"]["age"].highest) is np.float32


class Forgetful(Cap):
    def _fit_column(self, name, column):
        self.highest = float(column.read().max())

    def _transform_column(self, name, column, learned):
        return {name: column}


class Loud(tp.TorchCallback):
    def __init__(self, volume=1):
        super().__init__()
        self.volume = volume


def test_what_an_object_keeps_outside_its_state_and_parameters_is_refused(tmp_path):
    tp.mlr_pipeops.add("forgetful", Forgetful)
    tp.mlr3torch_callbacks.add("loud", Loud)
    with pytest.raises(tp.SaveError, match="attributes 'highest', which a file would lose"):
        tp.save(learner_with(before=Forgetful()).train(TASKS["classif"]), tmp_path / "model.zip")
    with pytest.raises(tp.SaveError, match="attributes 'volume', which a file would lose"):
        tp.save(learner_with(callbacks=Loud(11)), tmp_path / "model.zip")
    assert reloaded(learner_with(callbacks=Loud()), tmp_path).graph.pipeops["torch_callbacks"].callbacks[0].volume == 1


class Shift(torch.nn.Module):
    def __init__(self, task, source):
        super().__init__()
        self.shift = torch.rand(1) if source == "drawn" else float(task.columns["visits"].read().max())
        self.weight = torch.nn.Parameter(torch.ones(task.nrow if source == "sized" else 1))

    def forward(self, input):
        return input * self.weight.mean() + self.shift


@pytest.mark.parametrize(
    ("source", "message"),
    [("drawn", "register_buffer"), ("rows", "register_buffer"), ("sized", "without the training")],
)
def test_a_layer_that_would_load_wrongly_is_refused_and_the_earlier_file_stays(source, message, tmp_path):
    tp.mlr_pipeops.add("nn_shift", tp.pipeop_torch("nn_shift", Shift, shapes_out=same_shape))
    tp.save(po("scale"), tmp_path / "model.zip")
    with pytest.raises(tp.SaveError, match=message):
        tp.save(learner_with(nn("shift", source=source)).train(TASKS["classif"]), tmp_path / "model.zip")
    assert [tp.load(path).id for path in tmp_path.iterdir()] == ["scale"]


def test_new_weights_are_saved_but_a_hook_is_refused(tmp_path):
    learner = learner_with().train(TASKS["classif"])
    learner.network.head.bias.data += 1
    assert_same_predictions(learner, reloaded(learner, tmp_path))
    learner.network.head.register_forward_hook(lambda module, inputs, output: -output)
    with pytest.raises(tp.SaveError, match="changed by hand"):
        tp.save(learner, tmp_path / "model.zip")


class Tied(torch.nn.Module):
    def __init__(self, n_classes):
        super().__init__()
        self.n_classes, self.first = n_classes, torch.nn.LazyLinear(n_classes)
        self.second = self.third = torch.nn.Linear(n_classes, n_classes)

    def forward(self, input):
        return self.third(self.second(self.first(input)))


def test_a_finished_module_is_saved_if_it_keeps_its_arguments(tmp_path):
    tp.mlr_functions.add("tied", Tied)
    learner = lrn("classif.module", module := Tied(3), **QUICK)
    loaded = assert_survives(learner, tmp_path)
    assert type(loaded.network) is Tied and loaded.network.second is loaded.network.third
    module.n_classes = 4
    with pytest.raises(tp.SaveError, match="Pass its class"):
        tp.save(lrn("classif.module", module), tmp_path / "model.zip")


def test_a_transformer_needs_keys_for_what_is_not_scikit_learns(tmp_path):
    learner = learner_with(before=po("sklearn", FunctionTransformer(double)))
    with pytest.raises(tp.SaveError, match=r"test_own_code.double.*mlr_functions.add"):
        tp.save(learner, tmp_path / "model.zip")
    tp.mlr_functions.add("double", double)
    assert_survives(learner, tmp_path)
    tp.mlr_functions.remove("double")
    with pytest.raises(tp.LoadError, match=r"test_own_code.double.*mlr_functions.add"):
        tp.load(tmp_path / "model.zip")


@pytest.mark.parametrize(
    "estimator", [KNeighborsClassifier(), make_pipeline(SVC()), make_pipeline(Nystroem(n_components=2), GaussianNB())]
)
def test_an_estimator_that_is_its_rows_is_refused(estimator, tmp_path):
    learner = tp.as_learner(estimator).train(tp.tsk("iris"))
    with pytest.raises(tp.SaveError, match="keeps its training rows"):
        tp.save(learner, tmp_path / "model.zip")


class _Mean(NamedTuple):
    mean: float
    schema: tp.Task


class Average(tp.Learner):
    default_id, State = "regr.average", _Mean

    def _fit(self, task, seed):
        return _Mean(float(task.truth().mean()), task.schema())

    def _predict(self, task):
        return task.prediction(torch.full((task.nrow, 1), self.state.mean))


class Scaled(tp.TaskRegr):
    def __init__(self, *args, factor):
        super().__init__(*args)
        self.factor = factor

    def prediction(self, output):
        return super().prediction(output * self.factor)


def test_a_new_learner_and_a_new_kind_of_task_need_only_keys(tmp_path):
    tp.mlr_learners.add("regr.average", Average)
    tp.mlr_functions.add("scaled", Scaled)
    assert_survives(Average(), tmp_path, Scaled(FRAME, "y", factor=7))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda path: tp.save(path, po("nop")), "and then the path"),
        (lambda path: tp.save(tp.as_sklearn(learner_with()).fit([[0], [1]], [0, 1]), path), "is its learner_"),
        (lambda path: tp.save(po("nop"), path.parent), "must name a file"),
        (lambda path: tp.save(po("nop"), path / "model.zip"), "folder that exists"),
        (lambda path: tp.save(learner_with().train(TASKS["classif"]).graph_model, path), "Save the learner itself"),
    ],
)
def test_a_wrong_call_says_what_to_pass(call, message, tmp_path):
    with pytest.raises(tp.SaveError, match=message):
        call(tmp_path / "model.zip")
