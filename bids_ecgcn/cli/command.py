"""What both commands share: the environment, options from the settings, and errors as one line."""

import atexit
import gc
import logging
import os
import re
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import Field
from itertools import takewhile
from pathlib import Path
from typing import Any, NoReturn, get_args

import click

from bids_ecgcn.core.errors import InputError
from bids_ecgcn.parallel.threads import ONE_THREAD
from bids_ecgcn.settings.option import BadSetting, Option, as_words, flag, is_list, value_types

# Unlike Python's own list, this lacks the current folder, which may be the input.
TEMPORARY = ("/tmp", "/var/tmp", "/dev/shm")

BAD_INPUT = 2
INTERRUPTED = 130
OUT_OF_MEMORY = (
    "Out of memory. Raise this job's limit (or ulimit -v), or use fewer --nprocs, people, regions "
    "or table columns."
)
GPU_IS_FULL = "The GPU is out of memory. Give --device cpu, or use fewer --nprocs."
# The loader, threads, C++ and torch have no error type for it, only these words.
_NO_MEMORY = re.compile(
    "failed to map segment|cannot map zero-fill|can(no|')t allocate memory|out of memory"
    "|can't start new thread|bad_alloc|error return without exception set",
    re.IGNORECASE,
)


@contextmanager
def prepared(output_dir: Path | None) -> Iterator[None]:
    """Give libraries one thread each, and a private folder in place of any that is read-only.

    Work is spread by `Compute`, which knows how many cores may be used.
    """
    with ExitStack() as stack:
        variables = dict(ONE_THREAD)
        lacking = _lacking()
        parent = _scratch_parent(output_dir)
        if lacking and parent:
            parent.mkdir(parents=True, exist_ok=True)
            scratch = tempfile.TemporaryDirectory(
                prefix=".scratch-", dir=parent.absolute(), ignore_cleanup_errors=True
            )
            variables |= dict.fromkeys(lacking, stack.enter_context(scratch))
        stack.enter_context(_exported(variables))
        yield


def _lacking() -> list[str]:
    """The environment variables whose folders cannot be written to."""
    if sys.platform == "win32":
        return []
    given = os.environ.get
    cache = given("XDG_CACHE_HOME") or "~/.cache"
    config = given("XDG_CONFIG_HOME") or "~/.config"
    folders = [
        ("TMPDIR", given("TMPDIR") or TEMPORARY[0]),
        ("MPLCONFIGDIR", given("MPLCONFIGDIR") or f"{cache}/matplotlib"),
        ("MPLCONFIGDIR", given("MPLCONFIGDIR") or f"{config}/matplotlib"),
        ("CUDA_CACHE_PATH", given("CUDA_CACHE_PATH") or "~/.nv"),
    ]
    lacking = [name for name, folder in folders if not _can_write(folder)]
    try:
        # pybids looks for this file on import, and fails where there is no home to look in.
        (Path.home() / "pybids_config.json").exists()
    except (RuntimeError, PermissionError):
        lacking.append("HOME")
    return lacking


def _scratch_parent(output_dir: Path | None) -> Path | None:
    folders = [Path(each) for each in (os.environ.get("TMPDIR"), *TEMPORARY) if each]
    candidates = [*filter(os.path.isdir, folders), *([output_dir] if output_dir else [])]
    return next(filter(_can_write, candidates), None)


def _can_write(folder: Path | str) -> bool:
    """Whether the folder can be written to, or be made."""
    path = Path(os.path.expanduser(folder))  # noqa: PTH111 (Path's raises for a user with no home)
    if path.parts[:1] == ("~",):
        return False
    nearest = next(filter(os.path.exists, (path.absolute(), *path.absolute().parents)))
    return nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)


@contextmanager
def _exported(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)


def to_option(setting: Field[Any]) -> click.Option:
    """The option for one setting. It passes text on, which the settings check and convert."""
    details: Option = setting.metadata["option"]
    names = [flag(setting.name), *details.aliases, setting.name]
    if setting.type is bool:
        return click.Option(names, is_flag=True, help=details.help)
    default = " ".join(as_words(setting.default))
    return click.Option(
        names,
        multiple=is_list(setting),
        metavar=_metavar(setting),
        help=details.help + (f" Default: {default}." if default else ""),
    )


def _metavar(setting: Field[Any]) -> str:
    details: Option = setting.metadata["option"]
    numbers = [name for kind, name in ((int, "N"), (float, "X")) if kind in value_types(setting)]
    text = details.metavar or "|".join([*numbers, *details.choices]) or "TEXT"
    return text + ("..." if Ellipsis in get_args(setting.type) else "")


class BidsCommand(click.Command):
    """Takes `_` for `-` in option names, and several values after one list option."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        args = list(self._standardised(args))
        self._check_repeats(args, ctx.resilient_parsing)
        return super().parse_args(ctx, args)

    def _check_repeats(self, args: list[str], quiet: bool) -> None:
        """Warn of an option with two values, of which the last counts.

        Two columns or files are refused, since the user may have meant both.
        """
        options = [param for param in self.params if isinstance(param, click.Option)]
        takes_value = {name: each for each in options if not each.is_flag for name in each.opts}
        first: dict[click.Option, str] = {}
        words = takewhile(lambda word: word != "--", args)
        for word in words:
            name, equals, value = word.partition("=")
            if name not in takes_value:
                continue
            option = takes_value[name]
            value = value if equals else next(words, "")
            if option.multiple or first.setdefault(option, value) == value:
                continue
            given = f"{first[option]!r} and {value!r}"
            both = f"{option.opts[0]} takes one value, and was given {given}"
            if option.metavar in ("COL", "FILE", "DIR"):
                raise click.UsageError(f"{both}; keep one.")
            if not quiet:
                click.echo(f"{both}; the last one counts.", err=True)

    def _standardised(self, args: list[str]) -> Iterator[str]:
        """The words as click takes them: `--a_b x y` becomes `--a-b x --a-b y`."""
        lists = {name for param in self.params if param.multiple for name in param.opts}
        short = {"-h", *(name for param in self.params for name in param.opts if name[0] == "-")}
        current = None
        has_value = False
        for position, arg in enumerate(args):
            if arg == "--":
                yield from args[position:]
                return
            if arg.startswith("--") or arg in short:
                name, equals, value = arg.partition("=")
                name = name.replace("_", "-")
                current = name if name in lists else None
                has_value = bool(equals)
                yield name + equals + value
            else:
                if current and has_value:
                    yield current
                has_value = True
                yield arg


def run(command: click.Command, name: str, args: Sequence[str] | None) -> NoReturn:
    """Run a command and exit. An error that is the user's to correct is printed as one line."""
    if args is None:
        # The process is ours. Imports make many lasting objects, which are not worth scanning.
        gc.set_threshold(100_000)
        atexit.register(_skip_last_collection)
    log = logging.getLogger("bids_ecgcn")
    handler = logging.StreamHandler()
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        with prepared(_output_dir(command, name, args)):
            code = command.main(args, name, standalone_mode=False) or 0
    except click.exceptions.NoArgsIsHelpError as error:
        click.echo(error.format_message(), err=True)
        code = BAD_INPUT
    except click.ClickException as error:
        code = _refuse(f"{error.format_message()} See {name} --help.")
    except click.Abort:
        click.echo("Interrupted. What was finished is kept.", err=True)
        code = INTERRUPTED
    except Exception as error:
        if _is_out_of_memory(error):
            code = _refuse(GPU_IS_FULL if "CUDA" in str(error) else OUT_OF_MEMORY)
        elif isinstance(error, BadSetting):
            code = _refuse(error.args[0])
        elif isinstance(error, InputError | OSError):
            code = _refuse(str(error))
        else:
            raise
    finally:
        log.removeHandler(handler)
    sys.exit(code)


def _skip_last_collection() -> None:
    if "torch" not in sys.modules:  # Its bindings would report their frozen objects as leaks.
        gc.freeze()


def _output_dir(command: click.Command, name: str, args: Sequence[str] | None) -> Path | None:
    """OUTPUT_DIR, if the call has one and may write to it."""
    words = list(sys.argv[1:] if args is None else args)
    given = command.make_context(name, words, resilient_parsing=True).params
    return None if given.get("dry_run") else given.get("output_dir")


def _is_out_of_memory(error: BaseException | None) -> bool:
    """Whether the error or any of its causes is a lack of memory. Libraries often wrap it."""
    if error is None or isinstance(error, InputError):
        return False
    if isinstance(error, MemoryError) or _NO_MEMORY.search(str(error)):
        return True
    return _is_out_of_memory(error.__cause__ or error.__context__)


def _refuse(message: str) -> int:
    click.echo("Error: " + " ".join(message.split()), err=True)
    return BAD_INPUT
