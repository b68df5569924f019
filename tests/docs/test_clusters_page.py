"""The commands of docs/clusters.md, as they are written, on fMRIPrep's output with no table.

Slurm and Apptainer are stand-ins that run the jobs at once. Dask's commands are only parsed, since
tests/test_cluster.py runs a real scheduler.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from distributed.cli import dask_scheduler, dask_worker

from bids_ecgcn.demo import simulate

PAGE = (Path(__file__).parents[2] / "docs/clusters.md").read_text()
STAND_INS = {
    "sbatch": 'while [[ $1 == -* ]]; do shift; done; bash "$@" >&2 && echo 1',
    "scontrol": "echo 'MaxArraySize = 1001'",
    "squeue": "",
    "apptainer": 'while [[ $1 != *.sif ]]; do shift; done; APPTAINER_CONTAINER=$1 "${@:2}"',
}


def blocks(heading):
    section = PAGE.partition(f"## {heading}\n")[2].partition("\n## ")[0]
    return re.findall(r"```sh\n(.*?)```", section, re.DOTALL)


@pytest.fixture(scope="module")
def simulated(tmp_path_factory):
    return simulate(tmp_path_factory.mktemp("fmriprep"), subjects=8, volumes=130)


@pytest.fixture
def shell(simulated, tmp_path, monkeypatch):
    """Runs a block where `fmriprep`, `participants.tsv` and the image are. /data is that folder."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(simulated.root, "fmriprep")
    Path("fmriprep/participants.tsv").rename("participants.tsv")
    Path("bids_ecgcn.sif").touch()
    Path("bin").mkdir()
    # The simulated images have an atlas of their own, and few people.
    Path("plan.toml").write_text(
        f'atlas = "{simulated.atlas}"\nno-reports = true\nmodels = ["pearson+ridge"]\nfolds = 2\n'
    )
    for name, body in STAND_INS.items():
        Path("bin", name).write_text(f"#!/bin/bash\n{body}\n")
        Path("bin", name).chmod(0o755)
    path = [str(tmp_path / "bin"), str(Path(sys.executable).parent), os.environ["PATH"]]
    monkeypatch.setenv("PATH", os.pathsep.join(path))

    def run(block):
        block = block.replace("\\\n", "").replace("/data", str(tmp_path))
        block = re.sub(r"(?m)^.*bids-ecgcn.*$", r"\g<0> --config plan.toml", block)
        done = subprocess.run(["bash", "-e", "-c", block], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr

    return run


def analysed(folder):
    return pd.read_csv(f"{folder}/group/main/cohort.tsv", sep="\t")["included"].sum()


@pytest.mark.slow
def test_slurm(shell):
    plain, named_image, inside_image = blocks("Slurm")
    shell("bids-ecgcn fmriprep out participant --participant-label 01 02 03 04 05 06 07")
    shell("module() { :; }; export -f module\n" + named_image.replace("--submit", ""))
    assert "module load apptainer" in Path("out_slurm/participant.sh").read_text()
    for block in (plain, inside_image):
        shutil.rmtree("out/group", ignore_errors=True)
        shell(block)
        assert analysed("out") == 8


@pytest.mark.slow
def test_dask_and_babs(shell):
    scheduler, worker, *levels = blocks("Dask")[0].replace("\\\n", "").splitlines()
    for line, command in ((scheduler, dask_scheduler.main), (worker, dask_worker.main)):
        command.make_context("dask", shlex.split(line, comments=True)[2:])
    shell("\n".join(levels).replace("--scheduler tcp://HOST:8786", ""))
    assert analysed("out") == 8

    for subject in Path("out").glob("sub-*/"):
        job = Path("job/bids_ecgcn")
        shutil.copytree("out", job, ignore=lambda at, _: ["group", ".work"] * (at == "out"))
        for other in set(job.glob("sub-*/")) - {job / subject.name}:
            shutil.rmtree(other)
        shutil.make_archive(f"{subject.name}_bids_ecgcn-0-3-0", "zip", "job")
        shutil.rmtree("job")
    unzip = 'unzip() { python -m zipfile -e "$2" "$4"; }\n' * (not shutil.which("unzip"))
    shell(unzip + blocks("BABS")[0])
    assert analysed("merged/bids_ecgcn") == 8
