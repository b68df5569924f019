"""Choose among the denoising strategies that the participant level has extracted."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from bids_ecgcn.core.errors import InputError, listing
from bids_ecgcn.settings.strategy import GSR, RAW
from bids_ecgcn.store.records import RunRecord, Status
from bids_ecgcn.store.status import SubjectStatus


def extracted(statuses: Iterable[SubjectStatus]) -> list[str]:
    """Their names, the first strategy first. Parcellated input has none."""
    records = [run for status in statuses for run in (*status.runs, *status.further)]
    records.sort(key=lambda record: record.strategy)
    return list(dict.fromkeys(run.denoising.name for run in records if run.denoising))


def chosen(
    statuses: Mapping[str, SubjectStatus], denoise: Sequence[str]
) -> dict[str, SubjectStatus]:
    """Each subject with the runs of `--denoise`, or else of the first strategy."""
    known = extracted(statuses.values())
    if not denoise or (denoise[0] == RAW and not known):
        return dict(statuses)
    # One set of options serves both levels, and --gsr may have been among them.
    names = [name + GSR if name not in known and name + GSR in known else name for name in denoise]
    if absent := [name for name in names if name not in known]:
        name = absent[0]
        how = f"with {listing(known)}" if known else "without it"
        raise InputError(
            f"--denoise applies at the participant level, and the outputs were made {how}, not "
            f"with {name}. Leave it out"
            + (f", or add it there with --denoise {known[0]} {name}." if known else ".")
        )
    return {
        subject: replace(each, runs=under(each, names[0])) for subject, each in statuses.items()
    }


def under(status: SubjectStatus, name: str) -> list[RunRecord]:
    """A record of each run and atlas. One that lacks the strategy counts as failed."""
    further = {(run.name, run.atlas): run for run in status.further if run.strategy == name}
    return [_own(first, further.get((first.name, first.atlas)), name) for first in status.runs]


def _own(first: RunRecord, further: RunRecord | None, name: str) -> RunRecord:
    if first.denoising and first.denoising.name == name:
        return first
    if further or first.status is Status.FAILED:
        return further or first
    reason = f"It has no series of {name}; name that in --denoise at the participant level."
    return RunRecord(first.entities, first.atlas, Status.FAILED, reason, strategy=name)
