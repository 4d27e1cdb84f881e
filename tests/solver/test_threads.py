"""A fit shares its process with torch's, NumPy's and Numba's threads, and must leave them be."""

import os
import subprocess
import sys

import numpy as np
import pytest
from threadpoolctl import threadpool_info

from torch_lowrank import LowRankRegressor, losses

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="Numba is used on Linux only")

PRELUDE = """
import sys
import torch
from torch_lowrank import LowRankRegressor
from torch_lowrank.datasets import make_low_rank

X, y, *_ = make_low_rank(600, (20, 20), random_state=0)
torch.set_num_threads(2)

def fit(_=None):
    model = LowRankRegressor(alpha=0.01).fit(X, y)
    assert model.score(X, y) > 0.95
    return model.coef_.tobytes()
"""


def run(code, **environment):
    command = [sys.executable, "-c", PRELUDE + code]
    subprocess.run(command, env=os.environ | environment, check=True, timeout=200)


@on_linux
def test_thread_counts_are_kept_and_a_forked_worker_can_fit():
    code = """
import multiprocessing, numba
fit()
assert (torch.get_num_threads(), numba.get_num_threads()) == (2, 3)
with multiprocessing.get_context("fork").Pool(1, torch.set_num_threads, [1]) as pool:
    pool.apply_async(fit).get(100)
"""
    run(code, NUMBA_NUM_THREADS="3")


@on_linux
def test_fits_in_several_threads_agree_even_on_numbas_plainest_pool():
    code = """
from concurrent.futures import ThreadPoolExecutor
from threadpoolctl import threadpool_info
counts = lambda: [pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"]
before = counts()
assert len(set(ThreadPoolExecutor(4).map(fit, range(16)))) == 1
assert counts() == before
"""
    run(code, NUMBA_THREADING_LAYER="workqueue")


def test_a_fit_needs_no_numba():
    run("sys.modules['numba'] = None; fit()")


def test_a_fit_runs_with_numbas_compiler_off():
    run("fit()", NUMBA_DISABLE_JIT="1")


@on_linux
def test_a_damaged_cache_only_slows_a_fit(tmp_path):
    run("torch.set_num_threads(1); fit()", NUMBA_CACHE_DIR=str(tmp_path))
    for index in tmp_path.rglob("*.nbi"):
        index.write_bytes(b"")
    code = """
import pytest
with pytest.warns(UserWarning, match="NUMBA_CACHE_DIR"):
    fit()
"""
    run(code, NUMBA_CACHE_DIR=str(tmp_path))


def test_a_failed_fit_gives_numpy_its_threads_back():
    class Broken(losses.Loss):
        def value(self, y, eta):
            raise KeyboardInterrupt

    X = np.random.default_rng(0).normal(size=(20, 3, 3))
    LowRankRegressor().fit(X, X[:, 0, 0])
    before = threadpool_info()
    with pytest.raises(KeyboardInterrupt):
        LowRankRegressor(loss=Broken()).fit(X, X[:, 0, 0])
    assert threadpool_info() == before
