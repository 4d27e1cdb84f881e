import pytest

from torch_lowrank.datasets import make_low_rank


@pytest.fixture
def data():
    options = {"rank": 2, "singular_values": (2, 1), "correlation": 0.4, "n_covariates": 2}
    return make_low_rank(200, (6, 5), dtype=float, random_state=0, **options)
