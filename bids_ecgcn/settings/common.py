"""Settings of both levels."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

from bids_ecgcn.settings.option import BadSetting, Settings, option, unkeyed

CONFOUNDS = ("basic", "24p", "36p", "acompcor")
RAW = "none"
GSR = "+gsr"
NAMES = (*CONFOUNDS, *(name + GSR for name in CONFOUNDS), RAW)

EC_ALPHA = 0.1
EC_TOLERANCE = 1e-5


class Strategy(NamedTuple):
    """A denoising strategy: a set of confounds, with or without global signal regression."""

    confounds: str = CONFOUNDS[0]
    gsr: bool = False

    @classmethod
    def named(cls, name: str, gsr: bool = False) -> Self:
        return cls(name.removesuffix(GSR), gsr or name.endswith(GSR))

    @classmethod
    def recorded(cls, settings: Mapping[str, Any]) -> Self | None:
        """The strategy in a run's or a model's recorded settings. Parcellated input has none."""
        if "denoise" not in settings:
            return None
        return cls(settings["denoise"], settings.get("gsr", False))

    @property
    def name(self) -> str:
        return self.confounds + (GSR if self.gsr else "")

    @property
    def raw(self) -> bool:
        return self.confounds == RAW


@dataclass(frozen=True)
class KeyColumns:
    """The tables' columns of ids and of sessions, where the user has named them."""

    id: str | None = None
    session: str | None = None
    id_in_features: bool = False  # Then no table of participants needs to have that column.


@dataclass(frozen=True, kw_only=True)
class EcSettings(Settings):
    """How effective connectivity is solved."""

    ec_alpha: float = option(
        EC_ALPHA,
        "How sparse effective connectivity is. Larger values keep fewer connections, and 1 would "
        "keep none.",
        at_least=0.001,
        below=1,
    )
    ec_tolerance: float = option(
        EC_TOLERANCE,
        "How exactly effective connectivity is solved. Smaller values take longer.",
        at_least=1e-12,
        below=1,
    )


@dataclass(frozen=True, kw_only=True)
class StrategyChoice(Settings):
    """Which denoising strategies to extract or to analyse."""

    denoise: tuple[str, ...] = option(
        (),
        "The confounds to remove: basic (6 motion, white matter, CSF), 24p, 36p or acompcor, each "
        "perhaps with +gsr; or none, for raw means of all volumes. The participant level takes "
        "several, and by default basic or that of --model. The group level analyses the first "
        "that it is given, or else the first extracted.",
        choices=NAMES,
        metavar="STRATEGY",
    )


@dataclass(frozen=True, kw_only=True)
class CommonSettings(StrategyChoice, EcSettings):
    """Which data to take, and how to run."""

    participant_label: tuple[str, ...] = unkeyed(
        (), "Subjects to take, with or without sub-. Default: all.", metavar="LABEL"
    )
    session_label: tuple[str, ...] = unkeyed(
        (),
        "Sessions to take, with or without ses-. Default: all.",
        aliases=("--session-id",),
        metavar="LABEL",
    )
    task_id: tuple[str, ...] = unkeyed(
        (), "Tasks to take. Default: the only one, else those named rest.", metavar="LABEL"
    )
    bids_filter_file: Path | None = unkeyed(
        None, "A JSON file of BIDS entities that runs must match, as for fMRIPrep.", metavar="FILE"
    )
    participants_file: Path | None = unkeyed(
        None,
        "The table of diagnoses and phenotypes, as TSV, CSV or xlsx. Default: participants.tsv of "
        "INPUT_DIR or its raw data set.",
        metavar="FILE",
    )
    id_column: str | None = unkeyed(
        None,
        "The tables' column of ids; 1 for a first column that has no name. Default: participant_id "
        "or the like.",
        metavar="COL",
    )
    session_column: str | None = unkeyed(
        None,
        "The tables' column that names each row's session. Default: session_id or the like.",
        metavar="COL",
    )
    regions: tuple[Path, ...] = unkeyed(
        (),
        "For parcellated input, a table for each atlas with index, name and perhaps network, "
        "hemisphere, x, y and z. Default: the input's own dseg.tsv.",
        metavar="FILE",
    )
    model: Path | None = unkeyed(
        None,
        "A saved model: a folder group/NAME/model. The participant level scores each person with "
        "it. The group level tests it on this cohort, and trains nothing.",
        metavar="DIR",
    )
    same_sites: bool = unkeyed(
        False,
        "With --model, codes for sites, such as 1 or B, mean the same sites as in training. "
        "Default: only in the data set that trained it.",
    )
    work_dir: Path | None = unkeyed(
        None,
        "Where the group level keeps work that later analyses can reuse. It holds personal data, "
        "and can be deleted at any time. Default: .work in OUTPUT_DIR.",
        aliases=("-w",),
        metavar="DIR",
    )
    nprocs: int | None = unkeyed(
        None,
        "Cores to use. Default: all that this process may run on.",
        at_least=1,
        aliases=("--n-cpus", "--nthreads"),
    )
    mem_mb: int | None = unkeyed(
        None,
        "Memory to stay within, in MB, by using fewer workers. Default: this machine's; a "
        "group analysis adds workers only up to 8,000.",
        at_least=1,
    )
    scheduler: str | None = unkeyed(
        None, "A Dask scheduler to send the work to.", metavar="ADDRESS"
    )
    device: str = unkeyed(
        "cpu",
        "Where neural networks and the group's effective connectivity are fitted. auto takes a GPU "
        "if one works. No GPU has been tested.",
        choices=("auto", "cpu", "cuda"),
    )
    random_seed: int = unkeyed(
        0, "The seed for folds, starting weights and permutations.", at_least=0, below=2**32
    )
    overwrite: bool = unkeyed(
        False,
        "At the participant level, replace finished results that other settings or another study "
        "made, and scores of another outcome, and stop using atlases and strategies that this call "
        "does not name. At the group level, replace an analysis of the same name that had another "
        "outcome, other groups or another --analysis.",
    )
    dry_run: bool = unkeyed(False, "List what would be done, and write nothing.")
    no_reports: bool = unkeyed(False, "Write no HTML pages or figures.")
    reports_only: bool = unkeyed(False, "Only rebuild the pages from the written outputs.")
    skip_bids_validator: bool = unkeyed(
        False, "Accepted, and has no effect: input is derived data."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        prefixes = {"participant_label": "sub-", "session_label": "ses-", "task_id": "task-"}
        for name, prefix in prefixes.items():
            labels = dict.fromkeys(label.removeprefix(prefix) for label in getattr(self, name))
            object.__setattr__(self, name, tuple(labels))
        if self.same_sites and not self.model:
            raise BadSetting("--same-sites says how a saved model reads sites; give --model too.")
        if self.no_reports and self.reports_only:
            raise BadSetting("--no-reports and --reports-only contradict each other; drop one.")

    @property
    def key_columns(self) -> KeyColumns:
        return KeyColumns(self.id_column, self.session_column)
