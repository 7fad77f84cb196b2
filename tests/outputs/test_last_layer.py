import pytest
import torch

import torchpipes as tp
from tests.pipeops.layers.cases import CASE_IDS, CASES, example_inputs
from torchpipes import nn, po
from torchpipes.outputs.last_layer import probed
from torchpipes.runtime.modules import main_output

LINEAR = nn("linear", out_features=2)


@pytest.mark.parametrize("case", CASES, ids=CASE_IDS)
def test_a_builtin_layer_declares_what_autograd_finds(case):
    declared = tp.as_graph(case.op()).recipe(case.shapes, case.task).gives
    inputs = [one.requires_grad_(one.is_floating_point()) for one in example_inputs(case.shapes)]
    found = probed(main_output(case.network()(*inputs)))
    assert declared in (found, None) or (declared, case.key) == ("members", "ensemble_head")


@pytest.mark.parametrize(
    ("layers", "gives"),
    [
        (LINEAR >> nn("flatten") >> nn("dropout", p=0), "any_value"),
        (LINEAR >> nn("dropout"), "other"),
        (LINEAR >> nn("sigmoid") >> nn("cast", dtype=torch.float32) >> nn("merge_prod"), "probabilities"),
        (nn("identity") >> [LINEAR, LINEAR] >> nn("merge_sum"), "any_value"),
        (LINEAR >> [nn("relu"), LINEAR] >> nn("merge_sum"), "other"),
        (nn("fn", torch.exp) >> LINEAR >> nn("softmax") >> nn("identity"), "probabilities"),
        (LINEAR >> nn("fn", torch.exp) >> nn("flatten"), None),
        (tp.pipeop_torch("own", torch.nn.Tanh)() >> nn("identity"), None),
    ],
)
def test_the_range_passes_through_what_only_moves_data(layers, gives):
    assert layers.recipe([(None, 2)]).gives == gives


def test_a_builtin_head_is_not_probed(monkeypatch):
    monkeypatch.setattr("torchpipes.training.checks.preflight.probed", None)
    learner = tp.as_learner(po("torch_ingress_num") >> nn("head") >> po("torch_model_regr"), epochs=0)
    assert learner.train(task := tp.tsk("diabetes")).model.decoder.center == pytest.approx(task.truth().mean())
