"""`bids-ecgcn-tools`: what is needed around the app."""

import json
from collections.abc import Sequence
from pathlib import Path

import click

from bids_ecgcn import __version__
from bids_ecgcn.cli.app import run_level
from bids_ecgcn.cli.command import BidsCommand, run
from bids_ecgcn.cli.descriptor import descriptor
from bids_ecgcn.cli.slurm.command import slurm
from bids_ecgcn.settings import GroupSettings, ParticipantSettings


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, "--version", "-v", message="bids_ecgcn %(version)s")
def tools() -> None:
    """Try bids-ecgcn, and prepare machines for it."""


@tools.command(cls=BidsCommand)
@click.argument("folder", metavar="DIR", type=click.Path(path_type=Path, file_okay=False))
@click.option("--subjects", type=click.IntRange(20, 1000), default=40, show_default=True)
@click.option("--data-only", is_flag=True, help="Only simulate; run neither level.")
def demo(folder: Path, subjects: int, data_only: bool) -> int:
    """Simulate a small study and analyse it, with no download.

    DIR must be new, empty or an earlier demo's. The data go to DIR/fmriprep, and the results to
    DIR/bids_ecgcn.
    """
    from bids_ecgcn.demo import claim, simulate

    claim(folder)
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
        if code := run_level(study.root, output, settings):
            return code
    click.echo("Planted connections, to look for in the report:")
    for source, target, control, patient in study.planted.to_numpy():
        click.echo(f"  {source} -> {target} ({'up' if patient > control else 'down'} in patients)")
    click.echo(
        "Relevance finds each pair of regions, either way round; orientation gives the arrow."
    )
    click.echo(f"Report: {(output / 'group_main.html').absolute()}")
    return 0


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


tools.add_command(slurm)


def main(args: Sequence[str] | None = None) -> None:
    run(tools, "bids-ecgcn-tools", args)
