"""Whether the check of quality finds planted faults, and how many other runs it flags.

`series` plants faults in up to 200 people of each real cohort. `images` paints 200 real people's
series into images, plants faults there, and runs both levels. `scale` times a simulated cohort.
"""

import resource
import shutil
import sys
import tempfile
from collections import Counter
from pathlib import Path

import nibabel as nb
import numpy as np
import pandas as pd

from benchmarks.timing import shared_tool, timed
from bids_ecgcn import GroupSettings, ParticipantSettings, run_group, run_participant
from bids_ecgcn.core.data import Scan
from bids_ecgcn.evaluation.outliers import RunFigures, judge
from bids_ecgcn.parallel.compute import Compute

# The rules were set on the first.
COHORTS = ("abide", "abide-aal", "adhd", "adhd-cc200", "adhd200", "mdd", "pain", "pixar")
ROUNDS = 3


def with_region(series, rng, change):
    series = series.copy()
    region = rng.choice(np.flatnonzero(series.std(axis=0) > 0))
    series[:, region] = change(series[:, region])
    return series


def with_spikes(series, rng):
    """A tenth of the volumes jump by 4 SDs."""
    hit = rng.random(len(series)) < 0.1
    return series + 4 * np.outer(hit * rng.choice([-1, 1], len(series)), series.std(axis=0))


# Each fault, with the flag that it should raise
FAULTS = {
    "regions shuffled": ("unlike_cohort", lambda x, rng: rng.permutation(x, axis=1)),
    "regions off by one": ("unlike_cohort", lambda x, rng: np.roll(x, 1, axis=1)),
    "constant region": ("dead_region", lambda x, rng: with_region(x, rng, np.zeros_like)),
    "region of noise": ("dead_region", lambda x, rng: with_region(x, rng, rng.permutation)),
    "spikes": ("spikes", with_spikes),
}


def flags_of(series):
    scans = [Scan({"sub": str(n)}, each) for n, each in enumerate(series)]
    names = [str(region) for region in range(series[0].shape[1])]
    measured = [RunFigures.of(scan) for scan in scans]
    return judge(scans, measured, pd.DataFrame(), names, Compute(1))["flags"].fillna("")


def in_series(names):
    for name in names or COHORTS:
        everyone = list(shared_tool("cohorts").load(name).scans.values())
        found = Counter()
        others = []
        for seed in range(ROUNDS):
            rng = np.random.default_rng(seed)
            series = [everyone[n] for n in rng.permutation(len(everyone))[:200]]
            for n, (_, plant) in enumerate(FAULTS.values()):
                series[n] = plant(series[n], rng)
            copy = len(FAULTS)
            series[copy] = 3 * series[copy + 1][5:]  # Rescaled and cropped
            flags = flags_of(series)
            for n, (fault, (flag, _)) in enumerate(FAULTS.items()):
                found[fault] += flag in flags[n]
            found["copy"] += "copy" in flags[copy]
            others += flags[copy + 2 :].tolist()
        missed = {fault: ROUNDS - count for fault, count in found.items() if count < ROUNDS}
        print(
            f"{name}: found {found.total()} of {ROUNDS * len(found)}, missed {missed}; flagged "
            f"{np.mean(list(map(bool, others))):.1%} of the rest: "
            f"{dict(Counter(' '.join(others).split()))}"
        )


def change_images(root, person, change, kind="*"):
    for path in root.glob(f"{person}/func/*_{kind}.nii.gz"):
        image = nb.load(path)
        values = np.asarray(image.dataobj)
        nb.save(
            nb.Nifti1Image(change(values).astype(values.dtype), image.affine, image.header), path
        )


def in_images(folder):
    """Needs the Yeo atlas. The voxels are 8 mm, so that 200 images fit anywhere."""
    painter = shared_tool("paint_fmriprep")
    cohort = shared_tool("cohorts").load("abide", 200)
    ids = [name for name, series in cohort.scans.items() if len(series) > 140][:6]
    faults = ("regions shuffled", "moved by 8 mm", "dead region", "spikes", "copy", "its original")
    planted = dict(zip(ids, faults, strict=True))
    rng = np.random.default_rng(0)
    cohort.scans[ids[0]] = rng.permutation(cohort.scans[ids[0]], axis=1)
    root = folder / "in"
    painter.paint(cohort, root, voxel=8)
    dead = np.asarray(painter.labels_on_grid(8).dataobj)[..., None] == 1
    change_images(root, ids[1], lambda x: np.roll(x, 1, axis=1))
    change_images(root, ids[2], lambda x: np.where(dead, rng.normal(60, 8, x.shape), x), "bold")
    # A tenth of the volumes are 5% brighter.
    change_images(root, ids[3], lambda x: x * (1 + (rng.random(x.shape[3]) < 0.1) / 20), "bold")
    shutil.rmtree(root / ids[4] / "func")
    (root / ids[4] / "func").mkdir()
    for path in root.glob(f"{ids[5]}/func/*"):
        shutil.copy(path, root / ids[4] / "func" / path.name.replace(ids[5], ids[4]))
    quiet = {"nprocs": 1, "no_reports": True}
    run_participant(root, folder / "out", ParticipantSettings(**quiet))
    run_group(root, folder / "out", GroupSettings(analysis="quality", nprocs=1))
    table = pd.read_csv(folder / "out/group/quality/quality.tsv", sep="\t", index_col=0)
    print(table.loc[list(planted), ["usable", "flags"]].assign(fault=planted.values()).to_string())
    rest = table.drop(list(planted)).query("usable")["flags"]
    print(f"Flagged {rest.count()} of the other {len(rest)}: {rest.value_counts().to_dict()}")


def at_scale():
    """The figures and flags alone, of 180 volumes x 114 regions in memory."""
    rng = np.random.default_rng(0)
    mixing = (np.eye(114) + rng.normal(size=(114, 114)) / 10).astype("f4")
    for people in (870, 8700):
        series = [rng.standard_normal((180, 114), "f4") @ mixing for _ in range(people)]
        seconds, _ = timed(lambda series=series: flags_of(series))
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        print(f"{people} people: {seconds:.1f} s, {peak:.0f} MB")


if __name__ == "__main__":
    part, *rest = sys.argv[1:] or ["series"]
    if part == "images":
        with tempfile.TemporaryDirectory() as scratch:
            in_images(Path(rest[0] if rest else scratch))
    elif part == "scale":
        at_scale()
    else:
        in_series(rest)
