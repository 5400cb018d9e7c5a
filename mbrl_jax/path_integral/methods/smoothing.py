"""One noise direction of a step on a grid: J ← -log E exp(-J(z + σ ξ)), in logarithms throughout.

Lengths are in cells. J is non-negative, and may span far more than exp can.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from .interpolation import extend, interpolate

_BLOCKS = 12
_PROBES = np.array([-1.0, 1.0, -4.0, 4.0])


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
    padded, offsets = extend(J, [reach]), np.arange(-reach, reach + 1.0)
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
    padded = extend(J, widths.tolist())

    def at_node(here: Array, node: Float[Array, " n"], direction: Float[Array, " n"]) -> Array:
        along = lambda shift: interpolate(padded, node + shift * direction, axes)
        # Shifts are in standard deviations. The slope is read a cell away, but no nearer than
        # the Gauss-Hermite nodes, within which the step would be unstable.
        probe = 1 / jnp.clip(jnp.abs(direction).max(), 1e-6, 3**-0.5)
        probed = jax.vmap(along)(probe * _PROBES)
        behind, ahead = (probed[0] - here) / probe, (probed[1] - here) / probe
        curvature = (ahead + behind) / probe
        # On a ridge the central slope is zero, though either side leads down.
        downhill = jnp.where(ahead < behind, ahead, -behind)
        slope = jnp.where(curvature < 0, downhill, (ahead - behind) / 2)
        shift = jnp.clip(-slope / (1 + jnp.maximum(curvature, 0)), -1e6, 1e6)
        escape = (probed + (probe * _PROBES) ** 2 / 2).min()
        least = jnp.minimum(jnp.minimum(along(shift) + shift**2 / 2, escape), here)
        return least + jnp.log1p(jnp.maximum(curvature, -0.5)) / 2

    nodes = jnp.indices(J.shape, float).reshape(J.ndim, -1).T + widths
    return jax.vmap(at_node)(J.ravel(), nodes, direction.reshape(-1, J.ndim)).reshape(J.shape)
