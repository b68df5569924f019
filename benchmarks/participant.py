"""`participant --no-reports` on four 2 mm runs, beside nilearn's masker and bare inflation.

Then the same runs uncompressed, from the page cache.

    python -m benchmarks.participant [PAINTED_DIR]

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
LONG_RUN = 4800
APP = ("-c", "from bids_ecgcn.cli.app import main; main()")
SELF = ("-m", "benchmarks.participant")


def runs(root):
    return sorted(Path(root).glob("sub-*/func/*_desc-preproc_bold.nii*"))


def beside(bold, pattern):
    return next(bold.parent.glob(pattern))


def measure(*arguments):
    """The wall seconds of a Python command, and its largest process's peak in MB."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *map(str, arguments)])
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"{arguments} failed.")
    return time.perf_counter() - start, usage.ru_maxrss / 1024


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
        Path(scratch) / "atlas.nii.gz",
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


def prepare(root, scratch):
    """Paint the runs if need be; give nilearn an int16 atlas on their grid; write a long run."""
    import nibabel as nb

    from bids_ecgcn.inputs.atlases import load_atlas

    if not runs(root):
        shared_tool("paint_fmriprep").paint(shared_tool("cohorts").load("mdd", 4), Path(root), 2)
    image = nb.load(bold := runs(root)[0])
    rows = load_atlas("Yeo114").on_grid("MNI152NLin6Asym", image.shape[:3], image.affine).rows
    nb.save(nb.Nifti1Image((rows + 1).astype("i2"), image.affine), Path(scratch) / "atlas.nii.gz")
    shutil.copytree(root, Path(scratch) / "plain", copy_function=copy_inflated)
    write_long_run(bold, image.header.copy(), rows, Path(scratch) / "long")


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


if __name__ == "__main__":
    steps = {"prepare": prepare, "inflate": inflate, "nilearn": nilearn}
    if len(sys.argv) == 4:
        steps[sys.argv[1]](*sys.argv[2:])
    else:
        main(*sys.argv[1:])
