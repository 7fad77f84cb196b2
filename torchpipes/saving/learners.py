"""Learners: how to make one again, and what it kept of training."""

from collections.abc import Sequence
from typing import Any, get_type_hints

from torchpipes.errors import LoadError
from torchpipes.evaluation.tuning import AutoTuner, TuneResult
from torchpipes.learners.bagging import Bagging
from torchpipes.learners.learner import GraphLearner, Learner, Trained
from torchpipes.learners.preset import Preset
from torchpipes.learners.wrapper import Wrapper
from torchpipes.saving.configurables import Family, is_ours, with_values
from torchpipes.saving.forms import Fields, Form, attributes
from torchpipes.saving.records import is_record_type, record_fields

_MADE_BY: dict[str, type] = {"as_learner": GraphLearner, "bagging": Bagging, "auto_tuner": AutoTuner}
_OF_ESTIMATOR = "as_learner(estimator)"
_EARLIER_VALUE = object()  # differs from every value
_preset_training = attributes("default_optimizer", "default_callbacks", "training_defaults", "default_search_space")


def _family(with_sklearn: bool) -> Family:
    if not with_sklearn:  # whose import would take longer than the rest of loading
        return Family("mlr_learners", _MADE_BY)
    from torchpipes.learners.estimator import SklearnLearner

    return Family("mlr_learners", {_OF_ESTIMATOR: SklearnLearner})


def _fit_type(learner: Wrapper) -> Any:
    """The record that `_fit` says it returns, if it is one. The file then holds only its fields."""
    kind = get_type_hints(type(learner)._fit).get("return")
    return kind if is_record_type(kind) else None


def _describe(learner: Learner) -> Fields:
    family = _family(type(learner).__module__ == "torchpipes.learners.estimator")
    if type(learner) is GraphLearner:  # its graph has the present values, and the loss, optimizer and callbacks
        described = {**family.describe_making(learner), "config": {"graph": learner.graph}}
    else:
        described = family.describe(learner)
    if isinstance(learner, Preset) and is_ours(learner):
        described["preset"] = _preset_training(learner)
    if not learner.is_trained:
        return {**described, "fit": None}
    if waiting := learner._awaiting_training():
        described["awaiting_training"] = waiting
    if not isinstance(learner, Wrapper):
        return {**described, "fit": learner._result()}
    fit = learner._fit_result()
    return {**described, "fit": fit if _fit_type(learner) is None else record_fields(fit)}


def _keep_training(preset: Preset, stored: Fields) -> None:
    """The stored values and defaults are those of the optimizer and callbacks that the preset had at saving."""
    if (present := _preset_training(preset)) != stored:
        vars(preset).update({name: stored[name] for name in present})
        preset._parts = preset._make_parts()


def _restore(
    fit: Any,
    preset: Fields | None = None,
    values: Fields | None = None,
    defaults: Fields | None = None,
    awaiting_training: Sequence[str] = (),
    **making: Any,
) -> Learner:
    learner: Learner = _family(making.get("made_by") == _OF_ESTIMATOR).make(**making)
    if preset is not None and isinstance(learner, Preset):
        _keep_training(learner, preset)
    with_values(learner, values, defaults)
    if isinstance(learner, Wrapper):
        kind = _fit_type(learner)
        learner._fitted = fit if kind is None or fit is None else kind(**fit)
    elif isinstance(fit, Trained | None):
        learner._trained = fit
    else:
        raise LoadError(f"the learner {learner.id} lacks its trained graph")
    if fit is not None:
        learner._note_values()
        learner._trained_with = {**learner._trained_with, **dict.fromkeys(awaiting_training, _EARLIER_VALUE)}
    return learner


def _describe_result(result: TuneResult) -> Fields:
    return {name.removeprefix("_"): value for name, value in record_fields(result).items()}


FORMS = [
    Form("learner", Learner, _describe, _restore),
    Form("tuning_result", TuneResult, _describe_result, lambda tokens, **rest: TuneResult(_tokens=tokens, **rest)),
]
