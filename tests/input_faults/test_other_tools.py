"""What XCP-D, giga_connectome, HALFpipe and fMRIPrep write by default."""

import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from bids_ecgcn.core.errors import InputError
from tests.trees import LABELS, Tree, means, save, voxels

VALUES = np.random.default_rng(0).normal(size=(80, 4))


def made_by(tmp_path, name, version="1"):
    return Tree(tmp_path, description={"GeneratedBy": [{"Name": name, "Version": version}]})


def filter_file(tree, **query):
    (tree.base / "filter.json").write_text(json.dumps({"bold": query}))
    return {"bids_filter_file": tree.base / "filter.json"}


@pytest.mark.parametrize("tag", ["", "_hash-e083b4a2"])
@pytest.mark.parametrize(("motion_rows", "known"), [(80, True), (90, False)])
def test_xcpd_without_outliers(tmp_path, tag, motion_rows, known):
    tree, run = made_by(tmp_path, "xcp_d"), f"sub-01{tag}_task-rest"
    tree.add_series(f"{run}_seg-A_stat-mean", VALUES, [name + tag for name in "abcd"])
    motion = pd.DataFrame({f"framewise_displacement{tag}": [0.25] * motion_rows})
    motion.to_csv(tree.path(f"{run}_motion.tsv"), index=False)
    tree.run()
    (scan,) = tree.load().scans["sub-01"]
    assert (scan.gaps_known, scan.mean_fd, tree.load().atlas.names) == (known, 0.25, list("abcd"))


def test_a_joined_series_takes_the_tr_of_its_runs(tmp_path):
    tree = made_by(tmp_path, "xcp_d")
    tree.add_series("sub-01_task-rest_atlas-A_stat-mean", VALUES)
    tree.path("sub-01_task-rest_desc-denoised_bold.json").write_text('{"Sources": []}')
    tree.path("sub-01_task-rest_run-1_desc-denoised_bold.json").write_text('{"RepetitionTime": 1}')
    assert "80 s, under" in tree.run().excluded["sub-01_task-rest"]


@pytest.mark.parametrize(
    ("name", "regions", "gaps_known"),
    [
        ("seg-Schaefer2018100Parcels7Networks_desc-denoiseScrubbing.5+gsr", 100, False),
        ("seg-Schaefer20187Networks100Parcels_desc-denoiseSimple", 100, True),
        ("atlas-Schaefer20187Networks_desc-100Parcels7NetworksSimple", 100, True),
        ("atlas-MIST_desc-7Simple", 7, True),
        ("seg-DiFuMo64dimensions_desc-denoiseAcompcor50", 64, True),
        ("seg-HarvardOxfordCorticalth25_desc-denoiseSimple+gsr", 48, True),
    ],
)
def test_giga_connectomes_names(tmp_path, name, regions, gaps_known):
    tree, values = made_by(tmp_path, "giga_connectome"), np.random.default_rng(0).random((50, 100))
    for subject, width in (("01", regions), ("02", regions - 1)):
        tree.add_series(f"sub-{subject}_task-rest_{name}", values[:, :width], range(width))
    sidecar = tree.path(f"sub-01_task-rest_{name.split('_')[1]}_timeseries.json")
    sidecar.write_text('{"SamplingFrequency": 0.4}')
    assert_allclose(tree.series(), values[:, :regions], atol=1e-6)
    (scan,) = tree.load().scans["sub-01"]
    assert (scan.gaps_known, scan.repetition_time) == (gaps_known, 2.5)
    assert tree.load().causes == {"sub-02": "Regions not known"}


def test_strategies_that_differ_after_a_dot_stay_apart(tree):
    for n in (2, 5):
        tree.add_series(f"sub-01_task-rest_seg-A_desc-denoiseScrubbing.{n}", n * VALUES)
    assert_allclose(tree.series(**filter_file(tree, desc="denoiseScrubbing.5")), 5 * VALUES, 1e-6)


def test_giga_connectomes_old_files_are_named(tree):
    (tree.root / "sub-01_atlas-MIST_desc-simple.h5").write_bytes(b"\x89HDF")
    with pytest.raises(InputError, match=r"giga_connectome.*0\.5"):
        tree.run()


@pytest.mark.parametrize("pattern", [None, "sub-{subject}/func/*/*_timeseries.tsv"])
def test_halfpipe(tree, pattern):
    (tree.root / "dataset_description.json").unlink()
    folder, values = tree.root / "sub-01/func/task-rest", np.where([0, 0, 0, 1], np.nan, VALUES)
    folder.mkdir(parents=True)
    for n in (1, 2):
        path = folder / f"sub-01_task-rest_feature-f{n}_atlas-A_timeseries.tsv"
        np.savetxt(path, n * values, delimiter="\t")
        path.with_suffix(".json").write_text(json.dumps({"SamplingFrequency": 2, "FDMean": n / 10}))
    with pytest.raises(InputError, match=r'"feature": "f1"|narrow it'):
        tree.run(pattern=pattern)
    chosen = filter_file(tree, feature="f1")
    assert_allclose(tree.series(pattern=pattern, **chosen), values, 1e-6)
    (scan,) = tree.load(**chosen).scans["sub-01"]
    assert (scan.repetition_time, scan.mean_fd) == (2, 0.1)
    for query, cause in (({"feature": "f2"}, "feature-f2"), ({"sesion": None}, "no BIDS entity")):
        with pytest.raises(InputError, match=cause):
            tree.load(**filter_file(tree, **query))


@pytest.mark.parametrize(
    ("tool", "query", "header"), [("halfpipe", {"feature": "corrMatrix2"}, 0), ("giga_*", {}, 1)]
)
def test_real_derivatives(tree, shared, tool, query, header):
    (root,) = (shared / "data/other-tools").glob(tool)
    path = sorted(root.rglob("*_timeseries.tsv"))[-1]
    subject = path.name.split("_")[0]
    tree.run(root, participant_label=subject, **filter_file(tree, **query))
    (scan,) = tree.load().scans[subject]
    assert_allclose(scan.series, np.loadtxt(path, skiprows=header), rtol=1e-6)
    assert scan.repetition_time == 2 and scan.gaps_known and 0 < scan.mean_fd < 0.5


@pytest.mark.parametrize(("image", "table"), [("", "_part-mag"), ("_part-mag", "")])
def test_confounds_pair_with_or_without_part_mag(tree, image, table):
    written = tree.add(f"sub-01_task-rest{image}")
    written.confounds.rename(tree.path(f"sub-01_task-rest{table}_desc-confounds_timeseries.tsv"))
    tree.run()
    assert tree.facts()["MeanFramewiseDisplacement"] == pytest.approx(0.1)


@pytest.mark.parametrize(
    ("version", "flagged"), [("20.1.0", True), ("20.2.1+2.gabc", True), ("20.2.2", False)]
)
def test_versions_that_fmriprep_flags(tmp_path, caplog, version, flagged):
    tree = made_by(tmp_path, "fMRIPrep", version)
    tree.add()
    tree.run(dry_run=True)
    assert ("have flagged" in caplog.text) == flagged


def test_a_release_candidates_cifti_is_refused(tmp_path):
    tree = made_by(tmp_path, "fMRIPrep", "20.0.0rc2")
    tree.path("sub-01_task-rest_space-fsLR_den-91k_bold.dtseries.nii").write_text("x")
    with pytest.raises(InputError, match="wrong CIFTI"):
        tree.run()


@pytest.mark.parametrize("of_data", ["MNIInfant_cohort-{}", "MNIInfant+{}"])
@pytest.mark.parametrize("of_atlas", ["MNIInfant_cohort-4", "MNIInfant+4", "MNIInfant"])
def test_the_atlas_meets_its_own_cohort(tree, of_data, of_atlas):
    for cohort in (1, 4):
        tree.add(space=f"space-{of_data.format(cohort)}", seed=cohort)
    atlas = tree.base / f"atlas-Toy_space-{of_atlas}_dseg.nii"
    save(atlas, LABELS)
    tree.atlas.with_suffix(".tsv").rename(atlas.with_suffix(".tsv"))
    options = {"atlas": atlas, "denoise": "none"}
    if of_atlas == "MNIInfant":
        with pytest.raises(InputError, match=r"MNIInfant\+1, MNIInfant\+4; name one"):
            tree.run(**options)
        options["space"] = "MNIInfant+4"
    assert_allclose(tree.series(**options), means(voxels(seed=4)), rtol=1e-5)
