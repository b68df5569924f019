"""The scripts are really run, with stand-ins for Slurm's commands that record their calls."""

import json
import os
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bids_ecgcn import GroupSettings, ParticipantSettings
from bids_ecgcn.cli import app
from bids_ecgcn.cli import slurm as slurm_scripts
from bids_ecgcn.cli.tools import main
from tests.cohorts import people, planted, write_parcellated

AWKWARD = "it's $(touch ran) `touch ran` %j {{ x }} é"
RECORD = 'printf "%s\\0" "$@" >>"$0.calls"; printf "\\n" >>"$0.calls"'


class Cluster:
    def __init__(self, root):
        self.root, self.input, self.output = root, root / f"in {AWKWARD}", root / f"out {AWKWARD}"
        self.scripts = root / f"out {AWKWARD}_slurm"
        series, labels = planted(12)
        table = people(12).assign(group=np.where(labels, AWKWARD, "control"))
        write_parcellated(self.input, series, table)
        self.command("sbatch", 'echo "$(wc -l <"$0.calls");cluster" | tr -d " "')
        self.command("scontrol", "echo 'MaxArraySize            = 1001'")
        for name in ("squeue", "scancel", "apptainer", "app"):
            self.command(name, "")

    def command(self, name, body):
        path = self.root / "bin" / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(f"#!/bin/bash\n{RECORD}\n{body}\n")
        path.chmod(0o755)

    def calls(self, name):
        path = self.root / "bin" / f"{name}.calls"
        return [line.split("\0")[:-1] for line in path.read_text().splitlines()]

    def tool(self, *args):
        with pytest.raises(SystemExit) as stop:
            main(["slurm", self.input.name, self.output.name, *map(str, args)])
        return stop.value.code

    def job(self, script, *args, index=None):
        variables = os.environ | ({} if index is None else {"SLURM_ARRAY_TASK_ID": str(index)})
        command = ["bash", self.scripts / script, *args]
        return subprocess.run(command, env=variables, cwd=self.root / "bin").returncode

    def planned(self):
        path = self.scripts / "participant.sh"
        words = path.read_text().split() if path.exists() else []
        return [word.split("=")[1] for word in words if word.startswith("--participant-label=")]


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")
    yield Cluster(tmp_path)
    assert not list(tmp_path.rglob("ran"))


@pytest.fixture
def recorded(site, monkeypatch):
    monkeypatch.setattr(slurm_scripts, "_program", lambda: str(site.root / "bin" / "app"))
    return site


@pytest.mark.slow
def test_the_scripts_run_both_levels(site, cli):
    labels = [f"{n:03}" for n in range(1, 12)]
    assert (
        cli(site.input, site.output, "participant", "--no-reports", "--participant-label", *labels)
        == 0
    )
    options = ["--no-reports", "--models", "pearson+ridge", "--folds", 2, "--case", AWKWARD]
    assert site.tool(*options, "--control", "control") == 0
    assert site.planned() == ["000"]
    assert site.job("participant.sh", index=0) == site.job("group.sh") == 0
    assert len(list(site.output.glob("sub-*/*_status.json"))) == 12
    assert json.dumps(AWKWARD) in (site.output / "group/main/settings.json").read_text()


@pytest.mark.slow
def test_with_a_model_the_group_job_tests_it(site, cli):
    series, labels = planted(12, seed=1)
    table = people(12).assign(group=np.where(labels, AWKWARD, "control"), age=range(60, 72))
    write_parcellated(site.root / "other", series, table)
    call, quick = [site.root / "other", site.root / "trained"], ["--no-reports", "--nprocs", 1]
    assert cli(*call, "participant", *quick) == 0
    assert cli(*call, "group", *quick, "--models", "ecgcn-plus", "--folds", 2) == 0
    model = ["--model", "trained/group/main/model"]
    assert cli(site.input, site.output, "participant", *quick, *model) == 0
    assert site.tool("--no-reports", *model) == site.job("group.sh") == 0
    folder = site.output / "group/main"
    checksum = json.loads((site.root / model[1] / "model.json").read_text())["Checksum"]
    assert checksum in (folder / "settings.json").read_text()
    assert (folder / "verdicts.tsv").exists() and not (folder / "model").exists()


def test_only_what_is_missing_is_planned(site, cli):
    assert cli(site.input, site.output, "participant", "--no-reports", "--nprocs", 1) == 0
    assert site.tool("--no-reports", "--submit") == 0
    assert site.planned() == [] and [call[-1] for call in site.calls("sbatch")] == ["group.sh"]

    (site.output / "sub-001/sub-001_status.json").unlink()  # Killed before its end
    next(site.output.glob("sub-002/func/*relmat.tsv")).write_text("cut short")
    with next(site.input.glob("sub-003/func/*.tsv")).open("a") as changed:
        changed.write("\t".join("0" * 8) + "\n")
    shutil.rmtree(site.output / "sub-004")
    assert site.tool("--no-reports") == 0
    assert site.planned() == ["001", "002", "003", "004"]
    assert site.tool("--no-reports", "--ec-alpha", 0.2) == 2
    for changed in (
        ["--no-reports", "--ec-alpha", 0.2, "--overwrite"],
        [],
    ):  # The latter lacks pages
        assert site.tool(*changed) == 0
        assert len(site.planned()) == 12


def test_a_finished_subject_whose_data_are_out_of_reach_is_not_planned(site, cli):
    assert cli(site.input, site.output, "participant", "--no-reports", "--nprocs", 1) == 0
    (series := next(site.input.glob("sub-003/func/*.tsv"))).unlink()
    series.symlink_to("unmounted")
    shutil.rmtree(site.input / "sub-004/func")
    assert site.tool("--no-reports") == 0 and site.planned() == []
    assert site.tool("--no-reports", "--ec-alpha", 0.2, "--overwrite") == 0
    assert len(site.planned()) == 12


def test_a_job_that_never_starts_leaves_no_stale_subject(site, cli, capsys):
    quiet = ["--no-reports", "--nprocs", 1]
    assert cli(site.input, site.output, "participant", *quiet) == 0
    with next(site.input.glob("sub-003/func/*.tsv")).open("a") as changed:
        changed.write("\t".join("0" * 8) + "\n")
    shutil.rmtree(site.input / "sub-004")
    assert site.tool("--no-reports", "--group-anyway", "--submit") == 0
    assert "not in the input: sub-004" in capsys.readouterr().err
    assert cli(site.input, site.output, "group", *quiet, "--dry-run", "--folds", 2) == 0
    assert "1 left out: Job not finished" in capsys.readouterr().err


def test_subjects_that_a_model_has_not_scored_are_missing(site, cli):
    quiet = ["--no-reports", "--nprocs", 1]
    assert cli(site.input, site.output, "participant", *quiet) == 0
    group = ["--models", "ecgcn-plus", "--folds", 2, "--repeats", 1]
    assert cli(site.input, site.output, "group", *quiet, *group) == 0
    model = ["--model", site.output / "group/main/model"]
    scored = ["--participant-label", *(f"{n:03}" for n in range(10))]
    assert cli(site.input, site.output, "participant", *quiet, *model, *scored) == 0
    assert site.tool("--no-reports", "--no-group", *model) == 0
    assert site.planned() == ["010", "011"] and not (site.scripts / "group.sh").exists()


@pytest.mark.parametrize(
    ("config", "jobs"),
    [("MaxArraySize = 5", 5), ("SchedulerParameters = a,max_array_tasks=3,b", 3), ("", 12)],
)
def test_the_array_fits_the_site_and_covers_everyone_once(recorded, config, jobs):
    recorded.command("scontrol", f"echo '{config}'")
    assert recorded.tool("--submit", "--account", AWKWARD, "--group-sbatch=--qos=long") == 0
    array, group = recorded.calls("sbatch")
    assert {f"--array=0-{jobs - 1}", f"--time={15 * -(-12 // jobs)}"} <= set(array)
    assert f"--account={AWKWARD}" in array and "--qos=long" not in array
    assert {"--dependency=afterok:1", "--qos=long", f"--account={AWKWARD}"} <= set(group)
    logs = str(recorded.scripts / "logs").replace("%", "%%")
    assert f"--output={logs}/group_%j.log" in group
    assert all(recorded.job(*array[-2:], index=n) == 0 for n in range(jobs))
    taken = sorted(call[3] for call in recorded.calls("app"))
    assert taken == [f"--participant-label={n:03}" for n in range(12)]


def test_a_failed_subject_fails_its_job_but_stops_no_other(recorded):
    recorded.command("app", "[[ $4 != *=000 ]]")
    assert recorded.tool("--max-jobs", 1) == 0
    assert recorded.job("participant.sh", index=0) == 1 and len(recorded.calls("app")) == 12


@pytest.mark.parametrize(
    ("allocated", "args", "used"),
    [("2048", [], 2048), ("2048", ["--mem-mb", 900], 900), ("0", [], None)],
)
def test_jobs_keep_to_their_allocation(recorded, cli, monkeypatch, allocated, args, used):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", allocated)
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "3")
    assert recorded.tool(*args) == recorded.job("group.sh") == 0
    seen = []
    monkeypatch.setattr(app, "run_level", lambda *given: seen.append(given[2]))
    assert cli(*recorded.calls("app")[0]) == 0
    assert (seen[0].mem_mb, seen[0].nprocs) == (used, 3)


def test_nothing_is_submitted_twice(site):
    assert site.tool("--submit") == 0
    site.command("squeue", "echo 11; echo 2")
    assert site.tool("--submit") == 2 and len(site.calls("sbatch")) == 2
    site.command("squeue", "echo 11")
    assert site.tool("--submit") == 0 and len(site.calls("sbatch")) == 4


def test_a_refused_group_job_withdraws_the_array(site):
    site.command("sbatch", "[[ ${!#} != group.sh ]] && echo 7")
    assert site.tool("--submit") == 2 and site.calls("scancel") == [["7"]]


def test_each_job_names_only_its_subjects_sessions(recorded):
    for folder in recorded.input.glob("sub-*"):
        session = folder / ("ses-a" if folder.name == "sub-000" else "ses-b")
        session.mkdir()
        (folder / "func").rename(session / "func")
    assert recorded.tool("--session-label", "a", "b") == recorded.job("participant.sh") == 0
    sessions = [[w for w in call if "session-label" in w] for call in recorded.calls("app")]
    assert sessions == [["--session-label=a"]] + [["--session-label=b"]] * 11


def test_an_image_gets_every_folder_that_it_needs(site):
    raw, table = site.root / "raw", site.root / "tables" / "people.tsv"
    (raw / "derivatives").mkdir(parents=True)
    table.parent.mkdir()
    (site.input / "participants.tsv").rename(table)
    site.input = site.input.rename(raw / "derivatives" / "series")
    (site.root / "app.sif").touch()
    options = ["--image", "app.sif", "--participants-file", "tables/people.tsv", "--device", "cuda"]
    with pytest.raises(SystemExit, match="0"):
        main(["slurm", "raw/derivatives/series", site.output.name, *options])
    assert site.job("group.sh") == 0
    (call,) = site.calls("apptainer")
    binds = {Path(call[n + 1]) for n, word in enumerate(call) if word == "--bind"}
    assert binds == {raw, table.parent, site.output} and site.output.is_dir()
    assert {"--nv", str(site.root / "app.sif"), f"--participants-file={table}"} <= set(call)


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["--time", "1\ntouch ran"], "--time"),
        (["--mem", "lots"], "--mem"),
        (["--mem", "4"], "--mem"),
        (["--image", "absent.sif"], "absent.sif does not exist"),
        (["--image", "/tmp/rootfs-1/root"], "goes when it ends"),
        (["--atlas", "Nope"], "--atlas"),
        (["--phenotypes", "agee"], "agee"),
        (["--fold-column", "sight"], "sight"),
        (["--sbatch", "short"], "--sbatch"),
        (["--models", "ecgnc"], "ecgnc"),
        (["--label-column", "absent"], "absent"),
        (["--participant-label", "99"], "sub-99"),
        (["--folds", "1"], "--folds"),
        (["--scripts", "a\\b"], "backslash"),
    ],
)
def test_mistakes_are_refused_before_the_queue(site, capsys, args, cause):
    assert site.tool(*args) == 2
    assert cause in capsys.readouterr().err and not site.scripts.exists()


def test_a_users_script_is_not_overwritten(site):
    (site.root / "submit.sh").write_text("mine")
    assert site.tool("--scripts", ".") == 2 and (site.root / "submit.sh").read_text() == "mine"


def test_an_edited_script_is_kept_as_a_copy(site):
    assert site.tool() == site.tool("--mem", "8G") == 0
    (site.scripts / "group.sh").write_text("edited")
    assert site.tool() == 0
    assert [path.read_text() for path in site.scripts.glob("*.yours-*")] == ["edited"]


@given(st.text(st.characters(exclude_characters="\0", codec="utf-8")), st.booleans())
def test_settings_survive_the_shell(text, paper):
    for level, settings in {
        "group": (GroupSettings.paper if paper else GroupSettings)(case=text, describe=(text, "-")),
        "participant": ParticipantSettings(space=text, gsr=paper, band_pass=(0, 0.2)),
    }.items():
        words = shlex.split(slurm_scripts._quoted(slurm_scripts._arguments(settings)))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(app, "run_level", lambda *given: given[2])
            assert app.app.main(["in", "out", level, *words], standalone_mode=False) == settings


def test_memory_by_core_takes_the_place_of_mem(recorded, monkeypatch):
    assert recorded.tool("--no-group", "--sbatch=--mem-per-cpu=2G", "--cpus", 3) == 0
    assert "#SBATCH --mem" not in (recorded.scripts / "participant.sh").read_text()
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "2048")
    assert recorded.job("participant.sh", index=0) == 0
    assert "--mem-mb=6144" in recorded.calls("app")[0]
    labels = ["--case", AWKWARD, "--control", "control"]
    assert recorded.tool(*labels, "--group-sbatch=--mem-per-gpu=8G") == 0
    assert "#SBATCH --mem=4G" in (recorded.scripts / "participant.sh").read_text()
    assert "#SBATCH --mem" not in (recorded.scripts / "group.sh").read_text()


def test_the_container_sees_only_the_jobs_gpus(site, monkeypatch):
    (site.root / "app.sif").touch()
    names = "$APPTAINERENV_CUDA_VISIBLE_DEVICES $SINGULARITYENV_CUDA_VISIBLE_DEVICES"
    site.command("apptainer", f'echo "{names}" >seen')
    assert site.tool("--image", "app.sif", "--case", AWKWARD, "--control", "control") == 0
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3")
    assert site.job("group.sh") == 0
    assert (site.root / "bin/seen").read_text() == "2,3 2,3\n"


def test_jobs_take_files_outside_bids(site):
    for n, path in enumerate(sorted(site.input.glob("sub-*/func/*.tsv"))):
        path.rename(site.input / f"Site_A_{n:03}_rois.1D")
        shutil.rmtree(path.parents[1])
    options = ["--pattern", "*_{subject}_rois.1D", "--tr", 2, "--no-reports"]
    options += ["--case", AWKWARD, "--control", "control"]
    assert site.tool(*options) == 0 and len(site.planned()) == 12
    assert site.job("participant.sh", index=3) == 0
    assert site.tool(*options) == 0
    assert site.planned() == [f"{n:03}" for n in range(12) if n != 3]
