"""The CONN toolbox's files, laid out as its conn_process.m saves them."""

import re
import shutil

import h5py
import numpy as np
import pytest
import scipy.io
from numpy.testing import assert_allclose

from bids_ecgcn.core.errors import InputError

PATTERN = "ROI_Subject{subject}_Condition000.mat"
TISSUES = ["Grey Matter", "White Matter", "CSF"]
NETWORKS = [f"networks.{n}.LP ({s}) (1,2,3)" for n in ("DefaultMode", "Visual") for s in "LR"]
ATLAS = ["atlas.FP r (Frontal Pole Right)", "atlas.SMA L(Motor Left)", "atlas.Brain-Stem"]
NAMES = [*TISSUES, *NETWORKS, *ATLAS]
RNG = np.random.default_rng(0)
VALUES = RNG.normal(size=(120, 10)) + RNG.normal(size=(120, 1)) / 2
XYZ = RNG.integers(-60, 60, (10, 3)).astype(float)
SECOND = np.arange(120) >= 70


def cell(items):
    result = np.empty(len(items), object)
    result[:] = [np.atleast_2d(each) if isinstance(each, list) else each for each in items]
    return result


def variables(conditions=None):
    """Two runs. White matter and CSF have further components, and so has one region."""
    data = [VALUES[:, [n, 0, 1] if n in (1, 2, 4) else [n]] for n in range(10)]
    conditions = conditions or {"rest": np.ones(120)}
    weights = [cell([inside[:, None] * 1.0] * 3) for inside in conditions.values()]
    return {
        "names": cell(NAMES),
        "data": cell(data),
        "xyz": cell(list(XYZ[:, None])),
        "data_sessions": 1.0 + SECOND[:, None],
        "conditionsnames": cell(list(conditions)),
        "conditionsweights": cell(weights),
    }


def save_73(path, held):
    def put(file, name, value):
        if isinstance(value, str):
            kind, data = "char", np.array([[ord(each)] for each in value], "u2")
        elif value.dtype == object:
            own = [put(file, f"#refs#/{name[-30:]}.{n}", each).ref for n, each in enumerate(value)]
            kind, data = "cell", np.array(own, h5py.ref_dtype)[:, None]
        else:
            kind, data = "double", value.T
        file.create_dataset(name, data=data).attrs["MATLAB_class"] = np.bytes_(kind)
        return file[name]

    with h5py.File(path, "w", userblock_size=512) as file:
        for name, value in held.items():
            put(file, name, value)
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")


@pytest.mark.parametrize("save", [scipy.io.savemat, save_73])
def test_names_atlases_coordinates_and_runs(tree, save):
    save(tree.root / PATTERN.format(subject="001"), variables())
    with pytest.raises(InputError, match="atlas, networks; name one"):
        tree.run(pattern=PATTERN)
    summary = tree.run(pattern=PATTERN, atlas=["networks", "atlas"])
    assert not summary.failed
    outputs = tree.load()
    first, second = outputs.scans["sub-001"]
    assert [first.name, second.name] == ["sub-001_run-1", "sub-001_run-2"] and first.gaps_known
    assert_allclose(first.series, VALUES[~SECOND, 3:7], atol=1e-6)
    assert_allclose(second.series, VALUES[SECOND, 3:7], atol=1e-6)
    regions = outputs.atlas.regions
    assert regions["name"].tolist() == NETWORKS
    assert regions["network"].tolist() == ["DefaultMode"] * 2 + ["Visual"] * 2
    assert_allclose(regions[["x", "y", "z"]], XYZ[3:7])
    (other,) = outputs.other_atlases
    assert other.atlas.regions["hemisphere"].fillna("").tolist() == ["R", "L", ""]
    assert_allclose(other.scans["sub-001"][1].series, VALUES[SECOND, 7:], atol=1e-6)
    assert not tree.run(pattern=PATTERN).failed


def test_conditions_that_split_the_runs_are_sessions(tree):
    held = variables({"rest": np.ones(120), "pre": ~SECOND, "post": SECOND})
    scipy.io.savemat(tree.root / PATTERN.format(subject="001"), held)
    tree.run(pattern=PATTERN, atlas="atlas")
    (scan,) = tree.load(session_label="post").scans["sub-001"]
    assert_allclose(scan.series, VALUES[SECOND, 7:], atol=1e-6)


def test_a_conditions_file_keeps_its_own_volumes_and_no_covariate(tree):
    held = variables()
    own = {
        "names": cell([*NAMES[:7], "realignment", "Effect of post"]),
        "data": cell([*held["data"][:7], VALUES[:, :6], SECOND[:, None] * 1.0]),
        "xyz": cell([*held["xyz"][:7], *np.full((2, 1, 3), np.nan)]),
        "conditionweights": cell([SECOND[:, None] * 1.0] * 3),
    }
    scipy.io.savemat(tree.root / "ROI_Subject01_Condition002.mat", own)
    series = tree.series(pattern="ROI_Subject{subject}_Condition002.mat")
    assert_allclose(series, np.where(SECOND[:, None], VALUES[:, 3:7], np.nan), atol=1e-6)
    assert not tree.facts()["CensoringKnown"]


def test_only_the_denoised_files_are_proposed_and_read(tree, caplog):
    raw = {name: variables()[name] for name in ("names", "data", "xyz")}
    for folder in ("data", "results/preprocessing"):
        (tree.root / folder).mkdir(parents=True)
    scipy.io.savemat(tree.root / "data/ROI_Subject001_Session001.mat", raw)
    proposed = f"results/preprocessing/{PATTERN}"
    scipy.io.savemat(tree.root / proposed.format(subject="001"), variables())
    with pytest.raises(InputError, match=re.escape(f"--pattern '{proposed}'")):
        tree.run()
    pattern = "data/ROI_Subject{subject}_Session{run}.mat"
    assert "before CONN's denoising" in tree.failure(pattern=pattern, atlas="atlas")
    assert "CONN numbers people" in caplog.text


def test_results_are_fishers_z_however_weak_and_among_the_sources(tree):
    r = np.corrcoef(np.roll(VALUES, -3, axis=1).T)
    z = np.arctanh(r + np.diag(np.full(10, np.nan)))
    held = {"Z": z[:7], "names": cell(NAMES[3:]), "names2": cell(NAMES[3:] + TISSUES)}
    options = {"pattern": "resultsROI_Subject{subject}_Condition001.mat", "atlas": "networks"}
    path = tree.root / options["pattern"].format(subject="01")
    scipy.io.savemat(path, held)
    assert_allclose(tree.series(**options), r[:4, :4], atol=1e-6)
    assert (tree.facts()["InputMatrix"], tree.load().atlas.names) == ("Fisher's z", NETWORKS)
    scipy.io.savemat(path, held | {"Z": z[:7] * np.arange(1, 11)})
    assert "regression" in tree.failure(**options)


def test_the_real_file(tree, shared):
    (path,) = (shared / "data/other-tools/conn").iterdir()
    shutil.copy(path, tree.root)
    assert not tree.run(pattern=PATTERN, atlas="networks").failed
    held = scipy.io.loadmat(path, simplify_cells=True)
    outputs = tree.load()
    assert outputs.atlas.names == held["names"][3:35].tolist()
    assert_allclose(outputs.scans["sub-001"][0].series.T, np.stack(held["data"][3:35]), atol=1e-6)
    assert_allclose(outputs.atlas.regions[["x", "y", "z"]], np.stack(held["xyz"][3:35]), atol=0.01)
    assert outputs.atlas.regions["network"].nunique() == 8
