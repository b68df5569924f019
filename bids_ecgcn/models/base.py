"""What every model is given and gives back. Held-out labels have no way in."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, Self, TypeVar

import numpy as np

from bids_ecgcn.connectivity.correlation import fisher_z
from bids_ecgcn.connectivity.group_sem import targets_per_task, worth_factoring
from bids_ecgcn.connectivity.measures import MEASURES, Connectomes
from bids_ecgcn.core.cache import FeatureCache, checksum
from bids_ecgcn.core.data import Array, Block, Cohort, Edges
from bids_ecgcn.core.pieces import MAPPED_FROM_MB, MB, empty_table, largest, pieces
from bids_ecgcn.core.target import TARGETS, Target
from bids_ecgcn.parallel.compute import Compute
from bids_ecgcn.settings.group import TrainingSettings
from bids_ecgcn.settings.model import OF_PARTS

if TYPE_CHECKING:
    from bids_ecgcn.models.plus.borrowing import Loan

Result = TypeVar("Result")
EDGES_PER_SUBJECT = 10
CORRELATIONS = ("pearson", "partial")  # Their change is taken in Fisher's z


@dataclass(frozen=True, eq=False)
class Inputs:
    """What a model is given: a cohort without its labels, and the settings of training.

    A copy made by `dataclasses.replace` shares the cache, and so the work that still applies.

    Where a row is a person's change, `by_atlas` has everyone's first visit and then everyone's
    second, so that both share any reference. `by_row` takes the difference.
    """

    cohort: Cohort
    settings: TrainingSettings = field(default_factory=TrainingSettings)
    compute: Compute = field(default_factory=Compute)
    families: Array | None = None  # (subject,): those with one value are never split up
    terms: tuple[str, ...] = ()  # The phenotypes of the paper's population graph
    neighbours_by: tuple[str, ...] = ()  # Those of the default model's
    cache: FeatureCache = field(default_factory=FeatureCache)
    borrowed: tuple["Loan", ...] = ()  # Other cohorts' models, for ecgcn-plus to build on

    def __len__(self) -> int:
        return len(self.cohort)

    @property
    def groups(self) -> Array:
        return np.arange(len(self)) if self.families is None else self.families

    @cached_property
    def checksum(self) -> str:
        """Of the data and the settings: all that a fit depends on, but for its `Split`."""
        return checksum(str(self.settings), self.data_checksum, self.loans_checksum)

    @cached_property
    def data_checksum(self) -> str:
        cohort = self.cohort
        return checksum(
            f"{self.terms} {self.neighbours_by} {cohort.gaps_known} {cohort.precomputed}",
            f"{cohort.phenotypes.dtypes.to_dict()} {cohort.phenotypes.to_csv()}",
            self.groups,
            cohort.features.values if cohort.features else "",
            *(f"{each.checksum} {each.atlas.columns}" for each in cohort.atlases),
        )

    @property
    def loans_checksum(self) -> str:
        return checksum(*(f"{each.checksum} {each.sign}" for each in self.borrowed))

    @property
    def by_atlas(self) -> list[Connectomes]:
        return [
            Connectomes(
                each.every_visit,
                self.settings,
                self.compute,
                self.cohort.precomputed,
                self.cache,
                each.checksum,
            )
            for each in self.cohort.atlases
        ]

    @property
    def connectomes(self) -> Connectomes:
        """Of the first atlas."""
        return self.by_atlas[0]

    def visits_of(self, rows: Array) -> Array:
        """The positions in `connectomes` of some rows' series."""
        return np.concat([rows, rows + len(self)]) if self.cohort.of_change else rows

    def by_row(self, kind: str, values: Array) -> Array:
        """(row, feature) from (visit, feature) values of a measure or view, as `visits_of` orders
        them. A change is the second visit's value less the first's.
        """
        if not self.cohort.of_change:
            return values
        first, second = np.split(values, 2)
        changes = empty_table(*first.shape)
        scaled = fisher_z if kind in CORRELATIONS else np.asarray
        for some in pieces(*first.shape):
            changes[some] = scaled(second[some]) - scaled(first[some])
        return changes

    def block(self, measure: str) -> Block:
        """A measure's edges in the first atlas, over the whole cohort."""
        return self.cache.get(("block", measure, self.checksum), lambda: self._block(measure))

    def block_of(self, measure: str, matrices: Array) -> Block:
        """From (visit, source, target) matrices. The edges of a missing region become NaN."""
        edges = Edges(matrices.shape[1], MEASURES[measure].directed)
        values = empty_table(len(matrices), edges.count)
        present = self.connectomes.present
        for some in pieces(len(matrices), edges.count):
            values[some] = edges.vectorize(matrices[some])
        for subject in np.flatnonzero(~present.all(axis=1)):
            values[subject, edges.vectorize(~np.outer(present[subject], present[subject]))] = np.nan
        return self._by_row(measure, values, edges)

    def _block(self, measure: str) -> Block:
        people = self.connectomes
        of_series = MEASURES[measure].of_series
        if of_series is None or self.cohort.precomputed:
            return self.block_of(measure, MEASURES[measure].matrices(people))
        edges = Edges(len(self.cohort.atlas.names), MEASURES[measure].directed)
        return self._by_row(measure, people.table(of_series, edges), edges)

    def _by_row(self, measure: str, values: Array, edges: Edges) -> Block:
        cohort = self.cohort
        values = self.by_row(measure, values)
        return Block(measure, values, cohort.atlas, edges, of_change=cohort.of_change)


@dataclass(frozen=True)
class Memory:
    """What a model needs, in MB."""

    worker: float  # For each worker, while the model trains
    shared: float = 0  # Once, while it trains
    kept: Mapping[str, float] = field(default_factory=dict)  # Until the end; alike names count once


@dataclass(frozen=True)
class Sizes:
    """The dimensions of an analysis. Its properties are the sizes of typical arrays, in MB."""

    subjects: int
    regions: tuple[int, ...]  # Of each atlas
    volumes: int  # Of the longest series
    series: float  # In MB
    folds: int  # Over all repeats
    permutations: int | None  # As asked for

    @property
    def stack(self) -> float:
        """A float32 (subject, region, region) array of the first atlas."""
        return 4 * self.subjects * self.regions[0] ** 2 / MB

    @property
    def square(self) -> float:
        """A float32 (subject, subject) array."""
        return 4 * self.subjects**2 / MB

    def table(self, directed: bool = False, atlas: int = 0) -> float:
        """Everyone's edges. The system can page out most of a table that is mapped to a file."""
        size = 4 * self.subjects * Edges(self.regions[atlas], directed).count / MB
        return min(size, MAPPED_FROM_MB)

    def solver(self, subjects: int) -> float:
        """One worker's arrays, as it solves some targets of Eq. 1."""
        regions = self.regions[0]
        return 7 * 4 * subjects * min(regions, targets_per_task(subjects, regions)) * regions / MB

    @property
    def group_ec(self) -> Memory:
        """It starts from the series, or from correlations in both precisions."""
        factors = self.stack * self.volumes / self.regions[0]
        given = 2 * factors if worth_factoring(self.volumes, self.regions[0]) else 4 * self.stack
        return Memory(self.solver(self.subjects), given, {"ec": 2 * self.table()})


@dataclass(frozen=True, eq=False)
class Split:
    """One training task."""

    train: Array  # Indices of the training subjects
    target: Target  # Their outcomes, and nobody else's
    seed: int
    explain: bool = True  # False for permutations, which need scores alone
    # Subjects on whom a model may estimate its label-free statistics, such as means and scales,
    # in place of `train`. Several splits share them, and none of those splits tests them.
    basis: Array | None = None

    @property
    def checksum(self) -> str:
        target = self.target
        return checksum(
            f"{type(target).__name__} {target.names} {self.seed} {self.explain}",
            self.train,
            target.values,
            *("" if each is None else each for each in (target.people, self.basis)),
        )

    def held_out(self, subjects: int) -> Array:
        return np.setdiff1d(np.arange(subjects), self.train)


@dataclass(frozen=True, eq=False)
class Explanation:
    """Eq. 6 for one fit: the gradient of a subject's own score by their own connections.

    Each connection is in units of its SD over the training subjects.
    """

    edges: Edges
    features: Array  # Which of the edges' features the model used
    mean_magnitude: Array  # (feature,), over all subjects
    mean_square: Array  # (feature,)
    strongest: Array  # (held-out subject, rank): the features of each one's largest gradients
    held_out: Array  # (held-out subject, rank): those gradients, with their signs
    lasso: Array | None = None  # (feature,): the coefficients that selected them
    # (held-out subject, block, column of the target): what each of `Model.blocks` adds
    parts: Array | None = None

    @classmethod
    def of(
        cls,
        gradients: Iterable[Array],
        edges: Edges,
        features: Array,
        split: Split,
        lasso: Array | None = None,
    ) -> Self:
        """Summarise (subject, feature) gradients, which come for some subjects at a time."""
        magnitude, square = np.zeros((2, len(features)))
        done = 0
        strongest = []
        signed = []
        for some in gradients:
            magnitude += np.abs(some).sum(axis=0)
            square += np.einsum("nf,nf->f", some, some)
            held_out = some[~np.isin(done + np.arange(len(some)), split.train)]
            strongest.append(largest(np.abs(held_out), EDGES_PER_SUBJECT))
            signed.append(np.take_along_axis(held_out, strongest[-1], axis=1))
            done += len(some)
        each = features[np.concat(strongest)], np.concat(signed, dtype=np.float32)
        return cls(edges, features, magnitude / done, square / done, *each, lasso)


@dataclass(frozen=True, eq=False)
class Fit:
    """The outcome of one split."""

    scores: Array  # Everyone's, as the target defines them; only held-out ones are judged
    chosen: Mapping[str, float] = field(default_factory=dict)  # What was settled while training
    notes: tuple[str, ...] = ()  # Anything unusual, as a sentence for the report
    explanation: Explanation | None = None
    losses: Array | None = None  # (epoch,): the training loss of a network
    train_seconds: float = np.nan  # For all epochs, without features and selection
    test_seconds: float = np.nan
    graph: Array | None = None  # `Graph.strongest_edges`


@dataclass(frozen=True, eq=False)
class State:
    """Something fitted, in the form in which it is saved."""

    values: Mapping[str, Any]  # As JSON takes them
    arrays: Mapping[str, Array]

    @classmethod
    def of_several(cls, states: Sequence["State"], key: str) -> Self:
        """Other states as a list under `key`. Their arrays' names begin with `key/<position>/`."""
        arrays = {
            f"{key}/{n}/{name}": array
            for n, state in enumerate(states)
            for name, array in state.arrays.items()
        }
        return cls({key: [state.values for state in states]}, arrays)

    def several(self, key: str) -> list["State"]:
        """The reverse of `of_several`."""
        return [State(own, self.under(f"{key}/{n}/")) for n, own in enumerate(self.values[key])]

    def under(self, prefix: str) -> dict[str, Any]:
        """The arrays whose names begin so, by the rest of their names."""
        names = (name for name in self.arrays if name.startswith(prefix))
        return {name.removeprefix(prefix): self.arrays[name] for name in names}


class Fitted(Protocol):
    """A trained model. It holds no training subject's series."""

    def predict(self, inputs: Inputs) -> Array:
        """Anyone's scores. Each depends on that person's data alone."""


class Model(ABC):
    """A way to learn a target. It needs `fit` and `parts`; `fit_many` can then save time."""

    targets: ClassVar[tuple[type[Target], ...]] = TARGETS  # Those that it can learn
    uses_imaging: ClassVar[bool] = True
    takes_features: ClassVar[bool] = False  # The user's own measures
    adjusts: ClassVar[bool] = True  # For --harmonize and --covariates
    has_fixed_graph_network: ClassVar[bool] = False  # One that the GCN's options do not reach
    reads_series: ClassVar[bool] = False  # In place of features, so that it can take no change
    is_network: ClassVar[bool] = False  # It runs on torch
    permutes_cheaply: ClassVar[bool] = False  # A thousand permutations cost about one more run

    @property
    def explains(self) -> str | None:
        """The measure whose edges its explanations refer to."""
        return None

    @property
    def uses_ec(self) -> bool:
        """If any model does, the cohort's group EC and its directions are written."""
        return self.explains == "ec"

    @property
    def transductive(self) -> bool:
        """Whether held-out subjects' data, without labels, take part in training."""
        return False

    @property
    def lagged(self) -> bool:
        """Whether it needs to know which volumes are neighbours in time."""
        return False

    @property
    @abstractmethod
    def parts(self) -> tuple[str, ...]:
        """The passages of the methods text that describe it."""

    @property
    def methods(self) -> str:
        """Sentences for any part that has no such passage."""
        return ""

    @property
    def options(self) -> list[str]:
        """The settings that it may read. A new one counts for all models, until it is listed."""
        by_part = OF_PARTS | {"ec": ("ec_alpha", "ec_tolerance"), "plus": ("ec_alpha",)}
        by_part["mlp"] = (*by_part["mlp"], "head")
        own = {name for part in self.parts for name in by_part.get(part, ())}
        others = set(chain(*by_part.values())) - own
        return [each.name for each in fields(TrainingSettings) if each.name not in others]

    def checksum(self, inputs: Inputs) -> str:
        """Of all that its fits depend on, but for their `Split`. Another model's options do not."""
        settings = {name: getattr(inputs.settings, name) for name in self.options}
        loans = inputs.loans_checksum if "plus" in self.parts else ""
        return checksum(f"{self} {settings} {inputs.compute.device}", inputs.data_checksum, loans)

    def fit_once(self, inputs: Inputs, split: Split) -> Fitted:
        """`fit`, unless the work folder has its result."""
        key = ("fitted", self.checksum(inputs), split.checksum)
        return inputs.cache.work.get(key, lambda: self.fit(inputs, split))

    def training_scores(self, inputs: Inputs, fitted: Fitted) -> Array:
        """The scores of the `inputs` that it was just fitted on."""
        return fitted.predict(inputs)

    def blocks(self, inputs: Inputs) -> list[Block]:
        """What its explanations refer to, over the whole cohort."""
        own = inputs.cohort.features if self.takes_features else None
        return [*([inputs.block(self.explains)] if self.explains else []), *([own] if own else [])]

    def memory(self, sizes: Sizes, inputs: Inputs) -> Memory:
        return Memory(2 * sizes.series)

    @abstractmethod
    def fit(self, inputs: Inputs, split: Split) -> Fitted:
        """Train on the split's subjects. A transductive model has only `fit_many`."""

    def fit_many(self, inputs: Inputs, splits: Sequence[Split]) -> list[Fit]:
        """Train once per split, and score everyone. No split may affect another's outcome."""
        return [Fit(self.fit(inputs, split).predict(inputs)) for split in splits]

    def held_out_scores(self, inputs: Inputs, splits: Sequence[Split]) -> list[Array]:
        """For a permutation test: many splits of few training sets, which need no explanation.

        Scores of a single column need not be calibrated, as that changes no AUC and no r.
        """
        pairs = zip(self.fit_many(inputs, splits), splits, strict=True)
        return [np.delete(fit.scores, split.train, axis=0) for fit, split in pairs]


def map_training_sets(
    inputs: Inputs,
    splits: Sequence[Split],
    work: Callable[[Sequence[Split]], list[Result]],
    description: str,
    divisible: bool = True,
) -> list[Result]:
    """A result per split. Splits that differ only in labels go to one call, to share its work.

    If those are `divisible`, a cluster gets them in several calls.
    """
    alike = defaultdict(list)
    for position, split in enumerate(splits):
        alike[split.train.tobytes()].append(position)
    groups = list(alike.values())
    groups = inputs.compute.divided(groups) if divisible else groups
    tasks = [[splits[position] for position in group] for group in groups]
    results = inputs.compute.map(work, tasks, description, portable=True)
    placed = dict(zip(chain(*groups), chain(*results), strict=True))
    return [placed[position] for position in range(len(splits))]
