"""One group analysis, as it was written to `group/<name>`."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

import pandas as pd

from bids_ecgcn.core.errors import InputError
from bids_ecgcn.core.tables import read_json, read_table
from bids_ecgcn.core.target import TARGETS, Number, SeveralGroups, Target, TwoGroups
from bids_ecgcn.store.derivatives import check_format
from bids_ecgcn.store.group import group_folder
from bids_ecgcn.store.manifest import page_names
from bids_ecgcn.store.schema import sections, text_columns


@dataclass(frozen=True, eq=False)
class WrittenResults:
    output_dir: Path
    name: str
    record: dict[str, Any]  # settings.json
    _tables: dict[str, pd.DataFrame] = field(default_factory=dict)

    @classmethod
    def read(cls, output_dir: Path, name: str) -> Self:
        output_dir = Path(output_dir)
        path = group_folder(output_dir, name) / "settings.json"
        try:
            record = read_json(path)
        except (FileNotFoundError, ValueError):
            raise InputError(
                f"{path} is missing or damaged, so there is no analysis to report. Check --name, "
                "or run the group level without --reports-only."
            ) from None
        check_format(record, path.name)
        results = cls(output_dir, name, record)
        if not results.identifies and "Target" not in results.resolved:
            raise InputError(
                f"group/{name} was written by an earlier release, and has no verdict to report. "
                "Run the group level again without --reports-only."
            )
        return results

    @property
    def folder(self) -> Path:
        return group_folder(self.output_dir, self.name)

    @property
    def settings(self) -> dict[str, Any]:
        return self.record["Group"]

    @property
    def resolved(self) -> dict[str, Any]:
        return self.record["Resolved"]

    @property
    def identifies(self) -> bool:
        return self.settings["analysis"] == "identify"

    @property
    def external(self) -> bool:
        """Whether a saved model was tested, and nothing trained."""
        return bool(self.settings.get("model"))

    @property
    def template(self) -> str:
        """The name of the page's template, and of the methods text's."""
        return "external" if self.external else self.settings["analysis"]

    @property
    def models(self) -> list[str]:
        """The primary model first."""
        listed = self.resolved["Models"]
        return list(dict.fromkeys(each["Name"] if self.identifies else each for each in listed))

    def models_with(self, *parts: str) -> list[str]:
        """The models that have all of these parts."""
        return [name for name, own in self.resolved["ModelParts"].items() if {*parts} <= {*own}]

    @cached_property
    def kind(self) -> type[Target]:
        """What was predicted."""
        return next(each for each in TARGETS if each.kind == self.resolved["Target"])

    @property
    def numeric(self) -> bool:
        return self.kind is Number

    @property
    def groups(self) -> dict[Any, str]:
        """The groups' names by their value of `truth`, cases first. Empty for a number."""
        if self.kind is TwoGroups:
            return {1: self.resolved["Case"], 0: self.resolved["Control"]}
        return {name: name for name in self.resolved.get("Groups", ())}

    @property
    def unit(self) -> str:
        """What a row of the analysis is."""
        return "scan" if self.resolved["BySession"] else "person"

    @property
    def units(self) -> str:
        return "scans" if self.resolved["BySession"] else "people"

    @property
    def sample(self) -> str:
        """Who was analysed, in words. Someone with two sessions is one person."""
        people = f"{self.included['participant_id'].nunique()} people"
        return f"{len(self.included)} scans of {people}" if self.resolved["BySession"] else people

    @property
    def permuted_within(self) -> str | None:
        """The batch that permutations kept. For earlier releases, that was always the site."""
        people = self.included
        several_sites = "site" in people and people["site"].nunique() > 1
        return self.resolved.get("PermutedWithin", "site" if several_sites else None)

    @cached_property
    def subject_pages(self) -> dict[str, str]:
        """The address of each subject's page that exists, relative to the group's."""
        return {subject: quote(name) for subject, name in page_names(self.output_dir).items()}

    def table(self, name: str, model: str | None = None) -> pd.DataFrame:
        """A table that every analysis of this kind has, or one model's rows of it."""
        if name not in self._tables:
            path = self.folder / f"{name}.tsv"
            section = f"identify/{name}" if self.identifies else name
            if self.external and f"external/{name}" in sections():
                section = f"external/{name}"
            text = text_columns(section)
            if not self.identifies and self.kind is SeveralGroups:
                text += ["truth", "predicted"]
            try:
                self._tables[name] = read_table(path, text)
            except (FileNotFoundError, ValueError):
                raise InputError(
                    f"{path} is missing or damaged. Run the group level without --reports-only."
                ) from None
        rows = self._tables[name]
        return rows if model is None else rows[rows["model"] == model]

    def optional(self, name: str, model: str | None = None) -> pd.DataFrame:
        """The same for a table that may not apply, and is then empty."""
        written = (self.folder / f"{name}.tsv").is_file()
        return self.table(name, model) if written else pd.DataFrame()

    @property
    def included(self) -> pd.DataFrame:
        cohort = self.table("cohort")
        return cohort[cohort["included"]]


def row_ids(table: pd.DataFrame) -> pd.Series:
    """Whom each row is about: a person, or one of their sessions."""
    people = table["participant_id"]
    return (people + "_" + table["session_id"]).fillna(people) if "session_id" in table else people
