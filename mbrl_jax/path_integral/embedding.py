"""Fit a plant once from its transitions, then solve any number of tasks."""

import functools
import warnings
from typing import Any

import equinox as eqx
import jax
import jax.core
import numpy as np

from .. import checks
from ..engine.context import exact_products, is_tracing, uses_float64
from ..engine.function import pin
from .coverage import Coverage, coverage
from .diffusion import Actuation, Diffusion
from .methods.grid import Grid
from .methods.method import AbstractMethod, AbstractOperator, first_verdict
from .methods.model_based import AbstractModelOperator
from .methods.polynomial import Polynomial
from .objective import Objective, objective
from .solution import Solution
from .status import FIRST_ERROR, Verdict
from .task import Task, checked_task
from .transitions import Transitions

MOST_STATES = 24
MOST_NUMBERS = 2**29
_MOST_GRID_STATES = 3


class Embedding(eqx.Module):
    """What `embed` returns: all that solving needs to know of the plant.

    Attributes:
        method: The method that was given or chosen.
    """

    operator: AbstractOperator
    actuation: Actuation
    coverage: Coverage
    skill: Objective | None
    method: str = eqx.field(static=True)
    dt: float = eqx.field(static=True)
    last_time: float = eqx.field(static=True)
    float64: bool = eqx.field(static=True)

    @property
    def model(self) -> Diffusion:
        """The plant as it was learned."""
        if not isinstance(self.operator, AbstractModelOperator):
            raise ValueError("`KernelOperator` learns no model. The default method does.")
        return self.operator.model.system

    def solve(self, task: Task) -> Solution:
        """The value and policy of a task, with no new samples. Works under `jit`, `vmap`, `grad`.

        A faulty task raises an error, and a doubtful solution gives a warning. Under a JAX
        transformation neither is possible, so read `solution.ok`.
        """
        if self.float64 != uses_float64():
            raise ValueError("The precision has changed since `embed`. Call `embed` again.")
        task = pin(checked_task(task), len(self.coverage.lower))
        own = objective(task, self.actuation, self.dt, self.coverage.anchors)
        self._refuse_mismatches(own)
        shortcut = self.operator.can_cut_short and not is_tracing()
        with exact_products():
            solution = _solve(self, own, not shortcut)
            if shortcut and 0 < solution.code < FIRST_ERROR:
                solution = _solve(self, own, True)
        if not checks.is_traced(solution.code):
            code = int(solution.code)
            if code >= FIRST_ERROR:
                raise ValueError(f"`task` cannot be solved: {solution.status}.")
            if code:
                warnings.warn(f"The solution is not ok: {solution.status}.", stacklevel=3)
        return solution

    def _refuse_mismatches(self, own: Objective) -> None:
        horizon = own.steps * self.dt
        if self.operator.time_varying and horizon > self.last_time + self.dt / 2:
            raise ValueError(
                f"`horizon` is {horizon:g}, but the plant is fitted by time and the data end at "
                f"{self.last_time:g}. Gather transitions over the whole horizon."
            )
        if (size := own.steps * self.operator.numbers_per_step()) > MOST_NUMBERS:
            raise ValueError(
                f"The solution would hold {size:,} numbers, and the limit is {MOST_NUMBERS:,}. "
                "Shorten `horizon`, or use a longer `dt`."
            )
        if self.skill is None:
            return
        if own.steps != self.skill.steps:
            expected = self.skill.steps * self.dt
            raise ValueError(f"`horizon` must be the skill's, {expected:g}, but got {horizon:g}.")
        ratio = own.temperature / self.skill.temperature
        if not checks.is_traced(ratio) and abs(ratio - 1) > 1e-3:
            raise ValueError(f"`R` must be the skill's, but is {ratio:.4g} times as large.")

    def __repr__(self) -> str:
        return f"Embedding({self.method}, {self.coverage.lower.shape[-1]} states, dt={self.dt:g})"


@functools.partial(jax.jit, static_argnums=2)
def _solve(embedding: Embedding, own: Objective, thorough: bool) -> Solution:
    own, skill = own.fitted(), embedding.skill
    cost_to_go, verdict = embedding.operator.solve(own, thorough)
    fits = own.fits_noise
    if skill is not None:
        fits &= abs(own.temperature / skill.temperature - 1) <= 1e-3
    code = first_verdict((~fits, Verdict.NO_TEMPERATURE), (True, verdict))
    total = own if skill is None else own.plus(skill)
    return Solution(cost_to_go, total, embedding.actuation, embedding.coverage, code)


def embed(
    data: Transitions,
    input_matrix: Any,
    noise: Any,
    *,
    method: AbstractMethod | None = None,
    skill: Solution | None = None,
) -> Embedding:
    """Fits a plant from its transitions. It never sees the drift.

    Args:
        data: The transitions.
        input_matrix: B, as for `Diffusion`.
        noise: The covariance of the noise per unit time, as for `Diffusion`.
        method: `Grid`, `Polynomial` or the paper's `KernelOperator`. By default `Grid` for up to
            three states, and `Polynomial` for more.
        skill: The solution of costs that every task shares (section 4.2). Tasks then hold only
            their own costs. It helps most if the data were gathered under its policy.
    """
    checks.instance("data", data, Transitions, "`pi.sample` or `pi.Transitions(x, x_next, dt)`")
    actuation = Actuation("input_matrix", input_matrix, noise)
    if any(map(checks.is_traced, jax.tree.leaves((data, actuation)))):
        raise TypeError(
            "`embed` chooses sizes from the data, so it cannot run under `jit`, `vmap` or `grad`. "
            "Call it once outside, and transform `embedding.solve`."
        )
    x = np.asarray(data.x)
    if x.shape[1] > MOST_STATES:
        raise ValueError(
            f"`data` has states of length {x.shape[1]}, and the limit is {MOST_STATES}. "
            "Check that each transition is a row, not a column."
        )
    if method is None:
        method = Grid() if x.shape[1] <= _MOST_GRID_STATES else Polynomial()
    checks.instance("method", method, AbstractMethod, "`Grid`, `Polynomial` or `KernelOperator`")
    if skill is not None:
        _check_skill(skill, data)
    with jax.core.eval_context(), exact_products():
        actuation, covered = pin(actuation, x.shape[1]), coverage(x)
        _check_actuation(actuation, data)
        operator = method.fit(data, actuation, covered, skill)
    return Embedding(
        operator,
        actuation,
        covered,
        skill and skill.objective,
        type(method).__name__,
        data.dt,
        float(data.times.max()) + data.dt,
        uses_float64(),
    )


def _check_actuation(actuation: Actuation, data: Transitions) -> None:
    if actuation.reads("t") and data.t is None:
        raise ValueError(
            "`input_matrix` or `noise` depends on time, so `data` needs `t`, the time at which "
            "each step began. `pi.sample` records it when given `horizon`."
        )
    spreads = data.spreads(actuation)
    if not (np.isfinite(spreads).all() and spreads.any()):
        raise ValueError(
            "`input_matrix` must be finite and not zero, and `noise` positive definite, at the "
            "states in `data`."
        )
    for name, given in (("u", data.u), ("increments", data.increments)):
        if given is not None:
            reason = "it has a column for each column of `input_matrix`"
            checks.shaped(f"`{name}`", given.shape, (len(data), spreads.shape[-1]), reason)


def _check_skill(skill: Any, data: Transitions) -> None:
    checks.instance("skill", skill, Solution, "`embedding.solve`")
    skill.covers(data.x[0])  # Refuses a batch, or a state of another length.
    if abs(skill.objective.dt / data.dt - 1) > 1e-6:
        raise ValueError(f"`skill` has dt = {skill.objective.dt:g}, but `data` has {data.dt:g}.")
    if skill.code >= Verdict.DIVERGED:
        raise ValueError(f"`skill` is no solution: {skill.status}.")
