"""One real BOLD run, from fMRIPrep's names to its page, beside nilearn's masker."""

import re
import runpy

import nibabel as nb
import numpy as np
import pandas as pd
import pytest
from nilearn.image import resample_to_img
from nilearn.maskers import NiftiLabelsMasker
from nilearn.signal import clean
from scipy import stats
from scipy.fft import dct

from tests.report.pages import Page

pytestmark = pytest.mark.slow

ATLAS = "data/atlases/Yeo2011_17Networks_N1000.split_components.FSL_MNI152_1mm.nii.gz"
TR = 2  # s
LOW = 0.01  # Hz
HIGH = 0.1
CONFOUNDS = ["trans_x", "trans_y", "trans_z", "rot_x", "rot_y", "rot_z", "white_matter", "csf"]


def only(folder, ending):
    (path,) = folder.glob(f"sub-01/func/sub-*{ending}")
    return path


@pytest.fixture(scope="module")
def folders(shared, cli, tmp_path_factory):
    source = tmp_path_factory.mktemp("fmriprep")
    out = tmp_path_factory.mktemp("out")
    runpy.run_path(str(shared / "tools/real_bold.py"))["write"](source)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BIDS_ECGCN_ATLASES", str(shared / "data/atlases"))
        assert cli(source, out, "participant", "--nprocs", 1) == 0
    return source, out


@pytest.fixture(scope="module")
def masked(shared, folders):
    """nilearn's raw (volume, region) series, and the share of each region that is in the mask."""
    source, _ = folders
    mask = nb.load(only(source, "mask.nii.gz"))
    labels = resample_to_img(shared / ATLAS, mask, interpolation="nearest").get_fdata().squeeze()
    atlas = nb.Nifti1Image(labels.astype(np.int16), mask.affine)
    masker = NiftiLabelsMasker(atlas, mask_img=mask, standardize=None)
    series = masker.fit_transform(only(source, "bold.nii.gz")).astype(float)
    inside = pd.Series(mask.get_fdata().ravel()).groupby(labels.ravel()).mean()
    return series, inside.drop(0).to_numpy()


def with_butterworth(series, confounds):
    return clean(
        series, confounds=confounds, high_pass=LOW, low_pass=HIGH, t_r=TR, standardize=None
    )


def with_cosines(series, confounds):
    """The app's own filter, as a regression on the cosines outside the band."""
    cosines = dct(np.eye(len(series)))[:, 1:]
    hertz = np.arange(1, len(series)) / (2 * TR * len(series))
    outside = cosines[:, (hertz < LOW) | (hertz > HIGH)]
    return clean(series, confounds=np.column_stack([confounds, outside]), standardize=None)


@pytest.mark.parametrize(
    ("denoised", "least_r", "mean_error"),
    [(with_cosines, 0.999999, 1e-5), (with_butterworth, 0.9, 0.03)],
)
def test_series_and_matrix_agree_with_nilearn(folders, masked, denoised, least_r, mean_error):
    source, out = folders
    raw, inside = masked
    used = inside >= 0.5
    confounds = pd.read_table(only(source, "timeseries.tsv"))[CONFOUNDS].to_numpy()
    theirs = denoised(raw[:, used], confounds)
    ours = pd.read_table(only(out, "timeseries.tsv")).to_numpy()
    assert np.isfinite(ours).all(axis=0).tolist() == used.tolist()
    assert stats.pearsonr(ours[:, used], theirs).statistic.min() > least_r
    matrix = pd.read_table(only(out, "pearson_relmat.tsv"), index_col=0).to_numpy()
    errors = matrix[np.ix_(used, used)] - np.corrcoef(theirs.T)
    assert np.abs(errors).mean() < mean_error


def test_the_page_shows_the_run_and_the_regions_without_signal(folders):
    source, out = folders
    page = Page(out / "sub-01.html")
    (run,) = page.rows("runs")
    motion = pd.read_table(only(source, "timeseries.tsv"))["framewise_displacement"]
    lacking = pd.read_table(only(out, "timeseries.tsv")).isna().all().loc[lambda each: each].index
    assert (run["Status"], run["Volumes"]) == ("done", str(len(motion)))
    assert run["Mean FD (mm)"] == f"{motion.mean():.3f}"
    assert run["Missing regions"] == str(len(lacking))
    unused = dict(re.findall(r"(\S+) (\d+)% no\b", page.text("run-1")))
    assert set(unused) == set(lacking)
    assert max(map(int, unused.values())) < 50
