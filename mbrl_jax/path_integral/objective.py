"""A task on a grid of time steps, with its costs in units of the temperature λ."""

import contextlib
from collections.abc import Callable
from typing import TypeVar

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from .. import checks
from .diffusion import Actuation
from .fields import AbstractTraceable, State, Time, reads
from .sampled_cost import SampledCost
from .task import Task, count_steps

Step = Int[Array, ""] | int

_T = TypeVar("_T")
_MISMATCH = 1e-3
_PROBE_TIMES = 5


class Objective(eqx.Module):
    """The costs of all `tasks` add up. Step i runs from i dt to (i + 1) dt."""

    tasks: tuple[Task, ...]
    temperature: Float[Array, ""]
    fits_noise: Bool[Array, ""]
    dt: float = eqx.field(static=True)
    steps: int = eqx.field(static=True)

    @property
    def stationary(self) -> bool:
        return not any(reads(task.running_cost, "t") for task in self.tasks)

    def time(self, step: Step) -> Float[Array, ""]:
        # Looked up, so that a float32 time is the nearest to the exact one.
        return jnp.asarray(np.arange(self.steps + 1) * self.dt)[step]

    def arrival_cost(self, x: State, step: Step) -> Float[Array, ""]:
        """-log Φ of (8), for a step that ends at x."""
        return _in_units(_Total(self.tasks)(x, self.time(step + 1)), self.dt / self.temperature)

    def final_cost(self, x: State) -> Float[Array, ""]:
        """-log Ψ at the horizon."""
        return _in_units(_Total(self.tasks)(x), 1 / self.temperature)

    def by_step(self, tabulate: Callable[[Step], _T]) -> Callable[[Step], _T]:
        return once_if(self.stationary, tabulate)

    def plus(self, other: "Objective") -> "Objective":
        tasks = (*self.tasks, *other.tasks)
        return Objective(tasks, self.temperature, self.fits_noise, self.dt, self.steps)

    def total_task(self) -> Task:
        return self.tasks[0].with_costs(_Total(self.tasks), _Total(self.tasks))

    def fitted(self) -> "Objective":
        """With each cost that is known only at samples regressed at this temperature."""
        fit = lambda cost, scale: cost.fitted(scale) if isinstance(cost, SampledCost) else cost
        tasks = tuple(
            task.with_costs(
                fit(task.running_cost, self.dt / self.temperature),
                fit(task.terminal_cost, 1 / self.temperature),
            )
            for task in self.tasks
        )
        return Objective(tasks, self.temperature, self.fits_noise, self.dt, self.steps)


class _Total(AbstractTraceable):
    """The sum of the running costs, or without a time, of the terminal costs."""

    tasks: tuple[Task, ...]

    def __call__(self, x: State, t: Time | None = None) -> Float[Array, ""]:
        costs = [task.terminal(x) if t is None else task.running(x, t) for task in self.tasks]
        return jnp.stack(costs).sum()


def once_if(unchanging: bool, tabulate: Callable[[Step], _T]) -> Callable[[Step], _T]:
    """`tabulate`, evaluated here rather than in every step if it is `unchanging`."""
    if not unchanging:
        return tabulate
    table = tabulate(0)
    return lambda step: table


def objective(task: Task, actuation: Actuation, dt: float, probes: checks.Numbers) -> Objective:
    """Finds λ from noise = λ (2R)⁻¹, and checks that it holds at the states `probes`."""
    steps = count_steps(task.horizon, dt)
    arguments = task.with_costs(None, None), actuation, probes
    # Evaluated at once if possible, so that the error is raised under `jit` too.
    traced = any(map(checks.is_traced, jax.tree.leaves(arguments)))
    with contextlib.nullcontext() if traced else jax.core.eval_context():
        temperature, lowest, highest, fits = _temperature(*arguments)
        refused = not traced and not fits
    if refused:
        raise ValueError(
            "No λ fits noise = λ (2R)⁻¹, which the path integral needs: the eigenvalues of "
            f"2 R noise must be one positive number, but range from {lowest.item():.4g} to "
            f"{highest.item():.4g}. Choose `R` as a multiple of the inverse of `noise`."
        )
    return Objective((task,), temperature, fits, dt, steps)


@jax.jit
def _temperature(
    task: Task, actuation: Actuation, probes: Float[Array, "P n"]
) -> tuple[Array, Array, Array, Array]:
    def product(x: State, t: Float[Array, ""]) -> Float[Array, "k k"]:
        root = actuation.noise_root(x, t)
        return 2 * root.T @ task.input_weight(x, t, len(root)) @ root

    times = jnp.linspace(0, task.horizon, _PROBE_TIMES, endpoint=False)
    if not (reads(task.R, "x") or reads(actuation.noise, "x")):
        probes = probes[:1]
    products = jax.vmap(jax.vmap(product, (0, None)), (None, 0))(probes, times)
    temperature = jnp.mean(jnp.diagonal(products, axis1=-2, axis2=-1))
    eigenvalues = jnp.linalg.eigvalsh(jax.lax.stop_gradient(products))
    lowest, highest = eigenvalues.min(), eigenvalues.max()
    fits = (lowest > 0) & (highest - lowest <= _MISMATCH * highest)
    return temperature, lowest, highest, fits


def _in_units(cost: Float[Array, ""], scale: Float[Array, ""]) -> Float[Array, ""]:
    """`cost` times `scale`, with a finite derivative in `scale` where the cost is not finite."""
    finite = jnp.isfinite(cost)
    return jnp.where(finite, jnp.where(finite, cost, 0) * scale, jax.lax.stop_gradient(cost))
