"""Join runs on their columns' headers, where a tool leaves out the regions that a person lacks.

That is safe only if a header stays with its region. Headers that may merely count the columns do
not, and neither do those of another atlas.
"""

from collections import Counter
from collections.abc import Sequence

from bids_ecgcn.inputs.atlases.tables import header_numbers

LEAST_SHARED = 0.8  # A run with a smaller share of the regions may be of another atlas.
_AFNI_LABELS = ("Mean_", "NZMean_")  # 3dROIstats numbers its columns by the atlas's labels.


def all_headers(runs: Sequence[Sequence[str]]) -> list[str]:
    """The headers that any of the runs has, in the order of the fullest, or else of their numbers.

    A name that most runs lack is left out, since it is more likely a slip than a region.
    """
    fullest = max(map(list, runs), key=len)
    counts = Counter(header for headers in (fullest, *runs) for header in headers)
    counts.subtract(fullest)
    numbers = header_numbers(list(counts))
    if numbers is None:
        return [header for header, count in counts.items() if count > len(runs) / 2] or fullest
    if len(counts) == len(fullest):
        return fullest
    return [header for _, header in sorted(zip(numbers, counts, strict=True))]


def only_lacks_regions(own: Sequence[str], everyones: Sequence[str]) -> bool:
    """Whether a run's headers are the study's, but for a few regions that it can do without."""
    enough = len(own) >= LEAST_SHARED * len(everyones)
    return enough and set(own) <= set(everyones) and not may_be_counted(own)


def may_be_counted(headers: Sequence[str]) -> bool:
    """Whether they count from 0 or 1 without a gap, as those of a file with no header do."""
    numbers = header_numbers(headers)
    if numbers is None or headers[0].startswith(_AFNI_LABELS):
        return False
    return bool(numbers.min() <= 1 and numbers.max() - numbers.min() == len(headers) - 1)
