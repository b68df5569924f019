"""Settings of the group level."""

import re
from dataclasses import dataclass, fields

from bids_ecgcn.core.errors import InputError
from bids_ecgcn.settings.common import CommonSettings
from bids_ecgcn.settings.identify import IdentifySettings
from bids_ecgcn.settings.model import ModelSettings
from bids_ecgcn.settings.networks import NetworkSettings
from bids_ecgcn.settings.option import option
from bids_ecgcn.settings.plus import AdjustmentSettings


@dataclass(frozen=True, kw_only=True)
class StudySettings(CommonSettings):
    """Who is compared, by which models, and how the models are judged."""

    analysis: str = option("classify", "What to do.", choices=("classify", "identify"))
    name: str = option("main", "Names this analysis: it is written to group/NAME.", metavar="NAME")
    label_column: str | None = option(
        None, "The diagnosis column. Default: the one of group, diagnosis, dx.", metavar="COL"
    )
    case: str | None = option(None, "The label of patients.", metavar="LABEL")
    control: str | None = option(None, "The label of controls.", metavar="LABEL")
    phenotypes: tuple[str, ...] = option(
        (), "The graph's terms, or none. Default: age and sex, where present.", metavar="COL"
    )
    describe: tuple[str, ...] = option(
        (), "More columns to compare between the groups in demographics.tsv.", metavar="COL"
    )
    models: tuple[str, ...] = option(
        (),
        "FEATURES[+lasso]+CLASSIFIER, a model's name, or paper. The first is the primary model. "
        "Default: ecgcn-plus ecgcn tangent+ridge demographics, or likelihood fingerprint.",
        metavar="NAME",
    )
    folds: int = option(10, "Stratified cross-validation folds.", at_least=2)
    repeats: int | None = option(
        None,
        "Repeats of the cross-validation. Default: from 5 for small cohorts to 1 for large ones.",
        at_least=1,
        at_most=1000,
        paper=1,
    )
    fold_column: str | None = option(
        None, "Leave out one value of this column (a site, say) at a time.", metavar="COL"
    )
    keep_together: str | None = option(
        None, "People who share a value here (a family, say) share a fold.", metavar="COL"
    )
    permutations: int = option(
        0,
        "Label permutations for a test of each model against chance.",
        at_least=0,
        at_most=100_000,
    )
    relevance_norm: str = option(
        "l1", "How Eq. 6 is pooled: mean magnitude or root mean square.", choices=("l1", "l2")
    )
    relevance_threshold: float = option(
        1.5, "Connections this many SDs above the mean relevance are discriminant.", at_least=0
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_+-]{0,99}", self.name):
            raise InputError(f"--name takes letters, digits, - and _, not {self.name!r}.")


@dataclass(frozen=True, kw_only=True)
class GroupSettings(
    IdentifySettings, NetworkSettings, AdjustmentSettings, ModelSettings, StudySettings
):
    """All settings of the group level."""

    @classmethod
    def unused(cls, analysis: str) -> set[str]:
        """The settings that only the other analysis takes."""
        identify = {setting.name for setting in fields(IdentifySettings)}
        if analysis != "identify":
            return identify
        both = {setting.name for setting in fields(CommonSettings)}
        both |= {"analysis", "name", "models"}
        both |= {"neighbours", "clip_frames", "restart_frames", "blend_clips"}
        return {setting.name for setting in fields(cls)} - identify - both
