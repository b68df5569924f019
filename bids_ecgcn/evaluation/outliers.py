"""Which runs stand out from their cohort, by their data alone.

A figure is flagged if it lies `SPREADS` robust SDs on the bad side of the cohort's median, and also
far enough from it to matter. The second condition keeps a very even cohort from flagging trifles.
Each region is held to the same rule, against the same region in the other runs. Copies are found
by `copies.py`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import permutations

import numpy as np
import pandas as pd
from scipy.stats import norm

from bids_ecgcn.connectivity.correlation import pearson
from bids_ecgcn.connectivity.measures import Connectomes
from bids_ecgcn.connectivity.series import mean_of_present, standardise
from bids_ecgcn.connectivity.views import unit
from bids_ecgcn.core import formats
from bids_ecgcn.core.data import Array, Scan
from bids_ecgcn.core.errors import listing
from bids_ecgcn.evaluation.copies import find_repeats, identical
from bids_ecgcn.models.plus.typical import FEWEST_PAIRS, SPREADS, likeness
from bids_ecgcn.parallel.compute import Compute
from bids_ecgcn.signal.figures import FIGURES
from bids_ecgcn.signal.quality import signal_measures, spike_share

FEWEST_RUNS = 10  # With fewer, the cohort's spread is not known
OFTEN = (
    0.05  # A region that fails in a larger share of the runs is the study's problem, not a run's
)
PROTOCOL = 5  # A length that so many runs share was planned
CERTAIN = 2.0  # The deviation of a fault that has no degrees
# A region is dead if it is this far under its usual value
FAINT = np.log(10)  # In log amplitude
NOISY = 0.5  # In autocorrelation
ISOLATED = np.log(2.5)  # In the log of its strongest correlation
CONNECTED = 0.5  # Where that correlation is usually lower, chance can make it seem lost
# A region is fragile if over this share of the runs have it this far under its usual log amplitude
SEVERAL = 0.01
FADING = np.log(3)


@dataclass(frozen=True)
class Flag:
    run: int
    word: str
    reason: str
    deviation: float = CERTAIN


@dataclass(frozen=True, eq=False)
class RunFigures:
    """What one run says of itself."""

    figures: dict[str, float]
    # Each is (region,), and NaN where the region is missing
    amplitude: Array  # Log SD, less the median region's
    smoothness: Array  # Autocorrelation at lag 1, less the median region's
    closest: Array  # The size of its strongest correlation

    @classmethod
    def of(
        cls, scan: Scan, raw: Array | None = None, displacement: Array | None = None
    ) -> "RunFigures":
        """`raw` is the (volume, region) series before denoising, in which spikes are sharper."""
        matrix = np.array(scan.series if scan.precomputed else pearson(scan.series), float)
        np.fill_diagonal(matrix, np.nan)
        closest = np.fmax.reduce(np.abs(matrix), axis=1)
        figures = {
            "mean_correlation": float(np.nanmean(matrix)),
            "missing_regions": float(np.isnan(closest).sum()),
        }
        if scan.precomputed:
            unknown = np.full(len(closest), np.nan)
            return cls(figures, unknown, unknown, closest)
        scores = standardise(scan.series)
        kept: Array = np.any(np.isfinite(scores), axis=1)
        figures["volumes"] = float(kept.sum())
        figures["spikes"] = spike_share(scan.series if raw is None else raw, kept)
        if displacement is not None and len(displacement) == len(kept):
            figures["dvars_fd"] = signal_measures(scan.series, kept, displacement)["with_motion"]
        spread = scan.series[kept].std(axis=0, dtype=float)
        amplitude = np.log(np.where(np.isnan(closest), np.nan, spread))
        smoothness = (scores[kept][1:] * scores[kept][:-1]).mean(axis=0)
        amplitude -= np.nanmedian(amplitude)
        smoothness -= np.nanmedian(smoothness)
        return cls(figures, amplitude, smoothness, closest)


def alignment(slices: Sequence[Array | None]) -> Array:
    """(run,): how each run's (pixel,) slices correlate with the median run's; NaN without any."""
    having = [run for run, own in enumerate(slices) if own is not None]
    result = np.full(len(slices), np.nan)
    if len(having) > 2:
        pixels = np.array([slices[run] for run in having])
        usual = np.median(pixels, axis=0)
        usual = unit(usual - usual.mean())
        result[having] = [unit(own - own.mean()) @ usual for own in pixels]
    return result


def judge(
    scans: Sequence[Scan],
    measured: Sequence[RunFigures],
    given: pd.DataFrame,
    regions: Sequence[str],
    compute: Compute,
) -> pd.DataFrame:
    """A row for each scan, with its `FIGURES`, `deviation`, `flags` and `reason`.

    `given` has the figures that come from elsewhere than the series, such as `mean_fd`.
    """
    series = [scan.series for scan in scans]
    logs = Connectomes(series, compute=compute, precomputed=scans[0].precomputed).log_correlations()
    table = pd.DataFrame([each.figures for each in measured]).combine_first(given)
    table = table.reindex(columns=list(FIGURES)).astype(float)
    if len(scans) > 2 and logs.shape[1] >= FEWEST_PAIRS:
        table["likeness"] = likeness(logs, mean_of_present(logs))
    degrees = list(_figure_flags(table))
    flags = [each for each in degrees if each.deviation > 1]
    flags += _short_runs(scans, table["volumes"])
    flags += _dead_regions(measured, regions)
    flags += _copies(scans, logs)
    deviation = np.zeros(len(scans))
    for each in (*degrees, *flags):
        deviation[each.run] = max(deviation[each.run], each.deviation)
    found = pd.DataFrame(flags, columns=["run", "word", "reason", "deviation"])
    by_run = found.sort_values("deviation", ascending=False, kind="stable").groupby("run")
    return table.assign(
        deviation=deviation,
        flags=by_run["word"].agg(lambda words: " ".join(dict.fromkeys(words))),
        reason=by_run["reason"].agg(" ".join),
    )


def deviations(values: pd.DataFrame, matters: float, skewed: bool = False) -> pd.DataFrame:
    """How far each value lies above its column's median, where 1 is the limit for a flag."""
    values = values.loc[:, values.count() >= FEWEST_RUNS]
    scaled = values.clip(lower=1e-3).apply(np.log) if skewed else values
    excess = scaled - scaled.median()
    # What a fifth of the runs share is a site or a group, and widens the spread on that side.
    shoulder = excess.quantile(0.8, interpolation="lower") / norm.ppf(0.8)
    spread = (excess.abs().median() / norm.ppf(0.75)).clip(lower=shoulder)
    in_spreads = excess / (SPREADS * spread.clip(lower=1e-12))
    return in_spreads.clip(upper=(values - values.median()) / matters).where(values.notna())


def _figure_flags(table: pd.DataFrame) -> Iterator[Flag]:
    """One for each known figure of each run, however small its deviation."""
    for name, figure in FIGURES.items():
        if not figure.flag:
            continue
        found = deviations(figure.bad_side * table[[name]], figure.matters, figure.skewed)
        usual = figure.written(table[name].dropna().median()) if name in found else ""
        for run, deviation in found.get(name, pd.Series()).dropna().items():
            value = figure.written(table.at[run, name])
            reason = f"{figure.title} is {value}, where {usual} is usual. {figure.advice}"
            yield Flag(run, figure.flag, reason.strip(), deviation)


def _short_runs(scans: Sequence[Scan], kept: pd.Series) -> Iterator[Flag]:
    """Runs of under half of the usual length, unless several were acquired so."""
    lengths = pd.Series([len(scan.series) for scan in scans])
    planned = lengths.map(lengths.value_counts()) >= PROTOCOL
    usual = lengths.median()
    if len(scans) >= FEWEST_RUNS:
        for run in lengths.index[(lengths < usual / 2) & ~planned & kept.notna()]:
            yield Flag(run, "short", f"It has {lengths[run]} volumes, where {usual:.0f} is usual.")


def fragile_regions(measured: Sequence[RunFigures], share: float = SEVERAL) -> Array:
    """(region,): where the signal fades in over that share of runs, as at the field's edge."""
    amplitude = pd.DataFrame(np.array([each.amplitude for each in measured]))
    missing = np.isnan([each.closest for each in measured])
    fading = missing | (amplitude < amplitude.median() - FADING).to_numpy()
    return fading.sum(axis=0) > max(2, share * len(measured))


def _dead_regions(measured: Sequence[RunFigures], regions: Sequence[str]) -> Iterator[Flag]:
    """Regions that are missing, faint or mere noise in one run, and sound in nearly all others."""
    if len(measured) < FEWEST_RUNS:
        return
    closest = np.array([each.closest for each in measured])
    amplitude = np.array([each.amplitude for each in measured])
    smoothness = np.array([each.smoothness for each in measured])
    connected = pd.DataFrame(closest).median().to_numpy() > CONNECTED
    isolated = _far_under(np.log(closest.clip(min=1e-6)), ISOLATED) & connected
    sound = ~fragile_regions(measured)
    faults = {
        "No signal in": np.isnan(closest) & ~fragile_regions(measured, OFTEN),
        "Under a tenth of the usual signal in": _far_under(amplitude, FAINT) & sound,
        "Only noise in": _far_under(smoothness, NOISY),
        "No correlation with other regions in": isolated & sound,
    }
    names = np.array([formats.region(name) for name in regions], object)
    told = np.zeros(closest.shape, bool)
    for text, found in faults.items():
        rare = found.sum(axis=0) <= max(2, OFTEN * len(measured))
        dead = found & rare & ~told
        told |= dead
        for run in np.flatnonzero(dead.any(axis=1)).tolist():
            reason = f"{text} {listing(names[dead[run]], 3)}."
            yield Flag(run, "dead_region", reason, CERTAIN + told[run].mean())


def _far_under(values: Array, matters: float) -> Array:
    """(run, region): which values are beyond the limit, below their region's median."""
    found = deviations(pd.DataFrame(-values), matters)
    return found.reindex(columns=range(values.shape[1])).to_numpy() > 1


def _copies(scans: Sequence[Scan], logs: Array) -> Iterator[Flag]:
    """Both runs of a copied scan, and of a person under two ids."""
    series = [scan.series for scan in scans]
    people = pd.factorize(np.array([scan.entities["sub"] for scan in scans]))[0]
    pairs = {pair: True for same in identical(series) for pair in permutations(same, 2)}
    if len(scans) > 1:
        repeats = find_repeats(
            [[each] for each in series], logs, people, None, scans[0].precomputed
        )
        copied = {(people[m.first], people[m.second]) for m in repeats.matches if m.same_scan}
        for match in repeats.matches:
            if match.same_scan or (people[match.first], people[match.second]) not in copied:
                pairs[match.first, match.second] = match.same_scan
                pairs[match.second, match.first] = match.same_scan
    others: dict[tuple[int, bool], list[str]] = {}
    for (run, other), same_scan in sorted(pairs.items()):
        others.setdefault((run, same_scan), []).append(scans[other].name)
    for (run, same_scan), names in others.items():
        if same_scan:
            yield Flag(run, "copy", f"It is the same scan as {listing(names, 3)}.")
        else:
            yield Flag(run, "same_person", f"It looks like the person of {listing(names, 3)}.")
