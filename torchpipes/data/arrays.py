"""The array type and the missing-value code that columns and lazy tensors share."""

from typing import Any

from numpy.typing import NDArray

type Array = NDArray[Any]

MISSING = -1  # the code of a missing level or tensor
