"""`bids-ecgcn`: the BIDS App."""

from collections.abc import Mapping, Sequence
from dataclasses import Field, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click
from click.core import ParameterSource

from bids_ecgcn import __version__
from bids_ecgcn.cli.command import BidsCommand, run, to_option
from bids_ecgcn.cli.config import PRESET, Config
from bids_ecgcn.cli.help import MOST_NEEDED, write_options
from bids_ecgcn.core.errors import InputError, listing
from bids_ecgcn.settings import LEVELS, CommonSettings, GroupSettings, ParticipantSettings
from bids_ecgcn.settings.common import Strategy
from bids_ecgcn.settings.option import flag
from bids_ecgcn.settings.participant import DENOISING

if TYPE_CHECKING:
    from bids_ecgcn.store.provenance import ConfigRecord

Level = TypeVar("Level", bound=CommonSettings)
HELP_ALL = "bids_ecgcn.help_all"  # A key of the context's `meta`


def sections() -> dict[str, list[Field[Any]]]:
    """The settings under the heading of the level that takes them."""
    common = {setting.name: setting for setting in fields(CommonSettings)}
    return {"Both levels": list(common.values())} | {
        f"{level.capitalize()} level": [s for s in fields(kind) if s.name not in common]
        for level, kind in LEVELS.items()
    }


def typed(options: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the running command's options that the user typed."""
    source = click.get_current_context().get_parameter_source
    return {k: v for k, v in options.items() if source(k) is ParameterSource.COMMANDLINE}


def settings_of(kind: type[Level], given: Mapping[str, Any]) -> Level:
    """A level's settings, from those of the `given` options that it takes."""
    own = {each.name: given[each.name] for each in fields(kind) if each.name in given}
    return kind.paper(**own) if given.get(PRESET) else kind(**own)


class App(BidsCommand):
    """Its help lists the options by level."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        if not ctx.meta.get(HELP_ALL):
            write_options(ctx, formatter, MOST_NEEDED, brief=True)
            return
        names = {heading: [each.name for each in own] for heading, own in sections().items()}
        names["Both levels"] = ["config", PRESET, *names["Both levels"]]
        write_options(ctx, formatter, names | {"More": MOST_NEEDED["More"]}, brief=False)


def _show_all_help(context: click.Context, _option: click.Parameter, asked: bool) -> None:
    if asked and not context.resilient_parsing:
        context.meta[HELP_ALL] = True
        click.echo(context.get_help())
        context.exit()


@click.command(
    cls=App,
    params=[to_option(setting) for settings in sections().values() for setting in settings],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.argument("input_dir", type=click.Path(path_type=Path))
@click.argument("output_dir", type=click.Path(path_type=Path, file_okay=False))
@click.argument("level", type=click.Choice(list(LEVELS)))
@click.option(
    "--preset", type=click.Choice(["paper"]), help="Every setting as Jun et al. (2020) state it."
)
@click.option(
    "--config",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="Options from a TOML file, or from an analysis's settings.json. The command line wins.",
)
@click.option(
    "--help-all",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=_show_all_help,
    help="List every option, with its default and its details.",
)
@click.version_option(__version__, "--version", "-v", message="bids_ecgcn %(version)s")
def app(input_dir: Path, output_dir: Path, level: str, config: Path | None, **options: Any) -> int:
    """Estimate connectivity from fMRIPrep output (participant), then tell patients from controls
    or identify individuals (group). A research tool, not a diagnostic device.

    Exit 0: done. 1: some runs failed, and the rest are written. 2: bad call or unusable input.
    """
    own = typed(options)
    file = Config.read(config) if config else None
    given = file.options(level, own, input_dir, output_dir) if file else own
    settings = settings_of(LEVELS[level], given)
    others = {k: v for k, v in given.items() if k != PRESET and k not in vars(settings)}
    if isinstance(settings, ParticipantSettings):
        _check_for_participant(settings, given, others)
    elif others or settings.denoise:
        from bids_ecgcn.group import check_participant_options

        if settings.denoise and others.pop("gsr", False):  # The two name one strategy.
            with_gsr = tuple(Strategy.named(name, True).name for name in settings.denoise)
            settings = replace(settings, denoise=with_gsr)
        check_participant_options(output_dir, others, settings)
    unused = [flag(name) for name in others if name in own]  # A file serves both levels.
    if unused:
        click.echo(f"Not used at the {level} level: {', '.join(unused)}.", err=True)
    if file and isinstance(settings, GroupSettings):
        return run_level(input_dir, output_dir, settings, file.record(own, settings))
    return run_level(input_dir, output_dir, settings)


def _check_for_participant(
    settings: ParticipantSettings, given: Mapping[str, Any], others: Mapping[str, Any]
) -> None:
    """Refuse an option without effect, if the output could be mistaken for its result."""
    if settings.model and "features" in others:
        raise InputError(
            "--model takes its own measures from the participants table or from a table in "
            "phenotype/. Put them there, and leave out --features."
        )
    if settings.model and others:
        raise InputError(
            f"{listing(map(flag, others))} cannot change the saved --model or its scores. Leave "
            "that out, or give it to the group level that trains a model."
        )
    if any(Path(name).is_dir() and "/" in name for name in others.get("models", ())):
        raise InputError("--models is for the group level; to score people, use --model DIR.")
    if all(strategy.raw for strategy in settings.strategies):
        # 0 turns a step off, which is what was asked for.
        off = (0, (0, 0), "auto")
        ignored = [flag(n) for n in DENOISING if n in given and getattr(settings, n) not in off]
        if ignored:
            raise InputError(
                f"--denoise none keeps raw means of all volumes, so {listing(ignored)} cannot "
                "apply; drop one."
            )


def run_level(
    input_dir: Path,
    output_dir: Path,
    settings: CommonSettings,
    config: "ConfigRecord | None" = None,
) -> int:
    """Run the level that the settings belong to, and return the exit code."""
    if isinstance(settings, GroupSettings):
        from bids_ecgcn.group import run_group

        run_group(input_dir, output_dir, settings, config)
        return 0
    from bids_ecgcn.participant.level import run_participant

    assert isinstance(settings, ParticipantSettings)
    return 1 if run_participant(input_dir, output_dir, settings).failed else 0


def main(args: Sequence[str] | None = None) -> None:
    run(app, "bids-ecgcn", args)
