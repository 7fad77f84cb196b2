"""Depth and transparency of image files."""

import struct
import zlib

import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image

import torchpipes as tp
from torchpipes import nn, po

DEEP = np.random.default_rng(0).integers(2**16, size=(2, 3, 4), dtype=np.uint16)


def read(path, **options):
    return tp.materialize(tp.as_lazy_tensor([path], **options))[0].permute(1, 2, 0).numpy()


def deep_png(pixels):
    """Pillow writes no 16-bit colour."""
    height, width, channels = pixels.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {2: 4, 3: 2, 4: 6}[channels], 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels))
    chunks = (b"IHDR" + header, b"IDAT" + rows, b"IEND")
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(one) - 4) + one + struct.pack(">I", zlib.crc32(one)) for one in chunks
    )


def deep_tiff(pixels, order, is_compressed):
    strip = pixels.astype(f"{order}u2").tobytes()
    strip = zlib.compress(strip) if is_compressed else strip
    height, width, channels = pixels.shape
    tags = {256: width, 257: height, 258: 16, 259: 8 if is_compressed else 1, 262: 2, 273: 128, 277: channels}
    entries = [struct.pack(f"{order}HHIHH", tag, 3, 1, value, 0) for tag, value in {**tags, 279: len(strip)}.items()]
    header = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HIH", 42, 8, len(entries))
    return (header + b"".join(entries)).ljust(128, b"\0") + strip


@pytest.mark.parametrize(
    "content",
    [deep_png(DEEP[..., :3]), *(deep_tiff(DEEP[..., :3], order, packs) for order in "<>" for packs in (False, True))],
    ids=range(5),
)
def test_colours_keep_their_16_bits(content, tmp_path):
    (path := tmp_path / "deep").write_bytes(content)
    assert_allclose(read(path), DEEP[..., :3] / 65535, atol=1e-6)
    assert_allclose(read(path, mode="L")[..., 0], DEEP[..., :3] @ [0.299, 0.587, 0.114] / 65535, atol=1e-6)


@pytest.mark.parametrize(("stored", "as_rgba"), [([0, 1, 2, 3], [0, 1, 2, 3]), ([0, 3], [0, 0, 0, 3])])
def test_so_does_transparency(stored, as_rgba, tmp_path):
    (path := tmp_path / "deep.png").write_bytes(deep_png(DEEP[..., stored]))
    pixels = DEEP[..., as_rgba] / 65535
    assert_allclose(read(path, mode="RGBA"), pixels, atol=1e-6)
    assert_allclose(read(path, background=0), pixels[..., :3] * pixels[..., 3:], atol=1e-6)


@pytest.mark.parametrize("stored_as", ["RGBA", "LA", "P"])
def test_black_and_white_show_against_what_is_transparent(stored_as, tmp_path):
    image = Image.fromarray(np.uint8([[[0, 0, 0, 0], [0, 0, 0, 255], [255, 255, 255, 255]]]))
    if stored_as == "P":
        image = Image.frombytes("P", (3, 1), bytes([0, 1, 2]))
        image.putpalette([0, 0, 0, 0, 0, 0, 255, 255, 255])
        image.info["transparency"] = 0
    image.convert(stored_as).save(path := tmp_path / "logo.png")
    assert read(path)[0, :, 0].tolist() == read(path, mode="L").ravel().tolist() == [128, 0, 255]
    assert [read(path, background=shade)[0, 0, 0] for shade in (1, None)] == [255, 0]
    assert read(path, mode="RGBA")[0, :, 3].tolist() == [0, 255, 255]


def test_after_training_on_bytes_floats_up_to_255_are_refused():
    pixels = np.arange(0, 240, 20, dtype=np.uint8).reshape(4, 3)
    graph = po("torch_ingress_ltnsr") >> nn("head") >> po("torch_model_regr", epochs=0)
    learner = tp.as_learner(graph).train(tp.as_task_regr({"x": tp.as_lazy_tensor(pixels), "y": range(4)}, "y"))
    learner.predict_newdata({"x": tp.as_lazy_tensor(pixels / 255)})
    with pytest.raises(tp.DataError, match=r"up to 220.*Divide"):
        learner.predict_newdata({"x": tp.as_lazy_tensor(pixels.astype(float))})
