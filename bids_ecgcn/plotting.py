"""The report's figures, for the results of `load_results` or `cross_validate`.

Each function returns its matplotlib figure. These parameters mean the same in all that have them.

Parameters
----------
results : Results
ax : matplotlib axes, optional
    Where to draw, as a panel of your own figure; give that `layout="constrained"`. By default, a
    new figure. `plt.style.use(plotting.STYLE)` gives yours the report's fonts and lines.
top : int or None
    The most connections to draw, or None for all. The two signs share them evenly, as far as each
    has any.
threshold : float
    The largest false discovery rate q that passes. With 1, every connection does.
measure : {"pearson", "ec"}
    Whose tests to draw. Effective connectivity is tested only where a model uses it.

Examples
--------
>>> import numpy as np
>>> from bids_ecgcn import GroupSettings, cross_validate, plotting
>>> series = np.random.default_rng(0).normal(size=(40, 100, 6))
>>> series[::2, :, 1] += series[::2, :, 0]
>>> settings = GroupSettings(folds=4, repeats=1)
>>> results = cross_validate(series, [1, 0] * 20, models="pearson+ridge", settings=settings)
>>> figure = plotting.plot_connections(results, top=10)
>>> figure.savefig("connections.pdf")
"""

from collections.abc import Callable
from functools import wraps
from typing import Any, Concatenate, ParamSpec

from matplotlib.figure import Figure

from bids_ecgcn.api.messages import python_errors
from bids_ecgcn.api.results import Results
from bids_ecgcn.core.errors import InputError
from bids_ecgcn.report.edges import figure_caveat
from bids_ecgcn.report.figures.drawing import STYLE, styled, write_caveat
from bids_ecgcn.report.plots import connections, scores
from bids_ecgcn.report.results import OutcomeResults

__all__ = [
    "STYLE",
    "brain_image",
    "plot_brain",
    "plot_calibration",
    "plot_component",
    "plot_confusion",
    "plot_connections",
    "plot_glass_brain",
    "plot_matrix",
    "plot_models",
    "plot_networks",
    "plot_roc",
    "plot_scores",
    "plot_values",
]

Options = ParamSpec("Options")


def _public(
    plot: Callable[Concatenate[OutcomeResults, Options], Any],
    caveat: Callable[[Any, str | None], str] | None = None,
) -> Callable[Concatenate[Results, Options], Any]:
    """A function of the report, for `Results`. A figure gets the page's style and its caveat."""

    @wraps(plot, assigned=("__name__", "__qualname__", "__doc__"))
    def call(results: Results, *args: Any, **options: Any) -> Any:
        if not isinstance(results, Results):
            raise InputError(
                f"{plot.__name__} takes what load_results or cross_validate returns, and not a "
                f"{type(results).__name__}."
            )
        with styled():
            drawn = plot(results.analysis, *args, **options)
            if caveat:
                text = caveat(results.analysis, options.get("model"))
                write_caveat(options.get("ax") or drawn, text, results.analysis.simulated)
        if caveat and options.get("ax") is None:
            _hand_to_pyplot(drawn)
        return drawn

    return python_errors(call)


def _hand_to_pyplot(figure: Figure) -> None:
    """So that a notebook and `plt.show` show it."""
    import matplotlib.pyplot as plt

    adopt: Any = lambda **_: figure  # noqa: E731
    plt.figure(FigureClass=adopt)


plot_roc = _public(scores.plot_roc, scores.caveat)
plot_scores = _public(scores.plot_scores, scores.caveat)
plot_confusion = _public(scores.plot_confusion, scores.caveat)
plot_calibration = _public(scores.plot_calibration, scores.caveat)
plot_models = _public(scores.plot_models, scores.caveat)
plot_connections = _public(connections.plot_connections, figure_caveat)
plot_glass_brain = _public(connections.plot_glass_brain, figure_caveat)
plot_component = _public(connections.plot_component, figure_caveat)
plot_networks = _public(connections.plot_networks, figure_caveat)
plot_matrix = _public(connections.plot_matrix, figure_caveat)
plot_brain = _public(connections.plot_brain, figure_caveat)
plot_values = _public(connections.plot_values, figure_caveat)
brain_image = _public(connections.brain_image)
