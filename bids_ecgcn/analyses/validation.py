"""`group --model`: external validation of a saved model on a new cohort (TRIPOD type 4).

The people of training and their relatives are left out first. Everyone else is scored on their own,
and those with an outcome are then used to test the scores, to compare them with the saved
baselines, and to replicate the discovery cohort's findings (`replication`). Nothing is trained.
"""

import logging
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd

from bids_ecgcn.analyses.connections import design_given
from bids_ecgcn.analyses.correlations import (
    EVERYONE,
    correlation_tables,
    read_correlates,
    within_groups,
)
from bids_ecgcn.analyses.replication import Replication
from bids_ecgcn.analyses.study import announce_performance, announce_verdict, model_inputs, prepare
from bids_ecgcn.analyses.summaries import Tables, metric_table, stacked, verdict_row
from bids_ecgcn.cohort.confounds import DesignSettings, find_confounds, known_confounds
from bids_ecgcn.cohort.enrolment import (
    EnrolmentSettings,
    announce_left_out,
    ledger,
    outcome_record,
    with_session_ids,
)
from bids_ecgcn.cohort.external import (
    enrol_external,
    is_testable,
    known_outcomes,
    note_on_outcome,
    rows_to_test,
)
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
from bids_ecgcn.cohort.phenotypes import columns, recorded_facts
from bids_ecgcn.cohort.scoring import (
    InputSchema,
    flags_of,
    for_data_set,
    known_to,
    lacking_columns,
    new_inputs,
    positions,
)
from bids_ecgcn.connectivity.measures import Connectomes
from bids_ecgcn.core.cache import FeatureCache
from bids_ecgcn.core.data import Array, AtlasSeries, Cohort, take_regions
from bids_ecgcn.core.errors import InputError
from bids_ecgcn.core.target import Groups, SeveralGroups, Target, TwoGroups
from bids_ecgcn.core.work import WorkFolder
from bids_ecgcn.evaluation.adaptation import Adaptation, change
from bids_ecgcn.evaluation.confounds import Confounds
from bids_ecgcn.evaluation.metrics import calibration, calibration_slope, estimates
from bids_ecgcn.evaluation.subgroups import by_site, subgroups
from bids_ecgcn.evaluation.table_one import table_one
from bids_ecgcn.evaluation.verdict import (
    Finding,
    Lead,
    Verdict,
    comparison_table,
    judge_fixed,
    lead_fixed,
)
from bids_ecgcn.inputs.phenotypes.columns import label_key
from bids_ecgcn.inputs.phenotypes.diagnoses import Outcomes
from bids_ecgcn.inputs.phenotypes.encoder import OF_SCANS
from bids_ecgcn.models.base import Inputs
from bids_ecgcn.models.baselines import ACQUISITION
from bids_ecgcn.parallel.compute import Compute
from bids_ecgcn.settings import GroupSettings
from bids_ecgcn.settings.group import TrainingSettings
from bids_ecgcn.settings.model import DEMOGRAPHICS
from bids_ecgcn.store.baselines import Baselines
from bids_ecgcn.store.group import cache_for, check_same_question, staged, write_settings
from bids_ecgcn.store.record import DiscoveryRecord, ValidationRecord
from bids_ecgcn.store.saved_model import SavedModel, read_model
from bids_ecgcn.store.schema import write_result

ONE_SITE = "all"  # The site of a cohort whose table names none
COMPARED = (*DEMOGRAPHICS, *ACQUISITION)  # Between the new cohort and that of training
SCORED_AT_ONCE = 32  # By the baselines

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Scores:
    """A saved model's scores of some rows, before and after any --adapt-to-site."""

    ids: pd.Index
    unadapted: Array
    values: Array
    flags: list[dict[str, str]]  # Each row's reasons to doubt its score
    adapted: Array  # (row,): whether its site's shift was removed
    pairs: Array  # (row, pair): the connectivity

    @classmethod
    def of(
        cls, model: SavedModel, cohort: Cohort, simulated: bool, compute: Compute, work: WorkFolder
    ) -> Self:
        """Score each row on its own, as `participant --model` does."""
        schema = InputSchema.of(model)
        stated = schema.read(cohort.table)
        atlases = _models_atlases(model, cohort)

        def score(row: int) -> tuple[Array, dict[str, str], Array]:
            series = [
                [take_regions(everyone[row], order, cohort.precomputed)]
                for everyone, order in atlases
            ]
            own = stated.iloc[[row]]
            person = new_inputs(schema, series, own, [cohort.scans[row]])
            person = replace(person, cache=FeatureCache(work))
            flags = flags_of(model, person, own, cohort.scans[row], simulated)
            return model.parts.fitted.predict(person), flags, model.pairs(person)

        found = compute.map(score, range(len(cohort)), "Scoring")
        scores, flags, pairs = zip(*found, strict=True)
        if model.training.settings["input"] == "parcellated":
            model.parts.typical.check_order(np.array(pairs))
        values = np.concat(scores)
        adapted = np.zeros(len(scores), bool)
        return cls(cohort.index, values, values, list(flags), adapted, np.array(pairs))

    def of_baselines(self, model: SavedModel, cohort: Cohort, compute: Compute) -> dict[str, Self]:
        """The same rows, as each of the model's saved baselines scores them."""
        saved = Baselines.from_state(model.baselines) if model.baselines else None
        if not saved or not saved.fitted:
            return {}
        encoder = replace(saved.phenotypes, other_data_set=model.parts.phenotypes.other_data_set)
        schema = replace(InputSchema.of(model), encoder=encoder)
        try:
            stated = schema.stated(cohort.table)
        except InputError as error:  # The model itself does not need that column.
            log.warning("The saved baselines are not scored. %s", error)
            return {}
        atlases = _models_atlases(model, cohort)

        def score(start: int) -> list[Array]:
            rows = slice(start, start + SCORED_AT_ONCE)
            series = [
                [take_regions(each, order, cohort.precomputed) for each in everyone[rows]]
                for everyone, order in atlases
            ]
            people = new_inputs(schema, series, stated.iloc[rows], cohort.scans[rows])
            return [fitted.predict(people) for fitted in saved.fitted.values()]

        found = compute.map(score, range(0, len(cohort), SCORED_AT_ONCE), "Scoring the baselines")
        scores = zip(saved.fitted, map(np.concat, zip(*found, strict=True)), strict=True)
        return {name: replace(self, unadapted=own, values=own) for name, own in scores}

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
        """Adapted to each new site. `sites` is NaN at other sites, and `labels` where unknown."""
        members = list(sites.groupby(sites).indices.values())
        how.check(labels[own] for own in members)
        values = self.values.astype(float)
        adapted = self.adapted.copy()
        mean = model.parts.fitted.mean_outcome
        for own in members:
            values[own] = how(values[own], mean, labels[own], families[own])
            adapted[own] = how.applies(labels[own])
        return replace(self, values=values, adapted=adapted)


@dataclass(frozen=True, eq=False)
class Validation:
    """A saved model with its scores of a new cohort."""

    model: SavedModel
    training: TrainingCohort | None
    checked: Checked
    scored: Cohort  # Everyone who was not in training
    outcomes: Outcomes
    tested: Cohort  # Those of them with an outcome, or all of them if nothing can be tested
    target: Target  # Of `tested`
    inputs: Inputs  # Of `tested`, for the screening of confounds
    scores: Scores  # Of `scored`
    baselines: Mapping[str, Scores]  # Likewise, by name. Empty if nothing can be tested.
    recalled: bool = False  # Whether the model seems to know some of `tested` from training

    @classmethod
    def run(
        cls,
        model: SavedModel,
        cohort: Cohort,
        outcomes: Outcomes,
        simulated: bool,
        output_dir: Path,
        design: DesignSettings,
        compute: Compute,
        work: WorkFolder,
    ) -> Self:
        """Leave out the people of training, and score the others."""
        training = TrainingCohort.find(model, output_dir)
        overlap = Overlap({}, Checked.NOTHING)
        if training:
            same_folder = training.output_dir == output_dir.resolve()
            overlap = find_overlap(model, training, cohort, same_folder, compute)
        cohort = _without_overlap(cohort, outcomes, overlap, design.keep_together)
        scores = Scores.of(model, cohort, simulated, compute, work)
        # A model of format 1 recognises its training scans itself, and flags them.
        flagged = cohort.participants[["in_training" in own for own in scores.flags]]
        overlap = replace(overlap, trained_as={person: person for person in flagged})
        cohort = _without_overlap(cohort, outcomes, overlap, design.keep_together)
        scores = scores[cohort.index]

        compared_scans = overlap.checked is Checked.SCANS
        if not compared_scans:
            for each in (model, *model.by_cohort):
                refuse_training_mean(each, scores.pairs)
        tested, target = prepare(*rows_to_test(cohort, outcomes), design, None, compute, work)
        inputs = model_inputs(tested, target, design, TrainingSettings(), compute)
        inputs = replace(inputs, cache=FeatureCache(work))
        recalled = False
        if is_testable(cohort, outcomes) and not compared_scans:
            everyone, order = _models_atlases(model, tested)[0]
            series = [take_regions(each, order, tested.precomputed) for each in everyone]
            people = Connectomes(series, compute=compute, precomputed=tested.precomputed)
            recalled = recalls_people(model, people, target, tested.families)
        return cls(
            model,
            training,
            overlap.checked,
            cohort,
            outcomes,
            tested,
            target,
            inputs,
            scores,
            scores.of_baselines(model, cohort, compute) if is_testable(cohort, outcomes) else {},
            recalled,
        )

    @cached_property
    def testable(self) -> bool:
        return is_testable(self.scored, self.outcomes)

    @property
    def sites(self) -> pd.Series:
        return self.scored.phenotypes.get("site", pd.Series(ONE_SITE, self.scored.index))

    @property
    def truth(self) -> pd.Series:
        """Everyone's outcome, as `Target.values` has it; NaN if it is unknown or in doubt."""
        known = pd.Series(self.outcomes.values, dtype=float)
        return known.reindex(self.tested.index).reindex(self.scored.index)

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
        facts = recorded_facts(self.scored)
        return [name for name in OF_SCANS if name in facts and facts[name].notna().any()]

    @property
    def lacking_columns(self) -> str | None:
        return lacking_columns(self.model, self.scored.whole_table, self.recorded)

    @property
    def phenotypes_used(self) -> list[str]:
        """Those of the model of which somebody has a value that it knows."""
        known = known_to(self.model, self.scored.table, self.scored.recorded)
        known = known.dropna(axis=1, how="all")
        return [name for name in _phenotypes_of(self.model) if name in (*known, *self.recorded)]

    @property
    def too_good(self) -> bool:
        """Whether the result is far above the model's own, with no scans to rule out overlap.

        A model scores its training set almost perfectly, and seldom does better on new people than
        in its cross-validation. Requiring disjoint intervals would let a perfect AUC pass.
        """
        target = self.target
        own = self.model.study.get(target.headline.upper())
        if self.checked is Checked.SCANS or not own or own[2] is None:
            return False
        scores = self.scores[self.tested.index].values
        mean, _, high = own
        # A small study's interval reaches up to 1, which nothing could exceed.
        return bool(target.metrics(scores)[target.headline] > min(high, (mean + 1) / 2))

    def adapted(self, adaptation: Adaptation) -> Self:
        """With each new site's shift removed. A row that is not tested is its own family."""
        ids = self.scores.ids
        analysed = self.tested.index
        families = -1 - np.arange(len(ids))
        families[ids.get_indexer(analysed)] = self.tested.families
        new_sites = self.sites.mask(self.at_known_site)
        labels = self.truth.to_numpy()

        def adapt(scores: Scores) -> Scores:
            return scores.adapted_to(new_sites, labels, families, self.model, adaptation)

        baselines = {name: adapt(scores) for name, scores in self.baselines.items()}
        return replace(self, scores=adapt(self.scores), baselines=baselines)


def _phenotypes_of(model: SavedModel) -> list[str]:
    return list(dict.fromkeys(term.name for term in model.parts.fitted.terms))


def _models_atlases(model: SavedModel, cohort: Cohort) -> list[tuple[list[Array], Array]]:
    """For each of the model's atlases: everyone's series, and where its regions are in them."""
    given = {each.atlas.name: each for each in cohort.atlases}
    atlases = []
    for name, regions in model.training.regions.items():
        order = positions(regions, given[name].atlas.columns, "This cohort", known=True)
        atlases.append((given[name].series, order))
    return atlases


def _without_overlap(
    cohort: Cohort, outcomes: Outcomes, overlap: Overlap, keep_together: str | None
) -> Cohort:
    """The cohort without the people of training and their relatives."""
    new = cohort.without(overlap.left_out(cohort, keep_together))
    everyone = len(cohort)
    left = len(new)
    if not left or (is_testable(cohort, outcomes) and not is_testable(new, outcomes)):
        others = "people who look like them" if _left_out_as(new, SUSPECTED) else "their relatives"
        raise InputError(
            f"This is no external cohort: --model was trained on {everyone - left} of these "
            f"{everyone} people, or on {others}. Test it on other people; for these, read "
            "the cross-validation of the analysis that trained it."
        )
    return new


def _left_out_as(cohort: Cohort, *causes: str) -> int:
    return sum(each.cause in causes for each in cohort.left_out.values())


def score_tables(validation: Validation) -> Tables:
    """The tables that need no outcome."""
    tables = {
        "external/cohort": _ledger(validation),
        "external/predictions": _named(validation, _predictions(validation)),
        "external/flags": _flags(validation),
    }
    if validation.training and validation.training.whole:
        tables["external/versus_training"] = _versus_training(
            validation, validation.training.people
        )
    if validation.scores.adapted.any():
        tables["adaptation"] = _named(validation, _adaptation(validation))
    return tables


def outcome_tables(
    validation: Validation, correlates: pd.DataFrame, settings: DesignSettings, seed: int
) -> tuple[Tables, Verdict]:
    """The tables that compare the scores with the outcomes, and the verdict."""
    target = validation.target
    cohort = validation.tested
    scores = validation.scores[cohort.index].values
    known = cohort.phenotypes
    metrics = estimates(scores, target, cohort.families)
    inference = validation.scores.inference
    of_model = list(validation.model.parts.phenotypes.kinds)
    confounds = find_confounds(cohort, target, validation.inputs, settings, seed, of_model)
    too_good = validation.too_good or validation.recalled
    verdict = judge_fixed(scores, metrics[target.headline], confounds, too_good=too_good)
    others = {name: each[cohort.index].values for name, each in validation.baselines.items()}
    leads = {name: lead_fixed(scores, each, confounds) for name, each in others.items()}
    # Where the baseline without connectivity was not saved, training's comparison stands.
    in_training = Lead() if validation.model.connectivity_adds is False else None
    verdict = replace(
        verdict,
        over_demographics=leads.get("demographics", Lead()),
        over_features=leads.get("features+ridge", in_training),
    )
    if not isinstance(target, SeveralGroups):
        metrics["calibration_slope"] = calibration_slope(scores, target, cohort.families)
    means = {name: each.mean for name, each in metrics.items()}
    tables = {
        "external/metrics": metric_table(metrics, means, target, inference),
        "external/verdicts": verdict_row(verdict, target, inference),
        "external/sites": by_site(scores, target, validation.sites[cohort.index]),
        "external/subgroups": subgroups(scores, target, known, cohort.families),
    }
    if isinstance(target, TwoGroups):
        tables["external/calibration"] = calibration(scores, target.values)
    tables = {name: _named(validation, table) for name, table in tables.items() if len(table)}
    described = known.assign(**columns(cohort.table, settings.describe))
    tables |= {"demographics": table_one(described, target), "confounds": confounds.reasons}
    tables |= correlation_tables(scores, correlates, confounds, cohort)
    if others:
        name = validation.model.name
        by_model = others | {name: scores}
        tables["external/comparisons"] = comparison_table(name, leads, by_model, target)
        metrics_of_others, tables["external/baselines"] = _baseline_tables(validation)
        tables["external/metrics"] = pd.concat([tables["external/metrics"], metrics_of_others])
    return tables | _replication_tables(validation, confounds, too_good), verdict


def untested_correlations(
    validation: Validation, correlates: pd.DataFrame, settings: DesignSettings
) -> tuple[Tables, list[str]]:
    """--correlate where nothing else can be tested, as among patients alone; and its confounds."""
    model = validation.model
    cohort = validation.tested
    if isinstance(model.target, SeveralGroups):
        raise InputError(
            "--correlate takes the probability of each person's own group, so this model needs "
            f"people with each {model.target.column}."
        )
    given = known_confounds(cohort, validation.target, settings, list(model.parts.phenotypes.kinds))
    labels = validation.outcomes.labels.reindex(cohort.index)
    grouped = isinstance(model.target, Groups) and labels.notna().any()
    groups = labels if grouped else pd.Series(EVERYONE, cohort.index)
    scores = validation.scores[cohort.index].values
    return within_groups(scores, groups, correlates, given, cohort), list(given.columns.unique())


def _baseline_tables(validation: Validation) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The baselines' metrics, and their scores."""
    target = validation.target
    cohort = validation.tested
    metrics = {}
    predictions = {}
    for name, everyone in validation.baselines.items():
        scores = everyone[cohort.index].values
        found = estimates(scores, target, cohort.families)
        means = {metric: each.mean for metric, each in found.items()}
        metrics[name] = metric_table(found, means, target, everyone.inference)
        predictions[name] = pd.DataFrame({"participant_id": cohort.ids}).join(target.table(scores))
    return stacked(metrics), stacked(predictions)


def _replication_tables(validation: Validation, confounds: Confounds, too_good: bool) -> Tables:
    """What the discovery cohort found, and whether it holds here."""
    model = validation.model
    findings = model.findings
    if findings is None:
        return {}
    cohort = validation.tested
    name, regions = next(iter(model.training.regions.items()))
    atlas = next(each.atlas for each in cohort.atlases if each.atlas.name == name).in_order(regions)
    assert atlas is not None
    everyone, order = _models_atlases(model, cohort)[0]
    first = AtlasSeries(atlas, [take_regions(x, order, cohort.precomputed) for x in everyone])
    inputs = replace(validation.inputs, cohort=replace(validation.inputs.cohort, atlases=(first,)))
    confounded = confounds.culprits or model.study.get("Verdict") == Finding.CONFOUNDED
    design = design_given(confounds, cohort)
    tables = Replication(model, inputs, design, not (confounded or too_good)).tables()
    tables["discovery_demographics"] = findings.demographics
    tables["discovery_metrics"] = findings.metrics
    return {f"external/{name}": table for name, table in tables.items() if len(table)}


def _named(validation: Validation, table: pd.DataFrame) -> pd.DataFrame:
    return table.assign(model=validation.model.name)[["model", *table.columns]]


def _truth(validation: Validation) -> pd.Series:
    """Everyone's outcome as the tables write it: by name among several groups."""
    target = validation.model.target
    named = isinstance(target, SeveralGroups)
    return validation.truth.map(dict(enumerate(target.names))) if named else validation.truth


def _ledger(validation: Validation) -> pd.DataFrame:
    table = ledger(validation.tested, validation.target)
    ids = table["participant_id"]
    table["truth"] = ids.map(_truth(validation))
    table.insert(2, "scored", ids.isin(validation.scores.ids))
    return table


def _predictions(validation: Validation) -> pd.DataFrame:
    scores = validation.scores
    model = validation.model
    front = {
        "repeat": 1,
        "fold": 1,
        "participant_id": scores.ids,
        "truth": _truth(validation).array,
    }
    table = pd.DataFrame(front).join(model.table(scores.values))
    table["inference"] = np.where(scores.adapted, "transductive", "inductive")
    if scores.adapted.any():
        table["unadapted"] = model.table(scores.unadapted)["score"]
    return table.assign(flags=[" ".join(each) or None for each in scores.flags])


def _flags(validation: Validation) -> pd.DataFrame:
    """How many rows have each flag, with the first as an example."""
    counts: Counter[str] = Counter()
    examples: dict[str, str] = {}
    for row, own in zip(validation.scores.ids, validation.scores.flags, strict=True):
        for code, text in own.items():
            counts[code] += 1
            examples.setdefault(code, f"{row}: {text}")
    rows = [(code, count, examples[code]) for code, count in counts.most_common()]
    return pd.DataFrame(rows, columns=["flag", "people", "example"])


def _versus_training(validation: Validation, trained: pd.DataFrame) -> pd.DataFrame:
    """Table 1, with the two cohorts in the place of the two groups."""
    here = validation.tested.phenotypes
    target = validation.model.target
    shared = [name for name in COMPARED if name in here and name in trained and name != "site"]
    both = pd.concat([here[shared], trained[shared]], ignore_index=True)
    if validation.testable:
        truth = pd.concat([_truth(validation)[here.index], trained["truth"]], ignore_index=True)
        if isinstance(target, TwoGroups):
            truth = truth.map(dict(enumerate(target.names)))
        outcome = truth.astype("str") if isinstance(target, Groups) else truth
        both.insert(0, validation.outcomes.column, outcome, allow_duplicates=True)
    table = table_one(both, TwoGroups(np.repeat([1, 0], [len(here), len(trained)])))
    spread = np.sqrt((table["case_sd"] ** 2 + table["control_sd"] ** 2) / 2)
    table["difference"] = (table["case_mean"] - table["control_mean"]) / spread.where(spread > 0)
    return table.rename(
        columns=lambda n: n.replace("case_", "new_").replace("control_", "training_")
    )


def _adaptation(validation: Validation) -> pd.DataFrame:
    rows = []
    tested = validation.tested.index
    for site, ids in validation.sites.groupby(validation.sites).groups.items():
        own = validation.scores[ids]
        row = {"site": site, "people": len(ids), "adapted": own.adapted.any()}
        known = tested[tested.isin(ids)]
        if validation.testable and len(known):
            target = validation.target[tested.get_indexer(known)]
            row |= change(own[known].unadapted, own[known].values, target)
        rows.append(row)
    return pd.DataFrame(rows)


def run_external(input_dir: Path, output_dir: Path, settings: GroupSettings) -> None:
    """Read the participant outputs in `output_dir`, and write `group/<name>` there."""
    assert settings.model is not None
    model = for_data_set(read_model(settings.model), input_dir, output_dir, settings.same_sites)
    adaptation = Adaptation.asked_for(settings, model.target)
    enrolment = settings.only(EnrolmentSettings)
    cohort, outcomes, outputs = enrol_external(model, input_dir, output_dir, enrolment)
    design = settings.only(DesignSettings)
    compute = Compute.from_settings(settings)
    work = cache_for(output_dir, settings).work
    validation = Validation.run(
        model, cohort, outcomes, outputs.simulated, output_dir, design, compute, work
    )
    if adaptation:
        validation = validation.adapted(adaptation)
    check_same_question(output_dir, settings, outcomes.target([]))
    correlates = read_correlates(validation.tested, outcomes.column, design.correlate)
    _announce(validation)
    if settings.dry_run:
        return
    tables = score_tables(validation)
    record = _record(validation)
    if validation.testable:
        tests, verdict = outcome_tables(validation, correlates, design, settings.random_seed)
        announce_performance(
            model.name, verdict.headline, validation.target, validation.scores.inference
        )
        announce_verdict(model.name, verdict, validation.target)
        tables |= tests
        record = replace(
            record,
            confounds=verdict.alike_in,
            confounded_by=verdict.confounded_by,
            too_good=validation.too_good,
            may_be_training=verdict.may_be_training,
        )
    elif design.correlate:
        correlations, given = untested_correlations(validation, correlates, design)
        tables |= correlations
        record = replace(record, confounds=given)
    with staged(output_dir, settings.name) as folder:
        for name, table in tables.items():
            write_result(folder, name, with_session_ids(table, cohort.visits))
        write_settings(folder, settings, outputs, record)


def _announce(validation: Validation) -> None:
    scored = len(validation.scored)
    no_column = note_on_outcome(validation.scored.whole_table, validation.outcomes)
    if validation.testable:
        log.info("%s; %d left out.", validation.target.summary, len(validation.tested.left_out))
    elif no_column:
        log.warning("%d people are scored, and nothing is tested. %s", scored, no_column)
    else:
        labelled = len(known_outcomes(validation.scored, validation.outcomes))
        log.info(
            "%d people are scored, and nothing is tested: %d of them have a known %s%s.",
            scored,
            labelled,
            validation.outcomes.column,
            ", and a test needs more, of every kind" if labelled else "",
        )
    announce_left_out(validation.tested)
    if validation.lacking_columns:
        log.warning("%s", validation.lacking_columns)
    if validation.recalled:
        log.warning("%s", RECALLED)
    if validation.checked is Checked.NOTHING:
        log.warning(
            "The analysis that trained --model is not beside it, so make sure yourself that "
            "nobody here took part in training."
        )


def _record(validation: Validation) -> ValidationRecord:
    """All that the page and the methods text are told."""
    model = validation.model
    cohort = validation.tested
    target = (
        validation.target
        if validation.testable
        else known_outcomes(validation.scored, validation.outcomes)
    )
    models = {model.name: validation.scores, **validation.baselines}
    findings = model.findings
    return ValidationRecord.from_json(
        outcome_record(cohort, target),
        people=cohort.headcount,
        scored=len(validation.scores.ids),
        labelled=len(target),
        tested=validation.testable,
        no_outcome_column=note_on_outcome(cohort.whole_table, validation.outcomes),
        by_session=cohort.headcount < len(cohort),
        models={name: scores.inference for name, scores in models.items()},
        model_parts=dict.fromkeys(models, ()),
        discovery=findings
        and DiscoveryRecord(
            confounds=findings.confounds, folds=findings.folds, repeats=findings.repeats
        ),
        saved_model={
            **model.study,
            "People": model.people,
            "Order": model.target.names,
            "BeatsChance": model.shown,
            "Checksum": model.checksum,
            "Phenotypes": _phenotypes_of(model),
        },
        phenotypes_used=validation.phenotypes_used,
        no_phenotype_column=validation.lacking_columns,
        compared_with_training=str(validation.checked),
        overlapping=_left_out_as(cohort, IN_TRAINING, RELATED),
        suspected=_left_out_as(cohort, SUSPECTED),
        recalled=validation.recalled,
        at_training_sites=int(validation.at_known_site[cohort.index].sum()),
        features=model.training.features,
        families=cohort.kinship.columns,
        look_alikes=cohort.kinship.look_alikes_joined,
        atlas=next(iter(model.training.regions)),
        atlases=list(model.training.regions),
        regions=len(model.training.names),
    )
