"""One person under two ids, found from the data alone.

**One scan twice.** Runs with the very same values always match. Any other run is compared with the
few whose lagged covariances are most like its own; those are mostly the scan's own noise, and
survive cropping. The two series are shifted to their best fit, and correlated along each of the
leading spatial components. Their agreement is the median of these correlations, because an artefact
or a task design that people share fills only a few components. It must be 0.7 or more, and far
beyond chance. Short of 0.99 it must also leave under a third of the disagreement with the fourth
most alike run: what many people share is a stimulus. Precomputed correlation matrices are one scan
if they differ by no more than rounding.

**One person scanned twice.** People are compared by the cosine between their centred edges, with
the cohort's strongest modes (site, global signal) cut down to the size of the next. Two to six
people are one if each has the others as nearest neighbours, and is closer to them than to anybody
else by a gap of 3 robust SDs of all cosines. The gap needed grows with the cohort, which holds more
look-alikes. The likeness must be spread over many edges, as that of a diagnosis seldom is; so
with fewer than 15 regions only the series decide. Sets are never chained.

**Many people scanned twice.** Short scans seldom reach that gap, but together they give a cohort
away. Among strangers, the gap after a person's k-th nearest neighbour, times k, is exponential with
one scale for every k (Weissman 1978). If far too many people have a wide gap after one of their
first neighbours, then all mutual nearest neighbours, and all neighbours before a very wide gap, are
look-alikes. Some of those are strangers, so they are kept together but not called one person.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import combinations, product

import numpy as np
from scipy import fft, sparse, stats
from scipy.cluster.hierarchy import DisjointSet
from sklearn.utils.extmath import randomized_svd

from bids_ecgcn.connectivity.series import mean_of_present, standardise
from bids_ecgcn.connectivity.views import unit
from bids_ecgcn.core.data import Array, Edges
from bids_ecgcn.core.pieces import largest, pieces

CHANNELS = 20
SIGNATURE_SIZE = 1500
MOST_LAGS = 32
LAG_STEP = 2
LEAST_LIKENESS = 0.35  # The cosine of signatures; a half of a scan has about 0.6 with the whole
CANDIDATES = 8
CROWD = 4  # The rank of the run that shows what many people share
COMPONENTS = 9
FEWEST_VOLUMES = 10
AGREEMENT = 0.7
NEAR_EXACT = 0.99
CLOSER_THAN_CROWD = 3
BEYOND_CHANCE = 6.5  # In standard errors

MOST_MODES = 20
PEOPLE_PER_MODE = 10
LARGEST_SET = 6
FEWEST_PEOPLE = 6
FEWEST_REGIONS = 15
FEWEST_EDGES = Edges(FEWEST_REGIONS, directed=False).count
GAP = 3.0
GAP_PER_LOG_PEOPLE = 0.85

# The gaps after the near ones are tested, and the others give the scale
NEIGHBOURS = 12
NEAR = 3
# Times that scale
WIDE = 2.0
VERY_WIDE = 3.0
TOO_MANY = 0.05  # The p of the number of wide gaps. Real cosines have short tails, so it errs high.
# About half of all strangers have a mutual nearest neighbour. If far more people do, then so would
# the rest but for noise, and everyone's nearest neighbour is a look-alike.
MOSTLY_PAIRED = 2 / 3

ROUNDING = 0.005  # The root mean square that rounding to two decimals stays under

BLOCK = 1024
TINY = 1e-12


@dataclass(frozen=True, order=True)
class Match:
    """Two subjects, `first` < `second`, who are one person."""

    first: int
    second: int
    same_scan: bool  # Otherwise only their connectivity says so


@dataclass(frozen=True)
class RepeatedPeople:
    matches: list[Match]  # In order
    look_alikes: list[Match]  # Further pairs, closest first. Many are one person, but not all.


def find_repeats(
    runs: Sequence[Sequence[Array]],
    logs: Array,
    people: Array | None = None,
    cohorts: Array | None = None,
    precomputed: bool = False,
) -> RepeatedPeople:
    """Every pair of subjects who share a scan, or are one person scanned twice.

    `runs` has each subject's (volume, region) series, and `logs` the pairs of regions'
    `log_correlation` in their pooled series. Subjects with one number in `people` are known to be
    one, and are not reported. With each subject's number in `cohorts`, look-alikes are sought only
    between the cohorts.
    """
    people = np.arange(len(runs)) if people is None else np.asarray(people)
    owners = np.repeat(np.arange(len(runs)), [len(own) for own in runs])
    scans = _copied_runs([run for own in runs for run in own], people[owners], precomputed)
    copies: set[tuple[int, int]] = set()
    for scan in scans:
        copies.update(combinations(np.unique(owners[scan]).tolist(), 2))
    known = DisjointSet(people.tolist())
    for first, second in copies:
        known.merge(people[first], people[second])
    persons = _members([known[person] for person in people])
    matches = [Match(first, second, True) for first, second in copies]
    alike: list[Match] = []
    if len(persons) >= FEWEST_PEOPLE and logs.shape[1] >= FEWEST_EDGES:
        cosines = similarity(logs, persons)
        firsts = np.array([rows[0] for rows in persons])
        sides = firsts if cohorts is None else cohorts[firsts]
        matches += _of_subjects(_rescanned(cosines, logs, persons), persons)
        alike = _of_subjects(_look_alikes(cosines, sides), persons)
    named = set(matches)
    alike = [match for match in dict.fromkeys(alike) if match not in named]
    matches = [match for match in matches if people[match.first] != people[match.second]]
    return RepeatedPeople(sorted(matches), alike)


def identical(runs: Sequence[Array]) -> list[list[int]]:
    """The sets of runs that hold the very same values, by their positions."""
    return [same for same in _members(_checksums(runs)) if len(same) > 1]


def similarity(logs: Array, persons: list[list[int]]) -> Array:
    """(person, person) cosines of centred edges, with the strongest modes cut down.

    `logs` is (subject, edge), and each of `persons` lists the subjects that are one person.
    """
    products = np.zeros((len(persons), len(persons)), np.float32)
    for edges in _centred_edges(logs, persons):
        products += edges @ edges.T
    _to_cosines(products)
    modes = min(MOST_MODES, len(persons) // PEOPLE_PER_MODE)
    vectors, spectrum, _ = randomized_svd(products, modes + 1, n_iter=7, random_state=0)
    products -= vectors * (spectrum - spectrum[-1]) @ vectors.T
    _to_cosines(products)
    return products


def _of_subjects(pairs: Array, persons: list[list[int]]) -> list[Match]:
    """Every pair of subjects, from (pair, 2) positions in `persons`."""
    matches = []
    for one, other in pairs:
        for subjects in product(persons[one], persons[other]):
            matches.append(Match(min(subjects), max(subjects), False))
    return matches


def _checksums(runs: Sequence[Array]) -> list[bytes]:
    return [hashlib.sha256(run[np.isfinite(run)].data).digest() for run in runs]


def _members(keys: Sequence[object]) -> list[list[int]]:
    """The positions of each distinct key."""
    members = defaultdict(list)
    for position, key in enumerate(keys):
        members[key].append(position)
    return list(members.values())


def _copied_runs(runs: Sequence[Array], people: Array, precomputed: bool) -> list[list[int]]:
    """The sets of runs that are one scan."""
    exact = _members(_checksums(runs))
    distinct = [runs[same[0]] for same in exact]
    if precomputed:
        scans = _copied_matrices(distinct)
    else:
        scans = _copied_series(distinct, [set(people[same]) for same in exact])
    return [np.concat([exact[each] for each in scan]).tolist() for scan in scans]


def _copied_series(runs: Sequence[Array], people: list[set[int]]) -> list[set[int]]:
    """The sets of series that agree as only one scan can. `people` has the owners of each."""
    signatures = np.array([_signature(run) for run in runs])
    nearest, cosines = _most_alike(signatures)

    @cache
    def agreement(one: int, other: int) -> float:
        return _agreement(runs[one], runs[other])

    def crowd(run: int) -> float:
        found = sorted(agreement(*sorted((run, other))) for other in nearest[run].tolist())
        return found[-CROWD] if len(found) >= CROWD else 0

    scans = DisjointSet(range(len(runs)))
    for one, rank in np.argwhere(cosines > LEAST_LIKENESS).tolist():
        other = int(nearest[one, rank])
        if scans.connected(one, other) or len(people[one] | people[other]) == 1:
            continue
        found = agreement(*sorted((one, other)))
        if found < AGREEMENT:
            continue
        if found >= NEAR_EXACT or CLOSER_THAN_CROWD * (1 - found) < 1 - max(
            crowd(one), crowd(other)
        ):
            scans.merge(one, other)
    return scans.subsets()


def _copied_matrices(matrices: Sequence[Array]) -> list[set[int]]:
    """The sets of matrices that differ by rounding. With few regions, two people could too."""
    scans = DisjointSet(range(len(matrices)))
    regions = len(matrices[0])
    if regions < FEWEST_REGIONS or len(matrices) < 2:
        return scans.subsets()
    # A sample of the edges finds the candidates.
    sources, targets = Edges(regions, directed=False).cells
    step = 1 + len(sources) // SIGNATURE_SIZE
    edges = np.array([each[sources[::step], targets[::step]] for each in matrices], np.float32)
    nearest, _ = _most_alike(unit(np.nan_to_num(edges - mean_of_present(edges))))
    for one, others in enumerate(nearest.tolist()):
        for other in others:
            differences = (matrices[one] - matrices[other])[sources, targets]
            known = differences[~np.isnan(differences)]
            if len(known) > len(sources) / 4 and np.mean(known**2) < ROUNDING**2:
                scans.merge(one, other)
    return scans.subsets()


def _signature(run: Array) -> Array:
    """The antisymmetric part of the lagged covariances, which is near zero but for noise."""
    channels = _channels(standardise(run))
    rows, columns = np.triu_indices(channels.shape[1], 1)
    lags = 1 + LAG_STEP * np.arange(min(MOST_LAGS, SIGNATURE_SIZE // max(len(rows), 1)))
    lagged = np.array([channels[lag:].T @ channels[:-lag] for lag in lags])
    return unit((lagged[:, rows, columns] - lagged[:, columns, rows]).ravel())


def _channels(values: Array) -> Array:
    """(volume, channel): a random projection of the regions, whitened, with unit-length volumes."""
    channels = np.where(np.isnan(values), 0, values) @ _mixture(values.shape[1])
    spectrum, vectors = np.linalg.eigh(channels.T @ channels)
    whitening = vectors / np.sqrt(spectrum + 0.1 * spectrum.mean() + TINY) @ vectors.T
    return unit(channels @ whitening).astype(np.float32)


@cache
def _mixture(regions: int) -> Array:
    return np.linalg.qr(np.random.default_rng(0).normal(size=(regions, CHANNELS))).Q


def _most_alike(signatures: Array) -> tuple[Array, Array]:
    """The `_neighbours` of (run, feature) unit vectors, without the whole matrix of cosines."""
    starts = range(0, len(signatures), BLOCK)
    blocks = [
        _neighbours(signatures[at : at + BLOCK] @ signatures.T, CANDIDATES, at) for at in starts
    ]
    nearest, cosines = zip(*blocks, strict=True)
    return np.concat(nearest), np.concat(cosines)


def _neighbours(cosines: Array, count: int, start: int = 0) -> tuple[Array, Array]:
    """(row, rank): who the `count` nearest others are, and their cosines.

    `cosines` holds the rows of a square matrix from `start` on.
    """
    count = min(count, cosines.shape[1] - 1)
    blocks = []
    for at in range(0, len(cosines), BLOCK):
        block = cosines[at : at + BLOCK].copy()
        np.fill_diagonal(block[:, start + at :], -np.inf)
        blocks.append(largest(block, count))
    nearest = np.concat(blocks)
    return nearest, np.take_along_axis(cosines, nearest, axis=1)


def _agreement(one: Array, other: Array) -> float:
    """The median correlation along the leading spatial components; 0 if chance could give it."""
    one, other = _aligned(standardise(one), standardise(other))
    if len(one) < FEWEST_VOLUMES or one.shape[1] < 2:
        return 0
    one = _equalised(one)
    other = _equalised(other)
    count = min(COMPONENTS, one.shape[1], len(one) // 2)
    components = np.linalg.svd(one, full_matrices=False).Vh[:count]
    one = unit(components @ one.T)
    other = unit(components @ other.T)
    found = np.quantile(np.vecdot(one, other), 0.5, method="lower")
    # Bartlett's effective number of volumes, from the autocorrelations at lag 1
    autocorrelation = np.vecdot(one[:, 1:], one[:, :-1]) * np.vecdot(other[:, 1:], other[:, :-1])
    independent = one.shape[1] * np.sum((1 - abs(autocorrelation)) / (1 + abs(autocorrelation)))
    return float(found) if found >= np.tanh(BEYOND_CHANCE / np.sqrt(independent)) else 0


def _equalised(series: Array) -> Array:
    """Unit-length volumes keep a spike, which any shift can line up, from counting for much."""
    volumes = unit(standardise(series))
    return np.nan_to_num(volumes - volumes.mean(axis=0))


def _aligned(one: Array, other: Array) -> tuple[Array, Array]:
    """The volumes and regions that both series hold, at the peak of their cross-correlation."""
    size = fft.next_fast_len(len(one) + len(other), real=True)
    spectra = [fft.rfft(_channels(each), size, axis=0) for each in (one, other)]
    shift = int(fft.irfft(np.vecdot(spectra[1], spectra[0]), size).argmax())
    if shift < len(one):
        one = one[shift:]
    else:  # The transform is circular, so this shift is negative
        other = other[size - shift :]
    one = one[: len(other)]
    other = other[: len(one)]
    both = np.isfinite(one + other)
    cells = np.ix_(both.any(axis=1), both.any(axis=0))
    return one[cells], other[cells]


def _rescanned(cosines: Array, logs: Array, persons: list[list[int]]) -> Array:
    """(pair, 2) of `persons`, each a list of subjects, whose connectivity is that of one brain."""
    close: set[tuple[int, int]] = set()
    for members in _close_sets(cosines):
        close.update(combinations(members, 2))
    pairs = np.array(sorted(close))
    if not len(pairs):
        return pairs
    # A sum of products over its own standard error is large only if many edges add to it.
    total, squares = np.zeros((2, len(pairs)))
    for edges in _centred_edges(logs, persons):
        products = edges[pairs].prod(axis=1)
        total += products.sum(axis=1)
        squares += np.vecdot(products, products)
    return pairs[total > BEYOND_CHANCE * np.sqrt(squares)]


def _look_alikes(cosines: Array, sides: Array) -> Array:
    """(pair, 2) people from different `sides`, closest first; none among strangers.

    A binomial test counts the wide gaps after near neighbours, against Weissman's exponential law.
    """
    nobody = np.empty((0, 2), int)
    ranks = np.arange(1, min(NEIGHBOURS, len(cosines) // 2) + 1)
    if len(ranks) < 2 * NEAR:
        return nobody
    nearest, closeness = _neighbours(cosines, len(ranks) + 1)
    gaps = -np.diff(closeness) * ranks
    gaps = gaps[:, :NEAR] / max(gaps[:, NEAR:].mean(), TINY)
    across = sides[nearest[:, :NEAR]] != sides[:, None]
    tried = np.logical_or.accumulate(across, axis=1)
    # The k + 1 scans of one person all have the wide gap, so they count once.
    sizes = ranks[:NEAR] + 1
    found = ((gaps > WIDE) & tried).sum(axis=0) // sizes
    if stats.binom.sf(found - 1, tried.sum(axis=0) // sizes, np.exp(-WIDE)).min() > TOO_MANY:
        return nobody
    # A neighbour is linked if a very wide gap comes after them, at once or later.
    linked = np.logical_or.accumulate(gaps[:, ::-1] > VERY_WIDE, axis=1)[:, ::-1]
    mutual = nearest[nearest[:, 0], 0] == np.arange(len(cosines))
    linked[:, 0] |= mutual | (mutual.mean() > MOSTLY_PAIRED)
    person, rank = np.nonzero(linked & across)
    order = np.argsort(-closeness[person, rank], stable=True)
    return np.column_stack([person, nearest[person, rank]])[order]


def _centred_edges(logs: Array, persons: list[list[int]]) -> Iterator[Array]:
    """(person, edge) blocks: the edges less the cohort's mean, summed over a person's rows."""
    rows = np.repeat(np.arange(len(persons)), [len(each) for each in persons])
    total = sparse.csr_array((np.ones(len(rows), np.float32), (rows, np.concat(persons))))
    for some in pieces(logs.shape[1], len(logs), max(BLOCK, len(logs) // 2)):
        edges = logs[:, some] - mean_of_present(logs[:, some])
        yield total @ np.where(np.isnan(edges), 0, edges)


def _to_cosines(products: Array) -> None:
    lengths = np.sqrt(np.maximum(products.diagonal(), TINY))
    products /= lengths
    products /= lengths[:, None]


def _close_sets(cosines: Array) -> Iterator[list[int]]:
    """The sets of mutual nearest neighbours that stand apart from everybody else."""
    count = len(cosines)
    sample = np.arange(0, count, 1 + count // BLOCK)
    usual = cosines[np.ix_(sample, sample)][np.triu_indices(len(sample), 1)]
    spread = stats.median_abs_deviation(usual, scale="normal")
    needed = spread * max(GAP, GAP_PER_LOG_PEOPLE * np.log(count))
    nearest, closeness = _neighbours(cosines, LARGEST_SET)
    for size in range(2, min(LARGEST_SET, count // 3) + 1):
        gaps = closeness[:, : size - 1].mean(axis=1) - closeness[:, size - 1]
        sets = np.sort(np.column_stack([np.arange(count), nearest[:, : size - 1]]))
        found, votes = np.unique(sets[gaps > needed], axis=0, return_counts=True)
        yield from found[votes == size].tolist()
