import io
import itertools
import os
import sys

import pytest
import torch

import torchpipes as tp
from tests.training.support import (
    assert_close,
    each_kind,
    fit,
    fit_in_order,
    initial_network,
    learner_of,
    raising,
    task_of,
    watch,
)
from torchpipes import t_clbk

BATCH = ["on_batch_begin", "on_after_backward", "on_batch_end"]
TRAINING = ["on_epoch_begin", *BATCH, *BATCH, "on_before_valid"]
VALIDATION = ["on_batch_valid_begin", "on_batch_valid_end", "on_valid_end"]
ORDER = ["on_begin", *TRAINING, "on_epoch_end", *TRAINING, *VALIDATION, "on_epoch_end", "on_end", "on_exit"]


def recorder(form, seen):
    stages = {stage: lambda _, stage=stage: seen.append(stage) for stage in ORDER}
    return type("Recorder", (tp.TorchCallback,), stages) if form == "class" else tp.torch_callback("log", **stages)


@each_kind
@pytest.mark.parametrize("form", ["class", "functions"])
def test_stages_come_in_order(kind, form):
    seen = []
    fit(kind=kind, callbacks=recorder(form, seen), epochs=2, eval_freq=2, batch_size=12, validate=task_of(seed=1))
    assert seen == ORDER


def test_an_error_reaches_on_exit_and_not_on_end():
    seen = []
    with pytest.raises(ZeroDivisionError):
        fit(callbacks=[recorder("class", seen), raising(ZeroDivisionError, 1)])
    assert seen == ["on_begin", "on_epoch_begin", *BATCH, "on_exit"]


def test_built_in_callbacks_do_not_hide_an_earlier_ones_error(tmp_path):
    failing = tp.torch_callback("failing", on_begin=lambda ctx: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        fit(callbacks=[failing, "progress", t_clbk("tb", path=tmp_path)])


def test_counters_and_modes():
    steps, on_step = watch("on_batch_end", lambda ctx: (ctx.epoch, ctx.step, ctx.global_step, ctx.network.training))
    valid, on_valid = watch("on_batch_valid_end", lambda ctx: (ctx.step_valid, ctx.network.training, len(ctx.y_hat)))
    fit(epochs=2, batch_size=12, validate=task_of(n=10), batch_size_predict=6, callbacks=[on_step, on_valid])
    assert steps == [(1, 1, 1, True), (1, 2, 2, True), (2, 1, 3, True), (2, 2, 4, True)]
    assert valid == 2 * [(1, False, 6), (2, False, 4)]


def test_last_loss_is_that_of_the_batch():
    pairs, callback = watch(
        "on_after_backward", lambda ctx: (ctx.last_loss, ctx.loss_fn(ctx.y_hat, ctx.batch.y).item())
    )
    fit(callbacks=callback)
    reported, computed = zip(*pairs, strict=True)
    assert reported == pytest.approx(computed)


def test_a_callback_can_change_the_gradients_and_the_batch():
    no_gradients = tp.torch_callback("zero", on_after_backward=lambda ctx: ctx.network.zero_grad(set_to_none=False))
    assert_close(fit_in_order(callbacks=no_gradients), initial_network())

    def blank(ctx):
        ctx.batch = ctx.batch._replace(x=(torch.zeros_like(ctx.batch.x[0]),))

    network = fit_in_order(callbacks=tp.torch_callback("blank", on_batch_begin=blank)).network
    assert torch.equal(network.stem.weight, initial_network()[0].weight)
    assert not torch.equal(network.stem.bias, initial_network()[0].bias)


def test_callbacks_run_by_weight_and_then_as_given():
    seen = []
    weights = {"a": 1, "b": 0, "c": -1, "d": 0}
    fit(
        callbacks=[
            tp.torch_callback(id, weight=w, on_end=lambda _, id=id: seen.append(id)) for id, w in weights.items()
        ]
    )
    assert seen == ["c", "b", "d", "a"]


class Tally(tp.TorchCallback):
    class Params(tp.Params):
        factor: int = 1

    def __init__(self, **arguments):
        super().__init__(**arguments)
        self.public, self._private = [], []

    def on_epoch_end(self):
        self.public.append(self.ctx.epoch)
        self._private.append(self.param_vals.factor * self.ctx.epoch)

    def state_dict(self):
        return [self.public, self._private]


@each_kind
def test_each_fit_has_its_own_callback_state(kind):
    learner = fit(kind=kind, callbacks=Tally, epochs=2, cb__tally__factor=10)
    assert learner.train(task_of()).model.callbacks == {"tally": [[1, 2], [10, 20]]}


def test_the_history_callback_keeps_the_history():
    learner = fit(callbacks="history")
    assert learner.model.callbacks["history"] == learner.history.to_dict("list")


def test_mistakes_are_named():
    with pytest.raises(tp.ParamError, match="Did you mean 'on_epoch_end'"):
        tp.torch_callback("typo", on_epoch_ends=print)
    with pytest.raises(tp.ParamError, match="no stage 'on_train_begin'"):
        type("Typo", (tp.TorchCallback,), {"on_train_begin": print})
    with pytest.raises(tp.ParamError, match="distinct ids"):
        learner_of(callbacks=["history", "history"])


@pytest.fixture
def set_clock(monkeypatch):
    """Sets the seconds that pass each time that the bar looks at the clock."""
    monkeypatch.setattr("tqdm.tqdm.monitor_interval", 0)
    return lambda seconds: monkeypatch.setattr("tqdm.std.time", itertools.count(1, seconds).__next__)


def shown_on_a_terminal(monkeypatch, **arguments):
    termios = pytest.importorskip("termios")
    ours, theirs = os.openpty()
    termios.tcsetwinsize(theirs, (24, 100))
    with open(ours, "rb", buffering=0) as screen, open(theirs, "w") as terminal, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", terminal)
        fit(epochs=2, batch_size=24, **arguments)
        print("END", file=terminal, flush=True)
        shown = b""
        while b"END" not in shown:
            shown += screen.read(4096)
    return shown.decode().partition("END")[0]


@pytest.mark.parametrize(
    ("seconds", "arguments", "is_shown"),
    [(3, {}, True), (0, {}, False), (3, {"progress": False}, False), (0, {"progress": True}, True)],
)
def test_a_terminal_shows_the_progress_of_long_fits(monkeypatch, set_clock, seconds, arguments, is_shown):
    set_clock(seconds)
    shown = shown_on_a_terminal(monkeypatch, **arguments)
    assert all(part in shown for part in ("epoch 2/2 100%", "train.loss=")) if is_shown else shown == ""


@each_kind
def test_a_long_fit_is_silent_without_a_terminal(kind, set_clock, capfd):
    set_clock(3)
    fit(kind=kind)
    assert capfd.readouterr() == ("", "")


def test_the_progress_callback_shows_the_last_scores_anywhere(monkeypatch, set_clock):
    set_clock(0)
    monkeypatch.setattr(sys, "stderr", io.StringIO())
    learner = fit(callbacks=t_clbk("progress", digits=5), validate=0.25)
    assert f"valid.loss={learner.history['valid.loss'].iloc[-1]:.5g}" in sys.stderr.getvalue()


def test_tensorboard_gets_the_history(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    history = fit(callbacks=t_clbk("tb", path=tmp_path, log_train_loss=True), validate=task_of(seed=1)).history
    log = events.EventAccumulator(str(tmp_path)).Reload()
    for name in ("train.loss", "valid.loss"):
        expected = dict(zip(history.epoch, history[name], strict=True))
        assert {event.step: event.value for event in log.Scalars(name)} == pytest.approx(expected)
    assert [event.step for event in log.Scalars("train.step_loss")] == list(range(1, 10))


@pytest.mark.parametrize(("moment", "first_step"), [({"epoch": 2}, 4), ({"batch": 6}, 6), ({"epoch": 9}, 10)])
@pytest.mark.parametrize("starting", ["head", tp.select_none()])
def test_frozen_weights_stay_until_their_moment(moment, first_step, starting):
    start = initial_network()[0].weight
    moved, callback = watch("on_batch_end", lambda ctx: not torch.equal(ctx.network.stem.weight, start))
    unfreeze = t_clbk("unfreeze", starting_weights=starting, unfreeze=[{"weights": "stem", **moment}])
    learner = fit(callbacks=[unfreeze, callback], optimizer="adamw")
    assert moved == [step >= first_step for step in range(1, 10)]
    assert torch.equal(learner.network.head.bias, initial_network()[2].bias) == (starting != "head")


@pytest.mark.parametrize(
    ("selector", "chosen"),
    [
        (tp.select_all(), ["a.weight", "a.bias", "ab.bias"]),
        (tp.select_none(), []),
        (tp.select_grep("bias$"), ["a.bias", "ab.bias"]),
        (tp.select_name("a"), ["a.weight", "a.bias"]),
        (tp.select_name(["ab.bias", "z"], assert_present=False), ["ab.bias"]),
        (tp.select_invert("a"), ["ab.bias"]),
    ],
)
def test_weight_selectors(selector, chosen):
    assert selector(["a.weight", "a.bias", "ab.bias"]) == chosen


def test_unfreeze_names_its_mistakes():
    with pytest.raises(tp.ParamError, match="no weight or layer 'haed'"):
        fit(callbacks=t_clbk("unfreeze", starting_weights="haed"))
    with pytest.raises(tp.ParamError, match='one of "epoch" and "batch"'):
        t_clbk("unfreeze", starting_weights="head", unfreeze=[{"weights": "stem"}])
