"""Run a command so that users see messages and exit codes, never a traceback for bad input."""

import atexit
import gc
import logging
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import click

from bids_ecgcn.cli.environment import prepared
from bids_ecgcn.core.errors import InputError

BAD_INPUT, INTERRUPTED = 2, 130
OUT_OF_MEMORY = (
    "Out of memory. Raise this job's limit (or ulimit -v), or use fewer --nprocs, people, regions "
    "or table columns."
)
# The loader, threads, C++ and torch have no error type for it, only these words.
_NO_MEMORY = re.compile(
    "failed to map segment|cannot map zero-fill|can(no|')t allocate memory|out of memory"
    "|can't start new thread|bad_alloc|error return without exception set",
    re.IGNORECASE,
)


def run(command: click.Command, name: str, args: Sequence[str] | None) -> NoReturn:
    if args is None:
        # The process is ours. Imports make many lasting objects, which are not worth scanning.
        gc.set_threshold(100_000)
        atexit.register(gc.freeze)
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
            code = _refuse(OUT_OF_MEMORY)
        elif isinstance(error, InputError | OSError):
            code = _refuse(str(error))
        else:
            raise
    finally:
        log.removeHandler(handler)
    sys.exit(code)


def _output_dir(command: click.Command, name: str, args: Sequence[str] | None) -> Path | None:
    """OUTPUT_DIR, if the call has one and may write to it."""
    words = list(sys.argv[1:] if args is None else args)
    given = command.make_context(name, words, resilient_parsing=True).params
    return None if given.get("dry_run") else given.get("output_dir")


def _is_out_of_memory(error: BaseException | None) -> bool:
    """Libraries often raise an error of their own for the one that they met."""
    if error is None or isinstance(error, InputError):
        return False
    if isinstance(error, MemoryError) or _NO_MEMORY.search(str(error)):
        return True
    return _is_out_of_memory(error.__cause__ or error.__context__)


def _refuse(message: str) -> int:
    click.echo("Error: " + " ".join(message.split()), err=True)
    return BAD_INPUT
