"""Fill a template, and lay out its tables. Every value is escaped, so users' text stays text."""

import base64
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined, select_autoescape

from bids_ecgcn import __version__
from bids_ecgcn.core import formats
from bids_ecgcn.settings.participant import LONGEST_TR

_FILTERS = (
    *("fixed", "significant", "signed", "percent", "p_value", "p_equals", "interval"),
    *("plain", "counted", "joined", "variable", "variables"),
)


@dataclass(frozen=True)
class Column:
    """How a table shows one column of a data frame."""

    key: str
    title: str
    number: Callable[[Any], str] | None = None  # How to write a number; None for text
    help: str = ""
    style: str = ""  # A class of the style sheet
    below: str = ""  # The key of a second, quieter line
    links: Mapping[str, str] | None = None  # By the cell's text
    written: str = ""  # The key of text that stands for the number, such as a whole interval
    missing: str = formats.MISSING  # In place of a `number` that is not known

    @property
    def numeric(self) -> bool:
        return bool(self.number or self.written)


class Cell(NamedTuple):
    text: str
    order: str  # The number that the page sorts by
    below: str
    link: str


@dataclass(frozen=True)
class Table:
    columns: Sequence[Column]
    rows: Sequence[Sequence[Cell]]
    total: int  # More than the rows when the table was cut short

    def __len__(self) -> int:
        return len(self.rows)


def table(frame: pd.DataFrame, columns: Sequence[Column], most: int | None = None) -> Table:
    """The first `most` rows. A column that is absent or has no value at all is left out."""
    shown = frame.iloc[:most]
    known = [each for each in columns if each.key in shown and shown[each.key].notna().any()]
    rows = [[_cell(row, column) for column in known] for row in shown.to_dict("records")]
    return Table(known, rows, len(frame))


def render(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(values)


def data_uri(content: bytes, kind: str) -> str:
    """An image to embed, so that the page needs no other file."""
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def _cell(row: Mapping[str, Any], column: Column) -> Cell:
    value = row[column.key]
    below = row.get(column.below)
    below = "" if pd.isna(below) else str(below)
    if column.numeric:
        if pd.isna(value):
            return Cell(row.get(column.written, column.missing), "", below, "")
        text = column.number(value) if column.number else row[column.written]
        return Cell(text, f"{value:.7g}", below, "")
    text = "" if pd.isna(value) else formats.plain(value)
    return Cell(text, "", below, (column.links or {}).get(text, ""))


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=select_autoescape(["html"]),
        undefined=StrictUndefined,
        lstrip_blocks=True,
    )
    environment.filters |= {name: getattr(formats, name) for name in _FILTERS}
    environment.globals |= {"version": __version__, "longest_tr": LONGEST_TR}
    return environment
