"""Propose a `--pattern` for a folder of series, by trying candidates on its files."""

import os
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from glob import escape
from itertools import islice
from pathlib import Path

from bids_ecgcn.core.errors import InputError
from bids_ecgcn.inputs.bids.pattern import FilePattern
from bids_ecgcn.inputs.readers.arrays import FORMATS, read_array
from bids_ecgcn.inputs.readers.regional import is_matrix

MOST_LISTED = 20_000
MOST_KINDS = 12
MOST_COMPARED = 6
FEWEST_VALUES = 4  # Rows and columns
_NO_SERIES = re.compile(
    r"confounds|regressors|motion|outliers|events|physio|mixing|design|participants|pheno|_scans"
    r"|_sessions|dseg|xfm|readme|^rp_|^fd_",
    re.IGNORECASE,
)
_VISIT = re.compile(r"(?<![a-z])(?:(ses|session|visit)|run)[-_]?(?:(?<=-)[a-z\d]+|\d+)", re.I)
_ID = re.compile(r"(?<=sub-)[A-Za-z\d]+|[A-Za-z\d]*\d[A-Za-z\d]*(?:-[A-Za-z]*\d+)*")


def advice(root: Path) -> str:
    """What to give for the series in this folder; empty if it has none."""
    listed = list(islice(_walk(root), MOST_LISTED))
    paths = [
        path
        for path in listed
        if path.lower().endswith(FORMATS) and not _NO_SERIES.search(path.rpartition("/")[2])
    ]
    if found := _best(root, paths):
        text, files = found
        example, subject = next(iter(files.items()))
        more = f" ({len(files)} of the {len(paths)} files that could be series)"
        return f"give --pattern {shlex.quote(text)}, which reads {example} as {subject}{more}."
    if any(re.fullmatch(r"(.*/)?[^/]*atlas-[^/]*\.h5", path) for path in listed):
        return (
            "its .h5 files, as giga_connectome wrote up to 0.4, are not read; rerun version 0.5 "
            "or later, or save each run as .npy and give --pattern."
        )
    return ""


def _walk(root: Path) -> Iterator[str]:
    for folder, folders, names in os.walk(root):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        inside = Path(folder).relative_to(root)
        yield from ((inside / name).as_posix() for name in sorted(names) if name[0] != ".")


def _best(root: Path, paths: Sequence[str]) -> tuple[str, dict[str, str]] | None:
    """Series come before matrices; then the most files, the most regions, the plainest pattern."""

    @cache
    def kind(path: str) -> tuple[bool, int] | None:
        with suppress(InputError, OSError):
            values = read_array(root / path).values
            if min(values.shape) >= FEWEST_VALUES:
                return not is_matrix(values), values.shape[1]
        return None

    alike: dict[str, list[str]] = {}
    for path in paths:
        alike.setdefault(_ID.sub("0", path), []).append(path)
    best = None
    best_score = (False, 0, 0)
    for members in sorted(alike.values(), key=len, reverse=True)[:MOST_KINDS]:
        example = next(filter(kind, members[:MOST_COMPARED]), "")
        if not (own := example and kind(example)):
            continue
        for text, takes_prefix in _candidates(example):
            files = _one_for_each_run(root, text, paths)
            score = own[0], len(files), own[1]
            if example not in files or score <= best_score:
                continue
            # A prefix may be a site or a group, but also another atlas or another kind of file.
            spread = list(files)[:: max(1, len(files) // MOST_COMPARED)]
            if not takes_prefix or all(kind(path) == own for path in spread):
                best = (text, files)
                best_score = score
    return best


def _one_for_each_run(root: Path, text: str, paths: Sequence[str]) -> dict[str, str]:
    """Whose each file is, if the pattern leaves no choice."""
    try:
        subjects = FilePattern(root, text).among(paths)
    except InputError:
        return {}
    for files in subjects.values():
        if len({tuple(entities.items()) for entities in files.values()}) < len(files):
            return {}
    return {path: subject for subject, files in subjects.items() for path in files}


def _candidates(path: str) -> Iterator[tuple[str, bool]]:
    """The likeliest first, each with whether the id takes in what stands before its number."""
    ending = next(path[-len(each) :] for each in FORMATS if path.lower().endswith(each))
    text = _VISIT.sub(_visit_field, escape(path.removesuffix(ending)))
    ids = sorted(dict.fromkeys(_ID.findall(text)), key=lambda each: -_likelihood(each, text))
    for found in ids[:3] or text.split("/")[::-1][:2]:
        own = re.sub(rf"(?<![A-Za-z\d]){re.escape(found)}(?![A-Za-z\d])", "{subject}", text)
        before, _, after = own.partition("{subject}")
        *folders, prefix = before.split("/")
        stars = [[*folders[:n], "*", *folders[n + 1 :]] for n in range(len(folders))]
        for start in dict.fromkeys([prefix, f"*{prefix[-1]}" if prefix else "", ""]):
            for path_to in (folders, *stars, ["*"] * len(folders)):
                candidate = "/".join([*path_to, f"{start}{{subject}}{after}{ending}"])
                yield candidate, bool(prefix) and not start


def _visit_field(match: re.Match[str]) -> str:
    word = re.match(r"[a-z]+[-_]?", match[0], re.IGNORECASE)
    assert word is not None
    return word[0] + ("{session}" if match[1] else "{run}")


def _likelihood(found: str, path: str) -> float:
    return float("inf") if f"sub-{found}" in path else sum(map(str.isdigit, found))
