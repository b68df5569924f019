"""What the models may know of people besides imaging. Nothing that spells out the diagnosis."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from bids_ecgcn.core.data import Array
from bids_ecgcn.core.errors import InputError, listing
from bids_ecgcn.evaluation.folds import Fold
from bids_ecgcn.inputs.phenotypes.cells import UNKNOWN
from bids_ecgcn.inputs.phenotypes.columns import column, has_column, meaning
from bids_ecgcn.models.demographics import CONFOUNDERS
from bids_ecgcn.models.graph import DEFAULT_TERMS
from bids_ecgcn.models.terms import MIN_MEMBERS, Term
from bids_ecgcn.settings import GroupSettings

PEOPLE_PER_LEVEL = 4  # With fewer, levels are nearly ids, and each is of one class by chance


def columns(table: pd.DataFrame, names: Sequence[str]) -> dict[str, pd.Series]:
    """Columns under the names that were asked for; age, sex, site and motion under their own."""
    standard = {meaning(name): name for name in CONFOUNDERS}
    return {standard.get(meaning(name), name): column(table, name) for name in names}


def categories(table: pd.DataFrame, name: str | None) -> pd.Series | None:
    if name and name == table.index.name:
        return table.index.to_series()
    return column(table, name, categorical=True) if name else None


def families(table: pd.DataFrame, name: str | None) -> pd.Series | None:
    """Those whose family is `NA`, `none` or the like are not related to each other."""
    values = categories(table, name)
    return None if values is None else values.mask(values.astype("str").str.lower().isin(UNKNOWN))


def for_models(
    table: pd.DataFrame,
    settings: GroupSettings,
    label_column: str | None = None,
    motion: pd.Series | None = None,
) -> tuple[pd.DataFrame, tuple[str, ...]]:
    """The phenotypes, and which of them the graph uses. Measured `motion` is preferred."""
    known = columns(table, [name for name in CONFOUNDERS if has_column(table, name)])
    # Someone who classifies by sex or site must not have it as a phenotype unasked.
    known = {name: values for name, values in known.items() if values.name != label_column}
    if motion is not None and motion.notna().any():
        known["mean_fd"] = motion
    asked: dict[str, pd.Series] = {}
    for name in (name for name in settings.phenotypes if name.lower() != "none"):
        asked |= {name: known[name]} if name in known else columns(table, [name])
    known |= {name: values for name, values in asked.items() if name not in known}
    for name in settings.adjusted_for:
        if name not in known:
            known[name] = column(table, name, categorical=name == settings.harmonize)
    phenotypes = pd.DataFrame(known, table.index).dropna(axis=1, how="all")
    if empty := [name for name in (*asked, *settings.adjusted_for) if name not in phenotypes]:
        raise InputError(f"Cannot use {listing(empty)}: no included person has a value of it.")
    terms = tuple(asked if settings.phenotypes else (n for n in DEFAULT_TERMS if n in phenotypes))
    if unused := set(settings.gaps) - {"age", *(term.casefold() for term in terms)}:
        raise InputError(f"--gamma names {listing(sorted(unused))}, which --phenotypes does not.")
    return phenotypes, terms


def _check_sites(sites: pd.Series) -> None:
    counts = sites.value_counts()
    large = counts[counts >= MIN_MEMBERS]
    if len(large) < 2 or large.sum() < len(sites) / 2:
        raise InputError(
            f"--harmonize {sites.name} would leave most people as they are. It needs two or more "
            f"values, such as sites, with at least {MIN_MEMBERS} people each. For a number such as "
            "age, use --covariates."
        )


def check_harmonizable(
    phenotypes: pd.DataFrame, folds: Sequence[Fold], settings: GroupSettings
) -> None:
    if (name := settings.harmonize) and not any(
        Term.fit(phenotypes[name].iloc[fold.train], knots=0) for fold in folds
    ):
        raise InputError(
            f"--harmonize {name} would do nothing: no fold trains on two of its values. "
            "Drop it, or choose other folds."
        )


def check_for_training(
    phenotypes: pd.DataFrame, terms: Sequence[str], labels: Array, settings: GroupSettings
) -> None:
    """Refuse a column that the user named, if it cannot serve or gives the diagnosis away."""
    if settings.harmonize:
        _check_sites(phenotypes[settings.harmonize])
    named = {
        "--phenotypes": terms if settings.phenotypes else (),
        "--covariates": settings.covariates,
        "--harmonize": [settings.harmonize] if settings.harmonize else [],
    }
    for option, names in named.items():
        for name in (name for name in names if _gives_away(phenotypes[name], labels)):
            raise InputError(
                f"{option} {name} would hand held-out people's diagnoses to the model: its values, "
                "or who has one, divide them exactly into cases and controls. Leave it out."
            )


def _gives_away(values: pd.Series, labels: Array) -> bool:
    known = values.notna().to_numpy()
    if (known == labels).all() or (known != labels).all():
        return True
    cases, controls = (values[known & (labels == label)] for label in (1, 0))
    if cases.empty or controls.empty:
        return False
    if pd.api.types.is_numeric_dtype(values) and (
        cases.min() > controls.max() or cases.max() < controls.min()
    ):
        return True
    few = values.nunique() <= max(2, np.sum(known) / PEOPLE_PER_LEVEL)
    return bool(few and not cases.isin(controls).any())
