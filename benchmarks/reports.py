"""The cost of the pages, beside the same pictures drawn with nilearn and matplotlib.

Run as `python -m benchmarks.reports [OUTPUT_DIR]`. OUTPUT_DIR is a finished study, whose group page
is also rebuilt and timed; without it, a simulated study of 871 people is analysed first.
"""

import io
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import matplotlib
import nibabel as nb
import numpy as np
import pandas as pd

from benchmarks.timing import compare, cpu_clock, timed
from bids_ecgcn.core.tables import read_matrix, read_series
from bids_ecgcn.demo import simulate
from bids_ecgcn.group import run_group
from bids_ecgcn.participant.level import run_participant
from bids_ecgcn.report.group import write_group_page
from bids_ecgcn.report.subject import write_subject_page
from bids_ecgcn.settings import GroupSettings, ParticipantSettings

PEOPLE, REGIONS = 871, 24


def peer_pictures(study, out):
    """Outlines, two carpets and two matrices as SVG, as the usual report tools draw them."""
    matplotlib.use("agg")
    import matplotlib.pyplot as plt
    from nilearn import plotting

    bold = nb.load(next(study.root.glob("sub-01/func/*preproc_bold.nii.gz")))
    mean = nb.Nifti1Image(np.asarray(bold.dataobj[..., :8]).mean(axis=3), bold.affine)
    display = plotting.plot_epi(mean, display_mode="z", cut_coords=[-20, -5, 10, 25, 40, 55])
    display.add_edges(study.atlas)
    series = read_series(next(out.glob("sub-01/func/*timeseries.tsv")))[0]
    for axes in plt.subplots(2)[1]:
        axes.imshow(series.T, aspect="auto", cmap="gray")
    for measure in ("pearson", "sem"):
        plotting.plot_matrix(read_matrix(next(out.glob(f"sub-01/func/*-{measure}_*.tsv"))).values)
    for number in plt.get_fignums():
        plt.figure(number).savefig(io.BytesIO(), format="svg")
    plt.close("all")


def in_a_new_process(module, function, *args):
    script = f"from bids_ecgcn.{module} import {function} as write; write(*{args!r})"
    return timed(lambda: subprocess.run([sys.executable, "-c", script], check=True), 2)[0]


def subject_page(base):
    study, out = simulate(base / "images", subjects=1, voxel=3), base / "subject"
    run_participant(study.root, out, ParticipantSettings(atlas=study.atlas, no_reports=True))
    cold = in_a_new_process("report.subject", "write_subject_page", str(out), "sub-01")
    size = (out / "sub-01.html").stat().st_size / 1e3
    note = f"{size:.0f} kB; {cold:.2f} s in a new process, with Python's start and all imports."
    ours, peer = partial(write_subject_page, out, "sub-01"), partial(peer_pictures, study, out)
    compare("Subject page", ours, "nilearn and matplotlib", peer, 3, note=lambda *_: note)


def large_study(base):
    """Noise at 20 sites: the page's cost depends on the number of people, not on the result."""
    rng, root, out = np.random.default_rng(0), base / "series", base / "group"
    ids = [f"sub-{n:03}" for n in range(PEOPLE)]
    for person in ids:
        (folder := root / person / "func").mkdir(parents=True)
        series = pd.DataFrame(rng.normal(size=(60, REGIONS)).round(3)).add_prefix("r")
        series.to_csv(folder / f"{person}_task-rest_atlas-A_timeseries.tsv", sep="\t", index=False)
    people = {
        "participant_id": ids,
        "group": rng.choice(["patient", "control"], PEOPLE),
        "age": rng.uniform(10, 50, PEOPLE),
        "site": rng.choice(list("ABCDEFGHIJKLMNOPQRST"), PEOPLE),
        "mean_fd": rng.lognormal(-2.5, 0.6, PEOPLE),
    }
    pd.DataFrame(people).to_csv(root / "participants.tsv", sep="\t", index=False)
    (root / "dataset_description.json").write_text('{"Name": "x", "DatasetType": "derivative"}')
    run_participant(root, out, ParticipantSettings(no_reports=True))
    quick = {"folds": 3, "epochs": 20, "lasso_alpha": 0.002, "permutations": 20}
    run_group(root, out, GroupSettings(**quick, no_reports=True))
    return out


def group_page(out):
    """No peer makes these figures in three formats, so this is timed alone."""
    cpu, path = timed(lambda: write_group_page(out, "main"), 2, cpu_clock)
    people, size = len(list(out.glob("sub-*/"))), path.stat().st_size / 1e6
    print(f"Group page and figures, {people} people: {size:.2f} MB; {cpu:.2f} CPU-s.")


def main():
    with tempfile.TemporaryDirectory() as folder:
        subject_page(Path(folder))
        group_page(Path(sys.argv[1]) if sys.argv[1:] else large_study(Path(folder)))


if __name__ == "__main__":
    main()
