"""A whole trained learner as one ONNX model: features in, predictions out."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from torchpipes.archive.container import replacing
from torchpipes.data.task_types import TaskClassif
from torchpipes.errors import ExportError
from torchpipes.export.onnx.expressions import Expression
from torchpipes.export.onnx.features import Features, followed
from torchpipes.export.onnx.networks import converted
from torchpipes.export.onnx.writer import Writer
from torchpipes.export.program import networks_of
from torchpipes.learners.learner import Learner
from torchpipes.learners.network import NetworkLearner

_MAX_BYTES = 2**31 - 2**26  # protobuf's limit, less room for the graph


def write_onnx(learner: Learner, path: Path) -> None:
    """See `export_onnx`."""
    if not (networks := networks_of(learner)):
        raise ExportError(f"{learner.id} is not made of networks, which alone can be exported. Use save.")
    size = sum(tensor.nbytes for one in networks for tensor in one.network.state_dict().values())
    if size > _MAX_BYTES:
        raise ExportError(f"The weights take {size:,} bytes, and one ONNX file holds 2 GB. Use export_program.")
    writer = Writer()
    features = Features(networks, writer)
    decoder = networks[0].model.decoder
    task = features.schema.with_output(decoder.output)
    task.output.to_onnx(Writer(), task, "values", None)  # raises now if it cannot be, as converting takes seconds
    values: dict[Learner, str] = dict(zip(networks, _network_values(networks, features, writer), strict=True))
    outputs = task.output.to_onnx(writer, task, learner.to_onnx(writer, values), decoder.threshold)
    with replacing(path) as file:
        file.write(writer.model(features.ports, outputs, _metadata(features)).SerializeToString())


def _network_values(networks: Sequence[NetworkLearner], features: Features, writer: Writer) -> Iterator[str]:
    """For each, what `Prediction.values` holds: probabilities, or values in the target's units."""
    tasks = [features.prepared(network) for network in networks]
    inputs = [
        {features.matrix(task.inputs[id]): task.inputs[id] for id in network.model.input_ids}
        for network, task in zip(networks, tasks, strict=True)
    ]
    outputs = writer.call(converted(networks, features.schema), [matrix for own in inputs for matrix in own])
    for task, own, values in zip(tasks, inputs, outputs, strict=True):
        # Where Python refuses a missing or infinite input, a ReLU or a comparison could hide it here.
        for matrix, taken in own.items():
            if taken.columns and taken.dtype.is_floating_point:
                zero_or_nan = writer.node("ReduceSum", writer.node("Sub", matrix, matrix), [1])
                values = writer.node("Add", values, writer.cast(zero_or_nan, np.float64))
        start = Expression("matrix", source=values)
        yield writer.side_by_side([followed(task.target_inverses, start, "The target's inverter")])


def _metadata(features: Features) -> dict[str, str]:
    task = features.schema
    facts = {
        "numbers": features.numbers,
        "codes": [
            {"name": name, "levels": levels, "declared": task.columns[name].declared}
            for name, levels in features.levels.items()
        ],
        "dates": {name: column.timezone for name, column in task.columns.items() if column.kind == "date"},
        "targets": task.target_names,
        **({"classes": task.class_names} if isinstance(task, TaskClassif) else {}),
    }
    return {key: json.dumps(fact, default=str) for key, fact in facts.items()}
