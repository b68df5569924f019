"""Print docs/options.md from the settings: `python -m bids_ecgcn.cli.manual`."""

from bids_ecgcn.cli.app import sections
from bids_ecgcn.cli.options import default_text, to_option

INTRODUCTION = """# Options

<!-- Written by `python -m bids_ecgcn.cli.manual > docs/options.md`. -->

```
bids-ecgcn INPUT_DIR OUTPUT_DIR {participant,group} [options]
```

Options take `-` or `_`. A list option takes several values after one flag, so put options last, and
adds to them if the flag is repeated. Any other option takes one value: of two, the last counts,
except that two columns or files are refused. `--preset paper` changes the
defaults to those in the last column. Equation numbers are those of [Jun et al. (2020)](methods.md).

You can pass one set of options to both levels. The participant level leaves the group level's
aside, and the group level checks the participant level's against what the outputs were made with.
An option that would have no effect is refused where you could mistake the result for its own.

| Exit code | Meaning |
|---|---|
| 0 | Done. A run excluded by a quality rule is not a failure |
| 1 | Some runs failed, and the rest are written |
| 2 | A bad call, unusable input or too little memory |
"""


def options_page() -> str:
    lines = [INTRODUCTION]
    for heading, settings in sections().items():
        lines += [
            f"## {heading}",
            "",
            "| Option | Meaning | Default | Paper |",
            "|---|---|---|---|",
        ]
        for setting in settings:
            option, details = to_option(setting), setting.metadata["option"]
            usage = f"`{' '.join(filter(None, [', '.join(option.opts), option.metavar]))}`"
            default = "" if option.is_flag else default_text(setting)
            cells = usage, details.help, default, "" if details.paper is None else details.paper
            lines.append("| " + " | ".join(str(cell).replace("|", "\\|") for cell in cells) + " |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    print(options_page(), end="")
