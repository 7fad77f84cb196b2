"""A user's own loss on a target that is far from 1."""

import numpy as np
import pytest
import torch

import torchpipes as tp
from torchpipes import lrn, nn, po

X = np.random.default_rng(0).normal(size=200)
CLAIMS = tp.as_task_regr({"x": X, "y": 5000 * np.exp(X / 2)}, "y")


def gamma_with_log_link(output, target):
    return output + target * torch.exp(-output)


def relative_error(output, target):
    return ((output - target) / target).abs()


def pinball(output, target):
    return torch.maximum(0.9 * (target - output), 0.1 * (output - target))


def trained(loss, end=None, **values):
    graph = po("torch_ingress_num") >> nn("head") >> end >> po("torch_model_regr", epochs=30, seed=1)
    return tp.as_learner(graph, loss=loss, opt__lr=0.05, **values).train(CLAIMS)


def test_a_loss_on_differences_is_learned_in_any_units():
    assert (trained(pinball).predict(CLAIMS).response >= CLAIMS.truth()).mean() == pytest.approx(0.9, abs=0.04)


def test_a_threshold_in_a_loss_keeps_the_targets_units():
    def free_within_1000(output, target):
        return ((output - target).abs() - 1000).clamp(min=0)

    learner = trained(free_within_1000)
    assert learner.predict(CLAIMS).score("regr.rsq") > 0.7
    assert learner.history["train.loss"].iloc[-1] > 0  # in standard deviations, every error would be free


def test_a_positive_last_layer_learns_large_values_and_stays_positive():
    prediction = trained("mse", nn("softplus")).predict(CLAIMS)
    assert prediction.score("regr.rsq") > 0.9 and prediction.response.min() > 0


@pytest.mark.parametrize(
    ("loss", "end", "reason"),
    [
        (gamma_with_log_link, None, "log link"),
        (relative_error, None, "relative errors"),
        ("mse", nn("softplus"), "no negative values"),
    ],
)
def test_scaling_that_would_be_wrong_is_refused(loss, end, reason):
    with pytest.raises(tp.ParamError, match=reason):
        trained(loss, end, scale_target=True)


def test_the_warning_for_a_log_link_advises_neither_scaling_nor_ops_for_a_preset():
    with pytest.warns(UserWarning, match="logarithms") as caught:
        lrn("regr.mlp", loss=gamma_with_log_link, epochs=1).train(CLAIMS)
    assert not any(advice in str(caught[0].message) for advice in ("scale_target=True", "nn(", "po("))


def clamped_gamma(output, target):
    return target / output.clamp(min=1e-6) + output.clamp(min=1e-6).log()


@pytest.mark.parametrize("loss", [clamped_gamma, torch.nn.PoissonNLLLoss()])
def test_losses_for_positive_targets_learn_large_ones(loss):
    prediction = trained(loss).predict(CLAIMS)
    assert prediction.score("regr.rsq") > 0.7
    assert prediction.response.mean() == pytest.approx(CLAIMS.truth().mean(), rel=0.05)
