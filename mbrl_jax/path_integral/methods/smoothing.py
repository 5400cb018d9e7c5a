"""One noise direction of a step on a grid: J ← -log E exp(-J(z + σ ξ)), in logarithms throughout.

Lengths are in cells. J is non-negative, and may span far more than exp can.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from .interpolation import extend, interpolate

_BLOCKS = 12
_PROBES = np.array([-1.0, 1.0, -4.0, 4.0])


def smooth_by_sum(
    J: Float[Array, "*shape"], σ: Float[Array, "*shape"], axis: int, reach: int
) -> Float[Array, "*shape"]:
    """For noise along an axis that the grid resolves: sum the nodes around the likeliest one."""
    lines, σ = jnp.moveaxis(J, axis, -1), jnp.moveaxis(σ, axis, -1)
    flat = lambda a: a.reshape(-1, a.shape[-1])
    smoothed = jax.vmap(lambda line, σ: _sum_line(line, σ, reach))(flat(lines), flat(σ))
    return jnp.moveaxis(smoothed.reshape(lines.shape), -1, axis)


def _sum_line(J: Float[Array, " N"], σ: Float[Array, " N"], reach: int) -> Float[Array, " N"]:
    stiffness = 0.5 / σ**2
    best = _likeliest(*jax.lax.stop_gradient((J, stiffness)), reach)
    padded, offsets = extend(J, [reach]), jnp.arange(-reach, reach + 1)
    windows = jax.vmap(lambda start: jax.lax.dynamic_slice(padded, [start], offsets.shape))(best)
    distances = (best - jnp.arange(len(J)))[:, None] + offsets
    exponents = windows + stiffness[:, None] * distances.astype(float) ** 2
    least = jax.lax.stop_gradient(exponents.min(1))
    total = jnp.exp(least[:, None] - exponents).sum(1)
    return least - jnp.log(total / (np.sqrt(2 * np.pi) * σ))


def _likeliest(
    J: Float[Array, " N"], stiffness: Float[Array, " N"], reach: int
) -> Int[Array, " N"]:
    """For each node, about where J + stiffness · distance² is least.

    It tries the lowest node of every block of the line, which finds a narrow gap in a wall, and
    then descends by halving strides.
    """
    nodes, width = jnp.arange(len(J), dtype=jnp.int32), -(-len(J) // _BLOCKS)
    blocks = jnp.pad(J, (0, width * _BLOCKS - len(J)), constant_values=jnp.inf)
    lowest = blocks.reshape(_BLOCKS, width).argmin(1) + width * jnp.arange(_BLOCKS)
    lowest = lowest.astype(jnp.int32)

    def better(best: tuple[Array, Array], trial: Array) -> tuple[Array, Array]:
        trial = jnp.clip(trial, 0, len(J) - 1)
        cost = J[trial] + stiffness * (trial - nodes).astype(float) ** 2
        return jnp.where(cost < best[1], trial, best[0]), jnp.minimum(cost, best[1])

    best = nodes, J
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
        # Shifts are in standard deviations. The slope is read a cell away, or further.
        probe = 1 / jnp.clip(jnp.abs(direction).max(), 1e-6, 1)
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
