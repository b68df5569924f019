import numpy as np
import pytest

from bids_ecgcn.core import cache, pieces
from bids_ecgcn.core.cache import FeatureCache, checksum


def test_the_least_recently_used_entry_goes_and_a_pinned_one_stays(monkeypatch):
    monkeypatch.setattr(cache, "CACHE_MB", 2)
    made, features = [], FeatureCache()

    def get(key):
        return features.get(key, lambda: made.append(key) or np.zeros(2**17), pin=key == "p")

    for key in "pabacdabp":
        get(key)
    assert "".join(made) == "pabcdb"
    with pytest.raises(ValueError, match="read-only"):
        get("a")[0] = 1


def test_a_checksum_tells_shapes_and_boundaries_apart():
    values = np.arange(6.0)
    sums = [checksum(values), checksum(values.reshape(2, 3)), checksum(values[:2], values[2:])]
    assert len({*sums, checksum("a", "b"), checksum("ab")}) == 5


def test_a_large_table_is_on_disk_in_single_precision(monkeypatch):
    monkeypatch.setattr(pieces, "MAPPED_FROM_MB", 1)
    table = pieces.empty_table(1000, 300)
    table[-1] = 1 / 3
    assert isinstance(table.base, np.memmap) and not table[:-1].any()
    assert table[-1, -1] == np.float32(1 / 3)
