import importlib
import pickle
import sys

import numpy as np
import pandas as pd
import pytest
from sklearn.dummy import DummyRegressor

import torchpipes as tp
from tests.evaluation.support import CV, IRIS, small
from torchpipes import nn, to_tune
from torchpipes.evaluation import search
from torchpipes.learners import learner as training

ZEROS = tp.as_task_regr({"x": range(12), "y": [0.0] * 12}, "y")


def constant(token=None):
    """Its mean squared error on ZEROS is the square of its parameter."""
    return tp.as_learner(DummyRegressor(strategy="constant"), constant=token or to_tune(-1.0, 3.0))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn("dropout", p=to_tune(0, 2)), "p=2 is invalid"),
        (lambda: nn("dropout", p=to_tune([0.1, "a"])), "p='a' is invalid"),
        (lambda: nn("dropout", p=to_tune(0.5, 0.1)), "must be below"),
        (lambda: nn("dropout", p=to_tune(logscale=True)), "above 0"),
        (lambda: nn("linear", out_features=to_tune()), "needs two bounds"),
        (lambda: nn("linear", out_features=to_tune(1.5, 4)), "out_features=1.5 is invalid"),
        (lambda: nn("linear", out_features=to_tune(upper=4, internal=True)), "only epochs"),
        (lambda: to_tune([]), "one value at least"),
        (lambda: to_tune("a", "b"), "finite numbers"),
        (
            lambda: small(epochs=to_tune(1, 3)).train(IRIS),
            r"to_tune\(\) is in the place of 'torch_model_classif.epochs",
        ),
        (lambda: nn("dropout", p=to_tune()).shapes_out([(None, 2)]), "in the place of 'p'"),
        (lambda: constant().train(ZEROS), "in the place of 'constant'"),
        (lambda: tp.resample(ZEROS, constant(), CV), "in the place of 'constant'"),
        (lambda: tp.auto_tuner(small(), CV, n_evals=1), "nothing to tune"),
        (lambda: tp.auto_tuner(constant(), CV), "needs a budget"),
        (lambda: tp.tune(ZEROS, constant(), CV), "needs a budget"),
        (lambda: tp.tune(ZEROS, constant(), CV, n_evals=1, method="bayes"), "'random', 'grid' or 'tpe'"),
        (lambda: tp.tune(ZEROS, constant(), "holdout", n_evals=1, prune=True), "between splits"),
        (lambda: tp.tune(ZEROS, constant(), CV, lambda truth, response: 0, n_evals=1), "needs a direction"),
        (
            lambda: tp.tune(ZEROS, constant(), CV, tp.as_measure(lambda truth, response: 0, id="error"), n_evals=1),
            "column 'error'",
        ),
        (lambda: tp.tune(IRIS, small(epochs=to_tune(upper=3, internal=True)), CV, n_evals=1), "validate or patience"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises(tp.ParamError, match=message):
        call()


def test_without_optuna_the_message_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "optuna", None)
    monkeypatch.delitem(sys.modules, "torchpipes.evaluation.study")
    with pytest.raises(ImportError, match='the extra "tune"'):
        importlib.import_module("torchpipes.evaluation.study")


def test_a_grid_leaves_out_what_branches_and_blocks_do_not_use():
    block = nn("block", nn("dropout", p=to_tune(0, 1 / 2)), n_blocks=to_tune(upper=1))
    paths = tp.ppl("branch", {"wide": nn("linear", out_features=to_tune(2, 3)), "deep": block})
    tuned = tp.tune(IRIS, small(paths, epochs=0, branch__selection=to_tune()), "holdout", method="grid", resolution=3)
    names = ["branch.selection", "linear.out_features", "block.n_blocks", "block.dropout.p"]
    assert sorted(tuple(row.dropna()) for _, row in tuned.archive[names].iterrows()) == [
        ("deep", 0),
        *(("deep", 1, p) for p in (0, 0.25, 0.5)),
        ("wide", 2),
        ("wide", 3),
    ]
    assert tuned.learner.train(IRIS).is_trained
    assert [axes.get_xlabel() for axes in tuned.plot().axes] == ["candidate", *names]


def test_candidates_stack_and_score_as_in_resample():
    learner = small(opt__lr=to_tune(1e-3, 1e-1, logscale=True))
    tuned = tp.tune(IRIS, learner, CV, ["classif.acc", "classif.logloss"], n_evals=4, seed=1)
    assert tuned.archive["step"].str.match(r"stacked.*12").all()
    assert tuned.best_score == tuned.archive["classif.acc"].max()
    best = tuned.archive.loc[tuned.archive["classif.acc"].idxmax(), "classif.logloss"]
    assert tp.resample(IRIS, tuned.learner, CV, seed=1).aggregate("classif.logloss") == pytest.approx(best, rel=1e-3)


def test_impossible_shapes_never_train_and_a_diverging_candidate_is_recorded(monkeypatch):
    n_trained, run_jobs = [], training.run_jobs
    monkeypatch.setattr(training, "run_jobs", lambda jobs: n_trained.append(len(jobs)) or run_jobs(jobs))
    layers = [nn("linear", out_features=to_tune([3, 4])), nn("glu")]
    with pytest.warns(RuntimeWarning, match="1 of 4 candidates failed"):
        tuned = tp.tune(IRIS, small(*layers, opt__lr=to_tune([0.1, 1e30])), CV, method="grid", seed=1)
    archive = tuned.archive.sort_values(["linear.out_features", "torch_optimizer.lr"])
    assert archive["status"].tolist() == ["rejected", "rejected", "complete", "failed"]
    assert archive["classif.ce"].notna().tolist() == [False, False, True, False]
    assert archive["error"].iloc[0].startswith("ShapeError") and sum(n_trained) == 6
    with pytest.raises(tp.TrainingError, match=r"None of the 2 candidates.*ShapeError"):
        tp.tune(IRIS, small(nn("linear", out_features=to_tune([3, 5])), nn("glu")), CV, method="grid")


def test_early_stopping_finds_the_epochs():
    learner = small(epochs=to_tune(upper=12, internal=True), validate="test", patience=1, opt__lr=0.5)
    tuned = tp.tune(IRIS, learner, CV, n_evals=5, seed=1)
    fitted = tp.resample(IRIS, learner.clone(epochs=12), CV, seed=1, store_models=True).learners
    epochs = round(np.mean([one.model.best_epoch for one in fitted]))
    assert tuned.best_params == {"epochs": epochs} and len(tuned.archive) == 1
    assert tuned.learner.train(IRIS).history.shape == (epochs, 2)


def test_tpe_closes_in():
    tpe, random = (tp.tune(ZEROS, constant(), "holdout", method=one, n_evals=32, seed=1) for one in ("tpe", "random"))
    assert tpe.archive["regr.mse"][16:].mean() < random.archive["regr.mse"][16:].mean() / 2


def test_pruning_drops_the_worse_half():
    tuned = tp.tune(ZEROS, constant(to_tune(range(6))), CV, method="grid", prune=True)
    archive = tuned.archive.sort_values("constant")
    assert archive["status"].tolist() == ["complete"] * 3 + ["pruned"] * 3
    assert archive["n_splits"].tolist() == [3, 3, 3, 1, 1, 1]
    np.testing.assert_array_equal(archive["regr.mse"], [0, 1, 4, *[np.nan] * 3])


def test_a_time_budget_ends_the_search(monkeypatch):
    told, finish = [], search.Search._finish
    monkeypatch.setattr(search.Search, "_finish", lambda *args: told.append(finish(*args)))
    monkeypatch.setattr(search, "time", type("Clock", (), {"monotonic": lambda: len(told)}))  # a second a candidate
    assert len(tp.tune(ZEROS, constant(), "holdout", timeout=7).archive) == 7


def test_an_interrupted_search_continues_as_if_it_had_not_been(tmp_path, monkeypatch):
    def run(n_evals, **options):
        return tp.tune(ZEROS, constant(), "holdout", n_evals=n_evals, **options).archive.drop(columns="seconds")

    def finish_twice(*args):
        told.append(finish(*args))
        if len(told) == 2:
            raise KeyboardInterrupt

    wanted, path, told, finish = run(6, seed=0), tmp_path / "new" / "search.db", [], search.Search._finish
    monkeypatch.setattr(search.Search, "_finish", finish_twice)
    with pytest.raises(KeyboardInterrupt):
        run(4, storage=path)
    pd.testing.assert_frame_equal(run(6, storage=path), wanted)
    assert len(told) == 6
    with pytest.raises(tp.ParamError, match="differs in 'learner'"):
        tp.tune(ZEROS, constant(to_tune(0, 1)), "holdout", n_evals=7, storage=path)


def test_nested_resampling_tunes_on_the_training_rows_alone():
    task = tp.as_task_regr({"x": range(12), "y": [1] * 6 + [3] * 6}, "y")
    halves = tp.rsmp("custom", train_sets=[range(6), range(6, 12)], test_sets=[range(6, 12), range(6)])
    auto = tp.auto_tuner(constant(to_tune(0, 4)), "holdout", method="grid")
    result = tp.resample(task, pickle.loads(pickle.dumps(auto)), halves, store_models=True)
    assert [one.tuning_result.best_params for one in result.learners] == [{"constant": 1}, {"constant": 3}]
    assert result.aggregate() == 4


def test_a_bag_can_be_tuned():
    assert tp.tune(ZEROS, tp.bagging(constant(), 2), "holdout", method="grid").best_params == {"constant": 0}


def test_two_searches_share_a_storage(tmp_path, monkeypatch):
    def run():
        return tp.tune(ZEROS, constant(), "holdout", n_evals=5, batch_size=2, storage=tmp_path / "search.db").archive

    def let_another_overtake(*args):
        monkeypatch.undo()
        archives.append(run())
        search.Search._evaluate(*args)

    archives = []
    monkeypatch.setattr(search.Search, "_evaluate", let_another_overtake)
    archives.append(run())
    pd.testing.assert_frame_equal(*archives)
    assert archives[0]["constant"].nunique() == len(archives[0]) == 5
