"""The result tables of a cross-validation, for the command line and for `cross_validate`."""

from collections.abc import Callable, Mapping

import numpy as np
import pandas as pd

from bids_ecgcn.analyses.connection_values import value_tables
from bids_ecgcn.analyses.connections import Explainer, design_of, difference_tables
from bids_ecgcn.analyses.correlations import correlation_tables
from bids_ecgcn.analyses.study import Analysis
from bids_ecgcn.cohort.enrolment import ledger
from bids_ecgcn.core.pieces import column_pieces
from bids_ecgcn.core.target import Target, TwoGroups, correlate
from bids_ecgcn.evaluation import explanation
from bids_ecgcn.evaluation.adaptation import changes_by_fold
from bids_ecgcn.evaluation.cross_validation import Evaluation, evaluate
from bids_ecgcn.evaluation.metrics import CROSS_VALIDATION_INFLATION, Estimate, calibration, power
from bids_ecgcn.evaluation.permutation import MOST_SUBJECTS, PermutationTest
from bids_ecgcn.evaluation.subgroups import by_site, subgroups
from bids_ecgcn.evaluation.table_one import table_one
from bids_ecgcn.evaluation.verdict import Verdict, compare, lead
from bids_ecgcn.evaluation.wording import statement
from bids_ecgcn.models.adjustment import CHANGES
from bids_ecgcn.models.base import Inputs
from bids_ecgcn.models.registry import ABLATIONS
from bids_ecgcn.settings.group import RelevanceSettings
from bids_ecgcn.settings.model import LINEAR_PATHS

Tables = dict[str, pd.DataFrame]
_ALWAYS = ("confounds", "comparisons", "relevance", "edges", "networks")  # Written even when empty


def tables_of(analysis: Analysis, settings: RelevanceSettings, post_hoc_power: bool) -> Tables:
    """Every table, by the name of its file."""
    study = analysis.study
    evaluations = analysis.evaluations
    inputs = study.inputs
    target = study.target
    ids = np.array(study.cohort.ids, object)

    def by_model(table: Callable[[Evaluation], pd.DataFrame]) -> pd.DataFrame:
        return stacked({evaluation.name: table(evaluation) for evaluation in evaluations})

    tables = {
        "cohort": ledger(study.cohort, target),
        "confounds": study.confounds.reasons,
        "regions": inputs.cohort.atlas.regions,
        "demographics": table_one(study.described, target),
        "verdicts": by_model(
            lambda each: verdict_row(analysis.verdicts[each.name], target, each.inference)
        ),
        "comparisons": compare(evaluations[0], evaluations[1:], study.confounds),
        "ablations": _ablations(analysis),
        "predictions": by_model(lambda each: _predictions(each, ids)),
        "metrics": by_model(
            lambda each: metric_table(each.estimates, each.pooled, target, each.inference)
        ),
        "subgroups": stacked({evaluations[0].name: _subgroups(evaluations[0], inputs)}),
        "folds": by_model(_folds),
        "timing": by_model(_timing),
        "training": by_model(_training),
        "graph": by_model(lambda each: _graph(each, ids)),
        **_relevance(analysis, settings),
        "motion": _motion(inputs),
    }
    tables |= difference_tables(study)
    tables |= value_tables(study, tables["edges"])
    scores = evaluations[0].subject_scores
    tables |= correlation_tables(scores, study.correlates, study.confounds, study.cohort)
    if isinstance(target, TwoGroups):
        tables["calibration"] = by_model(_calibration)
        if post_hoc_power:
            tables["power"] = by_model(_power)
    if "site" in inputs.cohort.phenotypes:
        sites = inputs.cohort.phenotypes["site"]
        tables["sites"] = by_model(lambda each: by_site(each.subject_scores, target, sites))
    if evaluations[0].adapted:
        changes = changes_by_fold(analysis.unadapted[evaluations[0].name], evaluations[0])
        tables["adaptation"] = stacked({evaluations[0].name: changes})
    if analysis.nulls:
        tables["permutations"] = stacked(
            {name: _permutations(null, target) for name, null in analysis.nulls.items()}
        )
    return {name: table for name, table in tables.items() if len(table) or name in _ALWAYS}


def _ablations(analysis: Analysis) -> pd.DataFrame:
    """What each part of ecgcn-plus adds, if it is the primary model and its linear path ran too.

    The hidden layer is taken from the whole model, and the other parts from its linear path.
    """
    study = analysis.study
    primary, *_ = analysis.unadapted.values()
    linear = analysis.unadapted.get(LINEAR_PATHS.get(primary.name, ""))
    if linear is None:
        return pd.DataFrame()
    pairs = {"hidden layer": (primary, linear)}
    if len(study.inputs) <= MOST_SUBJECTS:
        for part, model in ABLATIONS.items():
            if model.graph or any(fit.chosen["graph_memberships"] for fit in linear.fits):
                without = evaluate(
                    part, model, study.inputs, study.folds, study.target, explain=False
                )
                pairs[part] = (linear, without)
    metric = study.target.headline
    rows = []
    for part, (whole, without) in pairs.items():
        gain = lead(whole, without, study.confounds)
        rows.append(
            {
                "part": part,
                f"{metric}_without": without.headline.mean,
                f"{metric}_difference": gain.plain.mean,
                "ci_low": gain.plain.low,
                "ci_high": gain.plain.high,
                "p": gain.plain.p,
                "adds": gain.significant and analysis.verdicts[whole.name].shown,
            }
        )
    return pd.DataFrame(rows)


def stacked(tables: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    """One table from each model's, with the model's name as the first column."""
    filled = {name: table for name, table in tables.items() if len(table)} or tables
    return pd.concat(filled, names=["model"]).reset_index(level="model").reset_index(drop=True)


def verdict_row(verdict: Verdict, target: Target, inference: str) -> pd.DataFrame:
    metric = target.headline
    row = {
        "verdict": str(verdict.finding),
        "confounded_by": " ".join(verdict.confounded_by) or None,
        "inference": inference,
        metric: verdict.headline.mean,
        "ci_low": verdict.headline.low,
        "ci_high": verdict.headline.high,
        f"{metric}_adjusted": verdict.adjusted.performance,
        "p_adjusted": verdict.adjusted.p,
        "p_permutation": verdict.p_permutation,
        "beats_chance": verdict.shown,
    }
    leads = {"demographics": verdict.over_demographics}
    if verdict.over_features is not None:
        leads["features"] = verdict.over_features
    for baseline, gain in leads.items():
        row[f"{metric}_over_{baseline}"] = gain.plain.mean
        row[f"p_over_{baseline}"] = gain.plain.p
        row[f"{metric}_over_{baseline}_adjusted"] = gain.adjusted.mean
        row[f"p_over_{baseline}_adjusted"] = gain.adjusted.p
        row[f"beats_{baseline}"] = pd.array([verdict.beats(gain)], "boolean")
    return pd.DataFrame(row | {"statement": statement(verdict, target)}, [0])


def _predictions(evaluation: Evaluation, ids: np.ndarray) -> pd.DataFrame:
    """A row per subject and repeat."""
    places = [(fold.repeat, fold.number) for fold in evaluation.folds for _ in fold.test]
    front = pd.DataFrame(places, columns=["repeat", "fold"])
    front["participant_id"] = ids[evaluation.tested]
    scores = evaluation.target[evaluation.tested].table(np.concat(evaluation.held_out))
    return front.join(scores).assign(inference=evaluation.inference)


def metric_table(
    estimates: Mapping[str, Estimate], pooled: Mapping[str, float], target: Target, inference: str
) -> pd.DataFrame:
    chance = target.chance()
    rows = [
        (name, each.mean, each.sd, each.low, each.high, chance.get(name, np.nan), pooled[name])
        for name, each in estimates.items()
    ]
    columns = ["metric", "mean", "sd", "ci_low", "ci_high", "chance", "pooled"]
    return pd.DataFrame(rows, columns=columns).assign(inference=inference)


def _folds(evaluation: Evaluation) -> pd.DataFrame:
    folds = pd.DataFrame(
        [(f.repeat, f.number, f.left_out, len(f.train), len(f.test)) for f in evaluation.folds],
        columns=["repeat", "fold", "left_out", "trained_on", "tested_on"],
    )
    details = [{"notes": " ".join(fit.notes) or None, **fit.chosen} for fit in evaluation.fits]
    table = pd.concat([folds, evaluation.by_fold, pd.DataFrame(details)], axis=1)
    return table.loc[:, ~table.columns.str.startswith("borrowed_")]  # Those have their own table.


def _calibration(evaluation: Evaluation) -> pd.DataFrame:
    return calibration(np.concat(evaluation.held_out), evaluation.target.values[evaluation.tested])


def _subgroups(evaluation: Evaluation, inputs: Inputs) -> pd.DataFrame:
    scores = evaluation.subject_scores
    target = evaluation.target
    known = inputs.cohort.phenotypes
    return subgroups(scores, target, known, inputs.groups, CROSS_VALIDATION_INFLATION)


def _timing(evaluation: Evaluation) -> pd.DataFrame:
    """Table 3 of Jun et al. (2020). A model without epochs counts its whole training as one."""
    rows = []
    for fit in evaluation.fits:
        epochs = 1 if fit.losses is None else len(fit.losses)
        rows.append((epochs, fit.train_seconds / epochs, fit.test_seconds))
    table = pd.DataFrame(rows, columns=["epochs", "train_seconds_per_epoch", "test_seconds"])
    return table.dropna().median().to_frame().T.dropna()


def _training(evaluation: Evaluation) -> pd.DataFrame:
    losses = pd.DataFrame([fit.losses for fit in evaluation.fits if fit.losses is not None])
    spread = {"loss": losses.mean(), "low": losses.min(), "high": losses.max()}
    return pd.DataFrame({"epoch": losses.columns + 1, **spread})


def _power(evaluation: Evaluation) -> pd.DataFrame:
    values = evaluation.by_fold["sensitivity"].dropna()
    folds = len(values) / evaluation.folds[-1].repeat
    cases = evaluation.target.values.sum()
    return pd.DataFrame([power(values.mean(), values.std(), folds, cases)])


def _permutations(null: PermutationTest, target: Target) -> pd.DataFrame:
    """Permutation 0 is the true labelling."""
    columns = ["permutation", target.headline]
    return pd.DataFrame(enumerate([null.observed, *null.permuted]), columns=columns)


def _graph(evaluation: Evaluation, ids: np.ndarray) -> pd.DataFrame:
    """Each subject's strongest neighbours in the first fold's population graph."""
    edges = evaluation.fits[0].graph
    if edges is None:
        return pd.DataFrame()
    own, other = ids[edges[:, :2].T.astype(int)]
    return pd.DataFrame({"participant_id": own, "neighbour": other, "weight": edges[:, 2]})


def _relevance(analysis: Analysis, settings: RelevanceSettings) -> Tables:
    inputs = analysis.study.inputs
    by_file: dict[str, Tables] = {}
    for each in analysis.evaluations:
        if each.model.explains and explanation.explanations(each):
            design = design_of(analysis.study)
            explainer = Explainer(each, analysis.verdicts[each.name], inputs, design, settings)
            for name, table in explainer.tables(analysis.study.seed).items():
                by_file.setdefault(name, {})[each.name] = table
    columns = ["model", "source", "target", "relevance", "discriminant", "selection_frequency"]
    tables = {name: stacked(each) for name, each in by_file.items()}
    return {"relevance": pd.DataFrame(columns=[*columns, "pattern"])} | tables


def _motion(inputs: Inputs) -> pd.DataFrame:
    """Each Pearson edge's correlation with mean motion across subjects (QC-FC)."""
    cohort = inputs.cohort
    moved = cohort.phenotypes.get(CHANGES["mean_fd"] if cohort.of_change else "mean_fd")
    if moved is None or moved.nunique() < 3:
        return pd.DataFrame()
    block = inputs.block("pearson")
    count = block.edges.count
    chunks = [block.values[:, some] for some in column_pieces(count, len(inputs))]
    return block.ends(np.arange(count)).assign(
        r=np.concat([correlate(each, moved.to_numpy()) for each in chunks]),
        n=np.concat([np.isfinite(each[moved.notna()]).sum(axis=0) for each in chunks]),
        distance=inputs.cohort.atlas.distances,
    )
