"""`--config`: a level's options from a TOML file, or from an analysis's settings.json.

The options of a TOML file stand at its top, where they count as if they were typed, or under
[participant] or [group]. Its paths start from its own folder. A settings.json has files by name
alone, so they are looked for, and known by their checksums.
"""

import hashlib
import json
import logging
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import Field, dataclass, fields
from difflib import get_close_matches
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from bids_ecgcn.core.errors import InputError
from bids_ecgcn.settings import LEVELS, GroupSettings, ParticipantSettings
from bids_ecgcn.settings.option import BadSetting, as_words, converted, flag, is_list, value_types
from bids_ecgcn.settings.participant import recorded_options

if TYPE_CHECKING:
    from bids_ecgcn.store.provenance import ConfigRecord

PRESET = "preset"
_SETTINGS = {setting.name: setting for kind in LEVELS.values() for setting in fields(kind)}
_NAMES = {
    spelling.removeprefix("--").replace("-", "_"): name
    for name, setting in _SETTINGS.items()
    for spelling in (name, *setting.metadata["option"].aliases)
} | {PRESET: PRESET}
_ONLY_TYPED = ("input_dir", "bids_dir", "output_dir", "level", "analysis_level", "config")
# A typed option also takes the place of those in the file that would contradict it.
_DISPLACES = {
    "outcome": ("label_column", "case", "control", "classes"),
    "label_column": ("outcome",),
    "case": ("outcome", "classes"),
    "control": ("outcome", "classes"),
    "classes": ("outcome", "case", "control"),
    "reports_only": ("no_reports",),
    "no_reports": ("reports_only",),
}

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Config:
    """A file of options, as it was read."""

    path: Path
    checksum: str
    content: Mapping[str, Any]

    @classmethod
    def read(cls, path: Path) -> Self:
        """An analysis's folder stands for its settings.json."""
        path = path.expanduser()
        if path.is_dir():
            path = path / "settings.json"
        try:
            raw = path.read_bytes()
        except OSError as error:
            raise InputError(f"--config {path} cannot be read: {error.strerror}.") from None
        return cls(path, hashlib.sha256(raw).hexdigest(), _parsed(raw, path))

    @property
    def is_record(self) -> bool:
        """Whether an analysis wrote it."""
        return "FormatVersion" in self.content and isinstance(self.content.get("Group"), dict)

    def options(
        self, level: str, typed: Mapping[str, Any], input_dir: Path, output_dir: Path
    ) -> dict[str, Any]:
        """The file's options for this level, with the `typed` ones in their place."""
        displaced = {*typed, *(name for each in typed for name in _DISPLACES.get(each, ()))}
        own = {name: value for name, value in self._stated(level).items() if name not in displaced}
        if self.is_record:
            own = {n: self._found(n, value, input_dir, output_dir) for n, value in own.items()}
        return own | dict(typed)

    def record(self, typed: Mapping[str, Any], settings: GroupSettings) -> "ConfigRecord":
        """What settings.json says of this file, given the `settings` that came of it."""
        from bids_ecgcn.store.group import recorded
        from bids_ecgcn.store.provenance import ConfigRecord

        stated = self._stated("group")
        usual = GroupSettings.paper() if stated.get(PRESET) else GroupSettings()
        planned = vars(usual) | stated
        used = recorded(settings) if self.is_record else vars(settings)
        displaced = [name for each in typed for name in _DISPLACES.get(each, ())]
        changed = [
            name
            for name in used
            if name in (*typed, *displaced) and _words(planned[name]) != _words(used[name])
        ]
        if PRESET in typed and PRESET not in stated:
            changed.append(PRESET)
        earlier = self.content.get("Checksums", {}) if self.is_record else {}
        return ConfigRecord(self.path.name, self.checksum, changed, earlier)

    def _stated(self, level: str) -> dict[str, Any]:
        try:
            return self._of_record(level) if self.is_record else self._of_plan(level)
        except InputError as error:
            raise InputError(f"--config {self.path}: {error.args[0]}") from None

    def _of_plan(self, level: str) -> dict[str, Any]:
        """The whole file is checked, so that a mistake in [group] shows before any scan is read."""
        tables = {k: v for k, v in self.content.items() if isinstance(v, dict)}
        options = self._checked({k: v for k, v in self.content.items() if k not in tables})
        by_level: dict[str, dict[str, Any]] = {name: {} for name in LEVELS}
        for heading, table in tables.items():
            if heading not in LEVELS:
                raise InputError(f"its tables may be [participant] and [group], not [{heading}].")
            by_level[heading] = self._checked(table)
            for name in by_level[heading].keys() - {PRESET, *vars(LEVELS[heading]())}:
                raise InputError(f"{flag(name)[2:]} is no option of the {heading} level; move it.")
        if level == "group":  # It checks that the outputs were made as the file says.
            taken = {PRESET, *vars(GroupSettings())}
            options |= {k: v for k, v in by_level["participant"].items() if k not in taken}
        return options | by_level[level]

    def _checked(self, table: Mapping[str, Any]) -> dict[str, Any]:
        options = {}
        for key, value in table.items():
            name = _option_named(key)
            if name in options:
                raise InputError(f"it gives {flag(name)} twice; keep one.")
            if name == PRESET and value != "paper":
                raise InputError(f"preset takes paper, not {value!r}.")
            options[name] = value if name == PRESET else self._value(_SETTINGS[name], value)
        return options

    def _value(self, setting: Field[Any], value: Any) -> Any:
        """A value of a TOML file, as the settings hold it."""
        key = flag(setting.name)[2:]
        if setting.type is bool:
            if not isinstance(value, bool):
                raise InputError(f"{key} takes true or false, without quotes, not {value!r}.")
            return value
        values = value if isinstance(value, list) else [value]
        if any(isinstance(each, list | dict) for each in values):
            raise InputError(f"{key} takes no list or table within its value.")
        if len(values) != 1 and not is_list(setting):
            raise InputError(f"{key} takes one value, not {len(values)}.")
        words = as_words([str(each).lower() if isinstance(each, bool) else each for each in values])
        if not all(word and word.isprintable() for word in words):
            raise InputError(
                f"{key} is empty, or has a tab or a line break. Write a path with /, or put it in "
                "'single quotes'."
            )
        words = [self._with_folder(setting, word) for word in words]
        return converted(setting, words if is_list(setting) else words[0])

    def _with_folder(self, setting: Field[Any], word: str) -> str:
        """A path starts from this file's folder. A column or a built-in atlas stays as it is."""
        path = self.path.parent / Path(word).expanduser()
        if Path in value_types(setting):
            return str(path)
        if setting.name == "features":
            from bids_ecgcn.inputs.phenotypes.user_tables import is_table_file

            return str(path) if is_table_file(str(path)) else word
        if setting.name == "atlas" and path.is_file():
            return str(path)
        if setting.name == "atlas" and "+" in word:
            return "+".join(self._with_folder(setting, part) for part in word.split("+"))
        return word

    def _of_record(self, level: str) -> dict[str, Any]:
        """The options that were not at their defaults, less those that the analysis did not use."""
        from bids_ecgcn.store.derivatives import check_format

        try:
            check_format(self.content, "it")
            if level == "participant":
                known = vars(ParticipantSettings())
                stated = {k: v for k, v in recorded_options(self.content).items() if k in known}
            else:
                unused = GroupSettings.unused(self.content["Group"]["analysis"])
                stated = {k: v for k, v in self.content["Group"].items() if k not in unused}
                if stated.get("device") == "auto":  # The default of releases 0.1.0 and 0.2.0
                    del stated["device"]
            options = {}
            for key, value in stated.items():
                setting = _SETTINGS[_option_named(key)]
                if value is not None and as_words(value) != as_words(setting.default):
                    options[setting.name] = converted(setting, value)
        except BadSetting:
            raise
        except (KeyError, TypeError, AttributeError):
            raise InputError("it is not whole, as an analysis wrote it.") from None
        return options

    def _found(self, option: str, value: Any, input_dir: Path, output_dir: Path) -> Any:
        """A recorded value, with a path in place of each file's name."""
        from bids_ecgcn.inputs.atlases import is_built_in
        from bids_ecgcn.inputs.phenotypes.user_tables import is_table_file

        if option == "atlas" and self.content["Participant"]["input"] == "images":
            for name in (name for name in value if not is_built_in(name)):
                raise InputError(f"{self.path} has only the name of atlas {name}. Give --atlas.")
        is_file = Path in value_types(_SETTINGS[option])
        if not is_file and not (option == "features" and is_table_file(value[0])):
            return value
        names = as_words(value)
        digests = list(self.content.get("Checksums", {}).get(option, {}).values())
        if len(digests) != len(names):
            digests = [None] * len(names)
        paths = [
            self._file(option, name, digest, input_dir, output_dir)
            for name, digest in zip(names, digests, strict=True)
        ]
        return tuple(paths) if isinstance(value, tuple) else paths[0]

    def _file(
        self, option: str, name: str, digest: str | None, input_dir: Path, output_dir: Path
    ) -> Path:
        from bids_ecgcn.store.provenance import sha256

        if digest is None and Path(name).exists():
            # Elsewhere, a file of this name may well be another, and nothing could show it.
            log.info("%s is taken to be %s.", flag(option), Path(name).absolute())
            return Path(name)
        for folder in _likely_folders(self.path, input_dir, output_dir):
            if digest and sha256(folder / name) == digest:
                return folder / name
        same = " with the same content" if digest else ""
        raise InputError(
            f"{self.path} has only the name of its {flag(option)}, {name}, and none{same} was "
            f"found. Give {flag(option)} too."
        )


def _likely_folders(config: Path, input_dir: Path, output_dir: Path) -> Iterator[Path]:
    from bids_ecgcn.inputs.phenotypes.participants import table_roots

    yield from (Path(), config.parent, *table_roots(input_dir), output_dir)
    yield from (input_dir.absolute().parent, output_dir.absolute().parent)
    yield from sorted(output_dir.glob("group/[!.]*"))


def _parsed(raw: bytes, path: Path) -> dict[str, Any]:
    try:
        text = raw.decode(json.detect_encoding(raw))  # UTF-8 or UTF-16, with any byte order mark
    except UnicodeDecodeError:
        raise InputError(f"--config {path} is not text in UTF-8; save it as that.") from None
    if text.lstrip().startswith("{"):
        try:
            return json.loads(text)
        except ValueError as error:
            raise InputError(f"--config {path} is not valid JSON: {error}.") from None
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f"--config {path} is not valid TOML: {error}. Write one option a line, with text in "
            'straight quotes, as in case = "MDD" or covariates = ["age", "sex"].'
        ) from None


def _option_named(key: str) -> str:
    spelt = key.strip().lower().removeprefix("--").replace("-", "_")
    if spelt in _NAMES:
        return _NAMES[spelt]
    if spelt in _ONLY_TYPED:
        raise InputError(f"{key} can be given only on the command line.")
    close = get_close_matches(spelt, _NAMES, 1)
    hint = f"Did you mean {flag(close[0])[2:]}?" if close else "--help-all lists them."
    raise InputError(f"there is no option {key!r}. {hint}")


def _words(value: Any) -> list[object]:
    """A value in a form that two spellings of it share."""
    values = value if isinstance(value, tuple) else (value,)
    paths: list[object] = [each.resolve() for each in values if isinstance(each, Path)]
    return paths or [*as_words(value)]
