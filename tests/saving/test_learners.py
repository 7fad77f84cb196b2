import copy
import datetime
import decimal
import pickle
import sys
from functools import partial

import joblib
import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.ensemble import HistGradientBoostingRegressor, RandomForestClassifier, StackingClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score
from sklearn.model_selection import GridSearchCV
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline

import torchpipes as tp
from tests.data.cases import graph_learner, two_inputs
from tests.saving.support import (
    FRAME,
    NEW,
    QUICK,
    TASKS,
    assert_same_predictions,
    assert_survives,
    manifest_of,
    reloaded,
    replace_in,
)
from tests.support import run_code
from torchpipes import lrn, nn, po, ppl, t_clbk, t_loss, t_opt

START = ppl("robustify") >> po("torch_ingress_num")


def mlp(**values):
    return lrn("classif.mlp", **{"neurons": 4, **QUICK, **values})


def tuned():
    return tp.auto_tuner(mlp(p=tp.to_tune(0, 0.5), neurons=tp.to_tune([3, (4, 2)])), "holdout", n_evals=2, seed=1)


def with_branches():
    residual = [po("nop"), nn("linear", out_features=4) >> nn("batch_norm1d")] >> nn("merge_sum")
    nested = nn("block", nn("block", residual, n_blocks=2) >> nn("fn", torch.tanh), n_blocks=2)
    before = ppl("branch", {"raw": None, "pca": po("pca", rank=3)}, "first_")
    after = ppl("branch", {"deep": nested, "unused": nn("linear")})
    graph = ppl("robustify") >> before >> po("torch_ingress_num") >> nn("linear", out_features=4) >> after
    return tp.as_learner(graph >> nn("head") >> po("torch_model_classif"), first_branch__selection="pca", **QUICK)


def with_torchs_own():
    thaw = [{"weights": tp.select_grep("lin"), "batch": 2}]
    return mlp(
        activation=torch.nn.PReLU,
        loss=torch.nn.CrossEntropyLoss(weight=torch.tensor([1.0, 2.0, 5.0])),
        optimizer=tp.as_torch_optimizer(torch.optim.NAdam, lr=0.1),
        callbacks=[
            tp.as_lr_scheduler(torch.optim.lr_scheduler.StepLR, step_on_epoch=False, step_size=1),
            t_clbk("unfreeze", starting_weights=tp.select_invert("linear"), unfreeze=thaw),
        ],
        validate=0.3,
        measures_valid=[partial(f1_score, average="macro"), "classif.ce"],
    )


def with_given_modules():
    given = torch.nn.Sequential(
        torch.nn.Linear(4, 3, bias=False), torch.nn.BatchNorm1d(3, eps=0.1), torch.nn.LazyLinear(2)
    )
    body = nn("module", torch.nn.LazyLinear, out_features=4) >> nn("module", given)
    return tp.as_learner(START >> body >> nn("head") >> po("torch_model_classif"), **QUICK)


LEARNERS = {
    "two inputs": lambda: graph_learner("classif", **QUICK),
    "branches and blocks": with_branches,
    "torch's own parts": with_torchs_own,
    "given modules": with_given_modules,
    "weighted loss": lambda: mlp(
        loss=t_loss("cross_entropy", class_weight={2: 5}), optimizer=t_opt("sgd", lr=0.1), callbacks="history"
    ),
    "lazy module": lambda: lrn("classif.module", torch.nn.Sequential(torch.nn.LazyLinear(3)), **QUICK),
    "bag": lambda: tp.bagging(mlp(), folds=2),
    "tuned": tuned,
    "forest": lambda: tp.as_learner(RandomForestClassifier(2), max_depth=3, seed=1),
    "stack": lambda: tp.as_learner(
        StackingClassifier([("bayes", GridSearchCV(GaussianNB(), {}, scoring="accuracy", cv=2))], cv=2), seed=1
    ),
    "pipeline": lambda: tp.as_learner(
        make_pipeline(SimpleImputer(), LogisticRegression()), preprocess=po("select", selector=["rooms"]), seed=1
    ),
}


PICKLED = ["branches and blocks", "bag", "tuned", "forest"]


@pytest.mark.parametrize("name", [name for name in LEARNERS if name not in PICKLED])
def test_a_learner_predicts_and_trains_the_same_after_loading(name, tmp_path):
    assert_survives(LEARNERS[name](), tmp_path)


@pytest.mark.parametrize("name", PICKLED)
def test_a_learner_survives_pickle_joblib_and_deepcopy_too(name, tmp_path):
    loaded = assert_survives(learner := LEARNERS[name](), tmp_path)
    joblib.dump(learner, tmp_path / "model.joblib")
    assert_same_predictions(learner, joblib.load(tmp_path / "model.joblib"))
    for one in (learner, loaded):
        assert_same_predictions(learner, pickle.loads(pickle.dumps(copy.deepcopy(one))))


def test_a_fresh_process_predicts_the_same_without_importing_scikit_learn(tmp_path, capsys):
    learner = graph_learner("classif", loss=t_loss("cross_entropy", class_weight="balanced"), progress=True, **QUICK)
    tp.save(learner.train(TASKS["classif"]), tmp_path / "model.zip")
    NEW.to_pickle(tmp_path / "new.pkl")
    script = (
        "import os, sys, numpy, pandas, torchpipes; folder = sys.argv[1]\n"
        "prediction = torchpipes.load(folder + '/model.zip').predict_newdata(pandas.read_pickle(folder + '/new.pkl'))\n"
        "numpy.save(folder + '/prob.npy', prediction.values); assert 'sklearn' not in sys.modules\n"
        "os._exit(0)"  # spares the time of unloading torch
    )
    run_code(script, tmp_path)
    np.testing.assert_array_equal(np.load(tmp_path / "prob.npy"), learner.predict_newdata(NEW).values)


def test_what_is_known_of_the_training_stays(tmp_path):
    learner = mlp(epochs=3, validate=0.3, measures_valid="classif.acc", callbacks=t_clbk("lr_one_cycle", max_lr=0.1))
    loaded = reloaded(learner.train(TASKS["classif"]), tmp_path)
    pd.testing.assert_frame_equal(loaded.history, learner.history, check_exact=True)
    assert loaded.internal_valid_scores == learner.internal_valid_scores
    assert loaded.internal_tuned_values == learner.internal_tuned_values
    assert loaded.model.callbacks == learner.model.callbacks
    assert str(loaded.network) == str(learner.network) and not loaded.network.training
    assert loaded.graph_model.state["head"] == learner.graph_model.state["head"]


def test_a_tuned_learner_keeps_its_search(tmp_path):
    learner = tuned().train(TASKS["classif"])
    result = reloaded(learner, tmp_path).tuning_result
    pd.testing.assert_frame_equal(result.archive, learner.tuning_result.archive, check_exact=True)
    assert repr(result) == repr(learner.tuning_result)


def test_an_untrained_graph_keeps_its_structure_and_composes_as_before(tmp_path):
    selector = ~tp.selector_type("date") & (tp.selector_grep("^a") | ["rooms"])
    graph = po("scale", affect_columns=selector) >> two_inputs() >> nn("relu") >> nn("relu")
    graph.param_set["tokenizer_categ.d_token"] = tp.to_tune(2, 8, logscale=True)
    loaded = reloaded(graph, tmp_path)
    assert (loaded.edges, dict(loaded.param_set.values)) == (graph.edges, dict(graph.param_set.values))
    assert not loaded.is_trained
    assert (nn("relu") >> [loaded.pipeops["relu_1"]]).ids() == ["relu", "relu_1"]
    assert (loaded >> nn("relu")).ids() == (graph >> nn("relu")).ids()
    chain = nn("relu") >> nn("relu")
    assert (chain >> reloaded(chain, tmp_path)).ids() == (chain >> chain).ids()


def test_edits_to_a_learners_graph_are_saved(tmp_path):
    learner = graph_learner("classif", **QUICK)
    learner.graph.insert_before("head", nn("tanh"))
    learner.train(TASKS["classif"]).configure({"tokenizer_categ.d_token": 5})
    loaded = reloaded(learner, tmp_path)
    assert repr(loaded.graph) == repr(learner.graph)
    assert_same_predictions(learner, loaded)


def test_blocks_nest_as_deep_in_a_file_as_in_a_graph(tmp_path):
    op = nn("linear", out_features=2)
    for _ in range(32):
        op = nn("block", op, n_blocks=1)
    learner = tp.as_learner(START >> op >> nn("head") >> po("torch_model_classif"), **QUICK).train(TASKS["classif"])
    assert_same_predictions(learner, reloaded(learner, tmp_path))


def test_a_file_is_right_after_the_defaults_have_changed(tmp_path):
    learner = mlp(activation="leaky_relu", activation_args={"negative_slope": 0.5}).train(TASKS["classif"])
    tp.save(learner, path := tmp_path / "model.zip")
    # As an earlier release with other defaults would have written it.
    replace_in(
        path,
        '{"map": {"negative_slope": 0.5}}, "defaults": {"map": {}}',
        '{"map": {}}, "defaults": {"map": {"negative_slope": 0.5}}',
    )
    replace_in(path, '"n_layers": null, "p": 0.1', '"n_layers": 3, "p": 0.1, "gone": 1')
    replace_in(path, '"device": "auto"', '"device": "cuda:0"')  # and as if that had been its device
    loaded = tp.load(path)
    assert_same_predictions(learner, loaded)
    assert loaded.param_set["n_layers"] == 3


def test_a_preset_trains_as_it_did_after_its_optimizer_and_callbacks_have_changed(tmp_path, monkeypatch):
    learner = lrn("regr.realmlp", neurons=4, n_layers=1, opt__lr_factors={"*.bias": 3.0}, **QUICK)
    tp.save(learner, tmp_path / "model.zip")
    expected = learner.train(TASKS["regr"]).predict_newdata(NEW).values
    later = {
        "default_optimizer": "sgd",
        "default_callbacks": ("lr_step",),
        "training_defaults": {"opt.momentum": 0.9, "cb.lr_step.step_size": 2},
        "default_search_space": {"opt.momentum": tp.to_tune(0, 1)},
    }
    for name, value in later.items():
        monkeypatch.setattr(type(learner), name, value)
    loaded = reloaded(tp.load(tmp_path / "model.zip"), tmp_path)
    np.testing.assert_array_equal(loaded.train(TASKS["regr"]).predict_newdata(NEW).values, expected)
    assert "opt.lr" in loaded.search_space() and dict(loaded.param_set.values) == dict(learner.param_set.values)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such modes")
def test_a_private_file_stays_private_when_it_is_saved_again(tmp_path):
    (path := tmp_path / "model.zip").touch(mode=0o600)
    tp.save(po("scale"), path)
    assert path.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    "transform", [po("targetmutate", trafo=np.log1p, inverter=np.expm1), po("targettrafoscalerange")]
)
def test_predictions_come_back_in_the_targets_units(transform, tmp_path):
    learner = tp.as_learner(transform >> START >> nn("head") >> po("torch_model_regr"), **QUICK)
    assert_survives(learner, tmp_path, TASKS["regr"])


def test_boosted_trees_with_row_weights_survive(tmp_path):
    learner = tp.as_learner(HistGradientBoostingRegressor(max_iter=2, min_samples_leaf=2), seed=1)
    assert_survives(learner, tmp_path, tp.as_task_regr(FRAME, "y", weights="visits"))


@pytest.mark.parametrize(
    "task",
    [
        tp.as_task_classif(FRAME.assign(y=FRAME["y"].map({0: "no", 1: "yes", 2: "no"})), "y", positive="no"),
        tp.as_task_multilabel(FRAME.assign(y=FRAME["y"] > 0), ["y", "member"]),
        tp.as_task_classif(FRAME.assign(y=FRAME["y"] / 2, z=1 - FRAME["y"] / 2), ["y", "z"]),
    ],
    ids=["positive class", "multilabel", "probabilities"],
)
def test_each_kind_of_target_survives(task, tmp_path):
    assert_survives(mlp(threshold=0.45), tmp_path, task)


DAYS = pd.date_range("2024-03-30", periods=3, tz="Europe/Berlin")
LABELS = {
    "ordered": pd.Categorical(["lo", "hi", "mid"], ["lo", "mid", "hi", "unused"], ordered=True),
    "intervals": pd.cut([0.5, 1.5, 2.5], [0, 1, 2, np.inf]),
    "int8": np.array([3, -1, 7], np.int8),
    "nullable": pd.array([1, 2, 2**60 + 1], "Int64"),
    "arrow": pd.Series(["a", "b", "c"]).convert_dtypes(dtype_backend="pyarrow"),
    "booleans": [True, False, True],
    "odd text": ["a/b", '"; import os', "\N{SNOWMAN}\n."],
    "moments": pd.Categorical(DAYS.tolist()),
    "days": pd.Categorical(DAYS.date),
    "periods": pd.Categorical(pd.period_range("2024-01", periods=3, freq="M")),
    "durations": pd.Categorical(pd.to_timedelta([1, -2, 3], "h")),
    "mixed": pd.Categorical([decimal.Decimal("0.1"), b"x", datetime.time(3)]),
}


@pytest.mark.parametrize("name", LABELS)
def test_labels_of_any_type_come_back_as_classes_and_as_levels(name, tmp_path):
    labels = pd.Series(LABELS[name]).iloc[[0, 1, 2] * 2].reset_index(drop=True)
    frame = pd.DataFrame({"x": labels.astype("category"), "y": labels})
    learner = mlp().train(tp.as_task_classif(frame, "y"))
    assert_same_predictions(learner, reloaded(learner, tmp_path), frame)


@pytest.mark.parametrize("zone", ["Asia/Tokyo", "UTC", datetime.timezone(datetime.timedelta(hours=-3.5))])
def test_dates_are_read_on_the_clock_of_the_training_data(zone, tmp_path):
    frame = FRAME.assign(day=(FRAME["day"] + pd.to_timedelta(FRAME["visits"], "h")).dt.tz_localize(zone))
    learner = mlp().train(tp.as_task_classif(frame, "y"))
    assert_same_predictions(learner, reloaded(learner, tmp_path), frame.assign(day=frame["day"].dt.tz_convert("EST")))


def test_a_file_holds_no_rows(tmp_path):
    def saved(n_rows):
        rng = np.random.default_rng(0)
        gaps = np.where(rng.random(n_rows) < 0.1, np.nan, rng.random(n_rows))
        frame = pd.DataFrame({"id": [f"id-{n}" for n in range(n_rows)], "x": gaps, "y": np.arange(n_rows) % 2})
        task = tp.as_task_classif(frame, "y")
        graph = po("imputesample") >> START >> nn("head") >> po("torch_model_classif")
        bag = tp.bagging(tp.as_learner(graph, validate=task.filter(range(n_rows // 2)), batch_size=n_rows, **QUICK), 2)
        tp.save(bag.train(task, range(n_rows // 2, n_rows)), tmp_path / "bag.zip")
        assert manifest_of(tmp_path / "bag.zip").count('"id-') <= 2  # the value that each member fills in
        return (tmp_path / "bag.zip").stat().st_size

    assert saved(10_000) == pytest.approx(saved(1_000), abs=60)  # numbers have more or fewer digits
    loaded = tp.load(tmp_path / "bag.zip")
    with pytest.raises(tp.TrainingError, match="holds no rows"):
        loaded.oof_prediction  # noqa: B018
    with pytest.raises(tp.ParamError, match="validate has no rows"):
        loaded.members[0].train(TASKS["classif"])


def test_saving_a_loaded_learner_gives_the_same_bytes(tmp_path):
    tp.save(reloaded(mlp(neurons=range(2, 4)).train(TASKS["classif"]), tmp_path), tmp_path / "again.zip")
    tp.save(tp.load(tmp_path / "again.zip"), tmp_path / "model.zip")
    assert (tmp_path / "again.zip").read_bytes() == (tmp_path / "model.zip").read_bytes()


def test_saving_and_loading_leave_the_random_state_and_the_model_alone(tmp_path):
    learner = with_given_modules().train(TASKS["classif"])
    weights, state = copy.deepcopy(learner.network.state_dict()), torch.get_rng_state()
    reloaded(learner, tmp_path)
    assert torch.equal(torch.get_rng_state(), state)
    torch.testing.assert_close(learner.network.state_dict(), weights, rtol=0, atol=0)
