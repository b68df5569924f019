"""Tables that once gave the wrong people, labels or values in silence."""

import json

import numpy as np
import pandas as pd
import pytest

from bids_ecgcn.core.errors import InputError
from bids_ecgcn.inputs.phenotypes.columns import column
from bids_ecgcn.inputs.phenotypes.participants import read_participants, read_visits
from bids_ecgcn.settings.common import KeyColumns

BOTH = {"sub-01": {"M00", "M24"}, "sub-02": {"M00", "M24"}}
FIRST = {"sub-01": {"M00"}, "sub-02": {"M00"}}
LAST = {"sub-01": {"M24"}, "sub-02": {"M24"}}
CONVERTER = "id,visit,group,age;1,M00,CN,70;1,m24,AD,72;2,M00,CN,60;2,m24,CN,62"


@pytest.fixture
def write(tmp_path):
    for person, sessions in BOTH.items():
        for session in sessions:
            (tmp_path / person / f"ses-{session}").mkdir(parents=True)

    def write(text, name="participants.tsv"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text.replace(",", "\t").replace(";", "\n"))
        return tmp_path / name

    return write


def known(table, name):
    return column(table, name).dropna().to_dict()


@pytest.mark.parametrize("name", ["participants.tsv", "chosen.tsv"])
def test_the_named_table_alone_says_who_is_in(tmp_path, write, name):
    path = write("id,group;1,MDD;2,n/a;3,HC", name)
    write("id,group,bdi;1,MDD,20;2,MDD,30;3,HC,1;4,HC,2", "phenotype/clinical.tsv")
    table = read_participants(tmp_path, path if name == "chosen.tsv" else None)
    assert known(table, "group") == {"sub-1": "MDD", "sub-3": "HC"}
    assert known(table, "bdi") == {"sub-1": 20, "sub-2": 30, "sub-3": 1}


def test_a_list_of_ids_says_who_is_in_too(tmp_path, write):
    write("id,group;1,MDD;2,HC;3,HC", "phenotype/clinical.tsv")
    table = read_participants(tmp_path, write("participant_id;sub-01;sub-02", "chosen.tsv"), BOTH)
    assert known(table, "group") == {"sub-01": "MDD", "sub-02": "HC"}


def test_each_visit_has_its_own_values_and_its_persons(tmp_path, write):
    write("id,sex,age;1,F,69;2,M,59;3,M,50")
    write(CONVERTER + ";4,M00,CN,40", "phenotype/visits.tsv")
    table = read_visits(tmp_path, None, BOTH | {"sub-04": {"M00"}})
    assert table.index[-1] == ("sub-3", "")  # In the table, and never scanned
    table = table[:-1]
    assert table.index.tolist() == [(p, s) for p in BOTH for s in ("M00", "M24")]
    assert column(table, "session").tolist() == ["M00", "M24"] * 2
    assert column(table, "group").tolist() == ["CN", "AD", "CN", "CN"]
    assert column(table, "age").tolist() == [70, 72, 60, 62]
    assert column(table, "sex").tolist() == ["F", "F", "M", "M"]


def test_visits_need_no_table(tmp_path, write):
    scanned = {"sub-01": {"01", "02"}, "sub-02": {"01"}}
    table = read_visits(tmp_path, None, scanned)
    assert table.columns.tolist() == ["session_id"]
    assert column(table, "session").tolist() == ["01", "02", "01"]
    write("participant_id;sub-02")
    assert read_visits(tmp_path, None, scanned).to_dict() == {
        "session_id": {("sub-02", "01"): "01"}
    }


@pytest.mark.parametrize("scanned", [BOTH, FIRST])
@pytest.mark.parametrize("read", [read_participants, read_visits])
def test_a_scan_whose_row_may_be_misnamed_is_refused(tmp_path, write, scanned, read):
    write(CONVERTER.replace("M00", "bl"))
    with pytest.raises(InputError, match=r"no row for sub-01 ses-M00.* visit bl matches no"):
        column(read(tmp_path, None, scanned), "group")


def test_a_visit_that_no_scan_needs_is_only_named(tmp_path, write, caplog):
    write(CONVERTER.replace("M00", "bl"))
    assert known(read_participants(tmp_path, None, LAST), "group") == {
        "sub-01": "AD",
        "sub-02": "CN",
    }
    assert "no session folder is named bl" in caplog.text


@pytest.mark.parametrize("first", ["", "1,M00,n/a;"])
def test_no_scan_takes_another_visits_label(tmp_path, write, first):
    write(f"id,visit,group;{first}1,M24,AD;2,M00,CN;2,M24,CN")
    assert known(read_participants(tmp_path, None, FIRST), "group") == {"sub-02": "CN"}


def test_a_scan_is_not_pooled_under_another_visits_label(tmp_path, write):
    write("id,visit,group;1,M24,AD;2,M00,CN;2,M24,AD")
    assert known(read_participants(tmp_path, None, BOTH), "group") == {}


def test_what_was_written_down_once_holds_at_every_visit(tmp_path, write):
    write("id,visit,group,bdi;1,intake,MDD,;1,M00,,20;1,M24,,9;2,intake,HC,;2,M00,,1")
    table = read_participants(tmp_path, None, FIRST)
    assert known(table, "group") == {"sub-01": "MDD", "sub-02": "HC"}
    assert known(table, "bdi") == {"sub-01": 20, "sub-02": 1}


def test_tables_that_disagree_are_both_named_if_the_column_is_used(tmp_path, write):
    write("id,group,sex,iq;1,CN,F,100;2,CN,M,90")
    write(
        "session_id,group,sex,iq;ses-M00,cn,female,100.0;ses-M24,AD,female,-9999",
        "sub-01/sub-01_sessions.tsv",
    )
    assert set(column(read_participants(tmp_path, None, FIRST), "group")) == {"CN"}
    table = read_participants(tmp_path, None, LAST)
    assert column(table, "sex").tolist() == ["F", "M"]
    assert column(table, "iq").tolist() == [100, 90]
    assert known(table.loc[["sub-02"]], "group") == {"sub-02": "CN"}
    with pytest.raises(InputError, match=r"M24 is CN in participants.tsv, but AD in sub-\*_sess"):
        column(table, "group")


@pytest.mark.parametrize("code", ["-9999", "-9999.0", "-9999,00", "\u2212999.0", "-9.999e3"])
@pytest.mark.parametrize("name", ["FIQ", "age", "sex", "site", "group", "mean_fd"])
def test_a_code_is_missing_however_it_is_written(tmp_path, name, code):
    (tmp_path / "participants.tsv").write_text(f"id\t{name}\n1\t1\n2\t{code}\n3\t2\n")
    for table in (read_participants(tmp_path), pd.DataFrame({name: ["1", code, "2"]})):
        for categorical in (False, True):
            assert column(table, name, categorical).isna().tolist() == [False, True, False]


@pytest.mark.parametrize(
    "entry",
    [
        {"Levels": {"888": "Missing", "1": "missing teeth"}},
        {"Levels": {"888": {"Description": "not collected"}}},
        {"MissingValues": [888]},
        {"Annotations": {"MissingValues": ["888", ""]}},
    ],
)
def test_codes_that_the_sidecar_declares_are_missing(tmp_path, write, entry):
    write("id,score,other;1,1,888;2,888.0,888")
    (tmp_path / "participants.json").write_text(json.dumps({"score": entry}))
    table = read_participants(tmp_path)
    assert (known(table, "score"), len(known(table, "other"))) == ({"sub-1": 1}, 2)


def test_data_frames_are_read_as_files_are():
    table = pd.DataFrame(
        {"FIQ": [100, -9999.0], "age_months": [30, -1], "sex": [1, -9999], "site": [" A", "n/a"]}
    )
    np.testing.assert_array_equal(column(table, "FIQ"), [100, np.nan])
    np.testing.assert_array_equal(column(table, "age"), [2.5, np.nan])
    assert (known(table, "sex"), known(table, "site")) == ({0: "1"}, {0: "A"})


@pytest.mark.parametrize(
    ("text", "name", "folders"),
    [
        ("ScanDir ID,Site,DX;10001,5,3;10002,5,0", "ScanDir ID", ["0010001", "0010002"]),
        (",Current Age,DX;40000,20,3;40001,27,0", "1", ["0040000", "0040001"]),
        ("eid,id,DX;1000017,2,3;1000025,1,0", "eid", ["1000017", "1000025"]),
        ("ID,DX;S1-1-0001,3;S1-2-0001,0", "ID", ["S110001", "S120001"]),
    ],
    ids=["ADHD-200", "COBRE", "UK Biobank", "REST-meta-MDD"],
)
def test_the_id_column_can_be_named(tmp_path, write, text, name, folders):
    scanned = {f"sub-{label}": () for label in folders}
    table = read_participants(tmp_path, write(text), scanned, KeyColumns(id=name))
    assert known(table, "DX") == dict(zip(scanned, (3, 0), strict=True))


def test_the_session_column_can_be_named(tmp_path, write):
    write("src_subject_id,eventname,dx;NDAR_A,baseline_arm_1,0;NDAR_A,2_year_arm_1,1")
    scanned = {"sub-NDARA": {"2YearArm1"}}
    with pytest.raises(InputError, match="--session-column"):
        read_participants(tmp_path, None, scanned)
    table = read_participants(tmp_path, None, scanned, KeyColumns(session="eventname"))
    assert known(table, "dx") == {"sub-NDARA": 1}


@pytest.mark.parametrize("named", [KeyColumns(id="typo"), KeyColumns(session="typo")])
def test_a_named_column_that_no_table_has_is_refused(tmp_path, write, named):
    with pytest.raises(InputError, match="No table has the column 'typo'"):
        read_participants(tmp_path, write(CONVERTER), BOTH, named)
