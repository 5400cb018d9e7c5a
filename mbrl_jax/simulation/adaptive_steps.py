"""Steps that each lane sizes for itself."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int

from ..engine.march import any_lane, pick
from .flow import States, Times
from .runaway import Runaway
from .status import Outcome
from .stepper import Args, Codes, Lanes, Reading, Stepper, as_code, first_code


class _AdaptiveCarry(NamedTuple):
    y: States
    solver_state: Any
    dense: Any  # Interpolates between `last_t` and `t`.
    last_t: Times
    t: Times
    runaway: Runaway
    step: Times
    attempts: Int[Array, " lanes"]
    code: Codes


@dataclasses.dataclass(frozen=True)
class AdaptiveSteps(Stepper):
    """Each lane chooses its own steps, by the largest scaled error among its own entries.

    A root-mean-square norm would let the many quiet entries of Γ hide the error in the state.
    """

    def start(self, args: Args) -> _AdaptiveCarry:
        y, code = args.flow.initial, first_code(args)
        t = jnp.zeros(code.shape)
        step = t + 1e-3 * lax.stop_gradient(args.schedule.marks[-1])
        terms = self._terms(args, t, step)
        state = self._init(args, terms, y)
        shapes = jax.eval_shape(lambda: self._step(args, terms, 0, y, state)[2])
        dense = jax.tree.map(jnp.zeros_like, shapes)
        return _AdaptiveCarry(
            y, state, dense, t, t, Runaway.start(len(t)), step, jnp.zeros_like(code), code
        )

    def is_due(self, args: Args, carry: _AdaptiveCarry, reading: Array) -> Bool[Array, ""]:
        return any_lane(self._behind(args, carry, reading))

    def advance(
        self, args: Args, carry: _AdaptiveCarry, reading: Array, known: Any = None
    ) -> tuple[_AdaptiveCarry, Lanes]:
        schedule = lax.stop_gradient(args.schedule)
        active, end = self._behind(args, carry, reading), schedule.marks[-1]
        t = jnp.minimum(carry.t + carry.step, end)
        ticks = np.False_
        if args.flow.is_clocked:  # A step ends on the next tick, or well short of it.
            tick = jnp.maximum(args.flow.next_tick(carry.y), carry.t)
            ticks = (tick <= end) & (tick <= carry.t + 1.05 * carry.step)
            t = jnp.where(ticks, tick, t)
        step = t - carry.t
        terms = self._terms(args, carry.t, step)
        # Until a lane has moved, the solver's state holds no first stage for it.
        restart = args.flow.is_clocked or any_lane(active & (carry.t == 0))
        y, error, dense, state, solved = self._step(
            args, terms, 0, carry.y, carry.solver_state, restart
        )
        code = self._judge(args, y, solved)

        old, new, error = lax.stop_gradient((carry.y, y, error))
        atol = schedule.atol if args.flow.units is None else schedule.atol * args.flow.units
        allowed = atol + schedule.rtol * jnp.maximum(jnp.abs(old), jnp.abs(new))
        usable = (code != as_code(Outcome.NOT_FINITE)) & (code != as_code(Outcome.SOLVER_FAILED))
        excess = jnp.where(usable, jnp.max(jnp.abs(error) / allowed, 0), jnp.inf)
        accepted = active & (excess <= 1)
        factor = 0.9 * jnp.nan_to_num(excess, nan=jnp.inf) ** (-1 / self.solver.error_order(terms))
        taken = jnp.minimum(step, carry.step)  # Rounding in t must not undo a reduction.
        # The cap keeps a quiet start from stepping over all that follows.
        next_step = jnp.minimum(taken * jnp.clip(factor, 0.2, 10.0), end / 16)
        if args.flow.is_clocked:  # A step that a tick cut short says little about the next.
            next_step = jnp.where(ticks & accepted, jnp.maximum(next_step, carry.step), next_step)
            y = args.flow.ticked(t, y, ticks)

        attempts, eps = carry.attempts + active, jnp.finfo(t.dtype).eps
        size = jnp.max(jnp.abs(new[: args.flow.loop.state_size]), 0)
        runaway = carry.runaway.after_step(size, args.flow.far, step, t / attempts)
        unfinished = active & ~(accepted & (t == end))
        collapsed = unfinished & (next_step <= eps * jnp.maximum(t, eps * end))
        # What is wrong with a rejected step counts only once no shorter one is left to try.
        code = jnp.where(accepted | (collapsed & ~usable), code, carry.code)
        for failed, outcome in [
            (accepted & runaway.is_certain(), Outcome.STATE_DIVERGED),
            (collapsed, Outcome.STEP_COLLAPSED),
            (unfinished & (attempts >= schedule.max_steps), Outcome.STEP_LIMIT),
        ]:
            code = jnp.where(failed & (code == 0), as_code(outcome), code)
        moved = accepted & (code == 0) if known is None else known.t > carry.t
        if self.mode != "value":
            heading = self._interpolate("derivative", dense, jnp.zeros_like(t))
            y = y if known is None else known.y + (y - lax.stop_gradient(y))
            y = args.flow.across_switch(carry.y, y, heading)
        # Scalars in a solver's state, such as "this is the first step", belong to no lane.
        keep = lambda new, old: jnp.where(moved, new, old) if new.ndim else new
        kept = jax.tree.map(keep, (y, state, dense, carry.t, t, runaway), carry[:6])
        return carry._make([*kept, jnp.where(active, next_step, carry.step), attempts, code]), moved

    def read(self, args: Args, carry: _AdaptiveCarry, reading: Array) -> Reading:
        t, started = pick(args.schedule.marks, reading), carry.t > 0
        fraction = (t - carry.last_t) / jnp.where(started, carry.t - carry.last_t, 1.0)
        y = jnp.where(started, self._interpolate("evaluate", carry.dense, fraction), carry.y)
        reached = (carry.t >= t) & ((carry.code == 0) | (carry.attempts > 0))
        return self._reading(args, t, y, jnp.where(reached, 0, carry.code), carry.t)

    def _interpolate(self, method: str, dense: Any, fraction: Times) -> States:
        """An interpolant is linear in its data, so each lane needs only its own few weights."""
        leaves, structure = jax.tree.flatten(dense)

        def scalar(leaves: list[Array], tau: Array) -> Array:
            data = jax.tree.unflatten(structure, leaves)
            return getattr(self.solver.interpolation_cls(t0=0.0, t1=1.0, **data), method)(tau)

        zeros = [jnp.zeros(leaf.shape[:-2]) for leaf in leaves]
        weights = jax.vmap(jax.grad(scalar), in_axes=(None, 0), out_axes=-1)(zeros, fraction)
        pairs = zip(weights, leaves, strict=True)
        terms = [w[i] * leaf[i] for w, leaf in pairs for i in np.ndindex(w.shape[:-1])]
        return sum(terms[1:], terms[0])

    def _behind(self, args: Args, carry: _AdaptiveCarry, reading: Array) -> Lanes:
        return (carry.code == 0) & (carry.t < pick(args.schedule.marks, reading))
