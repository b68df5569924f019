"""Read what models may know of people besides imaging: phenotypes, own measures and families.

A column that would give the target away is refused if the user named it, and dropped otherwise.
"""

import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pandas as pd

from bids_ecgcn.core.data import Block, Cohort
from bids_ecgcn.core.errors import InputError, listing
from bids_ecgcn.core.target import Target
from bids_ecgcn.evaluation.confounds import divides
from bids_ecgcn.evaluation.folds import Fold
from bids_ecgcn.inputs.phenotypes.columns import UNKNOWN, column, meaning, odd_sexes
from bids_ecgcn.inputs.phenotypes.encoder import PhenotypeEncoder, series_facts
from bids_ecgcn.inputs.phenotypes.user_tables import name_key
from bids_ecgcn.models.adjustment import MIN_MEMBERS, Term
from bids_ecgcn.models.gcn import DEFAULT_TERMS
from bids_ecgcn.models.plus.graph import NEIGHBOURS_BY
from bids_ecgcn.settings.group import CohortSettings, TrainingSettings
from bids_ecgcn.settings.model import DEMOGRAPHICS

_FAMILY = re.compile(
    r"(rel)?(fam|family|families|familial|pedigree|sibship|household|twinpair|pair)"
    r"(id|no|nr|num|number|code)|family|fid|pedigree|sibship|twinpair|(mother|father)id"
)
# These may also hold a count or a birth order, so they need values that are as rare as ids.
_PERHAPS_FAMILY = re.compile(r"(twin|sib|sibling)s?(id|no|code)?|household|pair")
MOST_SIBLINGS = 4
LARGEST_FAMILY = 0.25  # Of the cohort. A column with a larger one is more likely a yes or a no.
LEAST_MEASURED = 0.8  # The share of people who must have any of --features

log = logging.getLogger(__name__)


def columns(table: pd.DataFrame, names: Sequence[str]) -> dict[str, pd.Series]:
    """Columns under the names that were asked for; age, sex, site and motion under their own."""
    return {_standard_name(name): column(table, name) for name in names}


def _standard_name(name: str) -> str:
    standard = {meaning(each): each for each in DEMOGRAPHICS}
    return standard.get(meaning(name), name)


def categories(table: pd.DataFrame, name: str | None) -> pd.Series | None:
    """A column of labels, which may be the ids themselves; None without a name."""
    if not name:
        return None
    if name == table.index.name:
        return table.index.to_series()
    return column(table, name, categorical=True)


def warn_of_odd_sexes(table: pd.DataFrame) -> None:
    # A column that is absent needs no warning, and one that is unreadable is refused where used.
    with suppress(InputError):
        odd = odd_sexes(column(table, "sex"))
        if len(odd):
            log.warning(
                "In column %s, these count as a sex of their own: %s. If that is a typing slip, "
                "write F, M, O or n/a.",
                odd.name,
                listing([f"{cell!r} of {row}" for row, cell in odd.items()], 10),
            )


def families(table: pd.DataFrame, keep_together: str | None) -> dict[str, pd.Series]:
    """The columns of family ids: that of --keep-together, and any with a name like `family_id`.

    Those whose family is `NA`, `none` or the like are not related to each other.
    """
    if keep_together and keep_together.lower() == "none":
        return {}
    found = {}
    most = max(MOST_SIBLINGS, LARGEST_FAMILY * len(table))
    plain = [str(name) for name in table if _FAMILY.fullmatch(name_key(str(name)))]
    for name in filter(None, [keep_together, *plain, *_perhaps_families(table)]):
        values = categories(table, name)
        assert values is not None
        values = values.mask(values.astype("str").str.lower().isin(UNKNOWN))
        sizes = values.value_counts()
        unasked = name != keep_together and str(values.name) not in found
        if unasked and len(sizes) and sizes.iloc[0] > most:
            raise InputError(
                f"The column {name} looks like family ids, but {sizes.iloc[0]} of {len(table)} "
                f"people have {sizes.index[0]!r} in it. Write n/a for people without relatives, "
                f"or give --keep-together {name} or --keep-together none."
            )
        found[str(values.name)] = values
    return found


def _perhaps_families(table: pd.DataFrame) -> Iterator[str]:
    for name in map(str, table):
        if _PERHAPS_FAMILY.fullmatch(name_key(name)):
            cells = table[name].dropna().astype("str")
            sizes = cells[~cells.str.lower().isin(UNKNOWN)].value_counts()
            if 1 < sizes.max() <= MOST_SIBLINGS:
                yield name


def with_phenotypes(cohort: Cohort, settings: CohortSettings, withheld: str) -> Cohort:
    """The cohort with its `phenotypes` read. `withheld` is the column that is predicted."""
    recorded = recorded_facts(cohort)
    encoder = fit_encoder(cohort.table, recorded, settings, withheld)
    return replace(cohort, phenotypes=encoder.transform(cohort.table, recorded))


def encoder_of(cohort: Cohort, settings: CohortSettings, withheld: str) -> PhenotypeEncoder:
    """The encoder that `with_phenotypes` uses. A trained model needs it to read new people."""
    return fit_encoder(cohort.table, recorded_facts(cohort), settings, withheld)


def recorded_facts(cohort: Cohort) -> pd.DataFrame:
    """(row, fact): what the sidecars and the series say. A text that all share is omitted."""
    recorded = cohort.recorded.assign(**series_facts(cohort.series, cohort.precomputed))
    texts = recorded.filter(["protocol", "preprocessing"])
    return recorded.drop(columns=[name for name in texts if texts[name].nunique(dropna=False) < 2])


def fit_encoder(
    table: pd.DataFrame, recorded: pd.DataFrame, settings: CohortSettings, withheld: str | None
) -> PhenotypeEncoder:
    """An encoder of the usual phenotypes, and of those that the settings name."""
    asked = _asked_for(settings)
    names = asked | {name: asked.get(name, name) for name in settings.adjusted_for}
    encoder = PhenotypeEncoder.fit(table, recorded, names, settings.harmonize, withheld)
    empty = [name for name in names if name not in encoder.kinds]
    if empty:
        raise InputError(f"Cannot use {listing(empty)}: no included person has a value of it.")
    return encoder


def _asked_for(settings: CohortSettings) -> dict[str, str]:
    """The columns of --phenotypes, by their standard names."""
    return {_standard_name(name): name for name in settings.phenotypes if name.lower() != "none"}


def refuse_leakage(cohort: Cohort, target: Target, settings: CohortSettings) -> None:
    """Refuse any column that an option gives to the models, if it reveals the target."""
    phenotypes = cohort.phenotypes
    if settings.harmonize:
        check_sites(phenotypes[settings.harmonize], target)
    _refuse_revealing("--phenotypes", phenotypes[list(_asked_for(settings))], target)
    _refuse_revealing("--covariates", phenotypes[list(settings.covariates)], target)
    if cohort.features:
        measures = pd.DataFrame(cohort.features.values, cohort.index, list(cohort.features.columns))
        _refuse_revealing("--features", measures.astype(float), target)


def graph_terms(
    phenotypes: pd.DataFrame, target: Target, settings: CohortSettings
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The phenotypes of the paper's population graph, and those of the default model's.

    They are those of --phenotypes, or else the usual ones that do not reveal the target.
    """
    if settings.phenotypes:
        asked = tuple(_asked_for(settings))
        return asked, asked
    usual = [
        name
        for name in DEMOGRAPHICS
        if name in phenotypes and name in DEFAULT_TERMS + NEIGHBOURS_BY
    ]
    revealing = [name for name in usual if divides(phenotypes[name], target)]
    if revealing:
        log.warning(
            "The population graph does not use %s: the values, or who has one, would hand "
            "held-out people's %s to the model.",
            listing(revealing),
            target.column,
        )
    harmless = [name for name in usual if name not in revealing]
    terms = tuple(name for name in harmless if name in DEFAULT_TERMS)
    neighbours_by = tuple(name for name in harmless if name in NEIGHBOURS_BY)
    return terms, neighbours_by


def check_gamma(terms: Sequence[str], settings: TrainingSettings) -> None:
    unused = set(settings.gaps) - {"age", *(term.casefold() for term in terms)}
    if unused:
        raise InputError(f"--gamma names {listing(sorted(unused))}, which --phenotypes does not.")


def _refuse_revealing(option: str, named: pd.DataFrame, target: Target) -> None:
    for name, values in named.items():
        if divides(values, target):
            raise InputError(
                f"{option} {name} would hand held-out people's diagnoses or outcomes to the model: "
                f"its values, or who has one, follow {target.column} exactly. Leave it out."
            )


def own_measures(table: pd.DataFrame, names: Iterable[str]) -> Block:
    """The columns of --features."""
    found = {name: column(table, name) for name in names}
    for name, values in found.items():
        if not pd.api.types.is_numeric_dtype(values) and values.notna().any():
            raise InputError(
                f"--features takes numbers, but {name} holds "
                f"{listing(values.dropna().unique(), 3)}. Leave it out, or code it as 0 and 1."
            )
    measures = pd.DataFrame(found, table.index).astype(float)
    # Whoever lacks them counts as average, so the measures alone would be an easy baseline to beat.
    measured = measures.notna().any(axis=1)
    if measured.mean() < LEAST_MEASURED:
        raise InputError(
            f"--features has values for only {measured.sum()} of the {len(measured)} included "
            f"people, and none for {listing(measures.index[~measured], 3)}. Check its ids, or "
            "analyse only those who have the measures, with --participant-label or --include."
        )
    if not (measures.nunique() > 1).any():
        raise InputError(
            "--features has no measure that varies among the included people. Check its ids."
        )
    if (measures.abs() > np.finfo(np.float32).max ** 0.4).any(axis=None):
        raise InputError("--features holds numbers too large to square; rescale them.")
    return Block.of_measures(measures)


def check_sites(sites: pd.Series, target: Target) -> None:
    """Refuse a column that --harmonize cannot use, or that reveals the target."""
    counts = sites.value_counts()
    large = counts[counts >= MIN_MEMBERS]
    if len(large) < 2 or large.sum() < len(sites) / 2:
        raise InputError(
            f"--harmonize {sites.name} would leave most people as they are. It needs two or more "
            f"values, such as sites, with at least {MIN_MEMBERS} people each. For a number such as "
            "age, use --covariates."
        )
    _refuse_revealing("--harmonize", sites.to_frame(), target)


def check_harmonizable(sites: pd.Series, folds: Sequence[Fold]) -> None:
    if not any(Term.of_categories(sites.iloc[fold.train]) for fold in folds):
        raise InputError(
            f"--harmonize {sites.name} would do nothing: no fold trains on two of its values. "
            "Drop it, or choose other folds."
        )
