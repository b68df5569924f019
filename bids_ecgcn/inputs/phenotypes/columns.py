"""Find a table's columns by the names that users type, and read their cells as values.

A table of people is a DataFrame of cells as they were typed: text, NaN, or a `Conflict`. Nothing is
parsed until `column` is asked for it, so a bad cell stops only an analysis that reads that cell.
`column` returns floats (ages in years) or text, with NaN for every spelling of "missing".
"""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import lru_cache

import pandas as pd
from pandas.api.types import is_numeric_dtype

from bids_ecgcn.core.errors import BadCell, InputError, listing

MISSING = frozenset({"", "n/a", "#n/a"})
MISSING_CODES = (-999, -9999)
# These mean "not known" where a number or a sex is expected. Elsewhere they are labels.
UNKNOWN = frozenset(
    {"na", "n.a.", "nan", "none", "null", "missing", "unknown", "unk", "?", ".", "-", "--"}
    | {"\u2013", "\u2014"}
)
AGE_CODES_FOR_UNKNOWN = (-1, -9, -99, *MISSING_CODES, 999, 9999)
OLDEST = 125
PER_YEAR = {
    **dict.fromkeys(("", "y", "yr", "yrs", "yo", "year", "years"), 1.0),
    **dict.fromkeys(("m", "mo", "mos", "mth", "mths", "month", "months"), 12.0),
    **dict.fromkeys(("w", "wk", "wks", "week", "weeks"), 365.25 / 7),
    **dict.fromkeys(("d", "day", "days"), 365.25),
}
SEXES = {
    **dict.fromkeys(("f", "female", "fem", "woman", "women", "w", "girl"), "F"),
    **dict.fromkeys(("m", "male", "man", "men", "boy"), "M"),
    **dict.fromkeys(("o", "other"), "O"),
}

_DAY_AND_MONTH = ("%d-%m", "%m-%d", "%d-%b", "%b-%d", "%d-%B", "%B-%d")
DATE_FORMATS = (  # With hyphens for all separators
    *("%Y-%m-%d", "%Y-%b-%d"),
    *(f"{start}-{year}" for start in _DAY_AND_MONTH for year in ("%Y", "%y")),
    *("%d%b%Y", "%d%b%y"),  # As Stata and SAS write them
    *("%Y-%m", "%m-%Y", "%b-%Y", "%B-%Y", "%b-%y"),
)
_PLAIN = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.IGNORECASE)
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}([, '\u2019]\d{3})+(\.\d*)?")
_AGE = re.compile(r"[>\u2265]?=? ?(-?[\d.,]+)(?: ?[-\u2013] ?([\d.,]+))? ?\+? ?([a-z]*)\.?")
_SWAP = str.maketrans(",.", ".,")


_UNITS = (*PER_YEAR, *(f"in{unit}" for unit in PER_YEAR if unit))
_AGES = ("age{}", "ageatscan{}", "age{}atscan", "scanage{}", "ageatmri{}", "ageatbaseline{}")
_NDA_AGE = "interviewage"  # The NIMH Data Archive defines it in months.
SYNONYMS = {
    "age": (*(age.format(unit) for age in (*_AGES, "baselineage{}") for unit in _UNITS), _NDA_AGE),
    "sex": ("sex", "gender", "sexatbirth", "biologicalsex", "sexmf", "gendermf", "mf"),
    "site": ("site", "siteid", "sitename", "scansite", "center", "centre", "institution"),
    "meanfd": ("meanfd", "fdmean", "funcmeanfd", "meanframewisedisplacement", "meanfdmm"),
    "session": ("session", "sessionid"),
}
# With more bad cells than this, it is the column that is wrong, as with ages in months.
FEW_BAD_ROWS = 2
SHARE_OF_BAD_ROWS = 0.05
# Whole numbers are codes when there are at most this many, with this many people to each.
MOST_CODES = 10
PEOPLE_PER_CODE = 4
# Counts and measurements of the scans, as `name_key` spells them
_QUANTITIES = ("repetitiontime", "tr", "volumes", "runs", "missingregions", "missingfeatures")


@dataclass(frozen=True)
class Conflict:
    """A cell whose value the study's tables do not settle, as when two of them disagree.

    It stays with its row through any selection or new index. `column` refuses it with `reason`.
    """

    reason: str


def column(table: pd.DataFrame, name: str, categorical: bool = False) -> pd.Series:
    """A column under the table's own name for it: floats if it holds numbers, else text.

    Ages are in years. Sex, site and session are always text, as is any column with `categorical`.
    """
    found = [_values(table[name], categorical) for name in matching_columns(table, name)]
    source = table.attrs.get("source", "The participants table")
    if not found:
        present = listing(table.columns, 30) or "none"
        raise InputError(f"{source} has no column {name!r}; it has {present}.")
    if not all(values.equals(found[0]) for values in found):
        names = listing(str(values.name).strip() for values in found)
        raise InputError(
            f"{source} has several columns for {name!r} ({names}); rename or drop one."
        )
    if meaning(str(found[0].name)) == "site" and _saved_by_r(table):
        return found[0].mask(found[0] == "NA")
    return found[0]


def has_column(table: pd.DataFrame, name: str) -> bool:
    return bool(matching_columns(table, name))


def matching_columns(table: pd.DataFrame, name: str) -> list[str]:
    """The columns that `name` means: by its own spelling if there are any, else by a synonym."""
    names = [str(found) for found in table.columns]
    exact = [found for found in names if found.strip() == name.strip()]
    if exact:
        return exact
    # A remark in brackets, as in "Sex (1 = male)", is not part of the name.
    keys = {found: (name_key(found), _bare_key(found)) for found in names}
    for key in SYNONYMS.get(name_key(name), (name_key(name),)):
        same = [found for found in names if key in keys[found]]
        if same:
            return same
    return []


def meaning(name: str) -> str | None:
    """Which of age, sex, site, meanfd and session a column is, if any."""
    keys = {name_key(name), _bare_key(name)}
    return next((known for known, names in SYNONYMS.items() if keys.intersection(names)), None)


def units_of(table: pd.DataFrame) -> dict[str, str]:
    """The unit of each column that has one: its sidecar's, or years, in which any age is read."""
    stated = table.attrs.get("units", {})  # By `name_key`
    units = {str(name): stated[name_key(name)] for name in table if name_key(name) in stated}
    ages = [str(name) for name in table if meaning(str(name)) == "age"]
    return units | dict.fromkeys([*ages, "age"] if ages else [], "years")


def with_names_of(names: Iterable[str], table: pd.DataFrame) -> pd.DataFrame:
    """Spell the columns of `table` as `names` do, where only case or punctuation differs.

    Synonyms stay apart, since their units or codes may differ.
    """
    own = {name_key(name): name for name in names}
    table = table.rename(columns=lambda name: own.get(name_key(str(name)), name))
    return table.loc[:, ~table.columns.duplicated()]


def category_if_coded(values: pd.Series) -> pd.Series:
    """A few distinct whole numbers, such as batches 1, 2 and 3, as text. Any other column as it is.

    A column that is a quantity by its name, such as age or the number of runs, stays one.
    """
    name = str(values.name)
    if not is_numeric_dtype(values) or meaning(name) in ("age", "meanfd"):
        return values
    known = values.dropna().astype(float)
    few = 0 < known.nunique() <= min(MOST_CODES, len(known) / PEOPLE_PER_CODE)
    if not few or (known % 1).any() or name_key(name) in _QUANTITIES:
        return values
    return as_codes(values)


def as_codes(values: pd.Series) -> pd.Series:
    """Numbers as text, with no decimals after a whole number."""
    return values.astype(float).map("{:.15g}".format, na_action="ignore").astype("str")


def bad_rows(table: pd.DataFrame, read: Callable[[pd.DataFrame], object]) -> dict[str, str]:
    """The error message of each row in which `read` meets a bad cell.

    If there are more than a few, the whole column is at fault, and the error is raised.
    """
    bad: dict[str, str] = {}
    while True:
        try:
            read(table.drop(index=list(bad)))
        except BadCell as error:
            too_many = len(bad) >= max(FEW_BAD_ROWS, SHARE_OF_BAD_ROWS * len(table))
            if too_many or error.row not in table.index:
                raise
            bad[str(error.row)] = str(error)
        else:
            return bad


def conflicts_in(cells: pd.Series) -> pd.Series:
    """The cells that are a `Conflict`. Only a column of dtype object can hold one."""
    if cells.dtype != object:
        return cells.iloc[:0]
    return cells[[isinstance(cell, Conflict) for cell in cells]]


def parse_number(text: str, decimal_comma: bool = False) -> float | None:
    """The finite number that `text` spells with the given decimal mark, if any."""
    text = unicodedata.normalize("NFKC", text).replace("\u2212", "-").removesuffix("%").strip()
    text = text.translate(_SWAP) if decimal_comma else text
    if _GROUPED.fullmatch(text):
        text = re.sub(r"[, '\u2019]", "", text)
    return float(text) if _PLAIN.fullmatch(text) and math.isfinite(float(text)) else None


def without_codes(cells: pd.Series, declared: Collection[str] = ()) -> pd.Series:
    """Replace missing-value codes (n/a, -999 and the `declared` ones) by NaN, however spelt."""
    words = MISSING | {label_key(code) for code in declared}
    codes = {*MISSING_CODES, *(parse_number(code) for code in declared)} - {None}

    def is_code(text: str) -> bool:
        readings = {parse_number(text), parse_number(text, decimal_comma="," in text)}
        return label_key(text) in words or not codes.isdisjoint(readings)

    texts = cells.dropna().unique()
    if not declared:  # Only a sign followed by nines can be a code, so parse no other cell.
        texts = [text for text in texts if "9" in text[1:4] and not text[0].isdigit()]
    return cells.mask(cells.isin(list(filter(is_code, texts))) | cells.str.lower().isin(MISSING))


def mostly_numbers(cells: pd.Series) -> bool:
    known = _known(cells).dropna()
    return sum(bool(_readings(text)) for text in known) > len(known) / 2


def numbers(cells: pd.Series) -> pd.Series:
    """Floats. The column's other cells decide whether 1,234 has a decimal comma."""
    cells = _known(cells)
    readings = {text: _readings(text) for text in cells.dropna().unique()}
    # Cells that can be read only one way show which decimal mark the column has.
    shown = {comma for found in readings.values() if len(found) == 1 for comma in found}
    decimal_comma = shown == {True}
    values = {}
    for text, found in readings.items():
        if not found:
            raise _refusal(cells, text, "is not a number. Correct it, or write n/a")
        if len(set(found.values())) > 1 and len(shown) != 1 and "," in text:
            raise _refusal(cells, text, "may have a decimal or a thousands comma. Use a point")
        values[text] = found.get(decimal_comma, found.get(not decimal_comma))
    parsed = cells.map(values).astype(float)
    return parsed.mask(parsed.isin(MISSING_CODES))  # Under decimal commas, -9.999 is -9999.


def ages(cells: pd.Series) -> pd.Series:
    """Years. `89+` is 89, a band such as `20-25` is its middle, and `18 months` is 1.5."""
    cells = _known(cells)
    return cells.map({text: _age(cells, text) for text in cells.dropna().unique()}).astype(float)


def age_unit(text: str) -> str:
    """The one unit other than years that a heading such as `Age (wks) at scan` names, if any."""
    text = re.sub(r"(?i)age_?(in)?|(?<=[a-z])(?-i:(?=[A-Z][a-z]))", " ", text).lower()
    units = {PER_YEAR[word]: word for word in re.findall("[a-z]+", text) if word in PER_YEAR}
    return units.popitem()[1] if len(units) == 1 and 1 not in units else ""


def days(cells: pd.Series) -> pd.Series | None:
    """Days since the first date, if most of the text cells are dates. Others are NaN.

    The whole column decides whether the day or the month comes first.
    """
    dates_only = cells.str.replace(r"[T :]\d+:\d.*|(?<=\d)(st|nd|rd|th)\b", "", regex=True)
    plain = dates_only.str.replace(r"[./, -]+", "-", regex=True)
    readings = [pd.to_datetime(plain, format=each, errors="coerce") for each in DATE_FORMATS]
    dates = max(readings, key=pd.Series.count)
    if dates.count() <= cells.count() / 2:
        return None
    return (dates - dates.min()) / pd.Timedelta(days=1)


def categories(cells: pd.Series) -> pd.Series:
    """Text, with each label's variants under its commonest spelling."""
    counts = Counter(cells.dropna())
    spelling: dict[str, str] = {}
    for text in sorted(counts, key=lambda text: (-counts[text], text)):
        spelling.setdefault(label_key(text), text)
    return cells.map({text: spelling[label_key(text)] for text in counts}).astype("str")


def sexes(cells: pd.Series) -> pd.Series:
    """F, M or O where the cell says so; other codes stay categories of their own."""
    known = _known(cells)
    return categories(known.map(lambda text: SEXES.get(label_key(text), text), "ignore"))


def odd_sexes(values: pd.Series) -> pd.Series:
    """The values from `sexes` that may be typing slips. A table's own two codes are not."""
    counts = values.value_counts()
    usual = [code for code in counts.index[:2] if counts[code] > min(2, counts.iloc[0] - 1)]
    return values[~values.isin([*SEXES.values(), *usual])].dropna()


def name_key(name: str) -> str:
    """A name without its case, spaces and punctuation."""
    return re.sub(r"[\W_]+", "", name.casefold())


@lru_cache(2**16)
def label_key(text: str) -> str:
    """The key that a label's spellings share: `MDD` and `mdd`, `Site A` and `site_a`.

    Whole numbers lose their decimals, so `1.0` is `1`.
    """
    text = unicodedata.normalize("NFKC", text).strip().casefold()
    text = re.sub(r"^(-?\d+)[.,]0+$|(?<=\w)\.$", r"\1", text)
    return re.sub(r"(?<=[^\W\d])[ _-]+(?=\w)", "", text)


def with_age_unit(values: pd.Series, unit: str) -> pd.Series:
    """Write the unit after each bare number, so that it stays with the value."""
    if not unit:
        return values
    bare = values.str.fullmatch(r".*\d\+?")
    return values.mask(bare, values + f" {unit}")


def _known(cells: pd.Series) -> pd.Series:
    return cells.mask(cells.str.lower().isin(UNKNOWN))


def _readings(text: str) -> dict[bool, float]:
    """The numbers that `text` can be, keyed by whether the comma is the decimal mark."""
    both = {comma: parse_number(text, comma) for comma in (False, True)}
    return {comma: value for comma, value in both.items() if value is not None}


def _age(cells: pd.Series, text: str) -> float:
    match = _AGE.fullmatch(unicodedata.normalize("NFKC", text).lower())
    first, last, unit = match.groups() if match else (text, None, "")
    low = parse_number(first.replace(",", "."))
    high = parse_number((last or first).replace(",", "."))
    if low is None or high is None or unit not in PER_YEAR:
        raise _refusal(cells, text, "is not an age. Give a number of years, or n/a")
    if low in AGE_CODES_FOR_UNKNOWN and (low < 0 or PER_YEAR[unit] == 1):
        return math.nan
    years = (low + high) / 2 / PER_YEAR[unit]
    if not 0 <= years <= OLDEST:
        raise _refusal(
            cells, text, "is not an age in years. Correct it, or give Units in the table's JSON"
        )
    return years


def _refusal(cells: pd.Series, text: str, problem: str) -> InputError:
    row = cells.index[cells == text][0]
    named = " ses-".join(row) if isinstance(row, tuple) else row
    source = cells.attrs.get("source", "The participants table")
    return BadCell(f"{source}, column {cells.name}, row {named}: {text!r} {problem}.", row)


def _saved_by_r(table: pd.DataFrame) -> bool:
    """Whether `NA` stands among numbers, and so is this table's word for missing."""
    with_na = (cells for _, cells in table.items() if (cells == "NA").any())
    return any(mostly_numbers(cells.astype("str")) for cells in with_na)


def _values(values: pd.Series, categorical: bool) -> pd.Series:
    name = str(values.name)
    kind = meaning(name)
    categorical = categorical or kind in ("sex", "site", "session")
    if is_numeric_dtype(values) and not categorical:
        values = values.astype(float)
        if kind != "age":
            return values.mask(values.isin(MISSING_CODES))
    conflicts = conflicts_in(values)
    if len(conflicts):
        raise BadCell(conflicts.iloc[0].reason, conflicts.index[0])
    values = without_codes(values.astype("str").str.strip())
    if kind == "sex":
        return sexes(values)
    if categorical:
        return categories(values)
    if kind == "age":
        return ages(with_age_unit(values, _age_unit(name)))
    if kind == "meanfd":  # Motion is never in the thousands, so a comma is a decimal mark.
        return numbers(values.str.replace(",", "."))
    if mostly_numbers(values):
        return numbers(values)
    return categories(values)


def _age_unit(name: str) -> str:
    ending = re.search(r"(month|mo|week|wk|day)s?$", name_key(name).replace(_NDA_AGE, "months"))
    return age_unit(name) or (ending[0] if ending else "")


def _bare_key(name: str) -> str:
    return name_key(re.sub(r"[(\[].*", "", name))
