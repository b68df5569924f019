from pathlib import Path

import pytest

from bids_ecgcn.io.names import PYBIDS_CONFIG, parse, short_keys


@pytest.mark.parametrize(
    "name",
    [
        "sub-007_ses-a_task-rest_dir-AP_run-01_echo-2_space-T1w_res-02_desc-preproc_bold.nii.gz",
        "sub-A_task-rest_acq-mb_hemi-L_space-fsaverage5_bold.func.gii",
        "sub-A_task-rest_space-fsaverage5_hemi-R.func.gii",
        "sub-1_task-rest_space-fsLR_seg-4S156Parcels_stat-mean_timeseries.tsv",
        "sub-1_task-rest_bold (1).nii",
    ],
)
def test_names_are_read_as_pybids_reads_them(name):
    from bids.layout import parse_file_entities

    found = parse_file_entities(f"/{name}", config=["bids", "derivatives", str(PYBIDS_CONFIG)])
    ours, keys = parse(Path(name)), short_keys()
    assert list(ours.entities.items()) == [(keys[k], str(v)) for k, v in found.items() if k in keys]
    assert (ours.suffix, ours.extension) == (found.get("suffix", ""), found.get("extension", ""))
