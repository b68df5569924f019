"""`group --model`: score the cohort with a saved model, and write how well that went."""

import logging
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from bids_ecgcn.analyses.external.overlap import RECALLED, Checked
from bids_ecgcn.analyses.external.summaries import outcome_tables, score_tables
from bids_ecgcn.analyses.external.validation import Validation, overlapping, suspected
from bids_ecgcn.analyses.prediction.people import split_ids
from bids_ecgcn.core.errors import InputError
from bids_ecgcn.core.target import Target
from bids_ecgcn.evaluation.verdict import Verdict
from bids_ecgcn.report.verdict import statement
from bids_ecgcn.settings import GroupSettings
from bids_ecgcn.store.group import check_same_question, staged, write_settings
from bids_ecgcn.store.new_people import for_data_set
from bids_ecgcn.store.saved_model import SavedModel, read_model
from bids_ecgcn.store.scans import ParticipantOutputs, load_outputs
from bids_ecgcn.store.schema import write_result

log = logging.getLogger(__name__)


def run_external(input_dir: Path, output_dir: Path, settings: GroupSettings) -> None:
    assert settings.model is not None
    model = for_data_set(read_model(settings.model), input_dir, output_dir, settings.same_sites)
    outputs = _outputs(model, input_dir, output_dir, settings)
    found = Validation.run(model, input_dir, output_dir, outputs, settings)
    check_same_question(output_dir, settings, found.cohort.outcomes.target([]))
    _announce(found)
    if settings.dry_run:
        return
    tables, resolved = score_tables(found), _resolved(found)
    if found.cohort.testable:
        tests, verdict = outcome_tables(found, settings)
        _announce_verdict(found, verdict, found.sample.target)
        tables |= tests
        resolved |= {"Confounds": verdict.alike_in, "ConfoundedBy": verdict.confounded_by}
        resolved |= {"TooGood": found.too_good, "MayBeTraining": verdict.may_be_training}
    with staged(output_dir, settings.name) as folder:
        for name, table in tables.items():
            write_result(folder, name, split_ids(table))
        write_settings(folder, settings, outputs, resolved)


def _outputs(
    model: SavedModel, input_dir: Path, output_dir: Path, settings: GroupSettings
) -> ParticipantOutputs:
    """Those of the model's denoising strategy. Without them, the checks will say what differs."""
    if model.training.denoise and not settings.denoise:
        with suppress(InputError):
            own = replace(settings, denoise=model.training.denoise)
            return load_outputs(output_dir, own, input_dir)
    return load_outputs(output_dir, settings, input_dir)


def _announce(found: Validation) -> None:
    cohort, left_out = found.cohort, found.sample.people.left_out
    if cohort.testable:
        log.info("%s; %d left out.", found.sample.target.summary, len(left_out))
    elif cohort.lacks_outcome:
        log.warning(
            "%d people are scored, and nothing is tested. %s",
            len(found.scores.ids),
            cohort.lacks_outcome,
        )
    else:
        log.info(
            "%d people are scored, and nothing is tested: %d of them have a known %s%s.",
            len(found.scores.ids),
            len(cohort.labelled),
            cohort.outcomes.column,
            ", and a test needs more, of every kind" if cohort.labelled else "",
        )
    for cause, count in Counter(each.cause for each in left_out.values()).most_common(5):
        log.info("  %d left out: %s", count, cause)
    if found.lacking_columns:
        log.warning("%s", found.lacking_columns)
    if found.recalled:
        log.warning("%s", RECALLED)
    if found.checked is Checked.NOTHING:
        log.warning(
            "The analysis that trained --model is not beside it, so make sure yourself that "
            "nobody here took part in training."
        )


def _announce_verdict(found: Validation, verdict: Verdict, target: Target) -> None:
    name, skill = found.model.name, verdict.headline
    figures = f"{skill.mean:.3f} (95% interval {skill.low:.3f} to {skill.high:.3f})"
    log.info("%s: %s %s, %s", name, target.headline_title, figures, found.scores.inference)
    log.info("Verdict on %s: %s. %s", name, verdict.finding, statement(verdict, target))


def _resolved(found: Validation) -> dict[str, Any]:
    """All that the page and the methods text are told."""
    model, sample, cohort = found.model, found.sample, found.cohort
    ids = sample.people.table.index
    target = sample.target if cohort.testable else cohort.outcomes.target(cohort.labelled)
    return {
        **target.record,
        "People": sample.target.headcount,
        "Scored": len(found.scores.ids),
        "Labelled": len(target),
        "Tested": cohort.testable,
        "NoOutcomeColumn": cohort.lacks_outcome,
        "BySession": len(set(sample.people.people)) < len(ids),
        "Models": {model.name: found.scores.inference},
        "ModelParts": {model.name: ()},
        "SavedModel": {
            **model.study,
            "People": model.people,
            "Order": model.target.names,
            "BeatsChance": model.shown,
            "Checksum": model.checksum,
            "Phenotypes": list(dict.fromkeys(term.name for term in model.parts.fitted.terms)),
        },
        "PhenotypesUsed": found.phenotypes_used,
        "NoPhenotypeColumn": found.lacking_columns,
        "ComparedWithTraining": str(found.checked),
        "Overlapping": overlapping(cohort),
        "Suspected": suspected(cohort),
        "Recalled": found.recalled,
        "AtTrainingSites": int(found.at_known_site[ids].sum()),
        "Confounds": (),
        "ConfoundedBy": (),
        "Features": model.training.features,
        "Families": sample.family_columns,
        "LookAlikes": sample.look_alikes_joined,
        "Repeats": 1,
        "Atlas": next(iter(model.training.regions)),
        "Atlases": list(model.training.regions),
        "Regions": len(model.training.names),
    }
