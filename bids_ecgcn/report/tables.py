"""Tables as the pages show them: formatted text, with the value that each cell sorts by."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import pandas as pd

from bids_ecgcn.report import formats


@dataclass(frozen=True)
class Column:
    key: str
    title: str
    number: Callable[[Any], str] | None = None  # How to write a number; None for text
    help: str = ""
    style: str = ""  # A class of the style sheet
    below: str = ""  # The key of a second, quieter line
    links: Mapping[str, str] | None = None  # By the cell's text
    written: str = ""  # The key of text that stands for the number, such as a whole interval

    @property
    def numeric(self) -> bool:
        return bool(self.number or self.written)


class Cell(NamedTuple):
    text: str
    order: str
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
    keys = frame.columns.tolist()
    shown = [dict(zip(keys, row, strict=True)) for row in frame.iloc[:most].to_numpy(object)]
    known = [each for each in columns if any(pd.notna(row.get(each.key)) for row in shown)]
    rows = [[_cell(row, column) for column in known] for row in shown]
    return Table(known, rows, len(frame))


def _cell(row: Mapping[str, Any], column: Column) -> Cell:
    value, below = row[column.key], row.get(column.below)
    below = "" if pd.isna(below) else str(below)
    if column.numeric:
        text = column.number(value) if column.number else row[column.written]
        return Cell(text, "" if pd.isna(value) else f"{value:.7g}", below, "")
    text = "" if pd.isna(value) else formats.plain(value)
    return Cell(text, "", below, (column.links or {}).get(text, ""))
