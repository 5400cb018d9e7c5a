"""Path integrals by sampling whole paths: once from the start, or again at every step (MPPI)."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from ... import checks
from ...engine.context import exact_products
from ..controller import AbstractController, checked_key, refuse_longer
from ..diffusion import Diffusion
from ..fields import State, Time, step_at
from ..objective import Objective, objective
from ..rollouts import refuse_too_many_numbers
from ..task import Task
from .plan import Plan, prepare
from .weights import PathWeights, path_weights

# With fewer effective paths, an estimate is little more than the noise of one.
_LEAST_EFFECTIVE = 5.0
_PLAN_RATE, _PLAN_REACH = 0.5, 12


def monte_carlo(
    system: Diffusion,
    task: Task,
    x0: ArrayLike,
    *,
    dt: float,
    key: PRNGKeyArray,
    count: int = 1_000,
) -> Plan:
    """The open-loop input from one start: the weighted mean noise of uncontrolled paths.

    The plan is not ok if fewer than five paths carry the weight.

    Args:
        system: The plant.
        task: The costs and the horizon.
        x0: The start, (n,).
        dt: The length of a step.
        key: A JAX random key.
        count: The number of paths.
    """
    with exact_products():
        return _open_loop(
            mppi(system, task, x0, dt=dt, key=key, count=count),
            jnp.atleast_1d(jnp.asarray(x0, float)),
        )


def mppi(
    system: Diffusion,
    task: Task,
    x0: ArrayLike,
    *,
    dt: float,
    key: PRNGKeyArray,
    count: int = 1_024,
    smoothing: int = 2,
) -> "Mppi":
    """Model predictive path integral control (Williams et al., 2017), as a policy for `rollout`.

    At each step it samples paths to the horizon around its last plan, with antithetic noise,
    and weights them by cost and likelihood ratio. Their mean input is applied, and the plan moves
    towards a smoothed copy of it. Where no path has a finite cost it keeps to the plan.

    Args:
        system: The plant as the controller knows it.
        task: The costs and the horizon.
        x0: A typical state, (n,), at which λ is found.
        dt: The length of a step.
        key: A JAX random key.
        count: The number of paths at each step.
        smoothing: The input is the mean of so many coming steps. More is less noisy, but slower.
    """
    system, task, start, dt, steps = prepare(system, task, x0, dt)
    count, smoothing = checks.count("count", count, least=2), checks.count("smoothing", smoothing)
    refuse_too_many_numbers(count * steps * system.actuation.input_count(len(start)))
    own = objective(task, system.actuation, dt, start[None]).fitted()
    return Mppi(system, own, checked_key(key), count, smoothing)


class Mppi(AbstractController):
    """It remembers its plan, in standard deviations of each step's noise."""

    system: Diffusion
    objective: Objective
    key: PRNGKeyArray
    count: int = eqx.field(static=True)
    smoothing: int = eqx.field(static=True)

    def start(self, x: State) -> Float[Array, "T k"]:
        return jnp.zeros((self.objective.steps, self.system.actuation.input_count(len(x))))

    def command(self, memory: Array, x: State, t: Time) -> tuple[Array, Float[Array, " k"]]:
        steps, now = np.arange(self.objective.steps), step_at(t, self.objective.dt)
        estimate = memory + self.sample(memory, x, now)[0]

        def averaged(reach: int) -> Float[Array, "T k"]:
            near = (np.abs(steps - steps[:, None]) <= reach) & (steps >= now)
            return jnp.matmul(near, estimate) / jnp.maximum(near.sum(1, keepdims=True), 1)

        # Noise in the plan spreads the next weights, and so breeds more. It must change slowly.
        plan = memory + _PLAN_RATE * (averaged(_PLAN_REACH) - memory)
        shift = averaged(self.smoothing - 1)[now]
        return plan, self.system.actuation.input(x, t, self.objective.dt, shift)

    def check_timing(self, dt: float, horizon: float) -> None:
        refuse_longer(horizon, self.objective.steps * self.objective.dt)
        if abs(dt / self.objective.dt - 1) > 1e-6:
            raise ValueError(f"`dt` must be MPPI's own, {self.objective.dt:g}, but got {dt:g}.")

    def sample(self, plan: Array, x: State, now: Array | int) -> tuple[Array, PathWeights]:
        """The weighted mean noise of paths from x that follow `plan` from step `now`."""
        own, shape = self.objective, (len(plan), (self.count + 1) // 2, plan.shape[1])
        half = jax.random.normal(jax.random.fold_in(self.key, now), shape)
        normals = jnp.concatenate([half, -half], 1)[:, : self.count]

        def advance(i: Array, paths: tuple[State, Array], normal: Array) -> tuple[State, Array]:
            (x, cost), t = paths, own.time(i)
            u = self.system.actuation.input(x, t, own.dt, plan[i] + normal)
            x = self.system.step(x, t, own.dt, u, jnp.zeros_like(u))
            return x, cost + own.arrival_cost(x, i) + plan[i] @ (plan[i] / 2 + normal)

        step = lambda i, paths: jax.vmap(functools.partial(advance, i))(paths, normals[i])
        starts = jnp.tile(x, (self.count, 1)), jnp.zeros(self.count)
        ends, costs = jax.lax.fori_loop(now, len(plan), step, starts)
        weighted = path_weights(costs + jax.vmap(own.final_cost)(ends))
        return jnp.einsum("p,tpk->tk", weighted.weights, normals), weighted


@jax.jit
def _open_loop(sampler: Mppi, x0: State) -> Plan:
    system, own = sampler.system, sampler.objective
    shifts, weighted = sampler.sample(sampler.start(x0), x0, 0)

    def step(x: State, i: Array) -> tuple[State, tuple[State, Array]]:
        u = system.actuation.input(x, own.time(i), own.dt, shifts[i])
        return system.step(x, own.time(i), own.dt, u, jnp.zeros_like(u)), (x, u)

    _, (x, u) = jax.lax.scan(step, x0, jnp.arange(own.steps))
    ok = weighted.ok & (weighted.effective_size >= _LEAST_EFFECTIVE) & own.fits_noise
    return Plan(x, u, jnp.zeros((*u.shape, len(x0))), own.temperature * weighted.value, ok, own.dt)
