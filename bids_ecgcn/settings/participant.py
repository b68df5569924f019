"""Settings of the participant level."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from bids_ecgcn.settings.common import RAW, CommonSettings, Strategy, StrategyChoice
from bids_ecgcn.settings.option import BadSetting, Settings, flag, option, unkeyed, with_parameters

DEFAULT_ATLAS = "Yeo114"
LONGEST_TR = 3  # Seconds; few resting scans are slower


@dataclass(frozen=True, kw_only=True)
class FileChoice(Settings):
    """Which files are read. A run's record names its files, so the rerun key needs none of this."""

    atlas: tuple[str, ...] = unkeyed(
        (),
        "One or more of Yeo114, Yeo17, SchaeferN (N: 100 to 1000, in hundreds), TianS1, "
        "TianS2, or a label image with a .tsv beside it. A+B joins two, as in Yeo114+TianS1. "
        "For parcellated input: which of its atlases to take. Default: those that OUTPUT_DIR has, "
        f"else {DEFAULT_ATLAS}.",
        metavar="NAME|PATH",
    )
    space: str | None = unkeyed(
        None,
        "The space to read, such as MNI152NLin6Asym:res-2, fsaverage5 or fsLR. "
        "Default: the atlas's own if present, else another MNI152, else a surface.",
        metavar="NAME",
    )
    pattern: str | None = unkeyed(
        None,
        "Read series or correlation matrices outside BIDS: a path within INPUT_DIR with {subject}, "
        "and perhaps *, {session}, {task}, {run} and {atlas}, as in '*_{subject}_rois_aal.1D'.",
        metavar="GLOB",
    )


@dataclass(frozen=True, kw_only=True)
class SeriesFormat(Settings):
    """What files of regional series may leave unsaid. It can differ within a study."""

    tr: float | None = option(
        None,
        "The repetition time of parcellated series that state none.",
        at_least=0.05,
        at_most=15,
        metavar="SECONDS",
    )
    time_axis: str = option(
        "rows",
        "Whether a file of series has its volumes in rows or in columns.",
        choices=("rows", "columns"),
    )


@dataclass(frozen=True, kw_only=True)
class Denoising(StrategyChoice):
    """Confound regression, filtering and censoring."""

    gsr: bool = option(False, "Also remove the global signal, under every strategy.")
    band_pass: tuple[float, float] = option(
        (0.01, 0.1),
        "The frequencies to keep, in Hz. Give 0 for no lower or no upper limit.",
        at_least=0,
        metavar="LOW HIGH",
    )
    dummy_scans: int | str = option(
        "auto",
        "Volumes to drop at the start; auto drops those not in a steady state.",
        choices=("auto",),
        at_least=0,
        paper=10,
    )
    fd_threshold: float = option(
        0.5, "Censor volumes that moved more than this, in mm; 0 is off.", at_least=0, paper=0.0
    )
    motion_filter: bool = option(
        False, "Take breathing out of the motion traces before censoring, for short TRs."
    )
    min_dof: int = option(
        10, "Exclude runs that denoising leaves fewer degrees of freedom than this.", at_least=2
    )

    @property
    def strategies(self) -> tuple[Strategy, ...]:
        names = self.denoise or (Strategy().name,)
        return tuple(dict.fromkeys(Strategy.named(name, self.gsr) for name in names))

    @property
    def strategy(self) -> Strategy:
        """The first strategy. A run is denoised with settings that have only one."""
        return self.strategies[0]


@dataclass(frozen=True, kw_only=True)
class QualityRules(Settings):
    """The rules that exclude a run, whatever its kind of input."""

    max_mean_fd: float = option(
        0.5, "Exclude runs whose mean displacement is above this, in mm; 0 is off.", at_least=0
    )
    min_seconds: float = option(
        120,
        f"Exclude runs that keep less time than this. An unknown TR counts as {LONGEST_TR} s.",
        at_least=0,
    )
    min_regions: float = option(
        0.5, "Exclude runs that have less than this share of the regions.", at_least=0, at_most=1
    )


@dataclass(frozen=True, kw_only=True)
class ImageSettings(QualityRules, Denoising):
    """All that turns an image into regional series."""

    min_coverage: float = option(
        0.5,
        "A region counts as missing when less than this share of it has signal.",
        at_least=0,
        at_most=1,
    )


# These have no effect with --denoise none.
DENOISING = tuple(each.name for each in fields(Denoising) if each.name != "denoise")
# These change only the matrices, which the group level does not read.
SOLVER = ("ec_alpha", "ec_tolerance")
# These describe the files of one call, and need not agree across a study.
OF_FILES = tuple(each.name for each in fields(SeriesFormat))
# Of a run's recorded settings, these may differ between its atlases.
OF_ATLAS = ("atlas", "atlas_fingerprint", "input_desc")
# A run's record keeps these beside the options. Each has the words for a difference in it.
_NOT_OPTIONS = {
    "input": "the input is {used}, not {given}",
    "input_desc": "the series are desc-{used}, not desc-{given}",
    "atlas_fingerprint": "the atlas has other labels or another table",
    "filter": "--bids-filter-file chose other files",
}


@with_parameters
@dataclass(frozen=True, kw_only=True)
class ParticipantSettings(ImageSettings, SeriesFormat, FileChoice, CommonSettings):
    """The options of the participant level, with `_` for `-`.

    Examples
    --------
    >>> from bids_ecgcn import ParticipantSettings
    >>> ParticipantSettings(participant_label=["sub-01"]).participant_label
    ('01',)
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "atlas", tuple(dict.fromkeys(self.atlas)))
        if len(self.band_pass) != 2 or 0 < self.band_pass[1] <= self.band_pass[0]:
            given = " ".join(f"{edge:g}" for edge in self.band_pass)
            raise BadSetting(f"--band-pass takes LOW and then a greater HIGH, in Hz, not {given}.")
        if self.gsr and RAW in self.denoise:
            raise BadSetting("--denoise none keeps raw means, so --gsr cannot apply; drop one.")

    def asked_of_images(self) -> list[str]:
        """The chosen settings that need images as input. One that turns a step off does not."""
        steps = [name for name in self.chosen() if name in ("denoise", *DENOISING, "min_coverage")]
        idle = (0, (0, 0), (RAW,), (Strategy().name,))
        return [name for name in steps if getattr(self, name) not in idle]

    def rerun_key(self, parcellated: bool = False) -> dict[str, Any]:
        """The settings that a run's result depends on, as JSON values. A change makes it stale."""
        idle = DENOISING if self.strategy.raw else ()
        if parcellated:
            idle = ("denoise", *DENOISING, "min_coverage")
        keyed = [each.name for each in fields(self) if each.metadata["option"].in_rerun_key]
        own = vars(self) | {"denoise": self.strategy.confounds, "gsr": self.strategy.gsr}
        values = {name: own[name] for name in keyed if name not in idle}
        return {name: list(v) if isinstance(v, tuple) else v for name, v in values.items()}


_DEFAULTS = ParticipantSettings().rerun_key()


def recorded_options(stored: Mapping[str, Any]) -> dict[str, Any]:
    """The options that give the series of an analysis, as far as its settings.json shows them."""
    options = dict(stored["Participant"])
    options["atlas"] = [options["atlas"], *options.get("other_atlases", ())]
    if options.get("denoise") == Strategy().confounds:
        del options["denoise"]
    options |= stored.get("ParticipantOptions", {})
    if isinstance(options.get("denoise"), list):  # Such as 36p+gsr, which needs no --gsr
        options["gsr"] = False
    runs = stored["Resolved"]
    if len(runs["Spaces"]) == 1:
        options["space"] = runs["Spaces"][0]
    if all(runs["Tasks"]):
        options["task_id"] = runs["Tasks"]
    one_session = len(runs["Sessions"]) == 1 and all(runs["Sessions"])
    options["session_label"] = runs["Sessions"] if one_session else stored["Group"]["session_label"]
    return options


def differences(first: Mapping[str, Any], second: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Both values of each recorded setting that differs.

    An option that a record lacks came later, and was at its default. Anything else that it lacks
    is unknown, and no difference.
    """
    one = _DEFAULTS | dict(first)
    other = _DEFAULTS | dict(second)
    names = [name for name in {**first, **second} if name in one and name in other]
    return {name: (one[name], other[name]) for name in names if one[name] != other[name]}


def described(changed: Mapping[str, tuple[Any, Any]]) -> str:
    """`differences` in words, such as "--denoise is 36p, not basic"."""
    return "; ".join(
        _NOT_OPTIONS.get(name, flag(name) + " is {used}, not {given}").format(
            used=_shown(used), given=_shown(given)
        )
        for name, (used, given) in changed.items()
    )


def _shown(value: Any) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    if value is None:
        return "unset"
    return " ".join(map(str, value)) if isinstance(value, list) else str(value)
