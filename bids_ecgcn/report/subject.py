"""A subject's page, built from the written outputs."""

from html import escape
from pathlib import Path

from bids_ecgcn.io.status import read_status
from bids_ecgcn.io.tables import write_text

_FACTS = {
    "KeptVolumes": "Volumes kept",
    "Volumes": "Volumes",
    "MeanFramewiseDisplacement": "Mean FD (mm)",
    "DegreesOfFreedom": "Degrees of freedom",
}


def write_subject_page(output_dir: Path, subject: str) -> None:
    """Write `sub-X.html`: what became of each run, and why."""
    status = read_status(output_dir, subject)
    rows = [_row("th", ["Run", "Status", *_FACTS.values(), "Reason"])]
    for run in status["Runs"]:
        facts = run.get("Facts", {})
        figures = [f"{facts[key]:.4g}" if key in facts else "n/a" for key in _FACTS]
        rows.append(_row("td", [run["Name"], run["Status"], *figures, run["Reason"]]))
    simulated = any(run.get("Simulated") for run in status["Runs"])
    note = "These data are simulated." if simulated else status["Reason"]
    write_text(
        Path(output_dir) / f"{subject}.html",
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{escape(subject)}</title>'
        "<style>body{font-family:sans-serif}td,th{padding:.3em .8em;text-align:left}</style>"
        f"<h1>{escape(subject)}</h1><p>{escape(note)}</p><table>{''.join(rows)}</table></html>\n",
    )


def _row(tag: str, cells: list[str]) -> str:
    return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"
