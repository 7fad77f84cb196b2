import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from hypothesis import given, settings, strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from pandas.testing import assert_frame_equal

import torchpipes as tp
from tests.data.cases import Fit, features, mixed_frame
from torchpipes import nn, po


def test_a_task_describes_its_frame():
    task = tp.as_task_classif(mixed_frame(), "y", id="visits")
    assert (task.nrow, task.n_features, task.target_names, task.class_names) == (48, 6, ["y"], [0, 1, 2])
    assert task.feature_names == ["age", "visits", "rooms", "city", "member", "day"]
    assert task.levels() == {"city": ["Bern", "Lima", "Oslo"], "member": [False, True]}
    assert task.missings() == mixed_frame().drop(columns="y").isna().sum().to_dict()
    assert_frame_equal(task.head(3).astype(object), mixed_frame().head(3).astype(object))
    assert repr(task).startswith("<TaskClassif visits: 48 rows, 6 features>\n  target: 'y' (classes: 0, 1, 2)")


@pytest.mark.parametrize("view", [lambda task: task, lambda task: task.filter([4, 2]).select(["age", "kind"])])
def test_later_edits_of_the_frame_do_not_reach_the_task(view):
    frame = mixed_frame().assign(kind=pd.Categorical(["a", "b"] * 24), w=1.0, g=np.arange(48))
    task = view(tp.as_task_regr(frame, "y", weights="w", group="g"))
    before = task.data()
    for position in range(frame.shape[1]):
        frame.iloc[:, position] = frame.iloc[7, position]
    frame.loc[:, "w"] = 5.0
    frame.index += 1
    frame.columns = frame.columns.str.upper()
    assert_frame_equal(task.data(), before)
    assert set(task.weights) == {1}


@pytest.mark.parametrize("wrap", [lambda array: array, lambda array: {"0": array[:, 0]}])
def test_later_edits_of_arrays_do_not_reach_the_task(wrap):
    array, target, positions = np.array([[1.0], [2.0]]), np.array([0, 1]), np.array([1, 0])
    task = tp.as_task_classif(wrap(array), target).take(positions)
    array[:], target[:], positions[:] = 9, 9, 0
    assert task.data().to_dict("list") == {"0": [2, 1], "target": [1, 0]}


def test_nothing_that_a_task_hands_out_changes_it():
    task = tp.as_task_regr(mixed_frame().assign(w=1.0, g=0), "y", weights="w", group="g")
    before, data, truth = task.data(), task.data(), task.truth()
    data.loc[:, "age"] = 0.0
    truth.iloc[:] = 0
    task.feature_names.clear()
    task.encode_target().zero_()
    task.select(["age"]).filter([0])
    for array in (task.row_ids, task.weights, task.groups, *(column.read() for column in task.columns.values())):
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 1
    assert_frame_equal(task.data(), before)


@settings(derandomize=True, deadline=None, database=None, max_examples=20)
@given(st.data())
def test_row_ids_stay_positions_in_the_original_frame(data):
    frame = pd.DataFrame({name: np.arange(12) for name in "xywg"}, index=np.arange(12)[::-1])
    task, ids = tp.as_task_regr(frame, "y", weights="w", group="g"), range(12)
    for _ in range(3):
        ids = data.draw(st.lists(st.sampled_from(ids), min_size=1))
        task = task.filter(ids)
        for found in (task.row_ids, task.data().x, task.truth(), task.weights, task.groups, 11 - task.index):
            assert found.tolist() == ids


def test_filter_takes_a_mask_and_select_keeps_the_order():
    task = tp.as_task_regr(mixed_frame(), "y").filter([9, 5, 7])
    assert task.filter([True, False, True]).row_ids.tolist() == [9, 7]
    assert task.select(["city", "age"]).feature_names == ["age", "city"]


@pytest.mark.parametrize(
    ("rows", "message"),
    [([0], "ids 0"), ([-1], "ids -1"), ([99], "ids 99"), ([1.0], "float64"), (["a"], "positions"), ([True], "mask")],
)
def test_unknown_rows_are_refused(rows, message):
    with pytest.raises(tp.DataError, match=message):
        tp.as_task_regr(mixed_frame(), "y").filter([1, 2]).filter(rows)


@pytest.mark.parametrize(
    ("target", "roles", "message"),
    [
        ("y", {"weights": "wait"}, "'wait' is not in the data"),
        ("y", {"weights": "negative"}, "at least 0, got -1"),
        ("y", {"weights": "gap"}, "finite.*nan"),
        ("y", {"group": "gap"}, "group 'gap' is missing"),
        ("y", {"weights": [1, 2]}, "take a column's name, got a list"),
        ("y", {"features": ["y"]}, "'y' is two"),
        ("y", {"weights": "y"}, "'y' is two"),
        (np.arange(3), {}, "have 2 values; it has 3"),
        (pd.Series([1, 2], index=[1, 0]), {}, "another order"),
        (pd.Series([5, 6], name="y"), {}, "already have a column 'y'"),
    ],
)
def test_faulty_roles_are_refused(target, roles, message):
    with pytest.raises(tp.DataError, match=message):
        tp.as_task_regr({"y": [1, 2], "negative": [1, -1], "gap": [1, None]}, target, **roles)


def test_columns_with_a_role_are_no_features():
    frame = pd.DataFrame({"a": [1, 2], "b": [3, 4], "w": [1, 2], "g": ["u", "v"], "y": [0, 1]})
    assert tp.as_task_regr(frame, "y", weights="w", group="g").feature_names == ["a", "b"]
    assert tp.as_task_regr(frame, frame.y, features=["b"]).feature_names == ["b"]
    assert tp.as_task_regr(np.eye(3), np.int64(1)).feature_names == ["0", "2"]


def test_a_target_may_be_given_as_values():
    assert tp.as_task_classif(np.ones((3, 5)), [0, 1, 0]).truth().tolist() == [0, 1, 0]
    assert tp.as_task_regr(pl.DataFrame({"x": [1]}), pl.DataFrame({"a": [2], "b": [3]})).target_names == ["a", "b"]


def test_a_new_array_has_the_columns_of_the_training_table_or_the_features():
    schema = tp.as_task_regr(np.eye(3), 1).schema()
    for row in ([7, 8, 9], [7, 9]):
        assert features(schema.conform(np.array([row]))) == {"0": [7], "2": [9]}
    with pytest.raises(tp.DataError, match="has 4 columns, but the model has 2 features"):
        schema.conform(np.eye(4))


def test_weights_that_are_all_zero_cannot_train():
    task = tp.as_task_regr({"x": [1, 2, 3], "w": [0, 0, 1], "y": [1, 2, 3]}, "y", weights="w")
    with pytest.raises(tp.DataError, match="'w' are 0 in all training rows"):
        tp.lrn("regr.mlp").train(task, [0, 1])


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (["yes", "no"], ["no", "yes"]),
        ([True, False], [False, True]),
        ([10, 9], [9, 10]),
        ([1.0, -1.0], [-1.0, 1.0]),
        (pd.array([2, 1], "Int8"), [1, 2]),
        (pd.Categorical(["high", "low"], ["low", "high"]), ["low", "high"]),
        (pd.Categorical(["yes", "YES"]), ["YES", "yes"]),
    ],
)
def test_the_last_class_is_positive_and_responses_are_the_original_labels(labels, classes):
    frame = pd.DataFrame({"y": labels})
    task = tp.as_task_classif(frame, "y")
    assert (task.class_names, task.positive, tp.output_dim_for(task)) == (classes, classes[1], 1)
    assert f"positive: {classes[1]!r}" in repr(task)
    assert task.encode_target().tolist() == [[1], [0]]
    pd.testing.assert_series_equal(task.prediction(torch.tensor([[2.0], [-2.0]])).response, frame.y)


def test_the_logit_is_that_of_the_chosen_positive_class():
    task = tp.as_task_classif({"y": ["no", "yes"]}, "y", positive="no")
    assert task.encode_target().tolist() == [[1], [0]]
    prediction = task.prediction(torch.tensor([[np.log(3)], [0.0]]))
    assert_allclose(prediction.prob[["no", "yes"]], [[0.75, 0.25], [0.5, 0.5]], rtol=1e-6)
    assert prediction.with_threshold(0.6).response.tolist() == ["no", "yes"]
    assert prediction.response.tolist() == ["no", "no"]


@pytest.mark.parametrize(
    ("make", "targets", "message"),
    [
        (tp.as_task_classif, {"y": ["yes", " Yes", "YES", "no"]}, "' Yes', 'YES', 'yes'"),
        (tp.as_task_classif, {"y": ["a", "a"]}, "only the class 'a'"),
        (tp.as_task_classif, {"y": ["a", " "]}, "blank"),
        (tp.as_task_classif, {"y": ["a", 1]}, "mixes types"),
        (tp.as_task_classif, {"y": [0.5, 1]}, "0.5. Use as_task_regr"),
        (tp.as_task_classif, {"a": [1, 1], "b": [0, 1]}, "sum to 1.*as_task_multilabel"),
        (tp.as_task_regr, {"y": ["1", "n/a"]}, "'y' should hold numbers.*'n/a'"),
        (tp.as_task_regr, {"y": [1, np.inf]}, "'y' has blank or infinite"),
        (tp.as_task_multilabel, {"a": [0, 2]}, "'a' must be True or False.*got 2"),
    ],
)
def test_faulty_targets_are_refused(make, targets, message):
    with pytest.raises(tp.DataError, match=message):
        make({"x": 0, **targets}, list(targets))


def test_an_unknown_positive_class_and_one_class_in_training_are_refused():
    data = {"x": [1, 2, 3], "y": ["a", "a", "b"]}
    with pytest.raises(tp.DataError, match=r"positive='c'.*'a', 'b'"):
        tp.as_task_classif(data, "y", positive="c")
    with pytest.raises(tp.DataError, match="All training rows have the class 'a'"):
        tp.lrn("classif.mlp").train(tp.as_task_classif(data, "y"), [0, 1])


def fit_linear(task, model, **config):
    graph = po("torch_ingress_num") >> nn("head") >> po(model, epochs=120, seed=1)
    return tp.as_learner(graph, **config, **{"opt.lr": 0.1}).train(task)


X = np.linspace(-1, 1, 16)


def test_several_targets_are_learned_in_their_own_units():
    frame = pd.DataFrame({"x": X, "small": X / 100, "large": 5000 - 1000 * X})
    prediction = fit_linear(tp.as_task_regr(frame, ["small", "large"]), "torch_model_regr").predict_newdata(frame)
    assert_allclose(prediction.response["small"], frame["small"], atol=2e-4)
    assert_allclose(prediction.response["large"], frame["large"], atol=20)
    assert list(prediction.to_frame()) == ["truth.small", "truth.large", "response.small", "response.large"]


def test_several_labels_are_learned():
    frame = pd.DataFrame({"x": X, "up": X > 0, "down": (X < 0).astype(int)})
    task = tp.as_task_multilabel(frame, ["up", "down"])
    prediction = fit_linear(task, "torch_model_classif").predict(task)
    assert_frame_equal(prediction.response, frame[["up", "down"]].astype(bool))
    assert prediction.score() == 0
    assert not prediction.with_threshold(1).response.any(axis=None)


@pytest.mark.parametrize("slopes", [[0, 2], [0, 2, -1]])
def test_class_probabilities_are_learned(slopes):
    shares = pd.DataFrame(torch.tensor(np.outer(X, slopes)).softmax(1).numpy()).add_prefix("class")
    task = tp.as_task_classif(shares.assign(x=X), list(shares))
    prediction = fit_linear(task, "torch_model_classif").predict(task)
    assert_frame_equal(prediction.prob, shares, atol=0.01)
    assert prediction.score("classif.logloss") == pytest.approx(-(shares * np.log(shares)).sum(axis=1).mean(), abs=1e-3)


def test_class_totals_are_sums_of_weights():
    data = {"w": [1, 3], "y": ["a", "b"], "a": [1, 0.5], "b": [0, 0.5]}
    assert tp.as_task_classif(data, "y", weights="w").class_totals().tolist() == [1, 3]
    assert tp.as_task_classif(data, ["a", "b"], weights="w").class_totals().tolist() == [2.5, 1.5]


class TaskCounts(tp.Task):
    """A task type from outside: the network gives the logarithm of a rate."""

    task_type, output_dim = "counts", 1

    def encode_target(self):
        return torch.tensor(self.truth().to_numpy()).unsqueeze(1)

    def prediction(self, output):
        return tp.Prediction(self, output[:, 0].exp().numpy())


def test_a_task_type_can_be_added_from_outside():
    frame = pd.DataFrame({"x": X, "y": np.exp(X)}, index=range(100, 116))
    learner = fit_linear(TaskCounts(frame, "y"), "torch_model", loss=torch.nn.PoissonNLLLoss)
    prediction = pickle.loads(pickle.dumps(learner)).predict_newdata(frame)
    pd.testing.assert_series_equal(prediction.response, frame.y, atol=0.05, check_dtype=False)
    assert prediction.score(lambda truth, response: (truth - response).abs().max()) < 0.05
    with pytest.raises(tp.ParamError, match="no default measure"):
        prediction.score()


def test_a_task_of_other_levels_and_classes_is_read_like_the_training_task():
    fit, frame = Fit("classif.mlp"), mixed_frame()
    learner, part = fit(frame), frame[(frame.city == "Oslo") & (frame.y > 0)]
    prediction = learner.predict(fit.task(part.astype({"visits": float})))
    assert_array_equal(prediction.values, learner.predict_newdata(part).values)
    assert prediction.score("classif.acc") == (prediction.response == part.y).mean()


def test_a_preprocessed_task_pickles():
    [task] = tp.ppl("robustify").train(tp.as_task_regr(mixed_frame(), "y").filter([5, 3, 1]))
    assert features(pickle.loads(pickle.dumps(task))) == features(task)


@pytest.mark.parametrize(
    ("key", "size"),
    [
        ("iris", (150, 4, 3)),
        ("wine", (178, 13, 3)),
        ("breast_cancer", (569, 30, 1)),
        ("digits", (1797, 64, 10)),
        ("diabetes", (442, 10, 1)),
        ("penguins", (344, 7, 3)),
    ],
)
def test_bundled_tasks(key, size):
    task = tp.tsk(key)
    assert (task.id, (task.nrow, task.n_features, task.output_dim)) == (key, size)


def test_penguins_have_categories_and_gaps():
    task = tp.tsk("penguins")
    assert task.truth().value_counts().to_dict() == {"Adelie": 152, "Gentoo": 124, "Chinstrap": 68}
    assert task.levels() == {"island": ["Biscoe", "Dream", "Torgersen"], "sex": ["female", "male"]}
    assert task.missings()["sex"] == 11
