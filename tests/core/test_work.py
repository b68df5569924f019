import io
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from bids_ecgcn.core import pieces, work
from bids_ecgcn.core.data import Edges
from bids_ecgcn.core.packing import Packed, read_packed
from bids_ecgcn.core.work import WorkFolder


def unpacked(packed):
    file = io.BytesIO()
    packed.write(file, "name")
    file.seek(0)
    return read_packed(file, "name")


@given(
    arrays.arrays(
        st.sampled_from(["f4", "f8", "i8", "u1", "?"]), arrays.array_shapes(min_dims=0, min_side=0)
    ),
    st.randoms(),
)
def test_an_array_comes_back_with_its_values_and_its_order_in_memory(values, random):
    values = values.transpose(random.sample(range(values.ndim), values.ndim))
    found = unpacked(Packed(values))
    np.testing.assert_array_equal(found, values, strict=True)
    assert found.ravel("K").tobytes() == values.ravel("K").tobytes()


def test_a_nest_keeps_its_types_and_shares_what_it_shared(monkeypatch):
    monkeypatch.setattr(pieces, "MAPPED_FROM_MB", 0)
    table = np.ones(3)
    nest = {"a": [Edges(3, True), (np.float32(0.1), np.nan, None, "list")], 2: (table, table)}
    found = unpacked(Packed(nest))
    assert repr(found) == repr(nest)
    assert found[2][0] is found[2][1] and not found[2][0].flags.owndata


def test_nothing_is_built_but_this_packages_dataclasses(tmp_path):
    for module, name in [("pathlib", "Path"), ("bids_ecgcn.core.work", "Path")]:
        packed = Packed(None)
        packed.nest = ["dataclass", module, name, ["dict"]]
        with pytest.raises(ValueError, match="not one of"):
            unpacked(packed)
    WorkFolder(tmp_path).save(("other",), np.array([tmp_path]))
    assert not list(tmp_path.iterdir())


def test_every_flipped_bit_and_every_cut_is_noticed(tmp_path):
    folder = WorkFolder(tmp_path)
    folder.save(("entry",), {"values": np.arange(3.0), "seconds": 1.5})
    (path,) = tmp_path.iterdir()
    whole = path.read_bytes()
    for position in range(len(whole)):
        flipped = bytearray(whole)
        flipped[position] ^= 1 << position % 8
        for damaged in (flipped, whole[:position]):
            path.write_bytes(damaged)
            assert folder.load(("entry",)) is None
    path.write_bytes(whole)
    assert folder.load(("entry",))["seconds"] == 1.5


def test_work_of_other_code_or_another_scope_is_not_taken(tmp_path, monkeypatch):
    folder = WorkFolder(tmp_path)
    folder.save(("entry",), 1)
    assert folder.within("other").get(("entry",), lambda: 2) == 2
    assert folder.load(("entry",)) == 1
    monkeypatch.setattr(work, "code_version", lambda: "later")
    assert folder.load(("entry",)) is None


@pytest.mark.parametrize("limit", ["size", "disk", "age"])
def test_the_oldest_work_goes_and_others_files_stay(tmp_path, monkeypatch, limit):
    folder = WorkFolder.opened(tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    for n in range(4):
        folder.save(("entry", n), np.zeros(1000))
    for path in tmp_path.iterdir():
        then = time.time() - (31 if limit == "age" else 1) * 24 * 3600
        os.utime(path, (then, then))
    folder.load(("entry", 0))
    folder.load(("entry", 2))
    if limit == "size":
        monkeypatch.setattr(work, "MOST_BYTES", 20_000)
    if limit == "disk":
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=48_000))
    WorkFolder.opened(tmp_path)
    assert [n for n in range(4) if folder.load(("entry", n)) is not None] == [0, 2]
    assert (tmp_path / "notes.txt").exists()


def test_an_entry_that_would_fill_the_folder_is_not_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(work, "MOST_BYTES", 10_000)
    monkeypatch.setattr(work, "LARGE_BYTES", 1000)
    assert len(WorkFolder(tmp_path).get(("entry",), lambda: np.zeros(1000))) == 1000
    assert not list(tmp_path.iterdir())


def test_writers_readers_and_a_cleaner_never_see_half_an_entry(tmp_path):
    def job(n):
        if n % 50 == 49:
            shutil.rmtree(tmp_path / "work", ignore_errors=True)
        folder = WorkFolder.opened(tmp_path / "work")
        return folder.get(("entry", n % 3), lambda: np.full(50_000, n % 3)).mean()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(job, range(200))) == [n % 3 for n in range(200)]
