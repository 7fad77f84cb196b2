import shutil
import sys
from pathlib import Path

import optuna
import pytest
from optuna.trial import TrialState, create_trial
from sklearn.dummy import DummyRegressor

import torchpipes as tp
from tests.evaluation.stored_search import version_1_search, version_1_search_of_a_table
from torchpipes.evaluation.search import Search

ZEROS = tp.as_task_regr({"x": range(12), "y": [0.0] * 12}, "y")


def search(storage, n_evals, levels=None, **options):
    """A candidate's score is the square of its parameter."""
    token = tp.to_tune(levels) if levels else tp.to_tune(1.0, 3.0)
    learner = tp.as_learner(DummyRegressor(strategy="constant"), constant=token)
    return tp.tune(ZEROS, learner, "holdout", n_evals=n_evals, storage=storage, **options)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "search.db"


@pytest.fixture
def other_tool(path):
    database = optuna.storages.RDBStorage(f"sqlite:///{path}")
    yield lambda: optuna.load_study(study_name="torchpipes", storage=database)
    database.remove_session()
    database.engine.dispose()


def test_a_version_1_storage_continues_and_learns_the_closure(path):
    shutil.copy(Path(__file__).with_name("search_v1.db"), path)
    with pytest.warns(UserWarning, match="knows 'learner' only by a checksum"):  # of Python 3.11's bytecode
        scores = version_1_search(path, 3).archive["regr.mae"].tolist()
    assert len(scores) == 3 and scores[:2] == [1.8095720819792032, 2.0693832874610125]
    with pytest.raises(tp.ParamError, match="differs in 'learner'"):
        version_1_search(path, 3, width=4)
    with pytest.raises(tp.ParamError, match=r"fn\.factor was 2, not 5"):
        version_1_search(path, 3, factor=5)


def test_a_version_1_storage_of_robustify_continues_and_refuses_another_learner(path):
    shutil.copy(Path(__file__).with_name("search_v1_robustify.db"), path)
    with pytest.raises(tp.ParamError, match="differs in 'learner'"):
        version_1_search_of_a_table(path, 3, epochs=2)
    assert len(version_1_search_of_a_table(path, 3).archive) == 3


def test_a_storage_knows_what_a_function_reads_and_forgets_what_it_changes(path):
    options = {"power": 1, "calls": 0}

    def powered(truth, response):
        options["calls"] += 1
        return float(abs(truth - response).mean() ** options["power"])

    measure = tp.as_measure(powered, minimize=True)
    search(path, 1, measures=measure)
    assert len(search(path, 2, measures=measure).archive) == 2
    options["power"] = 2
    with pytest.raises(tp.ParamError, match=r"differs in 'measures'.*\['power'\] was 1, not 2"):
        search(path, 2, measures=measure)


def test_no_character_of_a_path_is_interpreted(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name = "top%20{1} #a=b" + "?" * (sys.platform != "win32")
    search(f"{name}/{name}.db", 1)
    assert [one.relative_to(tmp_path).parts for one in sorted(tmp_path.rglob("*"))] == [(name,), (name, f"{name}.db")]


def test_a_trial_that_another_tool_ended_is_a_failed_candidate(path, other_tool, monkeypatch):
    search(path, 1)
    with monkeypatch.context() as patch, pytest.raises(TypeError):  # noqa: PT012
        patch.setattr(Search, "_evaluate", None)  # it dies with a candidate drawn
        search(path, 2)
    study = other_tool()
    study.tell(1, state=TrialState.FAIL)
    study.tell(study.ask(), -1.0)
    with pytest.warns(RuntimeWarning, match="2 of 4 candidates failed.*Another tool ended this trial as FAIL"):
        archive = search(path, 4).archive
    assert archive["status"].tolist() == ["complete", "failed", "failed", "complete"]
    assert archive["constant"].notna().tolist() == [True, True, False, True]


@pytest.mark.parametrize(("method", "n_evals", "n_complete"), [("random", 4, 3), ("grid", None, 4)])
def test_enqueued_trials_are_candidates_and_added_ones_are_not(path, other_tool, method, n_evals, n_complete):
    options = {"levels": [1, 2, 3], "method": method}
    search(path, 1, **options)
    study = other_tool()
    study.add_trial(create_trial(value=-1.0))
    study.enqueue_trial({"constant": "no position"})
    study.enqueue_trial({"constant": 2})
    archive = search(path, n_evals, **options).archive
    assert archive["status"].value_counts().to_dict() == {"complete": n_complete, "rejected": 1}
    assert archive.loc[3, "constant"] == 3 and archive["regr.mse"].min() > 0
    assert method != "grid" or sorted(archive["constant"].dropna()) == [1, 2, 3, 3]
