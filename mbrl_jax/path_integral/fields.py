"""Quantities that a user gives either as a constant or as a function of (x, t)."""

from collections.abc import Callable
from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

from .. import checks
from ..engine.function import Function, as_function, in_precision

State = Float[Array, " n"]
Time = Float[ArrayLike, ""]
Field = checks.Numbers | Function


class AbstractTraceable(eqx.Module):
    """A callable of our own. All its numbers are leaves, so it needs no pinning."""

    __call__: ClassVar[Callable[..., Array]]

    def reads(self, letter: str) -> bool:
        """Whether it uses the argument x or t."""
        return True


def as_callable(name: str, value: Any, takes: str = "xt") -> Callable[..., Array]:
    return value if isinstance(value, AbstractTraceable) else as_function(name, value, takes=takes)


def as_weight(name: str, value: Any) -> Field:
    """A positive number or definite matrix, or a function of (x, t) that gives one."""
    if callable(value):
        return as_function(name, value, takes="xt")
    return checks.weight_matrix(name, value, definite=True)


def evaluate(field: Field, x: State, t: Time) -> Array:
    return field(x, t) if callable(field) else in_precision(field)


def reads(field: Any, letter: str) -> bool:
    return isinstance(field, Function | AbstractTraceable) and field.reads(letter)


def as_vector(name: str, value: Array, size: int, reason: str) -> Float[Array, " size"]:
    """`value`, where a number may stand for a vector of length one."""
    vector = jnp.atleast_1d(value)
    checks.shaped(name, vector.shape, (size,), reason)
    return vector


def as_states(name: str, value: Any, size: int) -> checks.Numbers:
    """One state or a batch of them. A number may stand for a state of length one."""
    states = checks.numbers(name, value)
    states = states if states.ndim else states[None]
    if states.shape[-1] != size:
        hint = f" For many states of length one, pass `{name}[:, None]`." if size == 1 else ""
        raise ValueError(
            f"`{name}` must have shape ({size},) or (..., {size}), but has {states.shape}.{hint}"
        )
    return states


def step_at(t: Time, dt: float) -> Int[Array, "..."]:
    """The step that holds t. A time that falls short of a step by rounding alone belongs to it."""
    return jnp.floor(jnp.asarray(t) / dt * (1 + 1e-6) + 1e-4).astype(jnp.int32)


def positive_number(name: str, value: Any) -> float:
    """A duration, which sets the shapes of arrays and so cannot be traced."""
    number = checks.signed(name, checks.scalar(name, value), positive=True)
    if checks.is_traced(number):
        raise TypeError(
            f"`{name}` sets the number of steps, so it must be a plain number, but it is traced. "
            "Keep it out of the arguments of `jit`, `vmap` and `grad`."
        )
    return float(number)
