"""File names are read as pybids reads them."""

from pathlib import Path

from bids.layout import parse_file_entities
from hypothesis import given
from hypothesis import strategies as st

from bids_ecgcn.inputs.bids.names import PYBIDS_CONFIG, parse

KEYS = {"ses": "session", "acq": "acquisition", "dir": "direction", "rec": "reconstruction"}
KEYS |= {key: key for key in ("task", "run", "echo", "space", "res", "atlas", "desc", "meas")}


@given(
    st.dictionaries(st.sampled_from(list(KEYS)), st.sampled_from(["1", "01", "rest", "a2B"])),
    st.sampled_from(["bold.nii.gz", "bold.dtseries.nii", "timeseries.tsv", "relmat.json"]),
)
def test_entities_are_those_of_pybids(entities, ending):
    name = "_".join(["sub-007", *(f"{key}-{value}" for key, value in entities.items()), ending])
    known = parse_file_entities(f"/{name}", config=["bids", "derivatives", str(PYBIDS_CONFIG)])
    file = parse(Path(name))
    expected = {key: str(known[long]) for key, long in KEYS.items() if long in known}
    assert file.entities == {"sub": "007", **expected}
    assert (file.suffix, file.extension) == (known["suffix"], known["extension"])
