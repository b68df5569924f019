"""The functions that the command line shares, with errors and warnings in Python's terms."""

from pathlib import Path

from bids_ecgcn import group
from bids_ecgcn.api.messages import python_messages
from bids_ecgcn.connectivity import group_sem
from bids_ecgcn.core.data import Array
from bids_ecgcn.participant import level
from bids_ecgcn.settings import GroupSettings, ParticipantSettings
from bids_ecgcn.settings.common import EC_ALPHA, EC_TOLERANCE


@python_messages
def run_participant(
    input_dir: Path | str, output_dir: Path | str, settings: ParticipantSettings | None = None
) -> level.Summary:
    """Run the participant level. A rerun does only what is not finished.

    Parameters
    ----------
    input_dir, output_dir : path
    settings : ParticipantSettings, optional

    Returns
    -------
    Summary
        The runs that are `done`, and why others were `excluded` or `failed`.

    Examples
    --------
    >>> from bids_ecgcn import ParticipantSettings, run_participant
    >>> from pathlib import Path
    >>> from bids_ecgcn.demo import simulate
    >>> data = simulate(Path("simulated"), subjects=12, volumes=130)
    >>> settings = ParticipantSettings(atlas=data.atlas, no_reports=True)
    >>> summary = run_participant("simulated", "simulated_out", settings)
    >>> summary.failed
    {}
    """
    return level.run_participant(input_dir, output_dir, settings)


@python_messages
def run_group(
    input_dir: Path | str, output_dir: Path | str, settings: GroupSettings | None = None
) -> None:
    """Run the group level on the participant outputs, and write `group/<name>` and its page.

    Parameters
    ----------
    input_dir : path
        Where the participants table is looked for. It needs no images.
    output_dir : path
    settings : GroupSettings, optional

    Examples
    --------
    >>> from bids_ecgcn import GroupSettings, ParticipantSettings, run_group, run_participant
    >>> from pathlib import Path
    >>> from bids_ecgcn.demo import simulate
    >>> data = simulate(Path("simulated"), subjects=12, volumes=130)
    >>> settings = ParticipantSettings(atlas=data.atlas, no_reports=True)
    >>> summary = run_participant("simulated", "simulated_out", settings)
    >>> settings = GroupSettings(models=["tangent+ridge"], folds=3, repeats=1, no_reports=True)
    >>> run_group("simulated", "simulated_out", settings)
    >>> Path("simulated_out/group/main/verdicts.tsv").exists()
    True
    """
    group.run_group(input_dir, output_dir, settings)


@python_messages
def sparse_sem(
    series: Array, alpha: float = EC_ALPHA, tol: float = EC_TOLERANCE
) -> tuple[Array, float]:
    """One subject's own effective connectivity: a LASSO for each target.

    Parameters
    ----------
    series : (volume, region) array
    alpha, tol : float
        As for `GroupSparseEC`.

    Returns
    -------
    weights : (source, target) array
    duality_gap : float

    Examples
    --------
    >>> import numpy as np
    >>> from bids_ecgcn import sparse_sem
    >>> weights, gap = sparse_sem(np.random.default_rng(0).normal(size=(100, 4)))
    >>> weights.shape, bool(gap <= 1e-5)
    ((4, 4), True)
    """
    return group_sem.sparse_sem(series, alpha, tol)
