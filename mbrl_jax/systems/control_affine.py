"""The plant: dx/dt = f(x) + g(x) u, equation (12)."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from .. import checks
from ..engine.function import Function, as_function


class ControlAffine(eqx.Module):
    """The plant dx/dt = f(x) + g(x) u, equation (12), written for one state with `jax.numpy`.

    Args:
        f: The drift, from a state (n,) to (n,).
        g: The input matrix, from a state (n,) to (n, m), or to (n,) for one input.
        parameters: Named numbers. `f` and `g` each get those that they name as arguments, as in
            `f(x, mass)`. Parameters can be swept and differentiated, and changing one compiles
            nothing. So can the fields of an `f` or `g` that is an `equinox.Module`.
    """

    f: Function
    g: Function

    def __init__(
        self,
        f: Callable[..., Any],
        g: Callable[..., Any],
        parameters: Mapping[str, Any] | None = None,
    ):
        if parameters is not None and callable(f) and callable(g):
            f, g = _bind(parameters, f, g)
        self.f = as_function("f", f)
        self.g = as_function("g", g)

    def __call__(self, x: Float[Array, " n"], u: Float[Array, " m"]) -> Float[Array, " n"]:
        """dx/dt at the state `x` under the input `u`."""
        f, g = self.terms(jnp.asarray(x, float))
        return f + g @ jnp.asarray(u, float)

    def terms(self, x: Float[Array, " n"]) -> tuple[Float[Array, " n"], Float[Array, "n m"]]:
        """f(x) and g(x), with their shapes checked."""
        f, g = jnp.atleast_1d(self.f(x)), jnp.atleast_1d(self.g(x))
        g = g[:, None] if g.shape == x.shape else g
        checks.shaped("`f(x)`", f.shape, x.shape, "return one rate for each entry of the state")
        if g.ndim != 2 or len(g) != len(x) or not g.size:
            raise ValueError(
                f"`g(x)` must have shape ({len(x)}, m), but has {g.shape}: return a row for each "
                "state and a column for each input, such as `jnp.array([[0.0], [1.0]])`."
            )
        return f, g


def _bind(parameters: Mapping[str, Any], *functions: Callable[..., Any]) -> list[Any]:
    checks.instance("parameters", parameters, Mapping, 'a dict such as {"mass": 1.0}')
    values = {name: jnp.asarray(checks.numbers(name, value)) for name, value in parameters.items()}
    bound, unused = [], set(values)
    for function in functions:
        _, *names = inspect.signature(function).parameters
        own = {name: values[name] for name in names if name in values}
        bound.append(eqx.Partial(function, **own) if own else function)
        unused -= set(own)
    if unused:
        name = min(unused)
        raise ValueError(
            f"`parameters` has {name!r}, but neither `f` nor `g` takes it. "
            f"Name it as an argument, as in `def f(x, {name})`."
        )
    return bound
