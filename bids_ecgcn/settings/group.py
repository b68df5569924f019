"""Settings of the group level."""

import re
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self

from bids_ecgcn.settings.common import CommonSettings, EcSettings
from bids_ecgcn.settings.model import (
    AdjustmentSettings,
    IdentifySettings,
    ModelSettings,
    NetworkSettings,
)
from bids_ecgcn.settings.option import BadSetting, Settings, option, with_parameters


@dataclass(frozen=True, kw_only=True)
class TargetSettings(Settings):
    """What is predicted."""

    label_column: str | None = option(
        None,
        "The column of diagnoses. Default: the one named group, diagnosis or dx.",
        metavar="COL",
    )
    case: tuple[str, ...] = option(
        (), "The label of patients; several are pooled.", metavar="LABEL"
    )
    control: tuple[str, ...] = option(
        (), "The label of controls; several are pooled.", metavar="LABEL"
    )
    classes: tuple[str, ...] = option(
        (), "Tell three or more groups apart, in place of cases and controls.", metavar="LABEL"
    )
    outcome: str | None = option(
        None, "Predict the number in this column, in place of a diagnosis.", metavar="COL"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        pair = self.case or self.control
        if self.outcome and (pair or self.classes or self.label_column):
            raise BadSetting(
                "--outcome predicts a number for everyone who has one, so --label-column, --case, "
                "--control and --classes do not apply; drop one or the other."
            )
        if self.classes and pair:
            raise BadSetting("--classes names all the groups; drop --case and --control.")


@dataclass(frozen=True, kw_only=True)
class FollowUpSettings(TargetSettings):
    """At which visit the outcome is taken."""

    outcome_session: tuple[str, ...] = option(
        (),
        "Predict the label or number at this later visit, or with two visits the number's change "
        "from the first to the second. The baseline value is allowed for.",
        metavar="VISIT",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        visits = tuple(label.removeprefix("ses-") for label in self.outcome_session)
        if len(visits) > 2 or len(set(visits)) < len(visits):
            raise BadSetting("--outcome-session takes one visit, or two different ones.")
        if len(visits) == 2 and not self.outcome:
            raise BadSetting(
                "With two visits, --outcome-session predicts a number's change, so name the number "
                "with --outcome. For a label, give only the later visit."
            )
        object.__setattr__(self, "outcome_session", visits)


@dataclass(frozen=True, kw_only=True)
class ChangeSettings(Settings):
    """Whether a row is a person's change between two visits."""

    change: tuple[str, ...] = option(
        (),
        "Analyse each person's change in connectivity between two sessions, FROM and TO. With the "
        "arm of a trial as the label, that is the group-by-time interaction. With --label-column "
        "none, it tests whether connectivity changed at all.",
        metavar="SESSION",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        sessions = tuple(label.removeprefix("ses-") for label in self.change)
        if sessions and (len(sessions) != 2 or sessions[0] == sessions[1]):
            raise BadSetting("--change takes two different sessions, such as pre and post.")
        object.__setattr__(self, "change", sessions)


@dataclass(frozen=True, kw_only=True)
class CohortSettings(AdjustmentSettings):
    """What is known of people besides their connectivity."""

    include: tuple[str, ...] = option(
        (),
        "Keep only the people who meet each of these conditions on a column or a quality figure, "
        'as in "mean_fd <= 0.2" or "site in NYU, UCLA".',
        metavar="EXPR",
    )
    features: tuple[str, ...] = option(
        (),
        "Your own measures, such as cortical thickness, for the models to use beside connectivity: "
        "columns of the participants table, or one table file of them.",
        metavar="COL|FILE",
    )
    phenotypes: tuple[str, ...] = option(
        (),
        "The columns that make people neighbours in the population graph, or none. The verdict "
        "allows for them too. Default: site and age for ecgcn-plus, and age and sex for the "
        "paper's GCN.",
        metavar="COL",
    )
    describe: tuple[str, ...] = option(
        (), "More columns to compare between the groups in demographics.tsv.", metavar="COL"
    )
    correlate: tuple[str, ...] = option(
        (),
        "Relate the held-out scores to these columns, such as symptoms, within each group and "
        "given the confounds.",
        metavar="COL",
    )
    keep_together: str | None = option(
        None,
        "People who share a value here share a fold. A column named for families, such as "
        "family_id, always counts unless this is none.",
        metavar="COL",
    )


@dataclass(frozen=True, kw_only=True)
class ConfoundSettings(Settings):
    """What the verdict and the tests allow for, beyond what the app finds itself."""

    confounds: tuple[str, ...] = option(
        (),
        "Allow for these columns too, in the verdict and in every test. The models stay as they "
        "are.",
        metavar="COL",
    )
    not_confounds: tuple[str, ...] = option(
        (),
        "Do not allow for these, as for age when children are compared with adults.",
        metavar="COL",
    )


@dataclass(frozen=True, kw_only=True)
class FoldSettings(Settings):
    """Who is held out when."""

    folds: int = option(10, "The number of cross-validation folds.", at_least=2)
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


@dataclass(frozen=True, kw_only=True)
class NewSiteSettings(Settings):
    """What is done about a site that training did not have."""

    adapt_to_site: bool = option(
        False,
        "With --model or --fold-column, remove each new site's shift from its scores. A score "
        "then depends on the site's other scans.",
    )
    adapt_with: str = option(
        "everyone",
        "Whose scans show the shift: everyone's, without labels, if the groups are about "
        "equally common there; or only the controls'.",
        choices=("everyone", "controls"),
    )


@dataclass(frozen=True, kw_only=True)
class RelevanceSettings(Settings):
    """How the connections that a model used are ranked."""

    relevance_norm: str = option(
        "l1",
        "How a connection's relevance is averaged over people: by its mean size (l1) or its root "
        "mean square (l2).",
        choices=("l1", "l2"),
    )
    relevance_threshold: float = option(
        1.5,
        "By how many SDs a connection must stand out from the others to be called discriminant.",
        at_least=0,
    )
    discriminant_rule: str = option(
        "tested",
        "With tested, a discriminant connection must also pass a corrected test, and its model's "
        "verdict must be shown. With paper, it need only stand out in relevance.",
        choices=("tested", "paper"),
        paper="paper",
    )


@dataclass(frozen=True, kw_only=True)
class SupplementSettings(Settings):
    """What is worked out beside the primary analysis."""

    robustness: bool = option(
        False,
        "Repeat the primary analysis with each atlas and denoising strategy, less motion, matched "
        "groups, covariates, harmonisation, sites left out and fewer people.",
    )
    post_hoc_power: bool = option(
        False,
        "Write the post hoc power of Jun et al. (2020), which cannot support a result.",
        paper=True,
    )


@dataclass(frozen=True, kw_only=True)
class TrainingSettings(NetworkSettings, AdjustmentSettings, ModelSettings, EcSettings):
    """All that a model's training depends on."""


@dataclass(frozen=True, kw_only=True)
class ExclusionSettings(CommonSettings):
    """Who is left out by hand."""

    exclude: Path | None = option(
        None,
        "Leave out the people or runs that this table lists, with its reasons. The page of "
        "--analysis quality writes one.",
        metavar="FILE",
    )


@dataclass(frozen=True, kw_only=True)
class StudySettings(ExclusionSettings):
    """Which analysis is run, with which models."""

    analysis: str = option(
        "classify",
        "classify predicts a diagnosis or a number; identify tells whose a scan is; quality "
        "checks everyone's data and reads no label, and is named quality in place of main.",
        choices=("classify", "identify", "quality"),
    )
    name: str = option("main", "Names this analysis: it is written to group/NAME.", metavar="NAME")
    models: tuple[str, ...] = option(
        (),
        "The models to compare, by name or as MEASURE[+lasso]+CLASSIFIER; paper stands for the "
        "paper's 16. The first is the primary model. Default: ecgcn-plus multiview+ridge ecgcn "
        "tangent+ridge demographics, and cpm for a number. To identify: likelihood fingerprint.",
        metavar="NAME",
        paper=("ecgcn", "ecgcn-plus", "tangent+ridge", "demographics"),
    )
    borrow: tuple[Path, ...] = option(
        (),
        "Build on models that other cohorts trained: folders group/NAME/model, or that of "
        "combine. How far to trust each is learnt inside the training folds.",
        metavar="DIR",
    )
    permutations: int | None = option(
        None,
        "How often the labels are shuffled, to test each model against chance. Default: 1,000 "
        "times for multiview+ridge, the linear path of ecgcn-plus, with up to 2,000 people. A "
        "number tests every model itself, which is slow for networks.",
        at_least=0,
        at_most=100_000,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_+-]{0,99}", self.name):
            raise BadSetting(f"--name takes letters, digits, - and _, not {self.name!r}.")
        if self.analysis == "quality" and self.name == StudySettings.name:
            object.__setattr__(self, "name", "quality")


@with_parameters
@dataclass(frozen=True, kw_only=True)
class GroupSettings(
    IdentifySettings,
    TrainingSettings,
    SupplementSettings,
    RelevanceSettings,
    NewSiteSettings,
    FoldSettings,
    ConfoundSettings,
    CohortSettings,
    ChangeSettings,
    FollowUpSettings,
    StudySettings,
):
    """The options of the group level, with `_` for `-`. `paper(...)` gives the paper's preset.

    Examples
    --------
    >>> from bids_ecgcn import GroupSettings
    >>> GroupSettings(models=["ecgcn", "tangent+ridge"], folds=5).folds
    5
    >>> GroupSettings.paper(folds=5).sigma
    1.0
    """

    @classmethod
    def paper(cls, **overrides: Any) -> Self:
        """The paper's model comes first, wherever classifiers are trained."""
        if overrides.get("analysis") == "identify" or overrides.get("model"):
            overrides.setdefault("models", ())
        return super().paper(**overrides)

    @classmethod
    def unused(cls, analysis: str) -> set[str]:
        """The settings that only the other analyses take."""
        identify = {setting.name for setting in fields(IdentifySettings)}
        if analysis == "classify":
            return identify
        taken = {setting.name for setting in fields(ExclusionSettings)} - {"model"}
        taken |= {"analysis", "name"}
        if analysis == "identify":
            taken |= {"models", *identify}
            taken |= {"neighbours", "cgcn_layers", "clip_frames", "restart_frames", "blend_clips"}
        return {setting.name for setting in fields(cls)} - taken
