import pickle

import joblib
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import torchpipes as tp
from tests.data.lazy.support import Counting, learner_of, task_of, values_of

VALUES = values_of(6, 2, 3)


def loaded(column):
    return tp.materialize(column, rbind=True).numpy()


@pytest.mark.parametrize(
    "convert",
    [np.asarray, torch.from_numpy, list, np.asfortranarray, Counting, lambda x: x.astype(">f4"), np.ndarray.tolist],
)
def test_each_source_gives_copies_of_its_rows(convert):
    column = tp.as_lazy_tensor(convert(VALUES.copy()))
    tp.materialize(column)[4].zero_()
    np.testing.assert_array_equal(loaded(column[[4, 0, 4]]), VALUES[[4, 0, 4]])
    np.testing.assert_array_equal(tp.materialize(column[-1]), VALUES[-1])


def test_working_with_a_frame_loads_nothing():
    dataset = Counting(VALUES)
    frame = pd.DataFrame({"x": tp.as_lazy_tensor(dataset, (None, 2, 3)), "n": [3, 1, 2, 0, 5, 4]})
    joined = pd.concat([frame[frame.n > 1], frame.iloc[:2]]).sort_values("n").merge(pd.DataFrame({"n": [1, 2, 3]}))
    assert "<tensor[2x3]>" in repr(joined)
    assert "lazy_tensor (1): 'x'" in repr(task := tp.as_task_regr(joined, "n"))
    assert tp.lazy_shape(task.head().x) == (None, 2, 3)
    assert joined.x.duplicated().tolist() == [False, False, False, True]
    assert not dataset.reads
    np.testing.assert_array_equal(loaded(joined.x), VALUES[[1, 2, 0, 0]])


def test_columns_of_several_sources_join_and_can_lack_values():
    first, second = (pd.Series(tp.as_lazy_tensor(values)) for values in (VALUES, -VALUES))
    both = pd.concat([pd.concat([first[:2], second[4:]]), first[5:]], ignore_index=True)
    np.testing.assert_array_equal(loaded(both), [*VALUES[:2], *-VALUES[4:], VALUES[5]])
    gapped = first.reindex([1, 9])
    assert gapped.isna().tolist() == [False, True]
    with pytest.raises(tp.DataError, match="The row 9 is missing"):
        tp.materialize(gapped)
    np.testing.assert_array_equal(loaded(gapped.fillna(second[3])), [VALUES[1], -VALUES[3]])
    assert (first == first[2]).tolist() == [False, False, True, False, False, False]


def test_later_edits_of_the_frame_do_not_reach_a_task():
    frame = pd.DataFrame({"x": tp.as_lazy_tensor(VALUES), "y": range(6)})
    task = tp.as_task_regr(frame, "y")
    frame.loc[0, "x"] = frame.x[5]
    np.testing.assert_array_equal(loaded(frame.x)[0], VALUES[5])
    np.testing.assert_array_equal(loaded(task.data().x), VALUES)


def test_a_mapped_file_pickles_as_its_path(tmp_path):
    values = values_of(400, 50)
    np.save(tmp_path / "x.npy", values)
    view = np.load(tmp_path / "x.npy", mmap_mode="r")[300:10:-7, 5:]
    for data, expected in ((tmp_path / "x.npy", values), (view, values[300:10:-7, 5:])):
        stored = pickle.dumps(tp.as_lazy_tensor(data))
        assert len(stored) < values.nbytes / 10
        np.testing.assert_array_equal(loaded(pickle.loads(stored)), expected)


def test_an_array_that_joblib_has_mapped_counts_as_one_in_memory():
    def as_a_worker_maps_it(array):
        return array.filename, array.offset

    values = values_of(400, 50)
    with joblib.Parallel(2, max_nbytes=0) as parallel:
        [(path, offset)] = parallel([joblib.delayed(as_a_worker_maps_it)(values)])
        column = tp.as_lazy_tensor(np.memmap(path, values.dtype, "r", offset, values.shape))
        prepared = learner_of().prepare(task_of(column)).job
        assert prepared.train.reader is None
        assert len(pickle.dumps(column)) > values.nbytes


def test_columns_of_one_dataset_read_each_item_once():
    class Pairs(Counting):
        def __getitem__(self, number):
            noisy = super().__getitem__(number)[0] + torch.rand(()).item()
            return {"a": noisy, "b": -noisy}

    dataset = Pairs(VALUES)
    found = tp.materialize({key: tp.as_lazy_tensor(dataset, key=key) for key in "ab"}, rbind=True)
    assert torch.equal(found["a"], -found["b"])
    with pytest.raises(tp.DataError, match=r"Pass one of 'a', 'b' .* key="):
        tp.materialize(tp.as_lazy_tensor(dataset))


def test_images_are_upright_and_have_the_channels_of_the_mode(tmp_path):
    pixels = np.arange(18, dtype=np.uint8).reshape(2, 3, 3)
    turned = Image.Exif()
    turned[0x0112] = 6
    Image.fromarray(pixels).save(tmp_path / "0.png")
    Image.fromarray(pixels).save(tmp_path / "1.png", exif=turned)
    Image.fromarray(pixels[..., 0]).save(tmp_path / "2.png")
    Image.fromarray(np.full((2, 3), 13107, np.uint16)).save(tmp_path / "3.png")
    paths = pd.Series([*(str(tmp_path / f"{number}.png") for number in range(4)), None])
    column = tp.as_lazy_tensor(paths)
    assert (tp.lazy_shape(column), column.isna().tolist()) == ((None, 3, None, None), [False] * 4 + [True])
    plain, upright, gray = tp.materialize(column[:3])
    np.testing.assert_array_equal(plain, pixels.transpose(2, 0, 1))
    np.testing.assert_array_equal(upright, np.rot90(pixels, -1).transpose(2, 0, 1))
    np.testing.assert_array_equal(gray, [pixels[..., 0]] * 3)
    torch.testing.assert_close(tp.materialize(column[3]), torch.full((3, 2, 3), 0.2))
    assert tp.materialize(tp.as_lazy_tensor(paths, mode="L")[0]).shape == (1, 2, 3)


def test_sequences_keep_their_lengths_and_their_fractions():
    column = tp.as_lazy_tensor([[1, 2, 3], [0.5]])
    assert [row.tolist() for row in tp.materialize(column)] == [[1, 2, 3], [0.5]]
    assert tp.lazy_shape(column) == (None, None)
    assert tp.materialize(column[:0]) == []
    with pytest.raises(tp.DataError, match=r"one shape, got \(3,\), \(1,\)"):
        tp.materialize(column, rbind=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("cat.png",), "For images, pass a list of paths"),
        (("absent.npy",), "absent.npy cannot be mapped"),
        ((3,), "got a int"),
        ((np.array([["a"]]),), "real numbers"),
        (([[1], "a"],), "'a' is no tensor"),
        (([[1], [[1]]],), "same number of axes"),
        ((VALUES, (2, 3)), "starts with None"),
        ((VALUES, (None, 3, 2)), r"but the data have \(None, 2, 3\)"),
        ((torch.utils.data.ChainDataset([]),), "needs __len__ and __getitem__"),
    ],
)
def test_what_cannot_be_a_column_is_refused(arguments, message):
    with pytest.raises(tp.Error, match=message):
        tp.as_lazy_tensor(*arguments)


def test_table_ops_leave_a_lazy_column_alone():
    [task] = (tp.ppl("robustify") >> tp.po("imputemode")).train(task_of(VALUES, n=[1, 2, None, 4, 5, 6]))
    np.testing.assert_array_equal(loaded(task.data().x), VALUES)
    assert tp.selector_type("lazy_tensor")(task) == ["x"]
