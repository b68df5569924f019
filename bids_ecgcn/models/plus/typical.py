"""What the training subjects were like, so that input unlike them can be flagged."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from bids_ecgcn.connectivity.series import mean_of_present, valid
from bids_ecgcn.core.data import Array
from bids_ecgcn.core.errors import InputError
from bids_ecgcn.models.adjustment import MIN_MEMBERS, Term

SPREADS = 4.0  # SDs from the mean, beyond which a pattern is unusual
# A cohort's mean is more like the training mean than one person is. Below this share of one
# person's likeness, its regions are others.
LEAST_LIKENESS = 0.75
FEWEST_PAIRS = 28  # Fewer correlate with anything by chance
SHORT = 0.8  # Of the shortest training scans


@dataclass(frozen=True, eq=False)
class Typical:
    pattern: Array  # (pair,): the mean connectivity
    similarity: tuple[float, float]  # The usual range of a person's correlation with that pattern
    fewest_volumes: float
    most_missing: float  # Regions

    @classmethod
    def of(cls, series: Sequence[Array], pairs: Array, precomputed: bool = False) -> Self:
        """From the training subjects' series and (subject, pair) connectivity."""
        counts = sum(~np.isnan(own) for own in pairs)
        pattern = mean_of_present(pairs) * (counts >= MIN_MEMBERS)
        alike = likeness(pairs, pattern)
        middle = np.mean(alike)
        reach = SPREADS * np.std(alike)
        volumes, missing = np.array([_extent(each) for each in series]).T
        usual = float(middle - reach), float(middle + reach)
        fewest = 0.0 if precomputed else extremes(volumes)[0]
        return cls(pattern, usual, fewest, float(np.ceil(extremes(missing)[1])))

    def check_order(self, pairs: Array) -> None:
        """Refuse a cohort's (person, pair) connectivity if its mean is unlike that of training."""
        low, high = self.similarity
        usual = (low + high) / 2
        spread = (high - usual) / SPREADS
        if len(pairs) < MIN_MEMBERS or len(self.pattern) < FEWEST_PAIRS or usual < 2 * spread:
            return  # One of the means is too noisy to tell.
        known = np.isfinite(pairs).any(axis=0)
        alike = _similarity(np.where(known, mean_of_present(pairs), np.nan), self.pattern)
        if alike < LEAST_LIKENESS * usual:
            raise InputError(
                f"The mean connectivity of {len(pairs)} of these people correlates {alike:.2f} "
                f"with that of the model's training cohort, where one person reaches {usual:.2f}. "
                "The columns are probably in another order, or of another atlas. Give them in the "
                "order that training had."
            )

    def flags(self, series: Array, pairs: Array) -> dict[str, str]:
        """A sentence under a code for each way in which one person's imaging is unusual."""
        alike = _similarity(pairs, self.pattern)
        low, high = self.similarity
        volumes, missing = _extent(series)
        found = {}
        if not low <= alike <= high:
            found["unusual_connectivity"] = (
                f"The connectivity correlates {alike:.2f} with the training mean; {low:.2f} to "
                f"{min(high, 1):.2f} is usual. Check the registration and the denoising."
            )
        if volumes < SHORT * self.fewest_volumes:
            found["short_scan"] = (
                f"There are {volumes} usable volumes; the shortest training scans had "
                f"{self.fewest_volumes:.0f}."
            )
        if missing > self.most_missing:
            found["missing_regions"] = (
                f"Missing regions: {missing}. The worst training scans lacked "
                f"{self.most_missing:.0f}. Their connections count as average."
            )
        return found


def likeness(pairs: Array, pattern: Array) -> Array:
    """(subject,): how each row of `pairs` correlates with the others', whose mean is `pattern`."""
    others = len(pairs) - 1
    return np.array([_similarity(own, pattern - (own - pattern) / others) for own in pairs])


def extremes(values: Array) -> tuple[float, float]:
    """The means of the few least and of the few greatest values, which are nobody's own."""
    ordered = np.sort(values)
    return float(ordered[:MIN_MEMBERS].mean()), float(ordered[-MIN_MEMBERS:].mean())


def phenotype_flags(terms: Sequence[Term], phenotypes: pd.DataFrame) -> dict[str, str]:
    """The same for one person's phenotypes."""
    unknown = set()
    outside = set()
    found = {}
    for term in terms:
        if np.isnan(term.known(phenotypes)).any():
            unknown.add(term.name)
        elif term.knots and not term.knots[0] <= phenotypes[term.name].iloc[0] <= term.knots[-1]:
            outside.add(f"{term.name} ({term.knots[0]:.3g} to {term.knots[-1]:.3g})")
    if unknown:
        found["unknown_phenotype"] = (
            f"Not given, or with a value that training did not have: {', '.join(sorted(unknown))}. "
            "The training average was used."
        )
    if outside:
        found["phenotype_out_of_range"] = (
            f"Outside the model's range: {', '.join(sorted(outside))}. The nearest end was used."
        )
    return found


def _similarity(pairs: Array, pattern: Array) -> float:
    known = ~np.isnan(pairs)
    one, other = (each[known] - each[known].mean(dtype=float) for each in (pairs, pattern))
    return float(one @ other / (np.linalg.norm(one) * np.linalg.norm(other) or 1))


def _extent(series: Array) -> tuple[int, int]:
    volumes, regions = valid(series)
    return int(volumes.sum()), int((~regions).sum())
