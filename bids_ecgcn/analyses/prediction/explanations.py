"""What each model used: its pattern and its gradients, as tables."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from bids_ecgcn.analyses.edges.design import Design
from bids_ecgcn.analyses.prediction.discriminants import corrected_tests, effects
from bids_ecgcn.core.data import Array, Block
from bids_ecgcn.core.target import SeveralGroups
from bids_ecgcn.evaluation import sensitivity
from bids_ecgcn.evaluation.cross_validation import Evaluation
from bids_ecgcn.evaluation.direction import FDR
from bids_ecgcn.evaluation.pattern import Pattern, Scores, halves
from bids_ecgcn.evaluation.verdict import Verdict
from bids_ecgcn.models.inputs import Inputs
from bids_ecgcn.settings.group import RelevanceSettings

MOST_DIVISIONS = 5  # Into halves. There is one for each repeat of the cross-validation.


@dataclass(frozen=True, eq=False)
class Explainer:
    """Of one model that has gradients."""

    evaluation: Evaluation
    verdict: Verdict
    inputs: Inputs
    design: Design
    settings: RelevanceSettings

    def tables(self, seed: int) -> dict[str, pd.DataFrame]:
        """By the name of their file."""
        edges, ids = self.connections(), self.inputs.cohort.ids
        first, *further = self._by_atlas
        tables = {
            "relevance": edges,
            "relevance_subjects": sensitivity.subject_relevance(self.evaluation, first[0], ids),
            "relevance_agreement": self.agreement(seed),
            "relevance_shares": self._shares(),
        }
        if edges["source_network"].notna().any():
            tables["relevance_networks"] = sensitivity.network_relevance(edges)
        others = {
            "relevance_atlases": list(map(self._further_connections, further)),
            "relevance_regions": [self._regions(b) for b in self._blocks if b.atlas and b.columns],
            "relevance_features": [self._features(b) for b in self._blocks if not b.atlas],
        }
        return tables | {name: _ranked(pd.concat(each)) for name, each in others.items() if each}

    def connections(self) -> pd.DataFrame:
        """A row for each connection of the first atlas that a fold used."""
        views = self._by_atlas[0]
        gradients = sensitivity.edge_relevance(self.evaluation, views[0], self.settings)
        used = np.isin(np.arange(views[0].values.shape[1]), gradients.index)
        tested = self._tested(views, self.verdict.explainable, used)
        if self.settings.discriminant_rule == "paper":
            return gradients.join(tested.drop(columns="discriminant")).reset_index(drop=True)
        table = gradients.assign(discriminant=tested.pop("discriminant")).join(tested)
        return _ranked(table)

    def agreement(self, seed: int) -> pd.DataFrame:
        """Train on each half of the cohort alone, and compare the first atlas's patterns."""
        evaluation, inputs = self.evaluation, self.inputs
        divisions = min(evaluation.folds[-1].repeat, MOST_DIVISIONS)
        splits = halves(evaluation.target, inputs.groups, divisions, seed)
        if not splits:
            return pd.DataFrame()
        fits = evaluation.model.fit_many(inputs, splits)
        scores = Scores.of([split.train for split in splits], fits, self.design.nuisance)
        by_half = np.stack([scores.patterns(block.values) for block in self._by_atlas[0]], axis=1)
        patterns = [Pattern.of(each, len(inputs) // 2) for each in by_half]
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
    def _scores(self) -> Scores:
        trains = [fold.train for fold in self.evaluation.folds]
        return Scores.of(trains, self.evaluation.fits, self.design.nuisance)

    def _tested(
        self, views: Sequence[Block], reportable: bool, used: Array | None = None
    ) -> pd.DataFrame:
        """A row for each feature. The user's own few measures need not stand out to be tested."""
        by_view = [self._scores.patterns(block.values).mean(axis=0) for block in views]
        pattern, target = Pattern.of(np.array(by_view), len(self.inputs)), self.evaluation.target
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
        parts, nuisance = sensitivity.held_out_parts(self.evaluation), self.design.nuisance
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
