"""Which connections a model used, in two ways.

**Relevance** is the paper's sensitivity analysis (Eq. 6): the size of the gradient of each
subject's score by their own connections, pooled over subjects and folds.

**The activation pattern** (Haufe et al. 2014) is each input's correlation with the scores over a
fit's training subjects, given the covariates. A weight or a gradient also serves to cancel noise,
so it need not mark an effect, and it changes from one sample to the next. Fits on two halves of the
cohort show how well a pattern replicates.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
from scipy import stats

from bids_ecgcn.connectivity.series import mean_of_present
from bids_ecgcn.core.data import Array, Block
from bids_ecgcn.core.pieces import column_pieces
from bids_ecgcn.core.target import Target
from bids_ecgcn.evaluation.cross_validation import Evaluation
from bids_ecgcn.evaluation.edge_model import residualise
from bids_ecgcn.evaluation.folds import Fold
from bids_ecgcn.models.adjustment import MIN_MEMBERS
from bids_ecgcn.models.base import Explanation, Fit, Inputs, Split
from bids_ecgcn.models.selection import stratified_folds
from bids_ecgcn.settings.group import RelevanceSettings

ROUNDING = 1e-5  # Of a length: what is left below it is the rounding of float32
CLEAR_LEAD = 3  # Standard errors of a correlation
FEWEST_TO_HALVE = 20


def explanations(evaluation: Evaluation) -> list[Explanation]:
    return [fit.explanation for fit in evaluation.fits if fit.explanation]


def edge_relevance(
    evaluation: Evaluation, block: Block, settings: RelevanceSettings
) -> pd.DataFrame:
    """A row per edge that any fold used, most relevant first, and indexed by its place in `block`.

    Relevance is pooled over subjects, scaled so that a fold's top edge has 1, and then pooled over
    folds, with zero where a fold did not select the edge. Unscaled, the least confident fold would
    outweigh all others: a saturated softmax has gradients many orders of magnitude smaller.
    `discriminant` follows the paper's rule.
    """
    found = explanations(evaluation)
    folds = len(evaluation.fits)
    norm = settings.relevance_norm
    threshold = settings.relevance_threshold
    exponent = 1 if norm == "l1" else 2
    scaled, unscaled, selected, outstanding, lasso = np.zeros((5, block.values.shape[1]))
    for each in found:
        own = (each.mean_magnitude if norm == "l1" else each.mean_square).astype(float)
        unscaled[each.features] += own / folds
        scaled[each.features] += own / (own.max() or 1) / folds
        selected[each.features] += 1
        outstanding[each.features] += _outstanding(own ** (1 / exponent), threshold)
        lasso[each.features] += np.nan if each.lasso is None else each.lasso
    used = np.flatnonzero(selected)
    relevance = scaled[used] ** (1 / exponent)
    table = block.ends(used).assign(
        relevance=relevance,
        discriminant=_outstanding(relevance, threshold),
        selection_frequency=selected[used] / folds,
        discriminant_frequency=outstanding[used] / folds,
        gradient_size=unscaled[used] ** (1 / exponent),
        lasso_coefficient=lasso[used] / selected[used],
        directed=block.edges.directed,
        **_networks(block, used),
    )
    return table.set_axis(used).sort_values("relevance", ascending=False, kind="stable")


def network_relevance(edges: pd.DataFrame) -> pd.DataFrame:
    """Relevance by pair of networks; unordered pairs for an undirected measure."""
    ends = ["source_network", "target_network"]
    edges = edges.dropna(subset=ends)
    if not edges["directed"].all():
        first, second = np.sort(edges[ends].to_numpy()).T
        edges = edges.assign(source_network=first, target_network=second)
    summed = edges.groupby(ends, as_index=False).agg(
        relevance=("relevance", "sum"),
        mean_relevance=("relevance", "mean"),
        edges=("relevance", "size"),
        discriminant_edges=("discriminant", "sum"),
        mean_pattern=("pattern", "mean"),
    )
    return summed.sort_values("mean_relevance", ascending=False, kind="stable", ignore_index=True)


def subject_relevance(evaluation: Evaluation, block: Block, ids: Sequence[str]) -> pd.DataFrame:
    """Each subject's most relevant edges, from the first repeat's fold that held them out."""
    parts = []
    for fold, each, tested in _first_repeat(evaluation):
        top = each.strongest[tested]
        signed = each.held_out[tested].ravel()
        part = block.ends(top.ravel())
        part.insert(0, "participant_id", np.repeat(np.array(ids, object)[fold.test], top.shape[1]))
        parts.append(part.assign(relevance=np.abs(signed), gradient=signed))
    if not parts:
        return pd.DataFrame()
    return pd.concat(parts).sort_values("participant_id", kind="stable")


def held_out_parts(evaluation: Evaluation) -> Array | None:
    """Everyone's `Explanation.parts`, from the first repeat's fold that held them out."""
    found = explanations(evaluation)[0].parts
    if found is None:
        return None
    parts = np.zeros((len(evaluation.target), *found.shape[1:]))
    for fold, each, tested in _first_repeat(evaluation):
        if each.parts is not None:
            parts[np.sort(fold.test)] = each.parts[tested]
    return parts


@dataclass(frozen=True, eq=False)
class TrainingScores:
    """Some fits' scores of their own training subjects, less what the covariates explain."""

    values: Array  # (fit, column of the target, subject): of length 1, and 0 for everybody else
    trained: Array  # (fit, subject): 1 or 0
    nuisance: Array  # (subject, column), orthonormal

    @classmethod
    def of(cls, trains: Sequence[Array], fits: Sequence[Fit], nuisance: Array) -> Self:
        scores = np.array([fit.scores.reshape(len(nuisance), -1) for fit in fits], float)
        values = np.zeros(scores.mT.shape, np.float32)
        trained = np.zeros((len(fits), len(nuisance)), np.float32)
        for number, train in enumerate(trains):
            own = scores[number, train]
            known = nuisance[train]
            residuals = own - known @ np.linalg.lstsq(known, own, ROUNDING)[0]
            lengths = np.linalg.norm(residuals, axis=0)
            varies = lengths > ROUNDING**2 * np.linalg.norm(own, axis=0)
            values[number][:, train] = (residuals / np.where(varies, lengths, np.inf)).T
            trained[number, train] = 1
        return cls(values, trained, nuisance)

    def patterns(self, values: Array) -> Array:
        """(fit, column of the target, feature), from (subject, feature) values with NaN as mean."""
        columns = column_pieces(values.shape[1], len(values))
        pieces = [self._correlations(values[:, some]) for some in columns]
        return np.concat(pieces, axis=2)

    def _correlations(self, values: Array) -> Array:
        mean = mean_of_present(values)
        nuisance = self.nuisance.astype(np.float32)
        residuals = values - mean
        residuals[np.isnan(residuals)] = 0
        sizes = np.sqrt(np.einsum("nf,nf->f", residuals, residuals) + len(residuals) * mean**2)
        residuals = residualise(nuisance, residuals)
        lengths = np.sqrt(self.trained @ np.square(residuals))
        varies = lengths > ROUNDING * sizes
        products = np.tensordot(self.values, residuals, 1)
        return products / np.where(varies, lengths, np.inf)[:, None]


@dataclass(frozen=True, eq=False)
class ActivationPattern:
    """A value for each feature, which several views may describe."""

    by_column: Array  # (column of the target, feature)
    views: Array  # (feature,): which view it is taken in

    @classmethod
    def of(cls, by_view: Array, subjects: int) -> Self:
        """From (view, column, feature) patterns. The first view gives way only to a clear lead.

        The largest of several noisy values would replicate less than the plain connection does.
        """
        sizes = np.abs(by_view).max(axis=1)
        sizes[0] += CLEAR_LEAD / np.sqrt(subjects)
        views = sizes.argmax(axis=0)
        return cls(by_view[views, :, np.arange(len(views))].T, views)

    @property
    def columns(self) -> Array:
        """Among several groups, the one whose score each feature goes with most."""
        return np.abs(self.by_column).argmax(axis=0)

    @property
    def values(self) -> Array:
        return self.by_column[self.columns, np.arange(len(self.views))]

    def stands_out(self, threshold: float) -> Array:
        """(feature,): whether its size is `threshold` robust SDs (from the MAD) above the median.

        A widespread effect raises neither of those much.
        """
        sizes = np.abs(self.values)
        defined = sizes[sizes > 0]
        if not len(defined):
            return sizes > 0
        spread = stats.median_abs_deviation(defined, scale="normal")
        return sizes > np.median(defined) + threshold * spread

    def agreement(self, other: Self, threshold: float) -> tuple[float, float]:
        """The correlation, and the share of what stands out in either that keeps its sign."""
        kept = []
        for one, two in ((self, other), (other, self)):
            same = two.by_column[one.columns, np.arange(len(one.views))] * one.values > 0
            kept += same[one.stands_out(threshold)].tolist()
        both = np.array([self.by_column.ravel(), other.by_column.ravel()])
        varies = np.ptp(both, axis=1).all()
        correlation = np.corrcoef(both)[0, 1] if varies else np.nan
        return correlation, float(np.mean(kept)) if kept else np.nan


def halves(target: Target, groups: Array, divisions: int, seed: int) -> list[Split]:
    """For split-half replication: pairs of training sets that share no family, if there are enough.

    Nobody is tested, so work without labels may be done on everyone.
    """
    strata = target.strata(2)
    fewest = min(len(np.unique(groups[strata == each])) for each in np.unique(strata))
    if len(np.unique(groups)) < FEWEST_TO_HALVE or fewest < 2:
        return []
    splits = []
    everyone = np.arange(len(target))
    for own_seed in np.random.SeedSequence(seed).generate_state(divisions).tolist():
        side = stratified_folds(target, groups, 2, own_seed)
        pair = [np.flatnonzero(side == each) for each in (0, 1)]
        if all(target[half].learnable for half in pair):
            splits += [Split(half, target[half], own_seed, False, everyone) for half in pair]
    return splits


def _first_repeat(evaluation: Evaluation) -> Iterator[tuple[Fold, Explanation, Array]]:
    """Each fold with its explanation, and which of its held-out subjects it tests."""
    for fold, fit in zip(evaluation.folds, evaluation.fits, strict=True):
        if fold.repeat == 1 and fit.explanation:
            held_out = np.setdiff1d(np.arange(len(evaluation.target)), fold.train)
            yield fold, fit.explanation, np.isin(held_out, fold.test)


def _networks(block: Block, features: Array) -> dict[str, Array]:
    """The network and the index of the regions at both ends of some edges."""
    assert block.atlas is not None
    regions = block.atlas.regions.reindex(columns=["index", "network"])
    columns = {}
    for column in ("network", "index"):
        for end, cells in zip(("source", "target"), block.edges.cells, strict=True):
            columns[f"{end}_{column}"] = regions[column].to_numpy()[cells[features]]
    return columns


def _outstanding(relevance: Array, threshold: float) -> Array:
    """The paper's rule: more than `threshold` SDs above the mean."""
    return relevance > relevance.mean() + threshold * relevance.std()


def activation_pattern(inputs: Inputs, trains: Sequence[Array], fits: Sequence[Fit]) -> Array:
    """(column of the target, pair): how each Pearson connection correlates with a model's scores.

    It is the mean over the fits, each in its own training set. 0 if few people have the pair.
    """
    values = inputs.block("pearson").values
    intercept = np.full((len(inputs), 1), len(inputs) ** -0.5)
    pattern = TrainingScores.of(trains, fits, intercept).patterns(values).mean(axis=0)
    return np.where(np.isfinite(values).sum(axis=0) >= MIN_MEMBERS, pattern, 0)
