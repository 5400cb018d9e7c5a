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
from ..coverage import Coverage, whitening
from ..diffusion import Actuation
from ..objective import Objective
from ..status import Verdict
from ..transitions import Transitions
from .backup import PolynomialCost, Sweep
from .focused_fit import Focus, FocusedFit, focused_fit
from .method import AbstractCostToGo, AbstractMethod, AbstractOperator, first_verdict, undefined
from .model_based import AbstractModelOperator, learn_model
from .monomials import Frame, size
from .quick_fit import Errors, QuickFit, quick_fit
from .trial import LARGEST_SURPRISE, relative, surprise, trial

MOST_MONOMIALS = 2_000
_POOL, _TRIALS = 4_096, 128
_LARGEST_MISFIT = 0.3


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
        focused = focused_fit(frame, pool, degree)
        starts = np.vstack([focused.nodes[:_TRIALS], pool[-_TRIALS // 2 :]])
        return _PolynomialOperator(model, quick, focused, jnp.asarray(starts))


class _PolynomialOperator(AbstractModelOperator):
    quick: QuickFit | None
    focused: FocusedFit
    starts: Float[Array, "S n"]

    @property
    def can_cut_short(self) -> bool:
        return self.quick is not None

    def numbers_per_step(self) -> int:
        return self.focused.basis.shape[1]

    def recurse(self, objective: Objective, thorough: bool) -> tuple[AbstractCostToGo, Array]:
        invalid, infinite = self.cost_faults(objective)
        sweep, errors = self.quickly(objective, every_step=False)
        mend = functools.partial(_PolynomialOperator.mended, thorough=thorough)
        sweep, surprised = one_by_one(mend)(self, objective, sweep, errors, invalid | infinite)
        return self.cost_to_go(sweep), first_verdict(
            (invalid, Verdict.COST_UNDEFINED),
            (infinite, Verdict.COST_INFINITE),
            (~jnp.isfinite(sweep.coefficients.sum()), Verdict.DIVERGED),
            (surprised > LARGEST_SURPRISE, Verdict.INACCURATE),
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
        everything = size(n, degree)
        foci = [Focus(everything, *rest) for rest in ((2.0, False), (4.0, True), (10.0, True))]
        foci += [Focus(size(n, lower), 8.0, lower > 2) for lower in (4, 2) if lower < degree]
        foci = jax.tree.map(lambda *column: jnp.array(column), *foci)

        def tried(focus: Focus) -> tuple[Sweep, tuple[Array, Array]]:
            sweep = self.focused.sweep(self.model.system, fixed, focus)
            return sweep, trial(self.model, self.cost_to_go(sweep), fixed, self.starts)

        fixed = jax.lax.stop_gradient(objective)
        sweeps, (costs, predicted) = jax.lax.map(tried, foci)
        regret = relative(costs - costs.min(0), costs.min(0), fixed.temperature)
        best = jnp.log1p(jnp.nan_to_num(regret, nan=20).clip(max=20)).mean(1).argmin()
        sweep, focus = jax.tree.map(lambda column: column[best], (sweeps, foci))
        inner = costs[best, :_TRIALS], predicted[best, :_TRIALS]
        return _as_if_made(sweep, self, objective, focus), surprise(*inner, fixed.temperature)


@jax.custom_jvp
def _as_if_made(
    sweep: Sweep, operator: _PolynomialOperator, objective: Objective, focus: Focus
) -> Sweep:
    """`sweep`, with the derivative of making it alone. None passes through the fits that failed."""
    return sweep


@_as_if_made.defjvp
def _derivative(arguments: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Sweep, Sweep]:
    _, operator, objective, focus = arguments
    make = lambda objective: operator.focused.sweep(operator.model.system, objective, focus)
    return jax.jvp(make, (objective,), (tangents[2],))
