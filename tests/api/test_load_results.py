"""`load_results` gives what `cross_validate` gives, and the tables behind the figures are right."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

import bids_ecgcn
from bids_ecgcn import GroupSettings, InputError, ParticipantSettings, load_results
from tests.cohorts import people, planted, write_parcellated

pytestmark = pytest.mark.filterwarnings("ignore::bids_ecgcn.AnalysisWarning")

SERIES, LABELS = planted(24, 6, volumes=80)
CASE = "<i>ill"
TABLE = people(24).assign(group=np.where(LABELS, CASE, "control"))
OPTIONS = {"models": ["pearson+ridge"], "folds": 3, "repeats": 1, "nprocs": 1, "case": CASE}


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    root = tmp_path_factory.mktemp("loaded")
    folders = write_parcellated(root / "in", SERIES, TABLE), root / "out"
    bids_ecgcn.run_participant(*folders, ParticipantSettings(no_reports=True, nprocs=1))
    bids_ecgcn.run_group(*folders, GroupSettings(no_reports=True, **OPTIONS))
    return root / "out"


def test_loaded_results_are_those_of_cross_validate(out):
    (out / "group/main/mine.tsv").write_bytes(b"\xff\x00")
    loaded = load_results(out)
    names = [f"r{n}" for n in range(6)]
    computed = bids_ecgcn.cross_validate(
        SERIES, TABLE["group"], TABLE, regions=names, settings=GroupSettings(**OPTIONS)
    )
    assert type(loaded) is type(computed) and set(loaded.tables) == set(computed.tables)
    for name in ("edges", "group_means"):
        one, other = (each.tables[name].iloc[:, :5] for each in (loaded, computed))
        pd.testing.assert_frame_equal(one, other, check_dtype=False, atol=1e-3)
    for results in (loaded, computed):
        assert f"{CASE} versus control: 24 people" in repr(results)
        page = results._repr_html_()
        assert "&lt;i&gt;ill" in page and CASE not in page and "<td>shown</td>" in page


def test_a_wrong_folder_or_name_is_told_what_there_is(out):
    with pytest.raises(InputError, match="no analysis named other; it has main"):
        load_results(out, "other")
    with pytest.raises(InputError, match="Give the OUTPUT_DIR"):
        load_results(out / "group/main")


def test_the_means_and_the_adjusted_values_agree_with_numpy_and_statsmodels(out):
    tables = load_results(out).tables
    z = np.arctanh([np.corrcoef(each.T)[1, 4] for each in SERIES])
    means = tables["group_means"].set_index(["source", "target", "group"])["mean"]
    assert means["r1", "r4", CASE] == pytest.approx(z[LABELS == 1].mean(), abs=1e-5)
    own = tables["edge_values"].query("source == 'r1' and target == 'r4'")
    assert own["value"].to_numpy() == pytest.approx(z, abs=1e-5)
    fit = smf.ols("z ~ ill + age + sex", TABLE.assign(z=z, ill=LABELS)).fit()
    expected = fit.resid + fit.params["ill"] * (LABELS - LABELS.mean()) + z.mean()
    assert own["value_adjusted"].to_numpy() == pytest.approx(expected.to_numpy(), abs=1e-5)


def test_a_study_has_the_series_and_people_with_or_without_its_table(out):
    study = bids_ecgcn.load_study(out)
    np.testing.assert_allclose(study.series, SERIES, atol=1e-4)
    assert study.regions["name"].tolist() == [f"r{n}" for n in range(6)]
    expected = [np.corrcoef(each.T)[0, 1:] for each in SERIES]
    np.testing.assert_allclose(study.matrices("pearson")[:, 0, 1:], expected, atol=1e-4)
    for found in (study, bids_ecgcn.load_study(out, out.parent / "in")):
        table = found.participants.set_index("participant_id")
        assert table["group"].to_dict() == TABLE["group"].to_dict()
        np.testing.assert_allclose(table["age"], TABLE["age"], atol=1e-4)
    chosen = bids_ecgcn.load_study(out, settings=GroupSettings(participant_label=["003"], name="x"))
    assert chosen.participants["participant_id"].tolist() == ["sub-003"]


def test_a_persons_sessions_are_rows_of_their_own(tmp_path):
    rows = [(f"sub-{n}", f"ses-{visit}", 10 * n + visit) for n in range(3) for visit in (2, 1)]
    table = pd.DataFrame(rows, columns=["participant_id", "session_id", "score"])
    table.to_csv(tmp_path / "people.csv", index=False)
    (tmp_path / "in").mkdir()
    for (person, visit, _), series in zip(rows, SERIES, strict=False):
        np.savetxt(tmp_path / f"in/{person[4:]}_{visit[4:]}.txt", series)
    asked = ParticipantSettings(pattern="{subject}_{session}.txt", no_reports=True, nprocs=1)
    bids_ecgcn.run_participant(tmp_path / "in", tmp_path / "out", asked)
    settings = GroupSettings(participants_file=tmp_path / "people.csv")
    study = bids_ecgcn.load_study(tmp_path / "out", settings=settings)
    assert study.participants["score"].tolist() == [1, 2, 11, 12, 21, 22]
    np.testing.assert_allclose(study.series[0], SERIES[1], atol=1e-4)
