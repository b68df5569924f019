"""Whether INPUT_DIR holds the data that the participant outputs were made from."""

import os
import zlib
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

from bids_ecgcn.core.errors import InputError, listing
from bids_ecgcn.inputs.bids.discovery import Dataset, find_dataset, find_subject
from bids_ecgcn.inputs.bids.selection import Selection, subject_folders
from bids_ecgcn.inputs.digests import Match, compare
from bids_ecgcn.inputs.processing import Processing, processing_of
from bids_ecgcn.store.records import RunRecord
from bids_ecgcn.store.status import results

# A study is judged by a few people, the same for every job of an array.
PEOPLE_COMPARED, PEOPLE_TRIED = 20, 200
MOST_CORRECTED = 0.75  # With a larger share of people changed, it is another study


def source_dataset(input_dir: Path | str | None, output_dir: Path) -> Dataset | None:
    """The data set in the group level's INPUT_DIR, which need hold no more than a table."""
    if input_dir is None or Path(input_dir).resolve() == output_dir.resolve():
        return None
    try:
        return find_dataset(Path(input_dir))
    except InputError:
        return None


def check_same_study(dataset: Dataset, output_dir: Path, remedy: str, may_grow: bool) -> None:
    """Refuse an input whose people have the ids of those in `output_dir`, but other data.

    If the outputs `may_grow`, new sessions can stand where the finished ones have been deleted.
    """
    finished = subject_folders(output_dir, ()) if output_dir.is_dir() else []
    spread = sorted(finished, key=lambda name: zlib.crc32(name.encode()))
    tried = islice((name for name in spread if holds(dataset, output_dir, name)), PEOPLE_TRIED)
    matches = (
        (name, _compare_person(dataset, name, results(output_dir, name), may_grow))
        for name in tried
    )
    known = dict(islice((each for each in matches if each[1] is not Match.ABSENT), PEOPLE_COMPARED))
    changed = sorted(name for name, match in known.items() if match is Match.CHANGED)
    if len(changed) <= MOST_CORRECTED * len(known):
        return
    if finished == changed[:1] == dataset.subjects():
        return  # One person alone is no study, and was corrected.
    raise InputError(
        f"{output_dir} was made from other data than {dataset.root} holds under the same ids: "
        f"{len(changed)} of the {len(known)} people compared differ ({listing(changed, 3)}). "
        + remedy
    )


def shares_data(dataset: Dataset, output_dir: Path) -> bool:
    """Whether the input holds any of the very files that those outputs were made from."""
    present = (name for name in subject_folders(output_dir, ()) if holds(dataset, output_dir, name))
    runs = (run for name in islice(present, PEOPLE_COMPARED) for run in results(output_dir, name))
    return any(compare_run(dataset, run) is Match.SAME for run in runs if run.fingerprint)


def holds(dataset: Dataset, output_dir: Path, subject: str) -> bool:
    """Whether the subject has a folder in the input or, outside BIDS, a file that was read."""
    if dataset.has(subject):
        return True
    made = (record.fingerprint for record in results(output_dir, subject))
    return any(os.path.lexists(dataset.root / next(iter(each.files))) for each in made if each)


def compare_run(dataset: Dataset, record: RunRecord) -> Match:
    """By its data or, failing that, its confounds. Sidecars and masks can be alike in any study."""
    assert record.fingerprint is not None
    data, *others = record.fingerprint.files
    confounds = [name for name in others if "_desc-confounds" in name and name.endswith(".tsv")]
    result = Match.ABSENT
    for name in (data, *confounds):
        match = compare(dataset.root / name, record.fingerprint.files[name])
        if match in (Match.SAME, Match.CHANGED):
            return match
        if match is Match.UNSURE:
            result = match
    return result


def unrecorded_processing(dataset: Dataset, record: RunRecord) -> Processing | None:
    """Format 1 did not record it, but the input may still tell."""
    paths = [dataset.root / name for name in record.quality.source_files or ()]
    # Of XCP-D's sidecars, format 1 could take one that states neither the TR nor the denoising.
    if record.quality.repetition_time is None and any("_bold.json" in p.name for p in paths):
        return None
    try:
        return processing_of(paths) if paths else None
    except InputError:
        return None


def _compare_person(
    dataset: Dataset, name: str, records: Sequence[RunRecord], may_grow: bool
) -> Match:
    matches = {compare_run(dataset, record) for record in records}
    if matches & {Match.SAME, Match.UNSURE}:
        return Match.SAME
    if Match.CHANGED in matches:
        return Match.CHANGED
    # No file has its old name. The folder may hold the same data under new names, or other data.
    made = [record.fingerprint for record in records if record.fingerprint]
    sessions = {record.entities.get("ses") for record in records}
    new = []
    for run in find_subject(dataset, name, Selection()).found if made else ():
        session = run.entities.get("ses")
        if may_grow and session and None not in sessions and session not in sessions:
            continue
        for file in run.series if records[0].parcellated else run.images:
            if any(compare(file.path, e.data_digest) in (Match.SAME, Match.UNSURE) for e in made):
                return Match.SAME
            new.append(file.path.relative_to(dataset.root).as_posix())
    known = {path for each in made for path in (*each.files, *each.alternatives)}
    return Match.CHANGED if set(new) - known else Match.ABSENT
