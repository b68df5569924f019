import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from bids_ecgcn.core import tables

names = st.lists(
    st.text("ab =+-@'\"é0<", min_size=1, max_size=5), min_size=2, max_size=4, unique=True
)


@given(names)
def test_any_names_come_back_and_never_start_a_formula(tmp_path_factory, names):
    path = tmp_path_factory.mktemp("tables") / "matrix.tsv"
    matrix = np.arange(len(names) ** 2.0).reshape(len(names), -1) - 2
    matrix[0, 1] = np.nan
    tables.write_matrix(path, matrix, names, {})
    read = tables.read_matrix(path)
    assert read.index.tolist() == read.columns.tolist() == names
    np.testing.assert_array_equal(read, matrix)
    seen = pd.read_csv(path, sep="\t", header=None, dtype=str, keep_default_na=False)
    assert not any(cell.strip().startswith(tuple("=+-@")) for cell in [*seen[0], *seen.iloc[0]])
    tables.write_series(path, matrix, names, {})
    assert tables.read_series(path)[1] == names


@given(
    arrays(
        "f4",
        array_shapes(min_dims=2, max_dims=2),
        elements=st.floats(width=32, allow_infinity=False),
    )
)
def test_a_series_comes_back_as_python_reads_its_digits(tmp_path_factory, series):
    path = tmp_path_factory.mktemp("tables") / "series.tsv"
    tables.write_series(path, series, [f"r{n}" for n in range(series.shape[1])], {})
    rows = [line.replace("n/a", "nan").split("\t") for line in path.read_text().splitlines()[1:]]
    expected = np.array([[float(cell) for cell in row] for row in rows], "f4")
    np.testing.assert_allclose(expected, series, rtol=1e-6)
    np.testing.assert_array_max_ulp(*map(np.nan_to_num, (tables.read_series(path)[0], expected)))
    np.testing.assert_array_equal(np.isnan(tables.read_series(path)[0]), np.isnan(series))


def test_counts_are_written_whole(tmp_path):
    tables.write_matrix(tmp_path / "t.tsv", np.array([[3, 0], [1, 12]]), ["a", "b"], {})
    assert (tmp_path / "t.tsv").read_text().splitlines()[1:] == ["a\t3\t0", "b\t1\t12"]


def test_text_stays_text(tmp_path):
    table = pd.DataFrame({"id": ["007", "NA", "=cmd()", None], "value": [-1, 0.5, np.nan, 2]})
    tables.write_table(tmp_path / "t.tsv", table, {})
    assert "'=cmd()\tn/a" in (tmp_path / "t.tsv").read_text()
    pd.testing.assert_frame_equal(tables.read_table(tmp_path / "t.tsv", text=["id"]), table)


def test_a_failed_write_keeps_the_old_file_and_leaves_nothing(tmp_path, monkeypatch):
    tables.write_text(tmp_path / "t", "old")

    def full(path, content):
        path.touch()
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(type(tmp_path), "write_bytes", full)
    with pytest.raises(OSError, match=r"Cannot write .* No space left"):
        tables.write_text(tmp_path / "t", "new")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("t", "old")]


@given(st.lists(st.floats(-1e300, 1e300, allow_subnormal=False), min_size=1))
def test_numbers_are_written_to_seven_digits(tmp_path_factory, numbers):
    path = tmp_path_factory.mktemp("tables") / "series.tsv"
    tables.write_series(path, np.array(numbers)[:, None], ["r"], {})
    for number, cell in zip(numbers, path.read_text().splitlines()[1:], strict=True):
        assert float(cell) == pytest.approx(number, rel=5.1e-7, abs=1e-302)
        assert cell != "-0.0"
        if 1e-15 < abs(number) < 1e7:
            assert float(cell) == float(f"{float(cell):.7g}")
