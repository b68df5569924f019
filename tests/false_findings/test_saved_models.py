"""One reader of phenotypes: training and every way of scoring read a person alike."""

import json

import numpy as np
import pandas as pd
import pytest

from bids_ecgcn.inputs.phenotypes.columns import category_if_coded
from tests.studies import Study, brains, ids
from tests.trees import Tree

pytestmark = pytest.mark.filterwarnings("ignore::bids_ecgcn.AnalysisWarning")


def state_in_sidecars(study, fields):
    for subject, own in zip(ids(len(fields)), fields, strict=True):
        (path,) = (study.tree.root / subject).rglob("*.json")
        path.write_text(json.dumps({"RepetitionTime": 2, **own}))


def test_scanners_in_sidecars_join_the_tables_and_a_rerun_finds_them(tmp_path, cli):
    study = Study(tmp_path, cli)
    for name, series in zip(ids(16), brains(16), strict=True):
        study.add(name, series)
    state_in_sidecars(study, [{"Manufacturer": "GE"}] * 8 + [{"Manufacturer": "Siemens"}] * 8)
    (study.tree.root / "timeseries.json").write_text('{"MagneticFieldStrength": 3}')
    study.extract().describe(group=["control"] * 8 + ["patient"] * 8, coil=["a", "b"] * 8)
    # As the outputs of an earlier release are
    for path in study.tree.out.glob("sub-*/**/*.json"):
        path.write_text(path.read_text().replace('"Scanner"', '"Unknown"'))
    assert study.tree.run().reused == 16
    assert study.verdict()["verdict"] == "confounded"
    expected = ["a GE 3.0", "b GE 3.0"] * 4 + ["a Siemens 3.0", "b Siemens 3.0"] * 4
    assert study.read("cohort")["scanner"].tolist() == expected


def test_an_images_scanner_is_recorded(tmp_path):
    tree = Tree(tmp_path)
    tree.add("sub-01_task-rest")
    (tree.root / "task-rest_bold.json").write_text('{"DeviceSerialNumber": "35177"}')
    tree.run()
    (run,) = json.loads((tree.out / "sub-01/sub-01_status.json").read_text())["Runs"]
    assert run["Scanner"] == {"DeviceSerialNumber": "35177"}


@pytest.mark.parametrize(
    ("name", "values", "coded"),
    [
        ("batch", [1, 2, 3, np.nan] * 5, True),
        ("age", [9, 10, 11, 12] * 5, False),
        ("runs", [1, 2, 3, 4] * 5, False),
        ("dose", [0.5, 1, 2, 3] * 5, False),
        ("iq", range(90, 110), False),
    ],
)
def test_only_a_few_whole_numbers_are_codes(name, values, coded):
    given = pd.Series(values, name=name, dtype=float)
    expected = pd.Series(["1", "2", "3", None] * 5, name=name, dtype="str") if coded else given
    pd.testing.assert_series_equal(category_if_coded(given), expected)
