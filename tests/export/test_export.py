import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import Ridge

import torchpipes as tp
from tests.export.support import inputs_for, metadata_of, new_rows, session_of, table
from tests.learners.cases import SMALL
from tests.learners.support import with_known
from torchpipes import lrn, nn, po, ppl, tsk

FRAME = table()
REGRESSION = tp.as_task_regr(FRAME.assign(y=1e6 + 1000 * FRAME["y"]), "y")
THREE_CLASSES = tp.as_task_classif(FRAME.assign(y=pd.qcut(FRAME["y"], 3, ["low", "mid", "high"])), "y")
LINEAR = ppl("robustify") >> po("torch_ingress_num") >> nn("head")
NOT_TABULAR = ("torchpipes.learners.presets.module", "torchpipes.learners.presets.vision")
PRESETS = sorted(
    {key.partition(".")[2] for key, kind in tp.mlr_learners._builtins.items() if kind.__module__ not in NOT_TABULAR}
)


@pytest.fixture
def export(tmp_path):
    def checked(learner, frame=None):
        """The session, which has predicted as the learner does for many rows and for one."""
        frame = new_rows() if frame is None else frame
        tp.export_onnx(learner, tmp_path / "model.onnx")
        session = session_of(tmp_path / "model.onnx")
        for rows in (frame, frame.head(1)):
            expected, (response, *prob) = learner.predict_newdata(rows), session.run(None, inputs_for(session, rows))
            spread = 1 if prob else learner.predict_newdata(frame).values.std() or 1
            np.testing.assert_allclose(prob[0] if prob else response, expected.values, rtol=0, atol=1e-4 * spread)
            if prob:
                classes = metadata_of(session).get("classes", [False, True])
                assert np.array(classes)[response].tolist() == expected.response.to_numpy().tolist()
        return session

    return checked


@pytest.mark.parametrize("name", PRESETS)
def test_every_tabular_preset(name, export, caplog):
    # A conversion takes a second or more, so the presets take turns at the two kinds of task.
    task = REGRESSION if PRESETS.index(name) % 2 else THREE_CLASSES
    learner = with_known(lrn(f"{task.task_type}.{name}", seed=1), SMALL)
    export(learner.train(task))
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


def test_a_tuned_bag_with_a_threshold_and_the_first_class_positive(export):
    task = tp.as_task_classif(FRAME.assign(y=FRAME["y"] > 1), "y", positive=False)
    member = tp.as_learner(LINEAR >> po("torch_model_classif"), epochs=1, threshold=0.4, opt__lr=tp.to_tune([0.01]))
    learner = tp.auto_tuner(tp.bagging(member, folds=2), "holdout", n_evals=1, seed=1).train(task)
    assert learner.predict_newdata(new_rows()).prob[False].between(0.4, 0.5).any()
    assert metadata_of(export(learner))["classes"] == [False, True]


def test_several_tiny_targets_through_two_transformations(export, tmp_path):
    frame = FRAME.assign(y=1e-10 * np.exp(FRAME["y"]), z=1e-12 * (1 + FRAME["count"]))
    graph = po("targetmutate", trafo=np.sqrt, inverter=np.square) >> po("targettrafoscalerange", upper=1e-9) >> LINEAR
    export(tp.as_learner(graph >> po("torch_model_regr"), epochs=1, seed=1).train(tp.as_task_regr(frame, ["y", "z"])))
    assert str(tp.__path__[0]).encode() not in (tmp_path / "model.onnx").read_bytes()


def test_several_labels_and_rows_that_python_refuses(export):
    frame = pd.DataFrame({"x": np.linspace(-2, 2, 20)}).eval("a = x > 0").eval("b = x > 1")
    signs = po("torch_ingress_num") >> nn("fn", lambda x: (x > 0).float())
    no_categories = po("torch_ingress_categ") >> nn("tokenizer_categ", d_token=2) >> nn("flatten")
    graph = [signs, no_categories] >> nn("merge_cat") >> nn("head") >> nn("sigmoid")
    learner = tp.as_learner(graph >> po("torch_model_classif"), loss=torch.nn.BCELoss(), epochs=1, seed=1)
    session = export(learner.train(tp.as_task_multilabel(frame, ["a", "b"])), frame)
    response, prob = session.run(None, {"numbers": np.array([[np.nan], [np.inf], [1e300], [1.0]])})
    assert np.isnan(prob).all(axis=1).tolist() == (response == -1).all(axis=1).tolist() == [True, True, True, False]


def test_the_program_takes_any_batch_and_leaves_the_learner_alone(tmp_path):
    inputs = [po("torch_ingress_num"), po("torch_ingress_categ") >> nn("tokenizer_categ", d_token=2) >> nn("flatten")]
    graph = po("imputemedian") >> po("scale") >> inputs >> nn("merge_cat") >> nn("batch_norm1d") >> nn("head")
    learner = tp.as_learner(graph >> po("torch_model_classif"), epochs=1).train(tsk("penguins"))
    learner.network.train()
    network = tp.export_program(learner).module()
    assert learner.network.training
    for n_rows in (1, 7):
        batch = torch.randn(n_rows, 5), torch.ones(n_rows, 2, dtype=torch.int64)
        torch.testing.assert_close(network(*batch), learner.network.eval()(*batch))


def iris_learner(*ops):
    graph = tp.chain_graphs([po("torch_ingress_num"), *ops, nn("head"), po("torch_model_classif")])
    return tp.as_learner(graph, epochs=0).train(tsk("iris"))


@pytest.mark.parametrize("function", [lambda x: x if x.sum() > 0 else -x, lambda x: x.reshape(len(x), 4)])
def test_a_layer_that_cannot_be_traced_for_any_batch_is_refused(function):
    with pytest.raises(tp.ExportError, match="must not branch on values"):
        tp.export_program(iris_learner(nn("fn", function)))


def test_a_layer_that_onnx_lacks_is_named(tmp_path):
    with pytest.raises(tp.ExportError, match=r"no counterpart in ONNX.*digamma"):
        tp.export_onnx(iris_learner(nn("fn", lambda x: x.digamma())), tmp_path / "model.onnx")


def test_other_things_than_trained_networks_are_refused(tmp_path):
    path = tmp_path / "model.onnx"
    with pytest.raises(tp.TrainingError, match="not trained"):
        tp.export_onnx(tp.bagging("regr.mlp"), path)
    with pytest.raises(tp.ExportError, match="Ridge is not made of networks"):
        tp.export_onnx(tp.as_learner(Ridge()).train(REGRESSION), path)
    with pytest.raises(tp.ExportError, match="Expected a trained learner"):
        tp.export_onnx(torch.nn.Linear(1, 1), path)
    with pytest.raises(tp.ExportError, match="a folder that exists"):
        tp.export_onnx(iris_learner(), path / "model.onnx")
    with pytest.raises(tp.ExportError, match="not one network"):
        tp.export_program(tp.bagging("regr.mlp", 2, epochs=0).train(REGRESSION))


def test_of_a_learner_on_lazy_tensors_only_the_network_is_exported(tmp_path):
    task = tp.as_task_regr(pd.DataFrame({"x": tp.as_lazy_tensor(torch.randn(8, 2, 3)), "y": range(8)}), "y")
    graph = po("torch_ingress_ltnsr") >> nn("flatten") >> nn("head") >> po("torch_model_regr")
    learner, batch = tp.as_learner(graph, epochs=0).train(task), torch.randn(5, 2, 3)
    torch.testing.assert_close(tp.export_program(learner).module()(batch), learner.network(batch))
    with pytest.raises(tp.ExportError, match=r"'x' are not numbers.*export_program"):
        tp.export_onnx(learner, tmp_path / "model.onnx")


def test_an_einsum_of_three_operands_keeps_the_batch_dynamic():
    learner = iris_learner([po("nop")] * 3, nn("einsum", equation="bi,bi,bj->bj"))
    batch = torch.randn(5, 4)
    torch.testing.assert_close(tp.export_program(learner).module()(batch), learner.network(batch))
