"""What a column's name hints at: a place of scanning, a nuisance, or a measure of the illness.

A name is evidence only where the data cannot decide. `cohort.confounds` says where that is. The
names that settle what a column is, such as `age` and `site_id`, are `columns.SYNONYMS`.
"""

import re

from bids_ecgcn.inputs.phenotypes.columns import meaning

PLACES = "site|cent(er|re)|hospital|clinic|institution|scanner|batch"
_PLACE = re.compile(rf"(\b|scan|study|mri)({PLACES})(id)?( (id|no|number|code|name|[a-z]))*$")
_IN_THE_BODY = re.compile(r"\b(pain|lesion|injury|tumou?r|stroke|stimulation|injection|onset)\b")
_NUISANCES = {  # By the phenotype that such a column can stand in for
    "age": re.compile(r"\b(pt)?age\b(?!.*(onset|diagnos|first))"),
    "mean_fd": re.compile(r"\b((mean)?fd(mean|power|jenk\w*)?|motion)\b(?!.*(sick|percep))"),
    "repetition_time": re.compile(r"\b(tr|repetition|sampling)\b"),
}
_SYMPTOMS = re.compile(
    r"\b(severity|symptoms?|ham ?[da]|hdrs|hrsd|madrs|qids|bdi|bai|phq|gad|stai|ymrs|y ?bocs|pcl"
    r"|panss|bprs|sans|saps|ados|adi|srs|scq|asrs|conners|mmse|moca|cdr|adas|updrs|cgi|gaf)\b"
)


def names_a_place(name: str) -> bool:
    """Whether it is named like a site or a batch, as `scan_center` is and `pain_site` is not."""
    words = _words(name)
    return meaning(name) == "site" or bool(_PLACE.search(words) and not _IN_THE_BODY.search(words))


def nuisances_named(name: str) -> set[str]:
    """Which of `age`, `mean_fd` and `repetition_time` it is named like."""
    return {known for known, pattern in _NUISANCES.items() if pattern.search(_words(name))}


def names_a_symptom(name: str) -> bool:
    """Whether it is named as severity, or after a common clinical scale."""
    return bool(_SYMPTOMS.search(_words(name))) and not nuisances_named(name)


def _words(name: str) -> str:
    """`MeanFD_Power` as `mean fd power`."""
    return " ".join(re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)).lower()
