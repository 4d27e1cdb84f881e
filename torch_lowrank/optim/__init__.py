"""Optimizers for models that mix ordinary parameters with those on any geoopt manifold."""

from torch_lowrank.optim.adamw import RiemannianAdamW
from torch_lowrank.optim.clipping import clip_grad_norm_
from torch_lowrank.optim.line_search import RiemannianLineSearch
from torch_lowrank.optim.sgd import RiemannianSGD

__all__ = ["RiemannianAdamW", "RiemannianLineSearch", "RiemannianSGD", "clip_grad_norm_"]
