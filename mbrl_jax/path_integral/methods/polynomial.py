"""The default for four or more states: log Ψ as a polynomial, refined where that is needed."""

import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ... import checks
from ...engine.one_by_one import one_by_one
from ..controller import AbstractController
from ..coverage import Coverage, whitening
from ..diffusion import Actuation
from ..fields import State, Time, step_at
from ..objective import Objective
from ..rollouts import Paths, corrected_cost, simulate_paths
from ..status import Verdict
from ..transitions import Transitions
from .backup import PolynomialCost, Sweep
from .focused_fit import Focus, FocusedFit, focused_fit
from .method import AbstractCostToGo, AbstractMethod, AbstractOperator, first_verdict, undefined
from .model_based import AbstractModelOperator, learn_model
from .monomials import Frame, size
from .quick_fit import Errors, QuickFit, quick_fit

MOST_MONOMIALS = 2_000
_POOL, _TRIALS = 4_096, 128
_LARGEST_MISFIT, _LARGEST_SURPRISE = 0.3, 0.25


class Polynomial(AbstractMethod):
    """Learns the drift, and fits log Ψ with polynomials. Costs must be smooth.

    A quick fit of low degree comes first. If it fits badly, several that favour the task's cheap
    states are made, and simulation on the learned model picks one.

    Args:
        degree: The highest degree to try. By default up to 6, as the number of states allows.
    """

    degree: int | None = eqx.field(static=True)

    def __init__(self, degree: int | None = None):
        self.degree = None if degree is None else checks.count("degree", degree, least=2)

    def fit(
        self, data: Transitions, actuation: Actuation, coverage: Coverage, skill: Any
    ) -> AbstractOperator:
        x, n = np.asarray(data.x), data.x.shape[1]
        degree = self.degree or (6 if n <= 4 else max(k for k in (2, 3, 4) if size(n, k) <= 500))
        if size(n, degree) > MOST_MONOMIALS:
            raise ValueError(
                f"`degree` {degree} in {n} states makes {size(n, degree):,} monomials, and the "
                f"limit is {MOST_MONOMIALS:,}. Lower it."
            )
        model, mean, W = learn_model(data, actuation, skill), x.mean(0), whitening(x)
        radius = np.quantile(np.linalg.norm((x - mean) @ W, axis=1), 0.9)
        frame = Frame(*jax.device_put((mean, W, x.min(0), x.max(0), radius)))

        # Samples may be few or repeated, so each node is moved a little towards another.
        random = np.random.default_rng(0)
        own, other = (x[random.choice(len(x), _POOL, replace=len(x) < _POOL)] for _ in range(2))
        pool = own + random.uniform(0, 0.1, own.shape) * (other - own)
        quick = None
        if not model.system.reads("t"):
            low = 4 if degree >= 4 and size(n, 6) <= 1_000 else 2
            quick = quick_fit(frame, pool, low, model.system, data.dt)
        return _PolynomialOperator(model, quick, focused_fit(frame, pool, degree))


class _PolynomialOperator(AbstractModelOperator):
    quick: QuickFit | None
    focused: FocusedFit

    @property
    def can_cut_short(self) -> bool:
        return self.quick is not None

    def numbers_per_step(self) -> int:
        return self.focused.basis.shape[1]

    def recurse(self, objective: Objective, thorough: bool) -> tuple[AbstractCostToGo, Array]:
        invalid, infinite = self.cost_faults(objective)
        sweep, errors = self.quickly(objective, every_step=False)
        mend = functools.partial(_PolynomialOperator.mended, thorough=thorough)
        sweep, surprise = one_by_one(mend)(self, objective, sweep, errors, invalid | infinite)
        return self.cost_to_go(sweep), first_verdict(
            (invalid, Verdict.COST_UNDEFINED),
            (infinite, Verdict.COST_INFINITE),
            (~jnp.isfinite(sweep.coefficients.sum()), Verdict.DIVERGED),
            (~(surprise < _LARGEST_SURPRISE), Verdict.INACCURATE),
        )

    def quickly(self, objective: Objective, *, every_step: bool) -> tuple[Sweep, Errors]:
        (_, n), r, steps = self.focused.nodes.shape, self.numbers_per_step(), objective.steps
        if self.quick is None:
            return Sweep(jnp.zeros((steps, r)), jnp.zeros((steps, n, n))), Errors(
                *jnp.full(2, jnp.inf)
            )
        (coefficients, hessians), errors = self.quick.sweep(objective, every_step=every_step)
        missing = [(0, 0), (0, r - coefficients.shape[1])]
        return Sweep(jnp.pad(coefficients, missing), hessians), errors

    def mended(
        self, objective: Objective, sweep: Sweep, errors: Errors, hopeless: Array, thorough: bool
    ) -> tuple[Sweep, Float[Array, ""]]:
        """`sweep` if it is good enough, or else a better one, and its surprise."""
        again = lambda: self.quickly(objective, every_step=True)
        # Skipping steps may not be the larger error, so a linear-quadratic task comes out exact.
        sweep, errors = jax.lax.cond(errors.lag <= errors.misfit, lambda: (sweep, errors), again)
        settled = (errors.misfit < _LARGEST_MISFIT) | hopeless
        refine = lambda: self.refined(objective) if thorough else (sweep, jnp.array(jnp.inf, float))
        return jax.lax.cond(settled, lambda: (sweep, jnp.zeros(())), refine)

    def cost_to_go(self, sweep: Sweep) -> PolynomialCost:
        focused, model = self.focused, self.model
        return PolynomialCost(sweep, focused.frame, model.system.f, focused.degree, model.dt)

    def cost_faults(self, objective: Objective) -> tuple[Array, Array]:
        faults = lambda cost: jnp.array([undefined(cost).any(), (cost == jnp.inf).any()])
        nodes = self.focused.nodes if self.quick is None else self.quick.states
        at_step = lambda i: faults(jax.vmap(objective.arrival_cost, (0, None))(nodes, i))
        running = jax.lax.map(at_step, jnp.arange(1 if objective.stationary else objective.steps))
        invalid, infinite = running.any(0) | faults(jax.vmap(objective.final_cost)(nodes))
        return invalid, infinite

    def refined(self, objective: Objective) -> tuple[Sweep, Float[Array, ""]]:
        """The best of several focused fits, and how far its simulated cost is from its own."""
        n, degree = self.focused.nodes.shape[1], self.focused.degree
        options = [(degree, 2.0, False), (degree, 4.0, True), (degree, 8.0, True)]
        options += [(lower, 8.0, lower > 2) for lower in (4, 2) if lower < degree]
        foci = Focus(*map(jnp.array, zip(*[(size(n, k), *rest) for k, *rest in options])))
        sweep = functools.partial(self.focused.sweep, self.model.system)
        fixed = jax.lax.stop_gradient(objective)
        costs, predicted = jax.lax.map(lambda x: self.simulated(sweep(fixed, x), fixed), foci)

        costs = jnp.nan_to_num(costs, nan=jnp.inf, posinf=jnp.inf)
        least = costs.min(0)
        scale = least - least.min() + jnp.maximum(jnp.abs(least.min()), fixed.temperature)
        regret = jnp.nan_to_num(jnp.minimum((costs - least) / scale, 0.5), nan=0.5).mean(1)
        best = regret.argmin()
        surprise = jnp.median(jnp.abs(costs[best] - predicted[best]) / scale)
        return sweep(objective, Focus(*(column[best] for column in foci))), surprise

    def simulated(self, sweep: Sweep, objective: Objective) -> tuple[Array, Array]:
        """The cost of one path from each of some nodes, and the cost that was predicted."""
        system, dt, task = self.model.system, self.model.dt, objective.total_task()
        starts, cost_to_go = self.focused.nodes[:_TRIALS], self.cost_to_go(sweep)
        policy, key = _Greedy(cost_to_go, system.actuation), jax.random.key(0)
        signals = simulate_paths(system, policy, task, starts, key, dt, objective.steps)
        predict = lambda x: cost_to_go(x, 0, system.actuation.spread(x, 0.0, dt))
        costs = corrected_cost(Paths(*signals, dt, True, True), task)
        return costs, objective.temperature * jax.vmap(predict)(starts)


class _Greedy(AbstractController):
    cost_to_go: PolynomialCost
    actuation: Actuation

    def command(self, memory: None, x: State, t: Time) -> tuple[None, Array]:
        dt = self.cost_to_go.dt
        shift = self.cost_to_go.shift(x, step_at(t, dt), self.actuation.spread(x, t, dt))
        return None, self.actuation.input(x, t, dt, shift)
