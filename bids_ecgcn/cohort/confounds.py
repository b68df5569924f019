"""The one set of confounds of a study, with the reason for each column that is in or out.

The verdict, the tests of connections, the comparisons of models, the permutations and an external
validation all take this set. It holds what the scans record, the columns that are known by name,
those that an option names, and any other that `evaluation.screening` finds.
"""

import logging
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from bids_ecgcn.cohort.enrolment import within_people
from bids_ecgcn.connectivity.correlation import matrix_noise
from bids_ecgcn.core.data import Array, Cohort
from bids_ecgcn.core.errors import InputError, listing
from bids_ecgcn.core.target import Groups, Number, Target
from bids_ecgcn.evaluation.confounds import PEOPLE_PER_LEVEL, Confounds, are_bands, divides
from bids_ecgcn.evaluation.imputation import can_impute, imputed
from bids_ecgcn.evaluation.screening import Screened, kernel_of, screen
from bids_ecgcn.evaluation.wording import IMPUTED, NAMED_LIKE, allowed_for, way_out
from bids_ecgcn.inputs.phenotypes.columns import (
    bad_rows,
    category_if_coded,
    column,
    days,
    matching_columns,
    meaning,
)
from bids_ecgcn.inputs.phenotypes.diagnoses import holds_diagnoses, names_controls
from bids_ecgcn.inputs.phenotypes.encoder import SCANNER, SCANNER_COLUMN, scanner_columns_in
from bids_ecgcn.inputs.phenotypes.user_tables import name_key
from bids_ecgcn.inputs.phenotypes.vocabulary import names_a_place, names_a_symptom, nuisances_named
from bids_ecgcn.models.adjustment import AT_BASELINE, BETWEEN_VISITS
from bids_ecgcn.models.base import Inputs
from bids_ecgcn.models.baselines import ACQUISITION
from bids_ecgcn.settings.group import CohortSettings, ConfoundSettings, FoldSettings
from bids_ecgcn.settings.model import DEMOGRAPHICS
from bids_ecgcn.settings.option import as_words, flag

NAMING_OPTIONS = ("confounds", "covariates", "phenotypes", "harmonize", "fold_column")
OF_ACQUISITION = "It describes the acquisition."
COVERAGE_PATTERNS = 3  # Principal components of which regions people lack
MOST_SCREENED = 2000  # People. A confound too weak to show in so many cannot explain a result.
NEARLY_OUTCOME = 0.9  # A category that predicts the group of this share of people gets a note
MOSTLY_KNOWN = 0.8  # A column that fewer have may be of the patients alone
IN_STEP = 0.9  # A number that follows the visit in this share of people is a proxy for it
FEWEST_FOR_NOISE = 15  # Regions. A smaller matrix says little of the length of its scan.
IMPUTED_NUMBERS = ("age", "mean_fd")  # In other numbers, such as a dose, a blank may mean none.

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class DesignSettings(FoldSettings, ConfoundSettings, CohortSettings):
    """The design of a study: its phenotypes, folds and confounds."""


@dataclass(frozen=True, eq=False)
class _Variable:
    """A candidate confound."""

    values: pd.Series
    reason: str = ""  # Why it is used or not; empty while it is still to be screened
    used: bool = True
    is_batch: bool = False  # Labels may be exchanged only among people who share its value
    is_diagnosis: bool = False
    # Whether it describes the people, and not how their data were acquired. Unless such a variable
    # is used, the results warn that age, sex, site and motion were not allowed for.
    of_people: bool = False
    option: str = ""  # The option that names it

    @property
    def name(self) -> str:
        return str(self.values.name)

    def left_out(self, reason: str) -> "_Variable":
        return replace(self, reason=reason, used=False)


def find_confounds(
    cohort: Cohort,
    target: Target,
    inputs: Inputs,
    settings: DesignSettings,
    seed: int,
    of_model: Sequence[str] = (),
) -> Confounds:
    """The study's confounds. `of_model` names the phenotypes that a saved model is given."""
    options = _naming_options(settings)
    known = list(_known(cohort, target, settings, options, of_model))
    others = list(_other_columns(cohort, target, known, options))
    excused = _excused(settings, [*known, *others], cohort)
    known += [each for each in others if each.name in excused]
    others = [each for each in others if each.name not in excused]
    known = [_checked(each, target, cohort.people, excused) for each in known]
    others = [_checked(each, target, cohort.people, excused) for each in others]

    given = [each for each in known if each.used or each.name in excused]
    variables = known + _screened(others, given, target, inputs, seed)
    variables = list(_with_blanks_imputed(variables, inputs))
    used = [each for each in variables if each.used]
    # A variable may have several columns. The first one that is used gives its reason.
    reasons = pd.DataFrame(
        [(each.name, each.used, each.of_people, each.reason) for each in [*used, *variables]],
        columns=["column", "used", "of_people", "reason"],
    )
    confounds = Confounds(
        target,
        _table(used, cohort.index),
        inputs.groups,
        diagnoses=tuple(each.name for each in used if each.is_diagnosis),
        people_checked=any(each.of_people for each in used),
        batch=next((each.values for each in used if each.is_batch), None),
        reasons=reasons.drop_duplicates("column", ignore_index=True),
    )
    log.info("%s", " ".join(allowed_for(confounds.reasons)))
    if confounds.culprits:
        log.info("%s", way_out(confounds.culprits))
    return confounds


def known_confounds(
    cohort: Cohort, target: Target, settings: DesignSettings, of_model: Sequence[str]
) -> pd.DataFrame:
    """(row, variable): the confounds that need no screening, for a cohort without outcomes."""
    known = list(_known(cohort, target, settings, _naming_options(settings), of_model))
    excused = _excused(settings, known, cohort)
    checked = [_checked(each, target, cohort.people, excused) for each in known]
    return _table([each for each in checked if each.used], cohort.index)


def given_confounds(table: pd.DataFrame, target: Target, families: Array) -> Confounds:
    """Every column of a caller's table, each read as --confounds would read it."""
    variables = []
    for name in table:
        values = _named_column(table, name, categorical=False)
        within = isinstance(target, Number) and _is_diagnosis(values, target)
        variable = _Variable(values, "It was given.", is_diagnosis=within, option="--confounds")
        variables.append(_checked(variable, target, families, set()))
    used = [each for each in variables if each.used]
    diagnoses = tuple(each.name for each in used if each.is_diagnosis)
    return Confounds(target, _table(used, table.index), families, diagnoses, bool(used))


def _naming_options(settings: DesignSettings) -> dict[str, tuple[str, str]]:
    """By the `_key` of each column that is named: its spelling, and the first option to name it."""
    named: dict[str, tuple[str, str]] = {}
    for option in NAMING_OPTIONS:
        for name in as_words(getattr(settings, option)):
            named.setdefault(_key(name), (name, flag(option)))
    named.pop("none", None)
    return named


def _known(
    cohort: Cohort,
    target: Target,
    settings: FoldSettings,
    options: Mapping[str, tuple[str, str]],
    of_model: Sequence[str],
) -> Iterator[_Variable]:
    """The variables that need no screening, because of their source or their name."""
    table = cohort.table
    unseen = dict(options)
    arms = cohort.follow_up.arms if cohort.follow_up else None
    of_scans = set(map(_key, [*cohort.recorded, *ACQUISITION, "session"]))
    found = dict(cohort.phenotypes.items())
    if "session" in cohort.recorded and meaning(target.column) != "session":
        found["session"] = cohort.recorded["session"]
    for name, values in found.items():
        _, option = unseen.pop(_key(name), ("", ""))
        if option:
            reason = f"It is named by {option}."
        elif name in AT_BASELINE:
            reason = "It is where the outcome started, so regression to the mean is no finding."
        elif name in DEMOGRAPHICS:
            reason = "It is a usual confound."
        else:
            reason = OF_ACQUISITION
        is_batch = name in ("site", "scanner", "session")
        of_people = name in DEMOGRAPHICS or (bool(option) and _key(name) not in of_scans)
        yield _Variable(
            values.rename(name), reason, is_batch=is_batch, of_people=of_people, option=option
        )
    yield from _coverage(cohort)
    if SCANNER in found and not _has_few_values(found[SCANNER]):
        yield from _parts_of_scanner(cohort, target)
    if cohort.precomputed:
        yield from _length_behind_matrices(cohort)

    for name, option in unseen.values():
        values = _named_column(table, name, categorical=name == settings.fold_column)
        reason = f"It is named by {option}."
        is_batch = _has_few_values(values)
        of_people = _key(name) not in of_scans
        yield _Variable(values, reason, is_batch=is_batch, of_people=of_people, option=option)
    seen = {*map(_key, found), *options}
    if arms is not None and _key(arms.name) not in seen:
        reason = "It is the arm or the diagnosis, so the outcome is judged within each one."
        within = isinstance(target, Number)
        values = arms.reindex(cohort.index)
        yield _Variable(values, reason, is_batch=True, is_diagnosis=within, of_people=True)
    for name in of_model:
        if _key(name) not in seen and matching_columns(table, name):
            values = _named_column(table, name, categorical=False)
            yield _Variable(
                values, "The saved model takes it.", of_people=_key(name) not in of_scans
            )


def _named_column(table: pd.DataFrame, name: str, categorical: bool) -> pd.Series:
    if name == table.index.name:
        return table.index.to_series()
    return category_if_coded(column(table, name, categorical))


def _key(name: object) -> str:
    """The canonical form of a column's name, which all its spellings share."""
    key = meaning(str(name)) or name_key(str(name))
    return "repetitiontime" if key == "tr" else key


def _coverage(cohort: Cohort) -> Iterator[_Variable]:
    """The principal components of which regions are missing, and the count of missing measures."""
    index = cohort.index
    by_visit = np.hstack(
        [[np.isnan(series).all(axis=0) for series in each.every_visit] for each in cohort.atlases]
    )
    lacking = np.asarray(by_visit.reshape(-1, len(cohort), by_visit.shape[1]).any(axis=0))
    lacking = lacking[:, lacking.any(axis=0)].astype(float)
    if lacking.size:
        patterns, sizes, _ = np.linalg.svd(lacking - lacking.mean(axis=0), full_matrices=False)
        for pattern in patterns[:, sizes > 1].T[:COVERAGE_PATTERNS].round(9):
            yield _Variable(pd.Series(pattern, index, name="missing_regions"), OF_ACQUISITION)
    if cohort.features:
        unmeasured = np.isnan(cohort.features.values).sum(axis=1).astype(float)
        values = pd.Series(unmeasured, index, name="missing_features")
        yield _Variable(values, "The models can tell who lacks a measure of --features.")


def _parts_of_scanner(cohort: Cohort, target: Target) -> Iterator[_Variable]:
    """The sidecars' scanner and each column of it, where few people share their combination."""
    parts = [cohort.recorded[SCANNER]] if SCANNER in cohort.recorded else []
    names = [name for name in scanner_columns_in(cohort.table) if name != target.column]
    parts += [column(cohort.table, name, categorical=True) for name in names]
    for values in filter(_has_few_values, parts):
        yield _Variable(values.rename(SCANNER), OF_ACQUISITION, is_batch=True)


def _length_behind_matrices(cohort: Cohort) -> Iterator[_Variable]:
    """Ready-made matrices do not state the length of their scans, but their noise follows it."""
    if len(cohort.atlas.names) < FEWEST_FOR_NOISE:
        return
    noise = np.array([matrix_noise(each) for each in cohort.atlases[0].every_visit])
    by_visit = noise.reshape(-1, len(cohort))
    values = by_visit[1] - by_visit[0] if cohort.of_change else by_visit[0]
    reason = "It stands in for the length of the scan."
    yield _Variable(pd.Series(values, cohort.index, name="matrix_noise"), reason)


def _other_columns(
    cohort: Cohort, target: Target, known: Sequence[_Variable], named: Container[str]
) -> Iterator[_Variable]:
    """The rest of the table. Those without a reason are still to be screened."""
    table = cohort.table
    spoken_for = {target.column, "participant_id", *matching_columns(table, "session")}
    if cohort.follow_up:
        spoken_for.update([cohort.follow_up.column, *AT_BASELINE, BETWEEN_VISITS])
    for each in known:
        if each.of_people and _key(each.name) not in named:
            spoken_for.update(matching_columns(table, each.name))
    spoken_for.update(scanner_columns_in(table))
    features = set(map(name_key, cohort.features.columns if cohort.features else ()))
    is_known = {each.name for each in known}
    of_illness = _is_illness(target)
    for name in table.columns.drop(list(spoken_for), errors="ignore"):
        values = _readable(table, name)
        variable = _Variable(values, of_people=True)
        if name_key(name) in features:
            yield variable.left_out("It is one of --features.")
            continue
        if cohort.follow_up and name in cohort.follow_up.later_columns:
            yield variable.left_out(
                "It was recorded at follow-up, so it may follow from the outcome."
            )
            continue
        if isinstance(target, Number) and _is_diagnosis(values, target) and name not in is_known:
            reason = "It is the diagnosis, so the number is judged within each one."
            yield _Variable(values, reason, is_batch=True, is_diagnosis=True, of_people=True)
            continue
        asked = name in is_known or _key(name) in named
        if of_illness and not asked and names_a_symptom(name) and not names_a_place(name):
            yield variable.left_out("It is named like a measure of the illness.")
            continue
        if not asked:
            yield variable
        if _could_be_codes(values) and meaning(name) is None:  # As when 20 sites are numbered
            yield _Variable(values.astype("Int64").astype("str"), of_people=True)


def _is_illness(target: Target) -> bool:
    """Whether a diagnosis or a symptom is predicted. Its other measures are then no confounds.

    A symptom that shows in the scans looks just like a drug, so only its name can tell.
    """
    labels = pd.Series(target.names, dtype="str", name=target.column)
    return holds_diagnoses(labels) or names_a_symptom(target.column)


def _readable(table: pd.DataFrame, name: str) -> pd.Series:
    """A column without its unreadable cells. Nobody asked for it, so a typo must stop nothing."""
    try:
        slips = bad_rows(table[[name]], lambda rows: column(rows, name))
        values = column(table[[name]].drop(index=list(slips)), name).reindex(table.index)
    except InputError:
        values = table[name].astype("str")
    return category_if_coded(_with_dates(values))


def _with_dates(values: pd.Series) -> pd.Series:
    """A column of many dates as days, since a scanner drifts. A few dates stay as batches."""
    if pd.api.types.is_numeric_dtype(values) or _has_few_values(values):
        return values
    dates = days(values)
    return values if dates is None else dates


def _has_few_values(values: pd.Series) -> bool:
    """Whether it is a category that several people share each value of."""
    if pd.api.types.is_numeric_dtype(values):
        return values.nunique() <= 2
    return values.nunique() <= max(2, len(values) / PEOPLE_PER_LEVEL)


def _could_be_codes(values: pd.Series) -> bool:
    if not pd.api.types.is_numeric_dtype(values):
        return False
    whole = (values.dropna() % 1 == 0).all() and values.abs().max() < 2**53
    return whole and 2 < values.nunique() <= values.count() / PEOPLE_PER_LEVEL


def _is_diagnosis(values: pd.Series, target: Target) -> bool:
    """Whether a column holds diagnoses. When age is predicted, age bands do not count."""
    if not holds_diagnoses(values):
        return False
    bands_of_age = meaning(target.column) == "age" and are_bands(values, target)
    return names_controls(values) or not bands_of_age


def _excused(settings: DesignSettings, variables: Sequence[_Variable], cohort: Cohort) -> set[str]:
    """The variables that --not-confounds names."""
    keys = set(map(_key, settings.not_confounds))
    both = [name for name in settings.confounds if _key(name) in keys]
    if both:
        raise InputError(f"--confounds and --not-confounds both name {listing(both)}.")
    names = dict.fromkeys(each.name for each in variables)
    # The table's columns for the scanner are allowed for as one.
    if any(map(SCANNER_COLUMN.fullmatch, keys)):
        keys.add("scanner")
    if cohort.follow_up and _key(cohort.follow_up.column) in keys:
        keys.update(map(_key, AT_BASELINE))
    possible = set(map(_key, [*names, *cohort.table.columns, *ACQUISITION]))
    unknown = [name for name in settings.not_confounds if _key(name) not in possible]
    if unknown:
        raise InputError(
            f"--not-confounds names {listing(unknown)}, which this study does not have. Choose "
            f"among {listing(names, 30)}."
        )
    return {name for name in names if _key(name) in keys}


def _checked(variable: _Variable, target: Target, people: Array, excused: set[str]) -> _Variable:
    """The variable, left out or changed where adjusting for it as it stands would be wrong."""
    if variable.name in excused:
        return variable.left_out("It is named by --not-confounds.")
    if not variable.used:
        return variable
    values = _with_dates(variable.values)
    numeric = pd.api.types.is_numeric_dtype(values)
    unasked = not variable.reason or variable.name == "session"
    # Allowing for a column of ids would take nothing out, and would be reported as a check.
    like_ids = not _has_few_values(values) if unasked else values.nunique() > len(values) / 2
    obstacle = ""
    if _key(variable.name) == _key(target.column):
        obstacle = "It is the outcome."
    elif like_ids and not numeric:
        obstacle = "Too few people share each of its values."
    if obstacle and variable.option == "--confounds":
        raise InputError(f"--confounds {variable.name} cannot be allowed for. {obstacle}")
    if obstacle:
        return variable.left_out(obstacle)
    if values.nunique(dropna=False) < 2:
        return variable.left_out("It is the same for everyone.")
    variable = replace(variable, values=values)
    if not within_people(target, people):
        return variable
    if variable.name == "session" and divides(values, target):
        return variable.left_out("It is the visit that is being compared.")
    if variable.name == "age" or (unasked and numeric and _follows_visit(values, target, people)):
        own_mean = values.groupby(people).transform("mean")
        reason = variable.reason and f"{variable.reason[:-1]}, and counts by each person's mean."
        return replace(variable, values=own_mean, reason=reason)
    return variable


def _follows_visit(values: pd.Series, target: Target, people: Array) -> bool:
    """Whether a number changes with the outcome within nearly everyone, as time does."""
    outcome = pd.Series(target.values, values.index, float)
    changes = [each - each.groupby(people).transform("mean") for each in (values, outcome)]
    products = (changes[0] * changes[1]).groupby(people).sum()
    signs = np.sign(products[products != 0])
    return len(signs) > 0 and max((signs > 0).mean(), (signs < 0).mean()) >= IN_STEP


def _screened(
    variables: Sequence[_Variable],
    given: Sequence[_Variable],
    target: Target,
    inputs: Inputs,
    seed: int,
) -> list[_Variable]:
    """The same variables. Each that has no reason yet is decided by `evaluation.screening`.

    A column that equals the outcome could be a site or a second spelling of the diagnosis, and no
    test can tell which. So one that is named like a site need not show in the scans. Neither need
    one that is named like age, motion or the TR, whose effects the tests can miss.
    """
    untested = [each for each in variables if not each.reason]
    if not untested:
        return list(variables)
    settled = [*given, *(each for each in variables if each.reason and each.used)]
    rows = _unrelated(inputs.groups, seed)
    # A column that many lack may be of the patients alone, such as where they were treated.
    mostly_known = [each.name for each in untested if each.values.notna().mean() >= MOSTLY_KNOWN]
    batches = [name for name in mostly_known if names_a_place(name)]
    nuisances = [each.name for each in untested if nuisances_named(each.name)]
    # Where the study has its age, or predicts it, a second column of age is only screened.
    had = {*(each.name for each in given), *nuisances_named(target.column)}
    results = screen(
        [each.values.iloc[rows] for each in untested],
        target[rows],
        _table(settled, inputs.cohort.index).iloc[rows],
        _views(inputs, rows),
        suspected=batches + nuisances,
    )
    decided = {}
    for each, result in zip(untested, results, strict=True):
        is_category = not pd.api.types.is_numeric_dtype(each.values)
        if result is Screened.CONFOUND:
            decided[each] = replace(each, reason=str(result), is_batch=_has_few_values(each.values))
        elif is_category and each.name in batches and result is not Screened.UNRELATED:
            reason = f"{NAMED_LIKE} a site."
            decided[each] = replace(each, reason=reason, is_batch=True)
        elif nuisances_named(each.name) - had and _can_stand_in(each.values, result):
            reason = f"{NAMED_LIKE} age, motion or the TR."
            decided[each] = replace(each, reason=reason)
        elif _nearly_outcome(each.values, target):
            decided[each] = each.left_out(
                "It nearly repeats the outcome, so the scans cannot tell. If it is a nuisance, "
                "name it with --confounds."
            )
        else:
            decided[each] = each.left_out(str(result))
    return [decided.get(each, each) for each in variables]


def _with_blanks_imputed(variables: Sequence[_Variable], inputs: Inputs) -> Iterator[_Variable]:
    """The same variables. A batch, age or motion with many blanks gets an imputed second column."""
    kernel = None
    for each in variables:
        is_category = not pd.api.types.is_numeric_dtype(each.values)
        wanted = (each.is_batch and is_category) or each.name in IMPUTED_NUMBERS
        if not (each.used and wanted and can_impute(each.values)) or each.is_diagnosis:
            yield each
            continue
        if kernel is None:
            kernel = kernel_of(_views(inputs, np.arange(len(inputs))))
        lacking = each.values.isna().sum()
        reason = f"{each.reason[:-1]}, and for the {lacking} who lack it, it is {IMPUTED}."
        yield replace(each, reason=reason, is_batch=False)
        yield replace(each, values=imputed(each.values, kernel))


def _can_stand_in(values: pd.Series, result: Screened) -> bool:
    """Whether it is a number that goes with the outcome, and is known for most people."""
    associated = result in (Screened.NOT_IN_SCANS, Screened.UNTESTED)
    is_number = pd.api.types.is_numeric_dtype(values)
    return associated and is_number and values.notna().mean() >= MOSTLY_KNOWN


def _nearly_outcome(values: pd.Series, target: Target) -> bool:
    """Whether a category predicts the groups with a balanced accuracy of `NEARLY_OUTCOME`."""
    if not isinstance(target, Groups) or not _has_few_values(values):
        return False
    shares = pd.crosstab(values.factorize()[0], target.values, normalize="columns")
    return shares.max(axis=1).sum() / shares.shape[1] >= NEARLY_OUTCOME


def _unrelated(families: Array, seed: int) -> Array:
    """The positions of one row of each family, drawn at random."""
    order = np.random.default_rng(seed).permutation(len(families))
    first = ~pd.Index(families[order]).duplicated()
    return np.sort(order[first][:MOST_SCREENED])


def _views(inputs: Inputs, rows: Array) -> Mapping[str, Array]:
    """Some rows' views in the first atlas. In a small cohort the default model reuses them."""
    ordered = inputs.cohort.gaps_known
    if len(inputs) > MOST_SCREENED and len(rows) < len(inputs):
        tables = inputs.connectomes.take(inputs.visits_of(rows)).views(ordered).tables
        return {name: inputs.by_row(name, table) for name, table in tables.items()}
    tables = inputs.connectomes.views(ordered).tables
    tables = {name: inputs.by_row(name, table) for name, table in tables.items()}
    if len(rows) == len(inputs):
        return tables
    return {name: table[rows] for name, table in tables.items()}


def _table(variables: Sequence[_Variable], index: pd.Index) -> pd.DataFrame:
    return pd.concat([pd.DataFrame(index=index), *(each.values for each in variables)], axis=1)
