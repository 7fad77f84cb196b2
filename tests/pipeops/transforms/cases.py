"""A case for each step, on images of 3 x 8 x 12. `by_hand` takes torchvision's v2 transforms, and gives one."""

# ruff: noqa: E501 (one case a line)

from collections.abc import Callable
from typing import NamedTuple

import torch

import torchpipes as tp
from tests.data.lazy.support import task_of
from torchpipes.runtime.randomness import seeded


class Case(NamedTuple):
    key: str
    values: dict
    shape: tuple | None
    by_hand: Callable


def after(op, images):
    with seeded(0):
        return tp.materialize(op.train(task_of(images))[0].data().x, rbind=True)


SAME, BOX = (3, 8, 12), {"top": 1, "left": 9, "height": 3, "width": 6}
FUNCTIONS = [torch.sqrt, torch.cos]
# fmt: off
CASES = [
    Case("trafo_nop", {}, SAME, lambda v2: v2.Identity()),
    Case("trafo_reshape", {"shape": (-1, 24, 12)}, (24, 12), lambda v2: lambda x: x.flatten(0, 1)),
    Case("trafo_normalize", {"mean": (0.1, 0.2, 0.3), "std": 2}, SAME, lambda v2: v2.Normalize([0.1, 0.2, 0.3], [2])),
    Case("trafo_resize", {"size": 5}, (3, 5, 7), lambda v2: v2.Resize(5)),
    Case("trafo_resize", {"size": (9, 4), "interpolation": "bicubic"}, (3, 9, 4), lambda v2: v2.Resize((9, 4), v2.InterpolationMode.BICUBIC)),
    Case("trafo_pad", {"padding": (1, 2, 3, 5), "fill": 0.5}, (3, 15, 16), lambda v2: v2.Pad((1, 2, 3, 5), 0.5)),
    Case("trafo_pad", {"padding": (1, 2), "padding_mode": "symmetric"}, (3, 12, 14), lambda v2: v2.Pad((1, 2), padding_mode="symmetric")),
    Case("trafo_adjust_gamma", {"gamma": 2, "gain": 0.5}, SAME, lambda v2: lambda x: 0.5 * x**2),
    Case("trafo_adjust_brightness", {"brightness_factor": 2}, SAME, lambda v2: lambda x: (2 * x).clamp(max=1)),
    Case("trafo_adjust_saturation", {"saturation_factor": 0}, SAME, lambda v2: v2.Grayscale(3)),
    Case("trafo_adjust_hue", {"hue_factor": 1 / 3}, SAME, lambda v2: lambda x: x.roll(1, 0)),
    Case("trafo_grayscale", {"num_output_channels": 3}, SAME, lambda v2: v2.Grayscale(3)),
    Case("trafo_rgb_to_grayscale", {}, (1, 8, 12), lambda v2: v2.Grayscale()),
    Case("augment_hflip", {}, SAME, lambda v2: v2.functional.hflip),
    Case("augment_vflip", {}, SAME, lambda v2: v2.functional.vflip),
    Case("augment_random_horizontal_flip", {"p": 1}, SAME, lambda v2: v2.functional.hflip),
    Case("augment_random_vertical_flip", {"p": 1}, SAME, lambda v2: v2.functional.vflip),
    Case("augment_color_jitter", {"brightness": 0.3, "hue": (0, 0.2)}, SAME, lambda v2: v2.ColorJitter(0.3, hue=(0, 0.2))),
    Case("augment_crop", BOX, (3, 3, 6), lambda v2: lambda x: torch.nn.functional.pad(x[:, 1:4, 9:], (0, 3))),
    Case("augment_center_crop", {"size": (10, 4)}, (3, 10, 4), lambda v2: v2.CenterCrop((10, 4))),
    Case("augment_resized_crop", {**BOX, "size": 4}, (3, 4, 8), lambda v2: lambda x: v2.functional.resized_crop(x, **BOX, size=[4])),
    Case("augment_random_crop", {"size": (12, 14), "padding": (1, 2), "padding_mode": "edge"}, (3, 12, 14), lambda v2: v2.RandomCrop((12, 14), (1, 2), padding_mode="edge")),
    Case("augment_random_resized_crop", {"size": 5}, (3, 5, 5), lambda v2: v2.RandomResizedCrop(5)),
    Case("augment_random_affine", {"degrees": (25, 25), "scale": (0.8, 0.8), "fill": 0.5}, SAME, lambda v2: v2.RandomAffine((25, 25), scale=(0.8, 0.8), fill=0.5)),
    Case("augment_rotate", {"angle": 30, "center": (2, 3)}, SAME, lambda v2: v2.RandomRotation((30, 30), center=(2, 3))),
    Case("augment_rotate", {"angle": 30, "expand": True}, (3, None, None), lambda v2: v2.RandomRotation((30, 30), expand=True)),
    Case("augment_random_choice", {"transforms": FUNCTIONS}, None, lambda v2: v2.RandomChoice(FUNCTIONS)),
    Case("augment_random_order", {"transforms": FUNCTIONS}, None, lambda v2: v2.RandomOrder(FUNCTIONS)),
]
# fmt: on
