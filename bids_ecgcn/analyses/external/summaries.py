"""The tables that testing a saved model comes to, by their section of results.toml."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pandas as pd

from bids_ecgcn.analyses.external.validation import Validation
from bids_ecgcn.analyses.prediction.phenotypes import columns
from bids_ecgcn.analyses.prediction.summaries import Tables, verdict_row
from bids_ecgcn.analyses.prediction.table_one import table_one
from bids_ecgcn.core.target import Groups, SeveralGroups, TwoGroups
from bids_ecgcn.evaluation.adaptation import change
from bids_ecgcn.evaluation.comparisons import Lead
from bids_ecgcn.evaluation.influence import estimates
from bids_ecgcn.evaluation.metrics import calibration, calibration_slope
from bids_ecgcn.evaluation.sites import by_site
from bids_ecgcn.evaluation.subgroups import subgroups
from bids_ecgcn.evaluation.verdict import Verdict, judge_fixed
from bids_ecgcn.models.demographics import ACQUISITION, DEMOGRAPHICS
from bids_ecgcn.settings import GroupSettings

COMPARED = (*DEMOGRAPHICS, *ACQUISITION)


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
    target, inputs, people = found.sample.target, found.sample.inputs, found.sample.people.table
    scores, known = found.scores[people.index].values, inputs.cohort.phenotypes
    metrics, inference = estimates(scores, target, inputs.groups), found.scores.inference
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
    scores, model = found.scores, found.model
    front = {"repeat": 1, "fold": 1, "participant_id": scores.ids, "truth": _truth(found).array}
    table = pd.DataFrame(front).join(model.table(scores.values))
    table["inference"] = np.where(scores.adapted, "transductive", "inductive")
    if scores.adapted.any():
        table["unadapted"] = model.table(scores.unadapted)["score"]
    return table.assign(flags=[" ".join(each) or None for each in scores.flags])


def _flags(found: Validation) -> pd.DataFrame:
    counts, examples = Counter[str](), dict[str, str]()
    for row, own in zip(found.scores.ids, found.scores.flags, strict=True):
        counts.update(list(own))
        examples = {code: f"{row}: {text}" for code, text in own.items()} | examples
    rows = [(code, count, examples[code]) for code, count in counts.most_common()]
    return pd.DataFrame(rows, columns=["flag", "people", "example"])


def _versus_training(found: Validation, trained: pd.DataFrame) -> pd.DataFrame:
    """Table 1, with the two cohorts in the place of the two groups."""
    here, target = found.sample.inputs.cohort.phenotypes, found.model.target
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
    rows, tested = [], found.sample.people.table.index
    for site, ids in found.sites.groupby(found.sites).groups.items():
        own = found.scores[ids]
        row = {"site": site, "people": len(ids), "adapted": own.adapted.any()}
        if found.cohort.testable and len(known := tested[tested.isin(ids)]):
            target = found.sample.target[tested.get_indexer(known)]
            row |= change(own[known].unadapted, own[known].values, target)
        rows.append(row)
    return pd.DataFrame(rows)
