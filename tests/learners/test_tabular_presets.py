import numpy as np
import pytest
import torch

import torchpipes as tp
from tests.learners.support import raw_frame, task_for
from tests.training.steps.support import assert_same_fit, assert_stack_equals_single_fits
from torchpipes import lrn
from torchpipes.evaluation.space import SearchSpace

SMALL = {
    "tab_resnet": {"n_blocks": 1, "d_block": 8, "dropout1": 0},
    "ft_transformer": {"n_blocks": 2, "d_token": 4, "attention_n_heads": 2, "attention_dropout": 0, "ffn_dropout": 0},
    "tabm": {"k": 3, "n_blocks": 2, "d_block": 8, "dropout": 0},
    "ramp_mlp": {"neurons": 8, "n_ramps": 12, "eval_freq": 1},
    "realmlp": {"n_layers": 2, "neurons": 8, "p": 0},
}
every_preset = pytest.mark.parametrize("name", SMALL)


def small(name, kind="classif", **values):
    return lrn(f"{kind}.{name}", **{**SMALL[name], "epochs": 2, "seed": 1, "device": "cpu", **values})


@pytest.mark.parametrize(
    ("name", "values", "n_weights", "shape"),
    [
        ("tab_resnet", {"n_blocks": 2, "d_block": 10, "d_hidden": 20, "dropout1": 0.3, "dropout2": 0.3}, 983, (3,)),
        ("ft_transformer", {"n_blocks": 2, "d_token": 32}, 17_583, (3,)),
        ("tabm", {"k": 4, "n_blocks": 2, "d_block": 32}, 2204, (4, 3)),
        ("tabm", {"k": 4, "n_blocks": 2, "d_block": 32, "arch_type": "tabm-mini"}, 16 + 160 + 1056 + 396, (4, 3)),
    ],
)
def test_weight_counts_on_iris(name, values, n_weights, shape):
    job = lrn(f"classif.{name}", **values).prepare(tp.tsk("iris")).job
    network = job.recipe.build()
    assert sum(weight.numel() for weight in network.parameters()) == n_weights
    assert network(*job.train.first_inputs(5)).shape == (5, *shape)


@every_preset
@pytest.mark.parametrize("kind", ["classif", "regr"])
def test_a_raw_frame_trains_as_under_the_plain_step_and_new_data_is_predicted(name, kind):
    frame = raw_frame()
    fast, plain = (
        small(name, kind, step=step, opt__eps=1e-3).train(task_for(kind, frame)) for step in ("auto", "plain")
    )
    assert_same_fit(fast, plain, tolerance=2e-4)
    assert "replayed" in fast.model.step
    new = frame[:3].assign(kind="new", flag=True, number=[np.nan, 1e12, 0], empty=3.0, id="other").iloc[:, ::-1]
    together, alone = (np.asarray(fast.predict_newdata(rows).values) for rows in (new, new[2:]))
    assert np.isfinite(together).all()
    np.testing.assert_allclose(together[2:], alone, rtol=1e-4)


@every_preset
@pytest.mark.parametrize("feature", ["number", "kind"])
def test_features_of_one_kind_suffice_to_learn(name, feature):
    frame = raw_frame(60).assign(kind=lambda frame: np.where(frame.number > 0, "up", "down"))
    task = task_for("classif", frame[[feature, "y"]])
    learner = small(name, epochs=12, batch_size=16, opt__lr=0.04).train(task)
    assert learner.predict(task).score("classif.acc") > 0.85


@every_preset
def test_folds_of_a_raw_frame_stack(name):
    task, learner = (
        task_for("regr", raw_frame(40).drop(columns="day")),
        small(name, "regr", batch_size=12, opt__eps=1e-3),
    )
    assert_stack_equals_single_fits([learner.prepare(task, range(start, start + 30)).job for start in (0, 10)])


@pytest.mark.parametrize(
    ("name", "values"),
    [
        *((name, {}) for name in SMALL),
        *(("tabm", {"num_embeddings": kind}) for kind in ("linear_relu", "periodic", "piecewise_linear")),
    ],
)
def test_the_network_is_written_as_source_and_exported(name, values):
    learner, task = small(name, epochs=1, **values), task_for("classif", raw_frame().drop(columns="day"))
    network, inputs = learner.train(task).network, learner.prepare(task).job.train.first_inputs(4)
    scope = {}
    exec(tp.to_source(network), scope)
    written = scope["Network"]().eval()
    written.load_state_dict(network.state_dict())
    torch.testing.assert_close(written(*inputs), network(*inputs))
    torch.testing.assert_close(torch.export.export(network, inputs).module()(*inputs), network(*inputs))


@pytest.mark.parametrize(("name", "values"), [("realmlp", {}), ("tabm", {"num_embeddings": "piecewise_linear"})])
def test_a_saved_model_predicts_the_same(name, values, tmp_path):
    task = task_for("regr", raw_frame().drop(columns="day"))
    learner = small(name, "regr", **values).train(task)
    tp.save(learner, tmp_path / "model.zip")
    np.testing.assert_array_equal(tp.load(tmp_path / "model.zip").predict(task).values, learner.predict(task).values)


@pytest.mark.parametrize("name", [*SMALL, "mlp"])
@pytest.mark.parametrize("kind", ["classif", "regr"])
def test_both_ends_of_the_default_search_space_make_a_graph(name, kind):
    space = SearchSpace(lrn(f"{kind}.{name}"))
    for end in (0, -1):
        values = {key: (token.levels or (token.lower, token.upper))[end] for key, token in space.tokens.items()}
        assert space.learner_with(values).graph.param_set["torch_optimizer.lr"] == values["opt.lr"]


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("tab_resnet", {"d_hidden": 3, "d_hidden_multiplier": 2}, "not both"),
        ("ft_transformer", {"ffn_d_hidden": 3, "ffn_d_hidden_multiplier": 2}, "not both"),
        ("ft_transformer", {"d_token": 5}, "multiple of attention_n_heads"),
        ("tabm", {"num_embeddings": "periodic", "lite": True, "embedding_activation": False}, "lite needs"),
        ("realmlp", {"opt.lr_factors": {"haed.*": 2.0}}, "lr_factors has 'haed"),
        ("realmlp", {"opt.param_groups": lambda weights: []}, "makes its own groups"),
    ],
)
def test_values_that_conflict_are_refused(name, values, message):
    with pytest.raises(tp.Error, match=message):
        small(name, **values).train(tp.tsk("iris"))
