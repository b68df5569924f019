"""`--pattern`: find files outside BIDS, and give them the entities that BIDS names would have."""

import glob
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path, PurePosixPath

from bids_ecgcn.core.errors import InputError
from bids_ecgcn.inputs.bids.names import BidsFile, label, parse

FIELDS = {"subject": "sub", "session": "ses", "task": "task", "run": "run", "atlas": "atlas"}
_FIELD = r"\{[^{}]*\}"
_PIECES = re.compile(rf"({_FIELD}|\*\*/|\*+|\?|\[[^]]+\])")
# A star takes all that it can, so that `*_{subject}` leaves `CMU_a` to the star.
_WILDCARDS = {"**/": "(?:[^/]+/)*", "?": "[^/]"}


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
        """Those that match and, beside any that has a BIDS name, the sidecars and the motion."""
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
        return list(files.values())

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


def _named(path: Path, entities: Mapping[str, str]) -> BidsFile:
    """What the pattern says comes before what the name does."""
    file = parse(path)
    own = {k: v for k, v in file.entities.items() if k != "seg" or "atlas" not in entities}
    return replace(file, entities={**own, **entities})
