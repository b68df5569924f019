"""Tables in which the ids, the header or a person's row have to be chosen."""

import openpyxl
import pytest

from bids_ecgcn.core.errors import InputError
from bids_ecgcn.inputs.phenotypes.columns import column
from bids_ecgcn.inputs.phenotypes.diagnoses import read_outcomes
from bids_ecgcn.inputs.phenotypes.participants import read_participants
from bids_ecgcn.settings import GroupSettings

FOLDERS = {"sub-01": (), "sub-02": ()}
LABELS = {"sub-01": "HC", "sub-02": "MDD"}
HEADER = ["ID", "group", "age"]


def read(folder, text, scanned=FOLDERS):
    (folder / "participants.csv").write_text(text)
    return read_participants(folder, None, scanned)


def read_book(folder, *sheets, merged=()):
    book = openpyxl.Workbook()
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
        for cells in merged:
            sheet.merge_cells(cells)
    book.save(folder / "participants.xlsx")
    return read_participants(folder, None, FOLDERS)


@pytest.mark.parametrize(
    "text",
    [
        "Participant,BIDS ID,group\n1,sub-02,MDD\n2,sub-01,HC",
        "participant_id,bids_id,group\n1,sub-02,MDD\n2,sub-01,HC",
        "ID,Subject,group\nsub-02,1,MDD\nsub-01,2,HC",
        "ID,participant_id,group\n1,2,MDD\n2,1,HC",
        "Subject,ID,group\n871,2,MDD\n455,1,HC",
        "Subject,ID,group\nP02,2,MDD\nP01,1,HC",
        "ID,folder,group\n871,sub-02,MDD\n455,sub-01,HC",
        "participant_id,twin,group\nsub-02,sub-01,MDD\nsub-01,sub-02,HC",
        "record_id,group\n2,MDD\n1,HC",
        "Subject No.,group\n2,MDD\n1,HC",
        "ID,group,age\n2,MDD,20\n1,HC,30\n,,\n,Mean age,25\n,SD,7",
    ],
)
def test_each_person_gets_their_own_diagnosis(tmp_path, text):
    assert column(read(tmp_path, text), "group").to_dict() == LABELS


@pytest.mark.parametrize(
    "text",
    [
        "ID,Subject,group\n1,2,MDD\n2,1,HC",
        "ID,Subject,group\n1,P02,MDD\n2,P01,HC",
        "ID,folder,group\n1,sub-02,MDD\n2,sub-01,HC",
    ],
)
def test_id_columns_that_disagree_are_refused(tmp_path, text):
    with pytest.raises(InputError, match="could each name the sub-"):
        read(tmp_path, text)


@pytest.mark.parametrize(
    ("header", "years"),
    [
        ("Age\n,months", 2),
        ("Age\nUnits,(mo)", 2),
        ("Age\n,years", 24),
        ("Age (months) at scan", 2),
        ("AgeInMonths", 2),
        ("interview_age", 2),
        ("Age (wks)", 24 * 7 / 365.25),
        ("Age (at first MRI)", 24),
    ],
)
def test_age_units(tmp_path, header, years):
    assert column(read(tmp_path, f"ID,{header}\n1,24"), "age").tolist() == [pytest.approx(years)]


@pytest.mark.parametrize(
    ("sheets", "merged"),
    [
        ([[HEADER, [1, "HC", 20]], [["Subject", "Group", "Age"], [2, "MDD", 30]]], []),
        ([[HEADER[:2], [1, "HC"], [2, "MDD"]], [["ID", "age"], ["01", 20], ["02", 30]]], []),
        ([[["ID", "The code"], ["group", "A label"]], [HEADER, [1, "HC", 20], [2, "MDD", 30]]], []),
        (
            [
                [
                    ["ID", "Group", "Person"],
                    [None, None, "Age", "Sex"],
                    [1, "HC", 20],
                    [2, "MDD", 30],
                ]
            ],
            ["A1:A2", "B1:B2", "C1:D1"],
        ),
    ],
    ids=["sites", "topics", "dictionary", "two-row header"],
)
def test_workbooks(tmp_path, sheets, merged):
    table = read_book(tmp_path, *sheets, merged=merged)
    assert column(table, "group").to_dict() == {"sub-01": "HC", "sub-02": "MDD"}
    assert column(table, "age").tolist() == [20, 30]


def test_sites_that_reuse_ids_are_refused(tmp_path):
    with pytest.raises(InputError, match="sub-1 more than once"):
        read_book(tmp_path, [HEADER, [1, "HC", 20]], [HEADER, [1, "MDD", 30]])


@pytest.mark.parametrize(
    ("sessions", "age", "group"), [({"1"}, 20, "MDD"), ({"02"}, 23, "HC"), ({"1", "2"}, 21.5, None)]
)
def test_the_scanned_sessions_rows_count(tmp_path, sessions, age, group):
    text = "ID,session_id,group,age,sex\n1,ses-1,MDD,20,F\n1,ses-2,HC,23,\n2,ses-1,HC,30,M"
    table = read(tmp_path, text, {"sub-01": sessions, "sub-02": {"1"}})
    assert column(table, "age").tolist() == [age, 30]
    assert column(table, "group").dropna().get("sub-01") == group
    assert column(table, "sex").tolist() == ["F", "M"]


def test_the_participants_tables_own_label_comes_first(tmp_path):
    (tmp_path / "phenotype").mkdir()
    (tmp_path / "phenotype/scid.tsv").write_text("participant_id\tdiagnosis\n1\tnone\n2\t296.3\n")
    assert (
        read_outcomes(read(tmp_path, "ID,group\n1,HC\n2,MDD"), GroupSettings()).labels.name
        == "group"
    )
