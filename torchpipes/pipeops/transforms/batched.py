"""Random transforms of a whole batch, with independent draws for each row.

torchvision's transforms draw once for each call, and calling them row by row is slow.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from torchpipes.errors import ShapeError
from torchpipes.pipeops.transforms.images import pair, transforms_v2


def random_flip(images: Tensor, dim: int, p: float) -> Tensor:
    is_flipped = torch.rand(len(images), *[1] * (images.ndim - 1)) < p
    return torch.where(is_flipped, images.flip(dim), images)


def random_crop(
    images: Tensor,
    size: int | Sequence[int],
    padding: int | Sequence[int],
    pad_if_needed: bool,
    fill: float,
    padding_mode: str,
) -> Tensor:
    def pad(images: Tensor, padding: Sequence[int]) -> Tensor:
        if not any(padding):
            return images
        padded: Tensor = transforms_v2("Padding").functional.pad(images, list(padding), fill, padding_mode)
        return padded

    height, width = pair(size)
    images = pad(images, pair(padding))
    lacking = [max(width - images.shape[-1], 0), max(height - images.shape[-2], 0)]
    if any(lacking) and not pad_if_needed:
        raise ShapeError(f"The image is smaller than the crop {(height, width)}. Pass pad_if_needed=True.")
    images = pad(images, lacking)
    windows = images.unfold(-2, height, 1).unfold(-2, width, 1)
    top, left = (torch.randint(count, (len(images),)) for count in windows.shape[-4:-2])
    return windows.movedim((-4, -3), (1, 2))[torch.arange(len(images)), top, left]


def random_affine(
    images: Tensor,
    degrees: float | Sequence[float],
    translate: Sequence[float],
    scale: Sequence[float],
    interpolation: str,
    fill: float,
) -> Tensor:
    def uniform(low: float, high: float) -> Tensor:
        return torch.empty(len(images)).uniform_(low, high)

    angles = uniform(*(degrees if isinstance(degrees, Sequence) else (-degrees, degrees)))
    limits = translate[0] * images.shape[-1], translate[1] * images.shape[-2]
    shifts = torch.stack([uniform(-limit, limit).round() for limit in limits], dim=1)
    return affine(images, angles, shifts, uniform(*scale), interpolation, fill)


def affine(images: Tensor, angles: Tensor, shifts: Tensor, scales: Tensor, interpolation: str, fill: float) -> Tensor:
    """Each image turned clockwise by its degrees and scaled about its center, then moved by its `(x, y)` pixels."""
    height, width = images.shape[-2:]
    cos, sin = angles.deg2rad().cos() / scales, angles.deg2rad().sin() / scales
    # From a pixel of the result back to its place in the image, where the edges are at -1 and 1.
    by_x, by_y = torch.stack([cos, -sin, sin, cos], dim=1).view(-1, 2, 2, 1).unbind(1)
    halves = torch.tensor([[width / 2], [height / 2]])
    x, y = (
        torch.arange(size) - (size - 1) / 2 - shifts[:, axis, None, None] for axis, size in enumerate((width, height))
    )
    grid = ((by_x * x / halves).unsqueeze(2) + (by_y * y / halves).unsqueeze(3)).permute(0, 2, 3, 1)
    planes = images.float().reshape(len(images), -1, height, width)
    return F.grid_sample(planes - fill, grid, interpolation, align_corners=False).add_(fill).view(images.shape)
