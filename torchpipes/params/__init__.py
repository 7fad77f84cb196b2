"""Parameters: declared once on pydantic, checked when set, and nested by prefix."""

from torchpipes.params.configurable import Configurable
from torchpipes.params.param_set import ParamSet
from torchpipes.params.schema import Fraction, Params, ParamVals, Probability
from torchpipes.params.signature import params_from_signature

__all__ = [
    "Configurable",
    "Fraction",
    "ParamSet",
    "ParamVals",
    "Params",
    "Probability",
    "params_from_signature",
]
