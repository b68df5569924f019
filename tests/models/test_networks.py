"""The minibatch networks against plain versions of their equations."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from bids_ecgcn.core.errors import InputError
from bids_ecgcn.core.target import TwoGroups
from bids_ecgcn.models.clips import Stretches, nearest_neighbours, random_neighbours
from bids_ecgcn.models.nets import cgcn
from bids_ecgcn.models.nets.comparators import ConvLstm, EdgeToEdge, JointLstm
from bids_ecgcn.models.registry import check_model, model_named
from tests.cohorts import inputs_of, planted, split_of
from tests.retest import geometric_twin

QUICK = {"brainnetcnn_epochs": 2, "lstm_epochs": 2, "cgcn_epochs": 1}


def noise(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("k", [1, 4, 11])
def test_cgcn_has_torch_geometrics_outputs_and_gradients(k, dtype, monkeypatch):
    monkeypatch.setattr(cgcn, "BLOCK", 100)  # So that the state is carried between blocks
    network = cgcn.CGCNet(random_neighbours(12, k, 0), 5, seed=0).to(dtype).eval()
    clips = noise(7, 3, 12, dtype=dtype).requires_grad_()
    wanted = [clips, *(each for each in network.parameters() if each.requires_grad)]
    ours, peer = (forward(clips) for forward in (network, geometric_twin(network)))
    torch.testing.assert_close(ours, peer)
    gradients = (torch.autograd.grad(each[..., 0].sum(), wanted) for each in (ours, peer))
    torch.testing.assert_close(*gradients)


def test_cgcn_has_the_published_size():
    network = cgcn.CGCNet(random_neighbours(236, 5, 0), 100, seed=0)
    assert sum(each.numel() for each in network.parameters() if each.requires_grad) == 766_844


def test_the_graph_holds_the_highest_signed_correlations():
    rng = np.random.default_rng(0)
    series = rng.normal(size=(80, 9)) @ rng.normal(size=(9, 9))
    expected = np.sort(np.argsort(-np.corrcoef(series.T), axis=1)[:, 1:4])
    np.testing.assert_array_equal(nearest_neighbours(Stretches.of([series]), 3), expected)
    for region, row in enumerate(random_neighbours(9, 20, 0)):
        assert sorted(row) == [n for n in range(9) if n != region]


def test_edge_to_edge_is_a_row_filter_plus_a_column_filter():
    layer, maps = EdgeToEdge(6, 2, 3, torch.Generator()), noise(4, 2, 6, 6)
    rows = functional.conv2d(maps, layer.rows.weight.view(3, 2, 1, 6), layer.rows.bias)
    columns = functional.conv2d(maps, layer.columns.view(3, 6, 2, 1).transpose(1, 2))
    torch.testing.assert_close(layer(maps.transpose(1, 2)).transpose(1, 2), rows + columns)


def test_conv_lstm_is_an_lstm_that_also_reads_the_next_region():
    layer, frames = ConvLstm(2, 3, torch.Generator()), noise(5, 2, 4, 6)
    cell = torch.nn.LSTMCell(2 + 2 + 3, 3)
    own, own_hidden, following = layer.weight.detach().split([2, 3, 5], dim=1)
    cell.weight_ih.data, cell.weight_hh.data = torch.cat([own, following], 1), own_hidden
    cell.bias_ih.data, cell.bias_hh.data = layer.bias.data, torch.zeros(12)
    state = torch.zeros(24, 3), torch.zeros(24, 3)
    for frame, output in zip(frames.permute(0, 2, 3, 1), layer(frames), strict=True):
        beside = torch.cat([frame, state[0].view(4, 6, 3)], dim=2).roll(-1, dims=1)
        beside[:, -1] = 0
        state = cell(torch.cat([frame, beside], dim=2).view(24, -1), state)
        torch.testing.assert_close(output.permute(1, 2, 0).reshape(24, 3), state[0])


def test_lstm_dg_learns_to_generate_a_predictable_signal():
    rng = np.random.default_rng(0)
    phases = rng.uniform(0, 6, (12, 1, 1))
    waves = np.sin(0.5 * np.arange(120)[:, None] + phases) + 0.1 * rng.normal(size=(12, 120, 4))
    split = split_of(np.arange(12), np.arange(12) % 2, 0)
    fits = [
        model_named("lstm-dg").fit_many(
            inputs_of(list(each), lstm_window=8, lstm_epochs=10), [split]
        )[0]
        for each in (waves, rng.permuted(waves, axis=1))
    ]
    assert fits[0].losses[-1] < 0.4 < 0.9 < fits[1].losses[-1]
    assert (JointLstm(4, 0).memberships >= 0).all()


@pytest.mark.parametrize("name", ["pearson+brainnetcnn", "lstm-dg", "cgcn"])
def test_a_split_depends_on_its_own_seed_alone(name):
    series, labels = planted(10, 5, 40)
    splits = [split_of(np.arange(8), labels[:8], seed) for seed in (1, 2, 3)]
    state = torch.get_rng_state()
    together = model_named(name).fit_many(inputs_of(series, workers=2, **QUICK), splits)
    (alone,) = model_named(name).fit_many(inputs_of(series, **QUICK), splits[2:])
    np.testing.assert_array_equal(together[2].scores, alone.scores)
    assert not np.array_equal(together[0].scores, alone.scores)
    assert torch.equal(state, torch.get_rng_state())
    assert alone.train_seconds > 0 and alone.test_seconds > 0


@pytest.mark.parametrize("name", ["lstm-dg", "cgcn"])
@pytest.mark.parametrize("every", [2, 9])
def test_heavy_censoring_shortens_the_clips_and_says_so(name, every):
    series, labels = planted(8, 5, 45)
    for each in series:
        each[::every] = np.nan
    series[7][::2] = np.nan
    (fit,) = model_named(name).fit_many(
        inputs_of(series, **QUICK), [split_of(np.arange(6), labels[:6], 0)]
    )
    assert fit.chosen["frames"] == every - 1
    assert len(fit.notes) == 1 + (every > 2)
    assert np.isfinite(fit.scores).all()


@pytest.mark.parametrize("name", ["lstm-dg", "cgcn"])
def test_unknown_gaps_are_refused(name):
    with pytest.raises(InputError, match="which volumes are neighbours"):
        check_model(name, model_named(name), TwoGroups(np.array([0, 1])), gaps_known=False)
