"""Fine-tuning an image model."""

from typing import Any, ClassVar, Literal

from pydantic import Field

from torchpipes import params
from torchpipes.graph.graph import GraphLike, chain_graphs
from torchpipes.learners.preset import Preset
from torchpipes.params.tuning import to_tune
from torchpipes.pipeops.layers.backbone import MODEL, NORMALIZE, facts_of
from torchpipes.pipeops.transforms.images import ImageSize, pair
from torchpipes.registry.lookups import mlr_learners, nn, po

_NAMED_MODELS = (
    *("alexnet", "inception_v3", "mobilenet_v2", "mobilenet_v3_large", "mobilenet_v3_small"),
    *(f"efficientnet_{kind}" for kind in (*(f"b{number}" for number in range(8)), "v2_s", "v2_m", "v2_l")),
    *(f"resnet{depth}" for depth in (18, 34, 50, 101, 152)),
    *("resnext50_32x4d", "resnext101_32x8d", "wide_resnet50_2", "wide_resnet101_2"),
    *(f"vgg{depth}{norm}" for depth in (11, 13, 16, 19) for norm in ("", "_bn")),
    *(f"vit_{kind}" for kind in ("b_16", "b_32", "l_16", "l_32", "h_14")),
)
MODEL_BY_KEY = {
    **{name: name for name in _NAMED_MODELS},
    **{f"convnext_{size}_1k": f"convnext_{size}" for size in ("tiny", "base", "large")},
    **{f"convnext_{size}_22k": f"timm/convnext_{size}.fb_in22k" for size in ("tiny", "small", "base", "large")},
    "maxvit": "maxvit_t",
}


class _FineTuning(Preset):
    default_optimizer = "adamw"
    training_defaults: ClassVar[dict[str, Any]] = {"epochs": 10, "batch_size": 32, "opt.lr": 3e-4}
    default_search_space: ClassVar[dict[str, Any]] = {"opt.lr": to_tune(1e-5, 3e-3, logscale=True)}

    class Params(params.Params):
        model: str = MODEL
        pretrained: bool = True
        normalize: bool = NORMALIZE
        size: ImageSize | Literal["auto"] | None = Field(
            "auto", description='What images are resized to. "auto": the size that the model was trained on.'
        )

    def _network(self, param_vals: params.ParamVals) -> GraphLike:
        size = facts_of(param_vals.model).size if param_vals.size == "auto" else param_vals.size
        resizing = [] if size is None else [po("trafo_resize", size=pair(size))]
        backbone = nn("backbone", **{name: param_vals[name] for name in ("model", "pretrained", "normalize")})
        return chain_graphs([*resizing, po("torch_ingress_ltnsr"), backbone, nn("head")])


@mlr_learners.builtin
class ClassifBackbone(_FineTuning):
    """A torchvision or timm model with a new head, for classifying one column of images."""

    default_id = "classif.backbone"


@mlr_learners.builtin
class RegrBackbone(_FineTuning):
    """A torchvision or timm model with a new head, for regression on one column of images."""

    default_id = "regr.backbone"


def _named(key: str, name: str) -> type[Preset]:
    class Named(_FineTuning):
        default_id, short_for = f"classif.{key}", "classif.backbone"

        class Params(_FineTuning.Params):
            model: str = name

    Named.__doc__ = f'`classif.backbone` with `model="{name}"`.'
    Named.__name__ = Named.__qualname__ = f"Classif_{key}"
    globals()[Named.__name__] = Named  # where pickle looks for it
    return Named


for _key, _name in MODEL_BY_KEY.items():
    mlr_learners.builtin(_named(_key, _name))
