"""Which connections go with the outcome, and which of them each model used, as tables."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
from scipy import stats

from bids_ecgcn.analyses.study import Study
from bids_ecgcn.cohort.enrolment import within_people
from bids_ecgcn.connectivity.correlation import fisher_z
from bids_ecgcn.connectivity.series import mean_of_present
from bids_ecgcn.core.data import Array, Block, Cohort
from bids_ecgcn.core.pieces import column_pieces, empty_table, pieces
from bids_ecgcn.core.target import Number, SeveralGroups, Target
from bids_ecgcn.evaluation import explanation
from bids_ecgcn.evaluation.confounds import Confounds
from bids_ecgcn.evaluation.cross_validation import Evaluation, fit_in_rounds
from bids_ecgcn.evaluation.direction import FDR
from bids_ecgcn.evaluation.edge_model import (
    Design,
    Noise,
    extreme_outcomes,
    fit_columns,
    indicators,
)
from bids_ecgcn.evaluation.edge_tests import Differences, Tests, find_differences
from bids_ecgcn.evaluation.explanation import ActivationPattern, TrainingScores, halves
from bids_ecgcn.evaluation.verdict import Verdict
from bids_ecgcn.evaluation.wording import extremes_in_words
from bids_ecgcn.models.adjustment import BASELINE_VALUE, Adjustment
from bids_ecgcn.models.base import Inputs
from bids_ecgcn.settings.group import RelevanceSettings

FIRST_VIEW = 0.8  # Its weight in the Bonferroni correction over views. The others share the rest.
MOST_DIVISIONS = 5  # Split-half divisions. There is one for each repeat of the cross-validation.

log = logging.getLogger(__name__)


def design_of(study: Study) -> Design:
    return design_given(study.confounds, study.cohort)


def design_given(confounds: Confounds, cohort: Cohort) -> Design:
    """The outcome given the confounds, and given the person where visits are compared.

    A number's change is also tested without its baseline value. A connection that only reflects
    how ill someone is goes with the change in one direction without that value (regression to the
    mean), and in the other with it, if it is measured with error (Lord's paradox).
    """
    design = _design(confounds, cohort)
    follow_up = cohort.follow_up
    if not (follow_up and len(follow_up.visits) == 2 and BASELINE_VALUE in confounds.names):
        return design
    others = confounds.table.drop(columns=[BASELINE_VALUE, follow_up.column], errors="ignore")
    return replace(design, unadjusted=_design(replace(confounds, table=others), cohort))


def _design(confounds: Confounds, cohort: Cohort) -> Design:
    target = confounds.target
    covariates = confounds.covariates
    if within_people(target, cohort.people):
        people = pd.Series(cohort.people, covariates.index).astype(str)
        covariates = pd.concat([covariates, people], axis=1)
    tested = indicators(target.values) if isinstance(target, SeveralGroups) else target.values
    return Design.of(tested, covariates, cohort.families)


def for_testing(block: Block, values: Array) -> Array:
    """Some of a block's values on the scale that is tested: correlations become Fisher's z."""
    return fisher_z(values) if block.kind == "pearson" and not block.of_change else values


def tested_values(block: Block) -> Array:
    """`for_testing` of a whole block, which may be too large for a second copy in memory."""
    values = empty_table(*block.values.shape)
    for rows in pieces(*values.shape):
        values[rows] = for_testing(block, block.values[rows])
    return values


def difference_tables(study: Study) -> dict[str, pd.DataFrame]:
    """Mass-univariate tests in the first atlas: of Pearson's r, and of group EC if it is used."""
    parts = defaultdict(list, extreme_outcomes=[_extreme_outcomes(study)])
    for measure in ["pearson", "ec"] if study.uses_ec else ["pearson"]:
        tables = measure_tables(study.inputs, measure, design_of(study), study.target, study.seed)
        for name, table in tables.items():
            parts[name].append(table)
    return {name: pd.concat(tables, ignore_index=True) for name, tables in parts.items()}


def measure_tables(
    inputs: Inputs, measure: str, design: Design, target: Target, seed: int
) -> dict[str, pd.DataFrame]:
    """The tests of one measure. Of a change, they come with each group's plain mean."""
    atlas = inputs.cohort.atlas
    block = inputs.block(measure)
    values = tested_values(block)
    networks = atlas.regions.get("network")
    found = find_differences(
        values, block.edges, design, networks, seed=seed, compute=inputs.compute
    )
    tables = _tables(found, measure, atlas.names, target)
    if block.of_change:
        for group, name in enumerate(target.names):
            means = block.edges.matrices(mean_of_present(values[target.values == group]))
            own = pd.Series(means[found.edges.sources, found.edges.targets])
            tables["edges"][f"change_{name}"] = own
    return tables


def _extreme_outcomes(study: Study) -> pd.DataFrame:
    target = study.target
    if not isinstance(target, Number):
        return pd.DataFrame()
    table = extreme_outcomes(target.values, study.cohort.ids)
    if len(table):
        log.warning("%s", extremes_in_words(table, target.column))
    return table


def _tables(
    found: Differences, measure: str, regions: list[str], target: Target
) -> dict[str, pd.DataFrame]:
    edges = found.edges.table(measure, regions).assign(**_extreme_groups(found.edges, target))
    numbers = pd.array([None] * len(edges), "Int64")
    rows = []
    for number, each in enumerate(found.components, 1):
        numbers[each.rows] = number
        ends = np.union1d(found.edges.sources[each.rows], found.edges.targets[each.rows])
        rising = np.sum(found.edges.effect[each.rows] > 0)
        rows.append((measure, number, len(each.rows), rising, len(ends), each.p_fwe))
    counts = dict.fromkeys(("component", "edges", "positive", "regions"), int)
    types = {"measure": str, **counts, "p_fwe": float}
    networks = found.networks.table(measure, found.network_names)
    networks = networks.assign(**_extreme_groups(found.networks, target))
    mean = found.mean.table(measure, [""])
    return {
        "edges": edges.assign(component=numbers).sort_values("p", kind="stable"),
        "networks": networks.sort_values("p", kind="stable"),
        "components": pd.DataFrame(rows, columns=list(types)).astype(types),
        "mean_connectivity": mean[["measure", "effect", "t", "p", "robust_t"]],
    }


def _extreme_groups(tests: Tests, target: Target) -> dict[str, Array]:
    """Among several groups, the two that each effect compares."""
    if not isinstance(target, SeveralGroups):
        return {}
    names = np.array(target.names, object)
    return {
        "highest": names[tests.means.argmax(axis=1)],
        "lowest": names[tests.means.argmin(axis=1)],
    }


def corrected_tests(
    views: Sequence[Block], pattern: ActivationPattern, candidates: Array, design: Design
) -> pd.DataFrame:
    """`t` and `q` of the candidates, each in its pattern's view; NaN for the other features.

    The candidates were picked on these people, so the correction counts every feature and view
    that could have been. Giving the others a p of 1 controls the false discoveries among the
    candidates themselves, which taking them from a longer list would not (Katsevich et al. 2023).
    """
    t, p, q = np.full((3, len(candidates)), np.nan)
    for number, block in enumerate(views):
        own = np.flatnonzero(candidates & (pattern.views == number))
        if len(own):
            noise = Noise.of(for_testing(block, Noise.sample(block.values)), design)
            for some in column_pieces(len(own), len(block.values)):
                values = for_testing(block, block.values[:, own[some]])
                fit, _ = fit_columns(values, design, noise)
                t[own[some]] = fit.t
                p[own[some]] = fit.p / _view_weight(number, len(views))
    if design.tested.shape[1] == 1:  # A difference the other way round confirms nothing
        p[t * pattern.values < 0] = 1
    possible = pattern.values != 0
    q[possible] = stats.false_discovery_control(np.fmin(p[possible], 1))
    return pd.DataFrame({"t": t, "q": np.where(np.isnan(p), np.nan, q)})


def _view_weight(view: int, views: int) -> float:
    if views == 1:
        return 1.0
    return (1 - FIRST_VIEW) / (views - 1) if view else FIRST_VIEW


def effects(
    views: Sequence[Block], pattern: ActivationPattern, inputs: Inputs, target: Target
) -> pd.DataFrame:
    """Each feature's effect in its pattern's view, after --covariates and --harmonize."""
    parts = []
    phenotypes = inputs.cohort.phenotypes
    for number in np.unique(pattern.views):
        values = views[number].values
        own = np.flatnonzero(pattern.views == number)
        if inputs.settings.adjusted_for:
            values = Adjustment.fit(values, phenotypes, inputs.settings)(values, phenotypes)
        for some in column_pieces(len(own), len(values)):
            found = target.effects(values.take(own[some], axis=1))
            parts.append(pd.DataFrame(found, own[some]))
    return pd.concat(parts).sort_index()


@dataclass(frozen=True, eq=False)
class Explainer:
    """The relevance tables of one model that has gradients.

    A feature counts as discriminant if its activation pattern (Haufe et al. 2014) stands out, and
    a test of that feature, corrected for the false discovery rate, confirms it.
    """

    evaluation: Evaluation
    verdict: Verdict
    inputs: Inputs
    design: Design
    settings: RelevanceSettings

    def tables(self, seed: int) -> dict[str, pd.DataFrame]:
        """All of them, by the name of their file."""
        edges = self.connections()
        ids = self.inputs.cohort.ids
        first, *further = self._by_atlas
        tables = {
            "relevance": edges,
            "relevance_subjects": explanation.subject_relevance(self.evaluation, first[0], ids),
            "relevance_agreement": self.agreement(seed),
            "relevance_shares": self._shares(),
        }
        if edges["source_network"].notna().any():
            tables["relevance_networks"] = explanation.network_relevance(edges)
        others = {
            "relevance_atlases": list(map(self._further_connections, further)),
            "relevance_regions": [self._regions(b) for b in self._blocks if b.atlas and b.columns],
            "relevance_features": [self._features(b) for b in self._blocks if not b.atlas],
        }
        return tables | {name: _ranked(pd.concat(each)) for name, each in others.items() if each}

    def connections(self) -> pd.DataFrame:
        """A row for each connection of the first atlas that a fold used."""
        views = self._by_atlas[0]
        gradients = explanation.edge_relevance(self.evaluation, views[0], self.settings)
        used = np.isin(np.arange(views[0].values.shape[1]), gradients.index)
        tested = self._tested(views, self.verdict.explainable, used)
        if self.settings.discriminant_rule == "paper":
            return gradients.join(tested.drop(columns="discriminant")).reset_index(drop=True)
        table = gradients.assign(discriminant=tested.pop("discriminant")).join(tested)
        return _ranked(table)

    def agreement(self, seed: int) -> pd.DataFrame:
        """Split-half reliability: train on each half alone, and compare the patterns."""
        evaluation = self.evaluation
        inputs = self.inputs
        divisions = min(evaluation.folds[-1].repeat, MOST_DIVISIONS)
        splits = halves(evaluation.target, inputs.groups, divisions, seed)
        if not splits:
            return pd.DataFrame()
        fits = fit_in_rounds(evaluation.name, evaluation.model, inputs, splits)
        scores = TrainingScores.of([split.train for split in splits], fits, self.design.nuisance)
        by_half = np.stack([scores.patterns(block.values) for block in self._by_atlas[0]], axis=1)
        patterns = [ActivationPattern.of(each, len(inputs) // 2) for each in by_half]
        pairs = zip(patterns[::2], patterns[1::2], strict=True)
        found = [one.agreement(other, self.settings.relevance_threshold) for one, other in pairs]
        mean = pd.DataFrame(found, columns=["correlation", "same_sign"]).mean()
        return pd.DataFrame([{"divisions": len(found), **mean}])

    @cached_property
    def _blocks(self) -> list[Block]:
        return self.evaluation.model.blocks(self.inputs)

    @cached_property
    def _by_atlas(self) -> list[list[Block]]:
        """Each atlas's views of its connections, with the one that the model `explains` first."""
        views = defaultdict(list)
        for block in self._blocks:
            if not block.columns:
                views[block.atlas].append(block)
        plain = self.evaluation.model.explains
        return [sorted(each, key=lambda block: block.kind != plain) for each in views.values()]

    @cached_property
    def _scores(self) -> TrainingScores:
        trains = [fold.train for fold in self.evaluation.folds]
        return TrainingScores.of(trains, self.evaluation.fits, self.design.nuisance)

    def _tested(
        self, views: Sequence[Block], reportable: bool, used: Array | None = None
    ) -> pd.DataFrame:
        """A row for each feature. The user's own few measures need not stand out to be tested."""
        by_view = [self._scores.patterns(block.values).mean(axis=0) for block in views]
        pattern = ActivationPattern.of(np.array(by_view), len(self.inputs))
        target = self.evaluation.target
        candidates = pattern.values != 0
        if views[0].atlas:
            candidates = pattern.stands_out(self.settings.relevance_threshold)
        candidates = candidates if used is None else candidates & used
        tests = corrected_tests(views, pattern, candidates, self.design)
        kinds = np.array([block.kind for block in views], object)
        table = pd.DataFrame({"measure": kinds[pattern.views], "pattern": pattern.values})
        if isinstance(target, SeveralGroups):
            table["pattern_group"] = np.array(target.names, object)[pattern.columns]
        table["discriminant"] = (tests["q"] <= FDR) & reportable
        return table.join([tests, effects(views, pattern, self.inputs, target)])

    def _further_connections(self, views: Sequence[Block]) -> pd.DataFrame:
        table = self._tested(views, self.verdict.explainable)
        return _in_atlas(views[0], views[0].ends(table.index.to_numpy()).join(table))

    def _regions(self, block: Block) -> pd.DataFrame:
        table = self._tested([block], self.verdict.explainable)
        table = pd.DataFrame({"region": block.columns}).join(table)
        return _in_atlas(block, table[~np.isnan(block.values).all(axis=0)])

    def _features(self, block: Block) -> pd.DataFrame:
        table = self._tested([block], self.verdict.shown).drop(columns="measure")
        return pd.DataFrame({"feature": block.columns}).join(table)

    def _shares(self) -> pd.DataFrame:
        """Each block's share in the variance of the first repeat's held-out decisions."""
        parts = explanation.held_out_parts(self.evaluation)
        nuisance = self.design.nuisance
        if parts is None:
            return pd.DataFrame()
        total = parts.sum(axis=1)
        total -= nuisance @ (nuisance.T @ total)
        covariances = np.einsum("sbc,sc->b", parts, total)
        columns = {
            "atlas": [block.atlas and block.atlas.name for block in self._blocks],
            "measure": [block.kind for block in self._blocks],
            "describes": list(map(_describes, self._blocks)),
            "share": covariances / (covariances.sum() or np.nan),
        }
        return pd.DataFrame(columns)


def _describes(block: Block) -> str:
    if not block.atlas:
        return "features"
    return "regions" if block.columns else "connections"


def _in_atlas(block: Block, table: pd.DataFrame) -> pd.DataFrame:
    assert block.atlas is not None
    return pd.DataFrame({"atlas": block.atlas.name}, table.index).join(table)


def _ranked(table: pd.DataFrame) -> pd.DataFrame:
    return table.sort_values("pattern", key=abs, ascending=False, kind="stable", ignore_index=True)
