"""`--robustness`: a sensitivity analysis of the primary model, with one change at a time.

Each `Plan` yields the variants of one kind, and `Robustness.run` cross-validates them all.
"""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from bids_ecgcn.analyses.study import Analysis, Study, folds_for, model_inputs, prepare
from bids_ecgcn.cohort.enrolment import EnrolmentSettings, enrol
from bids_ecgcn.cohort.phenotypes import check_harmonizable, check_sites, with_phenotypes
from bids_ecgcn.core import formats
from bids_ecgcn.core.cache import FeatureCache
from bids_ecgcn.core.data import Array, Cohort
from bids_ecgcn.core.errors import InputError
from bids_ecgcn.core.target import Groups, Target
from bids_ecgcn.evaluation import folds as subsets
from bids_ecgcn.evaluation import metrics
from bids_ecgcn.evaluation.confounds import divides
from bids_ecgcn.evaluation.cross_validation import Evaluation, fit_in_rounds
from bids_ecgcn.evaluation.folds import Fold, leave_out_folds, plan_folds
from bids_ecgcn.evaluation.metrics import Estimate, estimate, summarise
from bids_ecgcn.models.adjustment import CHANGES
from bids_ecgcn.models.base import Fit, Inputs
from bids_ecgcn.settings.common import Strategy
from bids_ecgcn.store.scans import ParticipantOutputs
from bids_ecgcn.store.schema import VariantKind

NUISANCES = ("age", "sex", "mean_fd", CHANGES["mean_fd"])
SHARES = (0.25, 0.5, 0.75)  # Of each training set, for the learning curve
# The smallest training set
FEWEST_OF_A_GROUP = 3
FEWEST_PEOPLE = 8
# For an interval over sites. With 2, 3 or 4, Student's t makes it 12.7, 4.3 or 3.2 errors wide.
FEWEST_SITES = 5
TOO_FEW = "Too few people would be left to train on."

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Variant:
    """One changed analysis."""

    kind: VariantKind
    name: str
    inputs: Inputs  # The folds say which of these people take part
    folds: Sequence[Fold]
    note: str | None = None
    target: Target | None = None  # Where the inputs have fewer people than the study


Plan = Callable[[Study], Iterator[Variant]]  # It raises an InputError if it does not apply


def _atlases(study: Study) -> Iterator[Variant]:
    inputs = study.inputs
    if len(inputs.by_atlas) < 2:
        raise InputError("Only one atlas was extracted; the participant level's --atlas adds more.")
    if inputs.borrowed:
        raise InputError("The borrowed models need all of their atlases.")
    for atlas in inputs.cohort.atlases:
        alone = replace(inputs, cohort=replace(inputs.cohort, atlases=(atlas,)))
        yield Variant(VariantKind.ATLAS, f"atlas {atlas.atlas.name} alone", alone, study.folds)


def strategies(
    input_dir: Path, output_dir: Path, outputs: ParticipantOutputs, settings: EnrolmentSettings
) -> dict[str, Plan]:
    """A plan for each other strategy that was extracted. Its series are read only in its turn."""

    def plan(name: str, study: Study) -> Iterator[Variant]:
        if study.inputs.borrowed:
            raise InputError("The borrowed models suit only their own denoising.")
        cohort, target, _ = enrol(input_dir, output_dir, replace(settings, denoise=(name,)))
        yield _denoised(name, cohort, target, study)

    analysed = Strategy.recorded(outputs.settings)
    others = [name for name in outputs.strategies if Strategy.named(name) != analysed]
    return {f"{VariantKind.DENOISING} {name}": partial(plan, name) for name in others}


def _denoised(name: str, cohort: Cohort, target: Target, study: Study) -> Variant:
    """Of the study's people, those who pass the quality rules under this strategy too."""
    kept = cohort.index.isin(study.cohort.index)
    title = f"denoising {name}"
    lost = len(study.cohort) - kept.sum()
    if lost:
        variant = _of_subset(VariantKind.DENOISING, title, cohort, target, kept, study)
        return replace(variant, note=f"The quality rules left out {lost} more.")
    cohort = with_phenotypes(cohort.take(np.flatnonzero(kept)), study.design, target.column)
    inputs = replace(study.inputs, cohort=cohort.for_models())
    return Variant(VariantKind.DENOISING, title, inputs, study.folds)


def _motion(study: Study) -> Iterator[Variant]:
    if "mean_fd" not in study.cohort.phenotypes:
        raise InputError("Motion is not known, or is the outcome.")
    motion = study.cohort.phenotypes["mean_fd"]
    if CHANGES["mean_fd"] in study.cohort.phenotypes:  # The worse of the two visits counts.
        motion = motion + study.cohort.phenotypes[CHANGES["mean_fd"]].fillna(0).clip(lower=0)
    limit = subsets.stricter_limit(motion)
    if not (motion > limit).any():
        raise InputError("Motion hardly differs between people.")
    name = f"mean FD at most {limit:g} mm"
    kept = (motion <= limit).to_numpy()
    yield _of_subset(VariantKind.MOTION, name, study.cohort, study.target, kept, study)


def _matching(study: Study) -> Iterator[Variant]:
    target = study.target
    if not isinstance(target, Groups):
        raise InputError("A number has no groups to match.")
    known = study.cohort.phenotypes[_nuisances(study)]
    kept, left = subsets.matched(target, known)
    note = f"The matching was on {formats.variables(known)}."
    if len(known.select_dtypes("number").columns):
        note += f" The groups' means differed by at most {left:.2f} SD."
    variant = _of_subset(VariantKind.MATCHING, "matched groups", study.cohort, target, kept, study)
    yield replace(variant, note=note)


def _covariates(study: Study) -> Iterator[Variant]:
    if study.design.covariates:
        yield _adjusted(study, VariantKind.COVARIATES, "without covariates", covariates=())
        return
    known = study.cohort.phenotypes
    names = [name for name in _nuisances(study) if not divides(known[name], study.target)]
    if not names:
        raise InputError("They would hand held-out people's outcomes to the model.")
    variant = _adjusted(study, VariantKind.COVARIATES, "with covariates", covariates=tuple(names))
    yield replace(variant, note=f"The covariates were {formats.variables(names)}.")


def _harmonisation(study: Study) -> Iterator[Variant]:
    if study.design.harmonize:
        yield _adjusted(study, VariantKind.HARMONISATION, "without harmonisation", harmonize=None)
        return
    sites = _several_sites(study)
    check_sites(sites, study.target)
    check_harmonizable(sites, study.folds)
    yield _adjusted(study, VariantKind.HARMONISATION, "with harmonisation", harmonize="site")


def _sites(study: Study) -> Iterator[Variant]:
    inputs = study.inputs
    target = study.target
    sites = _several_sites(study)
    if study.design.fold_column and all(sites.iloc[f.test].nunique() == 1 for f in study.folds):
        folds = plan_folds(target, inputs.groups, None, study.design, study.seed)
        yield Variant(VariantKind.SITES, "sites mixed", inputs, folds)
        return
    folds = _trainable(leave_out_folds(sites, target, inputs.groups, study.seed), target)
    testable = [fold for fold in folds if target[fold.test].learnable]
    if len(testable) >= FEWEST_SITES:
        note = f"Each of the {len(folds)} sites was one fold, and counted alike whatever its size."
        yield Variant(VariantKind.SITES, "leaving sites out", inputs, folds, note)
    elif testable:
        for fold in testable:
            yield Variant(VariantKind.SITES, f"leaving out site {fold.left_out}", inputs, [fold])
    else:
        raise InputError(f"No site has enough different values of {target.column} to test on.")


def _learning_curve(study: Study) -> Iterator[Variant]:
    inputs = study.inputs
    target = study.target
    curve = {
        share: [subsets.thinned(fold, share, target, inputs.groups) for fold in study.folds]
        for share in SHARES
    }
    _trainable(curve[SHARES[-1]], target)
    for share, folds in curve.items():
        if _can_train(folds, target):
            name = f"{share:.0%} of the training set"
            yield Variant(VariantKind.LEARNING_CURVE, name, inputs, folds)


PLANS: dict[str, Plan] = {
    VariantKind.ATLAS: _atlases,
    VariantKind.MOTION: _motion,
    VariantKind.MATCHING: _matching,
    VariantKind.COVARIATES: _covariates,
    VariantKind.HARMONISATION: _harmonisation,
    VariantKind.SITES: _sites,
    VariantKind.LEARNING_CURVE: _learning_curve,
}


def _nuisances(study: Study) -> list[str]:
    known = study.cohort.phenotypes
    present = [name for name in NUISANCES if name in known and known[name].nunique() > 1]
    names = [name for name in present if known[name].notna().mean() >= 0.5]
    if not names:
        raise InputError("No age, sex or motion varies and is known for most people.")
    return names


def _adjusted(study: Study, kind: VariantKind, name: str, **changes: Any) -> Variant:
    if not next(iter(study.models.values())).adjusts:
        raise InputError("The primary model reads no connectivity, so there is none to adjust.")
    inputs = study.inputs
    changed = replace(inputs, settings=replace(inputs.settings, **changes))
    return Variant(kind, name, changed, study.folds)


def _several_sites(study: Study) -> pd.Series:
    known = study.cohort.phenotypes
    if "site" not in known or known["site"].nunique() < 2:
        raise InputError("There is only one site, or site is not known or is the outcome.")
    return known["site"]


def _of_subset(
    kind: VariantKind,
    name: str,
    cohort: Cohort,
    target: Target,
    kept: Array,
    study: Study,
) -> Variant:
    """A variant of the rows that are `kept`, with the families and folds that --include gives."""
    rows = np.flatnonzero(kept)
    if len(rows) < FEWEST_PEOPLE or not target[rows].learnable:
        raise InputError(TOO_FEW)
    compute = study.inputs.compute
    work = study.inputs.cache.work
    cohort = cohort.take(rows)
    cohort, target = prepare(cohort, target[rows], study.design, study.seed, compute, work)
    inputs = model_inputs(cohort, target, study.design, study.inputs.settings, compute)
    inputs = replace(inputs, borrowed=study.inputs.borrowed, cache=FeatureCache(work))
    folds = folds_for(cohort, target, study.design, study.seed)
    return Variant(kind, name, inputs, _trainable(folds, target), target=target)


def _trainable(folds: list[Fold], target: Target) -> list[Fold]:
    if not _can_train(folds, target):
        raise InputError(TOO_FEW)
    return folds


def _can_train(folds: Sequence[Fold], target: Target) -> bool:
    trained = [target[fold.train] for fold in folds]
    sizes = [own.sizes.min() for own in trained if isinstance(own, Groups)]
    enough = all(len(own) >= FEWEST_PEOPLE and own.learnable for own in trained)
    return bool(folds and enough and np.min(sizes, initial=FEWEST_OF_A_GROUP) >= FEWEST_OF_A_GROUP)


@dataclass(frozen=True, eq=False)
class Robustness:
    table: pd.DataFrame
    skipped: dict[str, str]  # Why, by the kind of variant

    @classmethod
    def run(cls, analysis: Analysis, strategies: Mapping[str, Plan]) -> Self:
        study = analysis.study
        primary = analysis.evaluations[0]
        first = Variant(VariantKind.PRIMARY, "primary", study.inputs, study.folds)
        tables = [_rows(first, primary, primary)]
        skipped = {}
        log.info("Repeating %s under other choices.", primary.name)
        for name, plan in {**PLANS, **strategies}.items():
            try:
                for variant in plan(study):
                    tables.append(_rows(variant, _evaluate(variant, analysis), primary))
            except InputError as error:  # It must not cost the primary analysis.
                skipped[str(name)] = str(error)
                log.info("There is no variant for %s. %s", name, error)
        tables.sort(key=lambda table: list(VariantKind).index(table.at[0, "kind"]))
        return cls(pd.concat(tables, ignore_index=True), skipped)


def _evaluate(variant: Variant, analysis: Analysis) -> Evaluation:
    """Cross-validate the primary model under one variant."""
    primary = analysis.evaluations[0]
    model = primary.model
    target = variant.target or primary.target
    # A transductive model learns from everyone in its inputs, even if no fold has them.
    if model.transductive and variant.kind is VariantKind.LEARNING_CURVE:
        fits = [_fit_without_the_rest(fold, analysis) for fold in variant.folds]
    else:
        splits = [fold.split(target, explain=False) for fold in variant.folds]
        fits = fit_in_rounds(primary.name, model, variant.inputs, splits)
    evaluation = Evaluation(primary.name, model, variant.folds, fits, target)
    adaptation = analysis.study.adaptation
    if adaptation and variant.kind is not VariantKind.SITES:  # Whose folds may mix the sites
        return adaptation.of_folds(evaluation, variant.inputs.groups)
    return evaluation


def _fit_without_the_rest(fold: Fold, analysis: Analysis) -> Fit:
    """Fit on the inputs of the fold's people alone. Everyone else's score is NaN."""
    study = analysis.study
    rows = np.union1d(fold.train, fold.test)
    own = fold.among(np.searchsorted(rows, fold.train), np.searchsorted(rows, fold.test))
    split = own.split(study.target[rows], explain=False)
    cohort = with_phenotypes(study.cohort.take(rows), study.design, study.target.column)
    inputs = replace(study.inputs, cohort=cohort.for_models(), families=cohort.families)
    (fit,) = analysis.evaluations[0].model.fit_many(inputs, [split])
    scores = np.full((len(study.target), *fit.scores.shape[1:]), np.nan)
    scores[rows] = fit.scores
    return replace(fit, scores=scores)


def _estimates(variant: Variant, evaluation: Evaluation) -> dict[str, Estimate]:
    """Each metric's interval, over the folds or, if there is only one, over its test set."""
    people = np.unique(evaluation.tested)
    target = evaluation.target[people]
    if len(variant.folds) > 1:
        return summarise(evaluation.by_fold, variant.folds, target)
    return metrics.estimates(
        evaluation.fits[0].scores[people], target, variant.inputs.groups[people]
    )


def _rows(variant: Variant, evaluation: Evaluation, primary: Evaluation) -> pd.DataFrame:
    folds = variant.folds
    people = np.unique(evaluation.tested)
    paired = evaluation is not primary and np.array_equal(evaluation.tested, primary.tested)
    rows = []
    for metric, found in _estimates(variant, evaluation).items():
        change = Estimate()
        if paired:
            change = estimate(evaluation.by_fold[metric] - primary.by_fold[metric], primary.folds)
        figures = found.mean, found.low, found.high, change.mean, change.low, change.high
        rows.append((variant.name, len(people), metric, *figures))
    columns = ["variant", "people", "metric", "mean", "ci_low", "ci_high"]
    return pd.DataFrame(rows, columns=[*columns, "change", "change_low", "change_high"]).assign(
        kind=str(variant.kind),
        trained_on=round(np.mean([len(fold.train) for fold in folds])),
        inference=evaluation.inference,
        note=variant.note,
    )
