"""ecgcn-plus as a classifier: everything is fitted on the training subjects of each split."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import eigh
from scipy.sparse.linalg import eigsh

from bids_ecgcn.core.data import Array
from bids_ecgcn.core.target import TwoGroups
from bids_ecgcn.models.adjustment import Adjustment
from bids_ecgcn.models.base import Explanation, Fit, Memory, Model, Sizes, Split, map_training_sets
from bids_ecgcn.models.inputs import Inputs
from bids_ecgcn.models.plus.network import Graph, Network
from bids_ecgcn.models.plus.ridge import MANY_SUBJECTS, RidgeAverage
from bids_ecgcn.models.plus.scorer import Encoder, Scorer
from bids_ecgcn.models.plus.views import Views
from bids_ecgcn.models.terms import fit_terms

COORDINATES = 8
KNOTS = 4
TINY = 1e-6


@dataclass(frozen=True)
class Plus(Model):
    """Turning `graph` or `ec` off gives the ablations."""

    graph: bool = True
    ec: bool = True
    has_fixed_graph_network = True
    targets = (TwoGroups,)

    @property
    def explains(self) -> str:
        return "ec" if self.ec else "pearson"

    @property
    def parts(self) -> tuple[str, ...]:
        return ("ecgcn-plus" + ("" if self.graph else "-nograph") + ("" if self.ec else "-noec"),)

    def memory(self, sizes: Sizes, inputs: Inputs) -> Memory:
        worker = max(7 * sizes.stack + 3 * sizes.square, 3.5 * sizes.stack + 6 * sizes.square)
        return Memory(worker, kept=sizes.repeats * sizes.stack)

    def fit_many(self, inputs: Inputs, splits: Sequence[Split]) -> list[Fit]:
        logs = inputs.connectomes.windowed

        def fit_all(splits: Sequence[Split]) -> list[Fit]:
            shared = TrainingSet(self, inputs, logs, splits[0].train)
            return [shared.outcome(split) for split in splits]

        return map_training_sets(inputs, splits, fit_all, "Fitting ecgcn-plus")

    def fit(self, inputs: Inputs, split: Split) -> Scorer:
        logs = inputs.connectomes.windowed
        return inputs.compute.map(
            lambda split: TrainingSet(self, inputs, logs, split.train).train(split)[0], [split]
        )[0]


class TrainingSet:
    """The work that needs no labels, which all permutations of them share."""

    def __init__(self, model: Plus, inputs: Inputs, logs: Array, train: Array) -> None:
        phenotypes, settings = inputs.cohort.phenotypes, inputs.settings
        views = Views.fit(logs[train], settings.ec_alpha if model.ec else None)
        values, known = views(logs), phenotypes.iloc[train]
        features = values[train]
        adjustment = Adjustment.fit(features, known, settings)
        features = adjustment(features, known)
        features[np.isnan(features)] = 0
        spreads, kernels = _standardise(features, views.blocks)
        deviations = np.sqrt(np.einsum("nf,nf->f", features, features) / len(train))
        axes = _principal_axes(features, kernels, views.blocks, COORDINATES * model.graph)
        terms = fit_terms(known, inputs.terms if model.graph else (), KNOTS)
        self.encoder = Encoder(views, adjustment, spreads, deviations, axes, terms)
        self.everyone = self.encoder(values, phenotypes)
        del values, features  # Factorising the kernels needs their room

        self.memberships = self.everyone.memberships[train]
        agreement = self.memberships @ self.memberships.T
        self.scale = agreement.diagonal().mean()
        agreement /= self.scale
        for kernel in kernels:
            kernel *= agreement
        del agreement
        self.ridge = RidgeAverage(kernels, inputs.groups[train])
        del kernels, kernel
        self.features, self.graph = self.everyone.features[train], None
        if model.graph:
            self.graph = Graph(self.everyone.positions[train], self.memberships)
            self.weights = self.graph.weights(self.graph.positions, self.memberships, own=True)

    def train(self, split: Split) -> tuple[Scorer, dict[str, float]]:
        """The model, and what it settled on."""
        average = self.ridge.fit(split.target.values)
        link = split.target.calibrate(average.decisions[:, None])
        slope, intercept = link.slope, link.intercept[0]
        maps = []
        for duals, block in zip(average.duals, self.encoder.views.blocks, strict=True):
            factor = slope / self.scale / (block.stop - block.start)
            loadings = (factor * duals * self.memberships.T).astype(np.float32)
            maps.append(loadings @ self.features[:, block])
        network = None
        if self.graph:
            logits = slope * average.decisions + intercept
            network = Network.fit(self.graph, self.weights, logits, split.target.values, split.seed)
            size = np.linalg.norm(network.layers.first @ network.layers.head)
            average.chosen["gcn_correction"] = round(float(size), 4)
        intercept = float(intercept - slope * average.offset)
        return Scorer(self.encoder, np.hstack(maps), intercept, network), average.chosen

    def outcome(self, split: Split) -> Fit:
        start = time.perf_counter()
        scorer, chosen = self.train(split)
        trained = time.perf_counter()
        scores = scorer.scores(self.everyone)
        tested = time.perf_counter() - trained
        fit = Fit(scores, chosen, train_seconds=trained - start, test_seconds=tested)
        if not split.explain:
            return fit
        gradients = scorer.explain(self.everyone)[1]
        features = np.arange(gradients.shape[1])
        explanation = Explanation.of(gradients, self.encoder.views.edges, features, split)
        return replace(fit, explanation=explanation)


def _standardise(features: Array, blocks: Sequence[slice]) -> tuple[Array, list[Array]]:
    """Divide each view by its spread, in place. Returns the spreads, and each view's kernel.

    One factor serves a whole view: z-scoring each edge would blow up those that hold only noise.
    """
    spreads, kernels = np.empty(features.shape[1], np.float32), []
    for block in blocks:
        view = features[:, block]
        kernel = view @ view.T / view.shape[1]
        variance = float(kernel.diagonal().mean(dtype=float))
        variance = variance if variance > TINY**2 else 1.0
        spreads[block] = np.sqrt(variance)
        kernels.append(kernel / variance)
    features /= spreads
    return spreads, kernels


def _principal_axes(
    features: Array, kernels: Sequence[Array], blocks: Sequence[slice], most: int
) -> Array:
    """(feature, coordinate) directions along which the training subjects have variance 1."""
    subjects = len(features)
    if not most:
        return np.zeros((features.shape[1], 0), np.float32)
    total = np.sum(kernels, axis=0, dtype=float)
    if subjects > MANY_SUBJECTS:
        values, vectors = eigsh(total, most, v0=np.cos(np.arange(subjects)), tol=TINY)
    else:
        values, vectors = eigh(total, subset_by_index=[max(subjects - most, 0), subjects - 1])
    real = values > 1e-4 * subjects
    duals = (vectors[:, real] / values[real] * np.sqrt(subjects)).astype(np.float32)
    return np.vstack([features[:, b].T @ duals / (b.stop - b.start) for b in blocks])
