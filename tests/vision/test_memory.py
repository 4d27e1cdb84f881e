import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist

from torch_lowrank.vision.memory import LIMIT, Memory, doubt, embed


def gaussian_features(count):
    """Features whose embeddings are correlated Gaussians round one of two centres."""
    labels = torch.arange(count) % 2
    embeddings = 6 + 3 * labels[:, None] + torch.randn(count, 6).cumsum(1) / 3
    return embeddings.square()[:, :, None].expand(-1, -1, 4), labels.numpy()


def remember(count, held, mass=(1.0, 1.0)):
    features, labels = gaussian_features(count)
    held_out = embed(gaussian_features(held)[0])[:, None]
    return Memory.of(features.split(50), None, labels, held_out, mass=torch.tensor(mass))


def test_scores_follow_the_mahalanobis_distance():
    memory, points = remember(20000, 100), embed(gaussian_features(50)[0]) + torch.randn(50, 6)
    steps = np.tril(np.ones((6, 6))) / 3
    precision = np.linalg.inv(steps @ steps.T)
    expected = cdist(points, [[6] * 6, [9] * 6], "mahalanobis", VI=precision).min(1)
    got = (memory.score(points[:, None]) * memory.spread[0] + memory.usual[0]).exp()
    np.testing.assert_allclose(got, expected, rtol=0.03)


@pytest.mark.parametrize("held", [10, 200])
def test_few_familiar_samples_are_flagged(held):
    familiar = embed(gaussian_features(500)[0])[:, None]
    rates = [(remember(100, held).score(familiar) > LIMIT).float().mean() for _ in range(60)]
    assert np.mean(rates) < 0.05


def test_draws_have_the_remembered_distribution():
    drawn, real = embed(remember(5000, 10).draw(5000)[0]), embed(gaussian_features(5000)[0])
    torch.testing.assert_close(drawn.mean(0), real.mean(0), rtol=0, atol=0.1)
    torch.testing.assert_close(drawn.T.cov(), real.T.cov(), rtol=0, atol=0.2)


def test_doubt_spares_the_familiar_and_keeps_the_best_guess():
    memories = [remember(10, 5, mass=(6.0, 3.0, 1.0))]
    frequencies, probabilities = torch.tensor([0.6, 0.3, 0.1]), (4 * torch.randn(200, 3)).softmax(1)
    doubted = [doubt(probabilities, torch.full((200,), s), memories) for s in (-9, LIMIT, 2.5, 50)]
    torch.testing.assert_close(doubted[:2], [probabilities] * 2)
    gaps = torch.stack([(p - frequencies).norm(dim=1) for p in doubted])
    assert (gaps.diff(dim=0) <= 1e-6).all()
    assert torch.equal(doubted[-1].argmax(1), probabilities.argmax(1))
    assert doubted[-1].max() < 0.61
    torch.testing.assert_close(doubted[-1].sum(1), torch.ones(200))


def test_a_model_flags_blanks_and_noise(model, parts):
    rng, z = np.random.default_rng(0), parts[1].z[:3]
    strange = [np.zeros((32, 32)), rng.normal(200, 2, (32, 32)), rng.random((32, 32, 3))]
    assert model.is_unfamiliar(strange, z=z).all()
    assert model.predict_proba(strange, z=z).max() < 0.4
    assert model.is_unfamiliar(parts[1]).mean() < 0.15


def test_each_count_of_views_has_its_own_limit():
    def in_eight_views(count):
        return embed(gaussian_features(count)[0])[:, None] + torch.randn(count, 8, 6)

    features, labels = gaussian_features(200)
    memory = Memory.of([features], None, labels, in_eight_views(300), mass=torch.ones(2))
    for views in 1, 2, 4, 8:
        spread, mean = torch.std_mean(memory.score(in_eight_views(1000)[:, :views]))
        assert abs(mean) < 0.25 and abs(spread - 1) < 0.2
