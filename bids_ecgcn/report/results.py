"""One group analysis, read back from `group/<name>`: its settings, its record and its tables.

The report reads nothing else of an analysis, so `--reports-only` can rebuild every page and text.
"""

from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar
from urllib.parse import quote

import pandas as pd

from bids_ecgcn.core import formats
from bids_ecgcn.core.errors import InputError
from bids_ecgcn.core.tables import read_json, read_table
from bids_ecgcn.core.target import TARGETS, Number, OneGroup, SeveralGroups, Target, TwoGroups
from bids_ecgcn.evaluation.wording import missed_outcomes, missed_visits
from bids_ecgcn.inputs.phenotypes.exclusions import Exclusion
from bids_ecgcn.models.adjustment import BASELINE_VALUE
from bids_ecgcn.report.tries import Tries, tries_of
from bids_ecgcn.settings import GroupSettings
from bids_ecgcn.settings.model import LINEAR_PATHS
from bids_ecgcn.store.derivatives import check_format
from bids_ecgcn.store.group import group_folder
from bids_ecgcn.store.history import read_history
from bids_ecgcn.store.manifest import index_path, page_names
from bids_ecgcn.store.record import (
    AnalysisRecord,
    IdentificationRecord,
    PredictionRecord,
    QualityRecord,
    RunsRecord,
    ValidationRecord,
)
from bids_ecgcn.store.schema import sections, text_columns


def read_results(output_dir: Path, name: str) -> "WrittenResults":
    """Read `group/<name>` as a prediction, a validation, an identification or a check."""
    path = group_folder(output_dir, name) / "settings.json"
    try:
        stored = read_json(path)
    except (FileNotFoundError, ValueError):
        raise InputError(
            f"{path} is missing or damaged, so there is no analysis to report. Check --name, "
            "or run the group level without --reports-only."
        ) from None
    check_format(stored, path.name)
    group = stored["Group"]
    resolved = stored["Resolved"]
    if group["analysis"] == "identify":
        return IdentificationResults(
            output_dir, name, stored, IdentificationRecord.from_json(resolved)
        )
    if group["analysis"] == "quality":
        return QualityResults(output_dir, name, stored, QualityRecord.from_json(resolved))
    if "Target" not in resolved:
        raise InputError(
            f"group/{name} was written by an earlier release, and has no verdict to report. "
            "Run the group level again without --reports-only."
        )
    if group["model"] is not None:
        return ValidationResults(output_dir, name, stored, ValidationRecord.from_json(resolved))
    kind = ChangeResults if resolved["Target"] == OneGroup.kind else PredictionResults
    return kind(output_dir, name, stored, PredictionRecord.from_json(resolved))


@dataclass(frozen=True, eq=False)
class WrittenResults:
    """What every kind of analysis has."""

    output_dir: Path
    name: str
    stored: dict[str, Any]  # All of settings.json
    record: AnalysisRecord
    _tables: dict[str, pd.DataFrame] = field(default_factory=dict)

    # The name of the templates of the page and of the methods text, and of its part of results.toml
    template: ClassVar[str]

    @property
    def folder(self) -> Path:
        return group_folder(self.output_dir, self.name)

    @cached_property
    def settings(self) -> GroupSettings:
        """A setting that the analysis's release lacked has its default."""
        known = {setting.name for setting in fields(GroupSettings)}
        return GroupSettings(**{k: v for k, v in self.stored["Group"].items() if k in known})

    @property
    def runs(self) -> RunsRecord:
        return RunsRecord.from_json(self.stored["Resolved"])

    @property
    def simulated(self) -> bool:
        return self.stored["Simulated"]

    @property
    def external(self) -> bool:
        """Whether a saved model was tested, and nothing trained."""
        return isinstance(self, ValidationResults)

    @property
    def models(self) -> list[str]:
        """The models' names, with the primary one first."""
        if isinstance(self.record, IdentificationRecord):
            return list(dict.fromkeys(model.name for model in self.record.models))
        return [] if isinstance(self.record, QualityRecord) else list(self.record.models)

    @property
    def primary(self) -> str:
        return next(iter(self.models), "")

    @cached_property
    def subject_pages(self) -> dict[str, str]:
        """The address of each subject's page that exists, relative to the group's."""
        return {subject: quote(name) for subject, name in page_names(self.output_dir).items()}

    @cached_property
    def tries(self) -> Tries | None:
        """Its place among the analyses of the same question."""
        return tries_of(read_history(self.output_dir), self.name)

    @property
    def included(self) -> pd.DataFrame:
        """The rows of cohort.tsv that were analysed."""
        cohort = self.table("cohort")
        return cohort[cohort["included"]]

    @property
    def excluded(self) -> list[Exclusion]:
        """The people and runs that --exclude left out."""
        rows = self.optional("exclusions").astype("str").fillna("").itertuples(index=False)
        return [Exclusion(person, run or None, reason) for person, run, reason in rows]

    @property
    def table_names(self) -> list[str]:
        """The tables that the app wrote, and none that a user has put beside them."""
        paths = sorted(self.folder.glob("*.tsv"))
        return [path.stem for path in paths if self._section(path.stem) in sections()]

    def has(self, name: str) -> bool:
        return (self.folder / f"{name}.tsv").is_file()

    def table(self, name: str, model: str | None = None) -> pd.DataFrame:
        """`<name>.tsv`, which must exist, or one model's rows of it."""
        if name not in self._tables:
            path = self.folder / f"{name}.tsv"
            try:
                self._tables[name] = read_table(path, self._text_columns(name))
            except (FileNotFoundError, ValueError):
                raise InputError(
                    f"{path} is missing or damaged. Run the group level without --reports-only."
                ) from None
        rows = self._tables[name]
        return rows if model is None else rows[rows["model"] == model]

    def optional(self, name: str, model: str | None = None) -> pd.DataFrame:
        """Like `table`, but empty where the analysis did not write it."""
        return self.table(name, model) if self.has(name) else pd.DataFrame()

    def template_values(self) -> dict[str, Any]:
        """The names that every template of this analysis may use."""
        return {
            "results": self,
            "record": self.record,
            "settings": self.settings,
            "simulated": self.simulated,
            "primary": self.primary,
            "tries": self.tries,
            "index": index_path(self.output_dir).name,
        }

    def _text_columns(self, name: str) -> list[str]:
        return text_columns(self._section(name))

    def _section(self, name: str) -> str:
        """The part of results.toml that describes a table."""
        own_section = f"{self.template}/{name}"
        return own_section if own_section in sections() else name


@dataclass(frozen=True, eq=False)
class IdentificationResults(WrittenResults):
    record: IdentificationRecord
    template = "identify"


@dataclass(frozen=True, eq=False)
class QualityResults(WrittenResults):
    record: QualityRecord
    template = "quality"


@dataclass(frozen=True, eq=False)
class OutcomeResults(WrittenResults):
    """What a prediction and a validation share: scores that were compared with an outcome."""

    record: PredictionRecord | ValidationRecord

    @cached_property
    def kind(self) -> type[Target]:
        """Whether two groups, several groups or a number were predicted."""
        kinds: tuple[type[Target], ...] = (*TARGETS, OneGroup)
        return next(each for each in kinds if each.kind == self.record.target)

    @property
    def numeric(self) -> bool:
        return self.kind is Number

    @property
    def outcome(self) -> str:
        """The column that was predicted."""
        return self.record.label_column

    def with_unit(self, column: str, title: str = "") -> str:
        """A heading for a column, such as "age (years)". `title` stands in for its name."""
        return formats.with_unit(title or column, self.record.column_units.get(column))

    @property
    def in_units(self) -> str:
        """What follows a value of the outcome in a sentence, such as " years"."""
        return f" {self.record.unit}" if self.record.unit else ""

    @property
    def correlations_given(self) -> list[str]:
        """What the correlations of `--correlate` allow for."""
        tested = not isinstance(self.record, ValidationRecord) or self.record.tested
        return [*self.record.confounds, *([self.outcome] if self.numeric and tested else [])]

    @property
    def metric(self) -> str:
        """The column of the headline metric: `auc` or `r`."""
        return self.kind.headline

    @property
    def metric_title(self) -> str:
        return self.kind.headline_title

    @property
    def groups(self) -> dict[Any, Any]:
        """The groups' names by their value of `truth`, cases first. Empty for a number."""
        if self.kind is TwoGroups:
            return {1: self.record.case, 0: self.record.control}
        return {name: name for name in self.record.groups or ()}

    @property
    def units(self) -> str:
        """What the rows of the analysis are."""
        return "scans" if self.record.by_session else "people"

    @property
    def sample(self) -> str:
        """Who was analysed, in words. Someone with two sessions is one person."""
        people = f"{self.included['participant_id'].nunique()} people"
        return f"{len(self.included)} scans of {people}" if self.record.by_session else people

    @property
    def period(self) -> str:
        """Such as "from pre to post", if each person's change was analysed. Else empty."""
        return "from {} to {}".format(*self.settings.change) if self.settings.change else ""

    @property
    def missed_visits(self) -> str:
        """A sentence on who lacked a visit of --change. Empty if nobody did."""
        people = self.table("cohort")
        if "missed_sessions" not in people:
            return ""
        groups = people.get("arm") if self.numeric else people["label"]
        return missed_visits(people["missed_sessions"], people["included"], groups)

    @property
    def missed_outcomes(self) -> str:
        """A sentence on who lacked a visit of --outcome-session. Empty if nobody did."""
        people = self.table("cohort")
        column = self.record.visit_column
        if column is None:
            return ""
        missed = people["missed_outcomes"]
        return missed_outcomes(missed, people["included"], people.get("arm"), column)

    @property
    def tested_both_ways(self) -> bool:
        """Whether a connection had to pass both with and without the baseline value."""
        return len(self.settings.outcome_session) == 2 and BASELINE_VALUE in self.record.confounds

    @property
    def transductive(self) -> bool:
        """Whether the primary model saw the data of the people whom it scored."""
        return self.record.models[self.primary] == "transductive"

    @property
    def joint(self) -> bool:
        """Whether a saved model was tested that holds its own cohort's findings."""
        return isinstance(self.record, ValidationRecord) and self.record.discovery is not None

    @property
    def paper_rule(self) -> bool:
        """Whether connections are discriminant by the paper's rule, as `--preset paper` sets."""
        return self.settings.discriminant_rule == "paper"

    @property
    def verdict(self) -> pd.Series:
        """The primary model's row of verdicts.tsv."""
        return self.table("verdicts", self.primary).iloc[0]

    @property
    def metrics(self) -> pd.DataFrame:
        """The primary model's rows of metrics.tsv, indexed by metric."""
        return self.table("metrics", self.primary).set_index("metric")

    def models_with(self, *parts: str) -> list[str]:
        """The models that have all of these `Model.parts`."""
        return [name for name, own in self.record.model_parts.items() if {*parts} <= {*own}]

    def template_values(self) -> dict[str, Any]:
        return super().template_values() | {
            "outcome": self.outcome,
            "metric": self.metric_title,
            "unit": "scan" if self.record.by_session else "person",
            "units": self.units,
            "paper": self.paper_rule and not self.external,
        }

    def _text_columns(self, name: str) -> list[str]:
        group_names = ["truth", "predicted"] if self.kind is SeveralGroups else []
        return super()._text_columns(name) + group_names


@dataclass(frozen=True, eq=False)
class ValidationResults(OutcomeResults):
    record: ValidationRecord
    template = "external"


@dataclass(frozen=True, eq=False)
class PredictionResults(OutcomeResults):
    record: PredictionRecord
    template = "classify"

    @property
    def several_sites(self) -> bool:
        return "site" in self.included and self.included["site"].nunique() > 1

    @property
    def permuted_model(self) -> str:
        """The model whose permutations give the primary one's p: itself, or its linear path."""
        tested = self.optional("permutations").get("model", ())
        return self.primary if self.primary in set(tested) else LINEAR_PATHS.get(self.primary, "")

    @property
    def permuted_within(self) -> str | None:
        """The column within whose values the outcomes were shuffled."""
        batch = self.record.permuted_within
        return None if batch == "site" and not self.several_sites else batch


@dataclass(frozen=True, eq=False)
class ChangeResults(PredictionResults):
    """A change without a label: tests of connections, and no model."""

    template = "change"

    @property
    def primary(self) -> str:
        return ""


@dataclass(frozen=True, eq=False)
class UnwrittenResults(PredictionResults):
    """The results of `cross_validate`, which has all its tables in memory and no folder."""

    @cached_property
    def tries(self) -> None:
        return None

    @property
    def table_names(self) -> list[str]:
        return list(self._tables)

    def has(self, name: str) -> bool:
        return name in self._tables

    def table(self, name: str, model: str | None = None) -> pd.DataFrame:
        rows = self._tables[name]
        return rows if model is None else rows[rows["model"] == model]


def row_ids(table: pd.DataFrame) -> pd.Series:
    """Whom each row is about: a person, or one of their sessions."""
    people = table["participant_id"]
    return (people + "_" + table["session_id"]).fillna(people) if "session_id" in table else people


def site_sizes(sites: pd.DataFrame) -> pd.Series:
    """The size of each row of sites.tsv, the largest first."""
    sizes = sites.filter(["cases", "controls", "people"]).sum(axis=1)
    return sizes.sort_values(ascending=False, kind="stable")
