"""Temperature scaling."""

import math

import torch.nn.functional as F
from scipy.optimize import minimize_scalar
from torch import Tensor


def fit_temperature(logits: Tensor, targets: Tensor, class_weight: Tensor) -> tuple[float, float]:
    """The T that minimises the log loss of softmax(logits / T), and that loss.

    As in Platt's method, targets are smoothed by 1 / (n + 2): a small set that happens to have
    no errors would otherwise drive T to 0 and every probability to 0 or 1.
    """
    logits, smoothing = logits.double(), 1 / (len(targets) + 2)
    weights = class_weight.double()[targets]

    def loss(log_temperature: float) -> float:
        scaled = logits / math.exp(log_temperature)
        losses = F.cross_entropy(scaled, targets, reduction="none", label_smoothing=smoothing)
        return float(losses @ weights / weights.sum())

    best = minimize_scalar(loss, bounds=(-5, 5), method="bounded")
    return math.exp(best.x), float(best.fun)
