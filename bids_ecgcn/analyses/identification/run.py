"""`group --analysis identify`: tell whose scan each clip is from."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bids_ecgcn.analyses.identification import tables
from bids_ecgcn.analyses.identification.suspects import can_judge, suspects
from bids_ecgcn.analyses.identification.trial import Outcome, Trial, run_method
from bids_ecgcn.core.errors import InputError, listing
from bids_ecgcn.core.tables import write_matrix
from bids_ecgcn.evaluation.folds import identical
from bids_ecgcn.evaluation.memory import identifying_within_memory
from bids_ecgcn.evaluation.repeats import find_repeats
from bids_ecgcn.models.identifiers.base import HELD_BACK, Enrolment
from bids_ecgcn.models.identifiers.network import Training
from bids_ecgcn.models.identifiers.registry import LIKELIHOOD, Method, method_names, methods
from bids_ecgcn.parallel.compute import Compute
from bids_ecgcn.settings import GroupSettings
from bids_ecgcn.store.checkpoints import Checkpoints
from bids_ecgcn.store.group import recorded, staged, write_settings
from bids_ecgcn.store.scans import ParticipantOutputs, load_outputs
from bids_ecgcn.store.schema import sections, write_result

# Whatever is being compared, people should not be accused on the word of a weaker model.
JUDGE = LIKELIHOOD
UNJUDGED = (
    "Most test scans were given to someone else, so none is singled out as suspect. Either these "
    "data do not tell people apart, or many labels are wrong: see matches.tsv."
)
log = logging.getLogger(__name__)


def run_identify(input_dir: Path, output_dir: Path, settings: GroupSettings) -> None:
    """Read the participant outputs in `output_dir`, and write `group/<name>` there."""
    names = method_names(settings.models)
    outputs = load_outputs(output_dir, settings, input_dir)
    if "input_matrix" in outputs.settings:
        raise InputError(
            "--analysis identify needs time series, but the input was ready-made correlation "
            "matrices. Give the participant level the series."
        )
    repeats = find_repeats(outputs.scans, outputs.left_out, settings.train_session)
    trial = Trial.of(repeats, settings.frames)
    chosen = methods(names, settings.neighbours, int(repeats.regions.sum()))
    _check_gaps(trial, chosen)
    everything = list(dict.fromkeys([*chosen, JUDGE]))
    compute = Compute.from_settings(settings)
    compute = identifying_within_memory(repeats, everything, compute, settings)
    notes = _notes(trial)
    most = max(method.k or 0 for method in chosen)
    if 0 < most < max(settings.neighbours):
        notes.append(f"A region has only {most} others, so k is at most that.")
    _announce(trial, names, notes, settings.dry_run)
    if settings.dry_run:
        return
    if any(method.is_network for method in chosen):
        compute = compute.with_device_resolved()
    store = _checkpoints(output_dir, trial.enrolment, settings, compute.device)
    training = Training(settings, settings.identify_epochs, settings.random_seed, compute.device)
    if not compute.scheduler:  # Its workers may not see this folder
        training = replace(training, store=store)
    results = _run(trial, everything, compute, training)
    outcomes, primary = [results[method] for method in chosen], chosen[0]
    found = _tables(trial, outcomes, results[JUDGE])
    if not can_judge(trial, results[JUDGE]):
        notes.append(UNJUDGED)
        log.warning("%s", UNJUDGED)
    cohort = found["cohort"]
    reasons = zip(cohort["participant_id"], cohort["reason"], strict=True)
    cohort["cause"] = [outputs.causes.get(*each) for each in reasons]
    with staged(output_dir, settings.name) as folder:
        for name, table in found.items():
            write_result(folder, f"identify/{name}", table)
        counts = tables.confusion(trial, outcomes[0])
        sidecar = sections()["identify/confusion"] | {"Model": primary.name, "K": primary.k}
        write_matrix(folder / "confusion.tsv", counts, trial.ids.tolist(), sidecar)
        resolved = _resolved(trial, outputs, outcomes, results[JUDGE]) | {"Notes": notes}
        write_settings(folder, settings, outputs, resolved)
    store.clear()
    _summarise(found["identification"], found["suspects"])


def _checkpoints(
    output_dir: Path, enrolment: Enrolment, settings: GroupSettings, device: str
) -> Checkpoints:
    """Keyed by all that a network's training depends on."""
    runs, text = enrolment.runs, f"{recorded(settings)} {device}"
    basis = text, runs.values, runs.starts, runs.owners, enrolment.people
    return Checkpoints(output_dir, settings.name, basis)


def _check_gaps(trial: Trial, chosen: Sequence[Method]) -> None:
    unknown = [scan.name for scan in trial.repeats.scans if not scan.gaps_known]
    networks = [method.name for method in chosen if method.is_network]
    if unknown and networks:
        raise InputError(
            f"{networks[0]} needs to know which volumes are neighbours, but {unknown[0]} had "
            "censored volumes removed without a record of which. Use likelihood or fingerprint."
        )


def _run(
    trial: Trial, chosen: Sequence[Method], compute: Compute, training: Training
) -> dict[Method, Outcome]:
    with ExitStack() as stack:
        if any(method.is_network for method in chosen):
            from bids_ecgcn.models.nets.runtime import single_threaded

            stack.enter_context(single_threaded())
        trained = compute.map(
            lambda method: method.enrol(trial.enrolment, training),
            chosen,
            "Training",
            portable=True,
        )
        pairs = zip(chosen, trained, strict=True)
        return {method: run_method(trial, method, each, compute) for method, each in pairs}


def _tables(trial: Trial, outcomes: Sequence[Outcome], judge: Outcome) -> dict[str, pd.DataFrame]:
    accuracy, method = tables.accuracy(trial, outcomes), outcomes[0].method
    if not accuracy["clips"].any():
        least = method.least_frames
        raise InputError(f"{method.name} needs clips of {least} frames or more; raise --frames.")
    return {
        "identification": accuracy,
        "suspects": suspects(trial, judge),
        "cohort": trial.repeats.table(),
        "confusions": tables.clip_confusions(trial, outcomes),
        "matches": pd.concat([tables.matches(trial, each) for each in outcomes]),
        **tables.training(outcomes),
    }


def _notes(trial: Trial) -> list[str]:
    """What a reader must know about these data to judge the figures."""
    repeats = trial.repeats
    notes = [f"{name} is not used: it {reason}" for name, reason in repeats.unused.items()]
    for copies in identical([[scan.series] for scan in repeats.scans]):
        names = listing(repeats.scans[position].name for position in copies)
        notes.append(f"{names} hold the same values, so one is filed under the wrong person.")
    if within := [person.id for person in repeats.people if not person.across_sessions]:
        notes.append(
            "Trained and tested within one session, which is easier than across sessions: "
            f"{listing(within)}."
        )
    if missing := int((~repeats.regions).sum()):
        notes.append(f"Regions that a scan lacks are used for nobody: {missing} of them.")
    if not all(scan.gaps_known for scan in repeats.scans):
        notes.append(
            "Censored volumes were removed from the input without a record of which, so a clip is "
            "that many consecutive rows, and may span more time."
        )
    longest = max(each.lengths.max() for each in trial.stretches)
    if too_long := [frames for frames in trial.frames if frames > longest]:
        notes.append(
            f"There is no clip of {listing(too_long)} frames: the longest stretch without a gap "
            f"has {longest}."
        )
    return notes


def _announce(trial: Trial, names: Sequence[str], notes: Sequence[str], dry_run: bool) -> None:
    log.info(
        "Identifying %d people in %d test scans with %s, from clips of %s frames.",
        len(trial.ids),
        len(trial.scans),
        ", ".join(names),
        listing(trial.frames, 20),
    )
    for subject, reason in trial.repeats.left_out.items():
        log.info("%s is left out. %s", subject, reason)
    for note in notes:
        log.warning("%s", note)
    for person in trial.repeats.people if dry_run else ():
        training, test = ([s.name for s in each] for each in (person.training, person.test))
        log.info("Would train on %s, and test on %s.", listing(training), listing(test))


def _resolved(
    trial: Trial, outputs: ParticipantOutputs, outcomes: Sequence[Outcome], judge: Outcome
) -> dict[str, Any]:
    def described(outcome: Outcome) -> dict[str, Any]:
        method, trained = outcome.method, outcome.trained
        return {
            "Name": method.name,
            "K": method.k,
            "Chosen": trained.chosen,
            "Notes": trained.notes,
        }

    repeats = trial.repeats
    times = {scan.repetition_time for scan in repeats.scans}
    return {
        "Models": [described(outcome) for outcome in outcomes],
        "SuspectsModel": described(judge),
        "Mismatches": np.count_nonzero(judge.whole.argmax(axis=1) != trial.truth),
        "Frames": trial.frames,
        "People": len(repeats.people),
        "PeopleAcrossSessions": sum(person.across_sessions for person in repeats.people),
        "TestScans": len(trial.scans),
        "Atlas": outputs.atlas.name,
        "Regions": repeats.regions.sum(),
        "UnusedRegions": np.array(outputs.atlas.names)[~repeats.regions],
        "RepetitionTime": times.pop() if len(times) == 1 else None,
        "HeldBack": HELD_BACK,
    }


def _summarise(accuracy: pd.DataFrame, doubted: pd.DataFrame) -> None:
    for (model, k), rows in accuracy.groupby(["model", "k"], sort=False, dropna=False):
        curve = [f"{r.frames}: {r.accuracy:.0%}" for r in rows.itertuples() if r.clips]
        name = model if np.isnan(k) else f"{model} (k = {k:.0f})"
        log.info("Accuracy of %s by frames: %s", name, ", ".join(curve) or "no clip")
    for row in doubted.itertuples():
        log.warning("%s looks more like %s than %s.", row.scan, row.looks_like, row.participant_id)
