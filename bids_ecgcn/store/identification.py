"""Write the tables of an identification, each with a sidecar that explains its columns."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import pandas as pd

from bids_ecgcn.core.data import Array
from bids_ecgcn.core.tables import write_matrix, write_table

TABLES = {
    "cohort": "Everyone on disk, and which of their scans trained and tested the models.",
    "identification": "How often a clip of a test scan was given to the right person.",
    "confusions": "Whom the clips were given to. Pairs that never occurred are not listed.",
    "matches": "Whom each whole test scan resembles most, by each model.",
    "suspects": "Test scans that look more like someone else, by the likelihood model.",
    "training": "The networks' losses, all from the training session.",
}
COLUMNS = {
    "participant_id": "The person, as the files are labelled.",
    "included": "Whether the person took part.",
    "reason": "Why the person was left out.",
    "split": "sessions: tested on other sessions. runs: on other runs of one, which is easier.",
    "training_scans": "The scans that the person was learnt from.",
    "test_scans": "The scans that were tested.",
    "training_volumes": "Volumes with data in the training scans.",
    "test_volumes": "Volumes with data in the test scans.",
    "model": "The identification model.",
    "k": "Each region's neighbours; n/a for a model without a graph.",
    "frames": "Volumes in a clip. Clips do not overlap, and never cross a known gap.",
    "accuracy": "The share of clips named rightly; n/a where there is no clip.",
    "clips": "The number of clips named. Fingerprints cannot name a single frame.",
    "people": "People with at least one clip. Everyone included is always a candidate.",
    "ci_low": "The lower end of a 95% interval that allows for clips sharing a person.",
    "ci_high": "The upper end of that interval.",
    "balanced_accuracy": "The mean of each tested person's accuracy.",
    "accuracy_across_sessions": "The accuracy among people whose split is sessions.",
    "chance": "One over the number of people included.",
    "named": "The person whom the clips were given to.",
    "scan": "The test scan.",
    "looks_like": "The person with the highest score for all of the scan's volumes.",
    "own_rank": "The rank of the labelled person's score; 1 is best.",
    "margin": "The labelled person's score less the best other one: log-likelihood per frame "
    "(likelihood), correlation (fingerprint) or log-probability (networks).",
    "volumes": "The scan's volumes with data.",
    "mean_fd": "The scan's mean framewise displacement in mm, where known.",
    "mutual": "Whether a scan of the other person also looks like this one, as after a swap.",
    "training_confirmed": "Whether another test scan matches this person's training scans. "
    "If not, the training scans may be the mislabelled ones.",
    "epoch": "The epoch, from 1.",
    "loss": "The mean cross-entropy per frame while training.",
    "held_back": "The cross-entropy of short clips from the ends of the training runs. The epoch "
    "with the lowest is kept.",
}


def write_tables(folder: Path, tables: Mapping[str, pd.DataFrame | None]) -> None:
    for name, table in tables.items():
        if table is not None:
            columns = {column: {"Description": COLUMNS[column]} for column in table.columns}
            write_table(folder / f"{name}.tsv", table, {"Description": TABLES[name], **columns})


def write_confusion(
    folder: Path, counts: Array, ids: Sequence[str], model: str, k: int | None
) -> None:
    description = "Whole test scans of each person (row), by whom they were given to (column)."
    sidecar = {"Description": description, "Model": model, "K": k}
    write_matrix(folder / "confusion.tsv", counts, ids, sidecar)
