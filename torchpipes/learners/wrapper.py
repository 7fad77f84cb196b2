"""The base of learners that are not one network: they wrap an estimator, or other learners."""

from numbers import Integral
from typing import Any, Literal, NoReturn, Self

import pydantic

from torchpipes import params
from torchpipes.data.prediction import Prediction
from torchpipes.data.task import RowIds, Task, require_task
from torchpipes.data.unknown_labels import unknown_labels
from torchpipes.errors import GraphError, TrainingError
from torchpipes.learners.learner import Learner
from torchpipes.params.tuning import refuse_tokens
from torchpipes.runtime.defaults import torch_defaults
from torchpipes.runtime.randomness import settle_seed
from torchpipes.training.settings import Seed


class SeedParams(params.Params):
    seed: Seed | Literal["random"] | None = pydantic.Field("random", description="Covers all that is random.")


def own_seed(learner: Learner) -> int | None:
    """The seed that a learner was given, if any."""
    seed = learner.param_set["seed"]
    return int(seed) if isinstance(seed, Integral) else None


class Wrapper(Learner):
    """A subclass defines `_fit` and `_predict`, and has a parameter `seed`."""

    _fitted: Any = None

    @property
    def graph(self) -> NoReturn:
        raise GraphError(f"The learner {self.id} is not one network, so it has no graph.")

    @property
    def is_trained(self) -> bool:
        return self._fitted is not None

    @property
    def internal_tuned_values(self) -> dict[str, int]:
        return {}

    @torch_defaults()
    def train(self, task: Task, row_ids: RowIds | None = None) -> Self:
        """Train afresh on all rows or the given ones, and return the learner. If it fails, an earlier model stays."""
        require_task(task)
        refuse_tokens(self.param_set.values, self.id)
        task = self._usable(task.filter(row_ids))
        task.check_trainable()
        with unknown_labels(warn=False):
            self._fitted = self._fit(task, settle_seed(own_seed(self)))
        self._note_values()
        return self

    @torch_defaults()
    def predict_newdata(self, data: Any) -> Prediction:
        with unknown_labels(warn=True):
            return self._predict(data)

    def untrained(self) -> Self:
        twin = self.clone()
        twin._fitted, twin._trained_with = None, {}
        return twin

    def _describe_model(self) -> list[str]:
        return []

    def _left_out(self) -> tuple[str, ...]:
        return ()

    def _prediction_values(self) -> dict[str, Any]:
        return {}

    def _fit(self, task: Task, seed: int) -> Any:
        """All that is kept of training."""
        raise NotImplementedError(f"{type(self).__name__} must define _fit.")

    def _predict(self, data: Any) -> Prediction:
        raise NotImplementedError(f"{type(self).__name__} must define _predict.")

    def _fit_result(self) -> Any:
        if self._fitted is None:
            raise TrainingError(f"The learner {self.id} is not trained. Call learner.train(task) first.")
        return self._fitted

    def _result(self) -> NoReturn:
        raise GraphError(f"The learner {self.id} is not one network. See help(learner) for what it keeps.")
