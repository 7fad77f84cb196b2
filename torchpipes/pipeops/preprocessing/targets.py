"""Training on a transformed target. Predictions and scores come back in the target's own units."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from torchpipes import params
from torchpipes.data.arrays import Array
from torchpipes.data.task_types import TaskRegr
from torchpipes.errors import ParamError
from torchpipes.graph.pipeop import PipeOp
from torchpipes.pipeops.preprocessing.base import builtin
from torchpipes.pipeops.preprocessing.scaling import standardised

ArrayFunction = Callable[[Array], Any]


class _TargetTransform(PipeOp):
    input_types = output_types = (TaskRegr, TaskRegr)

    def _train(self, inputs: list[TaskRegr]) -> list[TaskRegr]:
        self.state = self._fit(inputs[0].encode_target().numpy())
        return self._predict(inputs)

    def _predict(self, inputs: list[TaskRegr]) -> list[TaskRegr]:
        return [inputs[0].with_target_transform(*self._functions(self.state))]

    def _fit(self, target: Array) -> dict[str, Any]:
        raise NotImplementedError

    def _functions(self, learned: dict[str, Any]) -> tuple[ArrayFunction, ArrayFunction]:
        raise NotImplementedError


@builtin
class TargetMutate(_TargetTransform):
    """Trains on `trafo(target)` and predicts `inverter(output)`, as with `numpy.log1p` and `numpy.expm1`."""

    default_id = "targetmutate"

    class Params(params.Params):
        trafo: ArrayFunction
        inverter: ArrayFunction

    def _fit(self, target: Array) -> dict[str, Any]:
        return dict(self.param_vals)

    def _functions(self, learned: dict[str, Any]) -> tuple[ArrayFunction, ArrayFunction]:
        return learned["trafo"], learned["inverter"]


@builtin
class TargetScaleRange(_TargetTransform):
    """Trains on the target moved into the range from `lower` to `upper`."""

    default_id = "targettrafoscalerange"

    class Params(params.Params):
        lower: float = 0.0
        upper: float = 1.0

    def _fit(self, target: Array) -> dict[str, Any]:
        lower, upper = self.param_vals.lower, self.param_vals.upper
        if lower >= upper:
            raise ParamError(f"lower must be below upper, got {lower} and {upper}.")
        spread = np.ptp(target, axis=0)
        scale: Any = np.where(spread > 0, spread, 1) / (upper - lower)
        return {"center": target.min(axis=0) - lower * scale, "scale": scale}

    def _functions(self, learned: dict[str, Any]) -> tuple[ArrayFunction, ArrayFunction]:
        center, scale = learned["center"], learned["scale"]
        forward = partial(standardised, center=center, scale=scale)
        return forward, partial(standardised, center=-center / scale, scale=1 / scale)
