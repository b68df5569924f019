"""The primary model's permutation test in words, for the answer, its figure and the manuscript."""

from typing import NamedTuple, Self

import pandas as pd

from bids_ecgcn.report import formats
from bids_ecgcn.report.results import Results


class Permuted(NamedTuple):
    sentence: str
    median: float  # Of the headline metric in the reruns

    @classmethod
    def of(cls, results: Results) -> Self | None:
        primary = results.models[0]
        null = results.optional("permutations", primary)
        p = results.table("verdicts", primary)["p_permutation"].iloc[0]
        if null.empty or pd.isna(p):
            return None
        reruns = null.loc[null["permutation"] > 0, results.kind.headline]
        as_good = round(p * (len(reruns) + 1)) - 1  # p also counts the true labels
        within = f" within each {results.permuted_within}" if results.permuted_within else ""
        shuffled = results.resolved["LabelColumn"] if results.numeric else "the labels"
        sentence = (
            f"With {shuffled} shuffled{within}, "
            f"{formats.count(as_good) if as_good else 'none'} of "
            f"{formats.counted(len(reruns), 'rerun')} did as well "
            f"(permutation {formats.p_equals(p)})."
        )
        return cls(sentence, reruns.median())
