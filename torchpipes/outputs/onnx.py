"""What outputs and learners may ask of the ONNX export, which lies above them."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

Ports = Mapping[str, tuple[Any, Sequence[int | None]]]  # by name: the dtype, and the sizes after the batch


class OnnxGraph(Protocol):
    """An ONNX graph that is being written. A value is known by its name, and has the batch as its first axis."""

    def node(self, op: str, *inputs: Any, name: str = "", **attributes: Any) -> str:
        """The result of an operator. An input is a value's name, or else a constant."""

    def cast(self, value: str, dtype: Any) -> str:
        """The value in a numpy dtype."""
