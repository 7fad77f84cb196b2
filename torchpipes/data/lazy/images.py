"""The pixels of an image file, at their full depth and with their transparency."""

import re
import sys
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from torchpipes.data.arrays import Array

_LAYOUT_16_BIT = re.compile(r"(RGB|RGBA|RGBX|LA);16([BLN])")  # Pillow's names for the layouts in a file
_OTHER_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)


def read_image(path: str, mode: str, background: float | None) -> Array:
    """`(channels, height, width)`: bytes, or floats from 0 to 1 if the file has more than 8 bits a channel."""
    with Image.open(path) as image:
        layout = _LAYOUT_16_BIT.fullmatch(_layout(image))
        is_transparent = image.mode.endswith(("A", "a")) or "transparency" in image.info
        ImageOps.exif_transpose(image, in_place=True)
        if layout is not None:
            pixels = _in_mode(_read_16_bit(image, path, layout), mode, background)
        elif image.mode.startswith(("I", "F")):  # Pillow's conversion would cut deeper pixels off at 255
            gray = np.asarray(image).astype(np.float32) / (1 if image.mode == "F" else 65535)
            pixels = np.dstack([gray] if mode == "L" else [gray, gray, gray, np.ones_like(gray)][: len(mode)])
        elif is_transparent and background is not None and mode != "RGBA":
            backdrop = Image.new("RGBA", image.size, (*[round(255 * background)] * 3, 255))
            pixels = np.asarray(Image.alpha_composite(backdrop, image.convert("RGBA")).convert(mode))
        else:
            pixels = np.asarray(image.convert(mode))
    return np.atleast_3d(pixels).transpose(2, 0, 1)


def _layout(image: Any) -> str:
    if image.format not in ("PNG", "TIFF") or not image.tile:
        return ""
    arguments = image.tile[0].args
    return str(arguments if isinstance(arguments, str) else arguments[0])


def _read_16_bit(image: Any, path: str, layout: re.Match[str]) -> Array:
    """Read 16-bit colour as floats. Pillow keeps each value's high byte, or with the byte order swapped the low one."""
    is_gray = layout[1] == "LA"  # Pillow cannot swap its bytes, but can read the four as four channels
    other = "RGBA" if is_gray else f"{layout[1]};16{_OTHER_ORDER[layout[2]]}"
    with Image.open(path) as again:
        again.tile = [_with_layout(tile, other) for tile in again.tile]
        ImageOps.exif_transpose(again, in_place=True)
        low = np.asarray(again)[..., [1, 1, 1, 3]] if is_gray else np.asarray(again)
    return np.asarray((np.asarray(image, np.float32) * 256 + low) / 65535)


def _with_layout(tile: Any, layout: str) -> Any:
    return tile._replace(args=layout if isinstance(tile.args, str) else (layout, *tile.args[1:]))


def _in_mode(pixels: Array, mode: str, background: float | None) -> Array:
    colours, alpha = pixels[..., :3], pixels[..., 3:] if pixels.shape[2] == 4 else np.ones_like(pixels[..., :1])
    if mode == "RGBA":
        return np.dstack([colours, alpha])
    if background is not None:
        colours = colours * alpha + background * (1 - alpha)
    return colours @ _LUMA if mode == "L" else colours
