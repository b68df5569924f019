"""Write a study's Slurm scripts: an array of participant jobs, and a group job after them.

Both levels' options are checked here first, so that no job fails on them after hours in the queue.
The scripts' text is in templates/.
"""

import logging
import os
import re
import shlex
import shutil
import sysconfig
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined

from bids_ecgcn.cohort.change import at_first_visit
from bids_ecgcn.cohort.enrolment import EnrolmentSettings, read_roster
from bids_ecgcn.cohort.phenotypes import categories
from bids_ecgcn.core.errors import InputError, listing
from bids_ecgcn.core.tables import read_json, sweep, write_text
from bids_ecgcn.group import check_analysis
from bids_ecgcn.inputs.atlases import parts, standard_name
from bids_ecgcn.inputs.atlases.files import FOLDER_VARIABLE, atlas_folder, templateflow_home
from bids_ecgcn.inputs.bids.discovery import find_dataset, find_subject
from bids_ecgcn.inputs.bids.names import Selection
from bids_ecgcn.inputs.phenotypes.participants import read_visits, table_roots
from bids_ecgcn.participant.plan import ParticipantPlan, SubjectJob
from bids_ecgcn.participant.run import ParticipantCall, kept_result
from bids_ecgcn.settings import CommonSettings, GroupSettings, ParticipantSettings
from bids_ecgcn.settings.option import as_words, flag
from bids_ecgcn.store import runs as status
from bids_ecgcn.store.group import check_replaceable, check_same_question
from bids_ecgcn.store.manifest import Manifest, has_page
from bids_ecgcn.store.runs import Status

MINUTES_PER_SUBJECT = 15
SCRIPTS = ("participant.sh", "group.sh", "submit.sh")
MARKER = ".bids_ecgcn_slurm"

log = logging.getLogger(__name__)


def missing(
    input_dir: Path, output_dir: Path, settings: ParticipantSettings
) -> tuple[list[ParticipantSettings], list[Path]]:
    """A call's settings for each unfinished subject, and the status files that it will renew."""
    plan = ParticipantPlan.of(input_dir, output_dir, settings)
    idle = [job.subject.name for job in plan.jobs if not (job.runs or job.subject.ambiguous)]
    if idle:
        log.warning("No run to take: %s.", listing(idle))
    jobs = [job for job in plan.jobs if job.runs or job.subject.ambiguous]
    model = plan.predictor.model.checksum if plan.predictor else None
    to_do = [job for job in jobs if not _finished(plan.call, model, job)]
    log.info("Subjects: %d finished, %d to do.", len(jobs) - len(to_do), len(to_do))
    outdated = {
        status.status_path(output_dir, job.subject.name, run.entities.get("ses"))
        for job in to_do
        for run in job.runs
    }
    return [_for_one(settings, job) for job in to_do], sorted(filter(Path.exists, outdated))


def check_group(
    input_dir: Path, output_dir: Path, settings: GroupSettings, pattern: str | None
) -> None:
    """Refuse what the group job would refuse, as far as names and tables already show it."""
    from bids_ecgcn.models.baselines import ACQUISITION
    from bids_ecgcn.models.identifiers import method_names
    from bids_ecgcn.models.registry import models_named

    check_analysis(settings)
    check_replaceable(output_dir, settings)
    if settings.analysis == "quality":
        return
    if settings.analysis == "identify":
        method_names(settings.models)
        return
    if settings.model:  # It needs no table, and the participant level has checked the model
        return
    models_named(settings.models)
    dataset = find_dataset(input_dir, pattern)
    selection = Selection.of(settings)
    scanned = {}
    for subject in dataset.subjects(settings.participant_label):
        runs = find_subject(dataset, subject, selection).selected
        scanned[subject] = {run.entities["ses"] for run in runs if "ses" in run.entities}
    if settings.change:
        scanned = {subject: own & set(settings.change) for subject, own in scanned.items()}
        stated = read_visits(input_dir, settings.participants_file, scanned, settings.key_columns)
        table, outcomes = at_first_visit(stated, settings.change, settings)
    else:
        table, outcomes, *_ = read_roster(input_dir, scanned, settings.only(EnrolmentSettings))
    check_same_question(output_dir, settings, outcomes.target([]))
    named = (*settings.phenotypes, *settings.adjusted_for, *settings.describe)
    for name in filter(None, (*named, settings.fold_column, settings.keep_together)):
        # Motion and the like are yet to be measured.
        if name.lower() not in ("none", "mean_fd", *ACQUISITION):
            categories(table, name)


@dataclass(frozen=True, kw_only=True)
class Site:
    """The options of `slurm` that are not the app's."""

    image: Path | None
    partition: str | None
    account: str | None
    time: str | None
    mem: str
    cpus: int
    group_time: str
    group_mem: str
    group_cpus: int
    max_jobs: int
    at_once: int | None
    group_anyway: bool
    module: tuple[str, ...]
    sbatch: tuple[str, ...]
    group_sbatch: tuple[str, ...]


class Plan(NamedTuple):
    """The TOML file of --config. The group job reads it too, and so records its checksum."""

    path: Path
    typed: Mapping[str, Any]  # The options of the command line

    def arguments(self, group: GroupSettings) -> list[str]:
        """The file, and the typed options, which override it even with a default's value."""
        words = [f"--config={self.path}"]
        if self.typed.get("preset"):
            words.append("--preset=paper")
        values = _from_any_folder(group)
        for name in (name for name in self.typed if name in values):
            given = [f"{flag(name)}={word}" for word in as_words(values[name])]
            words += [flag(name)] if values[name] is True else given
        return words


def scripts(
    input_dir: Path,
    output_dir: Path,
    subjects: Sequence[ParticipantSettings],
    outdated: Sequence[Path],
    group: GroupSettings | None,
    site: Site,
    plan: Plan | None = None,
) -> dict[str, str]:
    """Each script's text by its name. A level with nothing to do has none."""
    named = {"--partition": site.partition, "--account": site.account}
    values = {
        "site": site,
        "subjects": [_arguments(each) for each in subjects],
        "group": group and (plan.arguments(group) if plan else _arguments(group)),
        "outdated": outdated if site.group_anyway else [],
        "has_group": group is not None,
        "folders": [input_dir, output_dir],
        "output_dir": output_dir,
        "gpu": bool(group and group.device == "cuda"),
        "participant_mem": not _sets_memory(site.sbatch),
        "group_mem": not _sets_memory(site.sbatch + site.group_sbatch),
        "jobs": min(len(subjects), site.max_jobs),
        "minutes": MINUTES_PER_SUBJECT,
        "sbatch": [*(f"{name}={value}" for name, value in named.items() if value), *site.sbatch],
    }
    if site.image:
        levels = [*subjects[:1], *([group] if group else [])]
        paths = [path for each in levels for path in (*_paths(each).values(), *_atlas_files(each))]
        paths += [path.absolute() for each in levels for path in each.regions]
        paths += [path.absolute() for path in (group.borrow if group else ())]
        paths += [plan.path] if plan else []
        needed = [path if path.is_dir() else path.parent for path in paths]
        values["binds"] = _binds([*table_roots(input_dir), output_dir, *needed])
    else:
        atlases = {FOLDER_VARIABLE: atlas_folder(), "TEMPLATEFLOW_HOME": templateflow_home()}
        values["exports"] = [f"{name}={path.absolute()}" for name, path in atlases.items()]
        values["program"] = _program()
    templates = Environment(
        loader=PackageLoader(__package__),
        finalize=_quoted,
        undefined=StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
        comment_start_string="{##",  # Bash has ${#array[@]}
    )
    wanted = {"participant.sh": subjects, "group.sh": group, "submit.sh": True}
    return {n: templates.get_template(f"{n}.jinja").render(values) for n in wanted if wanted[n]}


def write_scripts(folder: Path, texts: Mapping[str, str]) -> None:
    """Write the scripts, and remove outdated ones. The marker file holds their checksums."""
    marker = folder / MARKER
    own = [name for name in SCRIPTS if (folder / name).exists()]
    if own and not marker.exists():
        raise InputError(f"{folder / own[0]} was not written by this tool; give another --scripts.")
    earlier = marker.read_text(encoding="utf-8") if marker.exists() else ""
    manifest = Manifest(folder, dict(re.findall(r"^(\S+) (\S+)$", earlier, re.MULTILINE)))
    write_text(marker, earlier)
    sweep(folder.iterdir())
    for name, text in texts.items():
        manifest.write(folder / name, text.encode())
        (folder / name).chmod(0o755)
    manifest.remove_outdated()
    write_text(marker, "".join(f"{name} {digest}\n" for name, digest in manifest.written.items()))


def _finished(call: ParticipantCall, model: str | None, job: SubjectJob) -> bool:
    """Whether the subject's job would change nothing. `model` is the checksum of --model."""
    output_dir = call.output_dir
    subject = job.subject
    earlier = status.read_status(output_dir, subject.name)
    if subject.ambiguous or not earlier.finished:
        return False
    if not call.settings.no_reports and not has_page(output_dir, subject.name):
        return False
    results = [kept_result(c, run) for c in call.under_each_strategy() for run in job.runs]
    records = [result.record if result else None for result in results]
    if job.withdrawn or not all(record in (*earlier.runs, *earlier.further) for record in records):
        return False
    if model is None or not any(record and record.status is Status.DONE for record in records):
        return True
    prediction = output_dir / subject.name / f"{subject.name}_prediction.json"
    return prediction.is_file() and read_json(prediction).get("ModelChecksum") == model


def _for_one(settings: ParticipantSettings, job: SubjectJob) -> ParticipantSettings:
    """One subject's settings. They name only its own sessions and tasks: others are refused."""

    def own(key: str, labels: tuple[str, ...]) -> tuple[str, ...]:
        present = {entities.get(key) for entities in job.entities}
        return tuple(label for label in labels if label in present) or labels

    return replace(
        settings,
        participant_label=(job.subject.name,),
        session_label=own("ses", settings.session_label),
        task_id=own("task", settings.task_id),
    )


def _sets_memory(options: Sequence[str]) -> bool:
    """sbatch stops if --mem, even in a script, meets --mem-per-cpu or --mem-per-gpu."""
    return any(option.startswith("--mem-per-") for option in options)


def _quoted(value: Any) -> str:
    return shlex.join(map(str, value if isinstance(value, list | tuple) else [value]))


def _arguments(settings: CommonSettings) -> list[str]:
    """The options that give these settings, in whatever folder they are run."""
    return settings.arguments(_from_any_folder(settings), attached=True)


def _from_any_folder(settings: CommonSettings) -> dict[str, Any]:
    """The settings' values, with absolute paths."""
    paths: dict[str, Any] = _paths(settings)
    paths["regions"] = tuple(path.absolute() for path in settings.regions)
    if isinstance(settings, GroupSettings):
        paths["borrow"] = tuple(path.absolute() for path in settings.borrow)
    if isinstance(settings, ParticipantSettings):
        joined = ([_atlas_file(part) or part for part in parts(spec)] for spec in settings.atlas)
        paths["atlas"] = tuple("+".join(map(str, each)) for each in joined)
    return vars(settings) | paths


def _paths(settings: CommonSettings) -> dict[str, Path]:
    return {
        name: each.absolute() for name, each in vars(settings).items() if isinstance(each, Path)
    }


def _atlas_files(settings: CommonSettings) -> list[Path]:
    specs = settings.atlas if isinstance(settings, ParticipantSettings) else ()
    return list(filter(None, (_atlas_file(part) for spec in specs for part in parts(spec))))


def _atlas_file(spec: str) -> Path | None:
    """The label image that `spec` names. None for a built-in atlas, or a name in the input."""
    path = Path(spec).expanduser()
    return path.absolute() if path.is_file() and not standard_name(spec) else None


def _binds(folders: Sequence[Path]) -> list[str]:
    """The outermost of the folders, both as named and where their links lead."""
    both = {form for each in folders for form in (Path(os.path.abspath(each)), each.resolve())}  # noqa: PTH100
    outermost = sorted(str(each) for each in both if both.isdisjoint(each.parents))
    unusable = [each for each in outermost if set(each) & set(',:"\\\n')]
    if unusable:
        raise InputError(
            f"Apptainer cannot bind {unusable[0]!r}; rename it without commas, colons, double "
            "quotes, backslashes or line breaks."
        )
    return [word for each in outermost for word in ("--bind", each)]


def _program() -> str:
    beside = shutil.which("bids-ecgcn", path=sysconfig.get_path("scripts"))
    return beside or shutil.which("bids-ecgcn") or "bids-ecgcn"
