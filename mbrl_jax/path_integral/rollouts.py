"""Seeded closed-loop simulation of a diffusion."""

import dataclasses
import functools
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray, PyTree

from .. import checks
from ..engine.context import exact_products
from ..engine.function import pin
from .controller import AbstractController, as_controller, checked_key
from .diffusion import Diffusion, checked_system
from .fields import State, positive_number
from .task import Task, checked_task, count_steps
from .transitions import Transitions

MOST_NUMBERS = 2**29


class Paths(eqx.Module):
    """Rollouts. Each signal has the batch axes first, then time.

    Attributes:
        t: The times, (steps + 1,).
        x: The states at those times.
        u: The input held over each step.
        increments: The noise Δξ of each step.
        running_cost: `running_cost(x, t)` on arrival from each step, not yet multiplied by dt.
        input_cost: u'Ru of each step, likewise.
        terminal_cost: `terminal_cost(x)` at the end.
    """

    t: Float[Array, " T+1"]
    x: Float[Array, "*batch T+1 n"]
    u: Float[Array, "*batch T k"]
    increments: Float[Array, "*batch T k"]
    running_cost: Float[Array, "*batch T"]
    input_cost: Float[Array, "*batch T"]
    terminal_cost: Float[Array, "*batch"]
    dt: float = eqx.field(static=True)
    controlled: bool = eqx.field(static=True)
    time_varying: bool = eqx.field(static=True)

    @property
    def ok(self) -> Bool[Array, "*batch"]:
        """Whether each path stayed finite."""
        return jnp.isfinite(self.x).all((-2, -1))

    @property
    def cost(self) -> Float[Array, "*batch"]:
        """The total of each path; infinite where it diverged."""
        total = (self.running_cost + self.input_cost).sum(-1) * self.dt + self.terminal_cost
        return jnp.where(self.ok, total, jnp.inf)

    def transitions(self) -> Transitions:
        """Every step of every path, as data for `embed`."""
        if not checks.is_traced(self.x) and not self.ok.all():
            raise ValueError(
                f"{int((~self.ok).sum())} of the paths diverged, so their steps are no data. "
                "Shorten `dt` or the horizon, or roll out under a stabilising policy."
            )
        rows = lambda signal: signal.reshape(-1, signal.shape[-1])
        return Transitions(
            rows(self.x[..., :-1, :]),
            rows(self.x[..., 1:, :]),
            self.dt,
            rows(self.u) if self.controlled else None,
            t=np.broadcast_to(np.arange(self.u.shape[-2]) * self.dt, self.u.shape[:-1]).ravel(),
            increments=rows(self.increments),
            time_varying=self.time_varying,
        )


def rollout(
    system: Diffusion,
    policy: Any,
    x0: ArrayLike,
    *,
    dt: float,
    key: PRNGKeyArray,
    task: Task | None = None,
    horizon: float | None = None,
    count: int | None = None,
    substeps: int = 1,
) -> Paths:
    """Simulates the plant with the input held over each step.

    The same key and shapes give the same noise, whatever the policy.

    Args:
        system: The plant.
        policy: A function `policy(x, t)`, a solution, a baseline, or None for no input.
        x0: The start, (n,), or several, (..., n).
        dt: The length of a step.
        key: A JAX random key.
        task: The costs to charge, and the horizon.
        horizon: The final time, if there is no task.
        count: The number of paths from each start. It becomes the last batch axis.
        substeps: Euler-Maruyama steps within each step.
    """
    if (task is None) == (horizon is None):
        raise ValueError("Pass either `task` or `horizon`, so that the rollout has one end.")
    costs = Task(None, None, 1.0, horizon or 0) if task is None else checked_task(task)
    starts = checks.numbers("x0", x0)
    starts = starts if starts.ndim else starts[None]
    n, dt, key = starts.shape[-1], positive_number("dt", dt), checked_key(key)
    controller = as_controller(policy)
    controller.check_timing(dt, costs.horizon)
    system, controller, costs = pin((checked_system(system), controller, costs), n)
    batch = starts.shape[:-1] + (() if count is None else (checks.count("count", count),))
    steps, substeps = count_steps(costs.horizon, dt), checks.count("substeps", substeps)
    refuse_too_many_numbers(
        math.prod(batch) * steps * (n + 2 * system.actuation.input_count(n) + 2)
    )
    starts = jnp.broadcast_to(starts if count is None else starts[..., None, :], (*batch, n))
    with exact_products():
        paths = simulate_paths(system, controller, costs, starts, key, dt, steps, substeps)
    if task is None:
        paths = dataclasses.replace(paths, input_cost=jnp.zeros_like(paths.input_cost))
    return dataclasses.replace(paths, controlled=policy is not None)


def refuse_too_many_numbers(size: int) -> None:
    if size > MOST_NUMBERS:
        raise ValueError(
            f"These paths would hold {size:,} numbers, and the limit is {MOST_NUMBERS:,}. "
            "Lower `count`, or take fewer steps."
        )


@functools.partial(jax.jit, static_argnames=("dt", "steps", "substeps"))
def simulate_paths(
    system: Diffusion,
    controller: AbstractController,
    task: Task,
    x0: Float[Array, "*batch n"],
    key: PRNGKeyArray,
    dt: float,
    steps: int,
    substeps: int = 1,
) -> Paths:
    batch, n = x0.shape[:-1], x0.shape[-1]
    starts, inputs = x0.reshape(-1, n), system.actuation.input_count(n)
    times, short = jnp.asarray(np.arange(steps + 1) * dt), dt / substeps

    def move(x: State, t: Array, u: Array, normal: Array) -> tuple[State, Array]:
        increment = system.actuation.noise_root(x, t) @ normal * short**0.5
        return system.step(x, t, short, u, increment), increment

    def step(carry: tuple[PyTree, Array], index: Array) -> tuple[PyTree, tuple[Array, ...]]:
        (memory, x), t = carry, times[index]
        memory, u = jax.vmap(lambda memory, x: controller.act(memory, x, t, inputs))(memory, x)
        effort = jax.vmap(lambda x, u: u @ task.input_weight(x, t, inputs) @ u)(x, u)

        def substep(carry: tuple[Array, Array], part: Array) -> tuple[tuple[Array, Array], None]:
            normal = jax.random.normal(jax.random.fold_in(key, index * substeps + part), u.shape)
            x, increment = jax.vmap(move, (0, None, 0, 0))(carry[0], t + part * short, u, normal)
            return (x, carry[1] + increment), None

        (x, increment), _ = jax.lax.scan(substep, (x, jnp.zeros_like(u)), jnp.arange(substeps))
        running = jax.vmap(task.running, (0, None))(x, times[index + 1])
        return (memory, x), (x, u, increment, running, effort)

    first = jax.vmap(controller.start)(starts), starts
    (_, last), (x, u, increments, running, effort) = jax.lax.scan(step, first, jnp.arange(steps))
    by_path = lambda a: jnp.moveaxis(a, 0, 1).reshape(*batch, len(a), *a.shape[2:])
    return Paths(
        times,
        by_path(jnp.concatenate([starts[None], x])),
        by_path(u),
        by_path(increments),
        by_path(running),
        by_path(effort),
        jax.vmap(task.terminal)(last).reshape(batch),
        dt,
        controlled=True,
        time_varying=system.reads("t"),
    )


def corrected_cost(paths: Paths, task: Task) -> Float[Array, "*batch"]:
    """Each path's cost plus Σ 2 u'R Δξ, which has zero mean.

    This is the cost plus λ times the log likelihood ratio of the path to an uncontrolled one. It
    hardly varies under a good policy, and the mean of exp(-it / λ) is Ψ under any.
    """
    term = lambda x, t, u, increment: 2 * u @ task.input_weight(x, t, len(u)) @ increment
    terms = jnp.vectorize(term, signature="(n),(),(k),(k)->()")
    extra = terms(paths.x[..., :-1, :], paths.t[:-1], paths.u, paths.increments).sum(-1)
    return jnp.nan_to_num(paths.cost + extra, nan=jnp.inf, posinf=jnp.inf, neginf=-jnp.inf)
