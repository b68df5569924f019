"""`bids-ecgcn-tools`: the demo, `combine`, atlas downloads, the descriptor and Slurm jobs."""

import json
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import click

from bids_ecgcn import __version__
from bids_ecgcn.cli.app import run_level, sections, settings_of, typed
from bids_ecgcn.cli.command import BidsCommand, run, to_option
from bids_ecgcn.cli.config import Config
from bids_ecgcn.cli.manual import descriptor
from bids_ecgcn.core.errors import InputError
from bids_ecgcn.settings import GroupSettings, ParticipantSettings


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, "--version", "-v", message="bids_ecgcn %(version)s")
def tools() -> None:
    """Try bids-ecgcn, combine cohorts' models, and prepare machines for it."""


@tools.command(cls=BidsCommand)
@click.argument("folder", metavar="DIR", type=click.Path(path_type=Path, file_okay=False))
@click.option("--subjects", type=click.IntRange(20, 1000), default=40, show_default=True)
@click.option("--data-only", is_flag=True, help="Only simulate; run neither level.")
@click.option("--trial", is_flag=True, help="Only simulate a trial's series, in DIR/series.")
def demo(folder: Path, subjects: int, data_only: bool, trial: bool) -> int:
    """Simulate a small study and analyse it, with no download.

    DIR must be new, empty or an earlier demo's. The data go to DIR/fmriprep, and the results to
    DIR/bids_ecgcn.
    """
    from bids_ecgcn.demo import claim, simulate, simulate_trial

    claim(folder)
    if trial:
        click.echo(f"Simulating a trial of {subjects} people in {folder / 'series'}")
        for source, target, treated, otherwise in simulate_trial(
            folder / "series", subjects
        ).values:
            way = "strengthens" if treated > otherwise else "weakens"
            click.echo(f"The drug {way} the connection of {source} and {target}.")
        return 0
    click.echo(f"Simulating {subjects} subjects in {folder / 'fmriprep'}", err=True)
    study = simulate(folder / "fmriprep", subjects)
    output = folder / "bids_ecgcn"
    if data_only:
        click.echo(f"Atlas: {study.atlas}")
        return 0
    # An earlier demo may have left more subjects here.
    labels = tuple(study.series) if len(list(study.root.glob("sub-*"))) > subjects else ()
    participant = ParticipantSettings(
        atlas=(study.atlas,), participant_label=labels, overwrite=True
    )
    for settings in (participant, GroupSettings(participant_label=labels)):
        code = run_level(study.root, output, settings)
        if code:
            return code
    click.echo("Planted connections, to look for in the report:")
    for source, target, control, patient in study.planted.to_numpy():
        click.echo(f"  {source} -> {target} ({'up' if patient > control else 'down'} in patients)")
    click.echo(
        "Relevance finds each pair of regions, either way round; orientation gives the arrow."
    )
    click.echo(f"Report: {(output / 'group_main.html').absolute()}")
    return 0


@tools.command(cls=BidsCommand)
@click.argument("folder", metavar="OUT_DIR", type=click.Path(path_type=Path, file_okay=False))
@click.argument("models", metavar="MODEL_DIR...", nargs=-1, type=click.Path(path_type=Path))
def combine(folder: Path, models: tuple[Path, ...]) -> None:
    """Make one model, and one meta-analysis of connections, from several cohorts' models.

    Each MODEL_DIR is a cohort's group/<name>/model, or a model that was combined before. OUT_DIR
    must be new, empty or an earlier result of this command.
    """
    from bids_ecgcn.analyses.consortium import run_combine
    from bids_ecgcn.report.consortium import write_consortium_page

    run_combine(folder, models)
    page = write_consortium_page(folder)
    click.echo(f"Model: {(folder / 'model').absolute()}")
    click.echo(f"Report: {page.absolute()}")


@tools.command("fetch-atlases", cls=BidsCommand)
@click.argument("names", nargs=-1)
@click.option("--atlas", multiple=True, metavar="NAME...", help="The same as NAMES.")
def fetch_atlases(names: tuple[str, ...], atlas: tuple[str, ...]) -> None:
    """Download atlases, for a machine that is offline.

    NAMES are Yeo114, Yeo17, Schaefer100 to Schaefer1000, TianS1 and TianS2. Default: all. The
    files go to the folder that BIDS_ECGCN_ATLASES names, or else to the user's cache.
    """
    from bids_ecgcn.inputs.atlases import fetch_atlases

    folder = fetch_atlases(names + atlas)
    click.echo(f"The atlases are in {folder}. Set BIDS_ECGCN_ATLASES to it, or to a copy of it.")


@tools.command("descriptor", cls=BidsCommand)
@click.option("--no-container", is_flag=True, help="Describe this installation, not the image.")
def print_descriptor(no_container: bool) -> None:
    """Print the Boutiques descriptor."""
    click.echo(json.dumps(descriptor(container=not no_container), indent=2))


_NOT_FOR_JOBS = ("nprocs", "scheduler", "dry_run", "reports_only")
_OWN_IMAGE = ("APPTAINER_CONTAINER", "SINGULARITY_CONTAINER")
_COUNT = click.IntRange(min=1)


def _app_options() -> list[click.Parameter]:
    """The app's own options, which `slurm` passes on and leaves out of its help."""
    settings = [setting for each in sections().values() for setting in each]
    options = [to_option(each) for each in settings if each.name not in _NOT_FOR_JOBS]
    for option in options:
        option.hidden = True
    preset = click.Option(["--preset"], type=click.Choice(["paper"]), hidden=True)
    return [*options, preset, click.Option(["--config"], type=Path, hidden=True)]


def _like(pattern: str, example: str, metavar: str) -> dict[str, Any]:
    """Make an option match `pattern`. It goes into an #SBATCH line, which has no quoting."""

    def checked(_context: click.Context, _option: click.Parameter, text: str | None) -> str | None:
        if text is not None and not re.fullmatch(pattern, text, re.ASCII | re.IGNORECASE):
            raise click.BadParameter(f"give it as {example}, not {text!r}.")
        return text

    return {"callback": checked, "metavar": metavar}


_TIME = _like(r"(\d+-)?\d+(:\d+){0,2}", "minutes, 2:00:00 or 1-12", "TIME")
_SIZE = _like(r"0|\d+[KMGT]B?|\d{3,}", "4G or 500M", "SIZE")


@tools.command(cls=BidsCommand, params=_app_options(), context_settings={"show_default": True})
@click.argument("input_dir", type=click.Path(path_type=Path))
@click.argument("output_dir", type=click.Path(path_type=Path, file_okay=False))
@click.option("--submit", is_flag=True, help="Also submit the jobs.")
@click.option(
    "--scripts",
    "folder",
    type=click.Path(path_type=Path, file_okay=False),
    help="Where scripts and logs go. Default: OUTPUT_DIR_slurm.",
)
@click.option(
    "--image",
    type=click.Path(path_type=Path, resolve_path=True),
    envvar=_OWN_IMAGE,
    help="The Apptainer image. Default: the one that this runs in; with none, this installation.",
)
@click.option("--module", multiple=True, metavar="NAME...", help="Modules that jobs load first.")
@click.option("--partition", metavar="NAME")
@click.option("--account", metavar="NAME")
@click.option("--time", help="Of a participant job. Default: 15 minutes a subject.", **_TIME)
@click.option("--mem", default="4G", help="Of a participant job.", **_SIZE)
@click.option("--cpus", type=_COUNT, default=1, help="Of a participant job.")
@click.option("--group-time", default="4:00:00", **_TIME)
@click.option("--group-mem", default="16G", **_SIZE)
@click.option("--group-cpus", type=_COUNT, default=4)
@click.option("--max-jobs", type=_COUNT, default=200, help="With more subjects, jobs take several.")
@click.option("--at-once", type=_COUNT, help="The most participant jobs that run at one time.")
@click.option("--no-group", is_flag=True, help="Only the participant level.")
@click.option("--group-anyway", is_flag=True, help="Run the group job even if subjects fail.")
@click.option(
    "--sbatch", multiple=True, metavar="OPTION", help="For every job, as --sbatch=--qos=short."
)
@click.option("--group-sbatch", multiple=True, metavar="OPTION", help="For the group job.")
def slurm(
    input_dir: Path,
    output_dir: Path,
    folder: Path | None,
    submit: bool,
    no_group: bool,
    config: Path | None,
    **options: Any,
) -> int:
    """Write Slurm jobs for the subjects that are not finished, and a group job after them.

    Options of bids-ecgcn, such as --atlas or --models, go to the level that takes them. Run the
    same command again to resubmit what is missing.
    """
    from bids_ecgcn.cli.slurm import Plan, Site, check_group, missing, scripts, write_scripts

    site = Site(**{each.name: options[each.name] for each in fields(Site)})
    stray = [each for each in site.sbatch + site.group_sbatch if not each.startswith("-")]
    if stray:
        raise InputError(f"--sbatch takes whole options, as --sbatch=--qos=short, not {stray[0]}.")
    _check_image(site.image)
    if submit and not shutil.which("sbatch"):
        raise InputError("There is no sbatch here; drop --submit, and run submit.sh where it is.")
    input_dir = _absolute(input_dir)
    output_dir = _absolute(output_dir)
    folder = _absolute(folder or output_dir.with_name(f"{output_dir.name}_slurm"))
    if "\\" in str(folder):
        raise InputError(f"Slurm cannot log to {folder}; give --scripts a path with no backslash.")
    file = Config.read(config) if config else None

    def given(level: str) -> dict[str, Any]:
        own = file.options(level, typed(options), input_dir, output_dir) if file else typed(options)
        return {name: value for name, value in own.items() if name not in _NOT_FOR_JOBS}

    group = None if no_group else settings_of(GroupSettings, given("group"))
    participant = settings_of(ParticipantSettings, given("participant"))
    subjects, outdated = missing(input_dir, output_dir, participant)
    if group:
        check_group(input_dir, output_dir, group, participant.pattern)
    elif not subjects:
        click.echo("There is nothing to submit.")
        return 0
    plan = Plan(file.path.absolute(), typed(options)) if file and not file.is_record else None
    write_scripts(folder, scripts(input_dir, output_dir, subjects, outdated, group, site, plan))
    command = ["bash", str(folder / "submit.sh")]
    if submit:
        return subprocess.run(command).returncode
    click.echo(f"Submit the jobs with: {shlex.join(command)}")
    return 0


def _check_image(image: Path | None) -> None:
    """Refuse an image that jobs will not find. Inside a container, its path may be unseen."""
    if image and image.parent.name.startswith("rootfs-"):
        raise InputError(
            f"This container was unpacked to {image}, which goes when it ends; give --image the "
            "SIF file or a lasting folder."
        )
    if image and not image.exists() and os.environ.keys().isdisjoint(_OWN_IMAGE):
        raise InputError(f"--image {image} does not exist.")


def _absolute(path: Path) -> Path:
    """Links stay as they are named, since nodes may know a folder only by that name."""
    return path.resolve() if ".." in path.parts else path.absolute()


def main(args: Sequence[str] | None = None) -> None:
    run(tools, "bids-ecgcn-tools", args)
