import json
import random
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
from torch.utils.data import RandomSampler

import torchpipes as tp
from tests.training.cases import SCHEDULES
from tests.training.stored_preset import version_1_preset
from tests.training.support import (
    LearnedScale,
    as_task,
    assert_identical,
    each_kind,
    fit,
    frame_of,
    learner_of,
    raising,
    task_of,
    watch,
)
from torchpipes import nn, po, t_clbk, t_loss, t_opt
from torchpipes.archive import read_archive, write_archive


class Crash(Exception):
    pass


def saving(folder, *callbacks, **arguments):
    return fit(callbacks=[t_clbk("checkpoint", path=folder), *callbacks], **arguments)


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def noise(ctx):
    ctx.batch.x[0].add_(random.gauss(0, 0.1) + np.random.normal(0, 0.1) + 0.1 * torch.randn(()))


RUNS = {
    **{
        kind: {"kind": kind, "p": 0.3, "norm": True, "validate": task_of(seed=1)} for kind in ("graph", "mlp", "module")
    },
    **{key: {"callbacks": [t_clbk(key, **case[1])], "validate": task_of(seed=1)} for key, case in SCHEDULES.items()},
    **{key: {"optimizer": key} for key in ("adamw", "rmsprop", "adagrad")},
    "momentum": {"optimizer": t_opt("sgd", lr=0.1, momentum=0.9)},
    "lbfgs": {"optimizer": tp.as_torch_optimizer(torch.optim.LBFGS, lr=0.1, max_iter=2)},
    "groups": {"opt.param_groups": lambda named: [{"params": named["head.bias"], "lr": 0.1}]},
    "unfreeze": {
        "callbacks": [
            t_clbk(
                "unfreeze",
                starting_weights="head",
                unfreeze=[{"weights": "stem.bias", "batch": 2}, {"weights": "stem.weight", "epoch": 4}],
            )
        ]
    },
    "early stopping": {"validate": task_of(seed=1), "patience": 3, "min_delta": 10},
    "learned loss": {"target": "regr", "loss": LearnedScale},
    "scaled target": {"target": "regr", "batch_size": 4, "accumulate": 2},
    "global generators": {"callbacks": [tp.torch_callback("noise", on_batch_begin=noise)]},
    "sampler": {"sampler": RandomSampler},
    "sampler with a state": {"sampler": lambda rows: RandomSampler(rows, generator=torch.Generator().manual_seed(3))},
}


@pytest.mark.parametrize("arguments", RUNS.values(), ids=RUNS)
def test_resuming_equals_an_uninterrupted_run(tmp_path, arguments):
    arguments = {"epochs": 6, **arguments}
    callbacks = arguments.pop("callbacks", [])
    with pytest.raises(Crash):
        saving(tmp_path, *callbacks, raising(Crash, 8), **arguments)
    epochs, spy = watch("on_epoch_begin", lambda ctx: ctx.epoch)
    resumed = fit(callbacks=[*callbacks, spy], resume=tmp_path, **arguments)
    assert epochs[0] == 3
    assert_identical(resumed, fit(callbacks=callbacks, **arguments))


@each_kind
def test_a_random_seed_is_taken_from_the_checkpoint_and_epochs_can_grow(tmp_path, kind):
    shared = {"kind": kind, "p": 0.3, "validate": 0.25}
    seed = saving(tmp_path, seed="random", epochs=2, **shared).model.seed
    assert_identical(
        saving(tmp_path, seed="random", epochs=4, resume=True, **shared), fit(seed=seed, epochs=4, **shared)
    )


def test_a_finished_fit_is_returned_as_it_was(tmp_path):
    first = saving(tmp_path, resume=True, validate=0.25, min_delta=10)
    assert_identical(saving(tmp_path, resume=True, validate=0.25, min_delta=10), first)


def test_a_fit_that_stopped_early_says_so_and_trains_no_further(tmp_path):
    arguments = {"epochs": 9, "patience": 1, "min_delta": 10, "cb.checkpoint.freq": 5}
    first = saving(tmp_path, **arguments)
    with pytest.warns(UserWarning, match="stopped early, after epoch 2"):
        assert_identical(saving(tmp_path, resume=True, **arguments), first)


def test_more_patience_continues_a_fit_that_stopped_early(tmp_path):
    saving(tmp_path, epochs=9, patience=1, min_delta=10)
    more = {"epochs": 9, "patience": 3, "min_delta": 10}
    assert_identical(saving(tmp_path, resume=True, **more), fit(**more))


def test_a_callbacks_state_is_resumed(tmp_path):
    loaded = []
    callback = tp.torch_callback(
        "keeper", state_dict=lambda ctx: {"at": ctx.epoch}, load_state_dict=lambda ctx, state: loaded.append(state)
    )
    saving(tmp_path, callback, epochs=2)
    assert saving(tmp_path, callback, resume=True).model.callbacks["keeper"] == {"at": 3}
    assert loaded == [{"at": 2}]


def test_a_state_that_needs_pickle_is_refused(tmp_path):
    with pytest.raises(tp.TrainingError, match="callbacks/keeper holds a Linear"):
        saving(tmp_path, tp.torch_callback("keeper", state_dict=lambda ctx: ctx.network.head))


@pytest.mark.parametrize(("values", "epochs"), [({}, [1, 2, 3, 4, 5]), ({"freq": 2}, [2, 4, 5]), ({"keep": 2}, [4, 5])])
def test_which_epochs_are_kept(tmp_path, values, epochs):
    learner = fit(epochs=5, callbacks=t_clbk("checkpoint", path=lambda: tmp_path / "a" / "b", **values))
    assert names_in(Path(learner.model.callbacks["checkpoint"]["path"])) == [f"epoch-{n:05}.zip" for n in epochs]


def test_a_checkpoint_is_versioned_json_and_safetensors(tmp_path):
    learner = saving(tmp_path, epochs=1)
    with zipfile.ZipFile(tmp_path / "epoch-00001.zip") as archive:
        assert archive.namelist() == ["manifest.json", "tensors.safetensors"]
        manifest = json.loads(archive.read("manifest.json"), parse_constant=pytest.fail)
        tensors = safetensors.torch.load(archive.read("tensors.safetensors"))
    assert (manifest["kind"], manifest["version"]) == ("checkpoint", 1)
    assert any(torch.equal(tensor, learner.network.head.weight) for tensor in tensors.values())


def test_another_fits_folder_is_left_untouched(tmp_path):
    saving(tmp_path)
    (tmp_path / ".torchpipes-unfinished-0").touch()
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for resume in (False, tmp_path / "epoch-00001.zip"):
        with pytest.raises(tp.TrainingError, match="has checkpoints already"):
            saving(tmp_path, resume=resume)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_an_earlier_checkpoint_can_start_a_new_folder(tmp_path):
    first = saving(tmp_path / "old")
    assert_identical(saving(tmp_path / "new", resume=str(tmp_path / "old" / "epoch-00001.zip")), first)
    assert names_in(tmp_path / "new") == ["epoch-00002.zip", "epoch-00003.zip"]


def test_places_that_cannot_serve(tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(tp.LoadError, match="does not exist"):
        fit(resume=tmp_path / "absent")
    with pytest.raises(tp.LoadError, match="other files, but no checkpoint"):
        fit(resume=tmp_path)
    with pytest.raises(tp.ParamError, match="needs one t_clbk"):
        fit(resume=True)
    with pytest.raises(tp.TrainingError, match="cannot be the folder"):
        saving(tmp_path / "notes.txt")


def rewritten(change):
    def rewrite(path):
        content = read_archive(path, "checkpoint", 1)
        change(content)
        write_archive(path, "checkpoint", 1, content)

    return rewrite


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(b""), r"cannot be read.*To resume from epoch-00001\.zip"),
        (lambda path: path.write_bytes(path.read_bytes()[:-200]), "cannot be read as a checkpoint"),
        (lambda path: torch.save({"weights": torch.ones(1)}, path), "cannot be read as a checkpoint"),
        (lambda path: write_archive(path, "model", 1, {}), "is a 'model' file"),
        (lambda path: write_archive(path, "checkpoint", 2, {}), "version 2. Upgrade"),
        (lambda path: write_archive(path, "checkpoint", 1, None), "not a whole checkpoint"),
        (rewritten(lambda content: content.pop("optimizer")), "lacks 'optimizer'"),
        (rewritten(lambda content: content["network"].pop("head.bias")), "(?s)another fit.*head.bias"),
    ],
)
def test_a_bad_file_is_a_load_error(tmp_path, damage, message):
    saving(tmp_path, epochs=2)
    damage(tmp_path / "epoch-00002.zip")
    with pytest.raises(tp.LoadError, match=message):
        fit(resume=tmp_path)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    saving(folder)
    return folder


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"seed": 2}, "seed was 1, not 2"),
        ({"epochs": 2}, "3 epochs, more than epochs=2"),
        ({"batch_size": 4}, "batch_size was 8, not 4"),
        ({"opt.lr": 0.5}, "opt.lr was 0.001, not 0.5"),
        ({"optimizer": "sgd"}, "opt was adam, not sgd"),
        ({"loss": t_loss("cross_entropy", label_smoothing=0.1)}, "loss.label_smoothing"),
        ({"clip_norm": 1}, "clip_norm was None"),
        ({"validate": task_of(seed=1)}, "validation rows was 0, not 24"),
        ({"stem.out_features": 5}, "stem.out_features was 6, not 5"),
        ({"p": 0.5}, "dropout.p was 0.0, not 0.5"),
        ({"norm": True}, "weight tensors was 4, not 6"),
        ({"callbacks": t_clbk("lr_step", step_size=1)}, r"schedules was \(\), not \(lr_step\)"),
        ({"prepare": po("scale")}, "training data, or their preprocessing"),
    ],
)
def test_another_fits_checkpoint_is_refused(finished, arguments, message):
    with pytest.raises(tp.LoadError, match=message):
        fit(resume=finished, **arguments)


@pytest.mark.parametrize(
    "change",
    [
        lambda frame: frame[::-1],
        lambda frame: frame.assign(a=frame.b, b=frame.a),
        lambda frame: frame.assign(c=frame.c + 0.001 * (frame.index == 7)),
        lambda frame: frame.assign(y=np.roll(frame.y, 1)),
    ],
)
def test_other_data_are_refused(finished, change):
    with pytest.raises(tp.LoadError, match="training data"):
        learner_of(resume=finished).train(as_task(change(frame_of())))


def test_data_that_another_processor_rounded_differently_are_accepted(finished):
    frame = frame_of()
    frame["a"] = np.nextafter(frame.a.astype("float32"), np.float32("inf"))
    assert_identical(learner_of(resume=finished).train(as_task(frame)), fit())


def test_a_loss_module_with_other_settings_is_refused(tmp_path):
    saving(tmp_path, target="regr", loss=torch.nn.HuberLoss(delta=1.0))
    with pytest.raises(tp.LoadError, match=r"delta was 1\.0, not 2\.0"):
        fit("regr", loss=torch.nn.HuberLoss(delta=2.0), resume=tmp_path)


def around(middle, folder, **arguments):
    layers = nn("linear", out_features=4) >> middle >> nn("head")
    graph = po("torch_ingress_num") >> layers >> po("torch_model_regr")
    values = {"epochs": 1, "seed": 1, "resume": True, "callbacks": t_clbk("checkpoint", path=folder)}
    return tp.as_learner(graph, **values | arguments).train(task_of("regr"))


def powers(exponent):
    return lambda x: x**exponent


class Noisy(torch.nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.gain, self.inner = gain, torch.nn.Linear(4, 4).requires_grad_(False)
        self.register_buffer("offset", torch.randn(4))

    def forward(self, x):
        return self.gain * self.inner(x) + self.offset


def stacked(*sides):
    return [nn(side) for side in sides] >> nn("merge_cat")


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (nn("reglu", id="gate"), nn("geglu", id="gate"), "op gate was"),
        (stacked("relu", "tanh"), stacked("tanh", "relu"), r"was relu\(linear\), not tanh\(linear\)"),
        (nn("fn", powers(2)), nn("fn", powers(3)), r"op fn\.fn\.exponent was 2, not 3"),
        (nn("module", Noisy, gain=1), nn("module", Noisy, gain=2), r"op module\.gain was 1, not 2"),
        (nn("module", Noisy(1)), nn("module", Noisy(2)), r"gain was 1, not 2"),
    ],
)
def test_another_network_with_the_same_weights_is_refused(tmp_path, first, second, message):
    around(first, tmp_path)
    with pytest.raises(tp.LoadError, match=message):
        around(second, tmp_path)


def test_a_given_module_may_be_drawn_anew(tmp_path):
    assert_identical(around(nn("module", Noisy(1)), tmp_path), around(nn("module", Noisy(1)), tmp_path))


def test_a_loss_may_change_its_own_state_but_not_its_settings(tmp_path):
    state = {"calls": 0, "began": 0, "exponent": 2}

    def loss(output, target):
        state["calls"] += 1
        return (output - target).abs().pow(state["exponent"]).mean()

    def train(epochs):
        counting = tp.torch_callback("counting", on_begin=lambda ctx: state.update(began=state["began"] + 1))
        return saving(tmp_path, counting, target="regr", loss=loss, scale_target=False, resume=True, epochs=epochs)

    train(1)
    assert len(train(2).history) == 2
    state["exponent"] = 1
    with pytest.raises(tp.LoadError, match=r"loss.*\['exponent'\] was 2, not 1"):
        train(3)


def test_a_schedule_for_the_whole_fit_cannot_be_stretched(tmp_path):
    saving(tmp_path, t_clbk("lr_cosine_annealing"))
    with pytest.raises(tp.LoadError, match="planned for a length of 3, not 5"):
        saving(tmp_path, t_clbk("lr_cosine_annealing"), epochs=5, resume=True)


def version_1_fit(folder, **arguments):
    """The fit whose first 2 epochs are in checkpoint_v1.zip. Change neither: users have such files."""
    rows = np.arange(16)
    frame = pd.DataFrame({"a": rows / 8, "b": rows % 3 / 2, "y": rows / 4 - rows % 3})
    graph = po("torch_ingress_num") >> nn("batch_norm1d") >> nn("head") >> po("torch_model_regr")
    callbacks = [t_clbk("lr_step", step_size=1, gamma=0.5), t_clbk("checkpoint", path=folder)]
    learner = tp.as_learner(graph, optimizer=t_opt("adam", lr=0.1), callbacks=callbacks, **arguments)
    learner.configure(batch_size=6, shuffle=False, device="cpu", validate=tp.as_task_regr(frame[::2], "y"))
    return learner.train(tp.as_task_regr(frame, "y"))


@pytest.mark.parametrize(
    ("name", "epochs", "loss"), [("preset_v1", 100, 0.858661), ("preset_v1_validated", 4, 0.958763)]
)
def test_a_version_1_preset_goes_on_with_its_data_as_they_were(name, epochs, loss, tmp_path):
    shutil.copy(Path(__file__).with_name(f"{name}.zip"), tmp_path / "epoch-00002.zip")
    for _ in range(2):  # the second time, from a checkpoint of this version
        history = version_1_preset(name, tmp_path).history
        assert len(history) == epochs and history["train.loss"].iloc[-1] == pytest.approx(loss, rel=1e-4)


def test_a_version_1_graph_from_mlp_goes_on_and_keeps_what_the_user_has_set(tmp_path):
    def resumed(folder, changed):
        folder.mkdir()
        shutil.copy(Path(__file__).with_name("preset_v1.zip"), folder / "epoch-00002.zip")
        return version_1_preset("preset_v1", folder, changed)

    assert len(resumed(tmp_path / "a", lambda mlp: tp.as_learner(mlp.graph)).history) == 100
    assert len(resumed(tmp_path / "b", lambda mlp: tp.as_learner(mlp.graph, epochs=6)).history) == 6
    with pytest.raises(tp.LoadError, match="number of training rows"):
        resumed(tmp_path / "c", lambda mlp: mlp.configure(patience=5))


def test_a_version_1_checkpoint_opens_and_resumes(tmp_path):
    shutil.copy(Path(__file__).with_name("checkpoint_v1.zip"), tmp_path / "epoch-00002.zip")
    learner = version_1_fit(tmp_path, epochs=4, resume=True)
    assert learner.model.seed == 7
    assert learner.history["train.loss"].tolist() == pytest.approx([2.180374, 1.304903, 1.16401, 1.123771], rel=1e-4)
    assert names_in(tmp_path) == ["epoch-00002.zip", "epoch-00003.zip", "epoch-00004.zip"]
