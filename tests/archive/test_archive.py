import errno
import math
import zipfile
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given, settings, strategies as st

import torchpipes as tp
from torchpipes.archive import read_archive, write_archive


def stored(folder, content):
    write_archive(folder / "a.zip", "thing", 1, content)
    return read_archive(folder / "a.zip", "thing", 1)


scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=5)
keys = scalars | st.sampled_from(["tensor", "dict", "float"])
nested = st.recursive(scalars, lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(keys, inner))


@settings(derandomize=True, deadline=None, database=None, max_examples=30)
@given(nested)
def test_nested_values_come_back_with_their_types(tmp_path_factory, value):
    assert repr(stored(tmp_path_factory.mktemp("archive"), value)) == repr(value)


def test_values_that_json_lacks_come_back(tmp_path):
    values = [math.nan, -math.inf, {1}, Counter({2: 3}), {(1, 2): ()}]
    assert repr(stored(tmp_path, values)) == repr(values)


def test_tensors_and_arrays_come_back_whatever_their_layout(tmp_path):
    base = torch.arange(6.0).reshape(2, 3)
    tensors = [base, base, base.T, base[0, 1], base[:0], base.bfloat16(), base > 2, torch.nn.Parameter(base)]
    torch.testing.assert_close(stored(tmp_path, tensors), tensors, rtol=0, atol=0)
    for array in (np.arange(4, dtype=np.uint32)[::-1], np.broadcast_to(1.5, (2, 2))):
        np.testing.assert_array_equal(stored(tmp_path, array), array, strict=True)


@pytest.mark.parametrize("value", [print, object(), np.array(["a"]), np.array([None])])
def test_what_would_need_pickle_is_refused_by_its_place(tmp_path, value):
    with pytest.raises(TypeError, match="/outer/inner holds a"):
        stored(tmp_path, {"outer": {"inner": [value]}})
    assert not list(tmp_path.iterdir())


def test_a_value_that_contains_itself_is_refused(tmp_path):
    loop = []
    loop.append(loop)
    with pytest.raises(TypeError, match="nested more than"):
        stored(tmp_path, loop)


def test_a_failed_write_leaves_the_earlier_file(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    stored(tmp_path, "old")
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(OSError, match="No space"):
        stored(tmp_path, "new")
    assert [read_archive(path, "thing", 1) for path in tmp_path.iterdir()] == ["old"]


def test_no_flipped_byte_gives_other_content(tmp_path):
    content = stored(tmp_path, {"x": torch.arange(3), "n": 7})
    whole, refused = (tmp_path / "a.zip").read_bytes(), 0
    for position in range(len(whole)):
        (tmp_path / "a.zip").write_bytes(whole[:position] + bytes([whole[position] ^ 1]) + whole[position + 1 :])
        try:
            torch.testing.assert_close(read_archive(tmp_path / "a.zip", "thing", 1), content)
        except tp.LoadError:
            refused += 1
    assert refused > len(whole) / 2


def test_a_member_that_unpacks_to_more_than_the_file_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("manifest.json", '{"kind": "thing", "version": 1, "content": null}')
        archive.writestr("tensors.safetensors", bytes(100_000))
    with pytest.raises(tp.LoadError, match="is larger than"):
        read_archive(tmp_path / "a.zip", "thing", 1)
