"""What the models may know of people besides imaging. Nothing that spells out the target."""

import logging
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress

import numpy as np
import pandas as pd

from bids_ecgcn.core.errors import InputError, listing
from bids_ecgcn.core.target import Target
from bids_ecgcn.evaluation.confounds import divides
from bids_ecgcn.evaluation.folds import Fold
from bids_ecgcn.inputs.phenotypes.cells import UNKNOWN, odd_sexes
from bids_ecgcn.inputs.phenotypes.columns import category_if_coded, column, has_column, meaning
from bids_ecgcn.inputs.phenotypes.user_tables import name_key
from bids_ecgcn.models.demographics import DEMOGRAPHICS
from bids_ecgcn.models.graph import DEFAULT_TERMS
from bids_ecgcn.models.plus.training import NEIGHBOURS_BY
from bids_ecgcn.models.terms import MIN_MEMBERS, Term
from bids_ecgcn.settings.adjustment import AdjustmentSettings
from bids_ecgcn.settings.group import CohortSettings, TrainingSettings

_FAMILY = re.compile(
    r"(rel)?(fam|family|families|familial|pedigree|sibship|household|twinpair|pair)"
    r"(id|no|nr|num|number|code)|family|fid|pedigree|sibship|twinpair|(mother|father)id"
)
_SCANNER = re.compile(
    r"(mri?)?scanner(id|name|type|model|manufacturer|vendor|software|version|upgrade)?"
    r"|(mri?)(manufacturer|vendor|model)|manufacturers?(modelname)?|vendor|deviceserialnumber"
    r"|(magnetic)?fieldstrength|(head|receive)?coil(name)?|softwareversions?"
)
LARGEST_FAMILY = 0.25  # Of the cohort. A column with a larger one is more likely a yes or a no.
log = logging.getLogger(__name__)


def columns(table: pd.DataFrame, names: Sequence[str]) -> dict[str, pd.Series]:
    """Columns under the names that were asked for; age, sex, site and motion under their own."""
    standard = {meaning(name): name for name in DEMOGRAPHICS}
    return {standard.get(meaning(name), name): column(table, name) for name in names}


def categories(table: pd.DataFrame, name: str | None) -> pd.Series | None:
    if name and name == table.index.name:
        return table.index.to_series()
    return column(table, name, categorical=True) if name else None


def warn_of_odd_sexes(table: pd.DataFrame) -> None:
    # A column that is absent needs no warning, and one that is unreadable is refused where used.
    with suppress(InputError):
        if len(odd := odd_sexes(column(table, "sex"))):
            log.warning(
                "In column %s, these count as a sex of their own: %s. If that is a typing slip, "
                "write F, M, O or n/a.",
                odd.name,
                listing([f"{cell!r} of {row}" for row, cell in odd.items()], 10),
            )


def families(table: pd.DataFrame, keep_together: str | None) -> dict[str, pd.Series]:
    """The columns whose values are never split up: that one, and any plainly named for families.

    Those whose family is `NA`, `none` or the like are not related to each other.
    """
    if keep_together and keep_together.lower() == "none":
        return {}
    found = {}
    plain = [str(name) for name in table if _FAMILY.fullmatch(name_key(str(name)))]
    for name in filter(None, [keep_together, *plain]):
        values = categories(table, name)
        assert values is not None
        values = values.mask(values.astype("str").str.lower().isin(UNKNOWN))
        sizes = values.value_counts()
        unasked = name != keep_together and str(values.name) not in found
        if unasked and len(sizes) and sizes.iloc[0] > max(4, LARGEST_FAMILY * len(table)):
            raise InputError(
                f"The column {name} looks like family ids, but {sizes.iloc[0]} of {len(table)} "
                f"people have {sizes.index[0]!r} in it. Write n/a for people without relatives, "
                f"or give --keep-together {name} or --keep-together none."
            )
        found[str(values.name)] = values
    return found


def known_phenotypes(
    table: pd.DataFrame, recorded: pd.DataFrame, settings: CohortSettings, withheld: str | None
) -> tuple[pd.DataFrame, tuple[str, ...]]:
    """The phenotypes, and those of them that --phenotypes names.

    What the scans `recorded` comes before the table. Someone who predicts age or site, which is
    then `withheld`, must not have it as a phenotype unasked.
    """
    known = columns(table, [name for name in DEMOGRAPHICS if has_column(table, name)])
    for name in ("repetition_time", "tr"):
        if has_column(table, name) and pd.api.types.is_numeric_dtype(column(table, name)):
            known["repetition_time"] = column(table, name)
    names = [name for name in table if _SCANNER.fullmatch(name_key(name))]
    machine = [column(table, name, categorical=True) for name in names if name != withheld]
    if "scanner" in recorded and withheld not in names:
        machine.append(recorded["scanner"])
    if machine:
        parts = pd.concat(machine, axis=1)
        joined = [" ".join(map(str, row.dropna())) or None for _, row in parts.iterrows()]
        known["scanner"] = pd.Series(joined, table.index, "str")
    for name, values in recorded.drop(columns=["scanner", "session"], errors="ignore").items():
        known[str(name)] = values.fillna(known[name]) if name in known else values
    if withheld:
        same = {name_key(withheld), meaning(withheld)}
        known = {name: values for name, values in known.items() if name_key(name) not in same}
    asked: dict[str, pd.Series] = {}
    for name in (name for name in settings.phenotypes if name.lower() != "none"):
        asked |= {name: known[name]} if name in known else columns(table, [name])
    asked = {name: category_if_coded(values) for name, values in asked.items()}
    known = asked | known
    for name in settings.adjusted_for:
        if name not in known:
            values = column(table, name, categorical=name == settings.harmonize)
            known[name] = category_if_coded(values)
    order = [*(name for name in DEMOGRAPHICS if name in known), *known]
    phenotypes = pd.DataFrame(known, table.index)[list(dict.fromkeys(order))]
    phenotypes = phenotypes.dropna(axis=1, how="all")
    if empty := [name for name in (*asked, *settings.adjusted_for) if name not in phenotypes]:
        raise InputError(f"Cannot use {listing(empty)}: no included person has a value of it.")
    return phenotypes, tuple(asked)


def graph_terms(
    phenotypes: pd.DataFrame, asked: tuple[str, ...], target: Target, settings: CohortSettings
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The terms of the paper's graph and of the default model's: those asked for, or the usual.

    A column that gives the target away never is one.
    """
    if settings.harmonize:
        check_sites(phenotypes[settings.harmonize])
        refuse_giveaways("--harmonize", phenotypes[[settings.harmonize]], target)
    refuse_giveaways("--phenotypes", phenotypes[list(asked)], target)
    refuse_giveaways("--covariates", phenotypes[list(settings.covariates)], target)
    if settings.phenotypes:
        return asked, asked
    usual = [
        name
        for name in DEMOGRAPHICS
        if name in phenotypes and name in DEFAULT_TERMS + NEIGHBOURS_BY
    ]
    if telling := [name for name in usual if divides(phenotypes[name], target)]:
        log.warning(
            "The population graph does not use %s: the values, or who has one, would hand "
            "held-out people's %s to the model.",
            listing(telling),
            target.column,
        )
    harmless = [name for name in usual if name not in telling]
    return tuple(n for n in harmless if n in DEFAULT_TERMS), tuple(
        n for n in harmless if n in NEIGHBOURS_BY
    )


def check_gamma(terms: Sequence[str], settings: TrainingSettings) -> None:
    if unused := set(settings.gaps) - {"age", *(term.casefold() for term in terms)}:
        raise InputError(f"--gamma names {listing(sorted(unused))}, which --phenotypes does not.")


def refuse_giveaways(option: str, named: pd.DataFrame, target: Target) -> None:
    for name, values in named.items():
        if divides(values, target):
            raise InputError(
                f"{option} {name} would hand held-out people's diagnoses or outcomes to the model: "
                f"its values, or who has one, follow {target.column} exactly. Leave it out."
            )


def own_measures(table: pd.DataFrame, names: Iterable[str]) -> pd.DataFrame:
    """The columns of --features."""
    found = {name: column(table, name) for name in names}
    for name, values in found.items():
        if not pd.api.types.is_numeric_dtype(values) and values.notna().any():
            raise InputError(
                f"--features takes numbers, but {name} holds "
                f"{listing(values.dropna().unique(), 3)}. Leave it out, or code it as 0 and 1."
            )
    measures = pd.DataFrame(found, table.index).astype(float)
    if not (measures.nunique() > 1).any():
        raise InputError(
            "--features has no measure that varies among the included people. Check its ids."
        )
    if (measures.abs() > np.finfo(np.float32).max ** 0.4).any(axis=None):
        raise InputError("--features holds numbers too large to square; rescale them.")
    return measures


def check_sites(sites: pd.Series) -> None:
    counts = sites.value_counts()
    large = counts[counts >= MIN_MEMBERS]
    if len(large) < 2 or large.sum() < len(sites) / 2:
        raise InputError(
            f"--harmonize {sites.name} would leave most people as they are. It needs two or more "
            f"values, such as sites, with at least {MIN_MEMBERS} people each. For a number such as "
            "age, use --covariates."
        )


def check_harmonizable(
    phenotypes: pd.DataFrame, folds: Sequence[Fold], settings: AdjustmentSettings
) -> None:
    name = settings.harmonize
    if name and not any(Term.of_categories(phenotypes[name].iloc[fold.train]) for fold in folds):
        raise InputError(
            f"--harmonize {name} would do nothing: no fold trains on two of its values. "
            "Drop it, or choose other folds."
        )
