import numpy as np
import pandas as pd
import pytest
import torch

import torchpipes as tp
from torchpipes import nn, po
from torchpipes.pipeops.layers.ramps import ramps_for


def layer_for(columns, **values):
    task = tp.as_task_regr(pd.DataFrame(columns).assign(y=lambda frame: np.arange(len(frame))), "y")
    [descriptor] = (po("torch_ingress_num") >> nn("ramp_linear", out_features=2, **values)).train(task)
    return tp.model_descriptor_to_module(descriptor).ramp_linear


def terms_of(layer, values):
    x = torch.tensor(np.asarray(values), dtype=torch.float32).view(-1, len(layer.scale))
    return (x[:, layer.sources] * layer.slopes + layer.offsets).clip(layer.lows, layer.highs)


@pytest.mark.parametrize(
    ("n_distinct", "total", "counts"),
    [([100, 2, 4, 1, 100], 13, [5, 0, 3, 0, 5]), ([3, 5], 99, [2, 4]), ([9, 9], 0, [0, 0]), ([], 5, [])],
)
def test_features_share_the_ramps(n_distinct, total, counts):
    assert ramps_for(np.array(n_distinct, int), total).tolist() == counts


def test_ramps_rise_between_the_values_and_are_centred_and_the_spare_ones_are_zero():
    layer = layer_for({"x": [0.0, 1, 1, 5]}, n_ramps=3, height=2)
    expected = [[-1, -0.75, -0.25, 0], [0.5, -0.25, -0.25, 0], [3, 0.25, 0.25, 0], [9, 0.25, 0.75, 0]]
    torch.testing.assert_close(terms_of(layer, [-1, 0.5, 3, 9]), torch.tensor(expected))


def test_a_mostly_zero_feature_keeps_ramps_for_its_other_values():
    values = np.concatenate([np.zeros(900), np.arange(1.0, 101)])
    assert (layer_for({"x": values}, n_ramps=8).slopes[1:] > 0).all()


def test_values_that_float32_hardly_tells_apart_give_bounded_terms():
    values = 1e6 + np.arange(40) / 16
    assert terms_of(layer_for({"x": values}, n_ramps=8, height=1), values)[:, 1:].abs().max() <= 1
