"""The ways in which `--robustness` changes the primary analysis, one thing at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from bids_ecgcn.analyses.prediction import phenotypes as tables
from bids_ecgcn.analyses.prediction.people import Candidates, LeftOut, enrol
from bids_ecgcn.analyses.prediction.study import Sample, Study, cohort_of
from bids_ecgcn.core.data import Array
from bids_ecgcn.core.errors import InputError
from bids_ecgcn.core.target import Groups, Target
from bids_ecgcn.evaluation import subsets
from bids_ecgcn.evaluation.confounds import divides
from bids_ecgcn.evaluation.folds import Fold, leave_out_folds, plan_folds
from bids_ecgcn.models.inputs import Inputs
from bids_ecgcn.report import formats
from bids_ecgcn.settings import GroupSettings
from bids_ecgcn.settings.strategy import Strategy
from bids_ecgcn.store.scans import ParticipantOutputs, load_outputs

NUISANCES = ("age", "sex", "mean_fd")
SHARES = (0.25, 0.5, 0.75)  # Of each training set, for the learning curve
FEWEST_OF_A_GROUP, FEWEST_PEOPLE = 3, 8  # To train on
# For an interval over sites. With 2, 3 or 4, Student's t makes it 12.7, 4.3 or 3.2 errors wide.
FEWEST_SITES = 5
TOO_FEW = "Too few people would be left to train on."


class Kind(StrEnum):
    PRIMARY = "primary"
    ATLAS = "atlas"
    DENOISING = "denoising"
    MOTION = "motion"
    MATCHING = "matching"
    COVARIATES = "covariates"
    HARMONISATION = "harmonisation"
    SITES = "sites"
    LEARNING_CURVE = "learning curve"


@dataclass(frozen=True, eq=False)
class Variant:
    kind: Kind
    name: str
    inputs: Inputs  # The folds say which of these people take part
    folds: Sequence[Fold]
    note: str | None = None
    target: Target | None = None  # Where the inputs have fewer people than the study


Plan = Callable[[Study, GroupSettings], Iterator[Variant]]  # It raises why it cannot be done


def _atlases(study: Study, settings: GroupSettings) -> Iterator[Variant]:
    inputs = study.sample.inputs
    if len(inputs.by_atlas) < 2:
        raise InputError("Only one atlas was extracted; the participant level's --atlas adds more.")
    for atlas, connectomes in zip(inputs.cohort.atlases, inputs.by_atlas, strict=True):
        alone = replace(inputs, cohort=replace(inputs.cohort, atlases=(atlas,)))
        alone.by_atlas = [connectomes]
        yield Variant(Kind.ATLAS, f"atlas {atlas.atlas.name} alone", alone, study.folds)


def strategies(input_dir: Path, output_dir: Path, outputs: ParticipantOutputs) -> dict[str, Plan]:
    """A plan for each other strategy that was extracted. Its series are read only in its turn."""

    def plan(name: str, study: Study, settings: GroupSettings) -> Iterator[Variant]:
        own = replace(settings, denoise=(name,))
        people = enrol(input_dir, load_outputs(output_dir, own, input_dir), own)
        yield _denoised(name, people, study, settings)

    analysed = Strategy.recorded(outputs.settings)
    others = [name for name in outputs.strategies if Strategy.named(name) != analysed]
    return {f"{Kind.DENOISING} {name}": partial(plan, name) for name in others}


def _denoised(name: str, people: Candidates, study: Study, settings: GroupSettings) -> Variant:
    """Of the study's people, those who pass the quality rules under this strategy too."""
    ids = study.sample.people.table.index
    people = _only(people, people.table.index.isin(ids))
    title = f"denoising {name}"
    lost = len(ids) - len(people.table)
    if lost:
        note = f"The quality rules left out {lost} more."
        return _separate_run(Kind.DENOISING, title, people, study, settings, note)
    inputs = replace(study.sample.inputs, cohort=cohort_of(people, settings)[0])
    return Variant(Kind.DENOISING, title, inputs, study.folds)


def _motion(study: Study, settings: GroupSettings) -> Iterator[Variant]:
    inputs = study.sample.inputs
    if "mean_fd" not in inputs.cohort.phenotypes:
        raise InputError("Motion is not known, or is the outcome.")
    motion = inputs.cohort.phenotypes["mean_fd"]
    limit = subsets.stricter_limit(motion)
    if not (motion > limit).any():
        raise InputError("Motion hardly differs between people.")
    people = _only(study.sample.people, (motion <= limit).to_numpy())
    yield _separate_run(Kind.MOTION, f"mean FD at most {limit:g} mm", people, study, settings)


def _matching(study: Study, settings: GroupSettings) -> Iterator[Variant]:
    inputs, target = study.sample.inputs, study.sample.target
    if not isinstance(target, Groups):
        raise InputError("A number has no groups to match.")
    known = inputs.cohort.phenotypes[_nuisances(inputs)]
    kept, left = subsets.matched(target, known)
    note = f"The matching was on {formats.variables(known)}."
    if len(known.select_dtypes("number").columns):
        note += f" The groups' means differed by at most {left:.2f} SD."
    people = _only(study.sample.people, kept)
    yield _separate_run(Kind.MATCHING, "matched groups", people, study, settings, note)


def _covariates(study: Study, settings: GroupSettings) -> Iterator[Variant]:
    inputs = study.sample.inputs
    if settings.covariates:
        yield _adjusted(study, Kind.COVARIATES, "without covariates", covariates=())
        return
    known = inputs.cohort.phenotypes
    names = [name for name in _nuisances(inputs) if not divides(known[name], study.sample.target)]
    if not names:
        raise InputError("They would hand held-out people's outcomes to the model.")
    variant = _adjusted(study, Kind.COVARIATES, "with covariates", covariates=tuple(names))
    yield replace(variant, note=f"The covariates were {formats.variables(names)}.")


def _harmonisation(study: Study, settings: GroupSettings) -> Iterator[Variant]:
    if settings.harmonize:
        yield _adjusted(study, Kind.HARMONISATION, "without harmonisation", harmonize=None)
        return
    known, asked = study.sample.inputs.cohort.phenotypes, replace(settings, harmonize="site")
    _check_sites(study)
    tables.check_sites(known["site"])
    tables.refuse_giveaways("--harmonize", known[["site"]], study.sample.target)
    tables.check_harmonizable(known, study.folds, asked)
    yield _adjusted(study, Kind.HARMONISATION, "with harmonisation", harmonize="site")


def _sites(study: Study, settings: GroupSettings) -> Iterator[Variant]:
    inputs, target, seed = study.sample.inputs, study.sample.target, settings.random_seed
    _check_sites(study)
    sites = inputs.cohort.phenotypes["site"]
    if all(sites.iloc[fold.test].nunique() == 1 for fold in study.folds) and settings.fold_column:
        folds = plan_folds(target, inputs.groups, None, settings, seed)
        yield Variant(Kind.SITES, "sites mixed", inputs, folds)
        return
    folds = _trainable(leave_out_folds(sites, target, inputs.groups, seed), target)
    testable = [fold for fold in folds if target[fold.test].learnable]
    if len(testable) >= FEWEST_SITES:
        note = f"Each of the {len(folds)} sites was one fold, and counted alike whatever its size."
        yield Variant(Kind.SITES, "leaving sites out", inputs, folds, note)
    elif testable:
        for fold in testable:
            yield Variant(Kind.SITES, f"leaving out site {fold.left_out}", inputs, [fold])
    else:
        raise InputError(f"No site has enough different values of {target.column} to test on.")


def _learning_curve(study: Study, settings: GroupSettings) -> Iterator[Variant]:
    inputs, target = study.sample.inputs, study.sample.target
    curve = {
        share: [subsets.thinned(fold, share, target, inputs.groups) for fold in study.folds]
        for share in SHARES
    }
    _trainable(curve[SHARES[-1]], target)
    for share, folds in curve.items():
        if _can_train(folds, target):
            name = f"{share:.0%} of the training set"
            yield Variant(Kind.LEARNING_CURVE, name, inputs, folds)


PLANS: dict[str, Plan] = {
    Kind.ATLAS: _atlases,
    Kind.MOTION: _motion,
    Kind.MATCHING: _matching,
    Kind.COVARIATES: _covariates,
    Kind.HARMONISATION: _harmonisation,
    Kind.SITES: _sites,
    Kind.LEARNING_CURVE: _learning_curve,
}


def _nuisances(inputs: Inputs) -> list[str]:
    known = inputs.cohort.phenotypes
    present = [name for name in NUISANCES if name in known and known[name].nunique() > 1]
    if names := [name for name in present if known[name].notna().mean() >= 0.5]:
        return names
    raise InputError("No age, sex or motion varies and is known for most people.")


def _adjusted(study: Study, kind: Kind, name: str, **changes: Any) -> Variant:
    if not next(iter(study.models.values())).adjusts:
        raise InputError("The primary model reads no connectivity, so there is none to adjust.")
    inputs = study.sample.inputs
    changed = replace(inputs, settings=replace(inputs.settings, **changes))
    changed.by_atlas = inputs.by_atlas  # With all that has been computed of them
    return Variant(kind, name, changed, study.folds)


def _check_sites(study: Study) -> None:
    known = study.sample.inputs.cohort.phenotypes
    if "site" not in known or known["site"].nunique() < 2:
        raise InputError("There is only one site, or site is not known or is the outcome.")


def _only(people: Candidates, kept: Array) -> Candidates:
    others = people.table.index[~kept]
    return people.without(dict.fromkeys(others, LeftOut.of("not in this variant")))


def inputs_among(sample: Sample, rows: Array, settings: GroupSettings) -> Inputs:
    """The inputs of some rows, in the sample's order, with nothing computed from the others."""
    people = _only(sample.people, np.isin(np.arange(len(sample.target)), rows))
    cohort = cohort_of(people, settings)[0]
    return replace(sample.inputs, cohort=cohort, families=sample.inputs.groups[rows])


def _separate_run(
    kind: Kind,
    name: str,
    people: Candidates,
    study: Study,
    settings: GroupSettings,
    note: str | None = None,
) -> Variant:
    """The sample and the folds that `--include` would give for these people."""
    if len(people.target) < FEWEST_PEOPLE or not people.target.learnable:
        raise InputError(TOO_FEW)
    sample = Sample.of(people, settings, study.sample.inputs.compute)
    target = sample.target
    values = tables.categories(sample.people.table, settings.fold_column)
    folds = plan_folds(target, sample.inputs.groups, values, settings, settings.random_seed)
    return Variant(kind, name, sample.inputs, _trainable(folds, target), note, target)


def _trainable(folds: list[Fold], target: Target) -> list[Fold]:
    if not _can_train(folds, target):
        raise InputError(TOO_FEW)
    return folds


def _can_train(folds: Sequence[Fold], target: Target) -> bool:
    trained = [target[fold.train] for fold in folds]
    sizes = [own.sizes.min() for own in trained if isinstance(own, Groups)]
    enough = all(len(own) >= FEWEST_PEOPLE and own.learnable for own in trained)
    return bool(folds and enough and np.min(sizes, initial=FEWEST_OF_A_GROUP) >= FEWEST_OF_A_GROUP)
