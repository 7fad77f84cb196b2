import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.stats import norm
from sklearn import decomposition, impute, pipeline, preprocessing
from sklearn.feature_extraction.text import CountVectorizer

import torchpipes as tp
from tests.data.cases import features, mixed_frame, regr_task
from torchpipes import nn, po, ppl

NAN, INF = np.nan, np.inf


def applied(op, train, new):
    """What an op that was trained on the values `train` of a feature `x` makes of `new`."""
    task = regr_task(x=train)
    op.train(task)
    return features(op.predict(task.schema().conform({"x": new}))[0])


ABC = ["a", "b", "c"]
MONDAY = pd.Timestamp("2024-03-04 18:30:15")
CALENDAR = {"year": 2024, "month": 3, "day_of_year": 64, "day_of_month": 4, "day_of_week": 0}
CLOCK = {"hour": 18, "minute": 30, "second": 15, "time": 1709577015}
BY_HAND = [
    (po("scale"), [1, 3, 5, NAN], [7, NAN], {"x": [2, None]}),
    (po("scale", center=False), [1, 3, 5], [7], {"x": [3.5]}),
    (po("scale", scale=False), [1, 3, 5], [7], {"x": [4]}),
    (po("scale", robust=True), [1, 2, 3, 4, 100], [5], {"x": [2 / 1.4826]}),
    (po("scale", zero_constants=False), [0.1] * 3, [2.1], {"x": [2]}),
    (po("scale"), [0.1] * 3, [2.1, NAN], {"x": [0, None]}),
    (po("scale"), [0.1 + 0.2, 0.3], [2.3], {"x": [0]}),
    (po("scale"), [1e200, 3e200, 5e200], [7e200], {"x": [2]}),
    (po("scale"), np.array([-120, 0, 120], np.int8), np.array([-120], np.int8), {"x": [-1]}),
    (po("scalequantile", distribution="uniform"), [1, 2, 4, 1000], [0, 3, 1e9, NAN], {"x": [1 / 8, 0.5, 7 / 8, None]}),
    (po("scalequantile"), [0, 0, 0, 9], [0, 9], {"x": norm.ppf([3 / 8, 7 / 8]).tolist()}),
    (po("scalequantile", n_quantiles=2, distribution="uniform"), [1, 2, 3, 4], [3], {"x": [0.5]}),
    (po("imputemean"), [1, 2, 9, NAN, INF], [NAN, -INF, 5], {"x": [4, 4, 5]}),
    (po("imputemedian"), [1, 2, 3, 9], [NAN], {"x": [2.5]}),
    (po("imputemedian"), [NAN, NAN], [NAN], {"x": [0]}),
    (po("imputemode"), [1, 7, 7], [NAN], {"x": [7]}),
    (po("imputemode"), ["a", "b", "b"], [None, "a"], {"x": ["b", "a"]}),
    (po("imputemode"), [True, True, False], [None, False], {"x": [True, False]}),
    (po("imputeconstant", constant=-1), [1, 2], [NAN], {"x": [-1]}),
    (po("imputeconstant", constant=False), [True], [None], {"x": [False]}),
    (po("imputeconstant", constant="z", check_levels=False), ABC, [None], {"x": ["z"]}),
    (po("imputeoor"), [2, 5], [NAN], {"x": [-2]}),
    (po("imputeoor", min=False, offset=2, multiplier=3), [2, 5], [NAN], {"x": [16]}),
    (po("imputeoor"), ABC, [None, "a"], {"x": [".MISSING", "a"]}),
    (po("imputesample"), [1, 2, 9, NAN], [NAN], {"x": [2]}),
    (po("imputehist"), [1, 2, 9, NAN], [NAN], {"x": [2]}),
    (po("missind"), ["a", None], [None, "z"], {"missing_x": ["missing", "present"]}),
    (po("missind", type="logical"), [1, NAN], [NAN, 1], {"missing_x": [True, False]}),
    (po("missind"), [1, 2], [NAN], {}),
    (po("missind", which="all", type="numeric"), [1, 2], [NAN], {"missing_x": [0]}),
    (po("encode"), ABC, ["c", "z", None], {"x.a": [0, 0, 0], "x.b": [0, 0, 0], "x.c": [1, 0, 0]}),
    (po("encode"), pd.Categorical(["a"], ["b", "a"]), ["b", "a"], {"x.b": [0, 0], "x.a": [0, 1]}),
    (po("encode"), [True, False], [True], {"x.False": [0], "x.True": [1]}),
    (po("encode", method="treatment"), ABC, ABC, {"x.b": [0, 1, 0], "x.c": [0, 0, 1]}),
    (po("encode", method="sum"), ABC, ABC, {"x.1": [1, 0, -1], "x.2": [0, 1, -1]}),
    (po("encode", method="helmert"), ABC, ABC, {"x.1": [-1, 1, 0], "x.2": [-1, -1, 2]}),
    (po("encode", method="poly"), ABC, ABC, {"x.1": [-(2**-0.5), 0, 2**-0.5], "x.2": [6**-0.5, -2 * 6**-0.5, 6**-0.5]}),
    (po("collapsefactors"), list("aab"), ["a", "b", "z", None], {"x": ["a", ".OTHER", ".OTHER", None]}),
    (po("collapsefactors", min_count=1, max_levels=2), list("abb"), ["a", "b"], {"x": [".OTHER", "b"]}),
    *(
        (po("datefeatures", parts=[part], cyclic=False), [MONDAY], [MONDAY, None], {f"x.{part}": [value, None]})
        for part, value in (CALENDAR | CLOCK).items()
    ),
    (po("datefeatures", parts=["hour"], extrapolate=True), [MONDAY], [MONDAY], {"x.hour_sin": [-1], "x.hour_cos": [0]}),
    (po("sklearn", preprocessing.MinMaxScaler()), [2, 6], [3], {"x": [0.25]}),
    (po("sklearn", preprocessing.StandardScaler(), with_mean=False), [2, 6], [3], {"x": [1.5]}),
    (po("sklearn", preprocessing.OneHotEncoder()), ["a", "b"], [" b"], {"x_a": [0], "x_b": [1]}),
    (po("sklearn", impute.SimpleImputer(strategy="most_frequent")), list("abb"), [None], {"x": ["b"]}),
    (po("sklearn", pipeline.make_pipeline(preprocessing.FunctionTransformer(np.sqrt))), [1], [9], {"x": [3]}),
]


@pytest.mark.parametrize(("op", "train", "new", "expected"), BY_HAND, ids=lambda case: getattr(case, "id", ""))
def test_an_op_gives_the_values_worked_out_by_hand(op, train, new, expected):
    result = applied(op.clone(), train, new)
    assert list(result) == list(expected)
    assert result == {name: pytest.approx(values, abs=1e-6) for name, values in expected.items()}


def test_date_parts_agree_with_pandas_also_before_1970():
    dates = pd.Series(pd.to_datetime(np.random.default_rng(0).integers(-3e9, 3e9, 200), unit="s"))
    parts = [*CALENDAR, "hour", "minute", "second"]
    result = applied(po("datefeatures", parts=parts, cyclic=False), dates, dates)
    assert result == {f"x.{part}": getattr(dates.dt, part.replace("_of_month", "")).tolist() for part in parts}


def test_rounding_noise_in_a_wave_is_not_scaled_up():
    dates = pd.to_datetime(["2024-01-01 00:00", "2024-01-01 12:00"])
    graph = po("datefeatures", parts=["hour"], extrapolate=True) >> po("scale", zero_constants=False)
    assert applied(graph, dates, [MONDAY])["x.hour_sin"] == [-1]


OPS = {
    **{
        key: po(key)
        for key in [
            *("scale", "scalequantile", "encode", "collapsefactors", "datefeatures", "missind", "select"),
            *("imputemean", "imputemedian", "imputemode", "imputeoor", "imputesample", "imputehist"),
        ]
    },
    "imputeconstant": po("imputeconstant", constant=0),
    "pca": po("imputemean") >> po("pca"),
    "sklearn": po("sklearn", preprocessing.PowerTransformer(), affect_columns=["age", "visits"]),
    "robustify": ppl("robustify"),
}


@pytest.mark.parametrize("key", OPS)
def test_an_op_learns_from_the_training_rows_alone_and_pickles(key):
    frame = mixed_frame()
    extreme = frame.copy()
    extreme.loc[30:, ["age", "visits", "rooms", "city", "member"]] = [1e9, 10**9, -5.0, "Oslo", True]
    results = []
    for source in (frame, extreme):
        op = pickle.loads(pickle.dumps(OPS[key]))
        op.train(tp.as_task_regr(source, "y").filter(range(30)))
        results.append(features(pickle.loads(pickle.dumps(op)).predict(tp.as_task_regr(frame, "y"))[0]))
        assert results[-1] == features(op.predict(tp.as_task_regr(frame, "y"))[0])
    assert results[0] == results[1]


@pytest.mark.parametrize("key", OPS)
def test_all_folds_have_the_same_width_and_the_task_stays_unchanged(key):
    rare = {"rare": ["x", "y", "y", None] + ["z"] * 44, "one gap": [NAN] + [1.0] * 47}
    task = tp.as_task_regr(mixed_frame().assign(**rare), "y")
    before, widths = features(task), set()
    for rows in (range(24), range(24, 48), range(0, 48, 5)):
        [result] = OPS[key].clone().train(task.filter(rows))
        assert len(result.data()) == len(rows)
        widths.add(tuple(len(column.levels) for column in result.columns.values()))
    assert len(widths) == 1
    assert features(task) == before


@pytest.mark.parametrize("affected", [["b"], "b", tp.selector_grep("^b"), lambda task: task.feature_names[1:2]])
def test_affect_columns_leaves_the_others_in_place(affected):
    [task] = po("encode", affect_columns=affected).train(regr_task(a=["u"], b=["v"], c=[1]))
    assert list(features(task).items()) == [("a", ["u"]), ("b.v", [1]), ("c", [1])]


def test_sampling_imputers_draw_in_training_under_the_learners_seed():
    task = regr_task(x=[1.0, 9.0] * 10 + [NAN] * 40)

    def draws(key, seed):
        graph = po(key) >> po("torch_ingress_num") >> nn("head") >> po("torch_model_regr", seed=seed)
        return tp.as_learner(graph).prepare(task).job.train.inputs[0][20:, 0].tolist()

    assert set(draws("imputesample", 1)) == {1, 9}
    assert draws("imputesample", 1) == draws("imputesample", 1) != draws("imputesample", 2)
    assert len(set(draws("imputehist", 1))) == 40
    assert all(1 <= value < 3 or 7 < value <= 9 for value in draws("imputehist", 1))


@pytest.mark.parametrize("scale", [False, True])
def test_pca_agrees_with_scikit_learn(scale):
    matrix = np.random.default_rng(0).normal(size=(30, 3)) @ np.array([[3, 1, 0], [0, 1, 1], [1, 0, 0.2]]) + 5
    task, op = tp.as_task_regr(matrix, np.zeros(30)), po("pca", rank=2, scale=scale)
    op.train(task.filter(range(20)))
    matrix = matrix / (matrix[:20].std(axis=0, ddof=1) if scale else 1)
    expected = decomposition.PCA(2).fit(matrix[:20]).transform(matrix)
    assert_allclose(op.predict(task)[0].data(cols=["PC1", "PC2"]), expected, atol=1e-5)


def test_a_scikit_learn_transformer_gets_the_target_and_stays_unfitted():
    encoder = preprocessing.TargetEncoder(smooth=0.0, target_type="continuous")
    assert applied(po("sklearn", encoder), ["a"] * 5 + ["b"] * 5, ["b", "a"]) == {"x": [7, 2]}
    assert not hasattr(encoder, "encodings_")


def test_featureunion_keeps_a_repeated_feature_once_or_prefixes_it():
    task = regr_task(a=[1, 3, 5], b=["u", "v", "u"])
    [union] = ([po("nop"), po("encode")] >> po("featureunion")).train(task)
    assert union.feature_names == ["a", "b", "b.u", "b.v"]
    [union] = ([po("select", selector="a"), po("scale")] >> po("featureunion", ["raw", "z"])).train(task)
    assert features(union) == {"raw.a": [1, 3, 5], "z.a": [-1, 0, 1], "z.b": ["u", "v", "u"]}


@pytest.mark.parametrize(("selection", "expected"), [("scaled", [-1, 0, 1]), ("raw", [1, 3, 5])])
def test_a_branch_runs_the_chosen_path(selection, expected):
    graph = ppl("branch", {"scaled": po("scale"), "raw": None})
    graph.param_set.set_values({"branch.selection": selection})
    assert applied(graph, [1, 3, 5], [1, 3, 5]) == {"x": expected}


@pytest.mark.parametrize(
    ("op", "columns", "message"),
    [
        (po("encode"), {"id": [f"id{row}" for row in range(300)]}, "'id' has 300 levels.*max_levels=256"),
        (po("scale", affect_columns=["agee"]), {"age": [1]}, "Did you mean 'age'"),
        (po("imputeconstant", constant="z"), {"x": ["a"]}, "not a level of 'x'"),
        (po("sklearn", CountVectorizer()), {"text": ["a b", "c"]}, "one row for each of the 2, but gave 1"),
        (po("pca"), {"x": [1, NAN]}, "pca: The columns 'x' have missing values"),
        (po("targetmutate", trafo=np.log, inverter=np.exp) >> po("targettrafoscalerange"), {"x": [1]}, "value 0.0"),
    ],
)
def test_what_an_op_cannot_do_is_explained(op, columns, message):
    with pytest.raises(tp.DataError, match=message):
        op.clone().train(regr_task(**columns))


@pytest.mark.parametrize(("columns", "message"), [({"z": [1]}, "'x' is not in"), ({"x": ["a"]}, "another type")])
def test_features_must_be_those_of_training(columns, message):
    op = po("scale")
    op.train(regr_task(x=[1, 2]))
    with pytest.raises(tp.DataError, match=message):
        op.predict(regr_task(**columns))


@pytest.mark.parametrize(
    ("values", "sizes"),
    [
        ({}, [5, 5, 5]),
        ({"reference": "major", "adjust": "nonmajor"}, [9, 9, 9]),
        ({"reference": "minor", "ratio": 2, "adjust": "downsample"}, [4, 4, 2]),
        ({"reference": "nonmajor", "adjust": "upsample"}, [9, 4, 3]),
        ({"reference": "one", "ratio": 6, "adjust": "minor"}, [9, 4, 6]),
    ],
)
def test_classbalancing_changes_training_rows_only(values, sizes):
    task, op = (
        tp.as_task_classif({"x": range(15), "y": [0] * 9 + [1] * 4 + [2] * 2}, "y"),
        po("classbalancing", **values),
    )
    [balanced] = op.train(task)
    assert np.bincount(balanced.truth()).tolist() == sizes
    assert len(set(balanced.row_ids)) == np.minimum(sizes, [9, 4, 2]).sum()
    assert features(balanced)["x"] == balanced.row_ids.tolist()
    assert op.predict(task)[0].nrow == 15


@pytest.mark.parametrize(
    ("op", "encoded"),
    [
        (po("targetmutate", trafo=np.log10, inverter=lambda values: 10**values), [0, 1, 2]),
        (po("targettrafoscalerange", lower=-1, upper=2), [-1, 2, 32]),
    ],
)
def test_a_target_transformation_is_undone_in_predictions(op, encoded):
    task = tp.as_task_regr({"y": [1, 10, 100]}, "y")
    graph = ppl("targettrafo", po("nop"), op)
    graph.train(task.filter([0, 1]))
    [transformed] = graph.predict(task)
    assert_allclose(transformed.encode_target()[:, 0], encoded, atol=1e-12)
    prediction = transformed.prediction(torch.tensor(encoded).unsqueeze(1))
    assert_allclose(prediction.response, task.truth())
    assert prediction.score() == pytest.approx(0)


class Clip(tp.PipeOpColumnwise):
    default_id, kinds = "clip", ("numeric",)

    def _fit_column(self, name, column):
        return column.present().max()

    def _transform_column(self, name, column, learned):
        return {name: column.map(lambda values: values.clip(max=learned))}


def test_a_users_own_op():
    assert applied(Clip(), [1.0, 2.0], [0.0, 9.0]) == {"x": [0, 2]}


SELECTORS = [
    (tp.selector_all(), "pos neg zero text flag"),
    (tp.selector_none(), ""),
    (tp.selector_type("numeric"), "neg"),
    (tp.selector_type(["integer", "logical"]), "pos zero flag"),
    (tp.selector_grep("g$"), "neg flag"),
    (tp.selector_name(["text", "absent", "pos"]), "pos text"),
    (tp.selector_missing(), "neg text"),
    (tp.selector_non_missing(), "pos zero flag"),
    (tp.selector_cardinality_greater_than(2), "text"),
    (tp.selector_positive(), "pos"),
    (tp.selector_negative(), "neg"),
    (tp.selector_non_negative(), "pos zero"),
    (tp.selector_non_positive(), "neg zero"),
    (tp.selector_non_zero(), "pos neg"),
    (~tp.selector_missing(), "pos zero flag"),
    (tp.selector_missing() | "pos", "pos neg text"),
    (tp.selector_missing() & tp.selector_grep("x"), "text"),
    (tp.selector_missing() - ["text"], "neg"),
]


@pytest.mark.parametrize(("selector", "names"), SELECTORS, ids=repr)
def test_a_selector_chooses_in_training_in_the_tasks_order(selector, names):
    task = regr_task(pos=[1, 2, 3, 4], neg=[-1, -2, -3, NAN], zero=[0] * 4, text=[*ABC, None], flag=[True] * 4)
    op = po("select", selector=pickle.loads(pickle.dumps(selector)))
    assert op.train(task)[0].feature_names == names.split()
    assert op.predict(task.filter([0]))[0].feature_names == names.split()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: tp.selector_type("factors"), "Did you mean 'factor'"),
        (lambda: tp.selector_grep("price ("), "no regular expression"),
        (lambda: po("select", selector=3), "Expected a selector"),
        (lambda: po("select", selector=tp.selector_missing), r"selector_missing\(\)"),
        (lambda: po("sklearn", preprocessing.MinMaxScaler), "an object with fit_transform"),
        (lambda: po("sklearn", preprocessing.MinMaxScaler(), clipp=True), "Did you mean 'clip'"),
    ],
)
def test_faulty_arguments_are_refused_at_once(make, message):
    with pytest.raises(tp.ParamError, match=message):
        make()
