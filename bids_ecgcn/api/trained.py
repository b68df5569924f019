"""What a fitted estimator keeps, and how new people are put in its terms."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from bids_ecgcn.analyses.prediction.study import Sample, series_facts
from bids_ecgcn.api.people import People
from bids_ecgcn.api.series import Series
from bids_ecgcn.core.data import Array, Block, Cohort
from bids_ecgcn.core.errors import InputError, listing
from bids_ecgcn.evaluation.folds import Fold
from bids_ecgcn.evaluation.memory import within_memory
from bids_ecgcn.inputs.phenotypes.cells import label_key
from bids_ecgcn.inputs.phenotypes.columns import column, has_column
from bids_ecgcn.models.base import Fitted, Model, Split
from bids_ecgcn.models.inputs import Inputs
from bids_ecgcn.settings import GroupSettings

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Needs:
    """What a model must be told of a new person."""

    regions: Mapping[str, Sequence[str]]  # By atlas, in the model's order
    phenotypes: Mapping[str, Sequence[str]]  # Each one's categories; none for a number
    features: Sequence[str] = ()
    strict: bool = True  # Whether a phenotype that is absent is refused, or counts as unknown

    @classmethod
    def of(cls, cohort: Cohort) -> Self:
        numbers = cohort.phenotypes.select_dtypes("number").columns
        return cls(
            {each.atlas.name: each.atlas.names for each in cohort.atlases},
            {
                str(name): [] if name in numbers else sorted(values.dropna().unique())
                for name, values in cohort.phenotypes.items()
            },
            cohort.features.columns if cohort.features else (),
        )

    def cohort(self, people: People) -> Cohort:
        """Each person is read in the training set's terms, whoever else is among them."""
        atlases = replace(people, atlases=self._atlases(people.atlases)).pooled()
        phenotypes = self._phenotypes(people.table, series_facts(atlases[0].series))
        if absent := [name for name in self.features if not has_column(people.table, name)]:
            raise InputError(f"phenotypes lacks {listing(absent)}, the model's own features.")
        features = None
        if self.features:
            values = np.column_stack([_numbers(people.table, name) for name in self.features])
            features = Block("features", values.astype(np.float32), columns=tuple(self.features))
        return Cohort(atlases, phenotypes, features=features)

    def _atlases(self, given: Mapping[str, Series]) -> dict[str, Series]:
        if len(given) == len(self.regions) == 1:
            given = dict(zip(self.regions, given.values(), strict=True))
        if absent := [name for name in self.regions if name not in given]:
            raise InputError(
                f"There are no series in {listing(absent)}. Give each person as a dict with the "
                f"keys {listing(self.regions)}."
            )
        for name, regions in self.regions.items():
            given[name].check_against(regions)
        return {name: Series(given[name].values, tuple(own)) for name, own in self.regions.items()}

    def _phenotypes(self, table: pd.DataFrame, facts: Mapping[str, list[float]]) -> pd.DataFrame:
        if not has_column(table, "repetition_time") and has_column(table, "tr"):
            table = table.assign(repetition_time=column(table, "tr"))
        known, absent = pd.DataFrame(facts), []
        for name, levels in self.phenotypes.items():
            if name in facts:
                continue
            if not has_column(table, name):
                absent.append(name)
                known[name] = pd.Series(np.nan, known.index, "str" if levels else float)
            elif levels:
                known[name] = _categories(table, name, levels)
            else:
                known[name] = _numbers(table, name)
        if absent and self.strict:
            raise InputError(
                f"phenotypes lacks {listing(absent)}, which fit had. Give them to both fit and "
                "predict, with NaN if unknown; in cross-validation, as columns beside the series."
            )
        if absent:
            log.warning("phenotypes lacks %s, so that counts as unknown.", listing(absent))
        return known


def _numbers(table: pd.DataFrame, name: str) -> Array:
    values = column(table, name)
    if values.notna().any() and not pd.api.types.is_numeric_dtype(values):
        found = listing(values.dropna().unique(), 3)
        raise InputError(f"The model knows {name} as a number, but phenotypes has {found}.")
    return values.to_numpy(float)


def _categories(table: pd.DataFrame, name: str, levels: Sequence[str]) -> pd.Series:
    spellings = {label_key(level): level for level in levels}
    values = column(table, name, categorical=True).reset_index(drop=True)
    if new := [each for each in values.dropna().unique() if label_key(each) not in spellings]:
        log.warning("The model was trained on nobody whose %s is %s.", name, listing(new))
    return values.map(lambda each: spellings.get(label_key(each), each), "ignore").astype("str")


def train(model: Model, sample: Sample, settings: GroupSettings) -> Fitted:
    """On everyone in the sample."""
    inputs = sample.inputs
    split = Split(np.arange(len(inputs)), sample.target, settings.random_seed, explain=False)
    if model.transductive:
        return Waiting(model, inputs.cohort, inputs.groups, inputs.terms, split, settings)
    _prepare(inputs, model, split, settings)
    return model.fit(inputs, split)


@dataclass(frozen=True, eq=False)
class Waiting:
    """A transductive model with its training set. It trains once the new people are there."""

    model: Model
    cohort: Cohort
    groups: Array
    terms: tuple[str, ...]
    split: Split
    settings: GroupSettings

    def predict(self, inputs: Inputs) -> Array:
        groups = np.concat([self.groups, self.groups.max() + 1 + np.arange(len(inputs))])
        cohort = _joined(self.cohort, inputs.cohort)
        everyone = Inputs(cohort, inputs.settings, inputs.compute, groups, self.terms)
        _prepare(everyone, self.model, self.split, self.settings)
        (fit,) = self.model.fit_many(everyone, [self.split])
        for note in fit.notes:
            log.warning("%s", note)
        return fit.scores[len(self.cohort) :]


def _prepare(inputs: Inputs, model: Model, split: Split, settings: GroupSettings) -> None:
    fold = Fold(1, 1, split.train, split.held_out(len(inputs)), split.seed)
    inputs.run_on(within_memory(inputs, [model], [fold], settings).with_device_resolved())


def _joined(known: Cohort, new: Cohort) -> Cohort:
    atlases = tuple(
        replace(own, series=own.series + more.series)
        for own, more in zip(known.atlases, new.atlases, strict=True)
    )
    features = known.features
    if features and new.features:
        features = replace(features, values=np.vstack([features.values, new.features.values]))
    phenotypes = pd.concat([known.phenotypes, new.phenotypes], ignore_index=True)
    return Cohort(atlases, phenotypes, features=features)
