"""The title and the legend of each figure that a paper would use.

They are plain text that stands on its own, so that both the page and the manuscript can take them.
"""

import pandas as pd

from bids_ecgcn.connectivity.measures import MEASURES
from bids_ecgcn.core import formats
from bids_ecgcn.core.formats import count, counted
from bids_ecgcn.core.target import OneGroup, SeveralGroups, TwoGroups
from bids_ecgcn.inputs.atlases.mni import SPHERE_RADIUS
from bids_ecgcn.report import edges
from bids_ecgcn.report.figures.gallery import Legend
from bids_ecgcn.report.results import OutcomeResults, PredictionResults

PASS = "pass at a false discovery rate of 5%"


def flow() -> Legend:
    text = "Each exclusion is counted under one cause, though several may apply."
    return Legend("The flow from scanned to analysed", text)


def models(results: PredictionResults) -> Legend:
    record = results.record
    design = f"{record.folds}-fold cross-validation"
    if results.settings.fold_column:
        design = f"Each value of {results.settings.fold_column} was left out in turn"
    elif record.repeats > 1:
        design += f", repeated {record.repeats} times"
    marks = (
        "Lines are 95% confidence intervals, and the dashed one is chance. A point is filled where "
        "the model exceeded chance, also given the confounds."
    )
    return Legend("All models, on the same folds", f"{design}. {marks}")


def roc(results: OutcomeResults) -> Legend:
    averaged = "" if results.external else ", averaged over folds"
    if results.kind is not TwoGroups:
        return Legend("ROC curves", f"Each group against the rest, by {results.primary}{averaged}.")
    doubled = "" if results.external else ", with the variance doubled for cross-validation"
    text = (
        f"Sensitivity to {results.record.case}{averaged}, and the area under the curve (AUC) with "
        f"its 95% interval. The band is the pointwise 95% interval of {results.primary}, from a "
        f"bootstrap of people{doubled}."
    )
    return Legend("ROC curve" if results.external else "ROC curves", text)


def scores(results: OutcomeResults) -> Legend:
    text = f"Right of the dashed line, the prediction is {results.record.case}."
    return Legend(f"Scores{_of_model(results)}", text)


def predicted(results: OutcomeResults) -> Legend:
    unit = "scan" if results.record.by_session else "person"
    r = "r" if results.external else "r is the mean over folds, and"
    text = (
        f"A point for each {unit}{_over_repeats(results)}. The solid line is that of least "
        f"squares, and a perfect prediction lies on the dashed one. {r} has its 95% interval."
    )
    return Legend(f"Predictions{_of_model(results)}", text)


def confusion(results: OutcomeResults) -> Legend:
    text = (
        f"{results.units.capitalize()}{_over_repeats(results)}, shaded by their share of the row."
    )
    return Legend(f"Confusion{_of_model(results)}", text)


def calibration(results: OutcomeResults) -> Legend:
    text = "On the dashed line, a score can be read as a probability in this cohort."
    return Legend("Calibration", f"{text} Larger points hold more {results.units}.")


def correlation(results: OutcomeResults, column: str) -> Legend:
    unit = "scan" if results.record.by_session else "person"
    text = (
        f"A point for each {unit}. Within each group, what the confounds explain is taken from "
        "both axes, and the group's means are kept."
    )
    return Legend(f"The score and {column}", text)


def replication(results: OutcomeResults) -> Legend:
    sign = "Each effect is the discovery cohort's highest group less its lowest."
    if results.numeric:
        sign = f"Above 0, it rises with {results.outcome}."
    elif results.kind is TwoGroups:
        sign = f"Above 0, it is higher in {results.record.case}."
    text = (
        f"A point for each connection, in Fisher's z. {sign} Equal effects lie on the dashed line. "
        "Findings were picked for being large, so even real ones tend to be smaller here."
    )
    return Legend("Pearson connections in both cohorts", text)


def differences(results: OutcomeResults, measure: str, passed: pd.DataFrame) -> Legend:
    pairs = edges.one_per_pair(passed)
    drawn = edges.strongest(pairs, edges.MAX_DRAWN)
    text = f"All pairs of regions that {PASS}."
    if len(drawn) < len(pairs):
        text = f"Of the pairs of regions that {PASS}, those with the smallest p: "
        text += f"{_shares(results, drawn, pairs)}."
    title = f"{edges.MEASURE_TITLES[measure]}: the connections that {edges.contrast(results)}"
    return Legend(title, text)


def discriminant(results: OutcomeResults, model: str, of_paper: bool) -> Legend:
    pairs = edges.top_discriminant(results, model, None)
    drawn = edges.top_discriminant(results, model, edges.MAX_DRAWN)
    text = f"The top {counted(len(drawn), 'pair')} of regions"
    if results.paper_rule and of_paper:
        text += ", as Figure 3 of Jun et al"
    elif len(drawn) < len(pairs):
        text += f": {_shares(results, drawn, pairs)}"
    return Legend(f"The discriminant connections of {model}", f"{text}.")


def glass_brain(circle: Legend) -> Legend:
    views = "They are seen from the side, from behind and from above."
    return Legend(f"{circle.title}, in the brain", f"{circle.text} {views}")


def brain(results: OutcomeResults, measure: str, as_spheres: bool) -> Legend:
    text = (
        f"Colour is the number of a region's connections that {PASS}, on lateral and medial views "
        "of the inflated cortex (fsaverage5). It is no test of the region, and subcortical regions "
        "are not drawn."
    )
    if as_spheres:
        text += f" A region is drawn as the cortex within {SPHERE_RADIUS} mm of its centre."
    what = f"the regions whose connections {edges.contrast(results)}"
    return Legend(f"{edges.MEASURE_TITLES[measure]}: {what}", text)


def matrix(results: OutcomeResults, by_network: bool) -> Legend:
    effect = "the difference between the groups"
    if results.numeric:
        effect = f"the slope on {results.outcome}"
    elif results.kind is OneGroup:
        effect = f"the change {results.period}"
    elif results.kind is SeveralGroups:
        effect = "the highest group's mean less the lowest's"
    text = f"The matrix has {effect}"
    if results.has("group_means"):
        means = "everyone's plain mean" if results.numeric else "each group's plain mean"
        text = f"After {means}{' change' * bool(results.period)}, the last panel has {effect}"
    order = "by network and hemisphere" if by_network else "as in the atlas"
    text += (
        f"{_given(results)}. Below its diagonal are all connections, and above it those that "
        f"{PASS}. Regions are ordered {order}, and grey marks no value."
    )
    return Legend("Pearson correlation, region by region", text)


def values(results: OutcomeResults, measure: str) -> Legend:
    unit = "scan" if results.record.by_session else "person"
    marks = "Boxes have the median and the quartiles, and whiskers reach 1.5 times their range."
    if results.numeric:
        marks = "The lines are those of least squares."
    text = (
        f"A point for each {unit}{_given(results)}. {marks} These connections had the smallest p "
        f"of their sign in the same {results.units}, so their effects are overestimated."
    )
    return Legend(f"{edges.MEASURE_TITLES[measure]}: the strongest connections' values", text)


def component(results: OutcomeResults, measure: str) -> Legend:
    rows = edges.component_edges(results, measure)
    regions = counted(len(edges.degrees(rows)), "region")
    text = (
        f"{counted(len(rows), 'connection')} among {regions}, which pass only as a set; no single "
        "one of them need be a finding. Where there are too many regions to name, those with the "
        "most connections are."
    )
    return Legend(f"{edges.MEASURE_TITLES[measure]}: the network-based statistic", text)


def networks(measure: str) -> Legend:
    mirrored = "" if MEASURES[measure].directed else ", on both sides of the diagonal"
    text = (
        f"A dot marks each pair that passes{mirrored}. Each pair is one test, of its mean "
        "connection, so a large network has no more chances than a small one. Opposite changes "
        "within a pair cancel."
    )
    return Legend(f"{edges.MEASURE_TITLES[measure]} by pair of networks", text)


def _shares(results: OutcomeResults, drawn: pd.DataFrame, pairs: pd.DataFrame) -> str:
    """Such as "10 of 24 higher in autism and 10 of 1,589 lower in autism"."""
    parts = []
    for sign, positive in zip(edges.signs(results), (True, False), strict=False):
        some, total = (((rows["effect"] > 0) == positive).sum() for rows in (drawn, pairs))
        if total:
            parts.append(f"{some} of {count(total)} \u201c{sign[0].lower()}{sign[1:]}\u201d")
    return formats.joined(parts) or f"{len(drawn)} of {count(len(pairs))}"


def _given(results: OutcomeResults) -> str:
    confounds = results.record.confounds
    return f", adjusted for {formats.variables(confounds)}" if confounds else ""


def _of_model(results: OutcomeResults) -> str:
    return "" if results.external else f" of {results.primary}"


def _over_repeats(results: OutcomeResults) -> str:
    return ", averaged over repeats" if results.record.repeats > 1 else ""
