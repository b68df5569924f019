"""What the page of a saved model's test shows."""

from collections.abc import Iterator
from typing import Any

import pandas as pd
from scipy import stats

from bids_ecgcn.cohort.overlap import RECALLED, Checked
from bids_ecgcn.core import formats
from bids_ecgcn.core.formats import count, fixed, significant
from bids_ecgcn.core.target import SeveralGroups, TwoGroups
from bids_ecgcn.report import answer, cohort, models
from bids_ecgcn.report import models as supplement
from bids_ecgcn.report.answer import Card, confounds_note, estimates, verdict_card
from bids_ecgcn.report.cohort import exclusions, side_by_side
from bids_ecgcn.report.figures.gallery import Gallery, Picture
from bids_ecgcn.report.manuscript import write_manuscript
from bids_ecgcn.report.page import Column, Table, table
from bids_ecgcn.report.results import WrittenResults
from bids_ecgcn.report.style import SERIES

FAR_APART = 0.8  # In SDs, between the cohorts' means
_FLAGS = [
    Column("flag", "Flag"),
    Column("people", "Flagged", count),
    Column("example", "For example", style="prose"),
]


def content(results: WrittenResults, gallery: Gallery) -> dict[str, Any]:
    saved = results.resolved["SavedModel"]
    outcome = results.resolved["LabelColumn"]
    about = " versus ".join(results.groups.values()) or outcome
    shown = {
        "title": f"A saved model's scores: {about}",
        "primary": results.models[0],
        "outcome": outcome,
        "metric": results.kind.headline_title,
        "unit": results.unit,
        "units": results.units,
        "paper": False,
        "saved": saved,
        "scores": _scores(results),
        "flags": table(results.table("flags"), _FLAGS),
        "versus": _versus_training(results),
        "new_sites": answer.sites_section(results),
        "cautions": list(_cautions(results)),
    }
    if not results.resolved["Tested"]:
        return shown | {"exclusions": exclusions(results)}
    verdict = results.table("verdicts").iloc[0]
    own_study = _own_study(results, verdict)
    calibration = list(_calibration(results))
    further = [_as_text("Comparison with the model's own study", own_study)]
    further += [_as_text("Calibration", card) for card in calibration]
    write_manuscript(results, [*further, *_cautions(results)])
    return shown | {
        "title": f"Testing a saved model: {about}",
        "verdict": verdict.to_dict(),
        "metrics": estimates(results, results.models[0]),
        "confounds": confounds_note(results),
        "cards": [verdict_card(results, verdict), own_study, *calibration],
        "performance": _performance(results),
        "pictures": _pictures(results, gallery),
        "sites": models.site_table(results),
        "subgroups": supplement.subgroups(results, gallery),
        "cohort": cohort.cohort_section(results, gallery),
    }


def _as_text(subject: str, card: Card) -> str:
    return f"{subject}: {card.verdict.lower().removeprefix('no, ')}. {card.detail}"


def _own_study(results: WrittenResults, verdict: pd.Series) -> Card:
    question = "As good as in its own study?"
    title = results.kind.headline_title
    before = results.resolved["SavedModel"].get(results.kind.headline.upper())
    if not before:
        return Card(question, "Not tested", "", f"Its own study gave no {title}.")
    mean, low, high = before
    detail = f"Its cross-validated {title} was {fixed(mean)} ({formats.interval(low, high)})."
    if results.resolved.get("TooGood"):
        detail += " People who were in training would give a higher one, as here."
        return Card(question, "Suspiciously high", "unclear", detail)
    # The errors of two independent estimates add in squares.
    here = verdict[results.kind.headline]
    lower = verdict[results.kind.headline] < mean
    ours, theirs = (verdict["ci_high"], low) if lower else (verdict["ci_low"], high)
    if not (here - mean) ** 2 > (ours - here) ** 2 + (theirs - mean) ** 2:
        detail += " The difference is within what the two intervals allow."
        return Card(question, "No clear difference", "", detail)
    return (
        Card(question, "No, worse", "no", detail) if lower else Card(question, "Better", "", detail)
    )


def _calibration(results: WrittenResults) -> Iterator[Card]:
    slope = estimates(results, results.models[0]).get("calibration_slope")
    if not slope or pd.isna(slope.value):
        return
    tested = _tested(results)
    guessed = tested["score"].mean()
    true = tested["truth"].mean()
    level = f"The mean prediction is {significant(guessed)}, and the true mean {significant(true)}."
    if results.kind is TwoGroups:
        level = f"The mean score is {fixed(guessed)}, and the share of cases {fixed(true)}."
    detail = f"{level} The calibration slope is {slope.mean} ({slope.interval}); 1 is ideal."
    line = results.table("metrics").set_index("metric").loc["calibration_slope"]
    off = stats.ttest_rel(tested["score"], tested["truth"]).pvalue < formats.SIGNIFICANT
    if off and (tested["inference"] == "transductive").any():
        detail = f"{_level_of_adapting(results)} {detail}"
        yield Card("Calibrated?", "Level set by adapting", "unclear", detail)
        return
    if off:
        fault = "too high" if guessed > true else "too low"
    elif line["ci_high"] < 1 or line["ci_low"] > 1:
        fault = "too extreme" if slope.value < 1 else "too cautious"
    else:
        yield Card("Calibrated?", "No clear fault", "", detail)
        return
    yield Card("Calibrated?", f"Scores {fault}", "unclear", detail)


def _level_of_adapting(results: WrittenResults) -> str:
    if results.numeric:
        return "Adapting forces a site's mean prediction to the training mean."
    if results.settings["adapt_with"] == "controls":
        return "Adapting sets a site's scores as if half of its people were cases."
    return "Adapting forces a site's mean score to 0.5, whatever its share of cases."


def _tested(results: WrittenResults) -> pd.DataFrame:
    rows = results.table("predictions").dropna(subset="truth")
    return rows.astype({"truth": int}) if results.kind is TwoGroups else rows


def _pictures(results: WrittenResults, gallery: Gallery) -> dict[str, Picture]:
    name = results.models[0]
    drawn = models.of_scores(results, {name: _tested(results)}, {name: SERIES[0]})
    if "scores" in drawn:
        drawn["scores"].axes[0].set_xlabel("Score")  # Nothing is averaged over folds
    caveats = [models.caveat(results)]
    if results.resolved["Models"][name] == "transductive":
        caveats.append("Adapted to the site.")
    return {
        key: gallery.add(key, figure, " ".join(caveats).strip()) for key, figure in drawn.items()
    }


def _performance(results: WrittenResults) -> Table:
    titles = models.METRICS | {"calibration_slope": "Calibration slope"}
    found = estimates(results, results.models[0])
    rows = [{"metric": titles[key], **found[key]._asdict()} for key in titles if key in found]
    columns = [
        Column("metric", "Metric"),
        Column("value", "Value", written="mean"),
        Column("interval", "95% interval", style="right"),
        Column("guess", "Guessing", style="right"),
    ]
    return table(pd.DataFrame(rows).replace({"guess": {formats.MISSING: ""}}), columns)


def _scores(results: WrittenResults) -> Table:
    rows = results.table("predictions")
    number = significant if results.numeric else fixed
    if results.kind is TwoGroups:
        rows = rows.assign(**{key: rows[key].map(results.groups) for key in ("truth", "predicted")})
    columns = [
        Column("participant_id", "Participant", links=results.subject_pages),
        Column("session_id", "Session"),
        Column("truth", "True", significant if results.numeric else None),
        Column("predicted", "Predicted"),
        Column("score", "Its probability" if results.kind is SeveralGroups else "Score", number),
        Column("unadapted", "Before adapting", number),
        Column("flags", "Flags", style="prose"),
    ]
    return table(rows, columns)


def _versus_training(results: WrittenResults) -> Table | None:
    rows = results.optional("versus_training")
    if len(rows) < 2:
        return None
    sides = {"new": "This cohort", "training": "Training"}
    return side_by_side(rows.iloc[1:], sides, rows.iloc[0])


def _cautions(results: WrittenResults) -> Iterator[str]:
    """The gravest first. That people of training were left out is in the answer itself."""
    resolved = results.resolved
    units = results.units
    saved = resolved["SavedModel"]
    if resolved.get("Recalled"):
        yield RECALLED
    if not saved["BeatsChance"]:
        yield "In its own study, the model was not shown to beat chance and the confounds."
    if results.kind is TwoGroups and resolved["Case"] != saved["Case"]:
        yield f"The model's cases were {saved['Case']}; here they are {resolved['Case']}."
    if results.numeric and resolved["LabelColumn"] != saved["LabelColumn"]:
        yield f"The model predicts {saved['LabelColumn']}; here it is {resolved['LabelColumn']}."
    if resolved["AtTrainingSites"]:
        meaning = "Their scanners are not new to the model, and they themselves may not be."
        if resolved["ComparedWithTraining"] == Checked.SCANS:
            meaning = "They are new to the model, but their scanners are not."
        yield (
            f"{resolved['AtTrainingSites']} of the {len(results.included)} {units} are from sites "
            f"that training had. {meaning}"
        )
    if resolved["Features"]:
        yield (
            f"The scores also use {formats.counted(len(resolved['Features']), 'measure')} of your "
            "own, so this test does not show that connectivity adds to them."
        )
    versus = results.optional("versus_training")
    if len(versus) and len(far := versus[versus["difference"].abs() >= FAR_APART]):
        yield (
            f"This cohort is unlike the training one in {formats.variables(far['variable'])}: "
            f"the means are {FAR_APART} standard deviations or more apart."
        )
    if copies := results.included["identical_to"].count():
        yield (
            f"{copies} {units} share a scan with another id, or look like the same person, as two "
            "people who moved a lot also can. Each such set counts as one in the intervals and "
            "tests; cohort.tsv names them."
        )
