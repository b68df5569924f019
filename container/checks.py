"""The part of test.sh that runs inside the image, before and after the two levels."""

import os
import subprocess
import sys
from pathlib import Path

import pandas as pd

from bids_ecgcn.demo import simulate

SUBJECTS, REGIONS = 30, 114
LEAST_BYTES, MOST_BYTES = 5 * 10**8, 2 * 10**9
IN, OUT = Path("/in"), Path("/out")


def before() -> None:
    """Show that the test is as strict as it claims, and paint a study with the real atlas."""
    assert os.getuid() != 0, "Running as root"
    routes = Path("/proc/net/route").read_text().splitlines()[1:]
    assert all(route.startswith("lo\t") for route in routes), "There is a network"
    for folder in ("/", "/opt/atlases", "/tmp", "/var/tmp", os.environ.get("HOME", "/")):
        assert not os.access(folder, os.W_OK), f"{folder} is writable"
    # Apptainer's root is a patchwork of mounts, so name what the image fills.
    usage = subprocess.run(["du", "-scB1", "/etc", "/opt", "/usr", "/var"], capture_output=True)
    size = int(usage.stdout.split()[-2])
    print(f"Unpacked: {size / 1e9:.2f} GB")
    has_cuda = any(Path(sys.prefix).glob("lib/*/site-packages/nvidia"))
    assert size > LEAST_BYTES, "Part of the image was not measured"
    assert size < MOST_BYTES or has_cuda, "The image is too large"
    simulate(IN / "fmriprep", SUBJECTS, atlas="Yeo114")


def after() -> None:
    matrices = sorted(OUT.glob("sub-*/func/*_atlas-Yeo114_meas-sem_relmat.tsv"))
    assert len(matrices) == SUBJECTS, f"{len(matrices)} matrices"
    assert pd.read_csv(matrices[0], sep="\t", index_col=0).shape == (REGIONS, REGIONS)
    assert len(list(OUT.glob("sub-*.html"))) == SUBJECTS, "Subjects' pages are missing"
    assert (OUT / "group_main.html").stat().st_size > 0
    predictions = pd.read_csv(OUT / "group/main/predictions.tsv", sep="\t")
    assert predictions["participant_id"].nunique() == SUBJECTS
    metrics = pd.read_csv(OUT / "group/main/metrics.tsv", sep="\t")
    areas = metrics[metrics["metric"] == "auc"].set_index("model")["mean"]
    print("AUC:", areas.round(2).to_dict())
    assert areas.max() > 0.7, "No model finds the planted difference"
    assert not list(OUT.glob(".scratch*")), "Temporary files were left behind"


if __name__ == "__main__":
    {"before": before, "after": after}[sys.argv[1]]()
