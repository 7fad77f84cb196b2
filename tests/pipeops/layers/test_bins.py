import numpy as np
import pandas as pd
import pytest
import torch

import torchpipes as tp
from torchpipes import nn, po

FRAME = pd.DataFrame({"even": np.arange(9.0), "tied": [0.0] * 7 + [1, 2], "constant": 5.0, "y": np.arange(9.0)})
TASK = tp.as_task_regr(FRAME, "y")
ENCODING = nn("piecewise_linear_encoding", id="bins", n_bins=4)


def module_of(graph, task=TASK):
    return tp.model_descriptor_to_module((po("torch_ingress_num") >> graph).train(task))


def test_the_edges_are_quantiles_and_bins_without_width_stay_zero():
    encoded = module_of(ENCODING)(torch.tensor([[3.0, 1, 5], [-9, 9, 9]]))
    assert encoded.tolist() == [[[1, 0.5, 0, 0], [0, 0, 0, 0.5], [0] * 4], [[0] * 4, [0, 0, 0, 1], [0] * 4]]


def test_the_edges_are_those_of_what_reaches_the_layer():
    edges = module_of(nn("smooth_clip", limit=1.0) >> ENCODING).bins.edges[0]
    np.testing.assert_allclose(edges, np.arange(0, 9, 2) / np.hypot(1, np.arange(0, 9, 2)), rtol=1e-6)


def test_a_layer_with_weights_before_the_bins_is_refused():
    with pytest.raises(tp.GraphError, match=r"feature_scale\.weight would move the values"):
        module_of(nn("feature_scale") >> ENCODING)


def test_validation_rows_do_not_reach_the_edges():
    graph = po("torch_ingress_num") >> ENCODING >> nn("flatten") >> nn("head") >> po("torch_model_regr", epochs=1)
    learner = tp.as_learner(graph, validate=tp.as_task_regr(FRAME * 100, "y")).train(TASK)
    assert learner.network.bins.edges[0].tolist() == [0, 2, 4, 6, 8]


def test_each_descriptor_keeps_the_edges_of_its_own_rows():
    graph = po("torch_ingress_num") >> ENCODING
    first, second = graph.train(TASK), graph.train(TASK.filter(range(5)))
    assert [tp.model_descriptor_to_module(one).bins.edges[0, -1] for one in (first, second)] == [8, 4]


def test_a_module_built_without_rows_takes_the_edges_from_a_state_dict():
    trained, blank = module_of(ENCODING), ENCODING.to_module([(None, 3)])
    blank.load_state_dict(trained.state_dict())
    x = torch.rand(5, 3)
    torch.testing.assert_close(blank(x), trained(x))
