import json

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bids_ecgcn.core.errors import InputError
from bids_ecgcn.inputs.phenotypes import user_tables
from bids_ecgcn.inputs.phenotypes.columns import column, has_column
from bids_ecgcn.inputs.phenotypes.participants import match_ids, read_participants

CLEAN = (
    "participant_id\tgroup\tage\tsex\tsite\n"
    "sub-0050002\tMDD\t34.5\tF\tZürich\n"
    "sub-0050003\tNone\t89\tM\tNA\n"
    "sub-0050004\tMDD\tn/a\tM\tZürich\n"
    "sub-0050005\tMDD\t20\tF\tNA\n"
)
IDS = [f"sub-005000{number}" for number in range(2, 6)]
SEMICOLONS = CLEAN.replace("\t", ";")
FORMS = {
    "clean": CLEAN,
    "commas": CLEAN.replace("\t", ","),
    "spaced commas": CLEAN.replace("\t", ", "),
    "decimal commas": SEMICOLONS.replace("34.5", "34,5"),
    "quoted decimal commas": CLEAN.replace("\t", ",").replace("34.5", '"34,5"'),
    "bom and crlf": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "cr": CLEAN.replace("\n", "\r"),
    "utf-16": CLEAN.encode("utf-16"),
    "windows": SEMICOLONS.encode("cp1252"),
    "blank rows": "\n" + SEMICOLONS.replace("\n", "\n;;;;\n\n"),
    "blank columns": ";" + SEMICOLONS.replace("\n", ";;\n;"),
    "title": "sep=;\nOur study, wave 2;;;;\n\n" + SEMICOLONS,
    "footer": CLEAN + "Mean\t\t47.8\t\t\n\nExported by the lab\n",
    "other names": CLEAN.replace(
        "participant_id\tgroup\tage\tsex\tsite", "Subject ID\tGroup\tAge (years)\tgender\tSITE_ID"
    ),
    "spellings": CLEAN.replace("MDD\t20\tF", "mdd \t20 y\tFemale").replace("\tM\t", "\tm\t"),
    "typed marks": CLEAN.replace("MDD\t20", "\uff2dDD.\t\uff120"),
    "units row": CLEAN.replace("site\n", "site\n\t\t(years)\tM/F\t\n"),
    "counts above": "Subjects\t4\nSubject:\tDepression\n" + CLEAN,
    "r row names": CLEAN.replace("\nsub-", "\n7\tsub-"),
    "capped age": CLEAN.replace("89", "89+"),
    "no prefix": CLEAN.replace("sub-", ""),
    "dropped zeros": CLEAN.replace("sub-00", ""),
    "blank for missing": CLEAN.replace("n/a", ""),
    "code for missing": CLEAN.replace("n/a", "-9999"),
    "repeated row": CLEAN + CLEAN.splitlines()[1],
    "two pasted tables": CLEAN.replace("sub-0050004", CLEAN.splitlines()[0] + "\nsub-0050004"),
}


def read(folder, content):
    content = content.encode() if isinstance(content, str) else content
    (folder / "participants.tsv").write_bytes(content)
    return read_participants(folder, None)


def values(name, *cells, **options):
    table = pd.DataFrame({name: cells}, [f"sub-{n}" for n in range(len(cells))], dtype="str")
    return column(table, name, **options).tolist()


def check_clean(table):
    table = match_ids(table, IDS)
    assert table.index.tolist() == IDS
    assert column(table, "group").tolist() == ["MDD", "None", "MDD", "MDD"]
    np.testing.assert_array_equal(column(table, "age"), [34.5, 89, np.nan, 20])
    assert column(table, "sex").tolist() == ["F", "M", "M", "F"]
    assert column(table, "site").tolist() == ["Zürich", "NA", "Zürich", "NA"]


@pytest.mark.parametrize("form", FORMS)
def test_each_saved_form_reads_as_the_clean_one(tmp_path, form):
    check_clean(read(tmp_path, FORMS[form]))


def test_xlsx_with_a_cover_sheet_and_zero_padded_numbers(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Read me"])
    sheet = book.create_sheet()
    sheet.append(["Our study"])
    sheet.append(CLEAN.splitlines()[0].split("\t"))
    for line, age in zip(CLEAN.splitlines()[1:], (34.5, 89, None, 20.0), strict=True):
        person, group, _, sex, site = line.split("\t")
        sheet.append([int(person[4:]), group, age, sex, site])
        sheet.cell(sheet.max_row, 1).number_format = "0000000"
    sheet.merge_cells("B5:B6")
    sheet["H4"] = "a remark"
    sheet["XFD1000000"].number_format = "0.0"
    book.save(tmp_path / "people.xlsx")
    table = read_participants(tmp_path, tmp_path / "people.xlsx")
    assert table.index.tolist() == IDS
    check_clean(table)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            CLEAN + "0050002\tNone\t34.5\tF\tZürich",
            "sub-0050002 more than once, with different group",
        ),
        (CLEAN.replace("\t", ",").replace("34.5", "34,5"), "row 2: 6 cells under 5"),
        (CLEAN.replace("sub-0050003", ""), "row 3: participant_id is empty"),
        (CLEAN.replace("None", '"None'), "never closed"),
        (CLEAN.partition("\n")[2], "no column named participant_id"),
        (CLEAN.partition("\n")[0], "no rows"),
        ("", "is empty"),
        (b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + bytes(99), "CSV UTF-8"),
        (b"PK\x03\x04 cut short", "not a readable xlsx"),
    ],
)
def test_unusable_tables_are_refused_with_the_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, content)


def test_absent_unfetched_and_oversized_tables(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="--participants-file"):
        read_participants(tmp_path, None)
    (tmp_path / "participants.tsv").symlink_to(tmp_path / "annex")
    with pytest.raises(InputError, match="datalad get"):
        read_participants(tmp_path, None)
    monkeypatch.setattr(user_tables, "MAX_BYTES", 10)
    with pytest.raises(InputError, match="holds over"):
        read(tmp_path, CLEAN)


def test_the_raw_data_set_around_the_input_has_the_table(tmp_path):
    derivative = tmp_path / "derivatives/fmriprep"
    derivative.mkdir(parents=True)
    (tmp_path / "participants.tsv").write_bytes(CLEAN.encode())
    check_clean(read_participants(derivative, None))


def test_phenotype_and_sessions_tables_add_what_has_one_value_a_person(tmp_path, caplog):
    (tmp_path / "phenotype").mkdir()
    (tmp_path / "phenotype/bdi.tsv").write_text("participant_id\tBDI\tAge\n1\t12\t30.5\n2\t3\t41\n")
    (tmp_path / "phenotype/notes.tsv").write_text("item\ttext\n1\tsadness\n")
    for person, label in (("sub-01", "MDD"), ("sub-02", "healthy")):
        (tmp_path / person).mkdir()
        (tmp_path / person / f"{person}_sessions.tsv").write_text(
            f"session_id\tpathology\tmood\nses-1\t{label}\t1\nses-2\t{label}\t2\n"
        )
    table = read(tmp_path, "participant_id\tage\nsub-01\t30\nsub-02\tn/a\n")
    assert table[["age", "BDI", "pathology"]].fillna("").to_dict("index") == {
        "sub-01": {"age": "30", "BDI": "12", "pathology": "MDD"},
        "sub-02": {"age": "", "BDI": "3", "pathology": "healthy"},
    }
    with pytest.raises(InputError, match="no session folder tells which was scanned"):
        column(table, "mood")
    assert "notes.tsv" in caplog.text


def test_a_table_of_ids_alone_leaves_the_rest_to_phenotype(tmp_path):
    (tmp_path / "phenotype").mkdir()
    (tmp_path / "phenotype/people.tsv").write_bytes(CLEAN.encode())
    check_clean(read(tmp_path, "\n".join(["participant_id", *IDS])))


def test_the_sidecar_gives_age_units_and_sex_codes(tmp_path):
    sidecar = {"age": {"Units": "month"}, "sex": {"Levels": {"1": "male", "2": "female"}}}
    (tmp_path / "participants.json").write_text(json.dumps(sidecar), encoding="utf-8-sig")
    table = read(tmp_path, "participant_id\tage\tsex\na\t30\t1\nb\t999\t2\nc\t-9999\t2\n")
    np.testing.assert_array_equal(column(table, "age"), [2.5, 83.25, np.nan])
    assert column(table, "sex").tolist() == ["M", "F", "F"]


@pytest.mark.parametrize(
    ("name", "cells", "expected"),
    [
        ("score", ["1,5", "1,234", "NA"], [1.5, 1.234, np.nan]),
        ("score", ["1.5", "1,234", "-9999"], [1.5, 1234, np.nan]),
        ("score", ["1.234,5", "1.234", "\u22122"], [1234.5, 1234, -2]),
        ("score", ["1.234,5", "-9.999"], [1234.5, np.nan]),
        ("score", ["1.5", "-9.999"], [1.5, -9.999]),
        ("score", ["1.234", "1e-3"], [1.234, 0.001]),
        ("age", ["20-25", ">89", "034Y", "18 months"], [22.5, 89, 34, 1.5]),
        ("age_months", ["18", "240"], [1.5, 20]),
        ("func_mean_fd", ["0,123", "1,250", "1.125"], [0.123, 1.25, 1.125]),
    ],
)
def test_numbers(name, cells, expected):
    np.testing.assert_array_equal(values(name, *cells), expected)


@pytest.mark.parametrize(
    ("name", "cells", "message"),
    [
        ("score", ["1", "2", "3O"], "row sub-2: '3O' is not a number"),
        ("score", ["1,234", "12"], "row sub-0: '1,234' may have a decimal or a thousands comma"),
        ("age", ["young", "old"], "'young' is not an age"),
        ("age", ["30", "1985"], "row sub-1: '1985' is not an age in years"),
    ],
)
def test_a_stray_value_is_named(name, cells, message):
    with pytest.raises(InputError, match=message):
        values(name, *cells)


def test_codes_stay_text_where_they_are_categories():
    assert values("site", "1", "2", "1.0", "01") == ["1", "2", "1", "01"]
    assert values("sex", "1", "2") == ["1", "2"]
    assert values("family", "1-11", "11-1", "7", categorical=True) == ["1-11", "11-1", "7"]
    assert values("type", "MDD+", "MDD-", "=cmd()") == ["MDD+", "MDD-", "=cmd()"]


def test_an_absent_or_doubled_column_is_named(tmp_path):
    table = read(tmp_path, "id\tage\tage\tsex\tgender\n1\t20\t30\tF\tM\n")
    assert column(table, "Sex").tolist() == ["F"]
    assert column(table, "gender").tolist() == ["M"]
    assert not has_column(table, "site")
    with pytest.raises(InputError, match=r"no column 'site'; it has age.*gender"):
        column(table, "site")
    with pytest.raises(InputError, match="several columns"):
        column(table, "age")


def test_people_are_not_taken_for_comments_or_summaries(tmp_path):
    table = read(tmp_path, "no\tid\tgroup\n#1\tSD\tMDD\n# checked\n#2\tNA\tHC\n")
    assert table["group"].to_dict() == {"sub-NA": "HC", "sub-SD": "MDD"}


def test_ids_change_only_where_the_match_is_unique():
    table = pd.DataFrame(index=["sub-1", "sub-2", "sub-3", "sub-03", "sub-NDAR_a1", "sub-1-11"])
    on_disk = ["sub-001", "sub-02", "sub-002", "sub-003", "sub-NDARA1", "sub-111"]
    expected = ["sub-001", "sub-2", "sub-3", "sub-03", "sub-NDARA1", "sub-1-11"]
    assert match_ids(table, on_disk).index.tolist() == expected


@given(
    st.lists(st.floats(-900, 900).map(lambda x: round(x, 2)), min_size=1, max_size=8),
    st.sampled_from("\t;,"),
    st.sampled_from(".,"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
)
def test_what_pandas_writes_is_read_back(tmp_path_factory, scores, delimiter, decimal, encoding):
    path = tmp_path_factory.mktemp("table") / "people.csv"
    ids = [f"{number:03d}" for number in range(len(scores))]
    written = pd.DataFrame({"participant_id": ids, "score": scores, "note": 'Köln; "a", b'})
    written.to_csv(path, sep=delimiter, decimal=decimal, encoding=encoding)
    table = read_participants(path.parent, path)
    assert table.index.tolist() == [f"sub-{label}" for label in ids]
    assert column(table, "score").tolist() == scores
    assert set(table["note"]) == {'Köln; "a", b'}


@pytest.mark.parametrize("name", ["ds000030", "ds002748"])
def test_real_tables_agree_with_pandas(shared, tmp_path, name):
    path = shared / f"data/participants/{name}.tsv"
    table, expected = read_participants(tmp_path, path), pd.read_csv(path, sep="\t", index_col=0)
    for found in expected.select_dtypes("number"):
        np.testing.assert_array_equal(column(table, found)[expected.index], expected[found])
    assert column(table, "sex").to_dict() == expected["gender"].str.upper().to_dict()


@given(st.text("\u75c5\u00e9\u0416<&$^(", min_size=1, max_size=12))
def test_utf8_is_never_taken_for_another_encoding(tmp_path_factory, note):
    path = tmp_path_factory.mktemp("table") / "people.tsv"
    path.write_text(f"participant_id\tnote\na\tx{note}\nb\t01\n", encoding="utf-8")
    assert read_participants(path.parent, path).loc["sub-a", "note"] == f"x{note}"
