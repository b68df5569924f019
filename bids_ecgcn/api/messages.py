"""Put the command line's errors and warnings in Python's terms.

The package names options as `--flags`, and logs its warnings. The decorators here give a public
function errors with Python's names, and real warnings.
"""

import inspect
import logging
import warnings
from collections.abc import Callable, Mapping
from dataclasses import fields
from functools import cache, wraps
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from bids_ecgcn.core.errors import InputError
from bids_ecgcn.settings import GroupSettings, ParticipantSettings
from bids_ecgcn.settings.option import with_python_names

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_PACKAGE = Path(__file__).parents[1]
_LIBRARIES = (_PACKAGE.name, "sklearn", "joblib")
_SETTINGS = {s.name: s.name for s in (*fields(GroupSettings), *fields(ParticipantSettings))}


class AnalysisWarning(UserWarning):
    """Something that bears on a result, such as people who were left out.

    Examples
    --------
    >>> import numpy as np
    >>> from bids_ecgcn import AnalysisWarning, GroupSettings, cross_validate
    >>> import warnings
    >>> series = np.random.default_rng(0).normal(size=(20, 100, 4))
    >>> labels, settings = [None, 1, 0, 1] + [0, 1] * 8, GroupSettings(folds=2, repeats=1)
    >>> with warnings.catch_warnings(record=True, action="always") as caught:
    ...     results = cross_validate(series, labels, models="pearson+ridge", settings=settings)
    >>> print(next(each.message for each in caught if each.category is AnalysisWarning))
    1 of 20 rows were left out: 0 (no label).
    """


def in_python(message: str, renamed: Mapping[str, str]) -> str:
    """Give this app's options their Python names, and leave those of other programs."""
    return with_python_names(message, {**_SETTINGS, **renamed})


def python_errors(
    function: Callable[Arguments, Result], renamed: Mapping[str, str] | None = None
) -> Callable[Arguments, Result]:
    """Give settings their Python names in errors, or those that `renamed` has for them."""

    @wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        try:
            return function(*args, **kwargs)
        except InputError as error:
            error.args = (in_python(error.args[0], renamed or {}),)
            raise

    return call


def python_messages(
    function: Callable[Arguments, Result], renamed: Mapping[str, str] | None = None
) -> Callable[Arguments, Result]:
    """As `python_errors`; and what is logged as a warning meanwhile becomes a real one."""
    translated = python_errors(function, renamed)

    @wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        _convert_loggers()
        logger = logging.getLogger(_PACKAGE.name)
        logged = _Collector()
        logger.addHandler(logged)
        try:
            result = translated(*args, **kwargs)
        finally:
            logger.removeHandler(logged)
        # Workers' threads log too. Only from here does a warning point at the caller's line.
        for message, category in logged.warnings.items():
            warnings.warn(in_python(message, renamed or {}), category, _callers_level())
        return result

    return call


def _callers_level() -> int:
    """The `stacklevel` of the first frame outside this package, scikit-learn and joblib."""
    frame = inspect.currentframe()
    level = 0
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        frame = frame.f_back
        level += 1
    return level


class _Logger(logging.Logger):
    """Hands its warnings to the API's collectors even when the user has turned logging down."""

    def warning(self, msg: object, *args: object, stacklevel: int = 1, **kwargs: Any) -> None:
        super().warning(msg, *args, stacklevel=stacklevel + 1, **kwargs)
        record = logging.makeLogRecord({"msg": msg, "args": args, **kwargs.get("extra", {})})
        for handler in list(logging.getLogger(_PACKAGE.name).handlers):
            if isinstance(handler, _Collector):
                handler.handle(record)


@cache
def _convert_loggers() -> None:
    """Make each module's logger a `_Logger`, whether or not it has been imported yet.

    A level or `logging.disable` stops a message before any handler or filter sees it, and
    `logging.setLoggerClass` would reach other libraries' loggers too.
    """
    for path in _PACKAGE.rglob("*.py"):
        module = path.relative_to(_PACKAGE.parent).with_suffix("")
        logging.getLogger(".".join(module.parts)).__class__ = _Logger


class _Collector(logging.Handler):
    """Keeps each logged warning once, with its category."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.warnings: dict[str, type[Warning]] = {}

    def emit(self, record: logging.LogRecord) -> None:
        category: type[Warning] = AnalysisWarning
        if hasattr(record, "unconverged"):
            from sklearn.exceptions import ConvergenceWarning  # Scoring must start without it

            category = ConvergenceWarning
        self.warnings[record.getMessage().strip()] = category
