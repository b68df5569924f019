"""Write `format-1.zip`: what commit 3d50002 stores. Run it from a checkout of that commit.

    PYTHONPATH=CHECKOUT python make_format_1.py ARCHIVE

All data are simulated. The archive is never made again: it stands for users' files.
"""

import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np

from bids_ecgcn import GroupSettings, ParticipantSettings, run_group, run_participant
from tests.cohorts import people, write_parcellated
from tests.trees import Tree, confounds


def study(root, subjects, seed):
    """Cases lie at both ends of one connection's range, which only the GCN can learn."""
    rng = np.random.default_rng(seed)
    series, place = rng.normal(size=(subjects, 80, 4)), rng.uniform(-1, 1, subjects)
    series[:, :, 3] += place[:, None] * series[:, :, 1]
    table = people(subjects, seed).assign(site=rng.choice(["north", "south"], subjects))
    table["group"] = np.where((place > 0.4) | (place < -0.7), "patient", "control")
    return write_parcellated(root, series.round(3), table)


def main(archive):
    scratch, kept = Path(tempfile.mkdtemp()), Path(tempfile.mkdtemp())
    quiet = {"no_reports": True, "nprocs": 1}
    training = study(scratch / "in", 400, 0)
    run_participant(training, scratch / "out", ParticipantSettings(**quiet))
    adjusted = {"harmonize": "site", "covariates": ["age"]}
    settings = GroupSettings(models=["ecgcn-plus"], folds=3, **adjusted, **quiet)
    run_group(training, scratch / "out", settings)
    shutil.copytree(scratch / "out/group/main/model", kept / "model")

    series, out = study(kept / "series/in", 8, 1), kept / "series/out"
    run_participant(series, out, ParticipantSettings(model=kept / "model", **quiet))
    run_group(series, out, GroupSettings(models=["pearson+ridge"], folds=2, repeats=1, **quiet))

    images, moving = Tree(kept / "images"), confounds().assign(framewise_displacement=0.9)
    images.add("sub-01_ses-a_task-rest")
    images.add("sub-01_ses-b_task-rest", table=moving, seed=1)
    images.run(no_reports=False)
    shutil.make_archive(str(Path(archive).with_suffix("")), "zip", kept)


if __name__ == "__main__":
    main(sys.argv[1])
