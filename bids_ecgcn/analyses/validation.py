"""`group --model`: score a cohort with a saved model, and write how well that went."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from bids_ecgcn.analyses.study import Sample, cohort_of
from bids_ecgcn.analyses.summaries import Tables, verdict_row
from bids_ecgcn.cohort.confounds import find_confounds
from bids_ecgcn.cohort.enrolment import split_ids
from bids_ecgcn.cohort.external import NewCohort
from bids_ecgcn.cohort.overlap import (
    IN_TRAINING,
    RECALLED,
    RELATED,
    SUSPECTED,
    Checked,
    Overlap,
    TrainingCohort,
    find_overlap,
    recalls_people,
    refuse_training_mean,
)
from bids_ecgcn.cohort.phenotypes import columns
from bids_ecgcn.connectivity.series import pool
from bids_ecgcn.core.data import Array, Scan, take_regions
from bids_ecgcn.core.errors import InputError
from bids_ecgcn.core.target import Groups, SeveralGroups, Target, TwoGroups
from bids_ecgcn.evaluation.adaptation import Adaptation, change
from bids_ecgcn.evaluation.confounds import Confounds
from bids_ecgcn.evaluation.metrics import calibration, calibration_slope, estimates
from bids_ecgcn.evaluation.subgroups import by_site, subgroups
from bids_ecgcn.evaluation.table_one import table_one
from bids_ecgcn.evaluation.verdict import Lead, Verdict, judge_fixed
from bids_ecgcn.evaluation.wording import statement
from bids_ecgcn.inputs.phenotypes.columns import label_key
from bids_ecgcn.inputs.phenotypes.encoder import OF_SCANS, series_facts
from bids_ecgcn.inputs.processing import check_like_training
from bids_ecgcn.models.baselines import ACQUISITION, DEMOGRAPHICS
from bids_ecgcn.models.plus.fitted import FittedPlus
from bids_ecgcn.parallel.compute import Compute
from bids_ecgcn.settings import GroupSettings
from bids_ecgcn.settings.participant import OF_ATLAS
from bids_ecgcn.store import new_people
from bids_ecgcn.store.group import check_same_question, staged, write_settings
from bids_ecgcn.store.new_people import for_data_set, known_to, lacking_columns
from bids_ecgcn.store.record import ValidationRecord
from bids_ecgcn.store.saved_model import SavedModel, read_model
from bids_ecgcn.store.scans import AtlasScans, ParticipantOutputs, load_outputs
from bids_ecgcn.store.schema import write_result

# Recorded with a cohort's settings, and compared in ways of their own
_NOT_SETTINGS = ("input_processing", "input_matrix", "other_atlases")


ONE_SITE = "all"  # The site of a cohort whose table names none

COMPARED = (*DEMOGRAPHICS, *ACQUISITION)

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class ModelsAtlas:
    """Everyone's runs in one of the model's atlases."""

    scans: Mapping[str, Sequence[Scan]]
    order: Array  # Where each of the model's regions is in them

    def runs(self, row: str) -> list[Scan]:
        """Of a person, or of one session."""
        person, _, session = row.partition("_ses-")
        own = [s for s in self.scans[person] if not session or s.entities.get("ses") == session]
        return [replace(scan, series=take_regions(scan.series, self.order)) for scan in own]


def checked_atlases(model: SavedModel, outputs: ParticipantOutputs) -> list[ModelsAtlas]:
    """Refuse outputs that were not prepared as the model's were. They may have more atlases."""
    trained = model.training.settings
    made = outputs.settings
    everything = [AtlasScans(outputs.atlas, outputs.scans), *outputs.other_atlases]
    given = {each.atlas.name: each for each in everything}
    new_people.check_kind(model, "This cohort's input", made.get("input_matrix"))
    asked = {key: value for key, value in made.items() if key not in _NOT_SETTINGS}
    if trained["atlas"] in made.get("other_atlases", ()):
        asked = {key: value for key, value in asked.items() if key not in OF_ATLAS}
    new_people.check_settings(trained, asked)
    new_people.check_atlases(model, given)
    check_like_training(trained.get("input_processing", {}), made.get("input_processing", {}))
    atlases = []
    for name, regions in model.training.regions.items():
        new_people.check_settings(_fingerprint(trained, name), _fingerprint(made, name))
        order = new_people.positions(regions, given[name].atlas.columns, "This cohort", known=True)
        atlases.append(ModelsAtlas(dict(given[name].scans), order))
    return atlases


def _fingerprint(settings: Mapping[str, Any], atlas: str) -> dict[str, str]:
    first = {settings["atlas"]: settings.get("atlas_fingerprint")}
    found = (first | settings.get("other_atlases", {}))[atlas]
    return {"atlas_fingerprint": found} if found else {}


@dataclass(frozen=True, eq=False)
class Scores:
    ids: pd.Index
    unadapted: Array
    values: Array
    flags: list[dict[str, str]]  # Each row's reasons to doubt its score
    adapted: Array  # (row,): whether its site's shift was removed
    pairs: Array  # (row, pair): the connectivity

    @classmethod
    def of(
        cls,
        model: SavedModel,
        table: pd.DataFrame,
        atlases: Sequence[ModelsAtlas],
        simulated: bool,
        compute: Compute,
    ) -> Self:
        known = new_people.stated_in(model, table)
        if note := model.parts.phenotypes.note_on_sites(known):
            log.warning("%s", note)

        def score(row: str) -> tuple[Array, dict[str, str], Array]:
            scans = [atlas.runs(row) for atlas in atlases]
            person = new_people.new_person(model, known.loc[[row]], scans)
            flags = new_people.flags_of(model, person, scans[0], simulated)
            return model.parts.fitted.predict(person), flags, model.pairs(person)

        found = compute.map(score, list(table.index), "Scoring")
        scores, flags, pairs = zip(*found, strict=True)
        if model.training.settings["input"] == "parcellated":
            model.parts.typical.check_order(np.array(pairs))
        values = np.concat(scores)
        adapted = np.zeros(len(scores), bool)
        return cls(table.index, values, values, list(flags), adapted, np.array(pairs))

    def __getitem__(self, ids: pd.Index) -> Self:
        rows = self.ids.get_indexer(ids)
        flags = [self.flags[row] for row in rows]
        before = self.unadapted[rows]
        after = self.values[rows]
        return type(self)(ids, before, after, flags, self.adapted[rows], self.pairs[rows])

    @property
    def inference(self) -> str:
        return "transductive" if self.adapted.any() else "inductive"

    def adapted_to(
        self, sites: pd.Series, labels: Array, families: Array, model: SavedModel, how: Adaptation
    ) -> Self:
        """`sites` is missing for whoever is not at a new site, and `labels` where unknown."""
        members = list(sites.groupby(sites).indices.values())
        how.check(labels[own] for own in members)
        values = self.values.astype(float)
        adapted = self.adapted.copy()
        fitted = model.parts.fitted
        # Of a number it is the training mean, as features and memberships are centred there.
        mean = fitted.link.intercept[0] if isinstance(fitted, FittedPlus) else np.nan
        for own in members:
            values[own] = how(values[own], mean, labels[own], families[own])
            adapted[own] = how.applies(labels[own])
        return replace(self, values=values, adapted=adapted)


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
        atlases = checked_atlases(model, outputs)
        compute = Compute.from_settings(settings)
        cohort = NewCohort.read(model, input_dir, outputs, settings)
        phenotypes = cohort_of(cohort.people, settings)[0].phenotypes
        training = TrainingCohort.find(model, output_dir)
        overlap = Overlap({}, Checked.NOTHING)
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
        analysed = self.sample.people.table.index
        known = self.cohort.outcomes.values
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
        ids = self.scores.ids
        analysed = self.sample.people.table.index
        families = -1 - np.arange(len(ids))
        families[ids.get_indexer(analysed)] = self.sample.inputs.groups
        new_sites = self.sites.mask(self.at_known_site)
        labels = self.truth.to_numpy()
        scores = self.scores.adapted_to(new_sites, labels, families, self.model, adaptation)
        return replace(self, scores=scores)


def _new_people(cohort: NewCohort, overlap: Overlap, settings: GroupSettings) -> NewCohort:
    """Without those of training, and their relatives."""
    new = cohort.without(overlap.left_out(cohort.table, settings.keep_together))
    everyone = len(cohort.people.table)
    left = len(new.people.table)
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


def score_tables(found: Validation) -> Tables:
    """Those that need no outcome."""
    tables = {
        "external/cohort": _ledger(found),
        "external/predictions": _named(found, _predictions(found)),
        "external/flags": _flags(found),
    }
    if found.training:
        tables["external/versus_training"] = _versus_training(found, found.training.people)
    if found.scores.adapted.any():
        tables["adaptation"] = _named(found, _adaptation(found))
    return tables


def outcome_tables(found: Validation, settings: GroupSettings) -> tuple[Tables, Verdict]:
    target = found.sample.target
    inputs = found.sample.inputs
    people = found.sample.people.table
    scores = found.scores[people.index].values
    known = inputs.cohort.phenotypes
    metrics = estimates(scores, target, inputs.groups)
    inference = found.scores.inference
    confounds = found.confounds(settings)
    too_good = found.too_good or found.recalled
    verdict = judge_fixed(scores, metrics[target.headline], confounds, too_good)
    if found.model.connectivity_adds is False:
        # The baseline without connectivity is not saved, so training's comparison stands.
        verdict = replace(verdict, over_features=Lead())
    if not isinstance(target, SeveralGroups):
        metrics["calibration_slope"] = calibration_slope(scores, target, inputs.groups)
    chance = target.chance()
    rows = [(m, e.mean, e.sd, e.low, e.high, chance.get(m, np.nan)) for m, e in metrics.items()]
    names = ["metric", "mean", "sd", "ci_low", "ci_high", "chance"]
    by_metric = pd.DataFrame(rows, columns=names)
    tables = {
        "external/metrics": by_metric.assign(pooled=by_metric["mean"], inference=inference),
        "external/verdicts": verdict_row(verdict, target, inference),
        "external/sites": by_site(scores, target, found.sites[people.index]),
        "external/subgroups": subgroups(scores, target, known, inputs.groups),
    }
    if isinstance(target, TwoGroups):
        tables["external/calibration"] = calibration(scores, target.values)
    tables = {name: _named(found, table) for name, table in tables.items() if len(table)}
    described = known.assign(**columns(people, settings.describe))
    tables |= {"demographics": table_one(described, target), "confounds": confounds.reasons}
    return tables, verdict


def _named(found: Validation, table: pd.DataFrame) -> pd.DataFrame:
    return table.assign(model=found.model.name)[["model", *table.columns]]


def _truth(found: Validation) -> pd.Series:
    """As the tables write it."""
    target = found.model.target
    named = isinstance(target, SeveralGroups)
    return found.truth.map(dict(enumerate(target.names))) if named else found.truth


def _ledger(found: Validation) -> pd.DataFrame:
    ledger = found.sample.ledger
    ids = ledger["participant_id"]
    ledger["truth"] = ids.map(_truth(found))
    ledger.insert(2, "scored", ids.isin(found.scores.ids))
    return ledger


def _predictions(found: Validation) -> pd.DataFrame:
    scores = found.scores
    model = found.model
    front = {"repeat": 1, "fold": 1, "participant_id": scores.ids, "truth": _truth(found).array}
    table = pd.DataFrame(front).join(model.table(scores.values))
    table["inference"] = np.where(scores.adapted, "transductive", "inductive")
    if scores.adapted.any():
        table["unadapted"] = model.table(scores.unadapted)["score"]
    return table.assign(flags=[" ".join(each) or None for each in scores.flags])


def _flags(found: Validation) -> pd.DataFrame:
    counts = Counter[str]()
    examples = dict[str, str]()
    for row, own in zip(found.scores.ids, found.scores.flags, strict=True):
        counts.update(list(own))
        examples = {code: f"{row}: {text}" for code, text in own.items()} | examples
    rows = [(code, count, examples[code]) for code, count in counts.most_common()]
    return pd.DataFrame(rows, columns=["flag", "people", "example"])


def _versus_training(found: Validation, trained: pd.DataFrame) -> pd.DataFrame:
    """Table 1, with the two cohorts in the place of the two groups."""
    here = found.sample.inputs.cohort.phenotypes
    target = found.model.target
    shared = [name for name in COMPARED if name in here and name in trained and name != "site"]
    both = pd.concat([here[shared], trained[shared]], ignore_index=True)
    if found.cohort.testable:
        truth = pd.concat([_truth(found)[here.index], trained["truth"]], ignore_index=True)
        if isinstance(target, TwoGroups):
            truth = truth.map(dict(enumerate(target.names)))
        outcome = truth.astype("str") if isinstance(target, Groups) else truth
        both.insert(0, found.cohort.outcomes.column, outcome, allow_duplicates=True)
    table = table_one(both, TwoGroups(np.repeat([1, 0], [len(here), len(trained)])))
    spread = np.sqrt((table["case_sd"] ** 2 + table["control_sd"] ** 2) / 2)
    table["difference"] = (table["case_mean"] - table["control_mean"]) / spread.where(spread > 0)
    return table.rename(
        columns=lambda n: n.replace("case_", "new_").replace("control_", "training_")
    )


def _adaptation(found: Validation) -> pd.DataFrame:
    rows = []
    tested = found.sample.people.table.index
    for site, ids in found.sites.groupby(found.sites).groups.items():
        own = found.scores[ids]
        row = {"site": site, "people": len(ids), "adapted": own.adapted.any()}
        if found.cohort.testable and len(known := tested[tested.isin(ids)]):
            target = found.sample.target[tested.get_indexer(known)]
            row |= change(own[known].unadapted, own[known].values, target)
        rows.append(row)
    return pd.DataFrame(rows)


def run_external(input_dir: Path, output_dir: Path, settings: GroupSettings) -> None:
    assert settings.model is not None
    model = for_data_set(read_model(settings.model), input_dir, output_dir, settings.same_sites)
    outputs = _outputs(model, input_dir, output_dir, settings)
    found = Validation.run(model, input_dir, output_dir, outputs, settings)
    check_same_question(output_dir, settings, found.cohort.outcomes.target([]))
    _announce(found)
    if settings.dry_run:
        return
    tables = score_tables(found)
    record = _record(found)
    if found.cohort.testable:
        tests, verdict = outcome_tables(found, settings)
        _announce_verdict(found, verdict, found.sample.target)
        tables |= tests
        record = replace(
            record,
            confounds=verdict.alike_in,
            confounded_by=verdict.confounded_by,
            too_good=found.too_good,
            may_be_training=verdict.may_be_training,
        )
    with staged(output_dir, settings.name) as folder:
        for name, table in tables.items():
            write_result(folder, name, split_ids(table))
        write_settings(folder, settings, outputs, record)


def _outputs(
    model: SavedModel, input_dir: Path, output_dir: Path, settings: GroupSettings
) -> ParticipantOutputs:
    """Those of the model's denoising strategy. Without them, the checks will say what differs."""
    if model.training.denoise and not settings.denoise:
        with suppress(InputError):
            own = replace(settings, denoise=model.training.denoise)
            return load_outputs(output_dir, own, input_dir)
    return load_outputs(output_dir, settings, input_dir)


def _announce(found: Validation) -> None:
    cohort = found.cohort
    left_out = found.sample.people.left_out
    if cohort.testable:
        log.info("%s; %d left out.", found.sample.target.summary, len(left_out))
    elif cohort.lacks_outcome:
        log.warning(
            "%d people are scored, and nothing is tested. %s",
            len(found.scores.ids),
            cohort.lacks_outcome,
        )
    else:
        log.info(
            "%d people are scored, and nothing is tested: %d of them have a known %s%s.",
            len(found.scores.ids),
            len(cohort.labelled),
            cohort.outcomes.column,
            ", and a test needs more, of every kind" if cohort.labelled else "",
        )
    for cause, count in Counter(each.cause for each in left_out.values()).most_common(5):
        log.info("  %d left out: %s", count, cause)
    if found.lacking_columns:
        log.warning("%s", found.lacking_columns)
    if found.recalled:
        log.warning("%s", RECALLED)
    if found.checked is Checked.NOTHING:
        log.warning(
            "The analysis that trained --model is not beside it, so make sure yourself that "
            "nobody here took part in training."
        )


def _announce_verdict(found: Validation, verdict: Verdict, target: Target) -> None:
    name = found.model.name
    performance = verdict.headline
    figures = (
        f"{performance.mean:.3f} (95% interval {performance.low:.3f} to {performance.high:.3f})"
    )
    log.info("%s: %s %s, %s", name, target.headline_title, figures, found.scores.inference)
    log.info("Verdict on %s: %s. %s", name, verdict.finding, statement(verdict, target))


def _record(found: Validation) -> ValidationRecord:
    """All that the page and the methods text are told."""
    model = found.model
    sample = found.sample
    cohort = found.cohort
    ids = sample.people.table.index
    target = sample.target if cohort.testable else cohort.outcomes.target(cohort.labelled)
    return ValidationRecord.from_json(
        target.record,
        people=sample.target.headcount,
        scored=len(found.scores.ids),
        labelled=len(target),
        tested=cohort.testable,
        no_outcome_column=cohort.lacks_outcome,
        by_session=len(set(sample.people.people)) < len(ids),
        models={model.name: found.scores.inference},
        model_parts={model.name: ()},
        saved_model={
            **model.study,
            "People": model.people,
            "Order": model.target.names,
            "BeatsChance": model.shown,
            "Checksum": model.checksum,
            "Phenotypes": list(dict.fromkeys(term.name for term in model.parts.fitted.terms)),
        },
        phenotypes_used=found.phenotypes_used,
        no_phenotype_column=found.lacking_columns,
        compared_with_training=str(found.checked),
        overlapping=overlapping(cohort),
        suspected=suspected(cohort),
        recalled=found.recalled,
        at_training_sites=int(found.at_known_site[ids].sum()),
        features=model.training.features,
        families=sample.family_columns,
        look_alikes=sample.look_alikes_joined,
        atlas=next(iter(model.training.regions)),
        atlases=list(model.training.regions),
        regions=len(model.training.names),
    )
