"""Accuracy against frames on `hcp` and `retest`, and the figure of docs/identification.md.

    python -m benchmarks.identify_curves FOLDER

Each cohort goes through the command line with the defaults: the first session trains, and the
second tests. Analyses that FOLDER holds already are not run again.
"""

import resource
import subprocess
import sys
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from benchmarks.timing import APP, shared_tool
from bids_ecgcn.report.figures.drawing import PAGE, styled
from bids_ecgcn.report.figures.performance import draw_accuracy
from bids_ecgcn.report.style import MUTED, SERIES

COHORTS = {
    "hcp": "HCP: 100 people, another day",
    "retest": "STAGES: 37 people, 3 months later",
}
ANALYSES = (("likelihood", "fingerprint"), ("cgcn",), ("cgcn-random",), ("convrnn",))
COLOURS = dict(zip(("likelihood", "cgcn", "cgcn-random", "convrnn"), SERIES, strict=False))
PICTURE = Path(__file__).parents[1] / "docs" / "images" / "identification.png"


def run(root, *arguments):
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run([APP, root / "in", root / "out", *arguments, "--nprocs", "1"], check=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    seconds = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    print(f"{root.name}, {' '.join(arguments)}: {seconds:.0f} s of CPU time.", flush=True)


def curves(root):
    if not (root / "out").exists():
        cohorts = shared_tool("cohorts")
        cohorts.write(cohorts.load(root.name), root / "in")
        run(root, "participant", "--no-reports")
    tables = []
    for models in ANALYSES:
        table = root / "out" / "group" / models[0] / "identification.tsv"
        if not table.exists():
            run(root, "group", "--analysis", "identify", "--name", models[0], "--models", *models)
        tables.append(pd.read_csv(table, sep="\t"))
    return pd.concat(tables).rename(columns={"model": "method"})


def main(folder):
    found = {name: curves(folder / name) for name in COHORTS}
    with styled():
        figure = Figure((PAGE, 3.3), layout="constrained")
        for axes, name in zip(figure.subplots(1, 2), COHORTS, strict=True):
            wide = found[name].pivot(index="method", columns="frames", values="accuracy")
            print((100 * wide).round(1).to_string())
            draw_accuracy(axes, found[name], COLOURS | {"fingerprint": MUTED})
            ticks = [n for n in (1, 3, 10, 30, 100, 300, 1200) if n <= wide.columns.max()]
            axes.set_xticks(ticks, map(str, ticks))
            axes.set_title(COHORTS[name])
        figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=6)
        figure.savefig(PICTURE, dpi=170)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
