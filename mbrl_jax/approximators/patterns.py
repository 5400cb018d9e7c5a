"""Centres and extrapolation points that move with the state."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from .. import checks

_State = Float[Array, " n"]


class Shrink(eqx.Module):
    """(x'x + floor) / (1 + saturation x'x), which draws a pattern in as the state comes home.

    Args:
        floor: Its value at the set-point.
        saturation: One over its value far away.
    """

    floor: Float[Array, ""]
    saturation: Float[Array, ""]

    def __init__(self, floor: ArrayLike = 1e-5, saturation: ArrayLike = 1.0):
        number = lambda name, x: checks.signed(name, checks.scalar(name, x), positive=False)
        self.floor = jnp.asarray(number("floor", floor))
        self.saturation = jnp.asarray(number("saturation", saturation))

    def __call__(self, x: _State) -> Float[Array, ""]:
        x = jnp.asarray(x, float)
        return (x @ x + self.floor) / (1 + self.saturation * (x @ x))


class Pattern(eqx.Module):
    """x + shrink(x) offsets. It serves as the `centers` or the `points` of `staf`.

    Args:
        offsets: One a row, (K, n), as from `simplex` or `grid`.
        shrink: A function from the state to a number, such as `Shrink()`. By default it is 1.
    """

    offsets: Float[Array, "K n"]
    shrink: Callable[..., Any] | None

    def __init__(self, offsets: ArrayLike, shrink: Callable[..., Any] | None = None):
        self.offsets = jnp.asarray(checks.numbers("offsets", offsets))
        if self.offsets.ndim != 2 or not self.offsets.size:
            raise ValueError(f"`offsets` must have shape (K, n), but has {self.offsets.shape}.")
        self.shrink = checks.optional_function("shrink", shrink)

    def __call__(self, x: _State, t: Any = None) -> Float[Array, "K n"]:
        return around(x, self.offsets, self.shrink)


class SinusoidalPoints(eqx.Module):
    """Points that swing about the state. Each coordinate is the mean of some sinusoids.

    Args:
        frequencies: In rad/s, (N, n, k): k for each coordinate of each point. Use distinct ones.
        half_width: The largest offset: one number, or one for each entry of the state.
        shrink: As for `Pattern`.
    """

    frequencies: Float[Array, "N n k"]
    half_width: Float[Array, "..."]
    shrink: Callable[..., Any] | None

    def __init__(
        self,
        frequencies: ArrayLike,
        half_width: ArrayLike,
        shrink: Callable[..., Any] | None = None,
    ):
        self.frequencies = jnp.asarray(checks.numbers("frequencies", frequencies))
        if self.frequencies.ndim != 3 or not self.frequencies.size:
            raise ValueError(
                f"`frequencies` must have shape (N, n, k), but has {self.frequencies.shape}: give "
                "k for each coordinate of each point."
            )
        self.half_width = checked_half_width(half_width)
        self.shrink = checks.optional_function("shrink", shrink)

    def __call__(self, x: _State, t: Float[Array, ""]) -> Float[Array, "N n"]:
        return around(
            x, widened(jnp.sin(self.frequencies * t).mean(-1), self.half_width), self.shrink
        )


def simplex(n: int, radius: ArrayLike = 1.0) -> Float[Any, "n+1 n"]:
    """The n + 1 corners of a regular simplex about the origin. The first is on the last axis.

    Args:
        n: The number of states.
        radius: The distance of each corner from the origin.
    """
    corners = np.zeros((1, 0))
    for k in range(1, checks.count("n", n) + 1):
        below = np.column_stack([np.sqrt(1 - k**-2.0) * corners, np.full(k, -1 / k)])
        corners = np.vstack([np.eye(k)[-1], below])
    return checks.positive_scalar("radius", radius) * corners


def around(x: _State, offsets: Array, shrink: Callable[..., Any] | None) -> Float[Array, "K n"]:
    x = jnp.asarray(x, float)
    checks.shaped("Each offset", offsets.shape[1:], x.shape, "it is added to the state")
    return x + (offsets if shrink is None else shrink(x) * offsets)


def widened(offsets: Float[Array, "K n"], half_width: Array) -> Float[Array, "K n"]:
    if half_width.ndim:
        checks.shaped(
            "`half_width`", half_width.shape, offsets.shape[1:], "give one for each state"
        )
    return half_width * offsets


def checked_half_width(half_width: ArrayLike) -> Array:
    array = checks.signed("half_width", checks.numbers("half_width", half_width), positive=False)
    checks.shaped("`half_width`", array.shape, array.shape[:1], "give one for each state, or one")
    return jnp.asarray(array)
