"""Turn settings into click options that behave as BIDS-App users expect."""

from collections.abc import Iterator
from dataclasses import Field
from itertools import takewhile
from typing import Any, get_args

import click

from bids_ecgcn.settings.option import Option, as_words, flag, is_list, value_types


def to_option(setting: Field[Any]) -> click.Option:
    """The option for one setting. It passes text on, which the settings check and convert."""
    details: Option = setting.metadata["option"]
    names = [flag(setting.name), *details.aliases, setting.name]
    if setting.type is bool:
        return click.Option(names, is_flag=True, help=details.help)
    default = default_text(setting)
    return click.Option(
        names,
        multiple=is_list(setting),
        metavar=_metavar(setting),
        help=details.help + (f" Default: {default}." if default else ""),
    )


def default_text(setting: Field[Any]) -> str:
    return " ".join(as_words(setting.default))


def _metavar(setting: Field[Any]) -> str:
    details: Option = setting.metadata["option"]
    numbers = [name for kind, name in ((int, "N"), (float, "X")) if kind in value_types(setting)]
    text = details.metavar or "|".join([*numbers, *details.choices]) or "TEXT"
    return text + ("..." if Ellipsis in get_args(setting.type) else "")


class BidsCommand(click.Command):
    """Takes `_` for `-` in option names, and several values after one list option."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        args = list(self._standardised(args))
        self._check_repeats(args, ctx.resilient_parsing)
        return super().parse_args(ctx, args)

    def _check_repeats(self, args: list[str], quiet: bool) -> None:
        """The last of two values wins, as scripts expect. Two columns may be meant as a list."""
        options = [param for param in self.params if isinstance(param, click.Option)]
        takes_value = {name: each for each in options if not each.is_flag for name in each.opts}
        first: dict[click.Option, str] = {}
        words = takewhile(lambda word: word != "--", args)
        for word in words:
            name, equals, value = word.partition("=")
            if option := takes_value.get(name):
                value = value if equals else next(words, "")
                if option.multiple or first.setdefault(option, value) == value:
                    continue
                given = f"{first[option]!r} and {value!r}"
                both = f"{option.opts[0]} takes one value, and was given {given}"
                if option.metavar in ("COL", "FILE", "DIR"):
                    raise click.UsageError(f"{both}; keep one.")
                if not quiet:
                    click.echo(f"{both}; the last one counts.", err=True)

    def _standardised(self, args: list[str]) -> Iterator[str]:
        lists = {name for param in self.params if param.multiple for name in param.opts}
        current, has_value = None, False
        for position, arg in enumerate(args):
            if arg == "--":
                yield from args[position:]
                return
            if arg.startswith("--") or arg == "-h":
                name, equals, value = arg.partition("=")
                name = name.replace("_", "-")
                current, has_value = name if name in lists else None, bool(equals)
                yield name + equals + value
            else:
                if current and has_value:
                    yield current
                has_value = True
                yield arg
