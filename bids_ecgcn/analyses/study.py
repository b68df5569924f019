"""A study's people, folds and models, cross-validated and judged. Python callers come here too."""

import logging
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from bids_ecgcn.cohort import phenotypes as tables
from bids_ecgcn.cohort.confounds import find_confounds
from bids_ecgcn.cohort.enrolment import Candidates, LeftOut, check_enough, who_is_left_out
from bids_ecgcn.connectivity.measures import Connectomes
from bids_ecgcn.core.data import Array, Block, Cohort, Store
from bids_ecgcn.core.errors import InputError, listing
from bids_ecgcn.core.target import Target
from bids_ecgcn.evaluation.adaptation import Adaptation
from bids_ecgcn.evaluation.confounds import Confounds
from bids_ecgcn.evaluation.copies import Match, find_copies, find_repeats
from bids_ecgcn.evaluation.cross_validation import Evaluation, evaluate
from bids_ecgcn.evaluation.folds import Fold, independent_units, plan_folds
from bids_ecgcn.evaluation.memory import within_memory
from bids_ecgcn.evaluation.permutation import PermutationTest, permutation_test, permutations_for
from bids_ecgcn.evaluation.verdict import Verdict, judge
from bids_ecgcn.evaluation.wording import statement
from bids_ecgcn.inputs.phenotypes.encoder import PhenotypeEncoder, series_facts
from bids_ecgcn.models import registry
from bids_ecgcn.models.base import Inputs, Model
from bids_ecgcn.models.baselines import Demographics
from bids_ecgcn.models.registry import FEATURES_ALONE
from bids_ecgcn.parallel.compute import Compute
from bids_ecgcn.settings import GroupSettings
from bids_ecgcn.settings.group import CohortSettings, TrainingSettings

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Sample:
    """The included people, in one order throughout, as the models take them."""

    people: Candidates
    inputs: Inputs
    twins: Mapping[str, list[str]]  # By id: the ids with the same scan, or of the same person
    family_columns: tuple[str, ...]
    encoder: PhenotypeEncoder  # What read their phenotypes
    look_alikes_joined: bool = False  # Whether they count as families

    @classmethod
    def of(cls, people: Candidates, settings: GroupSettings, compute: Compute) -> Self:
        logs = Connectomes(people.atlases[0].series, compute=compute).log_correlations()
        everyone = people.table.index
        repeats = find_repeats(people.runs, logs, people.people)
        matches = list(repeats.matches)
        if len(set(people.people)) < len(everyone):  # One scan can be filed as two sessions too
            copies = [match for match in find_copies(people.runs, logs) if match.same_scan]
            matches += [match for match in copies if match not in matches]
        twins = _twins(matches, everyone)
        if conflicts := _conflicting_copies(matches, people):
            people = people.without(conflicts)
            check_enough(people.target, people.left_out)

        cohort, asked, encoder = cohort_of(people, settings)
        terms, neighbours_by = tables.graph_terms(cohort.phenotypes, asked, people.target, settings)
        tables.check_gamma(terms, settings)
        if people.features is not None:
            tables.refuse_giveaways("--features", people.features, people.target)
        families = tables.families(people.table, settings.keep_together)
        same_person = pd.Series(independent_units(len(everyone), pairs=matches), everyone)
        shared = [people.people, same_person[people.table.index], *families.values()]
        groups = known_groups = independent_units(len(cohort), shared)
        if repeats.look_alikes:
            groups = _with_look_alikes(groups, repeats.look_alikes, everyone, people, settings)
        inputs = Inputs(
            cohort, settings.only(TrainingSettings), compute, groups, terms, neighbours_by
        )
        joined = not np.array_equal(groups, known_groups)
        return cls(people, inputs, twins, tuple(families), encoder, joined)

    @property
    def target(self) -> Target:
        return self.people.target

    @property
    def ledger(self) -> pd.DataFrame:
        """A row for everyone in the table or on disk."""
        phenotypes = self.inputs.cohort.phenotypes
        left_out = self.people.left_out
        everyone = pd.Index(sorted({*phenotypes.index, *left_out}), name="participant_id")
        truth = self.target.table(self.target.guess(len(phenotypes)))["truth"]
        front = pd.DataFrame(index=everyone).assign(
            included=everyone.isin(phenotypes.index),
            reason=pd.Series({row: each.reason for row, each in left_out.items()}, dtype="str"),
            cause=pd.Series({row: each.cause for row, each in left_out.items()}, dtype="str"),
            label=self.people.labels,
            truth=truth.set_axis(phenotypes.index),
        )
        twins = pd.Series({row: " ".join(ids) for row, ids in self.twins.items()}, dtype="str")
        details = phenotypes.drop(columns=front.columns, errors="ignore")
        return front.join(details).assign(identical_to=twins).reset_index()


@dataclass(frozen=True, eq=False)
class Study:
    """A sample, and how it is to be tested. Whatever cannot work is refused on the way here."""

    sample: Sample
    models: Mapping[str, Model]  # The primary one first
    folds: Sequence[Fold]
    confounds: Confounds
    described: pd.DataFrame  # The columns of Table 1
    adaptation: Adaptation | None = None  # To each site that is left out

    @classmethod
    def of(cls, sample: Sample, models: Mapping[str, Model], settings: GroupSettings) -> Self:
        """With no `models`, the default ones for the target."""
        inputs = sample.inputs
        target = sample.target
        table = sample.people.table
        models = checked_models(models or registry.default_models(target), sample)
        if inputs.cohort.features and registry.FEATURES_ALONE not in models.values():
            models |= registry.models_named(["features+ridge"])
        fold_values = tables.categories(table, settings.fold_column)
        try:
            folds = plan_folds(target, inputs.groups, fold_values, settings, settings.random_seed)
        except InputError as error:
            raise InputError(f"{error}{who_is_left_out(sample.people.left_out)}") from error
        tables.check_harmonizable(inputs.cohort.phenotypes, folds, settings)
        inputs.run_on(within_memory(inputs, list(models.values()), folds, settings))
        confounds = find_confounds(sample.people, inputs, settings)
        known = inputs.cohort.phenotypes
        further = [name for name in confounds.names if name in table and name not in known]
        described = known.join(
            confounds.table.loc[:, ~confounds.table.columns.duplicated()][further]
        )
        described = described.assign(**tables.columns(table, settings.describe))
        adaptation = Adaptation.asked_for(settings, target)
        if adaptation:
            adaptation.check(target.values[fold.test] for fold in folds)
        return cls(sample, models, folds, confounds, described, adaptation)


def cohort_of(
    people: Candidates, settings: CohortSettings
) -> tuple[Cohort, tuple[str, ...], PhenotypeEncoder]:
    """The cohort, the phenotypes that the settings name for its graph, and their encoder."""
    recorded = people.recorded.assign(**series_facts(people.atlases[0].series))
    if "protocol" in recorded and recorded["protocol"].nunique() < 2:
        recorded = recorded.drop(columns="protocol")
    known, asked, encoder = tables.known_phenotypes(
        people.table, recorded, settings, people.target.column
    )
    features = None
    if people.features is not None:
        names = tuple(map(str, people.features.columns))
        features = Block("features", people.features.to_numpy(np.float32), columns=names)
    return Cohort(people.atlases, known, people.gaps_known, features), asked, encoder


def checked_models(models: Mapping[str, Model], sample: Sample) -> dict[str, Model]:
    cohort = sample.inputs.cohort
    for name, model in models.items():
        if model.lagged and cohort.precomputed:
            raise InputError(
                f"{name} needs time series, but the input was ready-made correlation matrices. "
                "Choose other --models, or give the participant level the series."
            )
        registry.check_model(name, model, sample.target, cohort.gaps_known)
        if model == registry.FEATURES_ALONE and not cohort.features:
            raise InputError(f"{name} takes the measures of --features; give those too.")
    name, primary = next(iter(models.items()))
    if cohort.features and not primary.takes_features:
        raise InputError(f"{name} cannot take --features; put another model first in --models.")
    return dict(models)


def _twins(matches: Sequence[Match], ids: pd.Index) -> dict[str, list[str]]:
    twins = defaultdict(list)
    for match in matches:
        first = ids[match.first]
        second = ids[match.second]
        twins[first].append(str(second))
        twins[second].append(str(first))
    alike = "may be one person or relatives, or only share an artefact"
    for same_scan, found in ((True, "hold the same scan"), (False, alike)):
        pairs = [f"{ids[m.first]} and {ids[m.second]}" for m in matches if m.same_scan == same_scan]
        if pairs:
            log.warning("These %s, and are never split up: %s.", found, listing(pairs))
    return {row: sorted(others) for row, others in twins.items()}


def _with_look_alikes(
    groups: Array,
    pairs: Sequence[Match],
    ids: pd.Index,
    people: Candidates,
    settings: GroupSettings,
) -> Array:
    """Look-alikes count as families too, from the closest `pairs` of `ids` on.

    A suspicion is no reason to refuse a study, so they are joined only while folds can be filled.
    """
    fold_values = tables.categories(people.table, settings.fold_column)

    def joined(count: int) -> Array:
        alike = pd.Series(independent_units(len(ids), pairs=pairs[:count]), ids)
        return independent_units(len(groups), [groups, alike[people.table.index]])

    def too_many(count: int) -> bool:
        try:
            plan_folds(people.target, joined(count), fold_values, settings, settings.random_seed)
        except InputError:
            return True
        return False

    count = len(pairs)
    if np.array_equal(joined(count), groups):
        return groups
    handling = "Meanwhile, each set of look-alikes counts as one family."
    if settings.model is None and too_many(count):  # A saved model is tested without folds
        count = bisect_left(range(1, count), True, key=too_many)
        handling = (
            f"Only the closest {count} of {len(pairs)} pairs could be kept together in these "
            "folds, so the result may be too good."
        )
    log.warning(
        "Many people here have a look-alike, as relatives do, or people who were enrolled twice. "
        "If you know who they are, give them one family_id. %s",
        handling,
    )
    return joined(count)


def _conflicting_copies(matches: Sequence[Match], people: Candidates) -> dict[str, LeftOut]:
    """One scan under ids with different outcomes. Nothing says which of them is right."""
    ids = people.table.index
    target = people.target
    copies = independent_units(len(ids), pairs=[match for match in matches if match.same_scan])
    conflicting = pd.Series(target.values).groupby(copies).transform("nunique") > 1
    cause = f"the same scan as someone with another {target.column}"
    left_out = {}
    for row in np.flatnonzero(conflicting):
        others = listing(ids[copies == copies[row]].drop(ids[row]))
        reason = f"the same scan as {others}, whose {target.column} differs"
        left_out[ids[row]] = LeftOut(cause, reason)
    return left_out


@dataclass(frozen=True, eq=False)
class Analysis:
    study: Study
    evaluations: Sequence[Evaluation]  # The primary model's first
    nulls: Mapping[str, PermutationTest]
    verdicts: Mapping[str, Verdict]
    unadapted: Evaluation  # The primary model's, before any --adapt-to-site

    @classmethod
    def run(
        cls, study: Study, permutations: int | None, seed: int, store: Store | None = None
    ) -> Self:
        """Every model gets the same folds, and any permutations are the same too."""
        inputs = study.sample.inputs
        target = study.sample.target
        inputs.run_on(inputs.compute.with_device_resolved())
        evaluations = []
        unadapted = []
        nulls = {}
        for name, model in study.models.items():
            plain = evaluate(name, model, inputs, study.folds, target, store)
            unadapted.append(plain)
            adaptation = study.adaptation
            evaluations.append(adaptation.of_folds(plain, inputs.groups) if adaptation else plain)
            _announce(evaluations[-1])
            count = permutations_for(model, len(inputs), permutations)
            if count:
                nulls[name] = permutation_test(
                    plain, inputs, study.confounds.batch, count, seed, store
                )
                log.info("%s: p = %.3g by %d permutations", name, nulls[name].p, count)
                if nulls[name].too_few:
                    log.warning("So few --permutations cannot give p < 0.05; take 100 or more.")
            inputs.forget()

        # Whether imaging beats demographics is stated even when that model was not asked for.
        by_model = {each.model: each for each in evaluations}
        demographics = by_model.get(Demographics())
        if not Demographics.columns(inputs):
            demographics = None
        elif demographics is None:
            demographics = evaluate("demographics", Demographics(), inputs, study.folds, target)
        verdicts = {
            each.name: judge(
                each,
                study.confounds,
                nulls.get(each.name),
                demographics,
                by_model.get(FEATURES_ALONE),
            )
            for each in evaluations
        }
        for each in evaluations:
            if each.model.uses_imaging or each is evaluations[0]:
                said = statement(verdicts[each.name], target)
                log.info("Verdict on %s: %s. %s", each.name, verdicts[each.name].finding, said)
        return cls(study, evaluations, nulls, verdicts, unadapted[0])


def _announce(evaluation: Evaluation) -> None:
    name = evaluation.name
    found = evaluation.headline
    metric = evaluation.target.headline_title
    if np.isnan(found.low):
        log.warning("%s has no %s to rely on: under 2 folds can give one.", name, metric)
    else:
        figures = f"{found.mean:.3f} (95% interval {found.low:.3f} to {found.high:.3f})"
        log.info("%s: %s %s, %s", name, metric, figures, evaluation.inference)
    notes = Counter(note for fit in evaluation.fits for note in fit.notes)
    for note, count in notes.most_common(3):
        log.warning("  In %d of %d folds: %s", count, len(evaluation.folds), note)
