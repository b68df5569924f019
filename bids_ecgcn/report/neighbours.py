"""What a subject's page says of the rest of the study: its links, and the analyses it is in.

A participant job links to the subjects before and after it in the input, whether their jobs have
run or not. The group level then points every page at those that exist, and says whom it left out.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from bids_ecgcn.core.errors import InputError
from bids_ecgcn.core.tables import read_table
from bids_ecgcn.report.place import latest_check, place_in_cohort
from bids_ecgcn.store.group import page_path
from bids_ecgcn.store.manifest import index_path, page_names, replace_parts
from bids_ecgcn.store.runs import Status, SubjectStatus, read_status


class Neighbours(NamedTuple):
    before: str | None = None  # The name of a page
    after: str | None = None


class Inclusion(NamedTuple):
    """Whether one group analysis took a subject."""

    analysed: bool
    reason: str  # Why the subject, or some of their sessions, were left out; else empty


def of_subjects(subjects: Sequence[str]) -> dict[str, Neighbours]:
    """Each subject's neighbours, supposing that every page is named after its subject."""
    return dict(zip(subjects, _neighbours([f"{name}.html" for name in subjects]), strict=True))


def links(around: Neighbours, groups: Sequence[str], index: str) -> str:
    from bids_ecgcn.report.page import render  # --no-reports loads no templates

    return render("links.html", around=around, groups=groups, index=index)


def group_pages(output_dir: Path) -> list[str]:
    """The names of the group pages. A search of `output_dir` would list every subject."""
    pages = (page_path(output_dir, folder.name) for folder in output_dir.glob("group/*"))
    return sorted(page.name for page in pages if page.is_file())


def standing(output_dir: Path, subject: str, status: SubjectStatus) -> str:
    """The top of the page: what became of the runs, or why an analysis did not take them."""
    from bids_ecgcn.report.page import render

    names = {run.name for run in status.runs}
    usable = names - {run.name for run in status.runs if run.status is not Status.DONE}
    cohorts = sorted(output_dir.glob("group/[!.]*/cohort.tsv")) if usable else []
    places = {path.parent.name: _inclusions(path).get(subject) for path in cohorts}
    return render(
        "standing.html",
        runs=status.runs,
        total=len(names),
        usable=len(usable),
        places={name: place for name, place in places.items() if place},
    ).strip()


def update_subject_pages(output_dir: Path) -> None:
    """Rewrite the links, the standing and the place in the cohort in every subject's page."""
    pages = page_names(output_dir)
    groups = group_pages(output_dir)
    index = index_path(output_dir).name
    check = latest_check(output_dir)
    for subject, around in zip(pages, _neighbours(list(pages.values())), strict=True):
        with suppress(OSError, InputError):  # Another user's or release's page stays as it is.
            top = standing(output_dir, subject, read_status(output_dir, subject))
            place = place_in_cohort(check, subject)
            replace_parts(output_dir / pages[subject], links(around, groups, index), top, place)


def _neighbours(pages: Sequence[str]) -> list[Neighbours]:
    padded = [None, *pages, None]
    return list(map(Neighbours, padded, padded[2:]))


def _inclusions(cohort: Path) -> dict[str, Inclusion]:
    """Read a cohort.tsv, by subject. Empty if it is damaged or being replaced."""
    with suppress(OSError, ValueError, KeyError):
        return _read_inclusions(cohort, cohort.stat().st_mtime_ns)
    return {}


@lru_cache(maxsize=64)  # Every subject's page needs it. `_modified` only keys the cache.
def _read_inclusions(cohort: Path, _modified: int) -> dict[str, Inclusion]:
    rows = read_table(cohort, text=["participant_id", "session_id", "reason"])
    reasons = rows["reason"].astype("str").fillna("").str.rstrip(".")
    if "session_id" in rows:
        reasons = (rows["session_id"].astype("str") + ": ").fillna("") + reasons
    people = rows["participant_id"]
    included = rows["included"].astype(bool)
    why = reasons[~included].groupby(people).agg("; ".join).to_dict()
    analysed = set(people[included])
    listed = cohort.with_name("exclusions.tsv")
    if listed.is_file():
        runs = read_table(listed, text=["participant_id", "run", "reason"]).dropna()
        for person, run, reason in runs.itertuples(index=False):
            if person in analysed and run not in why.get(person, ""):
                own = f"{run} excluded by --exclude: {reason.rstrip('.')}"
                why[person] = "; ".join(filter(None, [why.get(person), own]))
    return {person: Inclusion(person in analysed, why.get(person, "")) for person in people}
