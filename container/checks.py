"""The part of test.sh that runs inside the image, before and after the two levels."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pandas as pd

from bids_ecgcn.demo import simulate

SUBJECTS, REGIONS, MOST_BYTES = 30, 114, 2 * 10**9
IN, OUT = Path("/in"), Path("/out")


def before() -> None:
    """Show that the test is as strict as it claims, and paint a study with the real atlas."""
    assert os.getuid() != 0, "Running as root"
    assert [name for _, name in socket.if_nameindex() if _is_up(name)] in ([], ["lo"]), "Online"
    for folder in ("/", "/opt/atlases", "/tmp", "/var/tmp", os.environ.get("HOME", "/")):
        assert not os.access(folder, os.W_OK), f"{folder} is writable"
    sizes = subprocess.run(["du", "-sxB1", "/"], capture_output=True, text=True).stdout
    size = int(sizes.split()[0])
    print(f"Unpacked: {size / 1e9:.2f} GB")
    has_cuda = any(Path(sys.prefix).glob("lib/*/site-packages/nvidia"))
    assert size < MOST_BYTES or has_cuda, "The image is too large"
    simulate(IN / "fmriprep", SUBJECTS, atlas="Yeo114")


def _is_up(interface: str) -> bool:
    """Kernels put idle tunnel devices in every namespace; a usable device has a route."""
    return any(row.split()[0] == interface for row in Path("/proc/net/route").open())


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
