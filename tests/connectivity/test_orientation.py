import numpy as np
import pytest
from scipy.signal import lfilter

from bids_ecgcn import GroupSparseEC, group_orientation, orientation

NETSIM = ["netsim1", "netsim2", "netsim3", "netsim4"]
FEEDBACK = ["feedback1", "feedback4", "feedback5"]


def chain(subjects, seed=0, draw="exponential"):
    """0 -> 1 -> 2 and 3 -| 2, with regions of differing smoothness."""
    rng = np.random.default_rng(seed)
    x = getattr(rng, draw)(size=(subjects, 200, 6))
    for region in range(6):
        x[..., region] = lfilter([1], [1, -0.1 * region], x[..., region])
    x[..., 1] += 0.6 * x[..., 0]
    x[..., 2] += 0.6 * x[..., 1] - 0.6 * x[..., 3]
    return x


def arrows(directions):
    ends = zip(directions.sources, directions.targets, directions.oriented, strict=True)
    return {(source, target) for source, target, oriented in ends if oriented}


def known(shared, name):
    pack = np.load(shared / "data" / "known-networks" / f"{name}.npz")
    edges = pack["edges"] != 0
    return pack["series"].astype(float), edges & ~edges.T


def test_positive_evidence_means_source_to_target():
    evidence = np.mean([orientation(each) for each in chain(10)], axis=0)
    assert min(evidence[0, 1], evidence[1, 2], evidence[3, 2]) > 0
    np.testing.assert_allclose(evidence, -evidence.T, atol=1e-12)


def test_flipping_the_sign_of_a_cohort_reverses_no_arrow():
    series = chain(30)
    upright, flipped = group_orientation(series), group_orientation(-series)
    assert {(0, 1), (1, 2), (3, 2)} <= arrows(upright) == arrows(flipped)
    assert upright.skew > 0 > flipped.skew
    assert upright.halves_agree_oriented > 0.9


def test_gaussian_cohorts_get_arrows_no_more_often_than_the_fdr():
    found = [arrows(group_orientation(chain(12, seed, "normal"))) for seed in range(40)]
    assert sum(map(bool, found)) <= 2


def test_a_large_cohort_gives_no_arrow_to_an_unconnected_region_of_another_skew():
    series = np.random.default_rng(0).exponential(size=(600, 100, 3))
    series[..., 1] += series[..., 0]
    assert arrows(group_orientation(series)) == {(0, 1)}


def test_copies_of_a_subject_add_no_evidence():
    series = chain(6)
    copied = group_orientation(np.repeat(series, 5, axis=0), groups=np.repeat(np.arange(6), 5))
    np.testing.assert_allclose(copied.q, group_orientation(series).q)


@pytest.mark.parametrize(("names", "target"), [(NETSIM, 0.8), (FEEDBACK, 0.95)])
def test_single_subjects_on_known_networks(shared, names, target):
    for name in names:
        series, one_way = known(shared, name)
        assert np.mean([orientation(each)[one_way] > 0 for each in series]) >= target


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("name", NETSIM + FEEDBACK)
def test_groups_on_known_networks(shared, name, sign):
    series, one_way = known(shared, name)
    found = arrows(group_orientation(sign * series, GroupSparseEC().fit(series).support_))
    truth = set(zip(*np.nonzero(one_way), strict=True))
    assert len(truth & found) >= 0.95 * len(truth)
    assert not {(target, source) for source, target in truth} & found
