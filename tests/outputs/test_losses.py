from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import torchpipes as tp
from tests.training.support import (
    LearnedScale,
    as_task,
    assert_close,
    by_hand,
    each_kind,
    fit,
    fit_in_order,
    frame_of,
    learner_of,
    sgd,
    watch,
)
from torchpipes import t_loss, t_opt

BCE = F.binary_cross_entropy_with_logits


def log_cosh(output, target, scale: float = 1.0):
    return (scale * (output - target)).cosh().log().mean()


def pinball(output, target):
    return torch.where(target > output, 0.9 * (target - output), 0.1 * (output - target)).mean()


def smoothed_binary(output, target):
    logits = torch.cat([torch.zeros_like(output), output], dim=1)
    return F.cross_entropy(logits, target[:, 0].long(), label_smoothing=0.2)


def soft_f1(output, target):
    return 1 - 2 * (output.sigmoid() * target).sum() / (output.sigmoid() + target).sum()


def pairwise(output, target):
    return ((output - output.T) - (target - target.T)).abs().mean()


def five_quantiles(output, target):
    levels = torch.linspace(0.1, 0.9, 5)
    return torch.maximum(levels * (target - output), (levels - 1) * (target - output)).mean()


LOSSES = {
    "default multi": ("multi", None, F.cross_entropy),
    "default binary": ("binary", None, BCE),
    "default regr": ("regr", None, F.mse_loss),
    "binary": ("binary", "binary_cross_entropy", BCE),
    "smoothing": ("multi", t_loss("cross_entropy", label_smoothing=0.2), partial(F.cross_entropy, label_smoothing=0.2)),
    "binary smoothing": ("binary", t_loss("cross_entropy", label_smoothing=0.2), smoothed_binary),
    "sum": ("multi", t_loss("cross_entropy", reduction="sum"), partial(F.cross_entropy, reduction="sum")),
    "l1": ("regr", "l1", F.l1_loss),
    "huber": ("regr", t_loss("huber", delta=0.5), partial(F.huber_loss, delta=0.5)),
    "quantile": ("regr", t_loss("quantile", quantile=0.9), pinball),
    "class": ("regr", tp.as_torch_loss(torch.nn.SmoothL1Loss, beta=2.0), partial(F.smooth_l1_loss, beta=2.0)),
    "instance": ("multi", torch.nn.MultiMarginLoss(margin=2), partial(F.multi_margin_loss, margin=2)),
    "torch function": ("binary", BCE, BCE),
    "own function": ("regr", tp.as_torch_loss(log_cosh, scale=2), partial(log_cosh, scale=2)),
    "unreduced": ("regr", lambda output, target: (output - target).abs(), F.l1_loss),
    "both squeezed": ("regr", lambda output, target: F.l1_loss(output[:, 0], target[:, 0]), F.l1_loss),
    "pairs on purpose": ("regr", pairwise, pairwise),
    "a constant as long as the trial batch": ("regr", five_quantiles, five_quantiles),
}


@pytest.mark.parametrize(("target", "loss", "reference"), LOSSES.values(), ids=LOSSES)
def test_weights_equal_a_hand_written_loop(target, loss, reference):
    assert_close(fit_in_order(target, loss=loss), by_hand(target, reference, sgd))


@pytest.mark.parametrize(
    ("target", "values", "by_class"),
    [
        ("multi", {"class_weight": [1, 2, 5]}, [1, 2, 5]),
        ("multi", {"class_weight": np.array([1, 2, 5])}, [1, 2, 5]),
        ("multi", {"class_weight": torch.tensor([1, 2, 5])}, [1, 2, 5]),
        ("multi", {"class_weight": {"r": 5}}, [1, 1, 5]),
        ("multi", {"class_weight": "balanced"}, [1 / 12, 1 / 7, 1 / 5]),
        ("multi", {"ignore_index": 1}, [1, 0, 1]),
        ("binary", {"class_weight": 3}, [1, 3]),
        ("binary", {"class_weight": "balanced"}, [1 / 16, 1 / 8]),
    ],
)
def test_class_weights_give_the_weighted_mean(target, values, by_class):
    def reference(output, y):
        weights = torch.tensor(by_class)[y.long()]
        losses = (BCE if target == "binary" else F.cross_entropy)(output, y, reduction="none")
        return (weights * losses).sum() / weights.sum()

    learner = fit_in_order(target, loss=t_loss("cross_entropy", **values), batch_size=24)
    assert_close(learner, by_hand(target, reference, sgd, batches=[torch.arange(24)]))


def test_a_batch_of_only_the_ignored_class_is_harmless():
    assert np.isfinite(fit(loss=t_loss("cross_entropy", ignore_index=0), batch_size=1).history["train.loss"]).all()


@pytest.mark.parametrize(
    ("target", "loss"),
    [
        *[(target, None) for target in ("multi", "binary", "regr")],
        ("regr", t_loss("quantile", quantile=0.2)),
        ("multi", t_loss("cross_entropy", class_weight="balanced")),
        ("multi", t_loss("cross_entropy", reduction="sum")),
        ("regr", torch.nn.L1Loss),
        ("regr", torch.nn.L1Loss(reduction="sum")),
        ("regr", F.l1_loss),
    ],
)
def test_row_weights_equal_repeated_rows(target, loss):
    frame, counts = frame_of(target), np.arange(24) % 4
    learner = learner_of(target=target, loss=loss, optimizer=t_opt("sgd", lr=0.02), batch_size=99)
    weighted = learner.clone().train(as_task(frame.assign(w=counts), weights="w"))
    repeated = learner.clone().train(as_task(frame.loc[frame.index.repeat(counts)]))
    assert_close(weighted, repeated)
    np.testing.assert_allclose(weighted.history, repeated.history, rtol=1e-5)


def test_row_weights_need_a_loss_by_row():
    with pytest.raises(tp.ParamError, match="must return a value for each row"):
        learner_of(target="regr", loss=log_cosh).train(as_task(frame_of("regr").assign(w=2), weights="w"))


@each_kind
@pytest.mark.parametrize(
    "loss",
    [
        lambda output, target: (output.squeeze() - target) ** 2,
        lambda output, target: ((output.squeeze() - target) ** 2).mean(),
        lambda output, target: (output - 2 * target[:, 0]).abs().sum(),
        lambda output, target: F.mse_loss(output.flatten(), target),
    ],
)
def test_a_loss_that_broadcasts_is_refused(kind, loss):
    with pytest.raises(tp.ShapeError, match=r"broadcasts \(5,\) with \(5, 1\)"):
        fit("regr", kind, loss=loss)


def test_a_loss_that_is_flat_on_one_class_is_accepted_for_a_sorted_frame():
    learner = learner_of(loss=soft_f1, batch_size=24).train(as_task(frame_of("binary").sort_values("y")))
    assert learner.history["train.loss"].is_monotonic_decreasing


def test_a_loss_gets_the_task_and_its_weights_are_trained():
    scales, callback = watch("on_epoch_end", lambda ctx: ctx.loss_fn.log_scale.item())
    fit("regr", loss=LearnedScale, callbacks=callback)
    assert 0 < scales[0] < scales[1] < scales[2]


@pytest.mark.parametrize(
    ("target", "loss", "error", "message"),
    [
        ("multi", "mse", tp.ParamError, "is for 'regr' tasks"),
        ("regr", "cross_entropy", tp.ParamError, "not 'regr' ones"),
        ("multi", "binary_cross_entropy", tp.ParamError, "needs two classes, got 3"),
        ("multi", t_loss("cross_entropy", class_weight=[1, 2]), tp.ParamError, "a weight for each of 'p', 'q', 'r'"),
        ("multi", t_loss("cross_entropy", class_weight={"z": 2}), tp.DataError, "names 'z'"),
        ("multi", t_loss("cross_entropy", class_weight=[0, 0, 0]), tp.DataError, "have the weight 0"),
        ("multi", t_loss("cross_entropy", ignore_index=3), tp.ParamError, "got 3 with 3 classes"),
        ("binary", t_loss("cross_entropy", ignore_index=0), tp.ParamError, "more than two classes"),
        ("binary", torch.nn.CrossEntropyLoss, tp.TrainingError, "A binary task has one logit"),
        ("multi", BCE, tp.TrainingError, r"fails on the output \(5, 3\)"),
        ("regr", lambda output, target: 1.0, tp.TrainingError, "a tensor with a gradient"),
        ("regr", lambda output, target: output - target.T, tp.ShapeError, "values for each row"),
    ],
)
def test_an_unsuitable_loss_is_refused(target, loss, error, message):
    with pytest.raises(error, match=message):
        fit(target, loss=loss)
