"""`participant --no-reports` on four runs of 4 mm and four of 2 mm, beside nilearn.

It is also compared with merely inflating the files. Then both take three atlases through three
strategies. nilearn loads each image once, and has int16 atlases that are already on its grid.

    python -m benchmarks.participant [--wall] [PAINTED_DIR]

Without a folder, the runs are painted first, which takes a few minutes and 3 GB of scratch space.
Every contender is a fresh process, so imports count, and gets one try. Under `--wall`, all have all
the cores. Memory is the peak of the largest process.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks.timing import chosen_clock, report, shared_tool

CORES = len(os.sched_getaffinity(0))
COLUMNS = ["trans_x", "trans_y", "trans_z", "rot_x", "rot_y", "rot_z", "white_matter", "csf"]
ATLASES, STRATEGIES = ("Yeo114", "Schaefer200", "Schaefer400"), ("basic", "basic+gsr", "36p")
LONG_RUN = 4800
APP = ("-c", "from bids_ecgcn.cli.app import main; main()")
SELF = ("-m", "benchmarks.participant")


def runs(root):
    return sorted(Path(root).glob("sub-*/func/*_desc-preproc_bold.nii*"))


def beside(bold, pattern):
    return next(bold.parent.glob(pattern))


def measure(clock, *arguments):
    """The seconds of a Python command, and its largest process's peak in MB."""
    start = clock()
    process = subprocess.Popen([sys.executable, *map(str, arguments)])
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"{arguments} failed.")
    return clock() - start, usage.ru_maxrss / 1024


def inflate_one(bold):
    from isal import igzip

    buffer = bytearray(2**22)
    with igzip.open(bold) as file:
        while file.readinto(buffer):
            pass


def inflate(root, _):
    with ThreadPoolExecutor(CORES) as pool:
        list(pool.map(inflate_one, runs(root)))


def one_run(scratch, pipelines, bold):
    """The series and Pearson matrix of each pipeline. It is spared our four other matrices."""
    import numpy as np
    import pandas as pd
    from nilearn import image, signal
    from nilearn.maskers import NiftiLabelsMasker
    from threadpoolctl import threadpool_limits

    threadpool_limits(1)
    with_global = [*COLUMNS, "global_signal"]
    ends = ("", "_derivative1", "_power2", "_derivative1_power2")
    designs = (COLUMNS, with_global, [name + end for name in with_global for end in ends])
    band = {"high_pass": 0.01, "low_pass": 0.1, "t_r": 2.0, "standardize": None}
    table = pd.read_csv(beside(bold, "*confounds*.tsv"), sep="\t").fillna(0)
    kept = table.index[table["framewise_displacement"] <= 0.5].to_numpy()
    loaded, mask = image.load_img(bold), beside(bold, "*brain_mask.nii.gz")
    for name in ATLASES[:pipelines]:
        labels = Path(scratch) / f"{name}.nii.gz"
        masker = NiftiLabelsMasker(labels, mask_img=mask, standardize=None, reports=False)
        means = masker.fit_transform(loaded)
        for columns in designs[:pipelines]:
            series = signal.clean(means, confounds=table[columns], sample_mask=kept, **band)
            for kind, values in (("series", series), ("pearson", np.corrcoef(series.T))):
                np.savetxt(Path(scratch) / f"{bold.name}_{kind}.tsv", values, "%.7g", "\t")


def nilearn(root, scratch, pipelines):
    with ProcessPoolExecutor(CORES) as pool:
        list(pool.map(partial(one_run, scratch, int(pipelines)), runs(root)))


def prepare(root, scratch, voxel):
    """Paint the runs if need be, give nilearn its atlases, and write a long run."""
    import nibabel as nb

    from bids_ecgcn.inputs.atlases import load_atlas

    if not runs(root):
        cohort = shared_tool("cohorts").load("mdd", 4)
        shared_tool("paint_fmriprep").paint(cohort, Path(root), int(voxel))
    image = nb.load(runs(root)[0])
    for name in reversed(ATLASES):
        rows = load_atlas(name).on_grid("MNI152NLin6Asym", image.shape[:3], image.affine).rows
        labels = nb.Nifti1Image((rows + 1).astype("i2"), image.affine)
        nb.save(labels, Path(scratch) / f"{name}.nii.gz")
    write_long_run(runs(root)[0], image.header.copy(), rows, Path(scratch) / "long")


def write_long_run(bold, header, rows, root):
    """Noise-free volumes in random order, which compress well: only the length matters here."""
    import numpy as np
    import pandas as pd
    from isal import igzip

    rng = np.random.default_rng(0)
    folder = root.joinpath(*bold.parts[-3:-1])
    folder.mkdir(parents=True)
    for pattern in ("*brain_mask.nii.gz", "*preproc_bold.json"):
        shutil.copy(beside(bold, pattern), folder)
    table = pd.DataFrame(rng.normal(0, 1e-4, (LONG_RUN, 8)), columns=COLUMNS)
    table.to_csv(folder / beside(bold, "*confounds*.tsv").name, sep="\t", index=False)
    header.set_data_shape((*rows.shape, LONG_RUN))
    header.set_data_offset(352)
    volumes = [rng.normal(1000, 10, 115).astype("f4")[rows].tobytes("F") for _ in range(40)]
    packed = [igzip.compress(volume) for volume in volumes]
    with (folder / bold.name).open("wb") as file:
        file.write(igzip.compress(header.binaryblock + bytes(4)))
        file.writelines(packed[n] for n in rng.integers(40, size=LONG_RUN))


def main(timed, scratch, root, voxel):
    def ours(root, output, *options):
        return timed(*APP, root, scratch / output, "participant", "--no-reports", *options)

    timed(*SELF, "prepare", root, scratch, voxel)
    print(f"{len(runs(root))} runs in {root.name}")
    print(f"Merely inflating: {timed(*SELF, 'inflate', root, scratch)[0]:.3g} s")
    several = ("--atlas", *ATLASES, "--denoise", *STRATEGIES)
    for name, pipelines, options in (("One pipeline", 1, ()), ("Nine pipelines", 3, several)):
        seconds, peak = ours(root, name, *options)
        peer, peer_peak = timed(*SELF, "nilearn", root, scratch, pipelines)
        report(name, seconds, "nilearn", peer, f"{peak:.0f} MB against {peer_peak:.0f} MB.")
    print(f"One run of {LONG_RUN} volumes: {ours(scratch / 'long', 'long-out')[1]:.0f} MB.")


if __name__ == "__main__":
    steps = {step.__name__: step for step in (prepare, inflate, nilearn)}
    if len(sys.argv) > 3:
        steps[sys.argv[1]](*sys.argv[2:])
        sys.exit()
    timed = partial(measure, chosen_clock())
    for voxel in (2,) if sys.argv[1:] else (4, 2):
        with tempfile.TemporaryDirectory() as folder:
            root = Path(sys.argv[1]) if sys.argv[1:] else Path(folder) / f"{voxel} mm"
            main(timed, Path(folder), root, voxel)
