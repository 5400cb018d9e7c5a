"""Differentiable model-based reinforcement learning for optimal control."""

from .adp.gains import Gains
from .adp.law import Law
from .adp.learner import Learner, bellman_error
from .adp.regional import regional
from .analysis.comparison import Comparison, Optimum, compare, optimum
from .analysis.report import Report
from .approximators.bases import Monomials, RadialBasis
from .approximators.points import grid, sobol
from .simulation.run import Run
from .simulation.simulate import simulate, sweep
from .simulation.status import Outcome, Status
from .synthesis.design import design
from .synthesis.tune import Tuning, tune
from .systems.control_affine import ControlAffine
from .systems.probing import Sinusoids
from .systems.problem import Problem, hjb_residual

__all__ = [
    "Comparison",
    "ControlAffine",
    "Gains",
    "Law",
    "Learner",
    "Monomials",
    "Optimum",
    "Outcome",
    "Problem",
    "RadialBasis",
    "Report",
    "Run",
    "Sinusoids",
    "Status",
    "Tuning",
    "bellman_error",
    "compare",
    "design",
    "grid",
    "hjb_residual",
    "optimum",
    "regional",
    "simulate",
    "sobol",
    "sweep",
    "tune",
]
