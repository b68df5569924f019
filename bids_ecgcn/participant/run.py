"""One run: skip it if it is finished; else estimate, write, and record what became of it."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from bids_ecgcn import __version__
from bids_ecgcn.core.data import Array
from bids_ecgcn.core.errors import InputError, RunExcluded
from bids_ecgcn.core.tables import FORMAT_VERSION
from bids_ecgcn.inputs.bids.discovery import Dataset
from bids_ecgcn.inputs.bids.runs import Run, atlas_of
from bids_ecgcn.participant.measures import MEASURES
from bids_ecgcn.participant.series import Findings, from_images, from_table
from bids_ecgcn.settings import ParticipantSettings
from bids_ecgcn.settings.participant import DENOISING
from bids_ecgcn.store import status
from bids_ecgcn.store.derivatives import RunFiles
from bids_ecgcn.store.status import DONE, EXCLUDED, FAILED, Inputs, Record

if TYPE_CHECKING:
    from bids_ecgcn.inputs.atlases import Parcellation

_RULES = ("max_mean_fd", "min_seconds")
_SOLVER = ("ec_alpha", "ec_tolerance")
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Context:
    """What every run of one call shares."""

    dataset: Dataset
    output_dir: Path
    settings: ParticipantSettings
    parcellation: "Parcellation | None"  # Only for images; a dry run loads no named atlas

    def shaping(self, run: Run) -> dict[str, Any]:
        """The settings that shape a run's series, and so must agree across a study."""
        names: tuple[str, ...] = _RULES
        if run.parcellated:
            file = run.data[0]
            chosen = {"input": "parcellated", "atlas": atlas_of(file), "input_desc": file.desc}
        else:
            chosen = {"input": "images"}
            if self.parcellation:
                chosen["atlas"] = self.parcellation.atlas.name
                chosen["atlas_fingerprint"] = self.parcellation.fingerprint
            denoising = () if self.settings.denoise == "none" else DENOISING
            names = ("denoise", *denoising, "min_coverage", *_RULES)
        return chosen | self._values(names)

    def _values(self, names: Iterable[str]) -> dict[str, Any]:
        values = {name: getattr(self.settings, name) for name in names}
        return {k: list(v) if isinstance(v, tuple) else v for k, v in values.items()}

    def fingerprint(self, run: Run) -> Inputs:
        if run.problem:
            return {}
        others = [__version__, run.repeats_others, self.dataset.generator, self.dataset.simulated]
        return {
            "Settings": [FORMAT_VERSION, self.shaping(run), *others, self._values(_SOLVER)],
            "Choices": self._choices(),
            "Files": {self.relative(path): status.file_digest(path) for path in run.paths},
            "Renderings": [self.relative(path) for path in run.renderings],
        }

    def relative(self, path: Path) -> str:
        return path.relative_to(self.dataset.root).as_posix()

    def _choices(self) -> list[Any]:
        """What else the call says, as far as that can be compared with no input at hand."""
        files = (self.settings.atlas, self.settings.bids_filter_file or "")
        names = [Path(file).name.lower() for file in files]
        return [FORMAT_VERSION, *names, self._values(("space", *_SOLVER))]

    def asks_for(self, record: Record, made: Inputs) -> bool:
        """Whether an earlier result was made with this call's settings."""
        now = self._values(("denoise", *DENOISING, "min_coverage", *_RULES))
        if self.parcellation:
            now["atlas_fingerprint"] = self.parcellation.fingerprint
        same = all(now.get(name, value) == value for name, value in record["Settings"].items())
        return same and made["Choices"] == self._choices()


def process_run(context: Context, run: Run, inputs: Inputs) -> Record:
    """Never raises for what is wrong with the run itself: one bad run must not stop the others."""
    record = status.new_record(run.entities, FAILED, run.problem)
    if not run.problem:
        shaping = context.shaping(run)
        files = RunFiles(context.output_dir, run.entities, shaping["atlas"])
        staying = files.existing()  # A failure deletes nothing that was there
        try:
            record, staying = _attempt(context, run, files, shaping)
        except Exception as error:
            log.debug("%s failed", run.name, exc_info=True)
            record["Reason"] = explain(error, context)
        files.remove_all_but(staying)
    if record["Status"] == FAILED and status.last_result(context.output_dir, run.entities):
        record["Reason"] += (
            " Its earlier outputs, of other inputs or settings, are kept but unused."
        )
    status.write_receipt(context.output_dir, record, inputs)
    return record


def explain(error: Exception, context: Context) -> str:
    """One line, with no absolute path: reasons are written to the outputs."""
    known = isinstance(error, InputError | OSError)
    text = str(error) if known else f"Unexpected {type(error).__name__}: {error}"
    text = " ".join(text.split())
    for folder in sorted(map(str, (context.dataset.root, context.output_dir)), key=len)[::-1]:
        text = text.replace(f"{folder}/", "")
    return text


def _attempt(
    context: Context, run: Run, files: RunFiles, shaping: dict[str, Any]
) -> tuple[Record, list[Path]]:
    found, settings = Findings(), context.settings
    found.facts["SourceFiles"] = [context.relative(path) for path in run.paths]
    record, tables = status.new_record(run.entities, DONE), []
    try:
        if run.parcellated:
            series = from_table(run, context.dataset.generator, settings, found)
        else:
            assert context.parcellation is not None
            series = from_images(run, context.parcellation, settings, found)
    except RunExcluded as exclusion:
        record = status.new_record(run.entities, EXCLUDED, str(exclusion))
    else:
        tables = _write_measures(series, files, settings, found)
        tables.append(files.write_series(series, found.names, found.facts | {"Settings": shaping}))
    written = [*tables, *(path.with_suffix(".json") for path in tables)]
    if found.arrays:
        written.append(files.write_quality(found.arrays))
    record |= {"Simulated": True} if context.dataset.simulated else {}
    record["Settings"] = shaping
    record["Facts"] = {
        k: v for k, v in found.facts.items() if v is not None and k != "RegionCoverage"
    }
    record["Outputs"] = {path.name: status.checksum(path) for path in sorted(written)}
    return record, written


def _write_measures(
    series: Array, files: RunFiles, settings: ParticipantSettings, found: Findings
) -> list[Path]:
    estimates = []  # All are made before the first replaces an earlier output.
    for name, measure in MEASURES.items():
        if measure.lagged and not found.facts["CensoringKnown"]:
            reason = "Volumes may have been removed at unknown places, so rows cannot be paired."
            found.facts.setdefault("SkippedMeasures", {})[name] = reason
            continue
        matrix, details = measure.estimate(series, settings)
        if measure.lagged and np.isnan(matrix).all():
            reason = "Too few kept volumes are neighbours in time."
            found.facts.setdefault("SkippedMeasures", {})[name] = reason
            continue
        if details.get("Converged") is False:
            found.facts.setdefault("UnconvergedMeasures", []).append(name)
        estimates.append((name, matrix, found.names, measure.sidecar | details))
    return [files.write_matrix(*each) for each in estimates]
