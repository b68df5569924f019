import copy

import numpy as np
import pandas as pd
import pytest
import torch

from bids_ecgcn.models.gcn import GCN, GRID, phenotype_agreement, population_graph
from bids_ecgcn.models.nets import chebyshev
from bids_ecgcn.models.nets.training import AdamGroup, Dropout, train_full_batch
from bids_ecgcn.settings import GroupSettings
from tests.cohorts import inputs_of, people, planted, split_of

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*:DeprecationWarning")


def problem(**options):
    settings = GroupSettings(hidden=5, **options)
    features = np.random.default_rng(0).normal(size=(12, 4))
    agreement = phenotype_agreement(people(12), ["age", "sex"], settings)
    graph = population_graph(features, agreement, settings)
    network = chebyshev.PopulationNetwork(4, 1, settings.chebyshev_order, settings, 0).eval()
    return settings, torch.tensor(features, dtype=torch.float32), graph, network


def peer_of(network, graph):
    """The same network from torch-geometric's layers, and its parameters.

    In double precision: its eigenvalue search starts at random, which shows in single precision.
    """
    from torch_geometric.data import Data
    from torch_geometric.nn import ChebConv
    from torch_geometric.transforms import LaplacianLambdaMax
    from torch_geometric.utils import dense_to_sparse

    index, weight = dense_to_sparse(torch.tensor(graph.weights))
    data = Data(edge_index=index, edge_attr=weight, num_nodes=12)
    largest = LaplacianLambdaMax("sym", is_undirected=True)(data).lambda_max
    layers = []
    for ours in (network.first, network.head):
        inputs, outputs = ours.weights()[0].shape
        layer = ChebConv(inputs, outputs, ours.order + 1).double()
        for linear, each in zip(layer.lins, ours.weights(), strict=True):
            linear.weight.data = each.detach().T.double()
        layers.append(layer)

    def forward(x):
        hidden = layers[0](x.double(), index, weight, lambda_max=largest).relu()
        return layers[1](hidden, index, weight, lambda_max=largest)

    return forward, layers


@pytest.mark.parametrize("head", ["dense", "chebyshev"])
def test_training_matches_torch_geometric(head):
    settings, features, graph, network = problem(head=head, dropout=0, epochs=8, weight_decay=0.05)
    forward, (first, last) = peer_of(network, graph)
    laplacian = torch.tensor(graph.laplacian())
    torch.testing.assert_close(network(features, laplacian), forward(features).diff().float())

    labels = np.arange(9) % 2
    groups = [{"params": first.parameters(), "weight_decay": 0.05}, {"params": last.parameters()}]
    optimiser, losses = torch.optim.Adam(groups, lr=0.05), []
    for _ in range(8):
        optimiser.zero_grad()
        loss = torch.nn.functional.cross_entropy(forward(features)[:9], torch.tensor(labels))
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    split = split_of(np.arange(9), labels, 0)
    ours = chebyshev.TrainedNetwork.fit(features.numpy(), graph.laplacian(), split, settings, "cpu")
    np.testing.assert_allclose(ours.history.losses, losses, atol=1e-4)
    expected = forward(features).softmax(1)[:, 1].detach()
    np.testing.assert_allclose(ours.scores(features.numpy()), expected, atol=1e-4)


def test_a_layer_takes_dense_sparse_and_low_rank_graphs_alike():
    rng = np.random.default_rng(0)
    vectors = torch.tensor(np.linalg.qr(rng.normal(size=(9, 2))).Q, dtype=torch.float32)
    graph = chebyshev.LowRank(vectors, torch.tensor([0.9, -0.5]), 0.1)
    matrix = vectors @ torch.diag(graph.values) @ vectors.T + 0.1 * torch.eye(9)
    layer = chebyshev.ChebyshevLayer(3, 4, 1, rng)
    features = torch.tensor(rng.normal(size=(9, 3)), dtype=torch.float32)
    own, neighbours = layer.weights()
    for each in (graph, matrix, matrix.to_sparse()):
        expected = features @ own + matrix @ features @ neighbours
        torch.testing.assert_close(layer(features, each), expected)


def test_full_batch_training_takes_the_steps_of_torchs_adam():
    values = torch.randn(20, 3, generator=torch.Generator().manual_seed(0))
    ours = torch.nn.Linear(3, 1)
    theirs = copy.deepcopy(ours)
    rates = [0.1, 0.05, 0.2]
    groups = [AdamGroup.of([ours.weight], 0.3), AdamGroup.of([ours.bias])]
    train_full_batch(ours, groups, lambda: ours(values).square().mean(), rates)
    peers = [{"params": [theirs.weight], "weight_decay": 0.3}, {"params": [theirs.bias]}]
    optimizer = torch.optim.Adam(peers, fused=True)
    for rate in rates:
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.zero_grad()
        theirs(values).square().mean().backward()
        optimizer.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    assert not ours.training


@pytest.mark.parametrize("order", [0, 1, 3])
@pytest.mark.parametrize("head", ["dense", "chebyshev"])
def test_relevance_equals_finite_differences_of_a_subjects_own_output(head, order):
    _, features, graph, network = problem(head=head, chebyshev_order=order)
    network.double()
    values = features.double()
    laplacian = torch.tensor(graph.laplacian()).double()
    expected = np.empty((12, 4))
    for subject, feature in np.ndindex(12, 4):
        step = torch.zeros_like(values)
        step[subject, feature] = 1e-6
        change = network(values + step, laplacian) - network(values - step, laplacian)
        expected[subject, feature] = change[subject].item() / 2e-6
    np.testing.assert_allclose(network.own_gradients(values, laplacian, 0), expected, atol=1e-6)


def test_graph_is_equation_two():
    phenotypes = pd.DataFrame({"age": [8.1, 10.1, 9, np.nan], "sex": ["F", "F", "M", None]})
    settings = GroupSettings(sigma=1)
    agreement = phenotype_agreement(phenotypes, ["age", "sex"], settings)
    graph = population_graph(np.array([[0.0], [1], [3], [0]]), agreement, settings)
    expected = np.zeros((4, 4))
    expected[0, 1], expected[0, 2], expected[1, 2] = np.exp([-1 / 2, -9 / 2, -4 / 2])
    np.testing.assert_allclose(graph.weights, expected + expected.T)
    assert "no neighbour" in graph.notes[0]
    assert not graph.laplacian()[3, :3].any()


def test_gamma_and_correlation_distance():
    phenotypes = pd.DataFrame({"IQ": [100.0, 109, 111]})
    settings = GroupSettings(gamma=["iq=10"], distance="correlation")
    features = np.random.default_rng(0).normal(size=(3, 6))
    graph = population_graph(features, phenotype_agreement(phenotypes, ["IQ"], settings), settings)
    distances = 1 - np.corrcoef(features)
    kernel = np.exp(-(distances**2) / 2 / (distances.sum() / 6) ** 2)
    np.testing.assert_allclose(graph.weights, kernel * [[0, 1, 0], [1, 0, 1], [0, 1, 0]])


def fit_one(model, **settings):
    series, labels = planted(30)
    split = split_of(np.arange(24), labels[:24], 0)
    return model.fit_many(inputs_of(series, epochs=20, **settings), [split])[0], labels


def test_a_collapsed_kernel_is_reported_and_still_scores():
    fit, labels = fit_one(GCN("pearson"), sigma=1e-4)
    assert "collapsed" in fit.notes[0]
    assert fit.scores[labels == 1].min() > fit.scores[labels == 0].mean()


def test_an_empty_selection_gives_the_share_of_cases():
    fit, labels = fit_one(GCN("ec", lasso=True), lasso_alpha=10)
    assert (fit.scores == labels[:24].mean()).all()
    assert "No connection was selected" in fit.notes[0]


def test_grid_search_records_a_choice_that_reproduces_its_scores():
    fit, _ = fit_one(GCN("ec", lasso=True), grid_search=True, inner_folds=2)
    again, _ = fit_one(GCN("ec", lasso=True), inner_folds=2, **{k: fit.chosen[k] for k in GRID})
    np.testing.assert_array_equal(fit.scores, again.scores)


def test_dropout_keeps_its_rate_and_the_mean():
    dropped = Dropout(0.3, 2)(torch.ones(100_000))
    assert (dropped == 0).float().mean().item() == pytest.approx(0.3, abs=0.01)
    assert dropped.mean().item() == pytest.approx(1, abs=0.01)
    torch.testing.assert_close(dropped, Dropout(0.3, 2)(torch.ones(100_000)))


@pytest.mark.parametrize("sigma", ["mean", 1e-9])
def test_a_large_graphs_laplacian_reaches_one(sigma):
    features = np.random.default_rng(0).normal(size=(520, 3))
    graph = population_graph(features, np.ones((520, 520)), GroupSettings(sigma=sigma))
    assert np.linalg.eigvalsh(graph.laplacian())[-1] == pytest.approx(1, abs=1e-4)
