"""Whatever is registered must survive saving. A new entry needs a line here only if it has required arguments."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.preprocessing import PowerTransformer

import torchpipes as tp
from tests.data.lazy.support import learner_of, task_of, values_of
from tests.learners.cases import FOR_TABLES
from tests.learners.support import with_known
from tests.pipeops.layers.cases import CASE_IDS, CASES, example_inputs
from tests.pipeops.transforms.cases import CASES as STEP_CASES
from tests.saving.support import FRAME, NEW, QUICK, TASKS, assert_same_images, assert_same_predictions, reloaded
from torchpipes import nn, po
from torchpipes.saving.functions import is_registered


class Shallow(torch.nn.Module):
    def __init__(self, shapes_in, task):
        super().__init__()
        self.linear = torch.nn.Linear(shapes_in[0][1], task.output_dim)

    def forward(self, input):
        return self.linear(input)


OP_ARGUMENTS = {
    "branch": {"options": ("a", "b"), "selection": "b"},
    "copy": {"outnum": 2},
    "imputeconstant": {"constant": 0.5},
    "pca": {"affect_columns": ["visits"]},
    "sklearn": {"transformer": PowerTransformer(), "affect_columns": ["age"]},
    "targetmutate": {"trafo": np.log1p, "inverter": np.expm1},
    "torch_loss": {"loss": "huber"},
}
LEARNER_ARGUMENTS = {"module": {"module_generator": Shallow}}
SMALL = {**QUICK, "neurons": 8, "d_block": 8, "d_token": 8, "k": 2}


def builtin_keys(registry):
    return list(registry._builtins)


def register_functions(values):
    for number, value in enumerate(values.values()):
        if callable(value) and not isinstance(value, torch.nn.Module) and not is_registered(value):
            tp.mlr_functions.add(f"function{number}", value)


NETWORKS = [(case, case.network()) for case in CASES]


@pytest.mark.parametrize(("case", "network"), NETWORKS, ids=CASE_IDS)
def test_a_layer_computes_the_same(case, network, tmp_path):
    register_functions(case.values)
    inputs = example_inputs(case.shapes)
    rebuilt = reloaded(case.op(), tmp_path).to_module(case.shapes, case.task).eval()
    rebuilt.load_state_dict(network.state_dict())
    torch.testing.assert_close(rebuilt(*inputs), network(*inputs), rtol=0, atol=0)


WITH_WEIGHTS = {case.key: case for case, network in reversed(NETWORKS) if network.state_dict() and case.key != "head"}


@pytest.mark.parametrize("case", WITH_WEIGHTS.values(), ids=WITH_WEIGHTS)
def test_a_layer_with_weights_is_built_again_without_rows(case, tmp_path):
    register_functions(case.values)
    tensors = {f"x{number}": tensor for number, tensor in enumerate(example_inputs(case.shapes, batch=6))}
    frame = pd.DataFrame({name: tp.as_lazy_tensor(tensor) for name, tensor in tensors.items()}).assign(y=range(6))
    body = [po("torch_ingress_ltnsr", id=name, feature=name) for name in tensors] >> case.op()
    body = body >> [nn("flatten") for _ in body.output] >> nn("merge_cat") >> nn("head")
    learner = tp.as_learner(body >> po("torch_model_regr"), **QUICK).train(tp.as_task_regr(frame, "y"))
    assert_same_predictions(learner, reloaded(learner, tmp_path), frame)


STEPS = {case.key: case.values for case in STEP_CASES} | {"preproc_torch": {"fn": torch.exp}}


@pytest.mark.parametrize("key", STEPS)
def test_a_step_of_lazy_tensors_keeps_its_values(key, tmp_path):
    op = po(key, **STEPS[key])
    assert reloaded(op, tmp_path).param_vals == op.param_vals


@pytest.mark.parametrize("key", ["trafo_normalize", "preproc_torch"])  # tests/vision has those that need torchvision
def test_a_step_of_lazy_tensors_does_the_same(key, tmp_path):
    assert_same_images(po(key, **STEPS[key]), tmp_path)


def test_a_network_for_sequences_still_ignores_their_padding(tmp_path):
    task = task_of([values_of(1 + number % 5, 2) for number in range(9)])
    learner = learner_of(body=nn("gru", hidden_size=3) >> nn("mean", dim=1), epochs=1).train(task)
    assert len(learner.model.input_ids) == 2
    assert_same_predictions(learner, reloaded(learner, tmp_path), task)


@pytest.mark.parametrize(
    "key", [key for key in builtin_keys(tp.mlr_pipeops) if not key.startswith("nn_") and key not in STEPS]
)
def test_any_other_op_keeps_its_values_and_what_it_learned(key, tmp_path):
    op = po(key, **OP_ARGUMENTS.get(key, {}))
    if op.input[0].train is tp.ModelDescriptor or key == "torch_ingress_ltnsr":
        assert repr(reloaded(op, tmp_path)) == repr(op)
        return
    task = TASKS["regr" if key.startswith("target") else "classif"]
    op.train([task])
    loaded, new = reloaded(op, tmp_path), task.schema().conform(NEW)
    assert repr(loaded) == repr(op)
    expected, found = (one.predict([new])[-1] for one in (op, loaded))
    pd.testing.assert_frame_equal(found.data(), expected.data(), check_exact=True)
    assert torch.equal(found.encode_target(), expected.encode_target())
    for id, taken in expected.inputs.items():
        for name, column in taken.columns.items():
            np.testing.assert_array_equal(found.inputs[id].columns[name].read(), column.read())


@pytest.mark.parametrize("key", FOR_TABLES)  # tests/vision has the others
def test_a_learner_predicts_the_same(key, tmp_path):
    task_type, _, name = key.partition(".")
    register_functions(arguments := LEARNER_ARGUMENTS.get(name, {}))
    learner = with_known(tp.lrn(key, **arguments), SMALL)
    loaded = reloaded(learner.train(TASKS[task_type]), tmp_path)
    assert repr(loaded.param_set) == repr(learner.param_set)
    assert_same_predictions(learner, loaded, pd.concat([FRAME, NEW]))


def test_every_loss_optimizer_callback_measure_and_resampling_keeps_its_key(tmp_path):
    registries = (tp.mlr3torch_losses, tp.mlr3torch_optimizers, tp.mlr3torch_callbacks, tp.mlr_measures)
    op = po("nop")
    op.state = [registry.get(key) for registry in (*registries, tp.mlr_resamplings) for key in builtin_keys(registry)]
    assert repr(reloaded(op, tmp_path).state) == repr(op.state)
