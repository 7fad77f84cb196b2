"""Warning of a column in new data whose labels are mostly unknown, once for all the models of a learner."""

import contextlib
import os
import warnings
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from pathlib import Path

import numpy as np

from torchpipes.data.column import Column
from torchpipes.errors import listing

_NOT_THE_CALLER = (f"{Path(__file__).parents[1]}{os.sep}", contextlib.__file__.removesuffix(".py"))
_MIN_ROWS = 10  # fewer may well share a new level by chance

# For each model that has read the data: its warnings, by column.
_reports: ContextVar[list[dict[str, str]] | None] = ContextVar("reports", default=None)


@contextlib.contextmanager
def unknown_labels(*, warn: bool) -> Iterator[None]:
    """Around predictions: warn of the columns that every model finds mostly unknown. The outermost use decides."""
    if _reports.get() is not None:
        yield
        return
    reports: list[dict[str, str]] = []
    token = _reports.set(reports)
    try:
        yield
    finally:
        _reports.reset(token)
    for name, message in reports[0].items() if warn and reports else ():
        if all(name in report for report in reports):
            warnings.warn(message, stacklevel=2, skip_file_prefixes=_NOT_THE_CALLER)


def report_unknown_labels(columns: Mapping[str, Column], trained: Mapping[str, Column]) -> None:
    """Record the columns whose labels are mostly new to one model. Known labels must be spelt as in training."""
    if (reports := _reports.get()) is None:
        return
    reports.append({})
    for name, column in columns.items():
        if (known := trained[name].known_labels) is None or len(column) < _MIN_ROWS:
            continue
        counts = column.counts()
        unknown = [code for code in np.flatnonzero(counts).tolist() if column.levels[code] not in known.codes]
        n_unknown = counts[unknown].sum()
        if n_unknown >= _MIN_ROWS and 2 * n_unknown > counts.sum():
            reports[-1][name] = (
                f"In {n_unknown:,} of {len(column):,} rows, the column {name!r} has a label that training did not "
                f"have, so the model can make no use of it: {listing((column.levels[code] for code in unknown), 3)}. "
                f"Training had {listing(known.codes, 3)}."
            )
