import pickle

import pytest
import torch
from PIL import Image
from torchvision.transforms import v2

import torchpipes as tp
from tests.data.lazy.support import learner_of, task_of
from tests.pipeops.transforms.cases import CASES, after
from tests.saving.support import assert_same_images
from torchpipes import po
from torchpipes.pipeops.transforms.batched import affine
from torchpipes.runtime.randomness import seeded

PIXELS = torch.randint(256, (6, 3, 8, 12), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)


@pytest.mark.parametrize("as_column", [torch.clone, list], ids=["array", "rows"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.key)
def test_a_step_equals_torchvision_on_each_row(case, as_column):
    with seeded(0):
        expected = torch.stack([case.by_hand(v2)(image / 255) for image in PIXELS])
    op = po(case.key, **case.values)
    torch.testing.assert_close(after(op, as_column(PIXELS)), expected)
    assert all(size in (None, found) for size, found in zip(case.shape or (), expected.shape[1:], strict=False))
    [task] = pickle.loads(pickle.dumps(op.train(task_of(PIXELS))))
    assert tp.materialize(task.data().x, rbind=True).shape == expected.shape


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.key)
def test_a_step_does_the_same_after_loading(case, tmp_path):
    assert_same_images(po(case.key, **case.values), tmp_path)


def test_the_batched_affine_map_equals_torchvision():
    images = PIXELS[:3] / 255
    angles, shifts, scales = [10.0, -75.0, 0.0], [[2.0, -1.0], [0.0, 3.0], [-4.0, 0.0]], [1.0, 1.3, 0.7]
    for mode in (v2.InterpolationMode.NEAREST, v2.InterpolationMode.BILINEAR):
        found = affine(images, *map(torch.tensor, (angles, shifts, scales)), mode.value, fill=0)
        expected = [
            v2.functional.affine(*row, [0, 0], mode) for row in zip(images, angles, shifts, scales, strict=True)
        ]
        torch.testing.assert_close(found, torch.stack(expected))


def test_a_small_image_is_padded_for_a_crop_if_asked():
    crops = after(po("augment_random_crop", size=(10, 12), pad_if_needed=True, fill=2), torch.ones(50, 1, 8, 12))
    assert {tuple(crop[0, :, 0].tolist()) for crop in crops} == {
        (2,) * above + (1,) * 8 + (2,) * (2 - above) for above in range(3)
    }


def test_a_transform_object_is_a_step():
    op = po("preproc_torch", v2.GaussianBlur(3, 1.0), rowwise=True)
    torch.testing.assert_close(after(op, PIXELS), v2.GaussianBlur(3, 1.0)(PIXELS / 255))


def test_files_of_different_sizes_train_with_augmentation_and_workers(tmp_path):
    paths = [tmp_path / f"{number}.jpg" for number in range(24)]
    for number, path in enumerate(paths):
        Image.new("RGB", (9 + number, 20), ["red", "lime", "blue"][number % 3]).save(path)
    steps = po("augment_random_resized_crop", size=6), po("trafo_resize", size=(6, 6), stages="predict")
    learner = learner_of(*steps, epochs=8, validate=0.25, num_workers=1, opt__lr=0.01).train(task_of(paths))
    assert learner.predict(task_of(paths)).score("classif.acc") == 1


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.key)
def test_every_transform_passes_check_pipeop(case):
    images = torch.rand(4, 3, 8, 12, generator=torch.Generator().manual_seed(0))
    tp.check_pipeop(tp.po(case.key, **case.values), task=task_of(images))
