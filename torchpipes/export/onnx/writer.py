"""Putting an ONNX graph together, from expressions and from exported torch programs."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from torchpipes.data.arrays import Array
from torchpipes.errors import needs_extra
from torchpipes.export.onnx.expressions import Expression
from torchpipes.outputs.onnx import Ports

with needs_extra("onnx"):
    import onnx
    import onnxscript  # noqa: F401 (torch's exporter needs it)

OPSET = 20


class Writer:
    """Collects nodes. A value is known by its name, and has the batch as its first axis."""

    def __init__(self) -> None:
        self._graph = onnx.GraphProto(name="torchpipes")
        self._numbers = itertools.count()
        self._constants: dict[tuple[Any, ...], str] = {}
        self._computed: dict[tuple[Expression, ...], str] = {}

    def node(self, op: str, *inputs: Any, name: str = "", **attributes: Any) -> str:
        """The result of an operator. An input is a value's name, or else a constant."""
        name = name or f"{op}_{next(self._numbers)}"
        names = [one if isinstance(one, str) else self._constant(np.asarray(one)) for one in inputs]
        self._graph.node.append(onnx.helper.make_node(op, names, [name], **attributes))
        return name

    def cast(self, value: str, dtype: Any) -> str:
        return self.node("Cast", value, to=_element_type(dtype))

    def side_by_side(self, expressions: Sequence[Expression]) -> str:
        """A matrix with a column for each expression. Those of one form share their nodes."""
        by_form = defaultdict(list)
        for position, expression in enumerate(expressions):
            by_form[expression.form].append(position)
        blocks = [self._compute(tuple(expressions[at] for at in positions)) for positions in by_form.values()]
        if len(blocks) == 1:
            return blocks[0]
        order = np.argsort(np.concatenate(list(by_form.values())))
        return self.node("Gather", self.node("Concat", *blocks, axis=1), order, axis=1)

    def call(self, model: onnx.ModelProto, inputs: Sequence[str]) -> list[str]:
        """The outputs of another model, whose nodes become ours."""
        graph = onnx.compose.add_prefix_graph(model.graph, "network/", inplace=True)
        for ours, theirs in zip(inputs, graph.input, strict=True):
            self.node("Identity", ours, name=theirs.name)
        for part in (*graph.node, *graph.initializer):
            part.ClearField("metadata_props")  # stack traces, which have the user's file paths
        self._graph.node.extend(graph.node)
        self._graph.initializer.extend(graph.initializer)
        return [output.name for output in graph.output]

    def model(self, inputs: Ports, outputs: Ports, metadata: dict[str, str]) -> onnx.ModelProto:
        """The finished model, which has passed ONNX's checks."""
        opsets = [onnx.helper.make_opsetid("", OPSET)]
        version = onnx.helper.find_min_ir_version_for(opsets)
        model = onnx.helper.make_model(
            self._graph, opset_imports=opsets, ir_version=version, producer_name="torchpipes"
        )
        for ports, declared in ((inputs, model.graph.input), (outputs, model.graph.output)):
            for name, (dtype, sizes) in ports.items():
                declared.append(onnx.helper.make_tensor_value_info(name, _element_type(dtype), ["batch", *sizes]))
        onnx.helper.set_model_props(model, metadata)
        onnx.checker.check_model(model)
        return model

    def _constant(self, array: Array) -> str:
        key = (array.dtype, array.shape, array.tobytes())
        if key not in self._constants:
            self._constants[key] = f"constant_{next(self._numbers)}"
            self._graph.initializer.append(onnx.numpy_helper.from_array(array, self._constants[key]))
        return self._constants[key]

    def _compute(self, group: tuple[Expression, ...]) -> str:
        if group not in self._computed:
            operands = [self._compute(each) for each in zip(*(one.operands for one in group), strict=True)]
            self._computed[group] = self._operation(group[0], operands, [one.data for one in group])
        return self._computed[group]

    def _operation(self, form: Expression, operands: list[str], data: list[Any]) -> str:
        match form.op:
            case "constant":
                return self._constant(np.stack(data))
            case "matrix":
                return form.source
            case "column":
                return self.node("Gather", form.source, data, axis=1)
            case "look_up":
                starts = np.cumsum([0, *map(len, data[:-1])])
                return self.node("Gather", np.concatenate(data), self.node("Add", operands[0], starts))
            case "interpolate":
                return self._interpolated(operands[0], data)
        return self.node(form.op, *operands)

    def _interpolated(self, values: str, curves: list[Array]) -> str:
        """`numpy.interp` by binary search, with a curve of knots and heights for each column."""
        n_halvings = (max(curve.shape[1] for curve in curves) - 1).bit_length()
        knots, heights, slopes = tables = np.zeros((3, len(curves), 2**n_halvings))
        knots[:] = np.inf
        for column, (x, y) in enumerate(curves):
            slope = np.divide(np.diff(y), np.diff(x), out=np.zeros(len(x) - 1), where=np.diff(x) > 0)
            tables[:, column, : len(x)] = x, y, [*slope, 0]
        values = self.node("Min", self.node("Max", values, knots[:, 0]), [x[-1] for x, _ in curves])
        found: Any = np.arange(len(curves)) * 2**n_halvings
        for halving in reversed(range(n_halvings)):
            further = self.node("Add", found, 2**halving)
            is_reached = self.node("LessOrEqual", self.node("Gather", knots.ravel(), further), values)
            found = self.node("Where", is_reached, further, found)
        knot, height, slope_there = (self.node("Gather", table.ravel(), found) for table in (knots, heights, slopes))
        return self.node("Add", height, self.node("Mul", slope_there, self.node("Sub", values, knot)))


def _element_type(dtype: Any) -> int:
    return onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
