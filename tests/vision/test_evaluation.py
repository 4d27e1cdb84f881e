import numpy as np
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
