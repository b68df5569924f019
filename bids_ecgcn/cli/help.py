"""The app's help: what most users need in `--help`, and every option in `--help-all`."""

from collections.abc import Mapping, Sequence

import click

# Each of these has only the first sentence of its help in --help.
MOST_NEEDED = {
    "Both levels": ("config", "participant_label", "session_label", "nprocs", "dry_run"),
    "Participant level": ("atlas", "denoise", "max_mean_fd", "pattern"),
    "Group level": (
        *("name", "analysis", "participants_file", "label_column", "case", "control", "outcome"),
        *(
            "change",
            "include",
            "exclude",
            "confounds",
            "models",
            "fold_column",
            "robustness",
            "model",
        ),
    ),
    "More": ("help_all", "version"),
}
WIDEST_USAGE = 26


def write_options(
    context: click.Context,
    formatter: click.HelpFormatter,
    names: Mapping[str, Sequence[str]],
    brief: bool,
) -> None:
    """Write the options of these `names` under their headings."""
    options = {each.name: each for each in context.command.params if isinstance(each, click.Option)}
    for heading, own in names.items():
        rows = [
            _brief(options[name]) if brief else options[name].get_help_record(context)
            for name in own
        ]
        with formatter.section(heading):
            formatter.write_dl(list(filter(None, rows)), col_max=WIDEST_USAGE)


def _brief(option: click.Option) -> tuple[str, str]:
    metavar = "" if option.is_flag else str(option.metavar)
    usage = f"{option.opts[0]} {metavar}".strip()
    if len(usage) > WIDEST_USAGE and "|" in metavar:
        usage = f"{option.opts[0]} KIND"
    return usage, str(option.help).partition(". ")[0].removesuffix(".") + "."
