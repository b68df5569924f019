"""The group level: check its options, and run the analysis that they ask for."""

import logging
from collections.abc import Callable, Collection, Mapping
from contextlib import nullcontext
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from threadpoolctl import threadpool_limits

from bids_ecgcn.core.errors import InputError, listing
from bids_ecgcn.inputs.atlases import atlas_name
from bids_ecgcn.inputs.phenotypes.conditions import Condition
from bids_ecgcn.inputs.phenotypes.user_tables import name_key
from bids_ecgcn.report.index import update_index
from bids_ecgcn.report.tries import update_counts
from bids_ecgcn.settings import CommonSettings, GroupSettings, ParticipantSettings
from bids_ecgcn.settings.common import EcSettings
from bids_ecgcn.settings.group import ExclusionSettings, NewSiteSettings, TargetSettings
from bids_ecgcn.settings.model import CLIP_OPTIONS, GCN_OPTIONS, GRAPH_OPTIONS, OF_PARTS
from bids_ecgcn.settings.option import as_words, flag
from bids_ecgcn.store.derivatives import write_bidsignore
from bids_ecgcn.store.group import (
    check_replaceable,
    earlier_settings,
    group_folder,
    recorded,
    reserved,
)
from bids_ecgcn.store.history import enter
from bids_ecgcn.store.manifest import remove_orphan_pages
from bids_ecgcn.store.provenance import (
    ConfigRecord,
    add_provenance,
    checksums_of,
    warn_of_changed_files,
)
from bids_ecgcn.store.runs import RunRecord, Status, read_status
from bids_ecgcn.store.usable import with_strategy

if TYPE_CHECKING:
    from bids_ecgcn.models.base import Model


PARTICIPANTS_TABLE = ("participants_file", "id_column", "session_column")
WITH_SAVED_MODEL = (
    *("name", "describe", "correlate", "keep_together", "include"),
    *("confounds", "not_confounds", "outcome_session"),
)

log = logging.getLogger(__name__)


def run_group(
    input_dir: Path | str,
    output_dir: Path | str,
    settings: GroupSettings | None = None,
    config: ConfigRecord | None = None,
) -> None:
    """Analyse the participant outputs in `output_dir`, and write `group/<name>` and its page.

    `input_dir` need hold only the participants table. Any data there must be this study's.
    `config` is the file that the settings came from.
    """
    input_dir = Path(input_dir)
    output_dir = Path(output_dir)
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
            _analyse_on_record(input_dir, output_dir, settings, config)
        elif settings.regions:
            from bids_ecgcn.report.naming import name_regions

            name_regions(output_dir, settings.name, settings.regions, settings.dry_run)
        if not settings.dry_run:
            _report(output_dir, settings)
    if writes:
        update_counts(output_dir)
        write_bidsignore(output_dir)
        update_index(output_dir, page=not settings.no_reports)


def _analyse_on_record(
    input_dir: Path, output_dir: Path, settings: GroupSettings, config: ConfigRecord | None
) -> None:
    checksums = checksums_of(input_dir, settings)  # Now, since a table may be edited meanwhile
    if config:
        warn_of_changed_files(checksums, config)
    if settings.dry_run:
        _analyse(input_dir, output_dir, settings)
        return
    enter(output_dir, settings.name)  # The one that is about to be replaced
    _analyse(input_dir, output_dir, settings)
    add_provenance(group_folder(output_dir, settings.name), checksums, config)
    enter(output_dir, settings.name)


def _analyse(input_dir: Path, output_dir: Path, settings: GroupSettings) -> None:
    if not settings.dry_run and group_folder(output_dir, settings.name).is_dir():
        log.info("group/%s exists. Another --name would keep it.", settings.name)
    run: Callable[[Path, Path, GroupSettings], None]
    if settings.analysis == "identify":
        from bids_ecgcn.analyses.identification import run_identify as run
    elif settings.analysis == "quality":
        from bids_ecgcn.analyses.quality import run_quality as run
    elif settings.model:
        from bids_ecgcn.analyses.validation import run_external as run
    else:
        from bids_ecgcn.analyses.prediction import run_classify as run
    # One BLAS thread here as in the workers, so that no sum depends on the machine's cores.
    with threadpool_limits(1):
        run(input_dir, output_dir, settings)


def _report(output_dir: Path, settings: GroupSettings) -> None:
    from bids_ecgcn.report.group import write_group_page, write_methods
    from bids_ecgcn.report.neighbours import update_subject_pages

    write_methods(output_dir, settings.name)
    if settings.no_reports:
        update_subject_pages(output_dir)  # Else they would describe the analysis replaced.
    else:
        log.info("Report: %s", write_group_page(output_dir, settings.name))


def check_analysis(settings: GroupSettings) -> None:
    """Refuse options that the chosen analysis does not use, or that contradict each other."""
    unused = GroupSettings.unused(settings.analysis)
    if settings.analysis == "identify":
        unused |= set(PARTICIPANTS_TABLE)
    ignored = [flag(name) for name in settings.chosen() if name in unused]
    if ignored:
        raise InputError(
            f"--analysis {settings.analysis} does not use {listing(ignored)}. Leave that out, or "
            "choose another --analysis."
        )
    for text in settings.include:  # Refused before the series are read
        Condition.parse(text)
    if settings.analysis == "quality":
        return
    if settings.analysis == "identify":
        _check_identifiers(settings)
        return
    check_adaptation(settings)
    if settings.model:
        _check_saved_model(settings)
    else:
        from bids_ecgcn.models.registry import DEFAULT, models_named

        name_unused(check_models(models_named(settings.models or DEFAULT), settings))


def check_adaptation(settings: GroupSettings) -> None:
    if "adapt_with" in settings.chosen() and not settings.adapt_to_site:
        raise InputError("--adapt-with says how --adapt-to-site works; give that too.")
    if settings.adapt_to_site and not (settings.model or settings.fold_column):
        raise InputError(
            "--adapt-to-site is for sites that training did not have, and these folds mix the "
            "sites. Add --fold-column site or --model, or use --harmonize site."
        )


def _check_saved_model(settings: GroupSettings) -> None:
    parts = (ExclusionSettings, TargetSettings, NewSiteSettings)
    used = {*WITH_SAVED_MODEL, *(setting.name for part in parts for setting in fields(part))}
    used -= {setting.name for setting in fields(EcSettings)}
    ignored = [flag(name) for name in settings.chosen() if name not in used]
    if ignored:
        raise InputError(
            f"--model tests a saved model as it is and trains nothing, so {listing(ignored)} "
            "cannot apply. Leave that out, or give it to the analysis that trains the model."
        )


def _check_identifiers(settings: GroupSettings) -> None:
    from bids_ecgcn.models.identifiers import METHODS, method_names

    if not any(METHODS[name].is_network for name in method_names(settings.models)):
        name_unused([n for n in settings.chosen() if n in (*CLIP_OPTIONS, "identify_epochs")])


def check_models(models: Mapping[str, "Model"], settings: GroupSettings) -> list[str]:
    """Refuse options that seem to apply to these models but do not.

    Returns the other options that none of the models reads, which only deserve a warning.
    """
    name, primary = next(iter(models.items()))
    if settings.adjusted_for and not primary.adjusts:
        raise InputError(
            f"{name} is given no connectivity, so --harmonize and --covariates cannot adjust it. "
            "Leave them out, or put another model first in --models."
        )
    on_series = [name for name, model in models.items() if model.reads_series]
    if settings.change and on_series:
        raise InputError(
            f"{listing(on_series)} cannot take --change: it reads the volumes of a series, and two "
            "visits' volumes cannot be subtracted. Choose other --models."
        )
    if settings.change and settings.borrow:
        raise InputError(
            "A borrowed model scores one scan, and not a change, so --borrow cannot go with "
            "--change. Leave one of them out."
        )
    if settings.borrow and "plus" not in primary.parts:
        raise InputError(
            f"{name} cannot build on other models; with --borrow, put ecgcn-plus or "
            "multiview+ridge first in --models."
        )
    parts = [part for model in models.values() for part in model.parts]
    read = {option for part in parts for option in OF_PARTS.get(part, ())}
    unread = {option for options in OF_PARTS.values() for option in options} - read
    unused = [option for option in settings.chosen() if option in unread]
    misleading = ["grid_search"]
    if any(model.has_fixed_graph_network for model in models.values()):
        misleading += [*GCN_OPTIONS, *GRAPH_OPTIONS]
    refused = [flag(option) for option in unused if option in misleading]
    if refused:
        raise InputError(
            f"{listing(refused)} would not change {listing(models)}. Leave that out, or add the "
            "paper's GCN, ecgcn, to --models."
        )
    return unused


def name_unused(names: Collection[str]) -> None:
    """Warn that these options have no effect."""
    if names:
        log.warning("Not used by these models: %s.", listing(map(flag, names)))


def check_reports_only(output_dir: Path, settings: GroupSettings) -> None:
    """The page shows the analysis that is there, so no other may be asked for."""
    earlier = earlier_settings(output_dir, settings.name)
    asked = recorded(settings)
    for name in settings.chosen():
        if earlier and name in asked and name not in ("device", "regions"):
            made = earlier.get(name, getattr(GroupSettings, name))
            if as_words(made) != as_words(asked[name]):
                raise InputError(
                    f"group/{settings.name} was not made with this {flag(name)}, and "
                    "--reports-only analyses nothing. Leave out one of the two."
                )


def check_participant_options(
    output_dir: Path, given: Mapping[str, Any], settings: CommonSettings
) -> None:
    """Options of the participant level must be those that the outputs were made with."""
    asked = ParticipantSettings(**given)
    subjects = settings.participant_label
    folders = [f"sub-{label}" for label in subjects] or [p.name for p in output_dir.glob("sub-*/")]
    statuses = {folder: read_status(output_dir, folder) for folder in folders}
    if not statuses:
        return
    runs = [run for each in with_strategy(statuses, settings.denoise).values() for run in each.runs]
    runs = [run for run in runs if run.status is not Status.FAILED]
    if not runs:
        return
    for name in given:
        wanted = as_words(getattr(asked, name))
        made = sorted({word for run in runs for word in _made_with(run, name)})
        if not made and name not in asked.asked_of_images():
            continue  # It leaves no trace in the outputs
        if {_key(name, word) for word in wanted} != {_key(name, word) for word in made}:
            how = f"with {' '.join(made)}" if made else "without it"
            raise InputError(
                f"{flag(name)} applies at the participant level, and the outputs were made {how}, "
                f"not with {' '.join(wanted)}. Leave it out, or first run that level with it and "
                "with --overwrite."
            )


def _made_with(run: RunRecord, name: str) -> list[str]:
    return as_words(run.quality.space if name == "space" else run.settings.get(name))


def _key(name: str, word: str) -> str:
    """Normalise a value, so that the option as typed equals the option as recorded."""
    if name == "atlas":
        return name_key(atlas_name(word))
    if name == "space":
        return word.partition(":")[0].casefold()
    return word
