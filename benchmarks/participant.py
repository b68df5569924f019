"""`participant --no-reports` on four 2 mm runs, beside nilearn's masker and bare inflation.

Then the same runs uncompressed, from the page cache. `pipelines` instead takes three atlases by
three strategies, in CPU time on one core, beside one of each and beside nilearn with each image
loaded once and each atlas already on its grid.

    python -m benchmarks.participant [pipelines] [PAINTED_DIR]

Without a folder, the runs are painted first, which takes a few minutes and 6 GB of scratch space.
Every contender is a fresh process with all the cores, so imports count. Memory is the peak of the
largest process.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks.timing import report, shared_tool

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


def measure(*arguments, cpu=False):
    """The wall or CPU seconds of a Python command, and its largest process's peak in MB."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *map(str, arguments)])
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"{arguments} failed.")
    seconds = usage.ru_utime + usage.ru_stime if cpu else time.perf_counter() - start
    return seconds, usage.ru_maxrss / 1024


def ours(root, output):
    shutil.rmtree(output, ignore_errors=True)
    return measure(*APP, root, output, "participant", "--no-reports")


def inflate_one(bold):
    from isal import igzip

    buffer = bytearray(2**22)
    with igzip.open(bold) as file:
        while file.readinto(buffer):
            pass


def inflate(root, _):
    with ThreadPoolExecutor(CORES) as pool:
        list(pool.map(inflate_one, runs(root)))


def mask_one(scratch, bold):
    import pandas as pd
    from nilearn.maskers import NiftiLabelsMasker
    from threadpoolctl import threadpool_limits

    table = pd.read_csv(beside(bold, "*confounds*.tsv"), sep="\t")
    masker = NiftiLabelsMasker(
        Path(scratch) / "Yeo114.nii.gz",
        mask_img=beside(bold, "*brain_mask.nii.gz"),
        standardize=None,
        detrend=True,
        high_pass=0.01,
        low_pass=0.1,
        t_r=2.0,
        reports=False,
    )
    kept = table.index[~(table["framewise_displacement"] > 0.5)].to_numpy()
    with threadpool_limits(1):
        return masker.fit_transform(bold, confounds=table[COLUMNS], sample_mask=kept)


def nilearn(root, scratch):
    with ProcessPoolExecutor(CORES) as pool:
        list(pool.map(partial(mask_one, scratch), runs(root)))


def nilearn_pipelines(root, scratch):
    """The series and Pearson matrix of each pipeline. It is spared our four other matrices."""
    import numpy as np
    import pandas as pd
    from nilearn import image, signal
    from nilearn.maskers import NiftiLabelsMasker

    with_global = [*COLUMNS, "global_signal"]
    ends = ("", "_derivative1", "_power2", "_derivative1_power2")
    designs = (COLUMNS, with_global, [name + end for name in with_global for end in ends])
    band = {"high_pass": 0.01, "low_pass": 0.1, "t_r": 2.0, "standardize": None}
    for bold in runs(root):
        table = pd.read_csv(beside(bold, "*confounds*.tsv"), sep="\t").fillna(0)
        kept = table.index[table["framewise_displacement"] <= 0.5].to_numpy()
        loaded, mask = image.load_img(bold), beside(bold, "*brain_mask.nii.gz")
        for name in ATLASES:
            labels = Path(scratch) / f"{name}.nii.gz"
            masker = NiftiLabelsMasker(labels, mask_img=mask, standardize=None, reports=False)
            means = masker.fit_transform(loaded)
            for columns in designs:
                series = signal.clean(means, confounds=table[columns], sample_mask=kept, **band)
                np.savetxt(Path(scratch) / "series.tsv", series, "%.7g", "\t")
                np.savetxt(Path(scratch) / "pearson.tsv", np.corrcoef(series.T), "%.7g", "\t")


def lay_atlases(root, scratch, names=ATLASES):
    """Paint the runs if need be, and give nilearn int16 atlases on their grid."""
    import nibabel as nb

    from bids_ecgcn.inputs.atlases import load_atlas

    if not runs(root):
        shared_tool("paint_fmriprep").paint(shared_tool("cohorts").load("mdd", 4), Path(root), 2)
    image = nb.load(runs(root)[0])
    for name in names:
        rows = load_atlas(name).on_grid("MNI152NLin6Asym", image.shape[:3], image.affine).rows
        labels = nb.Nifti1Image((rows + 1).astype("i2"), image.affine)
        nb.save(labels, Path(scratch) / f"{name}.nii.gz")
    return image, rows


def prepare(root, scratch):
    """The runs, their uncompressed copies and a long run."""
    image, rows = lay_atlases(root, scratch, ["Yeo114"])
    shutil.copytree(root, Path(scratch) / "plain", copy_function=copy_inflated)
    write_long_run(runs(root)[0], image.header.copy(), rows, Path(scratch) / "long")


def copy_inflated(source, target):
    from isal import igzip

    if not source.endswith("_bold.nii.gz"):
        return shutil.copy(source, target)
    with igzip.open(source) as packed, Path(target.removesuffix(".gz")).open("wb") as file:
        return shutil.copyfileobj(packed, file)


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


def main(root=None):
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        root, output = root or scratch / "painted", scratch / "out"
        measure(*SELF, "prepare", root, scratch)
        bare = min(measure(*SELF, "inflate", root, scratch) for _ in range(2))[0]
        seconds, memory = min(ours(root, output) for _ in range(2))
        peer, peer_memory = measure(*SELF, "nilearn", root, scratch)
        work = f"{len(runs(root))} runs on {CORES} cores"
        report(work, seconds, "nilearn", peer, f"{memory:.0f} MB against {peer_memory:.0f} MB.")
        print(f"Bare inflation: {bare:.3g} s; the whole job takes {seconds / bare:.2f}x that.")
        seconds = min(ours(scratch / "plain", output) for _ in range(2))[0]
        peer = measure(*SELF, "nilearn", scratch / "plain", scratch)[0]
        report("The same, uncompressed", seconds, "nilearn", peer)
        print(f"One run of {LONG_RUN} volumes: {ours(scratch / 'long', output)[1]:.0f} MB.")


def pipelines(root=None):
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        root = root or scratch / "painted"
        measure(*SELF, "lay_atlases", root, scratch)

        def app(output, *options):
            level = ("participant", "--no-reports", "--nprocs", 1)
            return measure(*APP, root, scratch / output, *level, *options, cpu=True)

        one, memory = app("one")
        many, peak = app("many", "--atlas", *ATLASES, "--denoise", *STRATEGIES)
        added = app("one", "--denoise", *STRATEGIES)[0]
        peer, peer_peak = measure(*SELF, "nilearn_pipelines", root, scratch, cpu=True)
        print(f"One pipeline: {one:.3g} s, {memory:.0f} MB. Nine take {many / one:.2f}x that.")
        report("Nine pipelines", many, "nilearn", peer, f"{peak:.0f} against {peer_peak:.0f} MB.")
        print(f"Two more strategies for the finished one: {added:.3g} s.")


if __name__ == "__main__":
    steps = {f.__name__: f for f in (prepare, inflate, nilearn, lay_atlases, nilearn_pipelines)}
    if len(sys.argv) == 4:
        steps[sys.argv[1]](*sys.argv[2:])
    elif sys.argv[1:2] == ["pipelines"]:
        pipelines(*sys.argv[2:])
    else:
        main(*sys.argv[1:])
