"""Write `format-2.zip`: what commit f7f6028 stores. Run it from a checkout of that commit.

    PYTHONPATH=CHECKOUT python make_format_2.py ARCHIVE

All data are simulated. The archive is never made again: it stands for users' files.
"""

import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np

from bids_ecgcn import GroupSettings, ParticipantSettings, run_group, run_participant
from tests.cohorts import people, write_parcellated
from tests.trees import Tree


def study(root, subjects, seed):
    """Only a measure of the table tells the groups apart. Sites and batches are numbered."""
    rng = np.random.default_rng(seed)
    series = rng.normal(size=(subjects, 80, 4))
    case = np.arange(subjects) % 2
    table = people(subjects, seed).assign(
        group=np.where(case, "autism", "control"),
        site=rng.integers(1, 3, subjects),
        batch=rng.integers(1, 4, subjects),
        thickness=(2 * case + rng.normal(size=subjects)).round(2),
    )
    series[:, :, 1] += table["site"].to_numpy()[:, None] * series[:, :, 0]
    return write_parcellated(root, series.round(3), table)


def main(archive):
    scratch = Path(tempfile.mkdtemp())
    kept = Path(tempfile.mkdtemp())
    quiet = {"no_reports": True, "nprocs": 1}
    training = study(scratch / "in", 100, 0)
    run_participant(training, scratch / "out", ParticipantSettings(**quiet))
    columns = {"harmonize": "site", "covariates": ["age", "batch"], "features": ["thickness"]}
    settings = GroupSettings(models=["ecgcn-plus"], folds=5, **columns, **quiet)
    run_group(training, scratch / "out", settings)
    shutil.copytree(scratch / "out/group/main/model", kept / "model")

    series = study(kept / "series/in", 8, 1)
    out = kept / "series/out"
    run_participant(series, out, ParticipantSettings(model=kept / "model", **quiet))
    run_group(series, out, GroupSettings(models=["pearson+ridge"], folds=2, repeats=1, **quiet))

    images = Tree(kept / "images")
    images.add("sub-01_ses-a_task-rest")
    images.run()
    shutil.make_archive(str(Path(archive).with_suffix("")), "zip", kept)


if __name__ == "__main__":
    main(sys.argv[1])
