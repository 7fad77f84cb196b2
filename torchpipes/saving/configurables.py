"""Whatever has an id and parameters: its key, its constructor arguments and its values."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from torchpipes.data.measures import Measure, MetricMeasure
from torchpipes.data.splits import Resampling
from torchpipes.errors import LoadError, SaveError, listing
from torchpipes.origins import is_ours
from torchpipes.outputs.loss import TorchLoss
from torchpipes.outputs.wrapped import WrappedLoss
from torchpipes.params import Configurable
from torchpipes.params.tuning import TuneToken
from torchpipes.registry import lookups
from torchpipes.registry.dictionary import Registry
from torchpipes.saving.forms import Fields, Form, attributes
from torchpipes.saving.functions import entries, is_registered
from torchpipes.training.callback import FunctionCallback, TorchCallback
from torchpipes.training.callbacks.schedulers import WrappedScheduler
from torchpipes.training.callbacks.unfreeze import WeightRule
from torchpipes.training.optimizers import TorchOptimizer, WrappedOptimizer

_USUAL_ATTRIBUTES = frozenset({*vars(Configurable()), "state", "input", "output", "weight"})


class Family:
    """The objects of one registry. `made_by` has the classes without a key, by the public function that makes them."""

    def __init__(self, registry_name: str, made_by: Mapping[str, type] | None = None) -> None:
        self._name = registry_name
        self._registry: Registry[Any] = getattr(lookups, registry_name)
        self._made_by = dict(made_by or {})

    def describe(self, one: Configurable) -> dict[str, Any]:
        """The defaults are stored too, so that a later release that changes one still makes the same object."""
        values = dict(one.param_set.values)
        defaults = {n: v for n, v in one.param_set.get_values().items() if n not in values and _is_literal(v)}
        return {**self.describe_making(one), "values": values, "defaults": defaults}

    def describe_making(self, one: Configurable) -> dict[str, Any]:
        """What `make` needs."""
        described = {**self._origin(one), "id": one.id, "named": one.id_is_explicit}
        if not is_ours(one):
            self._require_no_other_attributes(one, described)
        return described

    def restore(self, values: Fields | None = None, defaults: Fields | None = None, **making: Any) -> Any:
        """The object that `describe` was given."""
        return with_values(self.make(**making), values, defaults)

    def make(
        self, id: str, named: bool, key: str | None = None, made_by: str | None = None, config: Fields | None = None
    ) -> Any:
        """The object that `describe_making` was given, without its values."""
        if made_by is None and key not in self._registry:
            raise LoadError(
                f"it needs {key!r}, which is not among the {self._registry.name} here. "
                f"Register it first: tp.{self._name}.add({key!r}, ...)"
            )
        one = (self._registry[str(key)] if made_by is None else self._made_by[made_by])(**(config or {}))
        one = one.clone(id=id) if named else one
        one.suggest_id(id)
        return one

    def _origin(self, one: Configurable) -> dict[str, Any]:
        kind, declared = type(one), one.Config.model_fields
        config = {n: v for n, v in one.config.items() if _is_literal(v) or v is not declared[n].default}
        likely = getattr(kind, "default_id", None)
        tables = {"made_by": self._made_by.items(), "key": entries(self._registry, likely)}
        found = next(({field: name} for field, table in tables.items() for name, known in table if known is kind), None)
        if (found is None or any(map(_lacks_key, config.values()))) and (key := self._key_of_a_like_one(one)):
            return {"key": key}
        if found is not None:
            return {**found, "config": config}
        raise SaveError(
            f"A file holds no code, so the class {kind.__name__} of {one.id!r} needs a key. Call "
            f"tp.{self._name}.add({likely or one.id!r}, {kind.__name__}) before saving, and again before loading. "
            "If it was defined anew since, register type(error.culprit)."
        )

    def _key_of_a_like_one(self, one: Configurable) -> str | None:
        """The key of a registered object, or of a function that makes one, with this class and these arguments."""
        for key, factory in self._registry.added.items():
            with suppress(Exception):  # the function may need arguments
                if not isinstance(factory, type) and type(made := factory()) is type(one) and made.config == one.config:
                    return key
        return None

    def _require_no_other_attributes(self, one: Configurable, described: dict[str, Any]) -> None:
        try:
            fresh = vars(self.make(**described))
        except TypeError as error:
            raise SaveError(f"{one.id} cannot be made again: {error}. Declare its arguments in Config.") from error
        own = {name: value for name, value in vars(one).items() if name not in _USUAL_ATTRIBUTES}
        if lost := [n for n, v in own.items() if not _is_cache(one, n) and (n not in fresh or _differ(v, fresh[n]))]:
            raise SaveError(
                f"{one.id} has the attributes {listing(lost)}, which a file would lose. Declare arguments in Config "
                "or Params, and keep what is learned in the op's state."
            )


def with_values(one: Any, values: Fields | None, defaults: Fields | None) -> Any:
    """Set the stored values, and those stored defaults that have changed since."""
    if values is not None and (values or one.param_set.values):
        one.param_set.values = values
    if defaults:
        present = one.param_set.get_values()
        if changed := {n: v for n, v in defaults.items() if repr(present.get(n, v)) != repr(v)}:
            one.param_set.set_values(changed)
    return one


def _is_literal(value: Any) -> bool:
    if type(value) in (tuple, list, dict):
        return all(map(_is_literal, value.items() if isinstance(value, dict) else value))
    return type(value) in (type(None), bool, int, float, str)


def _lacks_key(value: Any) -> bool:
    parts = value.values() if isinstance(value, dict) else [value]
    return any(callable(part) and not is_registered(part) for part in parts)


def _is_cache(one: Configurable, name: str) -> bool:
    return hasattr(getattr(type(one), name, None), "__get__")


def _differ(first: Any, second: Any) -> bool:
    if isinstance(first, np.ndarray | torch.Tensor):
        return not np.array_equal(first, second)
    return type(first) is not type(second) or (_is_literal(first) and repr(first) != repr(second))


_LOSSES = Family("mlr3torch_losses", {"as_torch_loss": WrappedLoss})
_OPTIMIZERS = Family("mlr3torch_optimizers", {"as_torch_optimizer": WrappedOptimizer})
_CALLBACKS = Family("mlr3torch_callbacks", {"torch_callback": FunctionCallback, "as_lr_scheduler": WrappedScheduler})
_MEASURES = Family("mlr_measures", {"as_measure": MetricMeasure})
_RESAMPLINGS = Family("mlr_resamplings")


def _describe_callback(callback: TorchCallback) -> Fields:
    return {**_CALLBACKS.describe(callback), "weight": callback.weight}


def _restore_callback(weight: float, **fields: Any) -> TorchCallback:
    callback: TorchCallback = _CALLBACKS.restore(**fields)
    if callback.weight != weight:
        callback.weight = weight
    return callback


FORMS = [
    Form("loss", TorchLoss, _LOSSES.describe, _LOSSES.restore),
    Form("optimizer", TorchOptimizer, _OPTIMIZERS.describe, _OPTIMIZERS.restore),
    Form("callback", TorchCallback, _describe_callback, _restore_callback),
    Form("measure", Measure, _MEASURES.describe, _MEASURES.restore),
    Form("resampling", Resampling, _RESAMPLINGS.describe, _RESAMPLINGS.restore),
    Form("to_tune", TuneToken, attributes("lower", "upper", "levels", "logscale", "internal"), TuneToken),
    Form("weight_selector", WeightRule, attributes("rule", "arguments"), WeightRule),
]
