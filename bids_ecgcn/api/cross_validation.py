"""The group level's cross-validation, with all its statistics, over arrays in memory."""

from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, TypeAlias

import pandas as pd
from sklearn.base import BaseEstimator
from threadpoolctl import threadpool_limits

from bids_ecgcn.analyses.prediction import record_of
from bids_ecgcn.analyses.study import Analysis, Study
from bids_ecgcn.analyses.summaries import tables_of
from bids_ecgcn.api.choice import model_of
from bids_ecgcn.api.estimators import SETTING_OF, ConnectomeEstimator
from bids_ecgcn.api.inputs import GivenData, compute_of, warn_of_left_out
from bids_ecgcn.api.labels import Kind, outcomes_of
from bids_ecgcn.api.messages import python_messages
from bids_ecgcn.api.results import Results
from bids_ecgcn.cohort.enrolment import check_enough
from bids_ecgcn.core.data import Atlas, Cohort, LeftOut
from bids_ecgcn.core.errors import InputError, listing
from bids_ecgcn.core.target import Target
from bids_ecgcn.group import check_adaptation, check_models, name_unused
from bids_ecgcn.inputs.atlases.tables import completed_from_names
from bids_ecgcn.inputs.phenotypes.diagnoses import Outcomes
from bids_ecgcn.models.base import Model
from bids_ecgcn.models.registry import DEFAULT, models_named
from bids_ecgcn.report.results import UnwrittenResults
from bids_ecgcn.settings import GroupSettings
from bids_ecgcn.settings.group import FoldSettings, RelevanceSettings, TargetSettings
from bids_ecgcn.store.group import recorded

Given: TypeAlias = str | BaseEstimator
# Any other setting is about files, or about another analysis.
_USED = {
    *SETTING_OF.values(),
    *(s.name for part in (TargetSettings, FoldSettings, RelevanceSettings) for s in fields(part)),
    *("models", "permutations", "describe", "scheduler", "no_reports", "skip_bids_validator"),
    *("adapt_to_site", "adapt_with", "post_hoc_power", "confounds", "not_confounds"),
    "correlate",
}


@python_messages
def cross_validate(
    series: Any,
    labels: Any = None,
    phenotypes: pd.DataFrame | None = None,
    *,
    models: Given | Sequence[Given] | Mapping[str, Given] | None = None,
    target: Kind | None = None,
    groups: Any = None,
    regions: Sequence[str] | Mapping[str, Sequence[str]] | pd.DataFrame | None = None,
    settings: GroupSettings | None = None,
) -> Results:
    """Cross-validate models on the same folds, and judge them, as the group level does.

    Parameters
    ----------
    series : list of (volume, region) arrays, or data frame
        As `X` of `ConnectomeClassifier.fit`.
    labels : (subject,) array, optional
        1 for a case and 0 for a control; or labels, of which the settings name `case` and
        `control` or the `classes`; or a number. Whoever has none is left out, with a warning.
        By default, the phenotype that `settings.label_column` or `settings.outcome` names.
    phenotypes : data frame, optional
        A row per subject, in the same order. Its columns are read as a participants table's are.
    models : list or dict, optional
        Names of `--models` and scikit-learn estimators, the primary one first; a dict names them.
        A pipeline that starts from series, as with nilearn's `ConnectivityMeasure`, gets the
        series without their censored volumes. Any other estimator gets tangent features; for
        others, wrap it, as in `ConnectomeClassifier(SVC(), measure="pearson")`. By default,
        `settings.models`.
    target : {"classes", "number"}, optional
        Whether each different label is a group, or the labels are a number.
    groups : (subject,) array, optional
        Families or people: rows with one value share a fold.
    regions : list of str, dict of them by atlas, or data frame, optional
        The regions' names; by default the series' columns, or their positions from 0. A data frame
        has a row for each region of the first atlas, in order, with `name` and perhaps `network`,
        `hemisphere` (L or R), `x`, `y` and `z`. Networks are then tested, and the plots use them.
    settings : GroupSettings, optional

    Returns
    -------
    Results
        `predictions`, `metrics`, `comparisons`, `relevance` and `verdicts`, and all `tables`.

    Examples
    --------
    >>> import numpy as np
    >>> from bids_ecgcn import GroupSettings, cross_validate
    >>> from sklearn.svm import SVC
    >>> series = np.random.default_rng(0).normal(size=(40, 100, 6))
    >>> series[::2, :, 1] += series[::2, :, 0]
    >>> settings = GroupSettings(folds=4, repeats=1)
    >>> results = cross_validate(series, [1, 0] * 20, models=[SVC()], settings=settings)
    >>> results.verdicts.loc[0, ["model", "verdict"]].tolist()
    ['tangent+SVC', 'shown']
    """
    settings = GroupSettings.given(settings)
    _refuse_ignored(settings)
    people = GivenData.of(series, phenotypes)
    chosen = _models(models, people, settings)
    check_adaptation(settings)
    name_unused(check_models(chosen or models_named(DEFAULT), settings))
    table = _region_table(regions) if isinstance(regions, pd.DataFrame) else None
    if regions is not None:
        people = people.with_regions(regions if table is None else table["name"])
    outcomes = outcomes_of(people, labels, target, settings.only(TargetSettings))
    cohort, known = _labelled(people.cohort(groups, settings.features), outcomes)
    if table is not None:
        first, *others = cohort.atlases
        first = replace(first, atlas=Atlas(first.atlas.name, table))
        cohort = replace(cohort, atlases=(first, *others))
    with threadpool_limits(1):  # So that no sum depends on the machine's cores
        study = Study.of(cohort, known, chosen, settings, compute_of(settings))
        warn_of_left_out(study.cohort)
        analysis = Analysis.run(study, settings.permutations)
        tables = tables_of(analysis, settings.only(RelevanceSettings), settings.post_hoc_power)
    stored = {"Group": recorded(settings), "Simulated": False}
    return Results.of(UnwrittenResults(Path(), "", stored, record_of(analysis), tables))


def _refuse_ignored(settings: GroupSettings) -> None:
    ignored = [name for name in settings.chosen() if name not in _USED]
    if ignored:
        raise InputError(
            f"cross_validate does not use {listing(ignored)}: it predicts from the arrays that it "
            "is given, and writes nothing. Leave that out of the settings, or call run_group."
        )


def _region_table(regions: pd.DataFrame) -> pd.DataFrame:
    """As `Atlas.regions`."""
    if "name" not in regions or regions["name"].isna().any():
        raise InputError("A data frame of regions needs a column `name`, with one for each.")
    table = regions.reset_index(drop=True).astype({"name": "str"})
    if "index" not in table:
        table["index"] = range(1, len(table) + 1)
    return completed_from_names(table)


def _models(given: Any, people: GivenData, settings: GroupSettings) -> dict[str, Model]:
    """The models by name; empty for the default ones."""
    if given is None:
        return models_named(settings.models)
    if "models" in settings.chosen():
        raise InputError("Give the models as `models` or in the settings, not in both.")
    if isinstance(given, Mapping):
        return {str(name): _model(each, people)[1] for name, each in given.items()}
    models: dict[str, Model] = {}
    for each in given if isinstance(given, list | tuple) else [given]:
        found = models_named([each]) if isinstance(each, str) else dict([_model(each, people)])
        for name, model in found.items():
            if models.setdefault(name, model) != model:
                raise InputError(f"Two models are called {name}. Give a dict that names each.")
    return models


def _model(given: Any, people: GivenData) -> tuple[str, Model]:
    if not isinstance(given, ConnectomeEstimator):
        return model_of(given, None, False, people)
    own = [name for name in ("settings", *SETTING_OF) if getattr(given, name) is not None]
    if own:
        raise InputError(
            f"All models of one analysis share its settings. Move {listing(own)} from the "
            "estimator to the settings of cross_validate."
        )
    return model_of(given.model, given.measure, given.lasso, people)


def _labelled(cohort: Cohort, outcomes: Outcomes) -> tuple[Cohort, Target]:
    """The rows that have an outcome, and their target. `outcomes` is by position."""
    ids = cohort.index
    left_out = {ids[int(row)]: LeftOut.of(reason) for row, reason in outcomes.left_out.items()}
    target = outcomes.target([row for row in outcomes.labels.index if row in outcomes.values])
    check_enough(target, left_out)
    cohort = replace(cohort, labels=outcomes.labels.set_axis(ids))
    return cohort.without(left_out), target
