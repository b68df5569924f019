"""The group page and methods text."""

from html import escape
from pathlib import Path

from bids_ecgcn.io.group import group_folder
from bids_ecgcn.io.tables import read_json, read_table, write_text


def write_methods(output_dir: Path, name: str) -> None:
    folder = group_folder(output_dir, name)
    settings = read_json(folder / "settings.json")["Group"]
    write_text(folder / "methods.md", "".join(f"- {k}: {v}\n" for k, v in settings.items()))


def write_group_page(output_dir: Path, name: str) -> Path:
    folder, path = group_folder(output_dir, name), output_dir / f"group_{name}.html"
    parts = ["<!doctype html><meta charset=utf-8><p>A research tool, not a diagnostic device."]
    if read_json(folder / "settings.json")["Simulated"]:
        parts.append("<p>These data are simulated.")
    for table in sorted(folder.glob("*.tsv")):
        parts += [f"<h2>{escape(table.stem)}</h2>", read_table(table).head(30).to_html(index=False)]
    write_text(path, "\n".join(parts))
    return path
