import pickle

import numpy as np
import pydantic
import pytest
import torch

import torchpipes as tp
from tests.data.lazy.support import Counting, assert_same_weights, learner_of, task_of, values_of
from tests.pipeops.transforms.cases import CASES, after
from torchpipes import nn, po
from torchpipes.data.lazy.extras import require

IMAGES = values_of(24, 1, 4, 6)


def test_every_step_has_a_case():
    assert {key for key in tp.mlr_pipeops._builtins if key.startswith(("trafo_", "augment_"))} == {
        case.key for case in CASES
    }


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.key)
def test_shape_rules(case):
    op = po(case.key, **case.values)
    assert op.shapes_out((None, 3, 8, 12)) == {"output": case.shape and (None, *case.shape)}
    assert op.shapes_out(None) == {"output": None}
    assert (op.shapes_out((None, 3, 8, 12), stage="predict")["output"] == (None, 3, 8, 12)) or "trafo" in case.key


@pytest.mark.parametrize(
    ("key", "values", "shape", "message"),
    [
        ("trafo_resize", {"size": 4}, (None, 8, 8), "trafo_resize: .*4"),
        ("trafo_adjust_hue", {"hue_factor": 0.1}, (None, 4, 8, 8), "1 or 3 channels"),
        ("trafo_normalize", {"mean": (0, 0, 0), "std": 1}, (None, 1, 8, 8), "mean has 3 numbers"),
        ("trafo_reshape", {"shape": (-1, 4)}, (None, 8), "must keep the rows"),
        ("trafo_pad", {"padding": 8, "padding_mode": "reflect"}, (None, 1, 8, 9), "too small"),
        ("augment_random_crop", {"size": 11, "padding": 1}, (None, 1, 8, 9), "pad_if_needed"),
    ],
)
def test_shapes_that_a_step_refuses(key, values, shape, message):
    with pytest.raises(tp.ShapeError, match=message):
        po(key, **values).shapes_out(shape)


def test_a_random_crop_has_a_known_size_on_images_of_any():
    assert po("augment_random_resized_crop", size=5).shapes_out((None, 3, None, None))["output"] == (None, 3, 5, 5)
    assert po("trafo_resize", size=5).shapes_out((None, 3, None, None))["output"] == (None, 3, None, None)


def test_steps_load_nothing_and_leave_the_task_alone():
    dataset = Counting(IMAGES)
    task, op = task_of(dataset), po("trafo_normalize", mean=1, std=2)
    [changed] = op.train(task)
    op.param_set.set_values(mean=5)
    assert not dataset.reads
    for one, expected in ((task, IMAGES), (changed, (IMAGES - 1) / 2), (op.predict(task)[0], (IMAGES - 1) / 2)):
        np.testing.assert_allclose(tp.materialize(one.data().x, rbind=True), expected)


def test_each_row_has_its_own_draw():
    image = torch.arange(24.0).reshape(1, 4, 6)
    same = image.expand(400, 1, 4, 6)
    flipped = after(po("augment_random_horizontal_flip", p=0.25), same)
    assert 60 < sum(torch.equal(row, image.flip(-1)) for row in flipped) < 140
    crops = after(po("augment_random_crop", size=(3, 4)), same)
    assert {tuple(row.flatten().tolist()) for row in crops} == {
        tuple(image[:, top : top + 3, left : left + 4].flatten().tolist()) for top in range(2) for left in range(3)
    }
    assert len(after(po("augment_random_affine", degrees=90, interpolation="bilinear"), same).unique(dim=0)) == 400


def test_augmentation_is_new_in_each_epoch_and_off_outside_training():
    trained, validated, dataset = [], [], Counting(np.ones((24, 3), np.float32))
    watch = tp.torch_callback(
        "watch",
        on_batch_end=lambda ctx: trained.append(ctx.batch.x[0]),
        on_batch_valid_end=lambda ctx: validated.append(ctx.batch.x[0]),
    )
    noise = tp.pipeop_preproc_torch("augment_noise", lambda x: x.add_(torch.rand(())), rowwise=True)()
    options = {"validate": task_of(np.ones((3, 3))), "shuffle": False, "callbacks": watch}
    learner = learner_of(po("trafo_normalize", mean=0, std=0.5), noise, **options).train(task_of(dataset))
    assert dataset.reads.count(23) == 1  # what comes before the first random step is kept
    assert len(torch.cat(trained).unique()) == 48
    assert 2 < torch.cat(trained).min() < torch.cat(trained).max() < 3
    assert torch.cat(validated).unique().tolist() == [2]
    assert np.ptp(learner.predict(task_of(dataset)).prob.to_numpy(), axis=0).max() < 1e-6


def test_the_seed_covers_augmentation_however_the_rows_are_read():
    def fit(**values):
        steps = po("augment_random_affine", degrees=30), po("augment_random_vertical_flip")
        return learner_of(*steps, **values).train(task_of(Counting(IMAGES)))

    first = fit()
    for options in ({"num_workers": 1}, {"tensor_dataset": False}):
        assert_same_weights(first, fit(**options), rtol=0, atol=0)


def test_a_shape_that_differs_in_prediction_is_found_before_training():
    crop, task = po("augment_random_crop", size=3), task_of(IMAGES)
    with pytest.raises(tp.ShapeError, match=r"\(1, 3, 3\) in training, but \(1, 4, 6\) in prediction"):
        learner_of(crop).train(task)
    ingress = po("torch_ingress_ltnsr", shape=(None, 1, None, None))
    assert len(learner_of(crop, ingress=ingress, body=nn("mean", dim=(2, 3))).train(task).predict(task)) == 24


def repeated(x, times: pydantic.PositiveInt, dim=-1):
    return torch.cat([x] * times, dim)


@pytest.mark.parametrize(
    ("rule", "shape"),
    [
        (None, None),
        ("infer", (None, None, 12)),
        (lambda shapes_in, param_vals: [(*shapes_in[0][:-1], shapes_in[0][-1] * param_vals.times)], (None, None, 12)),
    ],
)
def test_an_op_from_a_function(rule, shape):
    op = pickle.loads(pickle.dumps(tp.pipeop_preproc_torch("trafo_repeat", repeated, shapes_out=rule)(times=2)))
    assert set(op.param_set.ids()) == {"times", "dim", "stages", "affect_columns"}
    assert op.shapes_out((None, None, 6)) == {"output": shape}
    np.testing.assert_array_equal(after(op, IMAGES), np.tile(IMAGES, 2))
    with pytest.raises(tp.ParamError, match="greater than 0"):
        op.param_set.set_values(times=0)


def test_mistakes_with_functions():
    task = task_of(IMAGES)
    mistakes = {
        "stages must be set": lambda: tp.pipeop_preproc_torch("twice", lambda x: 2 * x)().train(task),
        "pass a function": lambda: tp.pipeop_preproc_torch("trafo_relu", torch.nn.ReLU),
        "must keep the 1 rows": lambda: learner_of(po("preproc_torch", torch.sum)).train(task),
        "row 100 .* preproc_torch fails on": lambda: learner_of(po("preproc_torch", lambda x: x @ x)).train(task),
        "must return a tensor": lambda: learner_of(po("preproc_torch", lambda x: x.numpy())).train(task),
        r"declared to have the shape \(2,\)": lambda: learner_of(
            po("preproc_torch", torch.abs, shapes_out=lambda: [(None, 2)])
        ).train(task),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(tp.Error, match=message):
            mistake()


def test_a_missing_library_says_what_to_install():
    with pytest.raises(ImportError, match=r'Resizing needs the extra "vision" .*absent_library'):
        require("absent_library.transforms", "Resizing")
