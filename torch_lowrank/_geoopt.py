"""geoopt's names, imported without the warning that its use of `torch.jit.script` raises."""

import warnings

with warnings.catch_warnings():
    warnings.filterwarnings("ignore", message=r".*torch\.jit\.script")
    from geoopt import Manifold, ManifoldParameter, ManifoldTensor

__all__ = ["Manifold", "ManifoldParameter", "ManifoldTensor"]
