import numpy as np
import pytest
from sklearn.model_selection import (
    GridSearchCV,
    GroupKFold,
    KFold,
    LeaveOneOut,
    TimeSeriesSplit,
    cross_val_score,
)

from torch_lowrank import (
    LowRankClassifier,
    LowRankClassifierCV,
    LowRankRegressor,
    LowRankRegressorCV,
)
from torch_lowrank.datasets import make_low_rank, make_shape, simulate

RIDGE = {"penalties": ["ridge"], "ranks": [1, 2, None], "alphas": [1, 0.1, 0.03]}


@pytest.mark.parametrize(
    "cv", [KFold(4, shuffle=True, random_state=0), TimeSeriesSplit(2), 3], ids=repr
)
@pytest.mark.parametrize("scoring", [None, "r2", "neg_log_loss", "roc_auc"])
def test_scores_equal_a_grid_search(data, cv, scoring):
    is_regression = scoring in (None, "r2")
    kinds = (
        (LowRankRegressorCV, LowRankRegressor)
        if is_regression
        else (LowRankClassifierCV, LowRankClassifier)
    )
    y = data.y + 10 if is_regression else np.where(data.y > 0, "yes", "no")
    ours = kinds[0](cv=cv, scoring=scoring, prune=False, **RIDGE).fit(data.X, y).cv_results_
    grid = [
        {"rank": [r], "alpha": [a]}
        for r, a in zip(ours["param_rank"], ours["param_alpha"], strict=True)
    ]
    theirs = GridSearchCV(kinds[1](), grid, cv=cv, scoring=scoring or "neg_mean_squared_error")
    expected = theirs.fit(data.X, y).cv_results_["mean_test_score"]
    assert len(expected) == 9
    np.testing.assert_allclose(ours["mean_test_score"], expected, rtol=0.03)


def test_the_final_model_is_the_chosen_one_fitted_to_everything(data):
    model = LowRankRegressorCV().fit(data.X, data.y, z=data.z)
    best = model.cv_results_["rank_test_score"].argmin()
    chosen = [model.cv_results_[f"param_{name}"][best] for name in ("penalty", "rank", "alpha")]
    assert chosen == [model.penalty_, model.rank_, model.alpha_]
    single = LowRankRegressor(model.rank_, penalty=model.penalty_, alpha=model.alpha_)
    np.testing.assert_allclose(model.coef_, single.fit(data.X, data.y, z=data.z).coef_, atol=1e-2)
    assert not hasattr(model, "best_score_")  # it would be taken for a test score


def test_a_path_down_to_no_penalty_keeps_gamma_sparse(data):
    z = np.c_[data.z, 0.1 * np.random.default_rng(1).normal(size=200)]
    options = {"penalties": ["l1"], "ranks": [2], "alphas": [0.5, 0], "gamma_l1": 0.05}
    model = LowRankRegressorCV(**options).fit(data.X, data.y, z=z)
    assert model.alpha_ == 0
    np.testing.assert_array_equal(model.gamma_ != 0, [True, True, False])


def test_groups_keep_copies_out_of_the_test_folds():
    rng = np.random.default_rng(0)
    groups = np.tile(np.arange(30), 5)
    X, y = rng.normal(size=(30, 8, 8))[groups], rng.normal(size=30)[groups]
    leaky, grouped, explicit = (
        -LowRankRegressorCV(cv=cv, **RIDGE).fit(X, y, groups=g).cv_results_["mean_test_score"].max()
        for cv, g in [(5, None), (5, groups), (GroupKFold(5), groups)]
    )
    assert leaky < 0.05 * y.var() and grouped > 0.7 * y.var()
    assert grouped == explicit


def test_the_nested_score_of_noise_is_chance():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(120, 8, 8)), np.arange(120) % 2
    assert abs(cross_val_score(LowRankClassifierCV(**RIDGE), X, y, cv=3).mean() - 0.5) < 0.13


def test_leave_one_out_and_weights(data):
    weights = np.arange(40) % 3
    options = {"penalties": ["ridge"], "ranks": [None], "alphas": [0.5], "cv": LeaveOneOut()}
    X, y = data.X[:40], data.y[:40]
    score = (
        LowRankRegressorCV(**options)
        .fit(X, y, sample_weight=weights)
        .cv_results_["mean_test_score"]
    )
    errors = [
        LowRankRegressor(None, alpha=0.5)
        .fit(X, y, sample_weight=weights * (np.arange(40) != i))
        .predict(X)[i]
        - y[i]
        for i in np.flatnonzero(weights)
    ]
    assert -score[0] == pytest.approx(np.mean(np.square(errors)), rel=0.02)


def test_it_finds_the_rank_and_pruning_does_not_change_the_choice():
    X, y, *_ = make_low_rank(500, (16, 14), rank=3, random_state=0)
    pruned, whole = (
        LowRankRegressorCV(penalties=["ridge"], prune=p).fit(X, y) for p in (True, False)
    )
    assert pruned.rank_ == whole.rank_ == 3
    assert len(pruned.cv_results_["param_rank"]) < 0.8 * len(whole.cv_results_["param_rank"])
    best = [model.cv_results_["mean_test_score"].max() for model in (pruned, whole)]
    assert best[0] == pytest.approx(best[1], rel=0.01)


def test_one_standard_error_rule_prefers_a_simpler_model(data):
    options = {"penalties": ["ridge"], "ranks": [2, 3]}
    best, simple = (
        LowRankRegressorCV(one_standard_error=o, **options).fit(data.X, data.y)
        for o in (False, True)
    )
    assert simple.rank_ <= best.rank_ and simple.alpha_ > best.alpha_


def test_it_finds_a_piecewise_constant_shape():
    X, y, _, coef, _ = make_shape("triangle", 150, (20, 20), noise=0.3, random_state=0)
    model = LowRankRegressorCV().fit(X, y)
    assert "tv" in model.penalty_
    assert np.linalg.norm(model.coef_ - coef) < 0.06 * np.linalg.norm(coef)


def test_it_recovers_a_sparse_matrix_that_four_fifths_of_the_data_cannot():
    rng = np.random.default_rng(4)
    coef = rng.binomial(1, 0.14, (64, 5)) @ rng.binomial(1, 0.14, (5, 64))
    X, y, *_ = simulate(coef, 500, random_state=0)
    errors = [
        np.linalg.norm(
            LowRankRegressorCV(ranks=[2, 3, 4, 5, 7], penalties=["l1"], cv=cv).fit(X, y).coef_
            - coef
        )
        for cv in (5, KFold(5))  # a splitter of the user's own gets no second look
    ]
    assert errors[0] < 2 < errors[1]


@pytest.mark.parametrize("case", ["poisson", "responses", "classes"])
def test_other_responses(case):
    X, counts, _, coef, _ = make_low_rank(
        900, (6, 6), rank=1, singular_values=(1, 1), response="count", random_state=0
    )
    eta = np.tensordot(X, coef)
    model, y = {
        "poisson": (LowRankRegressorCV(loss="poisson"), counts),
        "responses": (LowRankRegressorCV(), np.c_[eta, -2 * eta] + 0.1 * X[::-1, 0, :2]),
        "classes": (LowRankClassifierCV(class_weight="balanced"), np.digitize(eta, [-0.5, 0.5])),
    }[case]
    assert model.fit(X[:400], y[:400]).score(X[400:], y[400:]) > (0.6 if case == "poisson" else 0.9)
