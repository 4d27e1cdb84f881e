from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import binomtest
from sklearn.metrics import recall_score

from torch_lowrank import vision
from torch_lowrank.vision.calibration import fit_temperature
from torch_lowrank.vision.evaluation import proportion


@pytest.mark.parametrize("hits", [0, 7, 30])
def test_without_groups_the_interval_is_clopper_pearson(hits):
    estimate = proportion(np.arange(30) < hits, np.arange(30))
    np.testing.assert_allclose(estimate[1:], binomtest(hits, 30).proportion_ci(), atol=1e-9)


def test_intervals_cover_the_truth_when_groups_differ():
    rng, groups = np.random.default_rng(0), np.repeat(np.arange(20), 30)
    covered = np.zeros(2)
    for _ in range(300):
        hits = rng.random(600) < rng.beta(2, 0.5, 20)[groups]  # 0.8 on average
        covered += [
            e.low < 0.8 < e.high for e in (proportion(hits, g) for g in (groups, range(600)))
        ]
    assert 0.92 < covered[0] / 300 < 0.995
    assert covered[1] / 300 < 0.6


def test_rates_agree_with_scikit_learn(tmp_path):
    rng = np.random.default_rng(0)
    probabilities = np.pad(rng.dirichlet([1, 1, 1], 5000), ((0, 0), (0, 1)))
    truth, predicted = rng.multinomial(1, probabilities).argmax(1), probabilities.argmax(1)
    images = vision.ImageSet(tmp_path, np.zeros(5000), np.array(list("abc"))[truth])
    result = vision.Evaluation.from_probabilities(probabilities, images, list("abcd"))
    for k, name in enumerate("abc"):
        assert result.sensitivity[name].value == recall_score(truth == k, predicted == k)
        assert result.specificity[name].value == recall_score(truth != k, predicted != k)
    assert result.confusion[0, 1] == ((truth == 0) & (predicted == 1)).sum()
    assert "no images" in str(result).splitlines()[4]
    assert result.calibration_error < 0.025
    sure = vision.Evaluation.from_probabilities(np.eye(4)[predicted], images, list("abcd"))
    assert sure.calibration_error == pytest.approx(sure.error.value)


def test_the_temperature_undoes_overconfidence_and_stays_finite_without_errors():
    logits = 2 * torch.randn(5000, 4)
    targets = torch.multinomial(logits.softmax(1), 1)[:, 0]
    assert fit_temperature(3 * logits, targets, torch.ones(4))[0] == pytest.approx(3, rel=0.06)
    certain = torch.eye(4).repeat(5, 1)
    temperature, _ = fit_temperature(certain, certain.argmax(1), torch.ones(4))
    assert 0.9 < (certain / temperature).softmax(1).max() < 0.99


def test_figures_show_the_counts_and_the_exact_maps(model, parts):
    test = parts[1]
    result = vision.evaluate(model, test)
    counts = vision.plot_confusion(result).axes[0].images[0].get_array()
    np.testing.assert_array_equal(counts, result.confusion)
    figure = vision.plot_contributions(model, test, count=2)
    maps = model.contributions(test)[0]
    evidence = maps[model.predict_proba(test)[0].argmax()] - maps.mean(0)
    np.testing.assert_allclose(figure.axes[2].images[1].get_array(), evidence, atol=1e-4)


@pytest.mark.parametrize("groups", [5, 100])
def test_fewer_errors_never_give_a_higher_bound(groups):
    ids = np.arange(977) % groups
    highs = [proportion(np.arange(977) < errors, ids).high for errors in range(6)]
    assert highs == sorted(highs)


def test_the_review_lists_every_prediction_and_shows_the_worst(model, parts, tmp_path):
    test = parts[1]
    labels = test.labels.copy()
    labels[[0, -1]] = "medium"
    result = vision.evaluate(model, replace(test, labels=labels))
    result.to_csv(tmp_path / "a.csv")
    table = pd.read_csv(tmp_path / "a.csv")
    assert table["file"].tolist() == test.files.tolist()
    assert table["prediction"].tolist() == model.predict(test).tolist()
    assert table["unfamiliar"].tolist() == model.is_unfamiliar(test).tolist()
    wrong = table[~table["correct"]].sort_values("probability_medium")
    assert sorted(wrong.index) == [0, len(test) - 1]

    figure = vision.plot_mistakes(model, result)
    assert [ax.get_title() for ax in figure.axes[:2]] == [f"{f}\nlabel: medium" for f in wrong.file]
    maps = model.contributions(test)[wrong.index[0]]
    evidence = maps[model.classes.index(wrong["prediction"].iloc[0])] - maps[1]
    np.testing.assert_allclose(figure.axes[2].images[1].get_array(), evidence, atol=1e-4)
    assert vision.plot_mistakes(model, test).get_suptitle().startswith("No mistakes")


def test_maps_sum_to_the_averaged_logits_and_turn_with_the_image(model):
    images, z = torch.rand(2, 3, 32, 32), model.head.z_mean.expand(2, 1)
    maps = model.contributions(images, z=z)
    total = torch.tensor(maps.sum((2, 3))) + model.head.layer.bias.detach()
    torch.testing.assert_close(total, model.logits(images, z=z), rtol=1e-4, atol=1e-4)
    turned = model.contributions(images.rot90(1, (2, 3)), z=z)
    np.testing.assert_allclose(turned, np.rot90(maps, 1, (2, 3)), atol=1e-4)
