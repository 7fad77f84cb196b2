import pytest
import torch
from torchvision.transforms import v2

import torchpipes as tp
from tests.data.lazy.support import task_of
from tests.pipeops.transforms.cases import CASES
from tests.saving.support import assert_same_images, assert_same_predictions, reloaded
from torchpipes import lrn, po

TASK = task_of(torch.rand(3, 3, 32, 32, generator=torch.Generator().manual_seed(0)))


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.key)
def test_a_step_does_the_same_after_loading(case, tmp_path):
    assert_same_images(po(case.key, **case.values), tmp_path)


def test_a_torchvision_transform_is_saved_by_its_registered_class(tmp_path, monkeypatch):
    monkeypatch.setattr(tp.mlr_functions, "added", {})
    step = po("preproc_torch", v2.GaussianBlur(3, 0.7), rowwise=True)
    with pytest.raises(tp.SaveError, match=r'add\("GaussianBlur", GaussianBlur\)'):
        tp.save(step, tmp_path / "model.zip")
    tp.mlr_functions.add("blur", v2.GaussianBlur)
    assert_same_images(step, tmp_path)


@pytest.mark.parametrize("key", ["classif.mobilenet_v3_small", "classif.resnet18"])
def test_a_named_model_predicts_the_same_after_loading(key, tmp_path):
    learner = lrn(key, pretrained=False, size=40, epochs=1, seed=1).train(TASK)
    assert_same_predictions(learner, reloaded(learner, tmp_path), TASK)
