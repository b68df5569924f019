"""The group level."""

import logging
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path

from threadpoolctl import threadpool_limits

from bids_ecgcn.analyses.options import check_analysis, check_reports_only
from bids_ecgcn.settings import GroupSettings
from bids_ecgcn.store.group import check_replaceable, group_folder, reserved
from bids_ecgcn.store.pages import remove_orphan_pages

log = logging.getLogger(__name__)


def run_group(
    input_dir: Path | str, output_dir: Path | str, settings: GroupSettings | None = None
) -> None:
    """Analyse the participant outputs in `output_dir`, and write `group/<name>` and its page.

    `input_dir` need hold only the participants table. Any data there must be this study's.
    """
    input_dir, output_dir = Path(input_dir), Path(output_dir)
    settings = GroupSettings.given(settings)
    if settings.reports_only:
        check_reports_only(output_dir, settings)
    else:
        check_analysis(settings)
    writes = output_dir.is_dir() and not settings.dry_run
    if writes:
        remove_orphan_pages(output_dir)
    with reserved(output_dir, settings.name) if writes else nullcontext():
        check_replaceable(output_dir, settings)
        if not settings.reports_only:
            _analyse(input_dir, output_dir, settings)
        if not settings.dry_run:
            _report(output_dir, settings)


def _analyse(input_dir: Path, output_dir: Path, settings: GroupSettings) -> None:
    if not settings.dry_run and group_folder(output_dir, settings.name).is_dir():
        log.info("group/%s exists. Another --name would keep it.", settings.name)
    run: Callable[[Path, Path, GroupSettings], None]
    if settings.analysis == "identify":
        from bids_ecgcn.analyses.identification.run import run_identify as run
    elif settings.model:
        from bids_ecgcn.analyses.external.run import run_external as run
    else:
        from bids_ecgcn.analyses.prediction.run import run_classify as run
    # Between the workers' tasks too, so that no sum depends on the machine's cores.
    with threadpool_limits(1):
        run(input_dir, output_dir, settings)


def _report(output_dir: Path, settings: GroupSettings) -> None:
    from bids_ecgcn.analyses.page import write_group_page, write_methods
    from bids_ecgcn.parallel.compute import Compute
    from bids_ecgcn.report.neighbours import update_subject_pages

    write_methods(output_dir, settings.name)
    if settings.no_reports:
        update_subject_pages(output_dir)  # Those that exist must not tell of the last analysis.
    else:
        workers = Compute.local(settings.nprocs).workers
        log.info("Report: %s", write_group_page(output_dir, settings.name, workers))
