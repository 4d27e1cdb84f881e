import numpy as np
import pytest

from torch_lowrank import datasets


def test_shapes_are_binary_images_of_their_known_ranks():
    images = {name: datasets.draw_shape(name) for name in datasets.SHAPES}
    assert all(set(image.flat) == {0, 1} for image in images.values())
    ranks = {name: np.linalg.matrix_rank(image) for name, image in images.items()}
    assert (ranks.pop("square"), ranks.pop("T"), ranks.pop("cross")) == (1, 2, 2)
    assert min(ranks.values()) > 4


def test_low_rank_problem_follows_its_recipe():
    options = {"rank": 2, "singular_values": (4, 1), "noise": 0.5, "correlation": 0.8}
    X, y, z, coef, gamma = datasets.make_low_rank(
        20000, (6, 5), n_covariates=2, random_state=0, **options
    )
    np.testing.assert_allclose(np.linalg.svd(coef)[1], [4, 1, 0, 0, 0], atol=1e-12)
    assert (y - np.tensordot(X, coef) - z @ gamma).std() == pytest.approx(0.5, rel=0.02)
    for other, expected in [((2, 2), 1), ((3, 2), 0.8), ((2, 3), 0.8), ((4, 3), 0.8**3)]:
        assert (X[:, 2, 2] * X[:, *other]).mean() == pytest.approx(expected, abs=0.04)


def test_binary_response_has_the_right_probabilities():
    X, y, _, coef, _ = datasets.make_shape("T", 20000, (8, 8), response="binary", random_state=0)
    eta = np.tensordot(X, coef)
    assert y[abs(eta - 1) < 0.3].mean() == pytest.approx(1 / (1 + np.exp(-1)), abs=0.04)


def test_a_seed_fixes_the_draw():
    first, second, third = (datasets.make_low_rank(5, random_state=seed).y for seed in (1, 1, 2))
    assert (first == second).all() and (first != third).all()


@pytest.mark.parametrize(
    "options", [{"response": "odd"}, {"correlation": 1}, {"rank": 99}], ids=lambda o: next(iter(o))
)
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        datasets.make_low_rank(**options)
