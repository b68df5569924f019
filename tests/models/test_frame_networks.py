"""The networks that score clips: their equations, their one pass, and when their training stops."""

from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.signal import lfilter
from scipy.special import log_softmax, logsumexp

from bids_ecgcn import GroupSettings
from bids_ecgcn.core.work import WorkFolder
from bids_ecgcn.models.clips import Stretches, random_neighbours
from bids_ecgcn.models.nets.cgcn import CGCNet
from bids_ecgcn.models.nets.frames import FrameClassifier
from bids_ecgcn.models.nets.training import Schedule, Stopping, train_until_flat
from bids_ecgcn.models.windowed import network_on
from tests.retest import scanner

GRAPH = random_neighbours(6, 2, 0)


def classifier_of(layers, restart=5):
    options = GroupSettings(cgcn_layers=layers, restart_frames=restart)
    return FrameClassifier(network_on(GRAPH, 3, options, 0), options, "cpu")


def scrambled(network):
    generator = torch.Generator().manual_seed(0)
    for each in network.parameters():
        each.data += 0.3 * torch.randn(each.shape, generator=generator)
    return network.eval()


def test_the_regional_network_follows_its_equations():
    network = scrambled(classifier_of("regional").network).double()
    weights = {name: each.numpy() for name, each in network.state_dict().items()}
    clip, states = np.random.default_rng(0).normal(size=(7, 6)), []
    for region, memories in enumerate(np.tanh(weights["memories"]).reshape(6, -1)):
        for own, a in zip(weights["filters"][region], memories, strict=True):
            y = clip[:, [region, *GRAPH[region]]] @ own
            states.append([y[0], *lfilter([np.sqrt(1 - a**2)], [1, -a], y[1:], zi=[a * y[0]])[0]])
    features = np.square(states).T / np.sqrt(1 + 1e-5)
    expected = 3 / np.sqrt(96) * features @ weights["readout.weight"].T + weights["readout.bias"]
    np.testing.assert_allclose(network(torch.tensor(clip)[:, None]).detach()[:, 0], expected)


def test_the_papers_preset_gives_the_papers_layers():
    assert isinstance(network_on(GRAPH, 3, GroupSettings.paper(), 0), CGCNet)


@settings(max_examples=15, derandomize=True, deadline=None)
@given(
    st.sampled_from(["regional", "paper"]),
    st.sampled_from([0, 1, 5]),
    st.lists(st.integers(1, 17), min_size=1, max_size=4, unique=True),
)
def test_one_pass_scores_every_length_as_each_clip_alone(layers, restart, lengths):
    classifier, series = classifier_of(layers, restart), scanner(1, 6)(0, 40)
    series[[8, 30]] = np.nan
    scan, network = Stretches.of([series]), scrambled(classifier.network)

    def alone(*stretches):
        clips = [torch.tensor(scan.values[start : start + n])[:, None] for start, n in stretches]
        pieces = [piece for clip in clips for piece in clip.split(restart or len(clip))]
        outputs = torch.cat([network(piece) for piece in pieces]).detach().numpy()[:, 0]
        if layers == "paper":
            return logsumexp(outputs, axis=0) - np.log(len(outputs))
        return log_softmax(outputs.mean(axis=0))

    whole = alone(*zip(scan.starts, scan.lengths, strict=True))
    np.testing.assert_allclose(classifier.whole(scan), whole, atol=1e-4)
    expected = [[alone((start, n)) for start in scan.tiled(n)] for n in lengths]
    convolve, seen = network.convolve, []
    network.convolve = lambda frames: seen.append(len(frames)) or convolve(frames)
    found = classifier.scores(scan, [(scan.tiled(n), n) for n in lengths])
    np.testing.assert_allclose(np.concatenate(found), np.concatenate(expected), atol=1e-4)
    assert sum(seen) <= len(scan.values)


@pytest.mark.parametrize(("most", "epochs", "kept"), [(99, 9, 7), (6, 6, 6)])
def test_training_stops_at_the_third_flat_epoch_and_keeps_the_best(most, epochs, kept):
    network, seen = torch.nn.Linear(1, 1), []

    def check():
        seen.append(network.bias.item())
        return [5, 5, 5, 4, 4.1, 3, 2, 2.5, 2, 1][len(seen) - 1]

    schedule, stopping = Schedule(most, 2, 0.1), Stopping(check)
    history = train_until_flat(
        network, lambda _: network.bias.sum(), lambda _: np.arange(4), schedule, 0, stopping
    )
    assert (len(history.losses), history.kept) == (epochs, kept)
    assert network.bias.item() == seen[kept - 1]
    np.testing.assert_allclose(-np.diff(seen)[3:5], [0.2, 0.06], rtol=1e-3)  # The rate was cut


@pytest.mark.parametrize("layers", ["regional", "paper"])
def test_training_goes_on_from_a_checkpoint_to_the_same_weights(layers, tmp_path, monkeypatch):
    monkeypatch.setattr("bids_ecgcn.models.nets.frames.LEAST_STEPS", 2)
    run = scanner(3, 6)
    data, people = Stretches.of([run(person) for person in range(3)]), np.arange(3)

    def trained(epochs, store=None):
        classifier = classifier_of(layers)
        stopping = Stopping(
            lambda: classifier.held_back_loss(data, people, 20), work=WorkFolder(store)
        )
        classifier.fit(data, people, 20, epochs, 0, stopping)
        scores = classifier.scores(data, [(data.tiled(20), 20)])
        return scores, classifier.network.state_dict()

    store = tmp_path
    trained(2, store)
    unbroken = trained(4)
    torch.testing.assert_close(trained(4, store), unbroken, rtol=0, atol=0)
    torch.testing.assert_close(trained(4, store), unbroken, rtol=0, atol=0)  # No epoch is left


def test_growing_too_sure_does_not_raise_the_held_back_loss():
    classifier, run = classifier_of("regional"), scanner(3, 6, 0.2)
    early, late = Stretches.of([run(person, 400) for person in range(3)]).divided(0.3)
    classifier.fit(early, np.arange(3), 20, 10, 0)
    before = classifier.held_back_loss(late, np.arange(3), 20)
    for each in classifier.network.readout.parameters():
        each.data *= 10
    assert classifier.held_back_loss(late, np.arange(3), 20) == pytest.approx(before, abs=1e-3)
    assert before < 0.9 * np.log(3)


def test_a_step_learns_from_many_people():
    classifier, run, seen = classifier_of("regional"), scanner(30, 6), []
    data, blended = Stretches.of([run(person, 100) for person in range(30)]), Stretches.blended

    def watched(self, pieces, *others):
        seen.append(len(set(self.owners[pieces])))
        return blended(self, pieces, *others)

    with patch.object(Stretches, "blended", watched):
        classifier.fit(data, np.arange(30) % 3, 100, 1, 0)
    assert min(seen) > 20
