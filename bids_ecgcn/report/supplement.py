"""Subgroups, robustness and extreme outcomes in words, for the log, the page and the manuscript."""

from typing import Any

import pandas as pd

from bids_ecgcn.core.errors import listing
from bids_ecgcn.core.target import Target
from bids_ecgcn.report import formats
from bids_ecgcn.report.formats import Estimate, fixed, p_equals


def with_interval(row: Any, chance: float | None = None) -> str:
    """Of a row with a `mean`, a `ci_low` and a `ci_high`, with the decimals that `chance` needs."""
    found = Estimate.of(row.mean, row.ci_low, row.ci_high, chance)
    return found.mean if found.interval == formats.MISSING else f"{found.mean} ({found.interval})"


def gaps(subgroups: pd.DataFrame, kind: type[Target]) -> list[str]:
    """A sentence for each clear gap, the clearest first. Two subgroups have only one."""
    if subgroups.empty:
        return []
    found = []
    for _, rows in subgroups.dropna(subset="p_gap").groupby(["column", "metric"], sort=False):
        tested: list[Any] = list(rows.sort_values("mean").itertuples())
        for row in (each for each in (tested if tested[2:] else tested[:1]) if each.clear_gap):
            rest = f"{fixed(row.others)} in the others"
            if not tested[2:]:
                rest = f"{with_interval(tested[1])} in {_named(tested[1])}"
            sentence = (
                f"The {_title(row.metric, kind)} differs by {formats.variable(row.column)}: it is "
                f"{with_interval(row)} in {_named(row)}, against {rest} "
                f"(corrected {p_equals(row.p_gap)})."
            )
            found.append((row.p_gap, sentence))
    return [sentence for _, sentence in sorted(found)]


def tested_for_gaps(subgroups: pd.DataFrame, kind: type[Target]) -> str:
    """Such as "AUC, sensitivity or specificity". Empty where no subgroups could be compared."""
    metrics = subgroups.dropna(subset="p_gap")["metric"].unique()
    return formats.joined(sorted(_title(each, kind) for each in metrics), "or")


def _title(metric: str, kind: type[Target]) -> str:
    return kind.headline_title if metric == kind.headline else metric


def _named(row: Any) -> str:
    return f"\u201c{row.value}\u201d"


def extremes_in_words(extremes: pd.DataFrame, outcome: str) -> str:
    """Of the rows of extreme_outcomes.tsv. Empty if there are none."""
    if extremes.empty:
        return ""
    names = extremes.filter(["participant_id", "session_id"])
    ids = ["_".join(row.dropna()) for _, row in names.iterrows()]
    values = [
        f"{row.value:g} in {name} (tested as {row.tested_as:g})"
        for name, row in zip(ids, extremes.itertuples(), strict=True)
    ]
    return (
        f"{outcome} has {formats.counted(len(values), 'extreme value')}: {listing(values)}. "
        "The tests of connections take the nearest other value in its place, but the models take "
        "it as it is. If it is a mistake, correct the table; if the outcome is skewed, consider "
        "its logarithm."
    )


def variants_above_chance(variants: pd.DataFrame, kind: type[Target], curve: int) -> str:
    """Of rows of the headline metric. It names those that fall short, and never the best.

    `curve` is the number of the learning curve's rows, which stand in the same table.
    """
    title = kind.headline_title
    short = variants.loc[~(variants["ci_low"] > kind.chance_level), "variant"]
    total = formats.counted(len(variants), "variant")
    said = (
        f"The interval of the {title} lay above chance in {len(variants) - len(short)} of {total}"
    )
    if 0 < len(short) < len(variants):
        said += f", but not in {'this one' if len(short) == 1 else 'these'}: {'; '.join(short)}"
    if curve:
        rows = formats.counted(curve, "row")
        said += f". That count leaves out the learning curve ({rows}), which trains on less data"
    return f"{said}."


def learning(curve: pd.DataFrame, primary: Any, kind: type[Target], units: str) -> str:
    """Whether more people would help, by the step from about half of the training set to all."""
    half = curve.loc[(curve["trained_on"] - primary.trained_on / 2).abs().idxmin()]
    gain = Estimate.of(-half["change"], -half["change_high"], -half["change_low"], 0, 2)
    said = (
        f"Training on {formats.count(primary.trained_on)} {units} in place of "
        f"{formats.count(half['trained_on'])} changed the "
        f"{kind.headline_title} by {formats.signed(-half['change'], gain.digits)} ({gain.interval})"
    )
    if not primary.ci_low > kind.chance_level:
        return (
            f"{said}. With no clear effect at full size, the curve cannot say what size would do."
        )
    if half["change_high"] < 0:
        return f"{said}, so the model was still learning, and a larger sample is likely to help."
    return f"{said}, so a gain from a larger sample is neither shown nor ruled out."
