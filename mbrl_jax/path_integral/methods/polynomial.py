"""The default for four or more states: log Ψ as a polynomial, refined where that is needed."""

import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import sequential_vmap
from jaxtyping import Array, Float, Int

from ... import checks
from ...engine.one_by_one import as_if_from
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
from .trial import Trial, judge, relative, trial

MOST_MONOMIALS = 2_000
_POOL, _TRIALS = 4_096, 192
_LARGEST_MISFIT, _RIGHT_SHARE = 0.3, 0.7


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
            low = 4 if degree >= 4 and n <= 6 else 2
            quick = quick_fit(frame, pool, low, model.system, data.dt)
        focused = focused_fit(frame, pool, degree)
        starts = mean + (pool[-_TRIALS:] - mean) * np.linspace(0, 2, _TRIALS).clip(max=1)[:, None]
        return _PolynomialOperator(model, quick, focused, jnp.asarray(starts), coverage)


class _PolynomialOperator(AbstractModelOperator):
    quick: QuickFit | None
    focused: FocusedFit
    starts: Float[Array, "S n"]
    coverage: Coverage

    @property
    def can_cut_short(self) -> bool:
        return self.quick is not None

    def numbers_per_step(self) -> int:
        return self.focused.basis.shape[1]

    def recurse(self, objective: Objective, thorough: bool) -> tuple[AbstractCostToGo, Array]:
        # No derivative passes through the search, in which some fits fail.
        operator, fixed = jax.lax.stop_gradient((self, objective))
        invalid, infinite = operator.cost_faults(fixed)
        first = operator.quickly(fixed, every_step=False)
        mend = sequential_vmap(functools.partial(_PolynomialOperator.mended, thorough=thorough))
        sweep, recipe, verdict = mend(operator, fixed, *first, invalid | infinite)
        sweep = as_if_from(_PolynomialOperator.made, sweep, self, objective, recipe)
        return self.cost_to_go(sweep), first_verdict(
            (invalid, Verdict.COST_UNDEFINED),
            (infinite, Verdict.COST_INFINITE),
            (~jnp.isfinite(sweep.coefficients.sum()), Verdict.DIVERGED),
            (True, verdict),
        )

    def made(self, objective: Objective, recipe: Int[Array, ""]) -> Sweep:
        """Recipes 0 and 1 are the quick fit, with and without leaps. The rest index `foci`."""
        focus = jax.tree.map(lambda column: column[recipe - 2], self.foci())
        makers = (
            lambda: self.quickly(objective, every_step=False)[0],
            lambda: self.quickly(objective, every_step=True)[0],
            lambda: self.focused.sweep(self.model.system, objective, focus),
        )
        return jax.lax.switch(recipe, makers)

    def quickly(self, objective: Objective, *, every_step: bool) -> tuple[Sweep, Errors]:
        (_, n), r, steps = self.focused.nodes.shape, self.numbers_per_step(), objective.steps
        if self.quick is None:
            nothing = Sweep(jnp.zeros((steps, r)), jnp.zeros((steps, n, n)))
            return nothing, Errors(*jnp.full(2, jnp.inf, float))
        (coefficients, hessians), errors = self.quick.sweep(objective, every_step=every_step)
        missing = [(0, 0), (0, r - coefficients.shape[1])]
        return Sweep(jnp.pad(coefficients, missing), hessians), errors

    def mended(
        self, objective: Objective, sweep: Sweep, errors: Errors, hopeless: Array, thorough: bool
    ) -> tuple[Sweep, Int[Array, ""], Int[Array, ""]]:
        """`sweep` if it is good enough, or else a better one; its recipe; and its verdict."""
        # Leaping may not be the larger error, so a linear-quadratic task comes out exact.
        leaps = errors.lag <= errors.misfit
        again = lambda: self.quickly(objective, every_step=True)
        sweep, errors = jax.lax.cond(leaps, lambda: (sweep, errors), again)
        kept = lambda verdict: (sweep, jnp.int32(~leaps), jnp.int32(verdict))
        refine = lambda: self.refined(objective) if thorough else kept(Verdict.INACCURATE)
        return jax.lax.cond(
            (errors.misfit < _LARGEST_MISFIT) | hopeless, lambda: kept(Verdict.OK), refine
        )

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

    def foci(self) -> Focus:
        n, degree = self.focused.nodes.shape[1], self.focused.degree
        foci = [Focus(size(n, degree), power, power > 2) for power in (2.0, 5.0, 11.0)]
        foci += [Focus(size(n, lower), 8.0, lower > 2) for lower in (4, 2) if lower < degree]
        return jax.tree.map(lambda *column: jnp.array(column), *foci)

    def refined(self, objective: Objective) -> tuple[Sweep, Int[Array, ""], Int[Array, ""]]:
        """The focused fit whose policy does best on the learned model."""

        def tried(focus: Focus) -> tuple[Sweep, Trial]:
            sweep = self.focused.sweep(self.model.system, objective, focus)
            return sweep, trial(self.model, self.cost_to_go(sweep), objective, self.starts)

        sweeps, trials = jax.lax.map(tried, self.foci())
        least, λ = trials.costs.min(0), objective.temperature
        regret = jnp.nan_to_num(relative(trials.costs - least, least, λ), nan=20).clip(max=20)
        # Cheap starts count most, as in the fits. A runaway counts for much, but not everything.
        scores = jnp.log1p(regret) @ jnp.nan_to_num(relative(1.0, least, λ))
        # A quadratic seldom runs away but is never close, so it must win by far.
        best = jnp.argmin(scores * (1 + (self.foci().monomials == size(self.starts.shape[1], 2))))
        sweep, chosen = jax.tree.map(lambda column: column[best], (sweeps, trials))
        # The starts run from the middle outwards. A small error weighs most near the middle.
        inner = jax.tree.map(lambda rows: rows[: _TRIALS // 3], chosen)
        verdict = judge(inner, self.coverage, objective.temperature, _RIGHT_SHARE)
        return sweep, jnp.int32(best + 2), verdict
