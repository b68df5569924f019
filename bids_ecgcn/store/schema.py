"""Write any table with a sidecar that describes it. results.toml holds all the descriptions."""

import tomllib
from enum import StrEnum
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

import pandas as pd

from bids_ecgcn.core.tables import Write, write_bytes, write_table

UNROUNDED = ("score",)  # Rounded, confident scores would tie, and give another AUC
OTHERS = "*"


class VariantKind(StrEnum):
    """What a row of robustness.tsv changes."""

    PRIMARY = "primary"
    ATLAS = "atlas"
    DENOISING = "denoising"
    MOTION = "motion"
    MATCHING = "matching"
    COVARIATES = "covariates"
    HARMONISATION = "harmonisation"
    SITES = "sites"
    LEARNING_CURVE = "learning curve"


@cache
def sections() -> dict[str, dict[str, Any]]:
    return tomllib.loads(files(__package__).joinpath("results.toml").read_text("utf-8"))


def text_columns(name: str) -> list[str]:
    """A table's columns that hold users' words, which may look like numbers."""
    return [column for column, entry in _entries(name).items() if entry.get("Format") == "string"]


def write_result(folder: Path, name: str, table: pd.DataFrame, **facts: Any) -> None:
    """Write `<name>.tsv`. A name such as `identify/cohort` is written as `cohort.tsv`."""
    write_described(folder / f"{name.rpartition('/')[2]}.tsv", name, table, **facts)


def write_described(
    path: Path, name: str, table: pd.DataFrame, write: Write = write_bytes, **facts: Any
) -> None:
    """Write a table under any file name, described by the section `name`."""
    entries = _entries(name)
    columns = {column: entries.get(column, entries.get(OTHERS)) for column in table}
    described = {column: entry for column, entry in columns.items() if entry}
    sidecar = {"Description": sections()[name]["Description"], **facts, **described}
    write_table(path, table, sidecar, UNROUNDED, write)


def _entries(name: str) -> dict[str, dict[str, str]]:
    own = sections().get(name, {})
    family = sections().get(own.get("Like", name.rpartition("/")[0]), {})
    known = sections()["everywhere"] | family | own
    return {k: {"Description": v} if isinstance(v, str) else v for k, v in known.items()}
