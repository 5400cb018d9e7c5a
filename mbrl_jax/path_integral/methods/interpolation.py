"""Read a table between its nodes and beyond them. Both are exact for a quadratic.

Curvature is limited by that of the neighbours, so that a wall causes no overshoot.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float


def interpolate(
    table: Float[Array, "*shape"], position: Float[Array, " axes"], axes: Sequence[int]
) -> Float[Array, ""]:
    """The value at a fractional index, which is whole except along `axes`."""
    sizes = [4 if axis in axes else 1 for axis in range(table.ndim)]
    corner, fractions = [], []
    for axis, length in enumerate(table.shape):
        if axis in axes:
            inside = jnp.clip(position[axis], 1, length - 2)
            cell = jnp.minimum(jnp.floor(jax.lax.stop_gradient(inside)), length - 3)
            corner.append(cell.astype(jnp.int32) - 1)
            fractions.append(inside - cell)
        else:
            corner.append(jnp.round(position[axis]).astype(jnp.int32))
    patch = jax.lax.dynamic_slice(table, corner, sizes).reshape((4,) * len(axes))
    for θ in fractions:
        a, b, c, d = patch
        patch = b + θ * (c - b) - θ * (1 - θ) / 2 * _curvature(a, b, c, d)
    return patch


def extend(
    table: Float[Array, "*shape"], widths: Sequence[int], *, may_fall: bool
) -> Float[Array, "..."]:
    """A table, continued by `widths` nodes at both ends of each axis, but never far below zero.

    Where control can reach the new nodes they may not fall, or it would chase their slope.
    """
    for axis, width in enumerate(widths):
        if width:
            lines = jnp.moveaxis(table, axis, -1)
            edges = lines[..., :4], lines[..., :-5:-1]
            before, after = (_continued(edge, width, may_fall) for edge in edges)
            table = jnp.moveaxis(jnp.concatenate([before[..., ::-1], lines, after], -1), -1, axis)
    return table


def _continued(
    edge: Float[Array, "... 4"], width: int, may_fall: bool
) -> Float[Array, "... width"]:
    a, b, c, d = (edge[..., k, None] for k in range(4))
    curvature = jnp.maximum(_curvature(a, b, c, d), 0)
    # A quadratic gives both slopes alike. If a wall begins here, the smaller is the true one.
    near, far = a - b, b - c + curvature
    slope = jnp.where(jnp.abs(near) < jnp.abs(far), near, far)
    steps = jnp.arange(1, width + 1)
    return jnp.maximum(
        a + steps * slope + steps * (steps + 1) / 2 * curvature, -1 if may_fall else a
    )


def _curvature(a: Array, b: Array, c: Array, d: Array) -> Array:
    """The mean of two second differences, but at most twice either, and zero if they disagree."""
    left, right = a - 2 * b + c, b - 2 * c + d
    lowest = 2 * jnp.minimum(jnp.maximum(left, right), 0)
    highest = 2 * jnp.maximum(jnp.minimum(left, right), 0)
    return jnp.clip((left + right) / 2, lowest, highest)
