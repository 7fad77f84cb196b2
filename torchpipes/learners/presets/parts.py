"""What several tabular presets share."""

from collections.abc import Callable
from typing import Any

import torch

from torchpipes.data.selectors import selector_type
from torchpipes.graph.graph import Graph, GraphLike, chain_graphs
from torchpipes.graph.pipeop import PipeOp
from torchpipes.registry.lookups import nn, po

Activation = str | Callable[..., torch.nn.Module]
NUMBERS = selector_type(["numeric", "integer", "lazy_tensor"])


def activation_op(kind: Activation, **values: Any) -> PipeOp:
    """The op for a key of `nn`, or for a module class."""
    op: PipeOp = nn(*([kind] if isinstance(kind, str) else ["module", kind]), **values)
    return op


def numbers_and_categories(scaler: str, max_levels: int = 64) -> Graph:
    """From a raw frame to complete, scaled numbers, and categories. That a number was missing is one of those."""
    indicators = po("select", selector=NUMBERS) >> po("missind", type="logical")
    filled = po("respace") >> po("imputemedian") >> po(scaler) >> po("collapsefactors", max_levels=max_levels)
    graph: Graph = po("datefeatures") >> [filled, indicators] >> po("featureunion")
    return graph


def ingress_of(id: str, selector: Any, *steps: GraphLike) -> Graph:
    """An input of the network for the features that `selector` chooses, as numbers after some steps."""
    return chain_graphs([po("select", selector=selector), *steps, po("torch_ingress_num", id=id, lazy=True)])


def embedded_levels(selector: Any, **values: Any) -> Graph:
    """An input of the network for the categories that `selector` chooses, with their learned vectors side by side."""
    codes = po("select", selector=selector) >> po("torch_ingress_categ", id="codes")
    return chain_graphs([codes, nn("tokenizer_categ", bias=False, **values), nn("flatten")])
