import pytest
import torch
from torch.optim import lr_scheduler as torch_lr

import torchpipes as tp
from tests.training.cases import BY_STEP, SCHEDULES
from tests.training.support import (
    fit,
    task_of,
    watch,
)
from torchpipes import t_clbk


def rates_of(scheduler, **arguments):
    rates, callback = watch("on_after_backward", lambda ctx: ctx.optimizer.param_groups[0]["lr"])
    return rates, fit(callbacks=[scheduler, callback], epochs=6, opt__lr=0.1, **arguments)


def torch_rates(make, by_step=False, scores=None):
    optimizer = torch.optim.Adam([torch.zeros(1, requires_grad=True)], lr=0.1)
    scheduler, rates = make(optimizer), []
    for step in range(18):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        if by_step or step % 3 == 2:
            scheduler.step(*([scores[step // 3]] if isinstance(scheduler, torch_lr.ReduceLROnPlateau) else []))
    assert len(set(rates)) > 1
    return pytest.approx(rates)


def test_every_scheduler_has_a_case():
    assert {key for key in tp.mlr3torch_callbacks if key.startswith("lr_")} == set(SCHEDULES) | {
        "lr_coslog",
        "lr_triangle",
    }


@pytest.mark.parametrize("key", SCHEDULES)
@pytest.mark.parametrize("wrapped", [False, True])
def test_rates_equal_torch(key, wrapped):
    generator, given, derived = SCHEDULES[key]
    scheduler = (
        tp.as_lr_scheduler(generator, key not in BY_STEP, **given, **derived) if wrapped else t_clbk(key, **given)
    )
    rates, learner = rates_of(scheduler, validate=task_of(seed=1))
    scores = learner.history["valid.loss"]
    assert rates == torch_rates(lambda optimizer: generator(optimizer, **given, **derived), key in BY_STEP, scores)


def test_a_schedule_by_step_spans_the_updates():
    rates, _ = rates_of(t_clbk("lr_cosine_annealing", step_on_epoch=False), batch_size=4, accumulate=2)
    assert rates == torch_rates(lambda optimizer: torch_lr.CosineAnnealingLR(optimizer, 18), by_step=True)


def test_a_function_can_chain_schedulers():
    def make(optimizer):
        phases = [torch_lr.LinearLR(optimizer, total_iters=2), torch_lr.ExponentialLR(optimizer, 0.5)]
        return torch_lr.SequentialLR(optimizer, phases, [2])

    assert rates_of(tp.as_lr_scheduler(make))[0] == torch_rates(make)


def test_a_short_cycle_stays_at_its_last_rate():
    rates, _ = rates_of(t_clbk("lr_one_cycle", max_lr=1.0, total_steps=10))
    assert rates[9:] == pytest.approx(9 * [1 / 25 / 1e4])


def test_the_plateau_follows_the_measures_direction():
    scheduler = t_clbk("lr_reduce_on_plateau", patience=0, threshold=0.1)
    rates, learner = rates_of(scheduler, validate=task_of(seed=1), measures_valid="classif.acc")
    scores = learner.history["valid.classif.acc"]
    assert rates == torch_rates(
        lambda optimizer: torch_lr.ReduceLROnPlateau(optimizer, "max", patience=0, threshold=0.1), False, scores
    )


@pytest.mark.parametrize(
    ("scheduler", "message"),
    [
        (t_clbk("lr_reduce_on_plateau"), "Set validate"),
        (tp.as_lr_scheduler(torch_lr.ReduceLROnPlateau), "Set validate"),
        (t_clbk("lr_one_cycle", max_lr=[0.1, 0.2]), "lr_one_cycle: .*max_lr"),
    ],
)
def test_an_unsuitable_scheduler_is_refused(scheduler, message):
    with pytest.raises(tp.ParamError, match=message):
        rates_of(scheduler)
