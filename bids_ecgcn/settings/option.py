"""How a setting is declared, checked and spelt.

A setting is a field of a frozen dataclass, made by `option`. Messages name settings as the command
line does (`--ec-alpha`), and `with_python_names` respells them for Python callers (`ec_alpha`).
"""

import math
import operator
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import Field, dataclass, field, fields
from inspect import cleandoc
from os import PathLike
from pathlib import Path
from types import UnionType
from typing import Any, Self, TypeVar, get_args, get_origin

from bids_ecgcn.core.errors import InputError

Part = TypeVar("Part", bound="Settings")

_FLAG = re.compile(r"(?<![\w/-])--([a-z][a-z-]*[a-z])(?: (\d+(?:\.\d+)?)\b)?")
# Each limit of an `Option`: its words in a message, and its test
_LIMITS = {
    "at_least": ("of at least", operator.ge),
    "above": ("above", operator.gt),
    "at_most": ("at most", operator.le),
    "below": ("below", operator.lt),
}


class BadSetting(InputError):
    """It is shown with Python's names. The command line prints `args[0]`, which has its own."""

    def __str__(self) -> str:
        return with_python_names(self.args[0])


@dataclass(frozen=True)
class Option:
    """What the command line, the docs and the checks need to know about one setting."""

    help: str
    choices: tuple[str, ...] = ()  # The words allowed, alone or beside numbers
    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None
    below: float | None = None
    paper: Any = None  # The value under `--preset paper`, where it differs from the default
    aliases: tuple[str, ...] = ()
    metavar: str | None = None
    in_rerun_key: bool = True  # False if it cannot change a finished participant-level result


def option(default: Any, help: str, **details: Any) -> Any:
    """Declare a dataclass field as a setting; `details` are those of `Option`."""
    return field(default=default, metadata={"option": Option(help, **details)})


def unkeyed(default: Any, help: str, **details: Any) -> Any:
    """An `option` outside the rerun key: it chooses data or resources, and changes no result."""
    return option(default, help, in_rerun_key=False, **details)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def with_python_names(text: str, names: Mapping[str, str] | None = None) -> str:
    """`--ec-alpha` becomes `ec_alpha`, and `--folds 3` becomes `folds=3`.

    If `names` is given, only its settings are respelt, each as the name that it maps to.
    """

    def respelt(found: re.Match[str]) -> str:
        setting = found[1].replace("-", "_")
        name = setting if names is None else names.get(setting)
        if name is None:
            return found[0]
        return f"`{name}={found[2]}`" if found[2] else f"`{name}`"

    return _FLAG.sub(respelt, text)


def with_parameters(kind: type[Part]) -> type[Part]:
    """Put the options' help into the class's docstring, before its examples."""
    lines = ["Parameters", "----------"]
    for setting in fields(kind):
        meaning = with_python_names(setting.metadata["option"].help).replace("*", r"\*")
        lines += [f"{setting.name} : default {setting.default!r}", f"    {meaning}"]
    summary, heading, examples = cleandoc(kind.__doc__ or "").partition("Examples\n")
    kind.__doc__ = summary + "\n".join(lines) + f"\n\n{heading}{examples}"
    return kind


def is_list(setting: Field[Any]) -> bool:
    return get_origin(setting.type) is tuple


def value_types(setting: Field[Any]) -> tuple[Any, ...]:
    """The types that one value of a setting may have."""
    kind = get_args(setting.type)[0] if is_list(setting) else setting.type
    return get_args(kind) if isinstance(kind, UnionType) else (kind,)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Checked on creation. Values may be given as text, as the command line does."""

    def __post_init__(self) -> None:
        for setting in fields(self):
            value = converted(setting, getattr(self, setting.name))
            object.__setattr__(self, setting.name, value)

    @classmethod
    def given(cls, settings: object) -> Self:
        """What a caller passed as `settings`; None stands for the defaults."""
        if settings is None:
            return cls()
        if not isinstance(settings, cls):
            raise InputError(f"settings takes a {cls.__name__}, not a {type(settings).__name__}.")
        return settings

    def only(self, kind: type[Part]) -> Part:
        """The part of these settings that one step takes."""
        return kind(**{setting.name: getattr(self, setting.name) for setting in fields(kind)})

    @classmethod
    def paper(cls, **overrides: Any) -> Self:
        """Every setting as Jun et al. (2020) state it, except for `overrides`."""
        stated = {setting.name: setting.metadata["option"].paper for setting in fields(cls)}
        return cls(**{k: v for k, v in stated.items() if v is not None} | overrides)

    def chosen(self) -> list[str]:
        """The settings whose value comes neither from the defaults nor from the paper's preset."""
        usual = vars(type(self)()), vars(self.paper())
        values = {setting.name: getattr(self, setting.name) for setting in fields(self)}
        return [name for name in values if all(values[name] != each[name] for each in usual)]

    @classmethod
    def arguments(cls, values: Mapping[str, Any], attached: bool = False) -> list[str]:
        """The command line for these values: `--x a b`, or `--x=a --x=b` if `attached`."""
        words = []
        for setting in fields(cls):
            name = flag(setting.name)
            value = values.get(setting.name, setting.default)
            texts = as_words(value)
            if value is True:
                words.append(name)
            elif texts != as_words(setting.default):
                words += [f"{name}={text}" for text in texts] if attached else [name, *texts]
        return words


def as_words(value: object) -> list[str]:
    """A setting's value as it is typed, whether it was read from JSON or not."""
    values = value if isinstance(value, list | tuple) else [value]
    return [
        str(each).removesuffix(".0") if isinstance(each, float) else str(each)
        for each in values
        if each is not None
    ]


def converted(setting: Field[Any], value: Any) -> Any:
    """A setting's value or values, checked and in its own type."""
    if not is_list(setting):
        return _checked(setting, value)
    values = [value] if isinstance(value, str | int | float | PathLike) else value
    return tuple(_checked(setting, each) for each in (() if values is None else values))


def _checked(setting: Field[Any], value: Any) -> Any:
    """One value, converted to the setting's type."""
    details: Option = setting.metadata["option"]
    types = value_types(setting)
    if (value is None and type(None) in types) or (bool in types and isinstance(value, bool)):
        return value
    if Path in types:
        return Path(value)
    if value in details.choices:
        return value
    wanted = list(details.choices)
    if int in types or float in types:
        limits = [
            (words, holds, getattr(details, name))
            for name, (words, holds) in _LIMITS.items()
            if getattr(details, name) is not None
        ]
        with suppress(ValueError, OverflowError):
            number = int(str(value)) if int in types else float(str(value))
            if math.isfinite(number) and all(holds(number, limit) for _, holds, limit in limits):
                return number
        kind = "a whole number" if int in types else "a number"
        within = " and ".join(f"{words} {limit}" for words, _, limit in limits)
        wanted.append(f"{kind} {within}".strip())
    elif str in types and not wanted and isinstance(value, str | int | PathLike):
        return str(value)
    expected = " or ".join(wanted) or types[0].__name__
    raise BadSetting(f"{flag(setting.name)} takes {expected}, not {value!r}.")
