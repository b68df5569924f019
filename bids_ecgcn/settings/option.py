"""How a setting is declared and checked."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import Field, dataclass, field, fields
from os import PathLike
from pathlib import Path
from types import UnionType
from typing import Any, Self, TypeVar, get_args, get_origin

from bids_ecgcn.core.errors import InputError

Part = TypeVar("Part", bound="Settings")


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
    """An `option` that chooses data or says how to run, and so is no reason to redo a run."""
    return option(default, help, in_rerun_key=False, **details)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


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
            value = getattr(self, setting.name)
            if is_list(setting):
                values = [value] if isinstance(value, str | int | float | PathLike) else value
                value = tuple(
                    _checked(setting, each) for each in (() if values is None else values)
                )
            else:
                value = _checked(setting, value)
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
        """The options that give these values: `--x a b` to read, or `attached`, `--x=a --x=b`."""
        words = []
        for setting in fields(cls):
            name = flag(setting.name)
            value = values.get(setting.name, setting.default)
            if value is True:
                words.append(name)
            elif (texts := as_words(value)) != as_words(setting.default):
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


def _checked(setting: Field[Any], value: Any) -> Any:
    details: Option = setting.metadata["option"]
    types = value_types(setting)
    if (value is None and type(None) in types) or (bool in types and isinstance(value, bool)):
        return value
    if Path in types:
        return Path(value)
    if value in details.choices:
        return value
    wanted = list(details.choices)
    if number_type := next((kind for kind in (int, float) if kind in types), None):
        limits = list(_limits(details))
        try:
            number = number_type(str(value))
            if math.isfinite(number) and all(holds(number) for _, holds in limits):
                return number
        except (ValueError, OverflowError):
            pass
        kind = "a whole number" if number_type is int else "a number"
        wanted.append(" ".join([kind, " and ".join(text for text, _ in limits)]).strip())
    elif str in types and not wanted and isinstance(value, str | int | PathLike):
        return str(value)
    expected = " or ".join(wanted) or types[0].__name__
    raise InputError(f"{flag(setting.name)} takes {expected}, not {value!r}.")


def _limits(details: Option) -> Iterator[tuple[str, Any]]:
    if (least := details.at_least) is not None:
        yield f"of at least {least}", lambda number: number >= least
    if (above := details.above) is not None:
        yield f"above {above}", lambda number: number > above
    if (most := details.at_most) is not None:
        yield f"at most {most}", lambda number: number <= most
    if (below := details.below) is not None:
        yield f"below {below}", lambda number: number < below
