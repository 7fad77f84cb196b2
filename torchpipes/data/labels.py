"""When two labels are the same, although they are written differently."""

import contextlib
import unicodedata
from collections.abc import Hashable, Sequence
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd


def canonical(label: Hashable) -> Hashable:
    """A key that is equal for labels that differ only in Unicode normalization or in float precision."""
    if isinstance(label, str):
        return unicodedata.normalize("NFC", label)
    if isinstance(label, float | np.floating | Decimal) and not float(label).is_integer():
        narrow = float(np.float32(float(label)))
        return label if narrow.is_integer() else narrow  # float32 would round the fraction away
    return label


def folded(text: str) -> str:
    """A key that is equal for texts that differ only in case, spacing or Unicode normalization."""
    return unicodedata.normalize("NFD", " ".join(text.split())).casefold()


def spelling(label: Hashable) -> Hashable:
    """A key that is equal for labels that differ only in Unicode form, case or spacing, or as "1" and 1 do."""
    if not isinstance(label, str):
        return canonical(label)
    text = " ".join(label.split()).lower() if label.isascii() else folded(unicodedata.normalize("NFKC", label))
    if text in ("true", "false"):
        return text == "true"
    if text.removeprefix("-").replace(".", "", 1).isdecimal():
        with contextlib.suppress(ValueError):  # more digits than Python converts
            return canonical(float(text)) if "." in text else int(text)
    return text


def unified(labels: Sequence[Any]) -> Sequence[Any]:
    """The given distinct labels, with those that share a `canonical` form all replaced by the shortest of them."""
    with contextlib.suppress(TypeError):  # not all are text
        if unicodedata.is_normalized("NFC", " ".join(labels)):
            return labels
    forms = list(map(canonical, labels))
    if forms == labels or len(set(forms)) == len(labels):
        return labels
    # Two close floats are one label only if one is the other's float32.
    present = set(labels)
    form_of = {
        label: form if isinstance(label, str) or form in present else label
        for label, form in zip(labels, forms, strict=True)
    }
    shortest = {form_of[label]: label for label in sorted(form_of, key=lambda label: -len(str(label)))}
    return [shortest[form_of[label]] for label in labels]


def types_of(label: Hashable) -> tuple[str, ...]:
    """The types of value that can match a label."""
    if isinstance(label, str):
        return ("text",) if isinstance(spelling(label), str) else ("text", "numbers")
    return ("numbers",) if pd.api.types.is_number(label) or pd.api.types.is_bool(label) else ("objects",)
