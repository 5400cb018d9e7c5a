"""The three stages that every method has: settings, an operator, and a cost-to-go."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from ..coverage import Coverage
from ..diffusion import Actuation
from ..fields import State
from ..objective import Objective, Step
from ..status import Verdict
from ..transitions import Transitions


class AbstractCostToGo(eqx.Module):
    """J / λ = -log Ψ at the start of each step."""

    def __call__(self, x: State, step: Step, spread: Float[Array, "n k"]) -> Float[Array, ""]:
        """`spread` is the matrix of the step's noise at x."""
        raise NotImplementedError

    def desirability(self, x: State, step: Step, spread: Float[Array, "n k"]) -> Float[Array, ""]:
        return jnp.exp(-self(x, step, spread))

    def shift(self, x: State, step: Step, spread: Float[Array, "n k"]) -> Float[Array, " k"]:
        """The policy (6), as the standard deviations by which it shifts the noise of the step."""
        raise NotImplementedError


class AbstractOperator(eqx.Module):
    """All that a method keeps of the plant."""

    def solve(self, objective: Objective, thorough: bool) -> tuple[AbstractCostToGo, Array]:
        """The cost-to-go and its `Verdict`. This is called under `jit`."""
        raise NotImplementedError

    @property
    def can_cut_short(self) -> bool:
        """Whether, unless `thorough`, it leaves out remedies that are slow to compile."""
        return False

    def numbers_per_step(self) -> int:
        raise NotImplementedError

    @property
    def time_varying(self) -> bool:
        raise NotImplementedError


class AbstractMethod(eqx.Module):
    def fit(
        self, data: Transitions, actuation: Actuation, coverage: Coverage, skill: Any
    ) -> AbstractOperator:
        """An operator whose solutions include the costs of `skill`, a solution or None."""
        raise NotImplementedError


def first_verdict(*cases: tuple[Bool[Array, ""] | bool, Any]) -> Int[Array, ""]:
    """The verdict of the first case that holds, or else OK."""
    conditions = [jnp.asarray(condition) for condition, _ in cases]
    verdicts = [jnp.asarray(verdict, jnp.int32) for _, verdict in cases]
    return jnp.select(conditions, verdicts, jnp.int32(Verdict.OK))


def undefined(cost: Array) -> Bool[Array, "..."]:
    return jnp.isnan(cost) | (cost == -jnp.inf)
