"""One group analysis, as it was written to `group/<name>`."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

import pandas as pd

from bids_ecgcn.core.errors import InputError
from bids_ecgcn.core.tables import read_json, read_table
from bids_ecgcn.store.derivatives import check_format
from bids_ecgcn.store.group import group_folder
from bids_ecgcn.store.pages import page_names
from bids_ecgcn.store.schema import text_columns


@dataclass(frozen=True, eq=False)
class Results:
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
        return cls(output_dir, name, record)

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
    def models(self) -> list[str]:
        """The primary model first."""
        listed = self.resolved["Models"]
        return list(dict.fromkeys(each["Name"] if self.identifies else each for each in listed))

    @property
    def groups(self) -> dict[int, str]:
        """The diagnoses, by the value of `truth`."""
        return {1: str(self.resolved["Case"]), 0: str(self.resolved["Control"])}

    @cached_property
    def subject_pages(self) -> dict[str, str]:
        """The address of each subject's page that exists, relative to the group's."""
        return {subject: quote(name) for subject, name in page_names(self.output_dir).items()}

    def table(self, name: str, model: str | None = None) -> pd.DataFrame:
        """A table that every analysis of this kind has, or one model's rows of it."""
        if name not in self._tables:
            path = self.folder / f"{name}.tsv"
            section = f"identify/{name}" if self.identifies else name
            try:
                self._tables[name] = read_table(path, text_columns(section))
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
