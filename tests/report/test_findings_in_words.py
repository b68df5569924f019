"""What the manuscript, the commands and the network figure say, from small hand-made results."""

import shlex
from dataclasses import fields

import numpy as np
import pandas as pd

from bids_ecgcn.core.target import TwoGroups
from bids_ecgcn.report import manuscript
from bids_ecgcn.report.document import Manuscript
from bids_ecgcn.report.figures.connections import networks
from bids_ecgcn.report.figures.gallery import Gallery
from bids_ecgcn.report.methods import commands
from bids_ecgcn.report.models import variants_above_chance
from bids_ecgcn.report.results import PredictionResults, read_results
from bids_ecgcn.report.style import Layout
from bids_ecgcn.store.record import PredictionRecord


def written(root, confounded=(), **tables):
    values = dict.fromkeys((field.name for field in fields(PredictionRecord)), ())
    values |= {"target": TwoGroups.kind, "case": "ill", "label_column": "group"}
    values |= {"models": {"m": "inductive"}, "explainable": ["m"], "confounded_by": confounded}
    values |= {"visit_column": None}
    (root / "group/main").mkdir(parents=True)
    for name, columns in tables.items():
        pd.DataFrame(columns).to_csv(root / f"group/main/{name}.tsv", sep="\t", index=False)
    return PredictionResults(root, "main", {"Group": {}}, PredictionRecord(**values))


def test_the_count_of_variants_says_that_it_leaves_out_the_learning_curve():
    variants = pd.DataFrame({"variant": ["a", "b"], "ci_low": [0.6, 0.7]})
    assert "learning curve (3 rows)" in variants_above_chance(variants, TwoGroups, 3)
    assert variants_above_chance(variants, TwoGroups, 0).endswith("in 2 of 2 variants.")


def test_the_manuscript_keeps_the_warnings_of_the_page(tmp_path):
    site = {"model": "m", "site": "A", "sensitivity": 0.95, "specificity": 0.2, "leans_to": "ill"}
    motion = {"r": [0.6, 0, 0, 0], "n": 100}
    cohort = {"included": ["true"], "site": "A"}
    alone, text = (
        " ".join(manuscript.warnings_of(written(folder, sites=sites, motion=motion, cohort=cohort)))
        for folder, sites in ((tmp_path / "1", [site]), (tmp_path, [site, site | {"site": "B"}]))
    )
    assert "far off" not in alone
    assert "far off at A (sensitivity 0.95, specificity 0.20)" in text and "25% of the" in text


def test_connections_are_reported_unless_the_study_is_confounded(tmp_path):
    edges = {"measure": "pearson", "source": list("abc"), "target": "z", "p": [0.01, 0.001, 0.5]}
    edges |= {"q": [0.02, 0.003, 0.5], "p_fwe": [0.1, 0.01, 1], "effect": [1, -1, 1]}
    tables = {"edges": edges, "relevance": {"model": "m", "discriminant": ["true", "false"]}}
    clean, confounded = (Manuscript(Gallery("", False)) for _ in range(2))
    manuscript.add_connections(written(tmp_path / "clean", **tables), clean)
    text = " ".join(clean.paragraphs)
    assert "2 of 3 Pearson connections" in text and "1 was discriminant" in text
    assert "(higher in ill: 1; lower in ill: 1), 1 also passed" in text
    assert [row[0].text for row in clean.main["Table 1"].table.rows] == ["b", "a"]
    manuscript.add_connections(written(tmp_path / "confounded", ["site"], **tables), confounded)
    assert not confounded.main and "discriminant" not in " ".join(confounded.paragraphs)


def test_only_pairs_of_networks_that_the_text_counts_are_marked():
    regions = pd.DataFrame({"name": list("abcd"), "network": list("XXYY")})
    pairs = {"source": "X", "target": ["X", "Y"], "robust_t": 3, "q": [0.04, 0.09], "p_fwe": 0.04}
    figure = networks(pd.DataFrame(pairs), Layout.of(regions), False, [])
    marks = [
        set(map(tuple, dots.get_offsets().tolist())) for dots in figure.axes[0].collections[1:]
    ]
    assert marks == [{(0.5, 0.5)}] * 2


def test_the_commands_say_how_series_outside_bids_were_read(tmp_path, cli, monkeypatch):
    source, out, rng = tmp_path / "in", tmp_path / "out", np.random.default_rng(0)
    source.mkdir()
    ids = [f"{n:02}" for n in range(12)]
    for each in ids:
        np.savetxt(source / f"{each}.txt", rng.normal(size=(6, 80)))
    people = pd.DataFrame({"participant_id": ids, "group": ["control", "patient"] * 6})
    people.to_csv(source / "participants.tsv", sep="\t", index=False)
    table = tmp_path / "regions.csv"
    pd.DataFrame({"name": list("abcdef"), "network": list("XXXYYY")}).to_csv(table, index=False)
    given = {"--pattern": "{subject}.txt", "--tr": "2", "--time-axis": "columns"}
    options = [word for pair in given.items() for word in pair]
    quick = ["--no-reports", "--nprocs", "1"]
    assert cli(source, out, "participant", *options, "--regions", table, *quick) == 0
    quick += ["--models", "ecgcn-plus", "--folds", "2", "--repeats", "1"]
    assert cli(source, out, "group", *quick) == 0
    results = read_results(out, "main")
    words = shlex.split(commands(results)[0])
    given["--regions"] = "regions.csv"
    assert {flag: words[words.index(flag) + 1] for flag in given} == given
    monkeypatch.chdir(tmp_path)
    assert cli(source, tmp_path / "again", *words[3:], "--no-reports", "--nprocs", "1") == 0
    results.stored["Participant"] |= {"denoise": "36p", "gsr": True, "motion_filter": True}
    results.stored["ParticipantOptions"] = {"denoise": ["basic", "36p+gsr"]}
    command = commands(results)[0]
    assert "--denoise basic 36p+gsr" in command and "--motion-filter" in command
    assert "--gsr" not in command
