"""The types that carry data from the files to the models.

A `Scan` is one run, and a `Cohort` is everyone in an analysis. A series is always (volume, region),
in the order of its `Atlas`. `Edges` maps a (source, target) matrix to a vector of features, and a
`Block` holds such a vector for each person.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from bids_ecgcn.core.cache import checksum

Array = NDArray[Any]

THRESHOLD = 0.5  # A score above this predicts a case
NO_OUTPUTS = "no participant outputs"  # The cause of leaving out someone who has no scan
COLUMN = "column"


def take_regions(series: Array, positions: Array, precomputed: bool) -> Array:
    """Some regions of a series or of a precomputed matrix, in that order. -1 is a missing one."""
    if (np.asarray(positions) < 0).any():
        series = np.pad(series, ((0, int(precomputed)), (0, 1)), constant_values=np.nan)
    return series[np.ix_(positions, positions)] if precomputed else series[:, positions]


@dataclass(frozen=True, eq=False)
class Atlas:
    """A parcellation's name and region table: the only source of region order.

    `regions` has a row per region with `index` (its integer label) and a unique `name`. Where they
    are known it also has `network`, `hemisphere` (L or R) and `x`, `y`, `z` (MNI, mm). Where the
    series have other headers than the names, such as numbers, `column` holds those.
    """

    name: str
    regions: pd.DataFrame

    @classmethod
    def of(cls, name: str, regions: Sequence[str]) -> Self:
        """An atlas of which only the regions' names are known."""
        return cls(name, pd.DataFrame({"index": range(1, len(regions) + 1), "name": regions}))

    @property
    def names(self) -> list[str]:
        return self.regions["name"].tolist()

    @property
    def columns(self) -> list[str]:
        """The headers of the series, which no table of names can change."""
        return self.regions[COLUMN if COLUMN in self.regions else "name"].tolist()

    @property
    def distances(self) -> Array:
        """(pair,): how far apart each two regions are, in mm; NaN without coordinates."""
        centres = self.regions.reindex(columns=["x", "y", "z"]).to_numpy(float)
        sources, targets = Edges(len(centres), directed=False).cells
        return np.linalg.norm(centres[sources] - centres[targets], axis=1)

    def in_order(self, columns: Sequence[str]) -> Self | None:
        """The same regions in the order of those headers, or None if they are others."""
        if len(columns) != len(self.regions) or set(columns) != set(self.columns):
            return None
        rows = pd.Index(self.columns).get_indexer(columns)
        return type(self)(self.name, self.regions.iloc[rows].reset_index(drop=True))


@dataclass(frozen=True, eq=False)
class Scan:
    """One denoised run.

    `series` is (volume, region), with a row of NaN for each dropped volume and a column of NaN for
    each missing region. `gaps_known` is false when another tool removed volumes without saying
    which, so that neighbouring rows need not be neighbours in time.
    """

    entities: Mapping[str, str]  # Short BIDS keys in file-name order: sub, ses, task, run, ...
    series: Array
    repetition_time: float | None = None
    mean_fd: float | None = None
    gaps_known: bool = True
    censored_volumes: int | None = None
    degrees_of_freedom: int | None = None
    scanner: str = ""  # The sidecars' description of the scanner, as one text
    preprocessing: str = ""  # Its template and slice timing, as one text
    precomputed: bool = False  # Whether `series` is a (region, region) correlation matrix instead

    @property
    def name(self) -> str:
        return "_".join(f"{key}-{value}" for key, value in self.entities.items())

    @property
    def kept(self) -> Array:
        """Which volumes hold data."""
        return np.any(np.isfinite(self.series), axis=1)


@dataclass(frozen=True)
class Edges:
    """The mapping between a feature vector and the cells of a (source, target) matrix."""

    regions: int
    directed: bool

    @property
    def cells(self) -> tuple[Array, Array]:
        """Each feature's source and target: all off-diagonal cells, or the upper triangle."""
        return _cells(self.regions, self.directed)[:2]

    @property
    def count(self) -> int:
        return self.regions * (self.regions - 1) // (1 if self.directed else 2)

    def vectorize(self, matrices: Array) -> Array:
        """(..., source, target) to (..., feature)."""
        flat = _cells(self.regions, self.directed)[2]
        return matrices.reshape(*matrices.shape[:-2], -1).take(flat, axis=-1)

    def matrices(self, features: Array) -> Array:
        """(..., feature) to (..., source, target), with a zero diagonal."""
        zero = np.zeros((*features.shape[:-1], 1), features.dtype)
        return np.concat([features, zero], axis=-1).take(_places(self), axis=-1)


@lru_cache(maxsize=8)
def _cells(regions: int, directed: bool) -> tuple[Array, Array, Array]:
    """Each edge's source, target, and position in a flattened matrix."""
    used = ~np.eye(regions, dtype=bool) if directed else ~np.tri(regions, dtype=bool)
    sources, targets = (each.copy() for each in np.nonzero(used))
    sources.flags.writeable = targets.flags.writeable = False
    return sources, targets, np.flatnonzero(used)


@lru_cache(maxsize=8)
def _places(edges: Edges) -> Array:
    """(source, target): the feature in each cell, and one beyond the last on the diagonal."""
    sources, targets = edges.cells
    places = np.full((edges.regions, edges.regions), len(sources))
    places[targets, sources] = np.arange(len(sources))
    places[sources, targets] = np.arange(len(sources))
    return places


@dataclass(frozen=True, eq=False)
class Block:
    """A feature matrix: one measure in one atlas, or the user's own columns."""

    kind: str
    values: Array  # (subject, feature), as `empty_table` makes it; NaN where missing
    atlas: Atlas | None = None
    edges: Edges = Edges(0, directed=False)  # The connection of each feature
    columns: tuple[str, ...] = ()  # The features' names, if they are not connections
    of_change: bool = False  # Whether values are changes, so that correlations are Fisher's z

    @classmethod
    def of_measures(cls, measures: pd.DataFrame) -> Self:
        """The user's own measures, from a (subject, measure) table of numbers."""
        names = tuple(map(str, measures.columns))
        return cls("features", measures.to_numpy(np.float32), columns=names)

    def ends(self, features: Array) -> pd.DataFrame:
        """The source and the target of some of the connections."""
        assert self.atlas is not None
        names = np.array(self.atlas.names, object)
        sources, targets = self.edges.cells
        return pd.DataFrame(
            {"source": names[sources[features]], "target": names[targets[features]]}
        )


@dataclass(frozen=True, eq=False)
class AtlasSeries:
    """Everyone's series in one atlas."""

    atlas: Atlas
    # Each row's runs as one (volume, region) array, with a row of NaN between two runs; or the mean
    # of their precomputed matrices
    series: list[Array]
    # If a row is a person's change: the same for the second visit. `series` is then the first.
    later: list[Array] = field(default_factory=list)
    as_given: list[Array] = field(default_factory=list)  # By a Python caller, for their pipeline

    @property
    def every_visit(self) -> list[Array]:
        """Everyone's `series`, and then everyone's `later` one."""
        return [*self.series, *self.later]

    @cached_property
    def checksum(self) -> str:
        return checksum(str(self.atlas.names), *self.every_visit)

    def take(self, rows: Array) -> Self:
        later = [self.later[row] for row in rows] if self.later else []
        given = [self.as_given[row] for row in rows] if self.as_given else []
        return replace(self, series=[self.series[row] for row in rows], later=later, as_given=given)


class Visit(NamedTuple):
    """The participant of a cohort's row, and its session if sessions are analysed separately."""

    participant: str  # As in `sub-01`
    session: str = ""  # The label, without `ses-`

    @property
    def id(self) -> str:
        """The row's name in indices and messages. Nothing parses it."""
        return f"{self.participant}_ses-{self.session}" if self.session else self.participant


def participants_of(ids: Iterable[str], visits: Mapping[str, Visit]) -> pd.Series:
    """The participant of each row, by the row's id. A row that is not in `visits` is a person."""
    participants = {row: visits.get(row, Visit(row)).participant for row in ids}
    return pd.Series(participants, dtype="str", name="participant_id")


class LeftOut(NamedTuple):
    """Why a row is not analysed."""

    cause: str  # The same words for everyone who is left out for it
    reason: str  # With this person's figures

    @classmethod
    def of(cls, reason: str) -> Self:
        return cls(reason, reason)


@dataclass(frozen=True, eq=False)
class FollowUp:
    """An outcome from a later visit, or a number's change from one visit to another."""

    column: str  # As the user's table has it
    title: str  # The outcome's own column, such as "hamd at post"
    visits: tuple[str, ...]
    arms: pd.Series | None  # By person, under the column's name
    lacking: Mapping[str, Sequence[str]]  # By scanned person: the visits without a value
    later_columns: tuple[str, ...] = ()  # Recorded at follow-up, and not at the scan

    def reason(self, person: str) -> str:
        return f"no {self.column} at {' or '.join(self.lacking[person])}"

    def missed(self, left_out: Mapping[str, LeftOut]) -> pd.Series:
        """By person, the visits for lack of which alone they are left out."""
        lost = [person for person in self.lacking if person in left_out]
        lost = [person for person in lost if left_out[person].cause == self.reason(person)]
        return pd.Series(
            {person: " and ".join(self.lacking[person]) for person in lost}, dtype="str"
        )


@dataclass(frozen=True)
class Kinship:
    """The evidence by which a cohort's rows were joined into families."""

    columns: tuple[str, ...] = ()  # The table's columns of family ids
    twins: Mapping[str, list[str]] = field(default_factory=dict)  # By id: ids with a matching scan
    look_alikes_joined: bool = False  # Whether people with very similar scans count as relatives


@dataclass(frozen=True, eq=False)
class Cohort:
    """The people of an analysis and their scans. A row is a person, or one session of a person.

    If it is `of_change`, a row is a person at their first visit, with the second visit's series and
    runs beside the first's.

    Everything with a value for each row is in the order of `ids`. A cohort has no target, but the
    user's table holds the labels, and a session or a task can be the label. So a model is only
    given `for_models()`, which has the first five fields and nothing else.
    """

    atlases: tuple[AtlasSeries, ...]  # Models that take one atlas take the first
    phenotypes: pd.DataFrame  # Indexed by the rows' ids; numbers are floats, missing is NaN
    gaps_known: bool = True
    features: Block | None = None  # The user's own measures
    precomputed: bool = False  # Whether everyone has a correlation matrix in place of a series

    # Each row's runs in the first atlas. To save memory, a row's only run holds the pooled array of
    # `series`, which is centred and rescaled; several runs keep the units that they were read in.
    # So compare no means or amplitudes between rows. If `precomputed`, each run holds a matrix.
    scans: Sequence[Sequence[Scan]] = ()
    # What the scans say of motion and acquisition, as (row, fact)
    recorded: pd.DataFrame = field(default_factory=pd.DataFrame)
    # The user's table by id, and its column of outcomes. Both include those who are left out.
    whole_table: pd.DataFrame = field(default_factory=pd.DataFrame)
    labels: pd.Series | None = None
    visits: Mapping[str, Visit] = field(default_factory=dict)  # By id, of rows that are sessions
    # (row,) integer codes. Rows of one family, as of one person, always share a fold.
    people: Array = field(default_factory=lambda: np.empty(0, int))
    families: Array = field(default_factory=lambda: np.empty(0, int))
    kinship: Kinship = Kinship()
    left_out: Mapping[str, LeftOut] = field(default_factory=dict)  # By id
    # If `of_change`, by id: the sessions that someone would need a usable scan of to be analysed
    missed: Mapping[str, Sequence[str]] = field(default_factory=dict)
    follow_up: FollowUp | None = None  # Under --outcome-session

    @classmethod
    def of(cls, series: list[Array], phenotypes: pd.DataFrame, precomputed: bool = False) -> Self:
        """A cohort for the models, with one atlas whose regions are numbered from 0."""
        atlas = Atlas.of("Custom", [str(region) for region in range(series[0].shape[1])])
        atlases = (AtlasSeries(atlas, series),)
        return cls(atlases, phenotypes, precomputed=precomputed)

    @classmethod
    def from_arrays(
        cls,
        atlases: tuple[AtlasSeries, ...],
        table: pd.DataFrame,
        people: Array,
        precomputed: bool = False,
    ) -> Self:
        """A cohort with one series for each row of `table`. Its phenotypes are not yet read."""
        return cls(
            atlases,
            pd.DataFrame(index=table.index),
            precomputed=precomputed,
            scans=[[Scan({}, each, precomputed=precomputed)] for each in atlases[0].series],
            recorded=pd.DataFrame(index=table.index),
            whole_table=table,
            people=people,
            families=people,
        )

    def for_models(self) -> Self:
        """The same rows, without anything that could hold their labels."""
        return type(self)(
            self.atlases, self.phenotypes, self.gaps_known, self.features, self.precomputed
        )

    def take(self, rows: Array) -> Self:
        """The rows at these positions. No series is copied."""
        atlases = tuple(each.take(rows) for each in self.atlases)
        features = self.features
        if features:
            features = replace(features, values=features.values[rows])
        return replace(
            self,
            atlases=atlases,
            phenotypes=self.phenotypes.iloc[rows],
            features=features,
            scans=[self.scans[row] for row in rows],
            recorded=self.recorded.iloc[rows],
            people=self.people[rows],
            families=self.families[rows],
        )

    def without(self, left_out: Mapping[str, LeftOut]) -> Self:
        """The other rows. Whoever is left out already keeps their reason."""
        added = {row: why for row, why in left_out.items() if row in self.index}
        kept = np.flatnonzero(~self.index.isin(list(added)))
        return replace(self.take(kept), left_out={**self.left_out, **added})

    def __len__(self) -> int:
        return len(self.phenotypes)

    @property
    def of_change(self) -> bool:
        return bool(self.atlases[0].later)

    @property
    def index(self) -> pd.Index:
        return self.phenotypes.index

    @property
    def ids(self) -> list[str]:
        return self.index.tolist()

    @cached_property
    def table(self) -> pd.DataFrame:
        """The user's table, for these rows."""
        return self.whole_table.loc[self.index]

    @property
    def participants(self) -> pd.Series:
        return participants_of(self.index, self.visits)

    @property
    def headcount(self) -> int:
        """The number of people, which is below the number of rows if some have several."""
        return len(np.unique(self.people))

    @property
    def runs(self) -> list[list[Array]]:
        """Each row's series in the first atlas, run by run."""
        return [[scan.series for scan in own] for own in self.scans]

    @property
    def atlas(self) -> Atlas:
        return self.atlases[0].atlas

    @property
    def series(self) -> list[Array]:
        return self.atlases[0].series
