"""What the training subjects were like, so that input unlike them can be flagged."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from bids_ecgcn.connectivity.series import mean_of_present, valid
from bids_ecgcn.core.data import Array, Edges, is_ready_made
from bids_ecgcn.models.plus.scorer import People, Scorer

SPREADS = 4.0  # Robust SDs from the median, beyond which a pattern is unusual
SHORT = 0.8  # Of the shortest training scan
SAME_PERSON = 1e-3  # In coordinates with variance 1


@dataclass(frozen=True, eq=False)
class Typical:
    pattern: Array  # (pair,): the mean log correlation
    similarity: tuple[float, ...]  # The usual range of a person's correlation with that pattern
    fewest_volumes: int
    most_missing: int  # Regions

    @classmethod
    def of(cls, series: Sequence[Array], logs: Array) -> Self:
        """From the training subjects' series and log correlations."""
        pairs = Edges(logs.shape[1], directed=False).vectorize(logs)
        pattern = mean_of_present(pairs)
        # Each is compared with the mean of the others, as a new person would be.
        alike = [_similarity(own, pattern - (own - pattern) / (len(pairs) - 1)) for own in pairs]
        middle = np.median(alike)
        reach = SPREADS * 1.4826 * np.median(np.abs(np.subtract(alike, middle)))
        low, high = np.quantile(alike, [0.005, 0.995])
        usual = float(min(middle - reach, low)), float(max(middle + reach, high))
        volumes, missing = np.array([_extent(each) for each in series]).T
        return cls(pattern, usual, int(volumes.min()), int(missing.max()))

    def flags(self, series: Array, logs: Array) -> dict[str, str]:
        """A sentence under a code for each way in which one person's imaging is unusual."""
        alike = _similarity(Edges(len(logs), directed=False).vectorize(logs), self.pattern)
        (volumes, missing), (low, high), found = _extent(series), self.similarity, {}
        if not low <= alike <= high:
            found["unusual_connectivity"] = (
                f"The connectivity correlates {alike:.2f} with the training mean; {low:.2f} to "
                f"{min(high, 1):.2f} is usual. Check the registration and the denoising."
            )
        if volumes < SHORT * self.fewest_volumes:
            found["short_scan"] = (
                f"There are {volumes} usable volumes; every training subject had at least "
                f"{self.fewest_volumes}."
            )
        if missing > self.most_missing:
            found["missing_regions"] = (
                f"Missing regions: {missing}. No training subject lacked more than "
                f"{self.most_missing}. Their connections count as average."
            )
        return found


def model_flags(scorer: Scorer, person: People, phenotypes: pd.DataFrame) -> dict[str, str]:
    """The same for what the model knows of one person's phenotypes and place in the graph."""
    unknown, outside, found = set(), set(), {}
    for term in scorer.encoder.all_terms:
        if np.isnan(term.known(phenotypes)).any():
            unknown.add(term.name)
        elif term.knots and not term.knots[0] <= phenotypes[term.name].iloc[0] <= term.knots[-1]:
            outside.add(f"{term.name} ({term.knots[0]:g} to {term.knots[-1]:g})")
    if unknown:
        found["unknown_phenotype"] = (
            f"Not given, or with a value that training did not have: {', '.join(sorted(unknown))}. "
            "The training average was used."
        )
    if outside:
        found["phenotype_out_of_range"] = (
            f"Outside the training range: {', '.join(sorted(outside))}. The nearest end was used."
        )
    if scorer.network and person.positions.size:
        distances = np.linalg.norm(scorer.network.graph.positions - person.positions, axis=1)
        if distances.min() < SAME_PERSON:
            found["in_training"] = "The model was trained on this scan, so the score tests nothing."
    return found


def _similarity(pairs: Array, pattern: Array) -> float:
    known = ~np.isnan(pairs)
    one, other = (each[known] - each[known].mean(dtype=float) for each in (pairs, pattern))
    return float(one @ other / (np.linalg.norm(one) * np.linalg.norm(other) or 1))


def _extent(series: Array) -> tuple[int, int]:
    volumes, regions = valid(series)
    return 0 if is_ready_made(series) else int(volumes.sum()), int((~regions).sum())
