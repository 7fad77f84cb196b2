"""Kills, a full disk, Ctrl-C and divergence."""

import copy
import json
import sys

import pytest
import torch

import torchpipes as tp
from tests.support import run_python
from tests.training.support import (
    assert_identical,
    each_kind,
    fit,
    flat,
    learner_of,
    raising,
    task_of,
    watch,
    weights_of,
)

UNFINISHED = ".torchpipes-unfinished-"


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    if sys.platform != "linux":
        pytest.skip("forking a process that has used torch is safe only on Linux")
    folder = tmp_path_factory.mktemp("faults")
    return json.loads(run_python("-m", "tests.training.victims", folder, OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES=""))


@pytest.mark.parametrize(
    ("moment", "whole", "n_unfinished"),
    [
        ("first step", [], 0),
        ("later step", [2], 0),
        ("validation", [1], 0),
        ("end", [4], 0),
        ("first write", [], 1),
        ("half written", [2], 1),
        ("before the rename", [1], 1),
        ("after the rename", [1, 2], 0),
    ],
)
def test_a_killed_process_resumes_to_identical_weights(outcomes, moment, whole, n_unfinished):
    outcome = outcomes[moment]
    assert outcome["code"] == -9
    left = [UNFINISHED if name.startswith(UNFINISHED) else name for name in outcome["left"]]
    assert left == n_unfinished * [UNFINISHED] + [f"epoch-{epoch:05}.zip" for epoch in whole]
    assert outcome["resumed"] == outcomes["expected"]
    assert outcome["finally"] == ["epoch-00004.zip"]


@pytest.mark.parametrize(
    ("fault", "message"),
    [("full disk", "TrainingError: The checkpoint of epoch 3 could not be written"), ("ctrl-c", "after 2 epochs")],
)
def test_a_fault_leaves_the_last_checkpoint_whole(outcomes, fault, message):
    outcome = outcomes[fault]
    assert message in outcome["error"]
    assert outcome["left"] == ["epoch-00002.zip"]
    assert outcome["resumed"] == outcomes["expected"]


@each_kind
def test_ctrl_c_leaves_the_model_so_far(kind):
    states, callback = watch("on_batch_end", lambda ctx: copy.deepcopy(ctx.network.state_dict()))
    learner = learner_of(kind, callbacks=[callback, raising(KeyboardInterrupt, 8)])
    with pytest.raises(KeyboardInterrupt, match="after 2 epochs"):
        learner.train(task_of())
    torch.testing.assert_close(weights_of(learner), states[7], rtol=0, atol=0)
    assert len(learner.history) == 2
    assert learner.predict(task_of()).prob.shape == (24, 3)


def test_ctrl_c_with_validation_leaves_the_best_model():
    learner = learner_of(validate=task_of(seed=1), min_delta=10, callbacks=raising(KeyboardInterrupt, 8))
    with pytest.raises(KeyboardInterrupt):
        learner.train(task_of())
    assert torch.equal(flat(learner), flat(fit(epochs=1)))


@pytest.mark.parametrize(("stage", "error"), [("on_begin", KeyboardInterrupt), ("on_epoch_end", MemoryError)])
def test_an_earlier_model_stays_after_an_error_or_a_ctrl_c_before_the_first_step(stage, error):
    def fail(ctx):
        if ctx.total_epochs == 9:
            raise error

    learner = fit(callbacks=tp.torch_callback("fail", **{stage: fail}))
    with pytest.raises(error):
        learner.configure(epochs=9).train(task_of())
    assert_identical(learner, fit())


@each_kind
def test_a_loss_that_turns_nan_names_the_epoch_and_the_causes(kind):
    def spoil(ctx):
        if ctx.epoch == 2:
            ctx.network.head.bias.data.fill_(torch.nan)

    with pytest.raises(tp.TrainingError, match=r"NaN or infinite in epoch 2\. Likely causes: a learning rate"):
        fit(kind=kind, callbacks=tp.torch_callback("spoil", on_epoch_begin=spoil))


def test_weights_that_turn_nan_in_the_last_step_are_noticed():
    with pytest.raises(tp.TrainingError, match="NaN or infinite in epoch 1"):
        fit("regr", loss=lambda output, target: (0 * output).sqrt().mean(), epochs=1, batch_size=24)
