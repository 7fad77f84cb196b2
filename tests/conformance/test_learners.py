from typing import NamedTuple

import numpy as np
import pytest
import torch
from sklearn.ensemble import RandomForestClassifier

import torchpipes as tp
from tests.learners.cases import FOR_TABLES, SMALL
from tests.learners.support import with_known
from torchpipes import lrn, nn, po, ppl


class Shallow(torch.nn.Linear):
    def __init__(self, task):
        super().__init__(task.n_features, task.output_dim)


def small(key):
    return with_known(lrn(key, *[Shallow] * key.endswith("module")), SMALL)


@pytest.mark.parametrize("key", FOR_TABLES)
def test_every_builtin_learner_passes(key):
    learner = small(key)
    tp.check_learner(learner, saves=not key.endswith("module"))
    assert not learner.is_trained


@pytest.mark.parametrize(
    "make",
    [
        lambda: ppl("robustify") >> po("torch_ingress_num") >> nn("head") >> po("torch_model", epochs=1),
        lambda: tp.bagging(small("regr.mlp"), 2),
        lambda: tp.auto_tuner(small("classif.mlp"), "holdout", n_evals=1),
        lambda: RandomForestClassifier(2),
    ],
    ids=["graph", "bag", "tuned", "estimator"],
)
def test_every_other_kind_passes(make):
    tp.check_learner(make())


class Mean(tp.Learner):
    task_types = ("regr",)

    class State(NamedTuple):
        schema: tp.Task
        mean: float

    def _fit(self, task, seed):
        return self.State(task.schema(), float(task.truth().mean()))

    def _predict(self, task):
        return tp.PredictionRegr(task, self.state.mean + self.offsets(task).reshape(-1, 1))

    def offsets(self, task):
        return np.zeros(task.nrow)


def faulty(**members):
    return type("Faulty", (Mean,), members)()


def remembering(self, task, seed):
    type(self).last = task.truth().mean()
    return self.State(task.schema(), 0.0)


@pytest.mark.parametrize(
    ("learner", "message"),
    [
        (faulty(offsets=lambda self, task: np.arange(task.nrow)), "among other rows"),
        (faulty(offsets=lambda self, task: task.truth().to_numpy()), "no target column"),
        (faulty(offsets=lambda self, task: task.columns["colour"].read()), "match them by value"),
        (faulty(offsets=lambda self, task: np.zeros(task.nrow).squeeze()[:]), "fails for a row that comes alone"),
        (faulty(_predict=lambda self, task: tp.PredictionRegr(task, np.ones((task.nrow, 2)))), "for each target"),
        (faulty(offsets=lambda self, task: np.full(task.nrow, np.nan)), "not finite"),
        (faulty(offsets=lambda self, task: np.zeros(1)), "values for each row"),
        (faulty(_fit=lambda self, task, seed: self.State(task, 0.0)), "holds the training rows"),
        (
            faulty(_fit=lambda self, task, seed: self.State(task.schema(), np.random.default_rng().random())),
            "same seed",
        ),
        (faulty(_fit=remembering, offsets=lambda self, task: np.full(task.nrow, self.last)), "a copy has trained"),
        (faulty(_fit=lambda self, task, seed: Mean._fit(self.configure(seed=2), task, seed)), "changes its parameters"),
        (faulty(_fit=lambda self, task, seed: 0.0), "named tuple State"),
        (faulty(Params=tp.Params), "Derive its Params"),
        (faulty(task_types=("surv",)), "Pass task="),
        (Mean(), "needs a key"),
    ],
)
def test_a_fault_is_named(learner, message):
    with pytest.raises(tp.Error, match=message):
        tp.check_learner(learner)


def test_a_new_kind_of_learner_bags_and_goes_into_scikit_learn():
    task = tp.tsk("diabetes")
    bag = tp.bagging(Mean(), 2).train(task)
    assert bag.predict(task).response.iloc[0] == pytest.approx(task.truth().mean())
    assert not hasattr(bag, "history")
    assert tp.as_sklearn(Mean()).fit([[1], [2]], [3, 5]).predict([[9]]) == [4]
    with pytest.raises(tp.DataError, match="not for 'classif' tasks"):
        Mean().train(tp.tsk("iris"))


def test_weights_are_refused_unless_the_learner_says_that_it_uses_them():
    task = tp.as_task_regr({"x": [1, 2], "w": [1, 3], "y": [0, 4]}, "y", weights="w")
    with pytest.raises(tp.DataError, match="takes_weights"):
        tp.as_learner(Mean).train(task)
    assert faulty(takes_weights=True).train(task).is_trained


def test_probabilities_in_another_order_than_the_classes_are_found():
    class Sorted(tp.Learner):
        task_types = ("classif",)

        class State(NamedTuple):
            schema: tp.Task
            tree: object

        def _fit(self, task, seed):
            tree = RandomForestClassifier(2, random_state=seed).fit(task.data(cols=["size"]), task.truth())
            return self.State(task.schema(), tree)

        def _predict(self, task):
            return tp.PredictionClassif(task, self.state.tree.predict_proba(task.data(cols=["size"])))

    with pytest.raises(tp.TrainingError, match="another order"):
        tp.check_learner(Sorted, saves=False)
