"""Telling labels from numbers and dates that were read as text, and from each other."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence

from torchpipes.data.labels import folded
from torchpipes.errors import DataError, listing

FEW_LEVELS = 20  # up to here, whole numbers in text such as "1", "2", "3+" pass as labels
_SAMPLE = 2000
_MOSTLY = 0.9
_FEW_UNITS = 3

_NA_STRINGS = frozenset({"-", "--", ".", "?", "\u2013", "\u2014", "#n/a", "n/a", "n.a.", "na", "nan", "null"})
_NA_STRINGS |= {"#div/0!", "#value!", "#ref!", "#num!", "#name?"}  # a spreadsheet's failed formulas
_PLACEHOLDERS = _NA_STRINGS | {"none", "missing", "unknown"}  # these three may be answers as well
_NUMBER = re.compile(
    r"[(+\-\u2212<>]? ?(?:[$€£¥₹]|R\$|USD|EUR|GBP|CHF)?\s?[+\-\u2212]?(?:\d[\d.,'\u2019\s]*|[.,]\d+)(?:[eE][+\-]?\d+)?"
    r"\s?(?:[%$€£¥₹]|USD|EUR|GBP|CHF)?[)\-]?"
)
_QUANTITY = re.compile(r"[+\-]?\d[\d.,]*( ?[^\W\d_][\w/²³]{0,4}| ?°[CF]?)")
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? )?"
_CLOCK = r"\d\d?:\d\d(?::\d\d(?:\.\d+)?)?(?: ?[ap]m)?"
_DATE = re.compile(
    rf"{_WEEKDAY}(?:\d{{4}}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.](?:\d\d){{1,2}}"
    rf"|\d\d?[- ]{_MONTH}[- ,]+(?:\d\d){{1,2}}"
    rf"|{_MONTH} +\d\d?,? (?:{_CLOCK} (?:\S+ )?)?\d{{4}})(?:[T ,]+\d\d?:\d\d.*)?",
    re.IGNORECASE,
)
# Few of these may well be labels, such as time slots or price bands.
_MONTH_OR_TIME = re.compile(
    rf"\d{{4}}[-/](?:0[1-9]|1[0-2])|(?:(?:0?[1-9]|1[0-2])[-/]|{_MONTH}[- ])\d{{4}}|{_CLOCK}", re.IGNORECASE
)
_AMOUNT = re.compile(r"[+\-]?[$€£¥₹] ?\d[\d.,]* ?(?:[kmbt]|mn|bn|million|billion)?", re.IGNORECASE)
_FRACTION = re.compile(r"[+\-]?\d+\.\d+")
_DECLARE = 'If the values are labels, declare that with .astype("category").'


def refuse_disguised_values(name: str, labels: Sequence[str]) -> None:
    """Raise if the distinct texts of a column are really numbers or dates."""
    sample = labels[:: len(labels) // _SAMPLE + 1]
    texts = [text for text in sample if text.casefold() not in _PLACEHOLDERS]
    are_many = len(labels) > FEW_LEVELS
    dates = [text for text in texts if _DATE.fullmatch(text) or (are_many and _MONTH_OR_TIME.fullmatch(text))]
    if dates and len(dates) >= _MOSTLY * len(texts):
        raise DataError(
            f"The column {name!r} holds dates as text, such as {dates[0]!r}. "
            f"Convert it with pandas.to_datetime and the right format. {_DECLARE}"
        )
    if are_many and texts and _are_measurements(texts):
        raise DataError(f"{numbers_as_text(name, labels)} {_DECLARE}")
    numbers = [text for text in texts if _NUMBER.fullmatch(text) and not re.fullmatch(r"0\d+", text)]
    mostly_numbers = len(numbers) >= min(_MOSTLY * len(texts), max(len(texts) - 1, 3))
    is_short_list = len(labels) <= FEW_LEVELS and all(re.fullmatch(r"[-<>]?\d+", text) for text in numbers)
    has_only_na_besides = len(numbers) == len(texts) and any(text.casefold() in _NA_STRINGS for text in sample)
    if numbers and mostly_numbers and (has_only_na_besides or not is_short_list):
        raise DataError(f"{numbers_as_text(name, labels)} {_DECLARE}")


def _are_measurements(texts: Sequence[str]) -> bool:
    """Whether texts are numbers with units, sums of money, or fractions with remarks among them."""
    units = Counter(found[1] for found in map(_QUANTITY.fullmatch, texts) if found)
    spaced = sum([count for unit, count in units.most_common() if unit.startswith(" ")][:_FEW_UNITS])
    amounts, fractions = (sum(1 for text in texts if kind.fullmatch(text)) for kind in (_AMOUNT, _FRACTION))
    return max([amounts, spaced, *units.values()]) >= _MOSTLY * len(texts) or 2 * fractions > len(texts)


def numbers_as_text(name: str, cells: Sequence[object]) -> str:
    """A message that shows the cell that kept a column from being read as numbers."""
    culprit = next((cell for cell in cells if not _is_number(cell)), cells[0])
    return (
        f"The column {name!r} should hold numbers but has text, such as {culprit!r}. Read it with the right "
        "decimal=, thousands= and na_values=, or clean it and use pandas.to_numeric."
    )


def _is_number(cell: object) -> bool:
    try:
        float(str(cell))
    except ValueError:
        return False
    return True


def refuse_variant_spellings(name: str, labels: Iterable[Hashable]) -> None:
    """Raise if labels differ only in case or spacing: they may or may not be the same."""
    variants = defaultdict(list)
    for label in labels:
        variants[folded(str(label))].append(label)
    for spellings in variants.values():
        if len(spellings) > 1:
            raise DataError(
                f"The column {name!r} spells a label in several ways: {listing(spellings)}. Unify them, as with "
                '.str.split().str.join(" ").str.casefold(), or declare them distinct with .astype("category").'
            )
