"""Whatever chooses the input of a rollout."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from ..engine.function import as_function
from .fields import State, Time, as_vector


class AbstractController(eqx.Module):
    """A feedback law that may remember something between steps."""

    def start(self, x: State) -> PyTree:
        return None

    def act(
        self, memory: PyTree, x: State, t: Time, inputs: int
    ) -> tuple[PyTree, Float[Array, " k"]]:
        memory, u = self.command(memory, x, t)
        return memory, as_vector("`policy(x, t)`", u, inputs, "it has an entry for each input")

    def command(self, memory: PyTree, x: State, t: Time) -> tuple[PyTree, Array]:
        raise NotImplementedError

    def check_timing(self, dt: float, horizon: float) -> None:
        """Refuses a rollout that this controller was not made for."""


class _Feedback(AbstractController):
    policy: Callable[..., Array]

    def command(self, memory: None, x: State, t: Time) -> tuple[None, Array]:
        return None, self.policy(x, t)


class _Idle(AbstractController):
    def act(self, memory: None, x: State, t: Time, inputs: int) -> tuple[None, Array]:
        return None, jnp.zeros(inputs)


def as_controller(policy: Any) -> AbstractController:
    if policy is None:
        return _Idle()
    owner = (
        getattr(policy, "__self__", None) if getattr(policy, "__name__", "") == "policy" else policy
    )
    if isinstance(owner, AbstractController):
        return owner
    return _Feedback(as_function("policy", policy, takes="xt"))


def refuse_longer(horizon: float, own: float) -> None:
    if horizon > own * (1 + 1e-6):
        raise ValueError(
            f"The rollout lasts {horizon:g}, but `policy` was made for a horizon of {own:g}. "
            "Solve the task again with the longer horizon."
        )


def checked_key(key: Any) -> PRNGKeyArray:
    if not isinstance(key, jax.Array) or key.shape not in ((), (2,)) or key.dtype == float:
        raise TypeError(f"`key` must be one key from `jax.random.key(seed)`, but got {key!r:.80}.")
    return key
