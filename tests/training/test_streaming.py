import copyreg
import multiprocessing
import pickle
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from sklearn.dummy import DummyClassifier

import torchpipes as tp
from tests.data.lazy.support import Counting, assert_same_weights, learner_of, task_of, values_of
from torchpipes import nn, po, t_clbk
from torchpipes.evaluation.identity import digests
from torchpipes.training import job

VALUES = values_of()


def running_workers():
    """Without joblib's, which other tests leave for reuse."""
    return [one for one in multiprocessing.active_children() if not one.name.startswith("Loky")]


class Noisy(Counting):
    def __getitem__(self, number):
        return super().__getitem__(number)[0] + np.random.normal(size=3).astype(np.float32)


@pytest.mark.parametrize("step", ["auto", "plain"])
@pytest.mark.parametrize("options", [{}, {"tensor_dataset": False}, {"tensor_dataset": False, "num_workers": 1}])
def test_a_lazy_column_trains_as_the_same_numbers_in_a_table_do(step, options):
    task, shared = task_of(VALUES), {"step": step, "validate": 0.25, "measures_train": "classif.acc"}
    table = tp.as_task_classif(VALUES, task.truth().to_numpy())
    expected = learner_of(ingress=po("torch_ingress_num"), **shared).train(table)
    learner = learner_of(**shared, **options).train(task)
    assert_same_weights(learner, expected)
    np.testing.assert_allclose(learner.history, expected.history, rtol=1e-5)
    np.testing.assert_allclose(learner.predict(task).prob, expected.predict(table).prob, rtol=1e-5)
    assert not running_workers()


@pytest.mark.parametrize(
    ("setting", "limit", "reads"), [("auto", 288, 1), ("auto", 287, 3), (True, 0, 1), (False, 288, 3)]
)
def test_rows_are_read_once_if_they_fit(setting, limit, reads, monkeypatch):
    monkeypatch.setattr(job, "MAX_KEPT_BYTES", limit)
    dataset = Counting(VALUES)
    learner_of(epochs=3, tensor_dataset=setting).train(task_of(dataset))
    assert dataset.reads.count(23) == reads


def test_a_mapped_file_is_never_copied(tmp_path):
    np.save(tmp_path / "x.npy", VALUES)
    prepared = learner_of().prepare(task_of(np.load(tmp_path / "x.npy", mmap_mode="r"))).job
    assert not prepared.train.inputs
    assert not prepared.train.reader.tensors


def test_a_dataset_that_draws_is_read_in_each_epoch_under_the_seed():
    dataset, state = Noisy(VALUES), np.random.get_state()[1].copy()
    learner = learner_of(epochs=3).train(task_of(dataset))
    assert dataset.reads.count(23) == 3
    assert_same_weights(learner, learner_of(epochs=3, num_workers=1).train(task_of(dataset)), rtol=0, atol=0)
    np.testing.assert_array_equal(np.random.get_state()[1], state)


def test_workers_that_are_not_forked_draw_the_same():
    multiprocessing.set_start_method("spawn")  # conftest.py undoes it
    task = task_of(Noisy(VALUES))
    assert_same_weights(learner_of().train(task), learner_of(num_workers=1).train(task), rtol=0, atol=0)
    assert not running_workers()


def test_resuming_a_stream_equals_an_uninterrupted_fit(tmp_path):
    task, saving = task_of(Noisy(VALUES)), t_clbk("checkpoint", path=tmp_path, freq=1)
    learner_of(callbacks=saving).train(task)
    assert_same_weights(learner_of(epochs=4, resume=tmp_path).train(task), learner_of(epochs=4).train(task))
    with pytest.raises(tp.LoadError, match="training data"):
        learner_of(epochs=4, resume=tmp_path).train(task_of(Noisy(2 * VALUES)))


def stored_as(kind, values, folder):
    folder.mkdir()
    paths = [folder / f"{number}.npy" for number in range(len(values))]
    for path, stored in zip(paths, values, strict=True) if kind == "files" else [(paths[0], values)]:
        np.save(path, stored)
    return {
        "mapped": lambda: task_of(tp.as_lazy_tensor(paths[0])),
        "files": lambda: task_of(paths),
        "lists": lambda: task_of(values.tolist()),
        "joined": lambda: task_of([*tp.as_lazy_tensor(values[:9]), *tp.as_lazy_tensor(values[9:])]),
        "dataset": lambda: task_of(Counting(values)),
        "table": lambda: task_of(np.ones((len(values), 2)), n=values[:, 0]),
    }[kind]()


@pytest.mark.parametrize("kind", ["mapped", "files", "lists", "joined", "dataset", "table"])
def test_a_checkpoint_takes_a_copy_of_its_data_but_no_changed_row(kind, tmp_path):
    values, ingress = values_of(70), po("torch_ingress_num", lazy=True)
    options = {"ingress": ingress, "tensor_dataset": False, "epochs": 1, "batch_size": 70}
    saving = t_clbk("checkpoint", path=tmp_path / "fit", freq=1)
    learner_of(callbacks=saving, **options).train(stored_as(kind, values, tmp_path / "first"))
    resumed = learner_of(resume=tmp_path / "fit", **options)
    resumed.train(stored_as(kind, values, tmp_path / "copy"))
    values[1, 0] += 0.01
    with pytest.raises(tp.LoadError, match="training data"):
        resumed.train(stored_as(kind, values, tmp_path / "changed"))


def test_a_dataset_with_a_generator_of_its_own_resumes(tmp_path):
    class Unseeded(Counting):
        def __getitem__(self, number):
            return super().__getitem__(number)[0] + len(self.reads)

    task = task_of(Unseeded(VALUES))
    learner_of(epochs=1, callbacks=t_clbk("checkpoint", path=tmp_path, freq=1)).train(task)
    assert len(learner_of(resume=tmp_path).train(task).history) == 2


def test_whole_numbers_do_not_pass_for_the_bytes_of_training():
    pixels = np.full((6, 2), 51, np.uint8)
    learner = learner_of(po("trafo_nop"), epochs=1).train(task_of(pixels))
    assert learner.predict(task_of(pixels / np.float32(255))).prob.equals(learner.predict(task_of(pixels)).prob)
    with pytest.raises(tp.DataError, match=r"row 100 of 'x' holds torch\.int64 values.*bytes"):
        learner.predict(task_of(pixels.tolist()))


def test_a_code_beyond_the_embedding_is_named(tmp_path):
    texts, body = [[1, 2], [3], [4, 0, 2]] * 3, nn("embedding", num_embeddings=5, embedding_dim=2) >> nn("mean", dim=1)
    tp.save(learner_of(body=body, epochs=1).train(task_of(texts)), tmp_path / "model.zip")
    for run, code in ((learner_of(body=body).train, 5), (tp.load(tmp_path / "model.zip").predict, -1)):
        with pytest.raises(tp.DataError, match=f"row 109 of 'x' has the code {code}, but the embedding has 0 to 4"):
            run(task_of([*texts, [1, code]]))


def test_a_step_that_mixes_rows_is_refused():
    def centered(x):
        return x - x.mean()

    with pytest.raises(tp.GraphError, match=r"preproc_torch mixes the rows.*rowwise=True"):
        learner_of(po("preproc_torch", centered)).train(task_of(VALUES))
    found = learner_of(po("preproc_torch", centered, rowwise=True)).train(task_of(VALUES))
    assert_same_weights(found, learner_of().train(task_of(VALUES - VALUES.mean(1, keepdims=True))))


@pytest.mark.parametrize("dtype", [np.uint16, np.int64])
def test_a_step_may_refuse_rows_that_the_data_lack(dtype):
    def inverted(x):
        if not x.float().all():  # pytest's `assert` refers to all tests, whose code the fit would then read
            raise ValueError("a zero")
        return 1 / x.float()

    found = learner_of(po("preproc_torch", inverted), epochs=1).train(task_of(np.full((6, 2), 4, dtype)))
    assert_same_weights(found, learner_of(epochs=1).train(task_of(np.full((6, 2), 0.25))))


@pytest.mark.parametrize("source", [np.asarray, Counting])
@pytest.mark.parametrize(("shape", "fix"), [((8, 9, 3), r"transpose\(0, 3, 1, 2\)"), ((8, 9), r"array\[:, None\]")])
def test_images_with_other_axes_are_refused(source, shape, fix):
    with pytest.raises(tp.ShapeError, match=fix):
        learner_of(po("augment_random_horizontal_flip")).train(task_of(source(values_of(6, *shape))))


def test_a_series_keeps_its_index():
    lists = pd.Series([[1], [2], [3]], index=list("abc"))
    frame = lists.to_frame("lists").assign(x=tp.as_lazy_tensor(lists[::-1]))
    assert tp.materialize(frame.x, rbind=True).tolist() == [[1], [2], [3]]


def test_a_declared_shape_is_the_new_columns_alone_and_pickles():
    column = tp.as_lazy_tensor(VALUES)
    declared = pickle.loads(pickle.dumps(tp.as_lazy_tensor(column, shape=(None, None))))
    assert (tp.lazy_shape(column), tp.lazy_shape(declared)) == ((None, 3), (None, None))


def test_rows_that_pandas_took_apart_predict_the_same():
    learner = learner_of(epochs=1).train(task := task_of(VALUES))
    rows = pd.DataFrame([row for _, row in task.data().iterrows()])
    assert learner.predict_newdata(rows).prob.equals(learner.predict(task).prob)


def test_a_polars_column_but_no_table():
    pl = pytest.importorskip("polars")  # the vision environment lacks it
    assert tp.lazy_shape(tp.as_lazy_tensor(pl.Series([[1, 2], [3]]))) == (None, None)
    with pytest.raises(tp.DataError, match="got a DataFrame"):
        tp.as_lazy_tensor(pl.DataFrame(VALUES))


def test_files_of_arrays_from_a_generator(tmp_path):
    np.save(tmp_path / "short.npy", VALUES[:2])
    assert tp.materialize(tp.as_lazy_tensor(tmp_path.glob("*.npy")))[0].tolist() == VALUES[:2].tolist()


@pytest.mark.parametrize("options", [{}, {"tensor_dataset": False}, {"tensor_dataset": False, "num_workers": 1}])
def test_an_unreadable_item_is_named(options):
    message = "The row 117 of 'x' cannot be read from item 17 of the Counting. OSError: bad sector$"
    with pytest.raises(tp.DataError, match=message):
        learner_of(**options).train(task_of(Counting(VALUES, broken=17)))
    assert not running_workers()


def test_workers_end_after_an_error_that_is_pickled_with_its_traceback():
    pickling = pytest.importorskip("tblib.pickling_support")
    with mock.patch.dict(copyreg.dispatch_table):
        pickling.install()  # as importing dask does
        with pytest.raises(tp.DataError, match="bad sector"):
            learner_of(tensor_dataset=False, num_workers=1).train(task_of(Counting(VALUES, broken=17)))
    assert not running_workers()


def test_a_progress_bar_leaves_the_start_method_of_workers_open():
    learner_of(progress=True).train(task_of(VALUES))
    assert multiprocessing.get_start_method(allow_none=True) is None


def test_faulty_images_are_named(tmp_path):
    paths = [tmp_path / f"{number}.png" for number in range(12)]
    for path in paths:
        Image.new("RGB", (4, 4)).save(path)
    learner = learner_of().train(task_of(paths))
    Image.new("RGB", (4, 5)).save(paths[10])
    with pytest.raises(tp.DataError, match=r"row 110 of 'x' has the shape \(3, 5, 4\), not \(3, 4, 4\).*trafo_resize"):
        learner.predict(task_of(paths))
    paths[9].write_text("no image")
    with pytest.raises(tp.DataError, match=r"row 109 of 'x' cannot be read from the file .*9\.png"):
        learner.predict(task_of(paths))


def test_bytes_are_scaled_and_other_whole_numbers_are_codes():
    for dtype, scales, expected in ((np.uint8, True, 0.2), (np.uint8, False, 51), (np.int16, True, 51)):
        [descriptor] = po("torch_ingress_ltnsr", id="x", scale_bytes=scales).train(task_of(np.full((6, 2), 51, dtype)))
        torch.testing.assert_close(descriptor.task.inputs["x"].read(0, 6), torch.full((6, 2), expected))


def test_mistakes_name_their_fix():
    task, gapped = task_of(VALUES), VALUES.copy()
    gapped[20, 1] = np.nan
    mistakes = {
        "row 120 of 'x' has values that are missing": lambda: learner_of().train(task_of(gapped)),
        "there are: none. Make a column with as_lazy_tensor": lambda: learner_of().train(tp.tsk("iris")),
        "there are: 'x', 'z'.*feature=": lambda: learner_of().train(task_of(VALUES, z=tp.as_lazy_tensor(VALUES))),
        r"x \(lazy_tensor\).*torch_ingress_ltnsr": lambda: learner_of(ingress=po("torch_ingress_num")).train(task),
        r"shape is \(None, 4\)": lambda: po("torch_ingress_ltnsr", shape=(None, 4)).train(task),
        "comes from as_lazy_tensor": lambda: learner_of().train(task).predict_newdata({"x": ["a.png"]}),
        "Give it a name": lambda: tp.as_task_classif(task.data().x.array, task.truth()),
        r"For one tensor a row, pass .*as_lazy_tensor": lambda: tp.as_task_classif(VALUES[:, None], task.truth()),
        "takes no lazy tensors": lambda: tp.as_learner(DummyClassifier()).train(task),
        "any length, pass shape=": lambda: learner_of().train(task_of(Counting([*VALUES, VALUES[0, :2]]))),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(tp.Error, match=message):
            mistake()


def test_tables_and_several_lazy_columns_stay_aligned_in_a_stream():
    seen = []
    numbers = np.arange(24, dtype=np.float32)
    task = task_of(numbers[:, None], z=tp.as_lazy_tensor(-numbers[:, None]), n=2 * numbers)
    inputs = [*(po("torch_ingress_ltnsr", id=name, feature=name) for name in "xz"), po("torch_ingress_num")]
    watch = tp.torch_callback("watch", on_batch_end=lambda ctx: seen.append(torch.cat(ctx.batch.x, 1)))
    learner_of(ingress=inputs >> nn("merge_cat"), tensor_dataset=False, callbacks=watch, epochs=1).train(
        task, range(3, 24)
    )
    assert sorted(torch.cat(seen).tolist()) == [[n, -n, 2 * n] for n in range(3, 24)]


@pytest.mark.parametrize("key", ["mlp", "tab_resnet", "ft_transformer", "tabm", "realmlp"])
def test_a_preset_takes_one_lazy_column_of_numbers(key, tmp_path):
    others = {} if key == "mlp" else {"n": [np.nan, *range(23)], "c": list("uv") * 12}
    learner, task = tp.lrn(f"classif.{key}", epochs=1, seed=1, tensor_dataset=False), task_of(VALUES, **others)
    tp.save(learner.train(task), tmp_path / "model.zip")
    found = tp.load(tmp_path / "model.zip").predict(task).prob
    assert found.equals(learner.predict(task).prob)
    assert len(found.drop_duplicates()) == 24


def test_a_preset_refuses_other_lazy_columns():
    with pytest.raises(tp.ShapeError, match=r"needs the shape \(None, features\), got \(None, 1, 8, 8\)"):
        tp.lrn("classif.mlp").train(tp.tsk("lazy_digits"))


@pytest.mark.parametrize("tensor_dataset", ["auto", False])
def test_numbers_follow_a_lazy_column_as_further_columns_of_a_table_would(tensor_dataset):
    task = task_of(VALUES[:, :2], n=VALUES[:, 2])
    table = tp.as_task_classif(VALUES, task.truth().to_numpy())
    learner = learner_of(ingress=po("torch_ingress_num", lazy=True), tensor_dataset=tensor_dataset, validate=0.25)
    expected = learner.clone().train(table)
    assert_same_weights(learner.train(task), expected)
    np.testing.assert_allclose(learner.predict(task).prob, expected.predict(table).prob, rtol=1e-5)


def test_a_tuning_storage_tells_lazy_data_apart():
    first, again, other = (digests(task=task_of(values)) for values in (VALUES, VALUES.copy(), -VALUES))
    assert first == again != other


@pytest.mark.parametrize("source", [np.asarray, Counting])
def test_a_tuning_storage_notices_any_one_changed_row(source):
    values = values_of(100)
    changed = [values + (np.arange(100) == row)[:, None] for row in (1, 2, 99)]
    columns = [source(one) for one in (values, values.copy(), *changed)]
    first, again, *others = (digests(task=task_of(column)) for column in columns)
    assert first == again
    assert first not in others


def test_one_row_can_be_a_dict_of_cells():
    learner = learner_of().train(task := task_of(VALUES))
    found = learner.predict_newdata({"x": task.data().x[105]})
    np.testing.assert_array_equal(found.prob, learner.predict(task, [5]).prob)


def test_a_trained_learner_holds_no_source():
    sizes = [len(pickle.dumps(learner_of(epochs=1, batch_size=999).train(task_of(values_of(n))))) for n in (24, 2400)]
    assert sizes[1] < sizes[0] + 100


@pytest.mark.parametrize(("setting", "step"), [("auto", "stacked"), (False, "read batch by batch")])
def test_resampling(setting, step):
    learner = learner_of(tensor_dataset=setting)
    result = tp.resample(tp.tsk("lazy_iris"), learner, tp.rsmp("cv", folds=2), seed=1)
    assert step in result.score("classif.ce").to_string()
    assert pd.concat(one.response for one in result.predictions).index.sort_values().tolist() == list(range(150))
