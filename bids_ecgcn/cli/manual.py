"""Print docs/options.md from the settings: `python -m bids_ecgcn.cli.manual`."""

from dataclasses import Field
from inspect import get_annotations
from itertools import groupby
from typing import Any

from bids_ecgcn.cli.app import sections
from bids_ecgcn.cli.command import default_text, to_option
from bids_ecgcn.settings import GroupSettings
from bids_ecgcn.settings.option import as_words

INTRODUCTION = """# Options

<!-- Written by `python -m bids_ecgcn.cli.manual > docs/options.md`. -->

```
bids-ecgcn INPUT_DIR OUTPUT_DIR {participant,group} [options]
```

Options take `-` or `_`. An option with `...` takes several values, so put options last.
`--preset paper` changes some defaults to those of [Jun et al. (2020)](paper.md).

You can pass one set of options to both levels. The participant level leaves the group level's
aside, and the group level checks the participant level's against what the outputs were made with.
An option that would have no effect is refused where you could mistake the result for its own.

The exit code is 0 when all is done, even if a quality rule excluded some runs. It is 1 when some
runs failed and the rest are written, and 2 for a bad call, unusable input or too little memory.
"""


def options_page() -> str:
    parts = [INTRODUCTION]
    for heading, settings in sections().items():
        parts.append(f"## {heading}\n")
        if heading != "Group level":
            parts.append("".join(map(_entry, settings)))
            continue
        for topic, some in groupby(settings, _topic):
            parts += [f"### {topic}\n", "".join(map(_entry, some))]
    return "\n".join(parts)


def _topic(setting: Field[Any]) -> str:
    """The docstring of the class that declares a setting of the group level."""
    owner = next(each for each in GroupSettings.mro() if setting.name in get_annotations(each))
    return str(owner.__doc__).splitlines()[0].removesuffix(".")


def _entry(setting: Field[Any]) -> str:
    option = to_option(setting)
    details = setting.metadata["option"]
    usage = " ".join(filter(None, [", ".join(option.opts), option.metavar]))
    sentences = [details.help.replace("*", r"\*")]
    if not option.is_flag and default_text(setting):
        sentences.append(f"Default: {default_text(setting)}.")
    if details.paper is not None:
        value = "on" if option.is_flag else " ".join(as_words(details.paper))
        sentences.append(f"Paper's preset: {value}.")
    return f"- `{usage}`: {' '.join(sentences)}\n"


if __name__ == "__main__":
    print(options_page(), end="")
