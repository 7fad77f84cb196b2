"""Ops with what they learned, and graphs of them."""

from typing import Any

from torchpipes.errors import LoadError
from torchpipes.graph.graph import Graph
from torchpipes.graph.pipeop import PipeOp
from torchpipes.graph.torch_op import PipeOpTorch
from torchpipes.pipeops.block import ops_in_copies
from torchpipes.pipeops.model import PipeOpTorchModel
from torchpipes.saving.configurables import Family
from torchpipes.saving.forms import Fields, Form
from torchpipes.saving.session import current

_OPS = Family("mlr_pipeops")
_CHANNELS_WORTH_AN_OP = 16


def _describe_op(op: PipeOp) -> Fields:
    # A layer's state is its shapes, which are worked out again. The learner stores the model op's.
    is_rebuilt = isinstance(op, PipeOpTorch | PipeOpTorchModel) and op.state is not None
    return {**_OPS.describe(op), "state": {} if is_rebuilt else op.state}


def _restore_op(state: Any, **fields: Any) -> PipeOp:
    op: PipeOp = _OPS.restore(**fields)
    current.get().spend("ops", _channels_in_ops(op))
    op.state = state
    return op


def _channels_in_ops(op: PipeOp) -> int:
    return (len(op.input) + len(op.output)) // _CHANNELS_WORTH_AN_OP


def spend_on_copies(op: PipeOp) -> None:
    """Count a block's copies against the limit. Other ops take room in the file, which limits them."""
    current.get().spend("ops", ops_in_copies(op, lambda one: 1 + _channels_in_ops(one)))


def _describe_graph(graph: Graph) -> Fields:
    edges = [list(edge) for edge in graph.edges]
    return {"ops": dict(graph.pipeops), "edges": edges, "numbered": graph.numbered_ids}


def _restore_graph(ops: dict[str, PipeOp], edges: list[list[str]], numbered: dict[str, str]) -> Graph:
    if any(not isinstance(op, PipeOp) or op.id != id for id, op in ops.items()) or not numbered.keys() <= ops.keys():
        raise LoadError("a graph's ids are not those of its ops")
    graph = Graph()
    for op in ops.values():
        graph.add_pipeop(op)
    for source, source_channel, target, target_channel in edges:
        graph.add_edge(source, target, source_channel, target_channel)
    graph.numbered_ids.update(numbered)
    return graph


FORMS = [Form("op", PipeOp, _describe_op, _restore_op), Form("graph", Graph, _describe_graph, _restore_graph)]
