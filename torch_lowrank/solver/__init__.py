"""The full-batch solver. docs/solver.md explains it."""

from torch_lowrank.solver.batch import Estimate, Fits, Problem, Solution
from torch_lowrank.solver.covariates import Covariates
from torch_lowrank.solver.design import Design
from torch_lowrank.solver.reader import Samples
from torch_lowrank.solver.solve import SOLVERS, Solver

__all__ = [
    "SOLVERS",
    "Covariates",
    "Design",
    "Estimate",
    "Fits",
    "Problem",
    "Samples",
    "Solution",
    "Solver",
]
