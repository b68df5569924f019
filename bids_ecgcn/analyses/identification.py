"""`group --analysis identify`: connectome fingerprinting (Finn et al. 2015), by length of clip.

Each identifier learns everyone from their training scans, and names the person of each clip of the
test scans. A whole test scan that clearly matches someone else is listed as a suspected mislabel.
"""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.stats import t as student

from bids_ecgcn.core.cache import checksum
from bids_ecgcn.core.data import Array, Scan
from bids_ecgcn.core.errors import InputError, listing
from bids_ecgcn.core.tables import write_matrix
from bids_ecgcn.evaluation.copies import identical
from bids_ecgcn.evaluation.memory import identifying_within_memory
from bids_ecgcn.evaluation.metrics import wilson
from bids_ecgcn.evaluation.repeats import Repeats, divide_scans
from bids_ecgcn.models.clips import Stretches
from bids_ecgcn.models.identifiers import (
    HELD_BACK,
    LIKELIHOOD,
    ClipTraining,
    Enrolment,
    Matcher,
    Method,
    TrainedIdentifier,
    method_names,
    methods,
)
from bids_ecgcn.parallel.compute import Compute
from bids_ecgcn.settings import GroupSettings
from bids_ecgcn.settings.model import NetworkSettings
from bids_ecgcn.store.group import cache_for, staged, write_settings
from bids_ecgcn.store.record import IdentificationRecord, IdentifierRecord
from bids_ecgcn.store.scans import ParticipantOutputs, load_outputs
from bids_ecgcn.store.schema import sections, write_result

LADDER = (1, 2, 3, 5, 10, 20, 30, 50, 100, 200, 300, 600, 1200)  # Default clip lengths

# A wrong label trails the true owner by about the usual lead, and a poor scan by a small part.
LEAST_SHORTFALL = 1 / 3
PARTS = 20  # A suspect scan is cut into so many clips, to test its mismatch
ALPHA = 0.05
ONE_TO_ONE = 0.9  # Guessing would name under two thirds of the people

# Suspects are always found by the strongest model, whichever ones are being compared.
JUDGE = LIKELIHOOD
UNJUDGED = (
    "Most test scans were given to someone else, so none is singled out as suspect. Either these "
    "data do not tell people apart, or many labels are wrong: see matches.tsv."
)

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Trial:
    """The data that every identifier is trained and tested on."""

    repeats: Repeats
    enrolment: Enrolment
    scans: list[Scan]  # The test scans
    stretches: list[Stretches]  # Each one's values
    truth: Array  # (scan,): its owner's position in `repeats.people`
    frames: list[int]

    @classmethod
    def of(cls, repeats: Repeats, frames: Sequence[int] = ()) -> "Trial":
        """Without `frames`, lengths go up to the longest clip that half of the people have."""
        people = repeats.people
        regions = repeats.regions
        runs = Stretches.of([s.series[:, regions] for each in people for s in each.training])
        owners = np.repeat(np.arange(len(people)), [len(each.training) for each in people])
        scans = [scan for each in people for scan in each.test]
        truth = np.repeat(np.arange(len(people)), [len(each.test) for each in people])
        stretches = [Stretches.of([scan.series[:, regions]]) for scan in scans]
        longest = np.zeros(len(people), int)
        np.maximum.at(longest, truth, [each.lengths.max() for each in stretches])
        if frames and min(frames) > longest.max():
            raise InputError(
                f"No test scan has a clip of --frames {listing(frames)}: the longest stretch "
                f"without a gap has {longest.max()} volumes."
            )
        top = int(np.sort(longest)[len(people) // 2])
        lengths = sorted(set(frames)) or [*(n for n in LADDER if n < top), top]
        enrolment = Enrolment(runs, owners, all(scan.gaps_known for scan in repeats.scans))
        return cls(repeats, enrolment, scans, stretches, truth, lengths)

    @property
    def ids(self) -> Array:
        return np.array([person.id for person in self.repeats.people])


@dataclass(frozen=True, eq=False)
class TrialResult:
    """One identifier's answers."""

    method: Method
    trained: TrainedIdentifier
    named: dict[int, Array]  # By length: each clip's true and named person, (clip, 2)
    whole: Array  # (scan, person) scores


def run_method(
    trial: Trial, method: Method, trained: TrainedIdentifier, compute: Compute
) -> TrialResult:
    """Have a trained identifier name every test clip."""

    def test(scan: int) -> tuple[list[Array], Array]:
        stretches = trial.stretches[scan]
        scores = trained.matcher.clips(stretches, trial.frames)
        named = [each[np.isfinite(each).all(axis=1)].argmax(axis=1) for each in scores]
        pairs = [np.column_stack([np.full_like(each, trial.truth[scan]), each]) for each in named]
        return pairs, trained.matcher.whole(stretches)

    by_scan = compute.map(test, range(len(trial.scans)), f"Testing {method.name}", portable=True)
    named = {
        frames: np.concatenate([pairs[n] for pairs, _ in by_scan])
        for n, frames in enumerate(trial.frames)
    }
    return TrialResult(method, trained, named, np.array([whole for _, whole in by_scan]))


def suspects(trial: Trial, judge: TrialResult) -> pd.DataFrame:
    """The rows of `matches` whose label is in real doubt, the clearest first."""
    matched = matches(trial, judge).drop(columns=["k"])
    named = judge.whole.argmax(axis=1)
    pairs = list(zip(trial.truth.tolist(), named.tolist(), strict=True))
    wrong = named != trial.truth
    clear = matched["margin"].to_numpy() < -LEAST_SHORTFALL * usual_lead(judge.whole)
    clear &= can_judge(trial, judge)
    for scan in np.flatnonzero(clear):
        clear[scan] = _wins_throughout(judge.trained.matcher, trial.stretches[scan], *pairs[scan])
    mistaken = set(pairs)
    proven = {pairs[scan] for scan in np.flatnonzero(clear)}
    other_half_of_a_swap = np.array([pair[::-1] in proven for pair in pairs])
    found = matched.assign(
        mutual=[pair[::-1] in mistaken for pair in pairs],
        training_confirmed=np.isin(trial.truth, trial.truth[~wrong]),
    )
    return found[clear | other_half_of_a_swap].sort_values(
        "margin", kind="stable", ignore_index=True
    )


def can_judge(trial: Trial, judge: TrialResult) -> bool:
    """Whether most scans match their label or, as when labels have slipped, one person each."""
    named = judge.whole.argmax(axis=1)
    one_each = named[np.unique(trial.truth, return_index=True)[1]]
    distinct = len(np.unique(one_each)) / len(one_each)
    return bool(np.mean(named == trial.truth) >= 0.5 or distinct >= ONE_TO_ONE)


def usual_lead(scores: Array) -> float:
    """By how much a scan's best match usually leads the middle of the rest. No label is read."""
    ordered = np.sort(scores, axis=1)
    return float(np.median(ordered[:, -1] - np.median(ordered[:, :-1], axis=1)))


def _wins_throughout(matcher: Matcher, scan: Stretches, own: int, other: int) -> bool:
    """Whether `other` beats `own` over the scan's parts: a t-test, Bonferroni-corrected."""
    frames = min(scan.usual_length(), max(1, len(scan.values) // PARTS))
    (scores,) = matcher.clips(scan, [frames])
    gains = scores[:, other] - scores[:, own]
    rivals = scores.shape[1] - 1
    error = gains.std(ddof=1) / np.sqrt(len(gains))
    return bool(gains.mean() > student.isf(ALPHA / rivals, len(gains) - 1) * error)


def accuracy_table(trial: Trial, results: Sequence[TrialResult]) -> pd.DataFrame:
    """A row for each model, k and clip length."""
    across = np.array([person.across_sessions for person in trial.repeats.people])
    rows = []
    for result in results:
        for frames, pairs in result.named.items():
            truth, named = pairs.T
            clips = np.bincount(truth, minlength=len(across))
            right = np.bincount(truth[truth == named], minlength=len(across))
            tested = clips > 0
            low, high = interval(right[tested], clips[tested])
            rows.append(
                _named(result)
                | {
                    "frames": frames,
                    "accuracy": _share(right.sum(), clips.sum()),
                    "clips": clips.sum(),
                    "people": tested.sum(),
                    "ci_low": low,
                    "ci_high": high,
                    "balanced_accuracy": _share(
                        (right[tested] / clips[tested]).sum(), tested.sum()
                    ),
                    "accuracy_across_sessions": _share(right[across].sum(), clips[across].sum()),
                    "chance": 1 / len(across),
                }
            )
    return pd.DataFrame(rows)


def interval(right: Array, clips: Array) -> tuple[float, float]:
    """A 95% interval of the pooled accuracy, from each person's counts.

    One person's clips are not independent. So this is Wilson's interval at the effective number
    of clips, which the spread between people gives: at least one a person, and at most all.
    """
    people = len(clips)
    total = clips.sum()
    if not people:
        return np.nan, np.nan
    share = right.sum() / total
    size = float(people)
    if people > 1 and 0 < share < 1:
        variance = np.square(right - share * clips).sum() / total**2 * people / (people - 1)
        size = max(people, share * (1 - share) / max(variance, share * (1 - share) / total))
    low, high = wilson(share, size)
    return max(0, low), min(1, high)


def confusion(trial: Trial, result: TrialResult) -> Array:
    """(true, named) counts of whole test scans."""
    counts = np.zeros((len(trial.ids), len(trial.ids)), int)
    np.add.at(counts, (trial.truth, result.whole.argmax(axis=1)), 1)
    return counts


def clip_confusions(trial: Trial, results: Sequence[TrialResult]) -> pd.DataFrame:
    """The cells of every model's and length's confusion matrix that are not zero."""
    ids = trial.ids
    parts = []
    for result in results:
        for frames, pairs in result.named.items():
            cells, clips = np.unique(pairs, axis=0, return_counts=True)
            columns = {"participant_id": ids[cells[:, 0]], "named": ids[cells[:, 1]]}
            parts.append(
                pd.DataFrame(_named(result) | {"frames": frames, **columns, "clips": clips})
            )
    return pd.concat(parts, ignore_index=True)


def matches(trial: Trial, result: TrialResult) -> pd.DataFrame:
    """Whom each whole test scan resembles most, and by how much its owner leads the rest."""
    scans = np.arange(len(trial.scans))
    scores = result.whole
    own = scores[scans, trial.truth]
    others = scores.copy()
    others[scans, trial.truth] = -np.inf
    return pd.DataFrame(
        _named(result)
        | {
            "scan": [scan.name for scan in trial.scans],
            "participant_id": trial.ids[trial.truth],
            "looks_like": trial.ids[scores.argmax(axis=1)],
            "own_rank": 1 + (others > own[:, None]).sum(axis=1),
            "margin": own - others.max(axis=1),
            "volumes": [len(each.values) for each in trial.stretches],
            "mean_fd": np.array([scan.mean_fd for scan in trial.scans], float),
        }
    )


def _losses(results: Sequence[TrialResult]) -> dict[str, pd.DataFrame]:
    """The table of the networks' losses by epoch, if any network ran."""
    parts = []
    for result in results:
        losses = result.trained.losses
        if losses is not None:
            epochs = np.arange(len(losses)) + 1
            columns = {"epoch": epochs, "loss": losses[:, 0], "held_back": losses[:, 1]}
            parts.append(pd.DataFrame(_named(result) | columns))
    return {"training": pd.concat(parts, ignore_index=True)} if parts else {}


def _named(result: TrialResult) -> dict[str, object]:
    return {"model": result.method.name, "k": result.method.k or np.nan}


def _share(part: float, whole: float) -> float:
    return part / whole if whole else np.nan


def run_identify(input_dir: Path, output_dir: Path, settings: GroupSettings) -> None:
    """Read the participant outputs in `output_dir`, and write `group/<name>` there."""
    names = method_names(settings.models)
    work = cache_for(output_dir, settings).work
    outputs = load_outputs(output_dir, settings, input_dir, work)
    if "input_matrix" in outputs.settings:
        raise InputError(
            "--analysis identify needs time series, but the input was ready-made correlation "
            "matrices. Give the participant level the series."
        )
    repeats = divide_scans(outputs.scans, outputs.left_out, settings.train_session)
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
    on_torch = any(method.is_network for method in chosen)
    compute = compute.with_device_resolved() if on_torch else replace(compute, device="cpu")
    runs = trial.enrolment.runs
    data = runs.values, runs.starts, runs.owners, trial.enrolment.people
    epochs = settings.identify_epochs
    seed = settings.random_seed
    read = str(settings.only(NetworkSettings))
    work = work.within(read, epochs, seed, compute.device, checksum(*data))
    training = ClipTraining(settings, epochs, seed, compute.device, work)
    by_method = _run(trial, everything, compute, training)
    results = [by_method[method] for method in chosen]
    primary = chosen[0]
    judge = by_method[JUDGE]
    found = _tables(trial, results, judge)
    if not can_judge(trial, judge):
        notes.append(UNJUDGED)
        log.warning("%s", UNJUDGED)
    cohort = found["cohort"]
    reasons = zip(cohort["participant_id"], cohort["reason"], strict=True)
    cohort["cause"] = [outputs.causes.get(*each) for each in reasons]
    with staged(output_dir, settings.name) as folder:
        for name, table in found.items():
            write_result(folder, f"identify/{name}", table)
        counts = confusion(trial, results[0])
        sidecar = sections()["identify/confusion"] | {"Model": primary.name, "K": primary.k}
        write_matrix(folder / "confusion.tsv", counts, trial.ids.tolist(), sidecar)
        record = _record(trial, outputs, results, judge, notes)
        write_settings(folder, settings, outputs, record, compute.device)
    _summarise(found["identification"], found["suspects"])


def _check_gaps(trial: Trial, chosen: Sequence[Method]) -> None:
    unknown = [scan.name for scan in trial.repeats.scans if not scan.gaps_known]
    networks = [method.name for method in chosen if method.is_network]
    if unknown and networks:
        raise InputError(
            f"{networks[0]} needs to know which volumes are neighbours, but {unknown[0]} had "
            "censored volumes removed without a record of which. Use likelihood or fingerprint."
        )


def _run(
    trial: Trial, chosen: Sequence[Method], compute: Compute, training: ClipTraining
) -> dict[Method, TrialResult]:
    with ExitStack() as stack:
        if any(method.is_network for method in chosen):
            from bids_ecgcn.models.nets.training import single_threaded

            stack.enter_context(single_threaded())
        trained = compute.map(
            lambda method: method.enrol(trial.enrolment, training),
            chosen,
            "Training",
            portable=True,
        )
        pairs = zip(chosen, trained, strict=True)
        return {method: run_method(trial, method, each, compute) for method, each in pairs}


def _tables(
    trial: Trial, results: Sequence[TrialResult], judge: TrialResult
) -> dict[str, pd.DataFrame]:
    accuracy = accuracy_table(trial, results)
    method = results[0].method
    if not accuracy["clips"].any():
        least = method.least_frames
        raise InputError(f"{method.name} needs clips of {least} frames or more; raise --frames.")
    return {
        "identification": accuracy,
        "suspects": suspects(trial, judge),
        "cohort": trial.repeats.table(),
        "confusions": clip_confusions(trial, results),
        "matches": pd.concat([matches(trial, each) for each in results]),
        **_losses(results),
    }


def _notes(trial: Trial) -> list[str]:
    """What a reader must know about these data to judge the figures."""
    repeats = trial.repeats
    notes = [f"{name} is not used: it {reason}" for name, reason in repeats.unused.items()]
    for copies in identical([scan.series for scan in repeats.scans]):
        names = listing(repeats.scans[position].name for position in copies)
        notes.append(f"{names} hold the same values, so one is filed under the wrong person.")
    within = [person.id for person in repeats.people if not person.across_sessions]
    if within:
        notes.append(
            "Trained and tested within one session, which is easier than across sessions: "
            f"{listing(within)}."
        )
    missing = (~repeats.regions).sum()
    if missing:
        notes.append(f"Regions that a scan lacks are used for nobody: {missing} of them.")
    if not all(scan.gaps_known for scan in repeats.scans):
        notes.append(
            "Censored volumes were removed from the input without a record of which, so a clip is "
            "that many consecutive rows, and may span more time."
        )
    longest = max(each.lengths.max() for each in trial.stretches)
    too_long = [frames for frames in trial.frames if frames > longest]
    if too_long:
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
    if dry_run:
        for person in trial.repeats.people:
            training = listing(scan.name for scan in person.training)
            test = listing(scan.name for scan in person.test)
            log.info("Would train on %s, and test on %s.", training, test)


def _record(
    trial: Trial,
    outputs: ParticipantOutputs,
    results: Sequence[TrialResult],
    judge: TrialResult,
    notes: Sequence[str],
) -> IdentificationRecord:
    def described(result: TrialResult) -> IdentifierRecord:
        method = result.method
        trained = result.trained
        return IdentifierRecord(
            name=method.name, k=method.k, chosen=trained.chosen, notes=trained.notes
        )

    repeats = trial.repeats
    times = {scan.repetition_time for scan in repeats.scans}
    return IdentificationRecord(
        models=[described(result) for result in results],
        suspects_model=described(judge),
        mismatches=int(np.sum(judge.whole.argmax(axis=1) != trial.truth)),
        frames=trial.frames,
        people=len(repeats.people),
        people_across_sessions=sum(person.across_sessions for person in repeats.people),
        test_scans=len(trial.scans),
        atlas=outputs.atlas.name,
        regions=repeats.regions.sum(),
        unused_regions=np.array(outputs.atlas.names)[~repeats.regions].tolist(),
        repetition_time=times.pop() if len(times) == 1 else None,
        held_back=HELD_BACK,
        notes=notes,
    )


def _summarise(accuracy: pd.DataFrame, doubted: pd.DataFrame) -> None:
    for (model, k), rows in accuracy.groupby(["model", "k"], sort=False, dropna=False):
        curve = [f"{r.frames}: {r.accuracy:.0%}" for r in rows.itertuples() if r.clips]
        name = model if np.isnan(k) else f"{model} (k = {k:.0f})"
        log.info("Accuracy of %s by frames: %s", name, ", ".join(curve) or "no clip")
    for row in doubted.itertuples():
        log.warning("%s looks more like %s than %s.", row.scan, row.looks_like, row.participant_id)
