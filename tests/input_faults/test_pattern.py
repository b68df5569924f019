"""Files outside BIDS: each gives what numpy wrote, or a line with the right remedy."""

import re
import shlex
import shutil

import h5py
import nibabel as nb
import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.signal
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from bids_ecgcn.core.errors import InputError
from bids_ecgcn.inputs.phenotypes.participants import read_participants
from bids_ecgcn.inputs.readers.regional import read_regional
from bids_ecgcn.settings import CommonSettings
from bids_ecgcn.store.scans import load_outputs

VALUES = np.random.default_rng(0).normal(size=(60, 12))
NAMES = [f"ROI_{n}" for n in range(12)]
NUMBERS = [str(n) for n in range(1, 13)]
FRAME = pd.DataFrame(VALUES, columns=NAMES)


def noise(seed, volumes=60):
    return np.random.default_rng(seed).normal(size=(volumes, 12))


def put(root, name, values=VALUES):
    path = root / name
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savetxt(path, values, delimiter="\t")
    return path


def save_mat_73(path, **variables):
    with h5py.File(path, "w", userblock_size=512) as file:
        for name, values in variables.items():
            file.create_dataset(name, data=np.atleast_2d(values).T)
            file[name].attrs["MATLAB_class"] = np.bytes_("double")
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")


def save_cifti(path, step=0.8):
    voxels = nb.cifti2.BrainModelAxis.from_mask(np.ones((12, 1, 1)), affine=np.eye(4))
    parcels = nb.cifti2.ParcelsAxis.from_brain_models(
        [(name, voxels[n : n + 1]) for n, name in enumerate(NAMES)]
    )
    nb.Cifti2Image(VALUES, (nb.cifti2.SeriesAxis(0, step, 60), parcels)).to_filename(path)


def matlab_text(path):
    path.write_text("".join("".join(f"  {v: .16e}\t" for v in row) + "\r\n" for row in VALUES))


def r_text(path):
    FRAME.set_axis(range(1, 61)).rename(str).to_csv(path, sep=" ", index_label=False, quoting=2)


def afni_text(path):
    FRAME.set_index([["a.nii"] * 60, [f"{n}[?]" for n in range(60)]]).to_csv(path, sep="\t")


SAVED = {
    "afni.1D": (afni_text, NAMES),
    "sep.csv": (lambda p: p.write_text("sep=,\n" + FRAME.to_csv(index=False)), NAMES),
    "e.txt": (lambda p: np.savetxt(p, VALUES, header="\t".join(NAMES), comments=""), NAMES),
    "a.txt": (lambda p: np.savetxt(p, VALUES), NUMBERS),
    "b.txt": (matlab_text, NUMBERS),
    "c.txt": (r_text, NAMES),
    "d.txt": (lambda p: np.savetxt(p, VALUES, header="made by hand"), NUMBERS),
    "a.csv": (FRAME.to_csv, NAMES),
    "b.csv": (pd.DataFrame(VALUES).to_csv, [str(n) for n in range(12)]),
    "c.csv": (lambda p: FRAME.to_csv(p, sep=";", index=False, encoding="utf-8-sig"), NAMES),
    "d.csv": (lambda p: FRAME.to_csv(p, header=False), NUMBERS),
    "a.1D": (lambda p: FRAME.add_prefix("#").to_csv(p, sep="\t", index=False), NAMES),
    "b.1D": (lambda p: np.savetxt(p, VALUES, "%f", ",", header="x\n" + ",".join(NAMES)), NAMES),
    "a.npy": (lambda p: np.save(p, VALUES), NUMBERS),
    "a.mat": (lambda p: scipy.io.savemat(p, {"ts": VALUES, "TR": 2, "by": "me"}), NUMBERS),
    "b.mat": (lambda p: scipy.io.savemat(p, {"r": np.eye(12), "ROISignals": VALUES}), NUMBERS),
    "c.mat": (lambda p: save_mat_73(p, ts=VALUES, TR=2.0), NUMBERS),
    "a.ptseries.nii": (save_cifti, NAMES),
}


@pytest.mark.parametrize("name", SAVED)
def test_each_format_gives_what_was_saved(tmp_path, name):
    save, names = SAVED[name]
    save(tmp_path / name)
    table = read_regional(tmp_path / name)
    assert_allclose(table.values, VALUES, atol=1e-6)
    assert table.names == names


@given(st.integers(0, 999), st.sampled_from("\t,; "), st.booleans(), st.booleans(), st.booleans())
def test_no_volume_is_lost_to_a_header(tmp_path_factory, seed, mark, header, index, whole):
    values = (1000 + 30 * noise(seed)).round(0 if whole else 5)
    path, frame = tmp_path_factory.mktemp("text") / "a.txt", pd.DataFrame(values)
    index = index and mark != " "
    frame.to_csv(path, sep=mark, header=header, index=index, float_format="%.10g")
    assert_allclose(read_regional(path).values, values)


def damaged(path, line):
    lines = put(path.parent, path.name).read_text().splitlines()
    lines[line] = "oops" + lines[line]
    path.write_text("\n".join(lines))


def huge_mat(path):
    save_mat_73(path)
    with h5py.File(path, "r+") as file:
        file.create_dataset("ts", (10**6, 10**4), "f8")


BAD = {
    "pickle.npy": (lambda p: np.save(p, np.array([{}, {}])), "Pickles are never"),
    "cube.npy": (lambda p: np.save(p, np.ones((3, 4, 5))), "one run in a file"),
    "complex.npy": (lambda p: np.save(p, VALUES * 1j), "as floats"),
    "wide.npy": (lambda p: np.lib.format.open_memmap(p, "w+", "i1", (2500, 2500)), "limit"),
    "huge.mat": (huge_mat, "limit"),
    "two.mat": (lambda p: scipy.io.savemat(p, {"a": VALUES, "b": VALUES}), r"\(a, b\)"),
    "struct.mat": (lambda p: scipy.io.savemat(p, {"s": {"a": VALUES}}), "struct"),
    "cut.mat": (lambda p: p.write_bytes(b"MATLAB 5.0"), "damaged"),
    "first.txt": (lambda p: damaged(p, 0), "Line 1 "),
    "later.txt": (lambda p: damaged(p, 7), "Line 8 "),
    "empty.txt": (lambda p: p.write_text(""), "is empty"),
    "bold.nii.gz": (lambda p: p.write_text("x"), "narrow --pattern"),
    "named.csv": (FRAME.T.to_csv, "--time-axis columns"),
    "raw.npy": (lambda p: np.save(p, (VALUES + 100 * np.arange(12) % 700).T), "-axis columns"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_is_named_with_its_remedy(tmp_path, name):
    save, remedy = BAD[name]
    save(tmp_path / name)
    with pytest.raises(InputError, match=remedy) as error:
        read_regional(tmp_path / name)
    assert name in str(error.value)


def test_the_tr_is_the_files_own_or_else_the_options(tree, caplog):
    save_cifti(tree.root / "01.ptseries.nii", 2.5)
    save_cifti(tree.root / "02.ptseries.nii", 1)
    options = {"pattern": "{subject}.ptseries.nii", "atlas": "Mine", "min_seconds": 100}
    tree.run(tr=2, **options)
    assert [runs[0].repetition_time for runs in tree.load().scans.values()] == [2.5, 2]
    assert "keep their own: sub-01." in caplog.text and tree.load().atlas.name == "Mine"
    with pytest.raises(InputError, match=r"--tr is 2\.0, not 1\.5"):
        tree.run(tr=1.5, **options)
    assert list(tree.run(tr=1.5, overwrite=True, **options).excluded) == ["sub-02"]


def test_rules_that_cannot_apply_are_reported(tree, caplog):
    put(tree.root, "01.txt")
    tree.run(pattern="{subject}.txt")
    assert "--max-mean-fd was not applied" in caplog.text
    assert "--min-seconds was not applied" in caplog.text


def test_options_for_series_are_refused_for_images(tree):
    tree.add()
    with pytest.raises(InputError, match="--tr cannot apply"):
        tree.run(tr=2)


@pytest.mark.parametrize("sign", ["filtered", "centred", "lengths"])
def test_transposed_series_are_refused_and_then_read(tree, sign):
    series = [noise(n, 60 + 5 * n * (sign == "lengths")) for n in range(3)]
    if sign == "filtered":
        series = [scipy.signal.filtfilt(*scipy.signal.butter(4, 0.4), x, axis=0) for x in series]
    if sign == "centred":
        series = [x - x.mean(axis=0) for x in series]
    for n, values in enumerate(series):
        put(tree.root, f"{n}.txt", values.T)
    with pytest.raises(InputError, match=r"0\.txt looks transposed.*--time-axis columns"):
        tree.run(pattern="{subject}.txt")
    assert not tree.out.exists()
    tree.run(pattern="{subject}.txt", time_axis="columns")
    assert_allclose(tree.load().scans["sub-2"][0].series, series[2], atol=1e-6)


def test_series_the_right_way_round_are_never_refused(tree):
    raw = noise(0) + 100 * np.arange(12) % 700
    wide = np.random.default_rng(0).normal(size=(20, 2000))
    for values in (wide, raw - raw.mean(axis=1, keepdims=True)):
        assert_allclose(read_regional(put(tree.base, "a.txt", values)).values, values)
    for n in range(3):
        put(tree.root, f"{n}.txt", wide[:, : 100 - n])
    assert len(tree.run(pattern="{subject}.txt", min_seconds=0).done) == 3


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["a/CMU_a_0050642_rois_cc200.1D", "a/UM_1_0050272_rois_cc200.1D"], "0050272 0050642"),
        (["ROISignals_S1-1-0001.txt", "ROISignals_S20-2-0001.txt"], "S110001 S2020001"),
        (["HC/s01/ts.txt", "MDD/s02/ts.txt"], "s01 s02"),
        (["HC_01.txt", "MDD_01.txt"], "HC01 MDD01"),
        (["p1_run1.txt", "p1_run2.txt", "p2_run1.txt"], "p1_run-1 p1_run-2 p2_run-1"),
        (["it's [x]/ann.txt", "it's [x]/bob.txt"], "ann bob"),
        (
            [f"sub-{n}/ses-1/func/sub-{n}_ses-1_task-rest_atlas-A_timeseries.1D" for n in "ab"],
            "a_ses-1_task-rest b_ses-1_task-rest",
        ),
    ],
)
def test_the_proposed_pattern_reads_everyone(tree, names, expected):
    for n, name in enumerate(names):
        put(tree.root, name, noise(n))
    for n in range(5):
        put(tree.root, f"ROICorrelation_{n}.csv", np.corrcoef(noise(n).T))
    with pytest.raises(InputError, match="give --pattern") as error:
        tree.run()
    (pattern,) = shlex.split(re.search("--pattern (.*), which", str(error.value))[1])
    assert tree.run(pattern=pattern).done == [f"sub-{each}" for each in expected.split()]


@pytest.mark.parametrize(
    ("pattern", "remedy"),
    [
        ("*.txt", "needs {subject}"),
        ("{subject}_{site}.txt", "only {session}"),
        ("../{subject}.txt", "within INPUT_DIR"),
        ("*{subject}.txt", "between them"),
        ("{subject}.mat", "finds no file.*give --pattern"),
        ("{subject}_*.txt", "several files for one run .1-11_a.txt, 1-11_b.txt"),
        ("{subject}_[!b].*", "both be sub-111"),
    ],
)
def test_a_bad_pattern_is_refused(tree, pattern, remedy):
    for name in ("1-11_a.txt", "1-11_b.txt", "11-1_a.csv"):
        put(tree.root, name)
    with pytest.raises(InputError, match=remedy):
        tree.run(pattern=pattern)


def test_sessions_runs_and_atlases(tree):
    for n, name in enumerate(["pre/1_aal", "post/1_aal", "pre/1_ho", "post/1_ho"]):
        put(tree.root, f"S-1/{name}.txt", noise(n))
    options = {"pattern": "{subject}/{session}/{run}_{atlas}.txt", "participant_label": "S-1"}
    with pytest.raises(InputError, match="aal, ho; name one"):
        tree.run(**options)
    tree.run(atlas=["ho", "aal"], **options)
    outputs = tree.load(session_label="pre", participant_label="S-1")
    assert_allclose(outputs.scans["sub-S1"][0].series, noise(2), atol=1e-6)
    assert_allclose(outputs.other_atlases[0].scans["sub-S1"][0].series, noise(0), atol=1e-6)


def test_reruns_and_the_group_levels_check_of_the_input(tree, caplog):
    caplog.set_level("INFO")
    for n in range(5):
        put(tree.root, f"a/{n}.txt", noise(n))
        put(tree.root, f"b/{n}.txt", noise(n + 10))
        put(tree.base / "other", f"a/{n}.txt", noise(n + 20))
    (tree.root / "a/4.txt").write_text("cut")
    pattern = "a/{subject}.txt"
    tree.run(pattern=pattern, dry_run=True)
    assert "60 volumes of 12 regions" in caplog.text and not tree.out.exists()
    tree.run(pattern=pattern)
    assert tree.run(pattern=pattern).reused == 4
    with pytest.raises(InputError, match=r"--pattern is a/.*--overwrite"):
        tree.run(pattern="b/{subject}.txt")
    with pytest.raises(InputError, match="other data"):
        tree.run(tree.base / "other", pattern=pattern)
    with pytest.raises(InputError, match="other data"):
        load_outputs(tree.out, CommonSettings(), tree.base / "other")
    (tree.root / "a/0.txt").unlink()
    put(tree.root, "a/1.txt", noise(99))
    assert load_outputs(tree.out, CommonSettings(), tree.root).causes == {
        "sub-0": "No longer in the input",
        "sub-1": "Input changed since it was processed",
        "sub-4": "The participant level failed",
    }
    tree.run(pattern="b/{subject}.txt", overwrite=True)
    assert_allclose(tree.load().scans["sub-3"][0].series, noise(13), atol=1e-6)


@pytest.mark.parametrize(
    ("table", "folders"),
    [
        ("ID,age\nS1-1-0001,20\nS1-2-0001,30", ["S110001", "S120001"]),
        ("subject,age\nUM_1_007,20\nNYU_008,30", ["UM1007", "NYU008"]),
        ("id,age\nA_7,20\nB_8,30\nno_filename,1\nno_filename,2", ["A7", "B8"]),
        ("SUB_ID,FILE_ID,age\n7,UM_1_007,20\n8,NYU_008,30\n9,no,1\n10,no,2", ["UM1007", "NYU008"]),
    ],
)
def test_ids_with_hyphens_or_sites_join_the_table(tmp_path, table, folders):
    (tmp_path / "participants.csv").write_text(table)
    scanned = {f"sub-{each}": () for each in folders}
    assert read_participants(tmp_path, None, scanned).loc[list(scanned), "age"].tolist() == [
        "20",
        "30",
    ]


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("abide-pcp/cpac/*/*/*.1D", np.loadtxt),
        ("abide-pcp/dparsf/*/*/*.1D", np.loadtxt),
        ("dpabi/*.txt", np.loadtxt),
        ("dpabi/*.mat", lambda path: scipy.io.loadmat(path)["ROISignals"]),
        ("cifti/*.nii", lambda path: nb.load(path).get_fdata()),
    ],
)
def test_real_files_under_the_pattern_proposed(tree, shared, name, read):
    (path,) = (shared / "data/other-tools").glob(name)
    shutil.copy(path, tree.root)
    with pytest.raises(InputError, match="give --pattern") as error:
        tree.run(atlas="A")
    tree.run(pattern=re.search("'(.*)'", str(error.value))[1], atlas="A")
    ((scan,),) = tree.load().scans.values()
    assert_allclose(scan.series, read(path), rtol=1e-6)


def test_abide_with_its_own_table_in_two_commands(tmp_path, shared, cli):
    table = shared / "data/participants/Phenotypic_V1_0b_preprocessed1.csv"
    rows = pd.read_csv(table).query("FILE_ID != 'no_filename' and func_mean_fd < 0.5")
    rows = rows.query("SITE_ID in ('CMU', 'UM_1')").groupby(["SITE_ID", "DX_GROUP"]).head(3)
    for n, name in enumerate(rows["FILE_ID"]):
        put(tmp_path / "in", f"rois_aal/{name}_rois_aal.1D", noise(n))
    both = (tmp_path / "in", tmp_path / "out", "--nprocs", 1)
    pattern = "rois_aal/*_{subject}_rois_aal.1D"
    assert cli(*both[:2], "participant", *both[2:], "--no-reports", "--pattern", pattern) == 0
    options = ["--case", 1, "--control", 2, "--folds", 2, "--models", "pearson+ridge"]
    assert cli(*both[:2], "group", *both[2:], "--participants-file", table, *options) == 0
    assert (tmp_path / "out/group_main.html").exists()
    cohort = pd.read_csv(tmp_path / "out/group/main/cohort.tsv", sep="\t").query("included")
    rows = rows.sort_values("SUB_ID")
    assert cohort["participant_id"].tolist() == [f"sub-{n:07}" for n in rows["SUB_ID"]]
    assert cohort["site"].tolist() == rows["SITE_ID"].tolist()
    assert_allclose(cohort["mean_fd"], rows["func_mean_fd"], rtol=1e-5)
    assert_allclose(cohort["age"], rows["AGE_AT_SCAN"])
