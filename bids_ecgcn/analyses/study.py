"""A study: a cohort with a target, folds, models and confounds. `Analysis` runs and judges it.

The command line and `cross_validate` both come here. On the way to a `Study`, `prepare` reads the
phenotypes and finds who must share a fold, and `model_inputs` makes what the models are given.
Whatever cannot work is refused by then, before any training.
"""

import logging
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from bids_ecgcn.analyses.correlations import read_correlates
from bids_ecgcn.cohort.confounds import DesignSettings, find_confounds
from bids_ecgcn.cohort.enrolment import check_enough, who_is_left_out
from bids_ecgcn.cohort.phenotypes import (
    categories,
    check_gamma,
    check_harmonizable,
    columns,
    families,
    graph_terms,
    refuse_leakage,
    with_phenotypes,
)
from bids_ecgcn.connectivity.measures import Connectomes
from bids_ecgcn.core.cache import FeatureCache, checksum
from bids_ecgcn.core.data import Array, Cohort, Kinship, LeftOut
from bids_ecgcn.core.errors import InputError, listing
from bids_ecgcn.core.target import Target
from bids_ecgcn.core.work import WorkFolder
from bids_ecgcn.evaluation.adaptation import Adaptation
from bids_ecgcn.evaluation.confounds import Confounds
from bids_ecgcn.evaluation.copies import Match, RepeatedPeople, find_repeats
from bids_ecgcn.evaluation.cross_validation import Evaluation, evaluate
from bids_ecgcn.evaluation.folds import Fold, independent_units, plan_folds
from bids_ecgcn.evaluation.memory import within_memory
from bids_ecgcn.evaluation.metrics import Estimate
from bids_ecgcn.evaluation.permutation import PermutationTest, permutation_test, permutations_for
from bids_ecgcn.evaluation.verdict import Verdict, judge
from bids_ecgcn.evaluation.wording import statement
from bids_ecgcn.models import registry
from bids_ecgcn.models.base import Inputs, Model
from bids_ecgcn.models.baselines import Demographics
from bids_ecgcn.models.registry import FEATURES_ALONE
from bids_ecgcn.parallel.compute import Compute
from bids_ecgcn.settings import GroupSettings
from bids_ecgcn.settings.group import CohortSettings, FoldSettings, TrainingSettings
from bids_ecgcn.settings.model import LINEAR_PATHS

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Study:
    """All that a cross-validation needs, checked and ready to run."""

    cohort: Cohort
    target: Target
    folds: Sequence[Fold]
    models: Mapping[str, Model]  # The primary one first
    confounds: Confounds
    inputs: Inputs  # The cohort as the models get it
    described: pd.DataFrame  # The columns of Table 1
    correlates: pd.DataFrame  # Those of --correlate
    adaptation: Adaptation | None  # To each site that is left out
    design: DesignSettings
    seed: int

    @classmethod
    def of(
        cls,
        cohort: Cohort,
        target: Target,
        models: Mapping[str, Model],
        settings: GroupSettings,
        compute: Compute,
        cache: FeatureCache | None = None,
    ) -> Self:
        """Hand each step its part of the settings. No `models` means the target's default ones."""
        design = settings.only(DesignSettings)
        seed = settings.random_seed
        cache = cache or FeatureCache()
        cohort, target = prepare(cohort, target, design, seed, compute, cache.work)
        inputs = model_inputs(cohort, target, design, settings.only(TrainingSettings), compute)
        inputs = replace(inputs, cache=cache)
        models = dict(models or registry.default_models(target))
        check_models_suit(models, cohort, target)
        if not Demographics.columns(inputs):
            models = _without_demographics(models)
        if cohort.features and FEATURES_ALONE not in models.values():
            models |= registry.models_named(["features+ridge"])
        try:
            folds = folds_for(cohort, target, design, seed)
        except InputError as error:
            raise InputError(f"{error}{who_is_left_out(cohort.left_out)}") from error
        if design.harmonize:
            check_harmonizable(cohort.phenotypes[design.harmonize], folds)
        compute = within_memory(inputs, list(models.values()), folds, settings)
        inputs = replace(inputs, compute=compute.with_device_resolved())
        confounds = find_confounds(cohort, target, inputs, design, seed)
        described = _described(cohort, confounds, design.describe)
        correlates = read_correlates(cohort, target.column, design.correlate)
        adaptation = Adaptation.asked_for(settings, target)
        if adaptation:
            adaptation.check(target.values[fold.test] for fold in folds)
        return cls(
            cohort,
            target,
            folds,
            models,
            confounds,
            inputs,
            described,
            correlates,
            adaptation,
            design,
            seed,
        )

    @property
    def uses_ec(self) -> bool:
        return any(model.uses_ec for model in self.models.values())


def prepare(
    cohort: Cohort,
    target: Target,
    design: DesignSettings,
    fold_seed: int | None,
    compute: Compute,
    work: WorkFolder | None = None,
) -> tuple[Cohort, Target]:
    """The cohort with its phenotypes and families, and without copies whose outcomes conflict.

    Rows are of one family if they are of one person, share a family id, or have matching scans.
    `fold_seed` is None if the cohort will not be split into folds.
    """
    everyone = cohort.index
    repeats = _repeats(cohort, compute, work or WorkFolder())
    matches = repeats.matches
    twins = _twins(matches, everyone)
    conflicts = _conflicting_copies(matches, everyone, target)
    cohort = cohort.without(conflicts)
    kept = everyone.get_indexer(cohort.index)
    target = replace(target[kept], people=cohort.people)
    if conflicts:
        check_enough(target, cohort.left_out)

    cohort = with_phenotypes(cohort, design, target.column)
    family_ids = families(cohort.table, design.keep_together)
    same_person = independent_units(len(everyone), pairs=matches)[kept]
    known = independent_units(len(cohort), [cohort.people, same_person, *family_ids.values()])
    cohort = replace(cohort, families=known)
    joined = _with_look_alikes(cohort, target, repeats.look_alikes, everyone, design, fold_seed)
    kinship = Kinship(tuple(family_ids), twins, not np.array_equal(joined, known))
    return replace(cohort, families=joined, kinship=kinship), target


def _repeats(cohort: Cohort, compute: Compute, work: WorkFolder) -> RepeatedPeople:
    """The rows that are one scan or one person, as the scans alone show it."""
    precomputed = cohort.precomputed

    def search() -> RepeatedPeople:
        connectomes = Connectomes(cohort.series, compute=compute, precomputed=precomputed)
        logs = connectomes.log_correlations()
        repeats = find_repeats(cohort.runs, logs, cohort.people, precomputed=precomputed)
        matches = list(repeats.matches)
        if cohort.headcount < len(cohort):  # One scan can also be filed as two sessions.
            by_row = find_repeats(cohort.runs, logs, precomputed=precomputed).matches
            matches += [match for match in by_row if match.same_scan and match not in matches]
        return replace(repeats, matches=matches)

    if work.path is None:
        return search()
    runs = checksum(*(checksum(*own) for own in cohort.runs), cohort.people)
    return work.get(("repeats", precomputed, runs, cohort.atlases[0].checksum), search)


def model_inputs(
    cohort: Cohort,
    target: Target,
    settings: CohortSettings,
    training: TrainingSettings,
    compute: Compute,
) -> Inputs:
    """What models get of a prepared cohort. `target` only serves to refuse what gives it away."""
    refuse_leakage(cohort, target, settings)
    terms, neighbours_by = graph_terms(cohort.phenotypes, target, settings)
    check_gamma(terms, training)
    return Inputs(cohort.for_models(), training, compute, cohort.families, terms, neighbours_by)


def folds_for(cohort: Cohort, target: Target, settings: FoldSettings, seed: int) -> list[Fold]:
    fold_values = categories(cohort.table, settings.fold_column)
    return plan_folds(target, cohort.families, fold_values, settings, seed)


def check_models_suit(models: Mapping[str, Model], cohort: Cohort, target: Target) -> None:
    """Refuse a model that cannot learn this target from these data."""
    for name, model in models.items():
        if model.lagged and cohort.precomputed:
            raise InputError(
                f"{name} needs time series, but the input was ready-made correlation matrices. "
                "Choose other --models, or give the participant level the series."
            )
        registry.check_model(name, model, target, cohort.gaps_known)
        if model == FEATURES_ALONE and not cohort.features:
            raise InputError(f"{name} takes the measures of --features; give those too.")
    name, primary = next(iter(models.items()))
    if cohort.features and not primary.takes_features:
        raise InputError(f"{name} cannot take --features; put another model first in --models.")


def _without_demographics(models: Mapping[str, Model]) -> dict[str, Model]:
    """With nothing to learn from, that baseline would give everyone one score, and always lose."""
    others = {name: model for name, model in models.items() if model != Demographics()}
    why = "no age, sex, site, motion or scan length is known that varies"
    if next(iter(models)) not in others:
        raise InputError(f"demographics cannot be the primary model, because {why}.")
    if len(others) < len(models):
        log.info("demographics is not run, because %s.", why)
    return others


def _described(cohort: Cohort, confounds: Confounds, asked: Sequence[str]) -> pd.DataFrame:
    """The phenotypes, the table's other confounds, and the columns of --describe."""
    known = cohort.phenotypes
    further = [name for name in confounds.names if name in cohort.table and name not in known]
    values = confounds.table.loc[:, ~confounds.table.columns.duplicated()]
    return known.join(values[further]).assign(**columns(cohort.table, asked))


def _twins(matches: Sequence[Match], ids: pd.Index) -> dict[str, list[str]]:
    """By id, the ids with a matching scan. The user is warned of each pair."""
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
    cohort: Cohort,
    target: Target,
    pairs: Sequence[Match],
    ids: pd.Index,
    settings: FoldSettings,
    seed: int | None,
) -> Array:
    """The families, with look-alikes joined too. `pairs` are positions in `ids`, closest first.

    A suspicion is no reason to refuse a study, so they are joined only while folds can be filled.
    """
    if not pairs:
        return cohort.families

    def joined(count: int) -> Array:
        alike = pd.Series(independent_units(len(ids), pairs=pairs[:count]), ids)
        return independent_units(len(cohort), [cohort.families, alike[cohort.index]])

    def too_many(count: int) -> bool:
        if seed is None:
            return False
        larger = replace(cohort, families=joined(count))
        try:
            folds_for(larger, target, settings, seed)
        except InputError:
            return True
        return False

    count = len(pairs)
    if np.array_equal(joined(count), cohort.families):
        return cohort.families
    handling = "Meanwhile, each set of look-alikes counts as one family."
    if too_many(count):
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


def _conflicting_copies(
    matches: Sequence[Match], ids: pd.Index, target: Target
) -> dict[str, LeftOut]:
    """The rows that hold one scan under different outcomes. Nothing says which is right."""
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
    """A study with each model cross-validated and judged."""

    study: Study
    evaluations: Sequence[Evaluation]  # The primary model's first
    nulls: Mapping[str, PermutationTest]
    verdicts: Mapping[str, Verdict]
    unadapted: Mapping[str, Evaluation]  # By name, before any --adapt-to-site

    @classmethod
    def run(cls, study: Study, permutations: int | None) -> Self:
        """Every model gets the same folds, and any permutations are the same too."""
        inputs = study.inputs
        target = study.target
        evaluations = []
        unadapted = {}
        for name, model in study.models.items():
            plain = unadapted[name] = evaluate(name, model, inputs, study.folds, target)
            adaptation = study.adaptation
            evaluations.append(adaptation.of_folds(plain, inputs.groups) if adaptation else plain)
            _announce(evaluations[-1])
        nulls = _permutation_tests(study, unadapted, permutations)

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
                nulls.get(each.name, nulls.get(LINEAR_PATHS.get(each.name, ""))),
                demographics,
                by_model.get(FEATURES_ALONE),
            )
            for each in evaluations
        }
        for each in evaluations:
            if each.model.uses_imaging or each is evaluations[0]:
                announce_verdict(each.name, verdicts[each.name], target)
        return cls(study, evaluations, nulls, verdicts, unadapted)


def _permutation_tests(
    study: Study, evaluations: Mapping[str, Evaluation], asked: int | None
) -> dict[str, PermutationTest]:
    """By model. Unless a number is `asked` for, a network's linear path is tested in its place."""
    inputs = study.inputs
    names = [*evaluations]
    if asked is None:
        names = [LINEAR_PATHS.get(name, name) for name in names]
    nulls = {}
    for name in dict.fromkeys(names):
        model = study.models.get(name) or registry.model_named(name)
        count = permutations_for(model, len(inputs), asked)
        if not count:
            continue
        evaluation = evaluations.get(name)
        if evaluation is None:
            first_repeat = [fold for fold in study.folds if fold.repeat == 1]
            evaluation = evaluate(name, model, inputs, first_repeat, study.target, explain=False)
        batch = study.confounds.batch
        nulls[name] = permutation_test(evaluation, inputs, batch, count, study.seed)
        log.info("%s: p = %.3g by %d permutations", name, nulls[name].p, count)
        if nulls[name].too_few:
            log.warning("So few --permutations cannot give p < 0.05; take 100 or more.")
    return nulls


def announce_performance(name: str, found: Estimate, target: Target, inference: str) -> None:
    figures = f"{found.mean:.3f} (95% interval {found.low:.3f} to {found.high:.3f})"
    log.info("%s: %s %s, %s", name, target.headline_title, figures, inference)


def announce_verdict(name: str, verdict: Verdict, target: Target) -> None:
    log.info("Verdict on %s: %s. %s", name, verdict.finding, statement(verdict, target))


def _announce(evaluation: Evaluation) -> None:
    name = evaluation.name
    if np.isnan(evaluation.headline.low):
        metric = evaluation.target.headline_title
        log.warning("%s has no %s to rely on: under 2 folds can give one.", name, metric)
    else:
        announce_performance(name, evaluation.headline, evaluation.target, evaluation.inference)
    notes = Counter(note for fit in evaluation.fits for note in fit.notes)
    for note, count in notes.most_common(3):
        log.warning("  In %d of %d folds: %s", count, len(evaluation.folds), note)
