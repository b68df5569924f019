"""The settings, as Python callers make them: a wrong value is refused under its Python name."""

from dataclasses import fields
from inspect import cleandoc
from typing import TypeVar

from bids_ecgcn import settings
from bids_ecgcn.api.messages import in_python, python_errors
from bids_ecgcn.settings.option import Settings

Kind = TypeVar("Kind", bound=type[Settings])


def _with_parameters(kind: Kind) -> Kind:
    """Put the options' own help into the docstring, before its examples."""
    lines = ["Parameters", "----------"]
    for setting in fields(kind):
        meaning = in_python(setting.metadata["option"].help, {}).replace("*", r"\*")
        lines += [f"{setting.name} : default {setting.default!r}", f"    {meaning}"]
    summary, heading, examples = cleandoc(kind.__doc__ or "").partition("Examples\n")
    kind.__doc__ = summary + "\n".join(lines) + f"\n\n{heading}{examples}"
    return kind


class _FromPython(Settings):
    """Settings equal those with the same values, wherever they were made."""

    @python_errors
    def __post_init__(self) -> None:
        super().__post_init__()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Settings) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return super().__hash__()


@_with_parameters
class GroupSettings(_FromPython, settings.GroupSettings):
    """The options of the group level, with `_` for `-`. `paper(...)` gives the paper's preset.

    Examples
    --------
    >>> GroupSettings(models=["ecgcn", "tangent+ridge"], folds=5).folds
    5
    >>> GroupSettings.paper(folds=5).sigma
    1.0
    """


@_with_parameters
class ParticipantSettings(_FromPython, settings.ParticipantSettings):
    """The options of the participant level, with `_` for `-`.

    Examples
    --------
    >>> ParticipantSettings(participant_label=["sub-01"]).participant_label
    ('01',)
    """
