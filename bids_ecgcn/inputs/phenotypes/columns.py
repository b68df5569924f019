"""Find a participants table's columns by the names that users type, and read their values."""

import re
from collections.abc import Callable

import pandas as pd

from bids_ecgcn.core.errors import BadCell, InputError, listing
from bids_ecgcn.inputs.phenotypes import cells
from bids_ecgcn.inputs.phenotypes.user_tables import name_key

_UNITS = (*cells.PER_YEAR, *(f"in{unit}" for unit in cells.PER_YEAR if unit))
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


def matching_columns(table: pd.DataFrame, name: str) -> list[str]:
    """The columns that `name` means: by its own spelling if there are any, else by a synonym."""
    names = [str(found) for found in table.columns]
    if exact := [found for found in names if found.strip() == name.strip()]:
        return exact
    # A remark in brackets, as in "Sex (1 = male)", is not part of the name.
    keys = {found: (name_key(found), _bare_key(found)) for found in names}
    for key in SYNONYMS.get(name_key(name), (name_key(name),)):
        if same := [found for found in names if key in keys[found]]:
            return same
    return []


def has_column(table: pd.DataFrame, name: str) -> bool:
    return bool(matching_columns(table, name))


def with_names_of(first: pd.DataFrame, second: pd.DataFrame) -> pd.DataFrame:
    """`Age` and `age` are one column. Synonyms are not, since their units or codes may differ."""
    own = {name_key(str(name)): name for name in first.columns}
    second = second.rename(columns=lambda name: own.get(name_key(str(name)), name))
    return second.loc[:, ~second.columns.duplicated()]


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


def category_if_coded(values: pd.Series) -> pd.Series:
    """A few distinct whole numbers, such as batches 1, 2 and 3, as text. Any other column as it is.

    A column that is a quantity by its name, such as age or the number of runs, stays one.
    """
    name = str(values.name)
    if not pd.api.types.is_numeric_dtype(values) or meaning(name) in ("age", "meanfd"):
        return values
    known = values.dropna().astype(float)
    few = 0 < known.nunique() <= min(MOST_CODES, len(known) / PEOPLE_PER_CODE)
    if not few or (known % 1).any() or name_key(name) in _QUANTITIES:
        return values
    return as_codes(values)


def as_codes(numbers: pd.Series) -> pd.Series:
    """As text, with no decimals after a whole number."""
    return numbers.astype(float).map("{:.15g}".format, na_action="ignore").astype("str")


def bad_rows(table: pd.DataFrame, read: Callable[[pd.DataFrame], object]) -> dict[str, str]:
    """The rows that `read` refuses a cell of, with the refusal."""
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


def _saved_by_r(table: pd.DataFrame) -> bool:
    """Whether `NA` stands among numbers, and so is this table's word for missing."""
    texts = table.select_dtypes("str").items()
    return any((values == "NA").any() and cells.mostly_numbers(values) for _, values in texts)


def meaning(name: str) -> str | None:
    """Which of age, sex, site, meanfd and session a column is, if any."""
    keys = {name_key(name), _bare_key(name)}
    return next((known for known, names in SYNONYMS.items() if keys.intersection(names)), None)


def with_age_unit(values: pd.Series, unit: str) -> pd.Series:
    """Write the unit after each bare number, so that it stays with the value."""
    if not unit:
        return values
    bare = values.str.fullmatch(r".*\d\+?")
    return values.mask(bare, values + f" {unit}")


def _values(values: pd.Series, categorical: bool) -> pd.Series:
    name = str(values.name)
    kind = meaning(name)
    categorical = categorical or kind in ("sex", "site", "session")
    if pd.api.types.is_numeric_dtype(values) and not categorical:
        values = values.astype(float)
        if kind != "age":
            return values.mask(values.isin(cells.MISSING_CODES))
    values = values.astype("str").str.strip()
    for row, reason in values[values.str.startswith(cells.UNSETTLED)].items():
        raise BadCell(reason.removeprefix(cells.UNSETTLED), row)
    values = cells.without_codes(values)
    if kind == "sex":
        return cells.sexes(values)
    if categorical:
        return cells.categories(values)
    if kind == "age":
        return cells.ages(with_age_unit(values, _age_unit(name)))
    if kind == "meanfd":  # Never in the thousands
        return cells.numbers(values.str.replace(",", "."))
    if cells.mostly_numbers(values):
        return cells.numbers(values)
    return cells.categories(values)


def _age_unit(name: str) -> str:
    ending = re.search(r"(month|mo|week|wk|day)s?$", name_key(name).replace(_NDA_AGE, "months"))
    return cells.age_unit(name) or (ending[0] if ending else "")


def _bare_key(name: str) -> str:
    return name_key(re.sub(r"[(\[].*", "", name))
