"""What the ONNX graph feeds a network, without the slow conversion of one."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from sklearn.preprocessing import PowerTransformer

import torchpipes as tp
from tests.export.support import inputs_for, metadata_of, new_rows, session_of, table
from torchpipes import nn, po, ppl
from torchpipes.export.onnx import expressions
from torchpipes.export.onnx.features import Features
from torchpipes.export.onnx.model import _metadata
from torchpipes.export.onnx.writer import Writer

TASK = tp.as_task_regr(table(), "y")
BOTH_KINDS = [po("torch_ingress_num"), po("torch_ingress_categ") >> nn("tokenizer_categ", d_token=1) >> nn("flatten")]
CASES = {
    "robustify": ppl("robustify"),
    "calendar": po("datefeatures", parts=["year", "month", "day_of_month", "minute"], cyclic=False, extrapolate=True),
    "waves": po("datefeatures", parts=["month", "day_of_week", "second"], extrapolate=True),
    "scale": po("scale", robust=True),
    "scaleiqr": po("scaleiqr"),
    "scalequantile": po("scalequantile", n_quantiles=21),
    "uniform": po("imputemean") >> po("scalequantile", distribution="uniform"),
    "imputemode": po("imputemode"),
    "imputeoor": po("imputeoor") >> po("collapsefactors", min_count=5),
    "imputeconstant": po("imputeconstant", constant="none", check_levels=False) >> po("encode", method="poly"),
    "imputesample": po("imputesample") >> po("encode", method="helmert"),
    "imputehist": po("imputehist"),
    "missind": [po("nop"), po("missind", which="all")] >> po("featureunion", ["a", "b"]),
    "pca": po("imputemedian") >> po("scale") >> po("encode") >> po("pca", rank=3, scale=True) >> po("scale"),
    "select": po("select", selector=['kind "a"', "flag"]),
    "branch": ppl("branch", {"other": po("scale"), "unused": po("pca")}),
}


def trained(preprocessing, task=TASK):
    complete = po("datefeatures", id="dates", parts=["time"]) >> po("imputemedian", id="fill")
    graph = preprocessing >> complete >> BOTH_KINDS >> nn("merge_cat") >> nn("head")
    return tp.as_learner(graph >> po("torch_model_regr"), epochs=0, seed=1).train(task)


def exported(learner):
    writer = Writer()
    features = Features([learner], writer)
    outputs = {}
    for id, taken in features.prepared(learner).inputs.items():
        writer.node("Identity", features.matrix(taken), name=id)
        outputs[id] = (np.float32 if taken.dtype.is_floating_point else np.int64, [len(taken.columns)])
    return writer.model(features.ports, outputs, _metadata(features))


def assert_same_inputs(learner, frame):
    session = session_of(exported(learner).SerializeToString())
    graph, schema = learner.graph_model, learner.state.schema
    [task] = graph.flow(schema.conform(frame), lambda op, items: items if "model" in op.id else op.predict(items))
    for id, found in zip(task.inputs, session.run(list(task.inputs), inputs_for(session, frame)), strict=True):
        np.testing.assert_allclose(found, task.inputs[id].read(0, len(frame)), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("name", CASES)
def test_built_in_preprocessing(name):
    assert_same_inputs(trained(CASES[name]), new_rows())


def test_the_calling_code_reads_other_spellings_as_python_does():
    columns = {
        "text": (["new york", "z\u00fcrich", "3+", "2"], [" New  York", "zu\u0308rich ", " ", 2.0]),
        "declared": (pd.Categorical(["a", "A", "", "b"]), ["A", " a", "", "B "]),
        "rate": (pd.Categorical([0.1, 0.7, 1 / 3, 2]), np.float32([0.7, 0.1, 1 / 3, 2.5])),
        "band": (pd.cut([1, 2, 8, 9], [0, 5, 10]), pd.cut([9, 1, 20, 1], [0, 5, 10])),
        "flag": ([True, False] * 2, ["TRUE ", "false", "", 1]),
        "when": (pd.date_range("2024", periods=4, tz="Asia/Tokyo"), ["2024-01-02T03:00Z", "2024-01-03", None, None]),
        "wait": (pd.to_timedelta([1, 2, 3, 4], "h"), pd.to_timedelta([1, 2, None, 4], "min")),
        "no numbers": ([np.nan] * 4, [1, 2, 3, 4]),
        "no labels": ([None] * 4, list("abcd")),
    }
    old, new = (pd.DataFrame({name: pair[at] for name, pair in columns.items()}) for at in (0, 1))
    preprocessing = [po("nop"), po("missind", which="all")] >> po("featureunion")
    assert_same_inputs(
        trained(preprocessing, tp.as_task_regr(old.assign(missing_text=1), np.arange(4))), new.assign(missing_text=5)
    )


def test_every_preprocessing_op_has_a_case():
    ops = {key for key, kind in tp.mlr_pipeops._builtins.items() if "pipeops.preprocessing." in kind.__module__}
    covered = {op.default_id for case in CASES.values() for op in tp.as_graph(case).pipeops.values()}
    assert ops - covered == {"classbalancing", "sklearn", "targetmutate", "targettrafoscalerange"}


def test_the_metadata_list_only_the_levels_that_the_model_tells_apart():
    about = metadata_of(session_of(exported(trained(po("collapsefactors", min_count=5))).SerializeToString()))
    assert about == {
        "numbers": ["skewed", "stamp", "count", "when", "constant"],
        "codes": [
            {"name": 'kind "a"', "levels": ["x", "y", "z"], "declared": False},
            {"name": "flag", "levels": [False, True], "declared": False},
            {"name": "grade", "levels": [30, 10], "declared": True},
        ],
        "dates": {"when": "Asia/Tokyo"},
        "targets": ["y"],
    }


def test_every_code_outside_the_list_is_a_new_level():
    session = session_of(exported(trained(po("collapsefactors", min_count=5))).SerializeToString())
    inputs = inputs_for(session, new_rows().head(5))
    inputs["codes"][:, 0] = [3, 10**15, -2, -1, 0]
    [codes] = session.run(["torch_ingress_categ"], inputs)
    assert len(set(codes[:3, 0])) == 1 and len(set(codes[:, 0])) == 3


def test_the_graph_does_not_grow_with_the_columns():
    def n_nodes(width):
        task = tp.as_task_regr(np.random.default_rng(0).normal(size=(20, width)), np.arange(20))
        return len(exported(trained(po("scalequantile") >> po("scale"), task)).graph.node)

    assert n_nodes(40) == n_nodes(2)


def own_op(step, kinds=("numeric",)):
    class Own(tp.PipeOpColumnwise):
        default_id = "own"

        def _transform_column(self, name, column, learned):
            return {name: column.map(step)}

    Own.kinds = kinds
    return Own()


def in_place(values):
    result = values.copy()
    np.multiply(result, 3, out=result)
    result -= 1
    return result


OWN_STEPS = [
    lambda x: np.clip(x, 0.5, 2).round(1) + np.round(x.clip(max=1)),
    lambda x: np.where((x > 1) | (x <= 0.2), x, -x) + (x != 2.5) + np.isinf(x).astype(float),
    lambda x: x.astype(np.float64) > 1,
    lambda x: np.interp(x, [0, 1, 1, 3], [5, 2, 0, 1]),
    partial(np.clip, a_min=0.5, a_max=None),
    in_place,
]


@pytest.mark.parametrize("step", OWN_STEPS)
def test_your_own_numpy_steps_go_inside(step):
    assert_same_inputs(trained(own_op(step)), new_rows())


@pytest.mark.parametrize("name", [*expressions._ARITHMETIC, *expressions._TESTS, *expressions._COMPOSED])
def test_a_ufunc_equals_numpys_in_double_precision(name):
    ufunc, values = getattr(np, name), np.array([[-7.5], [-1], [0], [0.3], [1.5], [2.5], [40], [np.nan]])

    def step(x):
        return ufunc(x, *[1.5] * (ufunc.nin - 1))

    writer = Writer()
    result = writer.side_by_side([expressions.follow([step], expressions.Expression("matrix", source="x"))])
    writer.node("Identity", result, name="y")
    model = writer.model({"x": (float, [1])}, {"y": (float, [1])}, {})
    assert "Cos" not in [node.op_type for node in model.graph.node]  # older runtimes lack it for doubles
    session = session_of(model.SerializeToString())
    np.testing.assert_allclose(session.run(None, {"x": values})[0], expressions.run([step], values), 1e-13, 1e-15)


class Replacing(tp.PipeOpPreprocess):
    def _transform(self, task, learned):
        return {"zero": tp.Column("numeric", np.zeros(task.nrow))}


@pytest.mark.parametrize(
    ("op", "message"),
    [
        (po("sklearn", PowerTransformer(), affect_columns="skewed"), "sklearn.* reads whole columns"),
        (Replacing(affect_columns="count"), "makes 'zero' without column.map"),
        (own_op(np.arctan), "feature 'skewed' cannot go inside an ONNX model: numpy.arctan"),
        (own_op(np.nan_to_num), "numpy.nan_to_num has no counterpart"),
        (own_op(np.asarray), "needs a real array"),
        (own_op(lambda x: x - x.mean()), "an array's mean"),
        (own_op(lambda x: x.astype(np.float32)), "a cast to float32"),
        (own_op(lambda x: (x > 1) + (x > 2)), "numpy.add of booleans"),
        (own_op(partial(np.multiply, 2), ["factor"]), 'levels only that op knows.*po\\("collapsefactors"\\)'),
    ],
)
def test_what_cannot_go_inside_is_refused(op, message, tmp_path):
    with pytest.raises(tp.ExportError, match=message):
        tp.export_onnx(trained(op), tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


def test_your_own_op_may_take_categories_whose_levels_are_listed():
    own = own_op(partial(np.multiply, 2), ["factor", "logical"])
    assert_same_inputs(trained(po("collapsefactors") >> own), new_rows())
