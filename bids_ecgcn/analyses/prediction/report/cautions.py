"""What could make the answer mislead, and the verdict does not already allow for."""

from collections.abc import Iterator

import pandas as pd
from scipy import stats

from bids_ecgcn.report import formats
from bids_ecgcn.report.formats import SIGNIFICANT, fixed, p_equals
from bids_ecgcn.report.results import Results, row_ids

PLAINLY_LEFT = 0.05  # The share of connections that must go with motion


def motion_left(results: Results) -> float | None:
    """The share of connections that correlate with motion at an FDR of 5%, if it is large."""
    edges = results.optional("motion")
    if not len(edges) or not len(edges := edges[edges["r"].notna() & (edges["n"] > 3)]):
        return None
    shape = edges["n"] / 2 - 1  # Of the distribution of r among unrelated values
    p = 2 * stats.beta.sf((1 + edges["r"].abs()) / 2, shape, shape)
    share = float((stats.false_discovery_control(p.clip(0, 1)) < SIGNIFICANT).mean())
    return share if share >= PLAINLY_LEFT else None


def cautions(results: Results) -> Iterator[str]:
    """The gravest first."""
    primary, people, units = results.models[0], results.included, results.units
    if not (ec := results.resolved.get("GroupEC", {})).get("Converged", True):
        yield (
            f"Group effective connectivity did not converge: its duality gap is "
            f"{ec['DualityGap']:g}, above {results.settings['ec_tolerance']:g}."
        )
    yield from _other_differences(results)
    verdicts = results.table("verdicts")
    if len(below := verdicts.loc[verdicts["ci_high"] < results.kind.chance_level, "model"]):
        yield (
            f"{formats.joined(below)} scored below chance. That can happen to a model with nothing "
            f"to learn: holding {units} out tips the training set the other way."
        )
    folds = results.table("folds", primary)
    yield from _uneven_folds(results, folds)
    for note, times in folds["notes"].value_counts().head(3).items():
        yield f"In {times} of {len(folds)} folds of {primary}: {note}"
    adapted = results.settings.get("adapt_to_site")  # The answer has a note of its own for that
    if results.resolved["Models"][primary] == "transductive" and not adapted:
        yield (
            f"{primary} is transductive: held-out people's data, without their outcomes, took part "
            "in training. Its score does not show how it would do on a new person alone."
        )
    if "site" in people and people["site"].nunique() > 1 and _folds_mix_sites(results):
        yield (
            "Folds mix the sites, so the score is for new people at these sites. "
            "--fold-column site tests new sites."
        )
    if copies := people["identical_to"].count():
        yield (
            f"{copies} {units} share a scan with another id, or look like the same person, as two "
            "people who moved a lot also can. They were never split between training and testing; "
            "the table of quality names them."
        )


def _other_differences(results: Results) -> Iterator[str]:
    tests = results.table("demographics")
    tests = tests[
        (tests["p"] < SIGNIFICANT) & ~tests["variable"].isin(results.resolved["Confounds"])
    ]
    if len(tests):
        named = [f"{formats.variable(r.variable)} ({p_equals(r.p)})" for r in tests.itertuples()]
        outcome = results.resolved["LabelColumn"]
        start = f"{outcome} goes with" if results.numeric else "The groups differ in"
        yield f"{start} {formats.joined(named)}, which the verdict does not allow for."


def _uneven_folds(results: Results, folds: pd.DataFrame) -> Iterator[str]:
    metric, title = results.kind.headline, results.kind.headline_title
    if 0 < (lacking := folds[metric].isna().sum()) < len(folds):
        held = "too few different values" if results.numeric else "only one group"
        yield f"{lacking} of {len(folds)} folds held {held}, and play no part in the {title}."
    least, most = folds["tested_on"].min(), folds["tested_on"].max()
    pooled = results.table("metrics", results.models[0]).set_index("metric").at[metric, "pooled"]
    if most > 2 * least and pd.notna(pooled):
        how = "Over all folds at once" if results.numeric else "Weighted by the pairs in each"
        yield (
            f"Folds held from {least} to {most} {results.units}, and each counts alike on this "
            f"page. {how}, the {title} would be {fixed(pooled)}."
        )


def _folds_mix_sites(results: Results) -> bool:
    tested = results.table("predictions", results.models[0]).query("repeat == 1")
    sites = row_ids(tested).map(results.included["site"].set_axis(row_ids(results.included)))
    return tested["fold"].groupby(sites).nunique().max() > 1
