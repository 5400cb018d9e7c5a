"""The default for four or more states: log Ψ as a polynomial, refined where that is needed."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from ... import checks
from ...engine.one_by_one import one_by_one
from ..controller import AbstractController
from ..coverage import Coverage, whitening
from ..diffusion import Actuation
from ..fields import State, Time, step_at
from ..kernels import some_of
from ..objective import Objective
from ..rollouts import Paths, corrected_cost, simulate_paths
from ..status import Verdict
from ..transitions import Transitions
from .collocation import Collocation, PolynomialCost, Sweep, collocation, table
from .method import AbstractCostToGo, AbstractMethod, AbstractOperator, first_verdict, undefined
from .model_based import AbstractModelOperator, learn_model
from .monomials import Frame, size

MOST_MONOMIALS = 2_000
_USUAL_MONOMIALS, _QUICK_MONOMIALS = 500, 130
_POOL, _TRIALS = 8_192, 64
_LARGEST_MISFIT, _LARGEST_SURPRISE = 1.0, 0.25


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
        x, random = np.asarray(data.x), np.random.default_rng(0)
        n, mean, W = x.shape[1], x.mean(0), whitening(x)
        affordable = [k for k in range(2, 7) if size(n, k) <= _USUAL_MONOMIALS]
        degree = self.degree or max(k for k in affordable if size(n, k) <= 260 or k <= 4)
        if size(n, degree) > MOST_MONOMIALS:
            raise ValueError(
                f"`degree` {degree} in {n} states makes {size(n, degree):,} monomials, and the "
                f"limit is {MOST_MONOMIALS:,}. Lower it."
            )
        model = learn_model(data, actuation, skill)
        radius = np.linalg.norm((some_of(x, 2**16) - mean) @ W, axis=1).max()
        frame = Frame(*jax.device_put((mean, W, x.min(0), x.max(0), radius)))

        # In many dimensions nearly all samples lie near the rim, so nodes are drawn inwards.
        count = max(_POOL, 8 * size(n, degree))
        pool = np.resize(random.permutation(some_of(x, count)), (count, n))
        pool = mean + (pool - mean) * np.sqrt(random.uniform(0.1, 1, (count, 1)))
        nodes = pool[: max(2_560, 8 * size(n, degree))]
        fine = collocation(frame, nodes, np.ones(len(nodes)), degree, model.system, data.dt)

        # Few nodes are enough if they are drawn, and then unweighted, by their leverage.
        low = 4 if degree >= 4 and size(n, 4) <= _QUICK_MONOMIALS else 2
        leverage = (np.linalg.qr(table(frame, pool, low))[0] ** 2).sum(1)
        chances = np.minimum(leverage * max(4, 256 / size(n, low)), 1)
        rows = _systematic(chances, np.argsort(leverage))
        quick = collocation(frame, pool[rows], 1 / chances[rows], low, model.system, data.dt)
        return _PolynomialOperator(model, quick, fine)


def _systematic(chances: Float[np.ndarray, " m"], order: Int[np.ndarray, " m"]) -> np.ndarray:
    """Rows taken with these chances, evenly along `order`, to a multiple of 32."""
    total = np.cumsum(chances[order])
    count = 32 * round(total[-1] / 32)
    return order[np.searchsorted(total, (np.arange(count) + 0.5) * total[-1] / count)]


class _PolynomialOperator(AbstractModelOperator):
    quick: Collocation
    fine: Collocation

    def numbers_per_step(self) -> int:
        return self.fine.basis.shape[1]

    def recurse(self, objective: Objective) -> tuple[AbstractCostToGo, Int[Array, ""]]:
        invalid, infinite = self.cost_faults(objective)
        sweep, J, misfit = self.quick.sweep(self.model.system, objective)
        J = jax.lax.stop_gradient(J)
        # The misfit is weighed against the cost of the cheaper states, where the plant will run.
        cheap = jnp.mean(J - J.min(), where=J < J.mean()) + 1
        if DEBUG: jax.debug.print("misfit {} {} {}", misfit, cheap, misfit/cheap)
        settled = (misfit < _LARGEST_MISFIT * cheap) | invalid | infinite
        missing = self.fine.basis.shape[1] - self.quick.basis.shape[1]
        sweep = sweep._replace(coefficients=jnp.pad(sweep.coefficients, [(0, 0), (0, missing)]))
        sweep, surprise = one_by_one(_refined_unless)(settled, sweep, self, objective)
        return self.cost_to_go(sweep), first_verdict(
            (invalid, Verdict.COST_UNDEFINED),
            (infinite, Verdict.COST_INFINITE),
            (~jnp.isfinite(sweep.coefficients).all(), Verdict.DIVERGED),
            (~(surprise < _LARGEST_SURPRISE), Verdict.INACCURATE),
        )

    def cost_to_go(self, sweep: Sweep) -> PolynomialCost:
        fine, model = self.fine, self.model
        return PolynomialCost(sweep, fine.frame, model.system.f, fine.degree, model.dt)

    def cost_faults(self, objective: Objective) -> tuple[Array, Array]:
        faults = lambda cost: jnp.array([undefined(cost).any(), (cost == jnp.inf).any()])
        nodes = self.quick.nodes
        at_step = lambda i: faults(jax.vmap(objective.arrival_cost, (0, None))(nodes, i))
        running = jax.lax.map(at_step, jnp.arange(1 if objective.stationary else objective.steps))
        invalid, infinite = running.any(0) | faults(jax.vmap(objective.final_cost)(nodes))
        return invalid, infinite

    def refined(self, objective: Objective) -> tuple[Sweep, Float[Array, ""]]:
        """The best of several focused fits, and how far its simulated cost is from its own."""
        n, degree = self.fine.nodes.shape[1], self.fine.degree
        middle = min(4, max(degree - 1, 2))
        options = sorted({(degree, 2.0), (degree, 8.0), (middle, 8.0), (2, 8.0)}, reverse=True)
        used, powers = jnp.array([size(n, k) for k, _ in options]), jnp.array(options)[:, 1]
        sweep = lambda objective, focus: self.fine.sweep(self.model.system, objective, focus)[0]
        fixed = jax.lax.stop_gradient(objective)
        trial = lambda focus: self.simulated(sweep(fixed, focus), fixed)
        costs, predicted = jax.lax.map(trial, (used, powers))

        costs = jnp.nan_to_num(costs, nan=jnp.inf, posinf=jnp.inf)
        least = costs.min(0)
        scale = least - least.min() + jnp.maximum(jnp.abs(least.min()), objective.temperature)
        regret = jnp.nan_to_num(jnp.minimum((costs - least) / scale, 0.2), nan=0.2).mean(1)
        best = regret.argmin()
        surprise = jnp.median(jnp.abs(costs[best] - predicted[best]) / scale)
        if DEBUG: jax.debug.print("regret {} surprise {}", regret, surprise)
        return sweep(objective, (used[best], powers[best])), jax.lax.stop_gradient(surprise)

    def simulated(self, sweep: Sweep, objective: Objective) -> tuple[Array, Array]:
        """The cost of one path from each of some nodes, and the cost that was predicted."""
        system, dt, task = self.model.system, self.model.dt, objective.total_task()
        starts, cost_to_go = self.fine.nodes[:_TRIALS], self.cost_to_go(sweep)
        policy, key = _Greedy(cost_to_go, system.actuation), jax.random.key(0)
        signals = simulate_paths(system, policy, task, starts, key, dt, objective.steps)
        predict = lambda x: cost_to_go(x, 0, system.actuation.spread(x, 0.0, dt))
        costs = corrected_cost(Paths(*signals, dt, True, True), task)
        return costs, objective.temperature * jax.vmap(predict)(starts)

import os; DEBUG=os.environ.get("DBG")
def _refined_unless(
    settled: Array, sweep: Sweep, operator: _PolynomialOperator, objective: Objective
) -> tuple[Sweep, Float[Array, ""]]:
    return jax.lax.cond(settled, lambda: (sweep, jnp.zeros(())), lambda: operator.refined(objective))


class _Greedy(AbstractController):
    cost_to_go: PolynomialCost
    actuation: Actuation

    def command(self, memory: None, x: State, t: Time) -> tuple[None, Array]:
        dt = self.cost_to_go.dt
        shift = self.cost_to_go.shift(x, step_at(t, dt), self.actuation.spread(x, t, dt))
        return None, self.actuation.input(x, t, dt, shift)
