"""The results of an analysis, whether they were just computed or are read from an output folder."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import pandas as pd

from bids_ecgcn.api.messages import python_errors
from bids_ecgcn.core.errors import InputError, listing
from bids_ecgcn.report.page import render
from bids_ecgcn.report.results import OutcomeResults, read_results

_MAIN_TABLES = ("predictions", "metrics", "comparisons", "relevance", "verdicts")


@dataclass(frozen=True, eq=False, repr=False)
class Results:
    """The tables of `group`, as data frames; `tables` holds all of them by name.

    One of the five main tables that the analysis does not have is empty.
    """

    predictions: pd.DataFrame
    metrics: pd.DataFrame
    comparisons: pd.DataFrame
    relevance: pd.DataFrame
    verdicts: pd.DataFrame
    tables: dict[str, pd.DataFrame]
    analysis: OutcomeResults = field(kw_only=True)  # The same, as the report and the plots take it

    @classmethod
    def of(cls, analysis: OutcomeResults) -> Self:
        tables = {name: analysis.table(name) for name in analysis.table_names}
        main = {name: tables.get(name, pd.DataFrame()) for name in _MAIN_TABLES}
        return cls(**main, tables=tables, analysis=analysis)

    def __repr__(self) -> str:
        verdicts = "" if self.verdicts.empty else self._summary().to_string(index=False)
        parts = [self._heading(), verdicts, f"Tables: {', '.join(self.tables)}"]
        return "\n".join(filter(None, parts))

    def _repr_html_(self) -> str:
        """What a notebook shows."""
        return render(
            "notebook.html",
            heading=self._heading(),
            verdicts=self._summary(),
            statements=self.verdicts.get("statement", pd.Series()).head(1).tolist(),
            tables=list(self.tables),
        )

    def _heading(self) -> str:
        analysis = self.analysis
        about = " versus ".join(analysis.groups.values()) or analysis.outcome
        if analysis.period:
            about += f", change {analysis.period}"
        return f"{about}: {analysis.sample}{', simulated' if analysis.simulated else ''}"

    def _summary(self) -> pd.DataFrame:
        columns = ["model", "verdict", self.analysis.metric, "ci_low", "ci_high"]
        return self.verdicts.filter(columns).round(3)


@python_errors
def load_results(output_dir: Path | str, name: str = "main") -> Results:
    """Open the results that the group level wrote, for your own questions and for `plotting`.

    Parameters
    ----------
    output_dir : path
        The OUTPUT_DIR of the command. Only its folder `group/<name>` is read.
    name : str
        The analysis's `--name`. It may be a cross-validation, or a test of a saved model.

    Returns
    -------
    Results
        As from `cross_validate`. A notebook shows it as the models' verdicts.

    Examples
    --------
    >>> from bids_ecgcn import GroupSettings, ParticipantSettings, load_results, run_group
    >>> from bids_ecgcn import run_participant
    >>> from pathlib import Path
    >>> from bids_ecgcn.demo import simulate
    >>> data = simulate(Path("simulated"), subjects=12, volumes=130)
    >>> settings = ParticipantSettings(atlas=data.atlas, no_reports=True)
    >>> summary = run_participant("simulated", "simulated_out", settings)
    >>> settings = GroupSettings(models=["tangent+ridge"], folds=3, repeats=1, no_reports=True)
    >>> run_group("simulated", "simulated_out", settings)
    >>> results = load_results("simulated_out")
    >>> results.verdicts["model"].tolist()
    ['tangent+ridge']
    """
    output_dir = Path(output_dir).expanduser()
    there = sorted(path.parent.name for path in output_dir.glob("group/[!.]*/settings.json"))
    if not there:
        raise InputError(
            f"{output_dir} has no folder group/<name> with results. Give the OUTPUT_DIR on which "
            "the group level ran."
        )
    if name not in there:
        raise InputError(f"{output_dir} has no analysis named {name}; it has {listing(there)}.")
    analysis = read_results(output_dir, name)
    if not isinstance(analysis, OutcomeResults):
        raise InputError(
            f"group/{name} predicts no outcome, so it has no verdicts or connections to load. "
            f"Its tables are in {analysis.folder}."
        )
    return Results.of(analysis)
