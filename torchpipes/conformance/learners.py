"""`check_learner`."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from torchpipes.conformance.trials import as_new_data, copies, example_task, naming_failure
from torchpipes.data.prediction import Prediction, PredictionClassif, PredictionRegr
from torchpipes.data.task import Task
from torchpipes.errors import ParamError, SaveError, TrainingError
from torchpipes.evaluation.resampling import resample
from torchpipes.learners.conversion import to_learner
from torchpipes.learners.learner import Learner
from torchpipes.saving.files import load, save


def check_learner(learner: Any, task: Task | None = None, *, saves: bool = True) -> None:
    """Raise a `torchpipes.Error` unless a learner is sound. It is trained a few times, so give it few epochs.

    A seed must fix its predictions, and training must start afresh and change neither parameters nor data. A row
    must get the same finite prediction with any other rows, and without the target. The learner must resample, and
    predict the same after it is copied, pickled, or saved and loaded.

    Args:
        learner: A learner, or whatever `resample` takes for one. It is not changed.
        task: The rows to try it on. By default, a small table with numbers, categories, dates and missing values,
            for classification and for regression, as far as the learner's `task_types` allow.
        saves: Also check `save` and `load`, for which your own classes and functions must be registered.

    Example:
        >>> tp.check_learner(tp.lrn("classif.mlp", epochs=2))
    """
    learner = to_learner(learner)
    learner.configure(seed=learner.own_seed or 1)
    kinds = [kind for kind in ("classif", "regr") if kind in (learner.task_types or [kind])]
    if task is None and not kinds:
        raise ParamError(f"There is no example task for {learner.id}. Pass task=.")
    for one in [example_task(kind == "regr") for kind in kinds] if task is None else [task]:
        _check_on(learner, one, saves)


def _check_on(untrained: Learner, task: Task, saves: bool) -> None:
    def require(holds: Any, problem: str) -> None:
        if not holds:
            raise TrainingError(f"{untrained.id}: {problem}")

    before = task.data()
    with naming_failure(untrained.id, "in training"):
        learner = untrained.clone().train(task)
    with naming_failure(untrained.id, "in prediction"):
        expected = learner.predict(task)
        require(all(np.isfinite(row).all() for row in expected.values), "it predicts values that are not finite.")
        expected.to_frame()
    require(task.data().equals(before), "it changes the task that it is given.")
    require(repr(learner.untrained()) == repr(untrained), "training changes its parameters.")
    require(not learner.state.schema.nrow, "its state holds the training rows. Keep task.schema().")
    if isinstance(expected, PredictionRegr):
        widths = (len(task.target_names), expected.task.output_dim)
        require(expected.values.shape[1] in widths, "it must predict one column for each target.")
    if isinstance(expected, PredictionClassif):
        is_whole = expected.values.shape[1:] == (len(expected.task.classes),) and np.allclose(expected.values.sum(1), 1)
        require(is_whole, "it must give each class a probability, and those must sum to 1.")
        # By chance, a barely trained model may fit the classes in another order, but not in the same one thrice.
        others = (untrained.clone(seed=seed).train(task).predict(task) for seed in (2, 3))
        is_mixed_up = (order := _better_order(expected)) and all(_better_order(one) == order for one in others)
        require(not is_mixed_up, "its probabilities fit the classes in another order. Use that of task.class_names.")

    def require_same(found: Prediction, problem: str, positions: Any = range(task.nrow)) -> None:
        pairs = zip(found.values, (expected.values[position] for position in positions), strict=False)
        tolerance = 1e-4 * max(np.abs(row).max() for row in expected.values)
        is_same = all(np.shape(a) == np.shape(b) and np.allclose(a, b, rtol=0, atol=tolerance) for a, b in pairs)
        require(is_same, f"its predictions differ {problem}")

    for how, data, positions in as_new_data(task):
        with naming_failure(untrained.id, when := f"for a row that comes {how}"):
            require_same(learner.predict_newdata(data), f"{when}.", positions)
    for twin in copies(untrained.id, learner):
        require_same(twin.predict(task), "in a copy.")
    again = untrained.clone().train(task.take(np.arange(task.nrow)[::-1][1:]))
    require_same(learner.predict(task), "after a copy has trained. Keep all that is learned in the State.")
    require_same(again.train(task).predict(task), "when it trains again under the same seed. Draw only from `seed`.")
    resample(task, untrained, "holdout", seed=1)
    if saves:
        with tempfile.TemporaryDirectory() as folder:
            try:
                save(learner, path := Path(folder) / "learner.zip")
            except SaveError as error:
                error.add_note("check_learner(..., saves=False) leaves saving out.")
                raise
            require_same(load(path).predict(task), "after saving and loading.")


def _better_order(prediction: Prediction) -> list[int] | None:
    """The order of the columns under which far more responses would be right, if there is one."""
    from scipy.optimize import linear_sum_assignment

    counts = prediction.confusion.to_numpy()
    classes, order = linear_sum_assignment(counts, maximize=True)
    return order.tolist() if counts[classes, order].sum() - counts.trace() > 0.2 * counts.sum() else None
