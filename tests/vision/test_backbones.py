import json
import pickle
import runpy
from pathlib import Path

import pytest
import timm
import torch
import torchvision

import torchpipes as tp
from docs.generate import examples_in
from tests.data.lazy.support import assert_same_weights, task_of
from torchpipes import lrn, nn, t_clbk
from torchpipes.learners.presets.vision import MODEL_BY_KEY
from torchpipes.pipeops.layers.backbone import facts_of

TIMM = "timm/resnet18.a1_in1k"
IMAGES = torch.rand(12, 3, 32, 32, generator=torch.Generator().manual_seed(0))
TASK = task_of(IMAGES)
QUICK = {"model": TIMM, "size": None, "epochs": 1, "batch_size": 6, "seed": 1, "device": "cpu"}

normalized = torchvision.transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])


@pytest.fixture(scope="module")
def published():
    return timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()


@pytest.fixture
def no_downloads(monkeypatch):
    def refuse(*args, **kwargs):
        pytest.fail("published weights were asked for")

    def forbid():
        monkeypatch.setattr(timm.models._builder, "load_pretrained", refuse)
        monkeypatch.setattr(torchvision.models.WeightsEnum, "get_state_dict", refuse)

    return forbid


def test_the_features_are_those_of_the_published_model_on_normalized_images(published):
    for images in (IMAGES, IMAGES[:, :1]):
        network = nn("backbone", model=TIMM).to_module([(None, *images.shape[1:])]).eval()
        torch.testing.assert_close(network(images), published(normalized(images.expand(-1, 3, -1, -1))))
    network = nn("backbone", model=TIMM, normalize=False).to_module([(None, 3, None, None)]).eval()
    torch.testing.assert_close(network(IMAGES), published(IMAGES))


def test_each_fit_starts_from_the_published_weights(published):
    learner = lrn("classif.backbone", **QUICK).train(TASK)
    assert learner.network.head.weight.shape == (3, 512)
    assert not torch.equal(learner.network.backbone.model.conv1.weight, published.conv1.weight)
    assert_same_weights(learner.clone().train(TASK), learner)
    learner.configure(epochs=0, seed=2).train(TASK)
    torch.testing.assert_close(learner.network.backbone.model.state_dict(), published.state_dict(), rtol=0, atol=0)


def test_frozen_layers_keep_their_weights_and_statistics(published):
    thaw = t_clbk("unfreeze", starting_weights="head", unfreeze=[{"weights": "backbone.model.layer4", "batch": 2}])
    found = lrn("classif.backbone", **QUICK, callbacks=thaw).train(TASK).network.backbone.model.state_dict()
    changed = {name for name, tensor in published.state_dict().items() if not torch.equal(tensor, found[name])}
    assert changed == {name for name in found if name.startswith("layer4")}


@pytest.mark.parametrize(("name", "last"), [("squeezenet1_1", "classifier.1"), ("googlenet", "fc")])
def test_torchvision_weights_come_from_its_cache(name, last, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    options = {"transform_input": True, "init_weights": False} if name == "googlenet" else {}
    stored = torchvision.models.get_model(name, **options).eval()
    (folder := tmp_path / "hub" / "checkpoints").mkdir(parents=True)
    torch.save(stored.state_dict(), folder / Path(torchvision.models.get_model_weights(name).DEFAULT.url).name)
    stored.set_submodule(last, torch.nn.Identity())
    network = nn("backbone", model=name).to_module([(None, 3, 32, 32)]).eval()
    torch.testing.assert_close(network(IMAGES), stored(normalized(IMAGES)))


@pytest.mark.parametrize(
    ("name", "size", "width"),
    [
        ("vgg11", 32, 4096),
        ("vit_h_14", 518, 1280),
        ("regnet_y_400mf", None, 440),
        ("timm/vit_tiny_patch16_224", 224, 192),
    ],
)
def test_shapes_need_no_published_weights(name, size, width, no_downloads):
    no_downloads()
    assert nn("backbone", model=name).shapes_out([(None, 3, size, size)]) == {"output": (None, width)}


@pytest.mark.parametrize("values", [{}, {"model": "squeezenet1_1", "pretrained": False, "size": 40}])
def test_loading_needs_no_published_weights(values, tmp_path, no_downloads):
    learner = lrn("classif.resnet18", **QUICK | values).train(TASK)
    no_downloads()
    facts_of.cache_clear()
    tp.save(learner, tmp_path / "model.zip")
    assert tp.load(tmp_path / "model.zip").predict(TASK).prob.equals(learner.predict(TASK).prob)


@pytest.mark.parametrize("is_known", [False, True])
def test_loading_reads_a_backbones_folder_only_if_it_is_trusted(is_known, tmp_path):
    config = {"architecture": "test_resnet", "pretrained_cfg": {"input_size": [3, 32, 32]}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    learner = lrn("classif.backbone", **QUICK | {"model": (name := f"local-dir:{tmp_path}")}, pretrained=False)
    tp.save(learner.train(TASK), path := tmp_path / "model.zip")
    assert tp.load(path, trusted=[name]).predict(TASK).prob.equals(learner.predict(TASK).prob)
    (tmp_path / "config.json").unlink()  # so that reading it would raise another error
    if not is_known:
        facts_of.cache_clear()
    with pytest.raises(tp.LoadError, match=r"would read from 'local-dir:.*trusted=\["):
        tp.load(path, trusted=["local-dir:other"])


def test_every_short_key_names_a_model():
    known = {*torchvision.models.list_models(), *(f"timm/{name}" for name in timm.list_models(pretrained=True))}
    assert len(MODEL_BY_KEY) == 46
    assert {pickle.loads(pickle.dumps(lrn(f"classif.{key}"))).param_set["model"] for key in MODEL_BY_KEY} <= known
    assert lrn("classif.resnet18").graph.param_set["trafo_resize.size"] == (224, 224)


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("resnet19", (3, 32, 32), "no model 'resnet19'. Did you mean"),
        ("resnet18.V9", (3, 32, 32), "no weights 'V9'"),
        ("timm/resnet18.a9_in1k", (3, 32, 32), "timm has no model"),
        ("timm/resnet19", (3, 32, 32), "timm has no model"),
        ("timm/vit_tiny_patch16_224", (3, 32, 32), r'(?s)size \(32, 32\).*"trafo_resize", size=\(224, 224\)'),
        ("resnet18", (32, 32, 3), "1 or 3 channels"),
    ],
)
def test_mistakes(name, shape, message):
    with pytest.raises(tp.Error, match=message):
        nn("backbone", model=name).shapes_out([(None, *shape)])


@pytest.mark.parametrize("images", [255 * IMAGES, normalized(IMAGES)])
def test_images_on_another_scale_are_refused(images):
    with pytest.raises(tp.DataError, match=r"backbone: The model takes values from 0 to 1.*normalize=False"):
        lrn("classif.backbone", **QUICK).train(task_of(images))


def test_images_that_are_normalized_already_give_the_same_fit():
    own = lrn("classif.backbone", **QUICK, normalize=False).train(task_of(normalized(IMAGES)))
    torch.testing.assert_close(
        own.network.head.weight, lrn("classif.backbone", **QUICK).train(TASK).network.head.weight
    )


def test_weights_that_cannot_be_read_are_reported(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    (folder := tmp_path / "hub" / "checkpoints").mkdir(parents=True)
    (folder / Path(torchvision.models.SqueezeNet1_1_Weights.DEFAULT.url).name).write_text("cut short")
    with pytest.raises(tp.LoadError, match="backbone: The weights of squeezenet1_1 cannot be loaded"):
        lrn("classif.backbone", model="squeezenet1_1").train(TASK)


def test_the_examples_of_the_vision_page(tmp_path, monkeypatch):
    page = Path(__file__).parents[2] / "docs" / "vision.md"
    monkeypatch.chdir(tmp_path)
    Path("page.py").write_text("\n".join(examples_in(page)), encoding="utf-8")
    assert runpy.run_path("page.py")["learner"].is_trained


@pytest.mark.parametrize("kind", ["classif", "regr"])
def test_an_image_learner_passes_check_learner(kind):
    images = tp.as_lazy_tensor(torch.rand(8, 3, 32, 32, generator=torch.Generator().manual_seed(0)))
    task = getattr(tp, f"as_task_{kind}")({"x": images, "y": [0, 1] * 4}, "y")
    tp.check_learner(tp.lrn(f"{kind}.backbone", model="resnet18", pretrained=False, size=32, epochs=1), task)
