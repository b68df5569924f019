"""What a fitted estimator keeps, and how new people are put in its terms."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from bids_ecgcn.analyses.prediction.study import Sample
from bids_ecgcn.api.people import People
from bids_ecgcn.api.series import Series
from bids_ecgcn.core.data import Array, Block, Cohort
from bids_ecgcn.core.errors import InputError, listing
from bids_ecgcn.evaluation.folds import Fold
from bids_ecgcn.evaluation.memory import within_memory
from bids_ecgcn.inputs.phenotypes.columns import has_column
from bids_ecgcn.inputs.phenotypes.encoder import PhenotypeEncoder, number_column, series_facts
from bids_ecgcn.models.base import Fitted, Model, Split
from bids_ecgcn.models.inputs import Inputs
from bids_ecgcn.settings import GroupSettings

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Needs:
    """What a model must be told of a new person."""

    regions: Mapping[str, Sequence[str]]  # By atlas, in the model's order
    phenotypes: PhenotypeEncoder
    features: Sequence[str] = ()
    strict: bool = True  # Whether a phenotype that is absent is refused, or counts as unknown
    check_order: Callable[[Sequence[Array]], None] | None = None  # Of unnamed regions

    @classmethod
    def of(cls, sample: Sample) -> Self:
        cohort = sample.inputs.cohort
        return cls(
            {each.atlas.name: each.atlas.names for each in cohort.atlases},
            sample.encoder,
            cohort.features.columns if cohort.features else (),
        )

    def cohort(self, people: People) -> Cohort:
        """Each person is read in the training set's terms, whoever else is among them."""
        atlases = replace(people, atlases=self._atlases(people.atlases)).pooled()
        if self.check_order and any(each.unnamed for each in people.atlases.values()):
            self.check_order(atlases[0].series)
        phenotypes = self._phenotypes(people.table, series_facts(atlases[0].series))
        if absent := [name for name in self.features if not has_column(people.table, name)]:
            raise InputError(f"phenotypes lacks {listing(absent)}, the model's own features.")
        features = None
        if self.features:
            values = np.column_stack([number_column(people.table, name) for name in self.features])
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
        encoder = self.phenotypes
        stated = encoder.stated(table).reset_index(drop=True)
        absent = [name for name in encoder.kinds if name not in stated and name not in facts]
        if absent and self.strict:
            raise InputError(
                f"phenotypes lacks {listing(absent)}, which fit had. Give them to both fit and "
                "predict, with NaN if unknown; in cross-validation, as columns beside the series."
            )
        if absent:
            log.warning("phenotypes lacks %s, so that counts as unknown.", listing(absent))
        if note := encoder.note_on_sites(stated):
            log.warning("%s", note)
        known = encoder.with_scans(stated, pd.DataFrame(facts))
        for name, levels in encoder.levels.items():
            if levels and (new := sorted(set(known[name].dropna()) - set(levels))):
                log.warning("The model was trained on nobody whose %s is %s.", name, listing(new))
        return known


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
