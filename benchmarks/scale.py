"""Time and peak memory of both levels on a large simulated cohort, with one worker.

    python -m benchmarks.scale SUBJECTS REGIONS [FOLDER]

The group level has the default models and one repeat of 10 folds. A FOLDER keeps the data for
another call.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from scipy.ndimage import gaussian_filter1d

from benchmarks.participant import APP, measure
from tests.cohorts import people, write_parcellated


def simulate(root, subjects, regions, volumes=180):
    rng = np.random.default_rng(0)
    labels, loadings = rng.integers(0, 2, subjects), rng.normal(size=(17, regions)) / 4
    series = []
    for label in labels:
        each = rng.normal(size=(volumes, 17)) @ loadings + rng.normal(size=(volumes, regions))
        each[:, :10] += 0.05 * label * each[:, 10:20]
        series.append(gaussian_filter1d(each, 1, axis=0).round(3).astype(np.float32))
    table = people(subjects).assign(group=np.where(labels, "patient", "control"))
    write_parcellated(root, series, table)


def run(root, level, *args):
    seconds, peak = measure(*APP, root / "in", root / "out", level, "--nprocs", 1, *args)
    print(f"{level}: {seconds:.0f} s, peak {peak:,.0f} MB", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(sys.argv[3] if len(sys.argv) > 3 else scratch)
        if not (folder / "in").exists():
            simulate(folder / "in", int(sys.argv[1]), int(sys.argv[2]))
            run(folder, "participant", "--no-reports")
        run(folder, "group", "--repeats", 1)
