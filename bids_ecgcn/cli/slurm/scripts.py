"""The text of the Slurm scripts. Every value is quoted for the shell as it enters a template."""

import os
import shlex
import shutil
import sysconfig
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from bids_ecgcn.core.errors import InputError
from bids_ecgcn.inputs.atlases.files import FOLDER_VARIABLE, atlas_folder, templateflow_home
from bids_ecgcn.inputs.atlases.names import parts, standard_name
from bids_ecgcn.inputs.phenotypes.participants import table_roots
from bids_ecgcn.settings import CommonSettings, GroupSettings, ParticipantSettings

MINUTES_PER_SUBJECT = 15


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


def scripts(
    input_dir: Path,
    output_dir: Path,
    subjects: Sequence[ParticipantSettings],
    outdated: Sequence[Path],
    group: GroupSettings | None,
    site: Site,
) -> dict[str, str]:
    """Each script's text by its name. A level with nothing to do has none."""
    named = {"--partition": site.partition, "--account": site.account}
    gpu = bool(group and group.device == "cuda")
    values = {
        "site": site,
        "subjects": [_arguments(each) for each in subjects],
        "group": group and _arguments(group),
        "outdated": outdated if site.group_anyway else [],
        "has_group": group is not None,
        "folders": [input_dir, output_dir],
        "output_dir": output_dir,
        "gpu": gpu,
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


def _sets_memory(options: Sequence[str]) -> bool:
    """sbatch stops if --mem, even in a script, meets --mem-per-cpu or --mem-per-gpu."""
    return any(option.startswith("--mem-per-") for option in options)


def _quoted(value: Any) -> str:
    return shlex.join(map(str, value if isinstance(value, list | tuple) else [value]))


def _arguments(settings: CommonSettings) -> list[str]:
    """The options that give these settings, in whatever folder they are run."""
    paths: dict[str, Any] = _paths(settings)
    paths["regions"] = tuple(path.absolute() for path in settings.regions)
    if isinstance(settings, ParticipantSettings):
        joined = ([_atlas_file(part) or part for part in parts(spec)] for spec in settings.atlas)
        paths["atlas"] = tuple("+".join(map(str, each)) for each in joined)
    return settings.arguments(vars(settings) | paths, attached=True)


def _paths(settings: CommonSettings) -> dict[str, Path]:
    return {
        name: each.absolute() for name, each in vars(settings).items() if isinstance(each, Path)
    }


def _atlas_files(settings: CommonSettings) -> list[Path]:
    specs = settings.atlas if isinstance(settings, ParticipantSettings) else ()
    return list(filter(None, (_atlas_file(part) for spec in specs for part in parts(spec))))


def _atlas_file(spec: str) -> Path | None:
    """For parcellated input, an atlas is a name, of no file."""
    path = Path(spec).expanduser()
    return path.absolute() if path.is_file() and not standard_name(spec) else None


def _binds(folders: Sequence[Path]) -> list[str]:
    """The outermost of the folders, both as named and where their links lead."""
    both = {form for each in folders for form in (Path(os.path.abspath(each)), each.resolve())}  # noqa: PTH100
    outermost = sorted(str(each) for each in both if both.isdisjoint(each.parents))
    if unusable := [each for each in outermost if set(each) & set(',:"\\\n')]:
        raise InputError(
            f"Apptainer cannot bind {unusable[0]!r}; rename it without commas, colons, double "
            "quotes, backslashes or line breaks."
        )
    return [word for each in outermost for word in ("--bind", each)]


def _program() -> str:
    beside = shutil.which("bids-ecgcn", path=sysconfig.get_path("scripts"))
    return beside or shutil.which("bids-ecgcn") or "bids-ecgcn"
