"""Image models of torchvision and timm, without their last layer."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from pydantic import Field
from torch import Tensor

from torchpipes import params
from torchpipes.archive.trust import require_trusted
from torchpipes.data.lazy.extras import require
from torchpipes.data.lazy_input import LazyInput
from torchpipes.errors import DataError, LoadError, ParamError, ShapeError, advice, suggestion
from torchpipes.graph.descriptor import ModelDescriptor
from torchpipes.graph.torch_op import ShapesOut
from torchpipes.graph.weightless import META, only_looks, rehearsal
from torchpipes.params import ParamVals
from torchpipes.pipeops.layers.base import FloatLayer, OptionalTask, builtin, known_size
from torchpipes.runtime.randomness import seeded
from torchpipes.shapes import Shapes, assert_ndim, is_known

MODEL = Field(
    description='A torchvision model, as "resnet18" or "resnet50.IMAGENET1K_V1"; or a timm model, as '
    '"timm/resnet18.a1_in1k" or "local-dir:" and its folder.'
)

NORMALIZE = Field(True, description="By the mean and deviation that the weights were trained with.")

_ROWS_CHECKED, _LOWEST, _HIGHEST = 4, -0.5, 2.0  # the limits allow for overshoot from resampling or noise
_AUXILIARY_HEADS = {"googlenet": ("aux1", "aux2"), "inception_v3": ("AuxLogits",)}


class _Model(NamedTuple):
    """A model without its last layer, and the inputs that its published weights were trained on."""

    module: torch.nn.Module
    mean: Sequence[float]
    std: Sequence[float]
    size: tuple[int, int]


def _from_timm(name: str, pretrained: bool) -> _Model:
    if ":" in name:  # timm reads the configuration from a folder or a hub
        require_trusted(name)
    timm = require("timm", f"The model {name}")
    name = name.removeprefix("timm/")
    is_known_name = timm.is_model(name) if "." not in name else name in timm.list_models(name, include_tags=True)
    if ":" not in name and not is_known_name:
        raise ParamError(f"timm has no model {name!r}. {suggestion(name, timm.list_models(pretrained=True))}")
    module = timm.create_model(name, pretrained=pretrained, num_classes=0)
    inputs = timm.data.resolve_model_data_config(module)
    return _Model(module, inputs["mean"], inputs["std"], tuple(inputs["input_size"][1:]))


def _from_torchvision(name: str, pretrained: bool) -> _Model:
    models = require("torchvision.models", f"The model {name}")
    name, _, tag = name.partition(".")
    if name not in (names := models.list_models(models)):
        raise ParamError(f"torchvision has no model {name!r}. {suggestion(name, names)} timm's start with 'timm/'.")
    published = models.get_model_weights(name).__members__
    if (weights := published.get(tag or "DEFAULT")) is None:
        raise ParamError(f"{name} has no weights {tag!r}. {suggestion(tag, published)}")
    inputs, options = weights.transforms(), {}
    # torchvision sets these only when it loads weights, but a saved network is built without them.
    if name.startswith("vit_"):
        options = {"image_size": inputs.crop_size[0]}
    elif name in _AUXILIARY_HEADS:
        options = {"transform_input": True, "init_weights": False}
    module = models.get_model(name, weights=weights if pretrained else None, **options)
    for head in _AUXILIARY_HEADS.get(name, ()):
        setattr(module, head, None)
        module.aux_logits = False
    last = [path for path, layer in module.named_modules() if isinstance(layer, torch.nn.Linear | torch.nn.Conv2d)][-1]
    module.set_submodule(last, torch.nn.Identity())
    return _Model(module, inputs.mean, inputs.std, (inputs.crop_size[0],) * 2)


def _model(name: str, pretrained: bool) -> _Model:
    return (_from_timm if name.startswith("timm/") or ":" in name else _from_torchvision)(name, pretrained)


class _Facts(NamedTuple):
    size: tuple[int, int]
    channels: int
    width: int


@lru_cache(maxsize=256)
def facts_of(name: str, size: tuple[int, int] | None = None) -> _Facts:
    """A model's usual input size, its input channels, and the width of its output for images of `size`."""

    def tried(device: torch.device) -> _Facts:
        with rehearsal(), device, torch.no_grad():
            module, mean, _, usual = _model(name, pretrained=False)
            try:
                return _Facts(usual, len(mean), module.eval()(torch.zeros(1, len(mean), *size or usual)).shape[1])
            except (AssertionError, RuntimeError, ValueError) as error:
                resizing = f'Put po("trafo_resize", size={usual}) before the ingress op.'
                fix = advice(graph=resizing, preset=f"Set size={usual}.")
                raise ShapeError(f"{name} cannot take images of the size {size}: {error}\n{fix}") from error

    try:
        return tried(META)
    except (RuntimeError, ShapeError):  # some models compute their sizes with tensors
        return tried(torch.device("cpu"))


class Backbone(torch.nn.Module):
    """Normalizes images, which makes gray ones colored, and gives the model's features."""

    mean: Tensor
    std: Tensor

    def __init__(self, model: torch.nn.Module, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.model = model
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(std).view(-1, 1, 1))

    def forward(self, input: Tensor) -> Any:
        norms = (one for one in self.model.modules() if isinstance(one, torch.nn.BatchNorm2d | torch.nn.BatchNorm1d))
        frozen = [one for one in norms if one.training and one.affine and not one.weight.requires_grad]
        for layer in frozen:  # a frozen batch norm keeps its running statistics too
            layer.training = False
        try:
            return self.model((input - self.mean) / self.std)
        finally:
            for layer in frozen:
                layer.training = True


def _check_range(images: LazyInput, n_rows: int) -> None:
    """Published weights give poor features, and no error, for images on another scale."""
    column = replace(images.column, loader=replace(images.loader, stage="predict"))
    for row in range(n_rows):
        with seeded(0), torch.no_grad():
            low, high = replace(images, columns={images.name: column}).read(row, row + 1).aminmax()
        if low < _LOWEST or high > _HIGHEST:
            raise DataError(
                f"The model takes values from 0 to 1, but an image of {images.name!r} has {low:.3g} to {high:.3g}. "
                "Store pixels as uint8, or divide them by 255. If they are normalized already, pass normalize=False."
            )


@builtin
class BackboneLayer(FloatLayer):
    """An image model without its last layer: `(batch, channels, height, width) -> (batch, features)`.

    It takes gray or colored images with values from 0 to 1. Each fit starts from the published weights.
    """

    default_id = "nn_backbone"

    class Params(params.Params):
        model: str = MODEL
        pretrained: bool = True
        normalize: bool = NORMALIZE

    def _shapes_out(self, shapes_in: Shapes, param_vals: ParamVals, task: OptionalTask) -> ShapesOut:
        shape = shapes_in[0]
        assert_ndim(shape, 4)
        channels = known_size(shape, 1, "the channels")
        facts = facts_of(param_vals.model, tuple(shape[2:]) if all(map(is_known, shape[2:])) else None)
        if channels not in (1, facts.channels):
            raise ShapeError(f"{param_vals.model} takes 1 or {facts.channels} channels on axis 1, got {shape}.")
        return [(shape[0], facts.width)]

    def _train(self, inputs: list[ModelDescriptor]) -> list[ModelDescriptor]:
        outputs, task = super()._train(inputs), inputs[0].task
        images = task and task.inputs.get(inputs[0].source.layer.id)
        if task and isinstance(images, LazyInput) and self.param_vals.pretrained and self.param_vals.normalize:
            _check_range(images, min(task.nrow, _ROWS_CHECKED))
        return outputs

    def _make_module(self, shapes_in: Shapes, param_vals: ParamVals, task: OptionalTask) -> torch.nn.Module:
        try:
            module, mean, std, _ = _model(param_vals.model, param_vals.pretrained and not only_looks())
        except LoadError:
            raise
        except Exception as error:  # the shape rule has built the model without its weights
            raise LoadError(f"The weights of {param_vals.model} cannot be loaded: {error}") from error
        return Backbone(module, *((mean, std) if param_vals.normalize else ([0.0] * len(mean), [1.0] * len(std))))
