"""CPU time and peak memory on a large simulated cohort, with one worker.

    python -m benchmarks.scale SUBJECTS REGIONS [--models NAME ...] [--folder DIR] [--peer N]

The group level has one repeat of 10 folds and its report, and logs its estimate of memory. A folder
keeps the data for another call. Each run's matrices, which the group level does not read, are not
written: at 1,000 regions they would take 50 GB. The peer is nilearn's tangent + tuned ridge. One
fold of N people, at least 20, is timed, and scaled up in proportion to ten folds of everyone.
"""

import argparse
import tempfile
import warnings
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
from scipy.ndimage import gaussian_filter1d
from threadpoolctl import threadpool_limits

from benchmarks.group import tangent_ridge
from benchmarks.participant import APP, measure
from benchmarks.timing import cpu_clock, report, timed
from bids_ecgcn import ParticipantSettings, run_participant
from bids_ecgcn.connectivity.measures import MEASURES
from tests.cohorts import people, write_parcellated

VOLUMES = 180


def simulate(subjects, regions, volumes=VOLUMES):
    rng = np.random.default_rng(0)
    labels, loadings = rng.integers(0, 2, subjects), rng.normal(size=(17, regions)) / 4
    series = []
    for label in labels:
        each = rng.normal(size=(volumes, 17)) @ loadings + rng.normal(size=(volumes, regions))
        each[:, :10] += 0.05 * label * each[:, 10:20]
        series.append(gaussian_filter1d(each, 1, axis=0).round(3).astype(np.float32))
    return series, labels


def run(root, level, *args):
    seconds, peak = measure(cpu_clock, *APP, root / "in", root / "out", level, "--nprocs", 1, *args)
    print(f"{level}: {seconds:.0f} s, peak {peak:,.0f} MB", flush=True)
    return seconds


def peer_seconds(sample, subjects, regions):
    series, labels = simulate(sample, regions)
    series, train = [each.astype(float) for each in series], round(0.9 * sample)

    def fold():
        return tangent_ridge().fit(series[:train], labels[:train]).predict(series[train:])

    with threadpool_limits(1):
        return timed(fold, clock=cpu_clock)[0] * 10 * subjects / sample


def prepare(folder, subjects, regions, volumes=VOLUMES):
    series, labels = simulate(subjects, regions, volumes)
    table = people(subjects).assign(group=np.where(labels, "patient", "control"))
    write_parcellated(folder / "in", series, table.assign(site=np.resize(list("abc"), subjects)))
    unwritten = {name: replace(each, written=False) for name, each in MEASURES.items()}
    with patch.dict(MEASURES, unwritten), warnings.catch_warnings(action="ignore"):
        settings = ParticipantSettings(no_reports=True, nprocs=1, min_seconds=0)
        run_participant(folder / "in", folder / "out", settings)


def main(options):
    folder = options.folder
    if not (folder / "in").exists():
        prepare(folder, options.subjects, options.regions)
    models = ["--models", *options.models] if options.models else []
    ours = run(folder, "group", "--repeats", 1, *models)
    if options.peer:
        peer = peer_seconds(options.peer, options.subjects, options.regions)
        report("The group level", ours, "nilearn's tangent + ridge", peer)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        parser = argparse.ArgumentParser(description=__doc__)
        parser.add_argument("subjects", type=int)
        parser.add_argument("regions", type=int)
        parser.add_argument("--models", nargs="+")
        parser.add_argument("--folder", type=Path, default=Path(scratch))
        parser.add_argument("--peer", type=int)
        main(parser.parse_args())
