"""`--reports-only --regions`: name the regions in the tables of a finished analysis.

No number changes. The saved model and the matrices in `connectivity/` keep the earlier names.
"""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from bids_ecgcn.core.data import COLUMN, Atlas
from bids_ecgcn.core.errors import InputError
from bids_ecgcn.core.tables import write_json
from bids_ecgcn.evaluation.explanation import network_relevance
from bids_ecgcn.inputs.atlases.tables import assign_files, described_by
from bids_ecgcn.report.results import PredictionResults, read_results
from bids_ecgcn.store.derivatives import check_parcellated
from bids_ecgcn.store.manifest import add_files
from bids_ecgcn.store.schema import write_described

# The tables whose `source` and `target`, or `region`, are of the first atlas
OF_REGIONS = (
    *("edges", "edge_values", "group_means", "motion", "orientation"),
    *("relevance", "relevance_subjects", "relevance_regions"),
)
AGAIN = "Run the group level without --reports-only."

log = logging.getLogger(__name__)


def name_regions(output_dir: Path, name: str, files: Sequence[Path], dry_run: bool) -> None:
    """Rewrite the tables. The files that the analysis was made with may always be given."""
    results = read_results(output_dir, name)
    earlier = results.stored["Group"].get("regions", [])
    new = [path for path in files if path.name not in earlier]
    if not isinstance(results, PredictionResults):
        if new:
            raise InputError(f"Only a cross-validation's regions can be named afterwards. {AGAIN}")
        return
    check_parcellated(files, results.stored["Participant"].get("input") == "parcellated")
    by_atlas = assign_files(files, results.record.atlases)
    file = by_atlas.pop(results.record.atlas, None)
    if set(by_atlas.values()) & set(new):
        raise InputError(
            f"Only the first atlas, {results.record.atlas}, can be named afterwards. {AGAIN}"
        )
    if file is None:
        return
    tables = _renamed_tables(results, _described(results, file))
    if dry_run:
        return
    written: dict[Path, bytes] = {}
    for table_name, table in tables.items():
        write_described(Path(f"{table_name}.tsv"), table_name, table, written.__setitem__)
    written.pop(Path("orientation.json"), None)  # It has figures that are in no table.
    names = [file.name, *(path.name for path in by_atlas.values())]
    # The rebuilt command needs a file for each atlas that had one.
    names += earlier[1:] if len(files) < len(earlier) else []
    if file.name not in earlier:
        stored = results.stored | {"Group": results.stored["Group"] | {"regions": names}}
        write_json(Path("settings.json"), stored, written.__setitem__)
    add_files(results.folder, {path.name: content for path, content in written.items()})
    log.info("The regions are named as in %s.", file.name)


def _described(results: PredictionResults, file: Path) -> pd.DataFrame:
    """The new regions.tsv. What the file does not say stays as it was."""
    before = Atlas(results.record.atlas, results.table("regions"))
    regions = described_by(file, before.name, before.columns).regions
    lacking = before.regions.columns.difference([*regions, COLUMN], sort=False)
    regions = regions.join(before.regions[lacking])
    if len(results.optional("networks")) and _networks(regions) != _networks(before.regions):
        raise InputError(
            f"{file} has other networks than those that group/{results.name} tested. {AGAIN}"
        )
    return regions


def _networks(regions: pd.DataFrame) -> list[str]:
    return regions["network"].fillna("").tolist()


def _renamed_tables(results: PredictionResults, regions: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """regions.tsv comes last, so that a call that is killed can be repeated."""
    names = dict(zip(results.table("regions")["name"], regions["name"], strict=True))
    tables = {}
    for name in filter(results.has, OF_REGIONS):
        table = results.table(name).copy()
        own = table.index
        if "atlas" in table:
            own = own[table["atlas"] == results.record.atlas]
        for column in table.columns.intersection(["source", "target", "region"]):
            table.loc[own, column] = _renamed(table.loc[own, column], names)
        tables[name] = _with_details(table, regions)
    relevance = tables.get("relevance", pd.DataFrame())
    if len(relevance) and relevance["source_network"].notna().any():
        by_model = relevance.groupby("model", sort=False).apply(network_relevance)
        tables["relevance_networks"] = by_model.reset_index("model")
    return tables | {"regions": regions}


def _renamed(cells: pd.Series, names: Mapping[str, str]) -> pd.Series:
    return cells.map(names).fillna(cells)


def _with_details(table: pd.DataFrame, regions: pd.DataFrame) -> pd.DataFrame:
    """Bring columns such as `source_network` and `distance` up to date."""
    by_name = regions.set_index("name").reindex(columns=["index", "network", "x", "y", "z"])
    for end in ("source", "target"):
        for detail in ("index", "network"):
            if f"{end}_{detail}" in table:
                table[f"{end}_{detail}"] = table[end].map(by_name[detail])
    if "distance" in table:
        one, other = (by_name.loc[table[end], ["x", "y", "z"]] for end in ("source", "target"))
        table["distance"] = np.linalg.norm(one.to_numpy(float) - other.to_numpy(float), axis=1)
    return table
