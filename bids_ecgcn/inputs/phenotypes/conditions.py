"""Parse the conditions of `--include`, such as `mean_fd <= 0.2 and site in NYU, UCLA`.

A condition is in disjunctive normal form: comparisons joined by `and`, in alternatives joined by
`or`, without brackets. It is parsed, and never run as code.
"""

import operator
import re
from dataclasses import dataclass
from typing import Self

import pandas as pd

from bids_ecgcn.core.errors import InputError, listing
from bids_ecgcn.inputs.phenotypes.columns import MISSING, column, label_key

ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_SIGNS = {"=": "in", "==": "in", "!=": "not in", "<>": "not in", **{each: each for each in ORDERS}}
_MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<="}
_TYPOGRAPHY = str.maketrans(
    {"\u2264": "<=", "\u2265": ">=", "\u2260": "!=", "\u201c": '"', "\u201d": '"'}
)
# An apostrophe within a word, as in Alzheimer's, opens no quotation.
_QUOTED = r"""(?<!\w)(?:"[^"]*"|'[^']*'|`[^`]*`)"""
_SIGN = r"[<>!=~]+"
_OR = r"(?i:\sor\s)|\|\|?"
_AND = r"(?i:\sand\s)|&&?"
_IN = r"(?i:\s(?:not\s+)?in(?=[\s(\[]))"


@dataclass(frozen=True)
class Comparison:
    column: str
    relation: str  # One of ORDERS, `in` or `not in`
    values: tuple[str, ...]

    def holds(self, values: pd.Series, known: pd.Series) -> pd.Series:
        """Whoever has no value fails, unless `in` lists n/a. `known` is the whole column."""
        texts = [text for text in self.values if text.lower() not in MISSING]
        if self.relation in ORDERS:
            if not pd.api.types.is_numeric_dtype(values) and values.notna().any():
                raise InputError(
                    f"{self.column} holds labels ({listing(values.dropna().unique(), 4)}), which "
                    f"{self.relation} cannot compare. Use ==, != or in."
                )
            return ORDERS[self.relation](values.astype(float), self._number(self.values[0]))
        if pd.api.types.is_numeric_dtype(values):
            listed = values.isin([self._number(text) for text in texts])
        else:
            keys = values.map(label_key, na_action="ignore")
            listed = keys.isin([self._label(text, known) for text in texts])
        if self.relation == "not in":
            return ~listed & values.notna()
        lists_missing = len(texts) < len(self.values)
        return listed | (values.isna() & lists_missing)

    def _read(self, text: str) -> pd.Series:
        """Read as a cell of the column: `female` is F, and 24 under `age_months` is 2 years."""
        return column(pd.DataFrame({self.column: [text]}), self.column)

    def _number(self, text: str) -> float:
        refusal = InputError(f"{self.column} holds numbers, and cannot be {text!r}.")
        try:
            number = self._read(text).iloc[0]
        except InputError:
            raise refusal from None
        if isinstance(number, str) or pd.isna(number):
            raise refusal
        return float(number)

    def _label(self, text: str, known: pd.Series) -> str:
        labels = {label_key(each): each for each in sorted(known.dropna().unique())}
        if label_key(text) in labels:
            return label_key(text)
        key = label_key(str(self._read(text).iloc[0]))
        if key in labels:
            return key
        found = listing(labels.values(), 30) or "none"
        raise InputError(f"{self.column} has no value {text!r}; it has {found}.")


@dataclass(frozen=True)
class Condition:
    """It holds when all the comparisons of any one alternative do."""

    text: str
    alternatives: tuple[tuple[Comparison, ...], ...]

    @classmethod
    def parse(cls, text: str) -> Self:
        plain = text.translate(_TYPOGRAPHY)
        try:
            alternatives = tuple(map(_conjunction, _parts(_OR, plain)))
        except ValueError:
            raise InputError(f"--include cannot read {text!r}. {_fault(plain)}") from None
        return cls(" ".join(text.split()), alternatives)

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(each.column for own in self.alternatives for each in own))


def _fault(text: str) -> str:
    """Why a condition could not be parsed, and the remedy."""
    unknown = [sign for sign in _split(_SIGN, text)[1::2] if sign not in _SIGNS]
    if unknown:
        meant = unknown[0][::-1] if unknown[0][::-1] in _SIGNS else "<, <=, >, >=, == or !="
        return f"{unknown[0]} is not a comparison; write {meant}."
    parts = _parts(f"{_OR}|{_AND}", text)
    if any(part.strip().startswith("(") for part in parts):
        return "Remove the brackets, which cannot group conditions; give each group on its own."
    if any(sum(map(_compares, _parts(",", part))) > 1 for part in parts):
        return 'A comma cannot join conditions; write "and" or "or" between them.'
    if len(text.split()) == 1:  # The shell splits a condition that has no quotes into words.
        return 'Put each whole condition in quotes, as in "mean_fd <= 0.2".'
    return (
        'Each part needs a column, a comparison and a value, as in "mean_fd <= 0.2", '
        '"site in NYU, UCLA" or "sex == F and age >= 18".'
    )


def _compares(text: str) -> bool:
    return len(_split(f"{_SIGN}|{_IN}", text)) > 1


def _conjunction(text: str) -> tuple[Comparison, ...]:
    return tuple(each for part in _parts(_AND, text) for each in _comparisons(part))


def _comparisons(text: str) -> list[Comparison]:
    """`a < 1`, `1 < a <= 2` or `a in x, y`. Anything else is a ValueError."""
    if text.strip().startswith("("):
        raise ValueError(text)
    match [each.strip() for each in _split(_SIGN, text)]:
        case [name, sign, value] if sign in ORDERS and _is_number(name):
            return [Comparison(_bare(value), _MIRRORED[sign], (name,))]
        case [name, sign, value] if sign in _SIGNS:
            return [Comparison(_bare(name), _SIGNS[sign], (_bare(value),))]
        case [low, one, name, other, high] if one in ORDERS and other in ORDERS:
            first = Comparison(_bare(name), _MIRRORED[one], (_bare(low),))
            return [first, Comparison(_bare(name), other, (_bare(high),))]
        case [whole]:
            *before, word, listed = _split(_IN, whole)
            listed = re.sub(r"^\((.*)\)$|^\[(.*)\]$", r"\1\2", listed.strip())
            values = tuple(map(_bare, _parts(",", listed)))
            return [Comparison(_bare("".join(before)), " ".join(word.lower().split()), values)]
    raise ValueError(text)


def _parts(separator: str, text: str) -> list[str]:
    return _split(separator, text)[::2]


def _split(separator: str, text: str) -> list[str]:
    """The parts with the separators between them. Nothing in quotes separates."""
    parts = []
    start = 0
    for found in re.finditer(f"{_QUOTED}|({separator})", text):
        if found[1]:
            parts += [text[start : found.start()], found[1]]
            start = found.end()
    return [*parts, text[start:]]


def _bare(text: str) -> str:
    text = text.strip()
    if not text:
        raise ValueError(text)
    return text[1:-1] if re.fullmatch(_QUOTED, text) else text


def _is_number(text: str) -> bool:
    return bool(re.fullmatch(r"[+-]?[\d.,]+", text))
