"""The one reader of phenotypes. It is fitted on the training cohort, and saved with the model.

As with scikit-learn's `ColumnTransformer`, `fit` decides which column is what, and `transform`
then reads anyone in that way, whoever else is in their table.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any, Self

import numpy as np
import pandas as pd

from bids_ecgcn.core.data import Array, Scan
from bids_ecgcn.core.errors import InputError, listing
from bids_ecgcn.inputs.phenotypes.columns import (
    as_codes,
    category_if_coded,
    column,
    has_column,
    label_key,
    meaning,
    name_key,
)
from bids_ecgcn.inputs.phenotypes.vocabulary import PLACES, names_a_place
from bids_ecgcn.models.adjustment import (
    AT_BASELINE,
    BASELINE_VALUE,
    BETWEEN_VISITS,
    CHANGES,
    Term,
)
from bids_ecgcn.settings.model import DEMOGRAPHICS

SCANNER = "scanner"
# The numbers that scans can record, so that a table need not
OF_SCANS = ("mean_fd", "repetition_time", "runs", "volumes", "missing_regions")
_NUMBERS = (
    *OF_SCANS,
    *(CHANGES[name] for name in OF_SCANS if name in CHANGES),
    BETWEEN_VISITS,
    BASELINE_VALUE,
)
_PROTOCOL = ("task", "acq", "ce", "rec", "dir")
SCANNER_COLUMN = re.compile(
    r"(mri?)?scanner(id|name|type|model|manufacturer|vendor|software|version|upgrade)?"
    r"|(mri?)(manufacturer|vendor|model)|manufacturers?(modelname)?|vendor|deviceserialnumber"
    r"|(magnetic)?fieldstrength|(head|receive)?coil(name)?|softwareversions?"
)
# Labels such as 1, B or site03, which any study may have given to any place
_PLACE_CODE = re.compile(rf"({PLACES})?\W*([a-z]|[a-z]?\d+)")


class ColumnKind(StrEnum):
    NUMBER = "number"
    CATEGORY = "category"
    CODE = "code"  # A category that the table gives as a whole number


@dataclass(frozen=True)
class PhenotypeEncoder:
    """Which phenotypes a model is given, and how they are read from a table and from scans."""

    kinds: Mapping[str, ColumnKind]
    levels: Mapping[str, Sequence[str]] = field(default_factory=dict)  # As training spelt them
    of_scans: Sequence[str] = OF_SCANS  # Those that are taken from the scans, where they say
    scanner_columns: Sequence[str] | None = None  # Joined into `scanner`; None for all there are
    places: Sequence[str] = ()  # Sites and the like, whose codes hold only in training's data set
    sources: Mapping[str, str] = field(default_factory=dict)  # Columns named by another name
    other_data_set: bool = False  # Whether the people to be read are from another one

    @classmethod
    def fit(
        cls,
        table: pd.DataFrame,
        recorded: pd.DataFrame,
        named: Mapping[str, str],
        harmonized: str | None,
        withheld: str | None,
    ) -> Self:
        """Choose the usual phenotypes and the `named` ones, where anybody has a value.

        `recorded` is what the scans say of the table's rows, and `named` gives each phenotype's
        column. `harmonized` is always a category. `withheld` is the outcome's column: if it is age
        or site, say, that is no phenotype unless it is `named`.
        """
        machine = scanner_columns_in(table)
        of_scans = [str(name) for name in recorded if name != "session"]
        if withheld in machine:
            machine.remove(withheld)
            of_scans = [name for name in of_scans if name != SCANNER]
        usual = [name for name in DEMOGRAPHICS if has_column(table, name)]
        usual += [name for name in (*AT_BASELINE, BETWEEN_VISITS) if name in table]
        if _repetition_time(table) is not None:
            usual.append("repetition_time")
        if machine:
            usual.append(SCANNER)
        same = {name_key(withheld), meaning(withheld)} if withheld else set()
        usual = [name for name in (*usual, *of_scans) if name_key(name) not in same]
        first = [name for name in DEMOGRAPHICS if name in (*usual, *named)]

        kinds = {}
        for name in dict.fromkeys([*first, *named, *usual]):
            if name in of_scans or (name in usual and name not in DEMOGRAPHICS):
                kinds[name] = ColumnKind.NUMBER if name in _NUMBERS else ColumnKind.CATEGORY
            else:
                values = column(table, named.get(name, name), categorical=name == harmonized)
                kinds[name] = _kind(values)
        sources = {name: source for name, source in named.items() if source != name}
        encoder = cls(kinds, {}, of_scans, machine, sources=sources)
        known = encoder.transform(table, recorded).dropna(axis=1, how="all")
        kinds = {name: kind for name, kind in kinds.items() if name in known}
        categories = [name for name in kinds if kinds[name] is not ColumnKind.NUMBER]
        levels = {name: sorted(known[name].dropna().unique()) for name in categories}
        places = [name for name in categories if name == harmonized or names_a_place(name)]
        return replace(encoder, kinds=kinds, levels=levels, places=sorted({"site", *places}))

    def only(self, terms: Iterable[Term]) -> Self:
        """Keep only a model's terms and their levels, which omit categories too small to share."""
        levels = {term.name: term.levels for term in terms}
        kinds = {name: self.kinds[name] for name in levels}
        return replace(self, kinds=kinds, levels=levels)

    def transform(self, table: pd.DataFrame, recorded: pd.DataFrame) -> pd.DataFrame:
        """(row, phenotype): numbers as floats, categories as text, and NaN where not known."""
        return self.with_scans(self.stated(table), recorded)

    def stated(self, table: pd.DataFrame) -> pd.DataFrame:
        """The first half of `transform`: the phenotypes that the table has a column for."""
        found = {name: self._stated(table, name) for name in self.kinds}
        present = {name: values.array for name, values in found.items() if values is not None}
        return pd.DataFrame(present, table.index)

    def with_scans(self, stated: pd.DataFrame, recorded: pd.DataFrame) -> pd.DataFrame:
        """The second half of `transform`. What the scans record overrides the table."""
        known = {}
        for name, kind in self.kinds.items():
            unknown = pd.Series(np.nan, stated.index, float if kind is ColumnKind.NUMBER else "str")
            values = stated.get(name, unknown)
            if name in self.of_scans and name in recorded:
                own = recorded[name].set_axis(stated.index)
                values = _joined([values, own]) if name == SCANNER else own.fillna(values)
            known[name] = (values if kind is ColumnKind.NUMBER else self._spelt(name, values)).array
        return pd.DataFrame(known, stated.index)

    def is_foreign(self, name: str, values: pd.Series) -> pd.Series:
        """Which values are another data set's codes for a site, such as 1 or B."""
        if not self.other_data_set or name not in self.places:
            return pd.Series(False, values.index)
        codes = [
            each for each in values.dropna().unique() if _PLACE_CODE.fullmatch(label_key(each))
        ]
        return values.isin(codes)

    def note_on_sites(self, stated: pd.DataFrame) -> str | None:
        """What to tell someone whose sites count as new, though training had the same codes."""
        for name in (name for name in self.places if name in stated):
            trained = set(map(label_key, self.levels[name]))
            foreign = stated[name][self.is_foreign(name, stated[name])].unique()
            shared = sorted(each for each in foreign if label_key(each) in trained)
            if shared:
                return (
                    f"People whose {name} is {listing(shared)} count as from a new {name}, because "
                    "any data set can use such codes. If they mean what they did in training, give "
                    "--same-sites."
                )
        return None

    def state(self) -> dict[str, Any]:
        """The form in which it is saved. docs/formats.md describes it."""
        columns = [
            {"Name": name, "Kind": str(kind), "Levels": list(self.levels.get(name, ()))}
            for name, kind in self.kinds.items()
        ]
        return {
            "Columns": columns,
            "FromScans": list(self.of_scans),
            "ScannerColumns": self.scanner_columns,
            "Places": list(self.places),
            "Sources": dict(self.sources),
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Self:
        kinds = {each["Name"]: ColumnKind(each["Kind"]) for each in state["Columns"]}
        levels = {each["Name"]: each["Levels"] for each in state["Columns"]}
        keys = ("FromScans", "ScannerColumns", "Places", "Sources")
        return cls(kinds, levels, *(state[key] for key in keys))

    def _stated(self, table: pd.DataFrame, name: str) -> pd.Series | None:
        kind = self.kinds[name]
        if name == "repetition_time":
            return _repetition_time(table)
        if name == SCANNER and kind is ColumnKind.CATEGORY:
            return self._scanner(table)
        sources = (self.sources.get(name, name), name)
        source = next((each for each in sources if has_column(table, each)), None)
        if source is None:
            return None
        if kind is ColumnKind.CATEGORY:
            return column(table, source, categorical=True)
        if name in self.of_scans and name != "mean_fd":
            with suppress(InputError):  # Scans always give these counts, so no table is refused.
                return number_column(table, source)
            return None
        values = number_column(table, source)
        return as_codes(values) if kind is ColumnKind.CODE else values

    def _scanner(self, table: pd.DataFrame) -> pd.Series | None:
        """Without training's columns, a table may give the whole text, as cohort.tsv does."""
        names = scanner_columns_in(table) if self.scanner_columns is None else self.scanner_columns
        names = [name for name in names if has_column(table, name)]
        if not names and has_column(table, SCANNER) and self.levels.get(SCANNER):
            whole = column(table, SCANNER, categorical=True)
            return whole.where(self._spelt(SCANNER, whole).isin(self.levels[SCANNER]))
        return _joined([column(table, name, categorical=True) for name in names]) if names else None

    def _spelt(self, name: str, values: pd.Series) -> pd.Series:
        """Categories as training spelt them. Another data set's codes for sites become NaN."""
        spellings = {label_key(level): level for level in self.levels.get(name, ())}
        spelt = values.map(lambda each: spellings.get(label_key(each), each), na_action="ignore")
        return spelt.astype("str").mask(self.is_foreign(name, values))


def recorded_of(runs: Sequence[Scan]) -> dict[str, float | str]:
    """What one row's runs say of motion and acquisition. `session` never becomes a phenotype."""

    def mean(values: list[float | None]) -> float:
        known = [value for value in values if value is not None]
        return float(np.mean(known)) if known else np.nan

    protocols = {
        "_".join(f"{key}-{scan.entities[key]}" for key in _PROTOCOL if key in scan.entities)
        for scan in runs
    }
    texts = {
        SCANNER: " ".join(sorted({scan.scanner for scan in runs} - {""})),
        "preprocessing": "; ".join(sorted({scan.preprocessing for scan in runs} - {""})),
        "session": " ".join(sorted({scan.entities.get("ses", "") for scan in runs} - {""})),
    }
    return {
        "mean_fd": mean([scan.mean_fd for scan in runs]),
        "repetition_time": round(mean([scan.repetition_time for scan in runs]), 3),
        "runs": float(len(runs)),
        "protocol": " ".join(sorted(protocols)),
        **{name: text for name, text in texts.items() if text},
    }


def series_facts(series: Sequence[Array], precomputed: bool = False) -> dict[str, list[float]]:
    """The phenotypes that the series themselves show. A precomputed matrix has no volumes."""
    missing = {"missing_regions": [float(np.isnan(each).all(axis=0).sum()) for each in series]}
    if precomputed:
        return missing
    return {"volumes": [float(np.isfinite(each).any(axis=1).sum()) for each in series]} | missing


def number_column(table: pd.DataFrame, name: str) -> pd.Series:
    """A column that a model takes as a number."""
    values = column(table, name)
    if values.notna().any() and not pd.api.types.is_numeric_dtype(values):
        source = table.attrs.get("source", "the participants table")
        raise InputError(
            f"The model takes {name} as a number, but {source} has "
            f"{listing(values.dropna().unique(), 3)}. Give numbers, or n/a."
        )
    return values.astype(float)


def _kind(values: pd.Series) -> ColumnKind:
    if not pd.api.types.is_numeric_dtype(values):
        return ColumnKind.CATEGORY
    is_number = pd.api.types.is_numeric_dtype(category_if_coded(values))
    return ColumnKind.NUMBER if is_number else ColumnKind.CODE


def _repetition_time(table: pd.DataFrame) -> pd.Series | None:
    found = (column(table, name) for name in ("tr", "repetition_time") if has_column(table, name))
    return next(filter(pd.api.types.is_numeric_dtype, found), None)


def scanner_columns_in(table: pd.DataFrame) -> list[str]:
    return [str(name) for name in table if SCANNER_COLUMN.fullmatch(name_key(str(name)))]


def _joined(parts: Sequence[pd.Series]) -> pd.Series:
    """Join each row's texts with spaces."""
    texts = []
    for row in zip(*parts, strict=True):
        texts.append(" ".join(filter(pd.notna, row)) or None)
    return pd.Series(texts, parts[0].index, "str")
