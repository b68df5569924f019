"""`--pattern`: find files outside BIDS, and give them the entities that BIDS names would have.

A pattern is a glob with fields in braces, such as `*_{subject}_rois.1D`. The glob lists the files,
and the same text as a regular expression reads the fields. For a folder without BIDS names,
`advice` proposes a pattern, by trying candidates on its files.
"""

import glob
import os
import re
import shlex
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import islice, product
from pathlib import Path, PurePosixPath

from bids_ecgcn.core.errors import InputError
from bids_ecgcn.inputs.bids.names import BidsFile, label, parse
from bids_ecgcn.inputs.readers import conn
from bids_ecgcn.inputs.readers.arrays import FORMATS, Kind, is_matrix, read_array

FIELDS = {"subject": "sub", "session": "ses", "task": "task", "run": "run", "atlas": "atlas"}
_FIELD = r"\{[^{}]*\}"
_PIECES = re.compile(rf"({_FIELD}|\*\*/|\*+|\?|\[[^]]+\])")
# A star takes all that it can, so that `*_{subject}` leaves `CMU_a` to the star.
_WILDCARDS = {"**/": "(?:[^/]+/)*", "?": "[^/]"}

# For `advice`
MOST_LISTED = 20_000
MOST_KINDS = 12
MOST_COMPARED = 6
FEWEST_VALUES = 4  # Rows and columns
_NO_SERIES = re.compile(
    r"confounds|regressors|motion|outliers|events|physio|mixing|design|participants|pheno|_scans"
    r"|_sessions|dseg|xfm|readme|^rp_|^fd_",
    re.IGNORECASE,
)
_VISIT = re.compile(
    r"(?<![a-z])(?:(ses|session|visit)|run|rest(?=_\d_))[-_]?(?:(?<=-)[a-z\d]+|\d+)", re.I
)
_ID = re.compile(r"(?<=sub-)[A-Za-z\d]+|[A-Za-z\d]*\d[A-Za-z\d]*(?:-[A-Za-z]*\d+)*")
_LONG_NUMBER = re.compile(r"(?<![A-Za-z\d])[A-Za-z]+(\d{6,})(?![A-Za-z\d])")  # After letters


@dataclass(frozen=True)
class FilePattern:
    root: Path
    text: str

    def __post_init__(self) -> None:
        fields = [each[1:-1] for each in re.findall(_FIELD, self.text)]
        path = PurePosixPath(self.text)
        if path.is_absolute() or ".." in path.parts:
            raise InputError(f"--pattern {self.text} must lie within INPUT_DIR, and start from it.")
        if "subject" not in fields or set(fields) - FIELDS.keys():
            raise InputError(
                f"--pattern {self.text} needs {{subject}} where the id stands, and may have only "
                "{session}, {task}, {run} and {atlas} besides. Put it in single quotes."
            )
        if re.search(r"[*}]\{|\}\*", self.text):
            raise InputError(
                f"--pattern {self.text} does not show where a name in braces ends; put what "
                "separates it from its neighbour between them, as in '*_{subject}.txt'."
            )

    def __reduce__(self) -> tuple:
        """Workers are sent their own subject's files, and have no use for everyone's."""
        return type(self), (self.root, self.text)

    @cached_property
    def subjects(self) -> dict[str, dict[str, dict[str, str]]]:
        """For each `sub-X`, the entities of each of its files, by relative path."""
        wildcards = re.sub(_FIELD, "*", str(PurePosixPath(self.text)))
        paths = glob.glob(wildcards, root_dir=self.root, recursive=True)  # noqa: PTH207
        return self.among(
            p for p in sorted(paths) if not p.endswith(".json") and not (self.root / p).is_dir()
        )

    def among(self, paths: Iterable[str]) -> dict[str, dict[str, dict[str, str]]]:
        """`subjects`, of these paths alone."""
        found: dict[str, dict[str, dict[str, str]]] = defaultdict(dict)
        spellings: dict[str, tuple[str, str]] = {}
        for match in filter(None, map(self._expression().fullmatch, paths)):
            texts = {FIELDS[field]: text for field, text in match.groupdict().items()}
            entities = {key: label(text, key) for key, text in texts.items()}
            if not all(entities.values()):
                raise InputError(f"{match[0]} has no letter or digit for a label; rename it.")
            subject = f"sub-{entities['sub']}"
            spelling, other = spellings.setdefault(subject, (texts["sub"], match[0]))
            if spelling != texts["sub"]:
                raise InputError(
                    f"{other} and {match[0]} would both be {subject}, since labels keep only "
                    "letters and digits; rename one, here and in the table."
                )
            found[subject][match[0]] = entities
        return dict(found)

    def files(self, subject: str) -> list[BidsFile]:
        """A subject's matching files, and the sidecars and motion beside any with a BIDS name."""
        files: dict[Path, BidsFile] = {}
        for name, entities in self.subjects.get(subject, {}).items():
            path = self.root / name
            if not path.name.startswith("sub-"):
                files[path] = BidsFile(path, entities, "", path.suffix, matched=True)
                continue
            files[path] = replace(_named(path, entities), matched=True)
            person: dict[str, str] = {
                key: entities[key] for key in ("sub", "ses") if key in entities
            }
            for other in sorted(path.parent.glob(f"{glob.escape(path.name.split('_')[0])}_*")):
                if other.name.endswith((".json", "_motion.tsv", "_outliers.tsv")):
                    beside = parse(other)
                    known: dict[str, str] = {**person, **beside.entities, "sub": entities["sub"]}
                    files.setdefault(other, replace(beside, entities=known))
        return [part for file in files.values() for part in _parts(file)]

    def _expression(self) -> re.Pattern[str]:
        parts = []
        seen = set()
        for piece in _PIECES.split(str(PurePosixPath(self.text))):
            if not _PIECES.fullmatch(piece):
                parts.append(re.escape(piece))
            elif piece.startswith("{"):
                name = piece[1:-1]
                parts.append(f"(?P={name})" if name in seen else f"(?P<{name}>[^/]+?)")
                seen.add(name)
            elif piece.startswith("["):
                members = re.sub(r"[^\w-]", lambda mark: re.escape(mark[0]), piece[1:-1])
                parts.append(f"[{re.sub('^!', '^', members)}]")
            else:
                parts.append(_WILDCARDS.get(piece, "[^/]*"))
        try:
            return re.compile("".join(parts))
        except re.error as error:
            raise InputError(f"--pattern {self.text} has a {error.msg}; correct it.") from error


def advice(root: Path) -> str:
    """What to give for the series in this folder; empty if it has none."""
    listed = list(islice(_walk(root), MOST_LISTED))
    paths = [
        path
        for path in listed
        if path.lower().endswith(FORMATS) and not _NO_SERIES.search(path.rpartition("/")[2])
    ]
    found = _of_conn(root, paths) or _best(root, paths)
    if found:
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


def _named(path: Path, entities: Mapping[str, str]) -> BidsFile:
    """Parse a BIDS name. The pattern's `entities` override the name's."""
    file = parse(path)
    own = {k: v for k, v in file.entities.items() if k != "seg" or "atlas" not in entities}
    return replace(file, entities={**own, **entities})


def _parts(file: BidsFile) -> list[BidsFile]:
    """The file once for each atlas and run that it holds. A session in the pattern stays."""
    session = {key: value for key, value in file.entities.items() if key == "ses"}
    parts = conn.parts(file.path)
    return [replace(file, entities={**file.entities, **own, **session}) for own in parts] or [file]


def _of_conn(root: Path, paths: Sequence[str]) -> tuple[str, dict[str, str]] | None:
    """As `_best`, for a project of CONN. Only their names tell its denoised files from the rest."""
    for name, path in product(conn.FILE_NAMES, paths):
        match = re.fullmatch(f"(?:.*/)?{name}", path)
        if match:
            start, end = match.span(1)
            text = f"{glob.escape(path[:start])}{{subject}}{path[end:]}"
            return text, _one_for_each_run(root, text, paths)
    return None


def _walk(root: Path) -> Iterator[str]:
    for folder, folders, names in os.walk(root):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        inside = Path(folder).relative_to(root)
        yield from ((inside / name).as_posix() for name in sorted(names) if name[0] != ".")


def _best(root: Path, paths: Sequence[str]) -> tuple[str, dict[str, str]] | None:
    """The best pattern, and the subject of each file that it finds.

    Series rank above matrices. Then more files, more regions and the plainer pattern win.
    """

    @cache
    def kind(path: str) -> tuple[bool, int] | None:
        """Whether a file holds series, and its width. None if it holds no usable array."""
        with suppress(InputError, OSError):
            table = read_array(root / path)
            series = table.kind is Kind.SERIES if table.kind else not is_matrix(table.values)
            if min(table.values.shape) >= FEWEST_VALUES:
                return series, table.values.shape[1]
        return None

    alike: dict[str, list[str]] = {}
    for path in paths:
        alike.setdefault(_ID.sub("0", path), []).append(path)
    best = None
    best_score = (False, 0, 0)
    for members in sorted(alike.values(), key=len, reverse=True)[:MOST_KINDS]:
        example = next(filter(kind, members[:MOST_COMPARED]), "")
        own = kind(example) if example else None
        if own is None:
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
    """The subject of each file that the pattern finds; nothing if it finds two for one run."""
    try:
        subjects = FilePattern(root, text).among(paths)
    except InputError:
        return {}
    for files in subjects.values():
        if len({tuple(entities.items()) for entities in files.values()}) < len(files):
            return {}
    # In ADHD-200's snwmrda0010001 and sfnwmrda0010001, the letters name steps and not people.
    numbers = [number for subject in subjects for number in _LONG_NUMBER.findall(subject)]
    if len(set(numbers)) < len(numbers):
        return {}
    return {path: subject for subject, files in subjects.items() for path in files}


def _candidates(path: str) -> Iterator[tuple[str, bool]]:
    """Patterns that match `path`, the likeliest first, and whether the id includes a prefix."""
    ending = next(path[-len(each) :] for each in FORMATS if path.lower().endswith(each))
    text = _VISIT.sub(_visit_field, glob.escape(path.removesuffix(ending)))
    ids = sorted(dict.fromkeys(_ID.findall(text)), key=lambda each: -_likelihood(each, text))
    for number in _LONG_NUMBER.findall(text):  # The letters may be a step's, or a site's.
        ids.insert(2, number)
    for found in ids[:3] or text.split("/")[::-1][:2]:
        before_id = r"\d" if found in _LONG_NUMBER.findall(text) else r"A-Za-z\d"
        own = re.sub(rf"(?<![{before_id}]){re.escape(found)}(?![A-Za-z\d])", "{subject}", text)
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
