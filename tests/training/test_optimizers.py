from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import optim

import torchpipes as tp
from tests.training.support import (
    assert_close,
    by_hand,
    each_kind,
    fit,
    fit_in_order,
    flat,
    initial_network,
    learner_of,
    sgd,
)
from torchpipes import t_opt

BUILT_IN = [
    ("adam", optim.Adam, {"lr": 0.02, "betas": (0.5, 0.6), "eps": 0.01, "weight_decay": 0.1, "amsgrad": True}),
    ("adamw", optim.AdamW, {"lr": 0.02, "weight_decay": 0.5}),
    ("sgd", optim.SGD, {"lr": 0.1, "momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    ("sgd", optim.SGD, {"lr": 0.1, "momentum": 0.9, "dampening": 0.5}),
    ("rmsprop", optim.RMSprop, {"alpha": 0.8, "momentum": 0.5, "centered": True, "weight_decay": 0.1}),
    ("adagrad", optim.Adagrad, {"lr_decay": 0.1, "initial_accumulator_value": 0.3, "weight_decay": 0.1}),
]


@pytest.mark.parametrize(("key", "generator", "values"), BUILT_IN)
@pytest.mark.parametrize("defaults", [True, False])
def test_weights_equal_a_hand_written_loop(key, generator, values, defaults):
    values = {} if defaults else values
    expected = by_hand("multi", F.cross_entropy, partial(generator, **values))
    assert_close(fit_in_order(optimizer=t_opt(key, **values)), expected)


@pytest.mark.parametrize("name", ["Adadelta", "Adafactor", "Adam", "Adamax", "ASGD", "NAdam", "RAdam", "Rprop", "SGD"])
def test_any_torch_optimizer(name):
    generator = getattr(optim, name)
    learner = fit_in_order(optimizer=generator, opt__lr=0.05)
    assert_close(learner, by_hand("multi", F.cross_entropy, partial(generator, lr=0.05)))


@pytest.mark.parametrize("batching", [{"batch_size": 24}, {"batch_size": 10, "accumulate": 3}])
def test_lbfgs(batching):
    learner = fit_in_order(optimizer=tp.as_torch_optimizer(optim.LBFGS, lr=0.3, max_iter=2), **batching)
    make = partial(optim.LBFGS, lr=0.3, max_iter=2)
    assert_close(learner, by_hand("multi", F.cross_entropy, make, batches=[torch.arange(24)]))


def test_parameter_groups_have_their_own_values_and_the_rest_keeps_the_default():
    def make(parameters):
        *rest, weight, bias = parameters
        return optim.SGD([{"params": [weight], "lr": 0.5}, {"params": [*rest, bias]}], lr=0.1)

    learner = fit_in_order(opt__param_groups=lambda named: [{"params": named["head.weight"], "lr": 0.5}])
    assert_close(learner, by_hand("multi", F.cross_entropy, make))


@each_kind
def test_weight_decay_shrinks_the_weights(kind):
    plain, decayed = (fit(kind=kind, optimizer=t_opt("sgd", lr=0.1, weight_decay=decay)) for decay in (0, 1))
    assert flat(decayed).norm() < 0.7 * flat(plain).norm()


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"param_groups": lambda named: list(named.values())}, 'dicts with the key "params"'),
        ({"param_groups": lambda named: [{"params": named.values(), "rate": 1}]}, "sets 'rate'"),
        ({"param_groups": lambda named: 2 * [{"params": named.values()}]}, "more than one parameter group"),
        ({"nesterov": True}, "requires a momentum"),
    ],
)
def test_bad_values_are_refused(values, message):
    with pytest.raises(tp.ParamError, match=message):
        fit(optimizer=t_opt("sgd", **values))


def test_an_optimizer_instance_is_refused():
    with pytest.raises(tp.ParamError, match="pass the class"):
        learner_of(optimizer=sgd(initial_network().parameters()))
