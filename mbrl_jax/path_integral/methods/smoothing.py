"""One noise direction of a step on a grid: J ← -log E exp(-J(z + σ ξ)), in logarithms throughout.

Lengths are in cells. J is non-negative, and may span far more than exp can.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from .interpolation import extend, interpolate

_BLOCKS = 12


def smooth_by_sum(
    J: Float[Array, "*shape"], σ: Float[Array, "*shape"], axis: int, reach: int, group: int
) -> Float[Array, "*shape"]:
    """For noise along an axis that the grid resolves: sum the nodes around the likeliest one.

    If σ is constant, a `group` of neighbours can share their exponentials.
    """
    lines, σ = jnp.moveaxis(J, axis, -1), jnp.moveaxis(σ, axis, -1)
    flat = lambda a: a.reshape(-1, a.shape[-1])
    spread = flat(σ) if group == 1 else σ.ravel()[:1]
    summed = lambda line, σ: _sum_line(line, σ, reach + group // 2, group)
    smoothed = jax.vmap(summed, (0, 0 if group == 1 else None))(flat(lines), spread)
    return jnp.moveaxis(smoothed.reshape(lines.shape), -1, axis)


def _sum_line(
    J: Float[Array, " N"], σ: Float[Array, " #N"], reach: int, group: int
) -> Float[Array, " N"]:
    stiffness, middles = 0.5 / σ**2, np.arange(0, len(J), group, dtype=np.int32) + group // 2
    best = _likeliest(*jax.lax.stop_gradient((J, stiffness)), middles, reach)
    padded, offsets = extend(J, [reach], may_fall=False), np.arange(-reach, reach + 1.0)
    windows = jax.vmap(lambda start: jax.lax.dynamic_slice(padded, [start], offsets.shape))(best)
    distances, stiffness = (best - middles).astype(float)[:, None], stiffness[:, None]
    exponents = windows + stiffness * (distances + offsets) ** 2
    least = jax.lax.stop_gradient(exponents.min(1, keepdims=True))
    # For a node δ from the middle, the square expands into factors that need no new window.
    δ = np.arange(group) - group // 2
    totals = jnp.exp(least - exponents) @ jnp.exp(2 * stiffness[0] * np.outer(offsets, δ))
    smoothed = (
        least + stiffness * δ * (δ - 2 * distances) - jnp.log(totals * (stiffness / np.pi) ** 0.5)
    )
    return smoothed.ravel()[: len(J)]


def _likeliest(
    J: Float[Array, " N"], stiffness: Float[Array, " #M"], nodes: Int[np.ndarray, " M"], reach: int
) -> Int[Array, " M"]:
    """For each of `nodes`, about where J + stiffness · distance² is least.

    It tries the lowest node of every block of the line, which finds a narrow gap in a wall, and
    then descends by halving strides.
    """
    width = -(-len(J) // _BLOCKS)
    blocks = jnp.pad(J, (0, width * _BLOCKS - len(J)), constant_values=jnp.inf)
    lowest = (blocks.reshape(_BLOCKS, width).argmin(1) + width * np.arange(_BLOCKS)).astype("int32")

    def better(best: tuple[Array, Array], trial: Any) -> tuple[Array, Array]:
        trial = jnp.clip(trial, 0, len(J) - 1)
        cost = J[trial] + stiffness * (trial - nodes).astype(float) ** 2
        return jnp.where(cost < best[1], trial, best[0]), jnp.minimum(cost, best[1])

    best = better((jnp.zeros_like(nodes), jnp.full(len(nodes), jnp.inf, float)), nodes)
    for block in range(_BLOCKS):
        best = better(best, lowest[block])
    strides = [2**k for k in range(width.bit_length(), -1, -1) if 2**k > reach / 16]
    descend = lambda best, s: (better(better(best, best[0] - s), best[0] + s), None)
    return jax.lax.scan(descend, best, jnp.array(strides or [1], jnp.int32))[0][0]


def smooth_by_parabola(
    J: Float[Array, "*shape"], direction: Float[Array, "*shape n"], axes: Sequence[int], reach: int
) -> Float[Array, "*shape"]:
    """For any other noise, along `axes`: Laplace's approximation, which a quadratic obeys."""
    widths = np.array([reach * (axis in axes) for axis in range(J.ndim)])
    nodes = jnp.indices(J.shape, float).reshape(J.ndim, -1).T + widths
    direction = direction.reshape(-1, J.ndim)

    def shifted(table: Array, shifts: Float[Array, "trials N"]) -> Float[Array, "trials N"]:
        """Shifts are in standard deviations."""
        read = functools.partial(
            interpolate, extend(table, widths.tolist(), may_fall=False), axes=axes
        )
        return jax.vmap(jax.vmap(read))(nodes + shifts[..., None] * direction)

    # A cell away, but no nearer than the Gauss-Hermite nodes, within which the step is unstable.
    probe = 1 / jnp.clip(jnp.abs(direction).max(1), 1e-6, 3**-0.5)
    behind, ahead = (shifted(J, jnp.stack([-probe, probe])) - J.ravel()) / probe
    curvature = (ahead + behind) / probe
    # On a ridge the central slope is zero, though either side leads down.
    slope = jnp.where(
        curvature < 0, jnp.where(ahead < behind, ahead, -behind), (ahead - behind) / 2
    )
    stiffened = 1 + jnp.maximum(curvature, 0)
    diffused = J + jnp.log1p(jnp.maximum(curvature, -0.5)).reshape(J.shape) / 2
    if len(axes) == 1:  # Newton's step from the best node of the line, which a wall cannot mislead.
        σ = direction[:, axes[0]]
        σ = jnp.where(jnp.abs(σ) < 1e-6, 1e-6, σ)
        cells = _way_to_likeliest(diffused, σ.reshape(J.shape), axes[0]).ravel()
        best = jnp.arange(J.size) + cells * math.prod(J.shape[axes[0] + 1 :])
        start = cells / σ
        step = jnp.clip(-(slope[best] + start) / stiffened[best], -probe, probe)
        shifts = jnp.stack([start, start + step])
    else:  # The fixed trials find the way out of a wall, where there is no slope.
        newton = jnp.clip(-slope / stiffened, -1e6, 1e6)
        shifts = jnp.stack([newton, newton / 3, -2 * probe, 2 * probe])
    moved = (shifted(diffused, shifts) + shifts**2 / 2).min(0)
    return jnp.minimum(diffused, moved.reshape(J.shape))


def _way_to_likeliest(
    J: Float[Array, "*shape"], σ: Float[Array, "*shape"], axis: int
) -> Int[Array, "*shape"]:
    nodes = np.arange(J.shape[axis], dtype=np.int32)
    way = lambda line, σ: _likeliest(line, 0.5 / σ**2, nodes, 0) - nodes
    lines = (jnp.moveaxis(a, axis, -1) for a in jax.lax.stop_gradient((J, σ)))
    return jnp.moveaxis(jnp.vectorize(way, signature="(n),(n)->(n)")(*lines), -1, axis)
