"""Names, networks and coordinates for parcellated input."""

import json

import numpy as np
import pandas as pd
import pytest

from bids_ecgcn.core.errors import InputError
from bids_ecgcn.inputs.atlases.tables import assign_files, described_by, from_dataset
from tests.cohorts import people, planted, write_parcellated
from tests.trees import LABELS, Tree, contents, save

AAL = "index,name,network,x,y,z\n2001,Pre_L,Motor,-38.5,-5,50\n2002,Pre_R,Motor,41,-8,52\n"
AAL += "2101,Sup_L,Control,-18,34,42\n"
COUNTED = "index\tname\n0\tBackground\n1\tPre_L\n2\tPre_R\n3\tSup_L\n"
QUIET = ("--nprocs", 1, "--no-reports")


def joined(tmp_path, text, columns):
    (tmp_path / "regions.txt").write_text(text)
    return described_by(tmp_path / "regions.txt", "A", columns.split())


@pytest.mark.parametrize(
    ("text", "columns"),
    [
        (AAL, "#2002 #2101 #2001"),
        (AAL, "pre_r Sup-L PRE_L"),
        (AAL, "2 3 1"),
        (AAL + "9000,Vermis,,0,0,0\n", "2002 2101 2001"),
        (COUNTED, "ROI_002 ROI_003 ROI_001"),
        (COUNTED, "1 2 0"),  # giga_connectome counts from 0
        ("index\tname\n2\tSup_L\n0\tPre_L\n1\tPre_R\n", "1 2 0"),
        (
            "# Colours\n 0 Unknown 0 0 0 0\n 5  Pre_L 1 2 3 0\n 7 Pre_R 1 2 3 0\n 9 Sup_L 1 2 3 0",
            "7 9 5",
        ),
        ("1\tPre_L\n2\tPre_R\n3\tSup_L\n", "2 3 1"),
        ("Pre_L\nPre_R\nSup_L\n", "2 3 1"),
        ("label;network\nPre_L;a\nPre_R;a\nSup_L;b\n", "Pre_R Sup_L Pre_L"),
    ],
)
def test_each_column_gets_its_own_row(tmp_path, text, columns):
    atlas = joined(tmp_path, text, columns)
    assert atlas.names == ["Pre_R", "Sup_L", "Pre_L"]
    assert atlas.regions["hemisphere"].tolist() == ["R", "L", "L"]
    assert atlas.columns == columns.split()
    if text.startswith(AAL):
        assert atlas.regions.loc[2, ["index", "network", "x"]].tolist() == [2001, "Motor", -38.5]


def test_a_table_of_names_alone_is_matched_in_order(tmp_path):
    (tmp_path / "names.tsv").write_text("name\nc\na\nb\n")
    atlas = described_by(tmp_path / "names.tsv", "AAL", ["HO10", "HO201", "HO202"])
    assert atlas.names == ["c", "a", "b"] and atlas.columns == ["HO10", "HO201", "HO202"]


@pytest.mark.parametrize(
    ("text", "columns", "message"),
    [
        (AAL, "a b c", "no single row named a"),
        (AAL, "2001 2002 2102", "no row with the index 2102"),
        (AAL, "1 2", "lists 3 regions, but the series have 2"),
        (COUNTED, "1 2", "lists 3 regions, but the series have 2"),
        (COUNTED, "0 1", "lists 3 regions, but the series have 2"),
        (AAL.replace("2001", "3001"), "1 2 3", "either order could be theirs"),
        (AAL + "2001,Other,,0,0,0\n", "2001 2002", "label 2001 more than once"),
        (AAL.replace("41", "far"), "1 2 3", "not a number"),
    ],
)
def test_a_table_that_could_mislabel_is_refused(tmp_path, text, columns, message):
    with pytest.raises(InputError, match=message):
        joined(tmp_path, text, columns)


def test_halfpipes_table(shared):
    columns = [str(n) for n in range(1, 435)]
    regions = described_by(shared / "data/other-tools/halfpipe-regions.tsv", "A", columns).regions
    assert regions.loc[1, ["name", "network", "hemisphere"]].tolist() == [
        *("Schaefer2018_17Networks_LH_VisCent_ExStr_2", "VisCent", "L")
    ]
    assert regions["network"].nunique() == 16  # Its Limbic is not split


def test_files_go_to_the_atlas_in_their_name_and_else_in_order(tmp_path):
    one, two = tmp_path / "labels.csv", tmp_path / "atlas-AAL_dseg.tsv"
    assert assign_files([one, two], ["AAL", "HO"]) == {"AAL": two, "HO": one}
    assert assign_files([one, two], ["X", "Y"]) == {"X": one, "Y": two}
    with pytest.raises(InputError, match="one file for each atlas"):
        assign_files([one], ["AAL", "HO"])


@pytest.mark.parametrize("place", ["", "atlases/atlas-Toy", "sourcedata/atlases/tpl-MNI"])
def test_xcpds_table_and_label_image(tmp_path, place, caplog):
    (folder := tmp_path / place).mkdir(parents=True, exist_ok=True)
    table = "index\tlabel\tnetwork_label\n1\tLH_a\tVis\n2\tRH_a\tVis\n3\tLH_b\tCont\n4\tc\tn/a\n"
    (folder / "atlas-Toy_dseg.tsv").write_text(table)
    (folder / "atlas-Toy2_dseg.tsv").write_text(table.replace("Vis", "Other"))
    save(folder / "space-MNI152NLin6Asym_atlas-Toy_dseg.nii.gz", LABELS)
    regions = from_dataset(tmp_path, "Toy", ["c", "LH_a", "RH_a", "LH_b"]).regions
    assert regions["network"].fillna("").tolist() == ["", "Vis", "Vis", "Cont"]
    assert regions["x"].tolist() == [30, 6, 14, 22]
    assert from_dataset(tmp_path, "Toy", ["p", "q"]).names == ["p", "q"]
    assert "give --regions" in caplog.text


@pytest.fixture
def study(tmp_path):
    series, labels = planted(subjects=12, regions=6, volumes=70)
    table = people(12).assign(group=np.where(labels, "patient", "control"))
    write_parcellated(tmp_path / "in", series, table, [str(n) for n in range(10, 70, 10)])
    rows = [f"{10 * n},Area{n},Net{n % 2},{n},0,0\n" for n in range(6, 0, -1)]
    (tmp_path / "names.csv").write_text("index,name,network,x,y,z\n" + "".join(rows))
    return tmp_path / "in", tmp_path / "out", tmp_path / "names.csv"


def test_names_reach_the_group_and_a_model_takes_the_input_without_them(study, cli, tmp_path):
    data, out, names = study
    assert cli(data, out, "participant", *QUIET) == 0
    small = ("--models", "ecgcn-plus", "--folds", 2, "--repeats", 1, "--regions", names)
    assert cli(data, out, "group", *small, *QUIET) == 0
    regions = pd.read_csv(out / "group/main/regions.tsv", sep="\t")
    assert regions["name"].tolist() == [f"Area{n}" for n in range(1, 7)]
    assert regions["x"].tolist() == [1, 2, 3, 4, 5, 6]
    scores = []
    for folder, extra in ((tmp_path / "a", ()), (tmp_path / "b", ("--regions", names))):
        one = ("--model", out / "group/main/model", "--participant-label", "000")
        assert cli(data, folder, "participant", *one, *extra, *QUIET) == 0
        scores.append((folder / "sub-000/sub-000_prediction.tsv").read_text())
        assert "Area" in (folder / "sub-000/sub-000_relevance.tsv").read_text()
    assert scores[0] == scores[1]


def test_the_participant_level_keeps_the_names_for_pages_and_later_calls(study, cli):
    from bids_ecgcn.settings import CommonSettings
    from bids_ecgcn.store.scans import load_outputs

    data, out, names = study
    one = ("participant", "--participant-label", "000", "--nprocs", 1)
    assert cli(data, out, *one) == 0
    assert cli(data, out, *one, "--regions", names) == 0
    assert "Area6" in (out / "sub-000.html").read_text()
    assert cli(data, out, *one) == 0
    assert load_outputs(out, CommonSettings()).atlas.names[:2] == ["Area1", "Area2"]
    assert not list(out.glob("*.yours-*"))
    assert json.loads((out / "atlas-Test_description.json").read_text())["Name"] == "Test"
    before = contents(out)
    names.write_text(AAL)
    assert cli(data, out, *one, "--regions", names) == 2
    assert contents(out) == before


def test_regions_is_refused_for_images(tmp_path):
    tree = Tree(tmp_path)
    tree.add()
    with pytest.raises(InputError, match="describes parcellated input"):
        tree.run(regions=tree.atlas.with_suffix(".tsv"))
