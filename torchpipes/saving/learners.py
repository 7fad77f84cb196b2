"""Learners: how to make one again, and what it kept of training."""

from collections.abc import Sequence
from typing import Any

from torchpipes.evaluation.tuner import AutoTuner
from torchpipes.evaluation.tuning import TuneResult
from torchpipes.learners.bagging import Bagging
from torchpipes.learners.estimator import SklearnLearner
from torchpipes.learners.learner import Learner
from torchpipes.learners.network import GraphLearner, Trained
from torchpipes.learners.preset import Preset
from torchpipes.origins import is_ours
from torchpipes.saving.configurables import Family, with_values
from torchpipes.saving.forms import Fields, Form
from torchpipes.saving.records import record_fields

_LEARNERS = Family(
    "mlr_learners",
    {"as_learner": GraphLearner, "as_learner(estimator)": SklearnLearner, "bagging": Bagging, "auto_tuner": AutoTuner},
)


def _describe(learner: Learner) -> Fields:
    if type(learner) is GraphLearner:  # its graph has the present values, and the loss, optimizer and callbacks
        described = {**_LEARNERS.describe_making(learner), "config": {"graph": learner.graph}}
    else:
        described = _LEARNERS.describe(learner.untrained())
    if isinstance(learner, Preset) and is_ours(learner):
        described["preset"] = learner.training_setup()
    if not learner.is_trained:
        return {**described, "fit": None}
    if waiting := learner.awaiting_training():
        described["awaiting_training"] = waiting
    state = learner.state
    return {**described, "fit": state if isinstance(state, Trained) else record_fields(state)}


def _restore(
    fit: Any,
    preset: Fields | None = None,
    values: Fields | None = None,
    defaults: Fields | None = None,
    awaiting_training: Sequence[str] = (),
    **making: Any,
) -> Learner:
    learner: Learner = _LEARNERS.make(**making)
    if preset is not None and isinstance(learner, Preset):
        learner.use_training_setup(preset)
    with_values(learner, values, defaults)
    if fit is not None:
        learner.set_state(learner.State(**fit) if isinstance(fit, dict) else fit, awaiting_training)
    return learner


FORMS = [
    Form("learner", Learner, _describe, _restore),
    Form("tuning_result", TuneResult, record_fields, TuneResult),
]
