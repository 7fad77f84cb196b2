"""Finding id columns. From one, a model would only learn how the file was sorted."""

import re
from functools import cache

import numpy as np

from torchpipes.data.column import NUMBERS, Column
from torchpipes.data.copies import NEARLY_ALL, first_equal_rows, target_codes
from torchpipes.data.task import Task
from torchpipes.errors import DataError, listing

_MIN_ROWS = 20
_WORD = re.compile(r"ID(?=s?\b)|[A-Z]+(?![a-z])|[A-Z]?[a-z]+|#")
_KEY = re.compile(r"id|ids|uid|uuid|guid|pk|key|identifier")
_ENTITY = (
    r"(?:account|acct|applicant|application|booking|case|claim|client|contract|cust|customer|employee|emp|entry|instance|"
    r"invoice|item|listing|loan|member|object|obs|observation|order|participant|passenger|patient|person|policy|product|"
    r"record|respondent|row|sample|serial|sl|specimen|sr|student|subject|ticket|transaction|user)"
)
_NUMBERING = r"(?:id|no|nr|num|number|code|index|idx|name|names|ref|#)"
_NUMBERED_ENTITY = re.compile(rf"{_ENTITY}{_NUMBERING}+|samplecodenumber")
_PERHAPS_A_COUNTER = re.compile(rf"{_ENTITY}|s?no|nr|index|idx|seq|unnamed|#|pid|mrn")
_UNNAMED = re.compile(r"(?:\.\.\.|_c|column|level_)[01]")  # as readr, Spark, DuckDB and pandas call a first column
_MAX_MEAN_STEP = 5  # between the values of a sampled counter; measurements that dense would have ties
_TIME = re.compile(r"(?:time|timestamp|date|year|quarter|month|week|day|hour|minute|second|period|step|cycle)")


def without_identifiers(task: Task) -> Task:
    """The task without its id columns, for a ready-made learner. Features that the user chose by name all stay."""
    if task.has_chosen_features:
        return task
    found = identifiers(task)
    if found and len(found) == len(task.columns):
        raise DataError(
            f"There is nothing to learn from: the only features, {listing(found)}, look like identifiers of the rows. "
            "If they are more than that, name them in the task's features=."
        )
    return task.select(name for name in task.columns if name not in found)._with(left_out=tuple(found))


def identifiers(task: Task) -> list[str]:
    """The features that are nearly unique, and have either a name like an id's or labels without spaces."""
    suspects = [name for name, column in task.columns.items() if _looks_like_id(name, column)]
    others = [column for name, column in task.columns.items() if name not in suspects]

    @cache
    def min_values_with_copies() -> float:
        """How many distinct values an id needs in a table with duplicated rows; infinite in any other table.

        A shop's id repeats too, but then the rows differ, or no other column tells the shops apart.
        """
        n_rows = _count_distinct([*task.columns.values(), Column("integer", target_codes(task))], task)
        are_copies = n_rows >= _MIN_ROWS and _count_distinct(others, task) >= n_rows / 2
        return NEARLY_ALL * n_rows if are_copies else np.inf

    def is_distinct(column: Column) -> bool:
        present = column.read()[~column.is_missing()]
        n_values = len(np.unique(present))
        return n_values >= NEARLY_ALL * max(len(present), task.nrow / 2) or n_values >= min_values_with_copies()

    return [name for name in suspects if is_distinct(task.columns[name])]


def _looks_like_id(name: str, column: Column) -> bool:
    is_certain, is_possible = _by_name(name)
    if column.kind in NUMBERS:
        if not is_possible or not len(values := column.present()) or (values % 1).any():
            return False
        return is_certain or bool(np.ptp(values) < _MAX_MEAN_STEP * len(values))
    if column.kind != "factor":
        return False
    are_codes = len(column.levels) >= _MIN_ROWS and not any(" " in str(label) for label in column.levels[:100])
    return are_codes or is_possible


def _by_name(name: str) -> tuple[bool, bool]:
    """Whether the name is an identifier's, as CustomerID and row_number are, and whether it may be, as loan or S.No.

    Neither holds for price_index, cycle_no or day_id.
    """
    words = [word.lower() for word in _WORD.findall(name)]
    if any(map(_TIME.fullmatch, words)):
        return False, False
    first, last, joined = "".join(words[:1]), "".join(words[-1:]), "".join(words)
    names_an_entity = _KEY.fullmatch(first) and re.fullmatch(_ENTITY, joined.removeprefix(first))
    is_certain = bool(_KEY.fullmatch(last) or _NUMBERED_ENTITY.fullmatch(joined) or names_an_entity)
    is_possible = _KEY.fullmatch(first) or _PERHAPS_A_COUNTER.fullmatch(joined) or _UNNAMED.fullmatch(name)
    return is_certain, is_certain or bool(is_possible)


def _count_distinct(columns: list[Column], task: Task) -> int:
    return len(np.unique(first_equal_rows(columns, task.nrow)))
