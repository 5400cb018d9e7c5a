"""What to minimise: E[terminal_cost(x_T) + ∫ running_cost(x, t) + u'Ru dt]."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from .. import checks
from .fields import Field, State, Time, as_callable, as_weight, evaluate, positive_number

MOST_STEPS = 1_000_000


class Task(eqx.Module):
    """A cost over a finite horizon. A step is charged on arrival: running_cost(x', t + dt) dt.

    Args:
        running_cost: `running_cost(x, t)`, a number for one state, or None. It may be infinite.
        terminal_cost: `terminal_cost(x)`, or None.
        R: The weight of the input, (k, k), a number, or a function of (x, t). The path integral
            needs noise = λ (2R)⁻¹ for one number λ.
        horizon: The final time, a whole number of steps.
    """

    running_cost: Callable[..., Array] | None
    terminal_cost: Callable[..., Array] | None
    R: Field
    horizon: float = eqx.field(static=True)

    def __init__(self, running_cost: Any, terminal_cost: Any, R: Any, horizon: float):
        optional = lambda name, cost, takes: (
            None if cost is None else as_callable(name, cost, takes)
        )
        self.running_cost = optional("running_cost", running_cost, "xt")
        self.terminal_cost = optional("terminal_cost", terminal_cost, "x")
        self.R = as_weight("R", R)
        self.horizon = positive_number("horizon", horizon)

    def with_costs(self, running_cost: Any, terminal_cost: Any) -> "Task":
        return Task(running_cost, terminal_cost, self.R, self.horizon)

    def running(self, x: State, t: Time) -> Float[Array, ""]:
        return _number("running_cost(x, t)", self.running_cost, x, t)

    def terminal(self, x: State) -> Float[Array, ""]:
        return _number("terminal_cost(x)", self.terminal_cost, x)

    def input_weight(self, x: State, t: Time, inputs: int) -> Float[Array, "k k"]:
        R, reason = evaluate(self.R, x, t), "it has a row for each input"
        if R.ndim:
            checks.shaped("`R`", R.shape, (inputs, inputs), reason)
        return checks.as_matrix("R", R, inputs, reason)


def checked_task(task: Any) -> Task:
    return checks.instance("task", task, Task, "`pi.Task(running_cost, terminal_cost, R, horizon)`")


def count_steps(horizon: float, dt: float) -> int:
    steps = horizon / dt
    if steps > MOST_STEPS:
        raise ValueError(
            f"`horizon` is {steps:,.0f} steps of {dt:g}, and the limit is {MOST_STEPS:,}. "
            "Shorten it, or use a longer `dt`."
        )
    # The tolerance admits a step that was stored in float32.
    if abs(steps - round(steps)) > 1e-6 * steps:
        near = " or ".join(f"{k * dt:g}" for k in (int(steps), int(steps) + 1) if k)
        raise ValueError(
            f"`horizon` must be a multiple of dt = {dt:g}, but got {horizon:g}. Use {near}."
        )
    return round(steps)


def _number(name: str, cost: Callable[..., Array] | None, *arguments: Any) -> Float[Array, ""]:
    value = jnp.zeros(()) if cost is None else cost(*arguments)
    if value.size != 1:
        checks.shaped(f"`{name}`", value.shape, (), "sum the terms into one number")
    return value.reshape(())
