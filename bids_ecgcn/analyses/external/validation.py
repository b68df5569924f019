"""From the participant outputs and a saved model to scores, and where possible a verdict."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd

from bids_ecgcn.analyses.external.cohort import NewCohort
from bids_ecgcn.analyses.external.overlap import (
    IN_TRAINING,
    RELATED,
    SUSPECTED,
    Checked,
    Overlap,
    TrainingCohort,
    find_overlap,
    recalls_people,
    refuse_training_mean,
)
from bids_ecgcn.analyses.external.scoring import Scores, checked_atlases
from bids_ecgcn.analyses.prediction.confounds import find_confounds
from bids_ecgcn.analyses.prediction.study import Sample, cohort_of
from bids_ecgcn.connectivity.series import pool
from bids_ecgcn.core.errors import InputError
from bids_ecgcn.evaluation.adaptation import Adaptation
from bids_ecgcn.evaluation.confounds import Confounds
from bids_ecgcn.inputs.phenotypes.cells import label_key
from bids_ecgcn.inputs.phenotypes.encoder import OF_SCANS, series_facts
from bids_ecgcn.parallel.compute import Compute
from bids_ecgcn.settings import GroupSettings
from bids_ecgcn.store.new_people import known_to, lacking_columns
from bids_ecgcn.store.saved_model import SavedModel
from bids_ecgcn.store.scans import ParticipantOutputs

ONE_SITE = "all"  # The site of a cohort whose table names none
log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Validation:
    model: SavedModel
    training: TrainingCohort | None
    checked: Checked
    cohort: NewCohort
    sample: Sample  # Those with an outcome, or everyone if nothing can be tested
    scores: Scores  # Everyone's
    sites: pd.Series  # Everyone's
    recalled: bool = False  # Whether the model seems to know some of the sample from training

    @classmethod
    def run(
        cls,
        model: SavedModel,
        input_dir: Path,
        output_dir: Path,
        outputs: ParticipantOutputs,
        settings: GroupSettings,
    ) -> Self:
        adaptation = Adaptation.asked_for(settings, model.target)
        atlases, compute = checked_atlases(model, outputs), Compute.from_settings(settings)
        cohort = NewCohort.read(model, input_dir, outputs, settings)
        phenotypes = cohort_of(cohort.people, settings)[0].phenotypes
        training, overlap = TrainingCohort.find(model, output_dir), Overlap({}, Checked.NOTHING)
        if training:
            same_folder = training.output_dir == output_dir.resolve()
            overlap = find_overlap(model, training, cohort.people, phenotypes, same_folder, compute)
        cohort = _new_people(cohort, overlap, settings)
        scores = Scores.of(model, cohort.people.table, atlases, outputs.simulated, compute)
        # A model of version 1 knows its training scans itself.
        flagged = [
            row for row, own in zip(scores.ids, scores.flags, strict=True) if "in_training" in own
        ]
        known = {person: person for person in (row.partition("_")[0] for row in flagged)}
        cohort = _new_people(cohort, replace(overlap, trained_as=known), settings)

        ids = cohort.people.table.index
        if overlap.checked is not Checked.SCANS:
            refuse_training_mean(model, scores[ids].pairs)
        sites = phenotypes["site"][ids] if "site" in phenotypes else pd.Series(ONE_SITE, ids)
        sample = Sample.of(cohort.analysed, settings, compute)
        found = cls(model, training, overlap.checked, cohort, sample, scores[ids], sites)
        if cohort.testable and overlap.checked is not Checked.SCANS:
            rows = sample.people.table.index
            series = [pool([scan.series for scan in atlases[0].runs(row)]) for row in rows]
            recalled = recalls_people(model, series, sample.target, sample.inputs.groups, compute)
            found = replace(found, recalled=recalled)
        return found._adapted(adaptation) if adaptation else found

    @property
    def truth(self) -> pd.Series:
        """Everyone's outcome, as `Target.values` has it; NaN if it is unknown or in doubt."""
        analysed, known = self.sample.people.table.index, self.cohort.outcomes.values
        return pd.Series(known, dtype=float).reindex(analysed).reindex(self.scores.ids)

    @property
    def at_known_site(self) -> pd.Series:
        """Who is from a site that training had."""
        terms = [term for term in self.model.parts.fitted.terms if term.name == "site"]
        names = [level for term in terms for level in term.levels]
        if self.training and "site" in self.training.people:
            names += self.training.people["site"].dropna().unique().tolist()
        named_alike = self.sites.map(label_key, na_action="ignore").isin(set(map(label_key, names)))
        return named_alike & ~self.model.parts.phenotypes.is_foreign("site", self.sites)

    @property
    def recorded(self) -> list[str]:
        """The phenotypes that the scans themselves gave."""
        people = self.cohort.people
        facts = people.recorded.assign(**series_facts(people.atlases[0].series))
        return [name for name in OF_SCANS if name in facts and facts[name].notna().any()]

    @property
    def lacking_columns(self) -> str | None:
        return lacking_columns(self.model, self.cohort.table, self.recorded)

    @property
    def phenotypes_used(self) -> list[str]:
        """Those of the model of which somebody has a value that it knows."""
        people = self.cohort.people
        known = known_to(self.model, people.table, people.recorded).dropna(axis=1, how="all")
        names = dict.fromkeys(term.name for term in self.model.parts.fitted.terms)
        return [name for name in names if name in (*known, *self.recorded)]

    @property
    def too_good(self) -> bool:
        """Whether the result is far above the model's own, with no scans to rule out overlap.

        A model all but recalls the people of training, and seldom does better on others than in
        its cross-validation. To ask that the two intervals be apart would pass a perfect AUC.
        """
        target = self.sample.target
        own = self.model.study.get(target.headline.upper())
        if self.checked is Checked.SCANS or not own or own[2] is None:
            return False
        scores = self.scores[self.sample.people.table.index].values
        mean, _, high = own
        # A small study's interval reaches up to 1, which nothing could exceed.
        return bool(target.metrics(scores)[target.headline] > min(high, (mean + 1) / 2))

    def confounds(self, settings: GroupSettings) -> Confounds:
        """Those of any analysis, and every phenotype that the model is given."""
        given = list(self.model.parts.phenotypes.kinds)
        return find_confounds(self.sample.people, self.sample.inputs, settings, given)

    def _adapted(self, adaptation: Adaptation) -> Self:
        ids, analysed = self.scores.ids, self.sample.people.table.index
        families = -1 - np.arange(len(ids))
        families[ids.get_indexer(analysed)] = self.sample.inputs.groups
        new_sites, labels = self.sites.mask(self.at_known_site), self.truth.to_numpy()
        scores = self.scores.adapted_to(new_sites, labels, families, self.model, adaptation)
        return replace(self, scores=scores)


def _new_people(cohort: NewCohort, overlap: Overlap, settings: GroupSettings) -> NewCohort:
    """Without those of training, and their relatives."""
    new = cohort.without(overlap.left_out(cohort.table, settings.keep_together))
    everyone, left = len(cohort.people.table), len(new.people.table)
    if not left or (cohort.testable and not new.testable):
        others = "people who look like them" if suspected(new) else "their relatives"
        raise InputError(
            f"This is no external cohort: --model was trained on {everyone - left} of these "
            f"{everyone} people, or on {others}. Test it on other people; for these, read "
            "the cross-validation of the analysis that trained it."
        )
    return new


def suspected(cohort: NewCohort) -> int:
    return sum(each.cause == SUSPECTED for each in cohort.people.left_out.values())


def overlapping(cohort: NewCohort) -> int:
    return sum(each.cause in (IN_TRAINING, RELATED) for each in cohort.people.left_out.values())
