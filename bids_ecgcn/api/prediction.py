"""Classification from arrays in memory: a scikit-learn classifier, and cross-validation."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import check_is_fitted

from bids_ecgcn.analyses.prediction.analysis import Analysis
from bids_ecgcn.analyses.prediction.people import Candidates
from bids_ecgcn.analyses.prediction.phenotypes import own_measures
from bids_ecgcn.analyses.prediction.study import Sample, Study, checked_models, cohort_of
from bids_ecgcn.analyses.prediction.summaries import tables_of
from bids_ecgcn.connectivity.series import check_series, pool
from bids_ecgcn.core.data import THRESHOLD, Array, Atlas, AtlasSeries
from bids_ecgcn.core.errors import InputError, listing
from bids_ecgcn.core.target import Target, TwoGroups
from bids_ecgcn.inputs.phenotypes.columns import matching_columns, with_names_of
from bids_ecgcn.models.base import Split
from bids_ecgcn.models.inputs import Inputs
from bids_ecgcn.models.registry import DEFAULT, model_named, models_named
from bids_ecgcn.parallel.compute import Compute
from bids_ecgcn.settings import GroupSettings


@dataclass(frozen=True, eq=False)
class Results:
    """The tables of `group`, as data frames; `tables` holds all of them by name."""

    predictions: pd.DataFrame
    metrics: pd.DataFrame
    comparisons: pd.DataFrame
    relevance: pd.DataFrame
    tables: dict[str, pd.DataFrame]


def cross_validate(
    series: Sequence[Array],
    labels: Any,
    phenotypes: pd.DataFrame | None = None,
    *,
    regions: Sequence[str] | None = None,
    settings: GroupSettings | None = None,
) -> Results:
    """Cross-validate `settings.models` on the same folds, with sensitivity analysis.

    Parameters
    ----------
    series : list of (volume, region) arrays
    labels : (subject,) array
        1 for a case and 0 for a control.
    phenotypes : data frame, optional
        A row per subject, in the same order. Its columns are read as a participants table's are.
    regions : list of str, optional
        The regions' names; by default the series' columns, or their positions from 0.
    settings : GroupSettings, optional
    """
    settings, labels = GroupSettings.given(settings), np.asarray(labels)
    if "0" in settings.case or "1" in settings.control:
        raise InputError("Here 1 is always a case; give `1 - labels` in place of case or control.")
    if labels.shape != (len(series),) or set(labels.tolist()) != {0, 1}:
        raise InputError(f"Expected {len(series)} labels, 1 for a case and 0 for a control.")
    people = _candidates(series, TwoGroups(labels.astype(int)), phenotypes, settings, regions)
    sample = Sample.of(people, settings, Compute.local(settings.nprocs, settings.device))
    study = Study.of(sample, models_named(settings.models), settings)
    tables = tables_of(Analysis.run(study, settings.permutations, settings.random_seed), settings)
    main = (tables[name] for name in ("predictions", "metrics", "comparisons", "relevance"))
    return Results(*main, tables=tables)  # type: ignore[misc]


class ConnectomeClassifier(ClassifierMixin, BaseEstimator):
    """Any model of `--models`, over lists of (volume, region) arrays.

    A transductive model needs the new subjects before it can train. So for every model, `fit` keeps
    the training set, and each call to `predict_proba` trains: give it all new subjects at once.

    Parameters
    ----------
    model : str
        Such as "ecgcn" or "tangent+ridge".
    settings : GroupSettings, optional
    """

    def __init__(self, model: str = DEFAULT[0], settings: GroupSettings | None = None) -> None:
        self.model = model
        self.settings = settings

    def fit(self, X: Sequence[Array], y: Any, phenotypes: pd.DataFrame | None = None) -> Self:
        """`y` has two classes; `phenotypes` has a row per subject."""
        check_series(X)
        self.classifier_ = model_named(self.model)
        self.classes_, self.labels_ = np.unique(y, return_inverse=True)
        if len(self.classes_) != 2 or self.labels_.shape != (len(X),):
            raise InputError(f"Expected {len(X)} labels of two classes: {listing(self.classes_)}.")
        settings, table = GroupSettings.given(self.settings), _table(phenotypes, len(X))
        people = _candidates(X, TwoGroups(self.labels_), table, settings)
        sample = Sample.of(people, settings, Compute())
        checked_models({self.model: self.classifier_}, sample)
        self.terms_, self.used_ = sample.inputs.terms, list(sample.inputs.cohort.phenotypes)
        self.series_, self.phenotypes_ = list(X), None if phenotypes is None else table
        return self

    def predict_proba(self, X: Sequence[Array], phenotypes: pd.DataFrame | None = None) -> Array:
        """(subject, class) probabilities."""
        check_is_fitted(self)
        check_series(X)
        settings, known = GroupSettings.given(self.settings), len(self.series_)
        if (phenotypes is None) != (self.phenotypes_ is None):
            raise InputError("Give phenotypes to both fit and predict, or to neither.")
        table = self.phenotypes_
        if table is not None:
            table = pd.concat([table, _named_alike(table, _table(phenotypes, len(X)), self.used_)])
        target = TwoGroups(np.pad(self.labels_, (0, len(X))))
        cohort = cohort_of(_candidates([*self.series_, *X], target, table, settings), settings)[0]
        compute = Compute.local(settings.nprocs, settings.device).with_device_resolved()
        split = Split(np.arange(known), TwoGroups(self.labels_), settings.random_seed, False)
        inputs = Inputs(cohort, settings, compute, terms=self.terms_)
        scores = self.classifier_.fit_many(inputs, [split])[0].scores[known:]
        return np.column_stack([1 - scores, scores])

    def predict(self, X: Sequence[Array], phenotypes: pd.DataFrame | None = None) -> Array:
        cases = self.predict_proba(X, phenotypes)[:, 1] > THRESHOLD
        return self.classes_[cases.astype(int)]


def _table(phenotypes: pd.DataFrame | None, subjects: int) -> pd.DataFrame:
    """With rows by position."""
    if phenotypes is None:
        return pd.DataFrame(index=range(subjects))
    if not isinstance(phenotypes, pd.DataFrame):
        raise InputError(f"phenotypes must be a data frame, not a {type(phenotypes).__name__}.")
    if len(phenotypes) != subjects:
        raise InputError(f"Expected {subjects} rows of phenotypes, not {len(phenotypes)}.")
    return phenotypes.reset_index(drop=True)


def _named_alike(known: pd.DataFrame, new: pd.DataFrame, names: list[str]) -> pd.DataFrame:
    """`new` with the known table's spelling of columns. It needs all that the models may use."""
    new = with_names_of(known, new)
    used = [own for name in names for own in matching_columns(known, name)]
    if absent := [name for name in used if name not in new]:
        raise InputError(f"phenotypes lacks {listing(absent)}, which fit had; give NaN if unknown.")
    return new


def _candidates(
    series: Sequence[Array],
    target: Target,
    table: pd.DataFrame | None,
    settings: GroupSettings,
    regions: Sequence[str] | None = None,
) -> Candidates:
    columns, count = check_series(series), np.shape(series[0])[1]
    names = [str(region) for region in ((columns or range(count)) if regions is None else regions)]
    if not len(names) == len(set(names)) == count:
        raise InputError(
            f"The series have {count} regions, but {len(names)} are named, with "
            f"{len(set(names))} different names."
        )
    ids, table = getattr(table, "index", range(len(series))), _table(table, len(series))
    ids = pd.Index(table.get("participant_id", ids))
    table = table.set_axis(ids if ids.is_unique else table.index)
    pooled = [pool([each]) for each in series]
    return Candidates(
        (AtlasSeries(Atlas.of("Custom", names), pooled),),
        table,
        target,
        pd.DataFrame(index=table.index),
        [[each] for each in pooled],
        np.arange(len(series)),
        own_measures(table, settings.features) if settings.features else None,
    )
