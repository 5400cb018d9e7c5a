"""Path-integral stochastic control from samples of the plant's transitions."""

from .baselines.local import ilqg, laplace
from .baselines.plan import Plan
from .baselines.sampling import monte_carlo, mppi
from .baselines.weights import path_weights
from .check import Check
from .diffusion import Diffusion
from .embedding import Embedding, embed
from .kernels import Gaussian
from .methods.grid import Grid
from .methods.operator import KernelOperator
from .methods.polynomial import Polynomial
from .rollouts import Paths, rollout
from .sampled_cost import SampledCost
from .solution import Solution
from .status import Verdict
from .task import Task
from .transitions import Transitions, sample

__all__ = [
    "Check",
    "Diffusion",
    "Embedding",
    "Gaussian",
    "Grid",
    "KernelOperator",
    "Paths",
    "Plan",
    "Polynomial",
    "SampledCost",
    "Solution",
    "Task",
    "Transitions",
    "Verdict",
    "embed",
    "ilqg",
    "laplace",
    "monte_carlo",
    "mppi",
    "path_weights",
    "rollout",
    "sample",
]
