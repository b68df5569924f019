"""Every setting with its default, written once. The command line and its docs derive from here.

Nothing in this package may import a heavy library: `--help` loads it.
"""

from bids_ecgcn.settings.common import CommonSettings
from bids_ecgcn.settings.group import GroupSettings
from bids_ecgcn.settings.participant import ParticipantSettings

LEVELS: dict[str, type[CommonSettings]] = {
    "participant": ParticipantSettings,
    "group": GroupSettings,
}

__all__ = ["LEVELS", "CommonSettings", "GroupSettings", "ParticipantSettings"]
