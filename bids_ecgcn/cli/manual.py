"""Describe the command from its settings: the Boutiques descriptor, and docs/options.md.

`python -m bids_ecgcn.cli.manual` prints the page.
"""

from dataclasses import Field
from inspect import get_annotations
from itertools import groupby
from pathlib import Path
from typing import Any, get_args

from bids_ecgcn import __version__
from bids_ecgcn.cli.app import app, sections
from bids_ecgcn.cli.command import to_option
from bids_ecgcn.settings import LEVELS, GroupSettings
from bids_ecgcn.settings.option import Option, as_words, flag, is_list, value_types

Entry = dict[str, Any]

REPOSITORY = "bids/bids_ecgcn"
_OUTPUTS = {
    "derivatives": ("The BIDS derivatives", "[OUTPUT_DIR]"),
    "subject_reports": ("The subjects' reports", "[OUTPUT_DIR]/sub-*.html"),
    "group_reports": ("The group reports", "[OUTPUT_DIR]/group_*.html"),
}


INTRODUCTION = """# Options

<!-- Written by `python -m bids_ecgcn.cli.manual > docs/options.md`. -->

```
bids-ecgcn INPUT_DIR OUTPUT_DIR {participant,group} [options]
```

Options take `-` or `_`. An option with `...` takes several values, so put options last.
`--preset paper` changes some defaults to those of [Jun et al. (2020)](paper.md). `--config FILE`
reads options [from a file](record.md#an-analysis-is-a-file). `--help` lists those that
most users need, and `--help-all` the rest too.

You can pass one set of options to both levels. The participant level leaves the group level's
aside, and the group level checks the participant level's against what the outputs were made with.
An option that would have no effect is refused where you could mistake the result for its own.

The exit code is 0 when all is done, even if a quality rule excluded some runs. It is 1 when some
runs failed and the rest are written, and 2 for a bad call, unusable input or too little memory.
"""


def descriptor(container: bool = True) -> Entry:
    """The Boutiques descriptor. It has no default-value, which would override `--preset`."""
    options = [_input(setting, title) for title, each in sections().items() for setting in each]
    inputs = [*_own_inputs(), *options]
    image = {"type": "docker", "image": f"{REPOSITORY}:{__version__}"}
    return {
        "name": "bids_ecgcn",
        "tool-version": __version__,
        "schema-version": "0.5",
        "description": " ".join(str(app.help).split()),
        "author": "The bids_ecgcn developers",
        "command-line": " ".join(["bids-ecgcn", *(each["value-key"] for each in inputs)]),
        **({"container-image": image} if container else {}),
        "inputs": inputs,
        "output-files": [
            {"id": key, "name": name, "path-template": path}
            | ({"list": True, "optional": True} if "*" in path else {})
            for key, (name, path) in _OUTPUTS.items()
        ],
        "error-codes": [
            {"code": 1, "description": "Some runs failed, and the rest are written."},
            {"code": 2, "description": "A bad call or unusable input."},
        ],
        "tags": {"domain": ["neuroimaging", "fmri", "bids"]},
    }


def options_page() -> str:
    parts = [INTRODUCTION]
    for heading, settings in sections().items():
        parts.append(f"## {heading}\n")
        if heading != "Group level":
            parts.append("".join(map(_list_item, settings)))
            continue
        for topic, some in groupby(settings, _topic):
            parts += [f"### {topic}\n", "".join(map(_list_item, some))]
    return "\n".join(parts)


def _own_inputs() -> list[Entry]:
    """What the command takes besides settings, under the ids that BIDS Apps use."""
    preset = next(each for each in app.params if each.name == "preset")
    config = next(each for each in app.params if each.name == "config")
    return [
        _entry("bids_dir", "File", "fMRIPrep's output, or a derivative of regional series."),
        _entry("output_dir", "String", "The folder to write to."),
        _entry("analysis_level", "String", "The level to run.") | {"value-choices": list(LEVELS)},
        _option("preset", "String", vars(preset)["help"]) | {"value-choices": ["paper"]},
        _option("config", "File", vars(config)["help"]),
    ]


def _entry(name: str, kind: str, description: str) -> Entry:
    title = name.replace("_", " ").capitalize()
    key = f"[{name.upper()}]"
    return {"id": name, "name": title, "type": kind, "description": description, "value-key": key}


def _option(name: str, kind: str, description: str) -> Entry:
    return _entry(name, kind, description) | {"optional": True, "command-line-flag": flag(name)}


def _input(setting: Field[Any], level: str) -> Entry:
    details: Option = setting.metadata["option"]
    types = set(value_types(setting)) - {type(None)}
    text = f"{level}. {to_option(setting).help}"
    if types == {bool}:
        return _option(setting.name, "Flag", text)
    if types <= {int, float}:
        entry = _option(setting.name, "Number", text) | _limits(details)
        if types == {int}:
            entry["integer"] = True
    else:
        is_input = types == {Path} and setting.name != "work_dir"  # A File must exist
        entry = _option(setting.name, "File" if is_input else "String", text)
        if types == {str} and details.choices:
            entry["value-choices"] = list(details.choices)
    if is_list(setting):
        kinds = get_args(setting.type)
        entry |= {"list": True, "min-list-entries": 1}
        if Ellipsis not in kinds:
            entry |= {"min-list-entries": len(kinds), "max-list-entries": len(kinds)}
    return entry


def _limits(details: Option) -> Entry:
    limits: Entry = {}
    for side, closed, strict in (
        ("minimum", details.at_least, details.above),
        ("maximum", details.at_most, details.below),
    ):
        if closed is not None:
            limits[side] = closed
        elif strict is not None:
            limits |= {side: strict, f"exclusive-{side}": True}
    return limits


def _topic(setting: Field[Any]) -> str:
    """The docstring of the class that declares a setting of the group level."""
    owner = next(each for each in GroupSettings.mro() if setting.name in get_annotations(each))
    return str(owner.__doc__).splitlines()[0].removesuffix(".")


def _list_item(setting: Field[Any]) -> str:
    option = to_option(setting)
    details = setting.metadata["option"]
    usage = " ".join(filter(None, [", ".join(option.opts), option.metavar]))
    text = str(option.help).replace("*", r"\*")
    if details.paper is not None:
        value = "on" if option.is_flag else " ".join(as_words(details.paper))
        text += f" Paper's preset: {value}."
    return f"- `{usage}`: {text}\n"


if __name__ == "__main__":
    print(options_page(), end="")
