"""Affine policies from local quadratic models: iLQG, and the Laplace approximation."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from ... import checks
from ...engine.context import exact_products
from ...engine.function import as_function, pin
from ...planning.ilqr import ilqr, without_input
from ..diffusion import Diffusion
from ..fields import State
from ..task import Task
from .plan import Plan, prepare

_DESCENTS = 20


def ilqg(
    system: Diffusion,
    task: Task,
    x0: ArrayLike,
    *,
    dt: float,
    iterations: int = 200,
    tolerance: float = 1e-4,
) -> Plan:
    """A locally optimal path from one start, with linear feedback (Todorov and Li, 2005).

    It starts from no input, and needs smooth costs. The path ignores the noise, which is right
    where B and the noise do not depend on the state. `cost` is that of the path without noise.

    Args:
        system: The plant.
        task: The costs and the horizon.
        x0: The start, (n,).
        dt: The length of a step.
        iterations: The most to take. The plan is not ok if they run out.
        tolerance: Stop when another would save less than this share of the cost.
    """
    system, task, start, dt, steps = prepare(system, task, x0, dt)
    limits = checks.count("iterations", iterations), checks.scalar("tolerance", tolerance)
    with exact_products():
        return _ilqg(system, task, start, *limits, dt, steps)


@functools.partial(jax.jit, static_argnames=("dt", "steps"))
def _ilqg(
    system: Diffusion,
    task: Task,
    x0: State,
    iterations: int,
    tolerance: float,
    dt: float,
    steps: int,
) -> Plan:
    times = jnp.asarray(np.arange(steps + 1) * dt)
    path, converged = ilqr(
        lambda x, u, i: system.step(x, times[i], dt, u, jnp.zeros_like(u)),
        lambda x, u, i: u @ task.input_weight(x, times[i], len(u)) @ u * dt,
        lambda x, i: task.running(x, times[i + 1]) * dt,
        task.terminal,
        x0,
        without_input(steps, len(x0), system.actuation.input_count(len(x0))),
        iterations,
        tolerance,
    )
    return Plan(path.x[:-1], path.u, path.gains, path.cost, converged, dt)


def laplace(
    system: Diffusion, task: Task, x0: ArrayLike, *, dt: float, value: Callable[..., Any]
) -> Plan:
    """The linear policy of a Gaussian fitted to Ψ at its mode, following the mode nearest a start.

    Args:
        system: The plant. Only B is used.
        task: It gives R and the horizon.
        x0: The start, (n,).
        dt: The length of a step.
        value: The true cost-to-go `value(x, t)`, twice differentiable in x.
    """
    system, task, start, dt, steps = prepare(system, task, x0, dt)
    cost_to_go = pin(as_function("value", value, takes="xt"), len(start))
    with exact_products():
        return _laplace(system, task, start, cost_to_go, dt, steps)


@functools.partial(jax.jit, static_argnames=("dt", "steps"))
def _laplace(
    system: Diffusion, task: Task, x0: State, value: Callable[..., Array], dt: float, steps: int
) -> Plan:
    def descend(x: State, t: Float[Array, ""]) -> State:
        """A Newton step with the curvature's sign ignored, shortened until it goes down."""
        curvatures, axes = jnp.linalg.eigh(jax.hessian(value)(x, t))
        newton = axes @ (jax.grad(value)(x, t) @ axes / (jnp.abs(curvatures) + 1e-12))
        trials = x - np.append(0, 0.5 ** np.arange(12))[:, None] * newton
        return trials[jnp.nanargmin(jax.vmap(value, (0, None))(trials, t))]

    def step(mode: State, t: Float[Array, ""]) -> tuple[State, tuple[State, Array, Array]]:
        mode = jax.lax.fori_loop(0, _DESCENTS, lambda _, x: descend(x, t), mode)
        B = system.actuation.input_matrix(mode, t)
        steer = -jnp.linalg.solve(2 * task.input_weight(mode, t, B.shape[1]), B.T)
        return mode, (mode, steer @ jax.grad(value)(mode, t), steer @ jax.hessian(value)(mode, t))

    _, (modes, u, gains) = jax.lax.scan(step, x0, jnp.asarray(np.arange(steps) * dt))
    offset = x0 - modes[0]
    cost = value(modes[0], 0.0) + offset @ jax.hessian(value)(modes[0], 0.0) @ offset / 2
    return Plan(modes, u, gains, cost, jnp.isfinite(gains).all() & jnp.isfinite(u).all(), dt)
