"""Every setting with its default, written once. The command line and its docs derive from here.

Nothing in this package may import a heavy library: `--help` loads it.
"""

from bids_ecgcn.settings.common import CommonSettings
from bids_ecgcn.settings.group import GroupSettings
from bids_ecgcn.settings.participant import ParticipantSettings

__all__ = ["CommonSettings", "GroupSettings", "ParticipantSettings"]
