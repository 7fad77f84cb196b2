"""Named tuples and dataclasses, as their fields by name."""

import dataclasses
from typing import Any

from torchpipes.errors import LoadError
from torchpipes.saving.forms import Form


def is_record_type(kind: Any) -> bool:
    """Whether a class is a named tuple or a dataclass."""
    return isinstance(kind, type) and (dataclasses.is_dataclass(kind) or hasattr(kind, "_asdict"))


def record_fields(record: Any) -> dict[str, Any]:
    """The arguments that make the record."""
    if hasattr(record, "_asdict"):
        return dict(record._asdict())
    return {field.name: getattr(record, field.name) for field in dataclasses.fields(record) if field.init}


def _restore(kind: Any, fields: dict[str, Any]) -> Any:
    if not is_record_type(kind):
        raise LoadError(f"it takes {kind!r} for a named tuple or a dataclass")
    return kind(**fields)


RECORD = Form("record", (), lambda record: {"kind": type(record), "fields": record_fields(record)}, _restore)
