"""A policy that is affine in the state, and the checks that every baseline shares."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

from ... import checks
from ...engine.function import pin
from ..controller import AbstractController, refuse_longer
from ..diffusion import Diffusion, checked_system
from ..fields import State, Time, as_states, positive_number, step_at
from ..task import Task, checked_task, count_steps


class Plan(AbstractController):
    """The policy u[i] + gains[i] @ (state - x[i]) at step i, made for one start.

    Attributes:
        cost: The method's own estimate of the cost from that start.
        ok: Whether the method succeeded. If not, the policy is finite but means little.
    """

    x: Float[Array, "T n"]
    u: Float[Array, "T k"]
    gains: Float[Array, "T k n"]
    cost: Float[Array, ""]
    ok: Bool[Array, ""]
    dt: float = eqx.field(static=True)

    def policy(self, x: ArrayLike, t: Time = 0.0) -> Float[Array, "... k"]:
        step = jnp.clip(step_at(t, self.dt), 0, len(self.u) - 1)
        offset = as_states("x", x, self.x.shape[-1]) - self.x[step]
        u = self.u[step] + jnp.sum(self.gains[step] * offset[..., None, :], -1)
        return jnp.where(jnp.isfinite(u), u, 0)

    def command(self, memory: None, x: State, t: Time) -> tuple[None, Array]:
        return None, self.policy(x, t)

    def check_timing(self, dt: float, horizon: float) -> None:
        refuse_longer(horizon, len(self.u) * self.dt)


def prepare(system: Any, task: Any, x0: Any, dt: Any) -> tuple[Diffusion, Task, State, float, int]:
    """The arguments, checked and pinned, and the number of steps."""
    start = jnp.atleast_1d(checks.numbers("x0", x0))
    checks.shaped("`x0`", start.shape, start.shape[-1:], "for many starts, use `jax.vmap`")
    system, task = pin((checked_system(system), checked_task(task)), len(start))
    dt = positive_number("dt", dt)
    return system, task, start, dt, count_steps(task.horizon, dt)
