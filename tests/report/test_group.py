import shutil

import numpy as np
import pytest

from bids_ecgcn.group import run_group
from bids_ecgcn.report import answer, prediction
from bids_ecgcn.report.cohort import exclusions
from bids_ecgcn.report.group import write_group_page
from bids_ecgcn.report.results import read_results
from bids_ecgcn.settings import GroupSettings
from tests.report.pages import ODD, Page, amend, amend_settings, result, rewrite, svg_texts
from tests.trees import contents


@pytest.fixture(scope="module")
def page(demo):
    return Page(demo / "group_main.html")


def answered(out):
    results = read_results(out, "main")
    cards = answer.answer_section(results, prediction.baseline_cards(results)).cards
    return {"cards": cards, "cautions": list(prediction.cautions(results))}


def test_the_page_opens_with_the_primary_models_figures(demo, page):
    auc = result(demo, "verdicts").iloc[0]
    assert auc["verdict"] == "shown"
    assert page.text("answer").startswith(
        f"ecgcn told patient from control better than chance. Its AUC is {auc['auc']:.2f} "
        f"(95% interval {auc['ci_low']:.2f} to {auc['ci_high']:.2f})."
    )
    assert "ecgcn is transductive" in page.text("answer")
    assert "These data are simulated" in page.source and "not a diagnostic device" in page.text()


def test_the_papers_tables_hold_what_was_written(demo, page):
    shown = {row["Model"]: row for row in page.rows("metrics")}
    for each in result(demo, "metrics").query("metric == 'accuracy'").itertuples():
        assert shown[f"{each.model} {each.inference}"]["Accuracy"] == (
            f"{each.mean:.2f} SD {each.sd:.2f} {each.ci_low:.2f} to {each.ci_high:.2f}"
        )
    assert shown["Guessing the same for everyone"]["Accuracy"] == "0.50"
    ages = result(demo, "cohort").query("truth == 1")["age"]
    assert (
        page.rows("demographics")[0]["patient (n = 10)"] == f"{ages.mean():.1f} ± {ages.std():.1f}"
    )
    assert [row["Compared with"] for row in page.rows("comparisons")] == [
        "tangent+ridge",
        "demographics",
    ]
    assert page.rows("timing")[0]["Epochs"] == "20"
    assert "Power (descriptive)" in page.rows("power")[0]
    agreement = read_results(demo, "main").record.orientation.split_half_agreement
    assert f"direction of {agreement:.0%} of all pairs" in page.text("connections")


def test_everyone_is_accounted_for_and_every_link_leads_somewhere(demo, page):
    (row,) = page.rows("exclusions")
    assert list(row.values()) == ["no participant outputs", "1", "1", "0", "sub-99"]
    assert len(page.rows("quality")) == 21 and len(list(page.find("quality").iter("a"))) == 20
    for link in (each.get("href") for each in page.root.iter("a")):
        assert page.find(link[1:]) is not None if link[0] == "#" else (demo / link).is_file()


def test_reasons_that_differ_in_figures_alone_are_one_cause(moved):
    cohort = result(moved, "cohort")
    cohort.loc[:1, "included"] = False
    cohort.loc[:1, "reason"] = [
        f"sub-0{n}_task-rest is excluded. Mean framewise displacement is 0.{n + 6} mm, "
        "above --max-mean-fd 0.5."
        for n in (1, 2)
    ]
    cohort["cause"] = ["Excluded by --max-mean-fd 0.5"] * 2 + [None] * (len(cohort) - 2)
    cohort.loc[:1, "cause"] = "Excluded by --max-mean-fd 0.5"
    rewrite(moved, "cohort", cohort)
    first = [cell.text for cell in exclusions(read_results(moved, "main")).rows[0]]
    assert first == ["Excluded by --max-mean-fd 0.5", "2", "1", "1", "sub-01, sub-02"]


def test_reports_only_rebuilds_moved_outputs_to_the_byte(demo, moved, cli, tmp_path):
    shutil.rmtree(moved / "group" / "main" / "figures")
    (moved / "group_main.html").unlink()
    (moved / "group" / "main" / "methods.md").unlink()
    assert cli(tmp_path / "no-input", moved, "group", "--reports-only") == 0
    assert contents(moved) == contents(demo)
    assert not any(str(demo.parent).encode() in each for each in contents(demo).values())


def test_reports_only_without_results_is_one_line(moved, cli, capsys):
    assert cli(moved, moved, "group", "--reports-only", "--name", "other") == 2
    assert "no analysis to report" in capsys.readouterr().err
    (moved / "group" / "main" / "metrics.tsv").unlink()
    assert cli(moved, moved, "group", "--reports-only") == 2
    assert "metrics.tsv is missing" in capsys.readouterr().err


def test_a_model_at_chance_is_not_interpretable_and_has_no_figures(demo, page, moved):
    name = "group/main/figures/circle_ecgcn.svg"
    amend(moved, "verdicts", "ecgcn", verdict="not shown")
    amend_settings(moved, Resolved={"Explainable": []})
    changed = Page(write_group_page(moved, "main"))
    assert "was not shown to tell" in changed.text("answer")
    assert "Not interpretable: the verdict on ecgcn" in changed.text("connections")
    assert "Not interpretable: the verdict on ecgcn" not in page.text("connections")
    assert (demo / name).exists() and not (moved / name).exists()


@pytest.mark.parametrize("verdict", ["shown", "not shown", "confounded"])
def test_the_first_card_repeats_the_verdict_whatever_the_figures(moved, verdict):
    amend(moved, "verdicts", "ecgcn", verdict=verdict, statement="As written.")
    amend(moved, "comparisons", "tangent+ridge", auc_difference=0.1, p_auc_holm=0.001)
    amend(moved, "comparisons", "tangent+ridge", auc_difference_adjusted=0.1, p_adjusted_holm=0.001)
    first, _, baseline = answered(moved)["cards"]
    assert first.verdict.lower() == verdict and first.detail.startswith("As written.")
    assert (first.tone == "yes") == (baseline.tone == "yes") == (verdict == "shown")


def test_rounding_never_hides_the_side_of_chance_that_an_interval_ends_on(moved):
    for name in ("verdicts", "metrics"):
        amend(moved, name, "ecgcn", ci_low=0.4996, ci_high=0.9)
    amend(moved, "comparisons", "tangent+ridge", ci_low=-0.00004, ci_high=0.2, p_auc_holm=0.05004)
    page, interval = Page(write_group_page(moved, "main")), "0.4996 to 0.9000"
    assert interval in page.text("answer") and interval in page.rows("metrics")[0]["AUC"]
    assert interval in " ".join(svg_texts(moved / "group/main/figures/models.svg"))
    for part in ("answer", "comparisons"):
        assert "\N{MINUS SIGN}0.00004 to 0.20000" in page.text(part) and "0.05004" in page.text(
            part
        )


def test_the_paper_is_named_only_under_its_preset(page, moved):
    amend_settings(moved, Group={"discriminant_rule": "paper"})
    paper = Page(write_group_page(moved, "main"))
    for section in ("cohort", "models", "connections"):
        assert "Jun et al" in paper.text(section) and "Jun et al" not in page.text(section)


@pytest.mark.parametrize(
    ("gain", "p", "verdict"),
    [(0.1, 0.01, "Yes"), (-0.1, 0.01, "No, worse"), (0.1, 0.06, "Not established")],
)
def test_the_verdicts_on_the_baselines(moved, gain, p, verdict):
    amend(
        moved,
        "comparisons",
        "tangent+ridge",
        auc_difference=gain,
        p_auc_holm=p,
        auc_difference_adjusted=gain,
        p_adjusted_holm=p,
        ci_low=-0.3,
        ci_high=0.3,
    )
    against = {"auc_over_demographics": gain, "p_over_demographics": p}
    amend(moved, "verdicts", "ecgcn", beats_demographics=verdict == "Yes", **against)
    for card in answered(moved)["cards"][1:]:
        assert card.verdict == verdict
        assert f"0.100 {'above' if gain > 0 else 'below'}" in card.detail


def test_trouble_reaches_the_top_of_the_page(moved):
    amend_settings(
        moved,
        Resolved={
            "GroupEC": {"Alpha": 0.1, "Converged": False, "DualityGap": 0.02, "Density": 0.1}
        },
    )
    amend(moved, "folds", "ecgcn", notes="The kernel collapsed.")
    tests = result(moved, "demographics")
    rewrite(moved, "demographics", tests.assign(p=np.where(tests["variable"] == "age", 0.003, 1)))
    assert "differ in age" not in " ".join(answered(moved)["cautions"])  # The verdict allows for it
    amend_settings(moved, Resolved={"Confounds": ["sex"]})
    text = " ".join(" ".join(answered(moved)["cautions"]).split())
    assert "did not converge" in text and "differ in age (p = 0.003)" in text
    assert "In 8 of 8 folds of ecgcn: The kernel collapsed." in text


def test_users_words_stay_text_and_a_bare_atlas_gets_a_page(odd):
    page, figures = Page(odd / "group_main.html"), odd / "group" / "main" / "figures"
    assert page.find("odd") is None and ODD not in page.source
    assert page.root.find(".//h1").text == f"{ODD} versus 01"
    assert {row["Site"] for row in page.rows("quality")} == {ODD, "02"}
    top = page.rows("relevance-pearson+ridge")[0]
    assert {top["Source"], top["Direction"], top["Target"]} == {ODD, "\N{EN DASH}", "007"}
    assert {ODD, "007"} <= set(svg_texts(figures / "circle_pearson+ridge.svg"))
    assert not list(figures.glob("glass_brain*")) and page.find("graph") is None
    assert "simulated" not in page.text() and "Add tangent+ridge" in page.text("answer")


def test_folds_of_one_class_give_a_page_without_an_auc(odd, tmp_path):
    out = shutil.copytree(odd, tmp_path / "out")
    people = result(odd, "cohort")[["participant_id"]].assign(group=["control", "patient"] * 8)
    people.assign(own=range(16)).to_csv(table := tmp_path / "people.tsv", sep="\t", index=False)
    options = {"participants_file": table, "fold_column": "own", "nprocs": 1, "permutations": 3}
    run_group(
        tmp_path,
        out,
        GroupSettings(models=("tangent+ridge", "demographics"), overwrite=True, **options),
    )
    text = Page(out / "group_main.html").text()
    assert "It has no AUC" in text and "nan" not in text.split()


def test_the_default_model_says_what_its_graph_did(odd, tmp_path):
    out = shutil.copytree(odd, tmp_path / "out")
    options = {"case": ODD, "control": "01", "folds": 4, "repeats": 1, "nprocs": 1}
    run_group(odd.parent / "in", out, GroupSettings(models=("ecgcn-plus",), **options))
    page, acted = Page(out / "group_main.html"), result(out, "folds")["graph_memberships"] > 0
    assert acted.any() and f"acted in {acted.sum()} of 4 folds" in page.text("models")
    assert "fitted on the training set, or on a part of it" in page.text("methods")
    assert "fitted to everyone" not in page.text("methods")


def test_an_identification_shows_its_curves_and_suspects(identified):
    page = Page(identified / "group_main.html")
    assert "right person for 4 of 6 whole test scans, where chance is 16.7%" in page.text("answer")
    assert "no clip of 500 frames" in page.text("answer")
    suspects = {
        (r["Test scan"][:5], r["Looks like"], r["Mutual"]) for r in page.rows("suspect-scans")
    }
    assert suspects == {("sub-0", "sub-1", "yes"), ("sub-1", "sub-0", "yes")}
    written = result(identified, "identification").set_index(["model", "frames"])["accuracy"]
    one, ten, _ = page.rows("identification")
    assert one["fingerprint"] == "n/a"
    assert ten["cgcn (k = 3)"].startswith(f"{written['cgcn', 10]:.1%}")
    assert page.rows("exclusions")[0]["Who"] == "sub-6"
    figures = identified / "group" / "main" / "figures"
    assert {"cgcn (k = 3)", "Frames in a clip"} <= set(svg_texts(figures / "accuracy.svg"))
    assert "held-back volumes" in svg_texts(figures / "training.svg")


def test_only_what_passes_is_drawn_and_a_sentence_says_when_nothing_does(demo, page, moved):
    edges = result(demo, "edges").query("measure == 'pearson' and q <= 0.05")
    listed = [row["Source"].split()[0] for row in page.rows("edges-pearson")]
    assert listed == edges["source"].tolist()
    drawn = svg_texts(demo / "group/main/figures/circle_differences_pearson.svg")
    strongest = edges["robust_t"].abs().max()
    assert {*edges["source"], f"Robust |t| = {strongest:.3g}"} <= set(drawn)
    for name in ("edges", "networks"):
        rewrite(moved, name, result(moved, name).assign(q=0.5, p_fwe=0.5))
    rewrite(moved, "relevance", result(moved, "relevance").assign(discriminant=False))
    changed = Page(write_group_page(moved, "main"))
    assert "None of the 276 connections was shown to differ" in changed.text("connections")
    assert "no single connection can be named" in changed.text("connections")
    assert changed.find("connections").find(".//figure") is None
