"""What an analysis tells its page and its methods text, besides its tables.

An analysis builds one `AnalysisRecord`, which is stored as "Resolved" in settings.json: what the
settings' defaults came to for this cohort. The report reads it back into the same class.

A field is stored under its name in CamelCase, in the order of the fields. To add one, declare it
with a default, which then serves for the results of earlier releases. A field whose default is
None is left out of the file while it is None.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Self, get_args


@dataclass(frozen=True, kw_only=True)
class Record:
    """A JSON object with named fields."""

    def as_json(self) -> dict[str, Any]:
        content = {}
        for each in fields(self):
            value = getattr(self, each.name)
            if value is not None or each.default is not None:
                content[_key(each.name)] = _as_json(value)
        return content

    @classmethod
    def from_json(cls, content: Mapping[str, Any], **given: Any) -> Self:
        """Take the keys that are fields, and `given` in their place. Other keys are ignored."""
        stored = {
            each.name: _from_json(content[_key(each.name)], each.type)
            for each in fields(cls)
            if _key(each.name) in content
        }
        return cls(**stored | given)


@dataclass(frozen=True, kw_only=True)
class RunsRecord(Record):
    """The distinct values among the runs that were read. Its keys follow the analysis's own."""

    spaces: Sequence[str]
    tasks: Sequence[str]  # An empty text stands for a run without one
    sessions: Sequence[str]  # Likewise
    repetition_times: Sequence[float]
    # Both True and False where the runs differ. Format 1 did not record these.
    repetition_time_known: Sequence[bool] | None = None
    motion_known: Sequence[bool] | None = None


@dataclass(frozen=True, kw_only=True)
class GroupEcRecord(Record):
    """The solution of the whole cohort's group effective connectivity."""

    alpha: float
    duality_gap: float
    converged: bool
    density: float  # The share of the possible connections that was kept


@dataclass(frozen=True, kw_only=True)
class OrientationRecord(Record):
    """The test of the connections' directions, as in the sidecar of orientation.tsv."""

    false_discovery_rate: float
    pairs: int
    oriented: int
    input_skew: float | None = None
    input_skew_p: float | None = None
    split_half_agreement: float | None = None
    split_half_agreement_where_oriented: float | None = None


@dataclass(frozen=True, kw_only=True)
class TargetRecord(Record):
    """What was predicted. These are the keys of `Target.record`."""

    target: str  # `Target.kind`
    label_column: str
    people: int
    scans: int | None = None  # Where there are more than people
    groups: Mapping[str, int] | None = None  # The size of each
    case: str | None = None  # These four are for two groups
    control: str | None = None
    cases: int | None = None
    controls: int | None = None
    unit: str | None = None  # Of a number
    # The rest are not of `Target.record`, but of `enrolment.outcome_record`.
    column_units: Mapping[str, str] = field(default_factory=dict)
    visit_column: str | None = None  # The user's column, under --outcome-session
    other_visits_differ: bool = False  # Whether it is the scan's value, of several in the table


@dataclass(frozen=True, kw_only=True)
class PredictionRecord(TargetRecord):
    """A cross-validation."""

    by_session: bool  # Whether a row is a session, so that a person may have several
    models: Mapping[str, str]  # "inductive" or "transductive", with the primary model first
    model_parts: Mapping[str, Sequence[str]]
    model_methods: Sequence[str]  # Sentences of models that describe themselves
    linear_baseline: str | None
    explainable: Sequence[str]  # The models whose connections may be interpreted
    phenotypes: Sequence[str]  # Those of the GCN's population graph
    neighbours_by: Sequence[str]  # Those of the graph of ecgcn-plus
    gaps_known: bool
    demographics: Sequence[str]  # The columns of that baseline
    confounds: Sequence[str]
    edges_given: Sequence[str]  # The covariates of the tests of connections
    permuted_within: str | None = "site"  # Release 0.2.0 knew no other batch
    within_people: bool
    confounded_by: Sequence[str]
    take_features: Sequence[str]  # The models that use `features`
    features: Sequence[str]  # The study's own measures
    families: Sequence[str]  # The columns whose members share a fold
    look_alikes: bool = False  # Whether people with like connectivity counted as families
    folds: int
    repeats: int
    atlas: str
    atlases: Sequence[str]
    regions: int
    pooled_sessions: int  # People whose runs came from several sessions
    robustness_skipped: Mapping[str, str] | None = None  # The reason, by kind of variant
    group_ec: GroupEcRecord | None = None
    orientation: OrientationRecord | None = None


@dataclass(frozen=True, kw_only=True)
class DiscoveryRecord(Record):
    """The design of the study that a saved model comes from."""

    confounds: Sequence[str]
    folds: int
    repeats: int


@dataclass(frozen=True, kw_only=True)
class ValidationRecord(TargetRecord):
    """A saved model's test on a new cohort. Fields of `PredictionRecord` mean the same here."""

    scored: int
    labelled: int
    tested: bool  # False where too few outcomes are known, so that there are only scores
    no_outcome_column: str | None = ""  # A warning
    by_session: bool
    models: Mapping[str, str]
    model_parts: Mapping[str, Sequence[str]]
    saved_model: Mapping[str, Any]  # Its own study, under the keys of its model.json
    discovery: DiscoveryRecord | None = None  # None if the model was saved without its findings
    phenotypes_used: Sequence[str]
    no_phenotype_column: str | None = ""  # A warning
    compared_with_training: str  # "scans", "ids" or "nothing"
    overlapping: int  # Left out for having been in training
    suspected: int = 0  # Left out for resembling someone in training
    recalled: bool = False
    at_training_sites: int
    confounds: Sequence[str] = ()
    confounded_by: Sequence[str] = ()
    features: Sequence[str]
    families: Sequence[str]
    look_alikes: bool = False
    repeats: int = 1
    atlas: str
    atlases: Sequence[str]
    regions: int
    too_good: bool | None = None  # Whether the result is well above the model's own study's
    may_be_training: bool | None = None


@dataclass(frozen=True, kw_only=True)
class IdentifierRecord(Record):
    """One trained model of an identification."""

    name: str
    k: int | None  # The neighbours in a network's graph
    chosen: Mapping[str, Any]  # Its tuned values
    notes: Sequence[str]


@dataclass(frozen=True, kw_only=True)
class IdentificationRecord(Record):
    """An identification of individuals."""

    models: Sequence[IdentifierRecord]
    suspects_model: IdentifierRecord
    mismatches: int | None = None  # Test scans that `suspects_model` gave to someone else
    frames: Sequence[int]  # The lengths of the clips
    people: int
    people_across_sessions: int
    test_scans: int
    atlas: str
    regions: int
    unused_regions: Sequence[str]
    repetition_time: float | None
    held_back: float  # The share of the training runs that tuned the models
    notes: Sequence[str]


@dataclass(frozen=True, kw_only=True)
class QualityRecord(Record):
    """A check of everyone's data."""

    people: int  # With a usable run
    runs_checked: int
    flagged: int  # Runs
    compared: bool  # Whether there were enough runs to tell what is usual
    fragile_regions: Sequence[str]  # Those whose signal fades in several runs
    atlas: str
    regions: int


AnalysisRecord = PredictionRecord | ValidationRecord | IdentificationRecord | QualityRecord


def _key(name: str) -> str:
    return "GroupEC" if name == "group_ec" else name.title().replace("_", "")


def _as_json(value: Any) -> Any:
    if isinstance(value, list):
        return [_as_json(each) for each in value]
    return value.as_json() if isinstance(value, Record) else value


def _from_json(value: Any, annotation: Any) -> Any:
    """Read a record, or a list of them, where the field's `annotation` names its class."""
    for kind in (annotation, *get_args(annotation)):
        if kind in Record.__subclasses__():
            if isinstance(value, list):
                return [kind.from_json(each) for each in value]
            return kind.from_json(value)
    return value
