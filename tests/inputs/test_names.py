"""File names give back the entities that were written into them."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bids_ecgcn.inputs.bids.names import parse

KEYS = ("ses", "acq", "dir", "rec", "task", "space", "res", "atlas", "desc", "meas")


@given(
    st.dictionaries(st.sampled_from(KEYS), st.sampled_from(["1", "01", "rest", "a2B"])),
    st.dictionaries(st.sampled_from(["run", "echo"]), st.sampled_from(["1", "01"])),
    st.sampled_from(["bold", "timeseries", "relmat"]),
    st.sampled_from([".nii.gz", ".dtseries.nii", ".tsv", ".json"]),
)
def test_entities_are_read_as_written(labels, indices, suffix, extension):
    entities = {"sub": "007", **labels, **indices}
    stem = "_".join(f"{key}-{value}" for key, value in entities.items())
    file = parse(Path(f"{stem}_{suffix}{extension}"))
    assert file.entities == entities
    assert (file.suffix, file.extension) == (suffix, extension)


@pytest.mark.parametrize("desc", ["scrubbing.5", "a::b.5"])
def test_a_dot_in_a_label_starts_no_extension(desc):
    file = parse(Path(f"sub-1_desc-{desc}_timeseries.tsv"))
    assert (file.desc, file.suffix, file.extension) == (desc, "timeseries", ".tsv")
