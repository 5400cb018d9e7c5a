"""The answer to one task: its value and its policy."""

import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from .. import checks
from ..engine.context import exact_products
from .check import Check, check
from .controller import AbstractController, refuse_longer
from .coverage import Coverage
from .diffusion import Actuation, Diffusion
from .fields import State, Time, as_states, step_at
from .methods.method import AbstractCostToGo
from .objective import Objective, Step
from .status import EXPLANATIONS, Verdict


class Solution(AbstractController):
    """What `embedding.solve` returns.

    Each query takes one state (n,) or many (..., n), and a time that broadcasts against them.
    Between two steps it gives the value of the earlier. It warns of a state outside the data,
    except under a JAX transformation; there, ask `covers`.

    Attributes:
        code: A `Verdict`, as an integer.
    """

    cost_to_go: AbstractCostToGo
    objective: Objective
    actuation: Actuation
    coverage: Coverage
    code: Int[Array, "*batch"]

    @property
    def ok(self) -> Bool[Array, "*batch"]:
        """Whether the method's own checks passed. `check` tests the solution on the plant."""
        return self.code == int(Verdict.OK)

    @property
    def status(self) -> str:
        """Why the solution is not ok, and what to do."""
        codes = np.asarray(self.code)
        if codes.ndim == 0:
            return EXPLANATIONS[Verdict(int(codes))]
        kinds, counts = np.unique(codes, return_counts=True)
        return "\n".join(
            f"{k}: {EXPLANATIONS[Verdict(c)]}" for c, k in zip(kinds, counts, strict=True)
        )

    @property
    def temperature(self) -> Float[Array, "*batch"]:
        """λ."""
        return self.objective.temperature

    def value(self, x: ArrayLike, t: ArrayLike = 0.0) -> Float[Array, "..."]:
        """The least expected cost from x, without what was charged on arrival there."""
        return self._query(Solution._value, x, t)

    def desirability(self, x: ArrayLike, t: ArrayLike = 0.0) -> Float[Array, "..."]:
        """Ψ = exp(-value / λ)."""
        return self._query(Solution._desirability, x, t)

    def policy(self, x: ArrayLike, t: ArrayLike = 0.0) -> Float[Array, "... k"]:
        """The input to hold from time t until the next step."""
        return self._query(Solution._policy, x, t)

    def covers(self, x: ArrayLike) -> Bool[Array, "..."]:
        """Whether x lies within the data. Elsewhere every answer is an extrapolation."""
        return _evaluate(Solution._nothing, self, self._states(x), 0.0)[1]

    def check(
        self,
        system: Diffusion,
        x0: ArrayLike,
        *,
        key: PRNGKeyArray,
        count: int = 1_000,
        tolerance: float = 0.1,
    ) -> Check:
        """Simulates the policy, and compares its cost with the predicted one.

        Args:
            system: The plant. Without one, pass `embedding.model`.
            x0: The start, (n,), or several, (..., n).
            key: A JAX random key.
            count: The number of paths from each start.
            tolerance: The relative difference that still passes.
        """
        return check(self, system, self._states(x0, "x0"), key, count, tolerance)

    def __repr__(self) -> str:
        status = "traced" if checks.is_traced(self.code) else self.status
        return f"Solution({self.objective.steps} steps of {self.objective.dt:g}: {status})"

    def command(self, memory: None, x: State, t: Time) -> tuple[None, Float[Array, " k"]]:
        return None, self._policy(x, t)

    def start(self, x: State) -> None:
        self._states(x, "x0")

    def check_timing(self, dt: float, horizon: float) -> None:
        refuse_longer(horizon, self.objective.steps * self.objective.dt)

    def shift(self, x: State, step: Step) -> Float[Array, " k"]:
        shift = self.cost_to_go.shift(x, step, self._spread(x, step))
        return jnp.where(jnp.isfinite(shift) & (self.code < Verdict.DIVERGED), shift, 0)

    def _spread(self, x: State, step: Step) -> Float[Array, "n k"]:
        return self.actuation.spread(x, self.objective.time(step), self.objective.dt)

    def _step(self, t: Time) -> tuple[Int[Array, ""], Bool[Array, ""]]:
        """The step that holds t, and whether t is the horizon."""
        step = step_at(t, self.objective.dt)
        return jnp.clip(step, 0, self.objective.steps - 1), step >= self.objective.steps

    def _value(self, x: State, t: Time) -> Float[Array, ""]:
        step, ended = self._step(t)
        cost = self.cost_to_go(x, step, self._spread(x, step))
        cost = jnp.where(ended, self.objective.final_cost(x), cost)
        return jnp.where(self.code < Verdict.DIVERGED, self.temperature * cost, jnp.inf)

    def _desirability(self, x: State, t: Time) -> Float[Array, ""]:
        step, ended = self._step(t)
        Ψ = self.cost_to_go.desirability(x, step, self._spread(x, step))
        Ψ = jnp.where(ended, jnp.exp(-self.objective.final_cost(x)), Ψ)
        return jnp.where(self.code < Verdict.DIVERGED, Ψ, 0)

    def _policy(self, x: State, t: Time) -> Float[Array, " k"]:
        step = self._step(t)[0]
        u = self.actuation.input(
            x, self.objective.time(step), self.objective.dt, self.shift(x, step)
        )
        return jnp.where(jnp.isfinite(u), u, 0)

    def _nothing(self, x: State, t: Time) -> Array:
        return jnp.zeros(())

    def _states(self, x: ArrayLike, name: str = "x") -> Any:
        if self.code.ndim:
            raise ValueError(
                f"This is a batch of {self.code.size} solutions. Query it under `jax.vmap`, or "
                "take one with `jax.tree.map(lambda leaf: leaf[i], solutions)`."
            )
        return as_states(name, x, self.coverage.lower.shape[-1])

    def _query(self, quantity: Callable[..., Array], x: ArrayLike, t: ArrayLike) -> Array:
        states, times = self._states(x), checks.numbers("t", t)
        horizon = self.objective.steps * self.objective.dt
        if not checks.is_traced(times) and (np.abs(times - horizon / 2) > 0.50001 * horizon).any():
            worst = times.ravel()[np.abs(times - horizon / 2).argmax()]
            raise ValueError(f"`t` must lie in the horizon [0, {horizon:g}], but got {worst:g}.")
        with exact_products():
            values, covered = _evaluate(quantity, self, states, times)
        if not checks.is_traced(covered) and not np.all(covered):
            warnings.warn(
                "A state lies outside the data, so its answer is an extrapolation. "
                "`solution.covers(x)` says which. Gather transitions there.",
                stacklevel=5,
            )
        return values


def _at_many(quantity: Any, solution: Solution, x: Array, t: Array) -> tuple[Array, Array]:
    try:
        batch = jnp.broadcast_shapes(x.shape[:-1], jnp.shape(t))
    except ValueError:
        raise ValueError(
            f"`t` must be one time or one for each state, {x.shape[:-1]}, but has shape {t.shape}."
        ) from None
    at_one = lambda x, t: (quantity(solution, x, t), solution.coverage(x))
    if not batch:
        return at_one(x, t)
    states = jnp.broadcast_to(x, (*batch, x.shape[-1])).reshape(-1, x.shape[-1])
    if jnp.ndim(t):
        times = jnp.broadcast_to(t, batch).ravel()
        flat = jax.lax.map(lambda point: at_one(*point), (states, times), batch_size=4_096)
    else:
        flat = jax.lax.map(lambda x: at_one(x, t), states, batch_size=4_096)
    return jax.tree.map(lambda a: a.reshape(*batch, *a.shape[1:]), flat)


_evaluate = jax.jit(_at_many, static_argnums=0)
