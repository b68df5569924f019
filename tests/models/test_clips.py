import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from bids_ecgcn.models.clips import Stretches

masks = st.lists(
    st.lists(st.sampled_from([True, True, True, False]), min_size=3, max_size=60).filter(
        lambda kept: sum(kept) >= 3
    ),
    min_size=1,
    max_size=3,
)


def censored(masks):
    """Stretches, and each row's time on a clock that jumps between series."""
    rng = np.random.default_rng(0)
    series = [np.where(np.c_[kept], rng.normal(size=(len(kept), 3)), np.nan) for kept in masks]
    times = np.concatenate([1000 * n + np.flatnonzero(kept) for n, kept in enumerate(masks)])
    return Stretches.of(series), times


@given(masks, st.integers(1, 8))
def test_no_clip_crosses_a_gap_and_none_is_missed(masks, frames):
    data, times = censored(masks)
    tiled, covering = data.tiled(frames), data.covering(frames)
    for clips in (tiled, covering, data.drawn(frames, np.random.default_rng(0))):
        assert (times[clips + frames - 1] - times[clips] == frames - 1).all()
    texts = ["".join("x" if each else " " for each in kept) for kept in masks]
    assert len(tiled) == sum(text.count("x" * frames) for text in texts)
    assert (np.diff(tiled) >= frames).all()
    long_enough = sum(len(word) for word in " ".join(texts).split() if len(word) >= frames)
    assert len(np.unique(covering[:, None] + np.arange(frames))) == long_enough


@given(masks)
def test_the_held_back_part_is_the_end_of_every_series(masks):
    data, _ = censored(masks)
    early, late = (part.tiled(1) for part in data.divided(0.2))
    for series, kept in enumerate(masks):
        before, after = (rows[data.owners[rows] == series] for rows in (early, late))
        assert before.max() < after.min()
        assert len(after) == np.ceil(0.2 * sum(kept))


def test_blending_keeps_the_covariance_and_stays_in_the_stretch():
    rng = np.random.default_rng(0)
    one, other = rng.normal(size=(2, 200, 1))
    series = np.vstack([one * [1, 1], [[np.nan] * 2], other * [1, -1]])
    data = Stretches.of([series])
    clips = data.tiled(10)
    blend, plain = data.blended(clips, 10, 4, rng), data.cut(clips, 10)
    correlations = [np.corrcoef(blend[:, n].T)[0, 1] for n in range(len(clips))]
    np.testing.assert_allclose(correlations, [1] * 20 + [-1] * 20, atol=1e-4)
    np.testing.assert_allclose((blend**2).sum((0, 2)), (plain**2).sum((0, 2)), rtol=1e-4)
    assert np.abs(blend - plain).mean() > 0.5


def test_a_few_short_stretches_do_not_shorten_the_clips():
    data, _ = censored([[True] * 5 + [False] + [True] * 50, [True] * 60])
    assert data.usual_length() == 50
