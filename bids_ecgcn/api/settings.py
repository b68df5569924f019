"""The settings, as Python callers make them: a wrong value is refused under its Python name."""

from bids_ecgcn import settings
from bids_ecgcn.api.messages import python_errors
from bids_ecgcn.settings.option import Settings


class _FromPython(Settings):
    """Settings equal those with the same values, wherever they were made."""

    @python_errors
    def __post_init__(self) -> None:
        super().__post_init__()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Settings) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return super().__hash__()


class GroupSettings(_FromPython, settings.GroupSettings):
    """The options of the group level, with `_` for `-`. `paper(...)` gives the paper's preset.

    Examples
    --------
    >>> GroupSettings(models=["ecgcn", "tangent+ridge"], folds=5).folds
    5
    >>> GroupSettings.paper(folds=5).sigma
    1.0
    """


class ParticipantSettings(_FromPython, settings.ParticipantSettings):
    """The options of the participant level, with `_` for `-`.

    Examples
    --------
    >>> ParticipantSettings(participant_label=["sub-01"]).participant_label
    ('01',)
    """
