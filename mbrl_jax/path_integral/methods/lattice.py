"""The nodes of a grid, placed so that they resolve the noise of a step where that is affordable."""

import math
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ..fields import State

LEAST_RESOLVED = 0.8  # Cells in a standard deviation, below which a sum over nodes is no integral.
_MARGIN = 0.08


class _Budget(NamedTuple):
    cells_per_deviation: float
    plain: int  # Nodes along an axis whose noise is absent or too fine to resolve.
    least: int
    total: int


BUDGETS = {
    1: _Budget(6.0, 256, 128, 8_192),
    2: _Budget(1.25, 128, 64, 65_536),
    3: _Budget(1.0, 32, 32, 65_536),
}


class Lattice(eqx.Module):
    """The node with index i lies at origin + cells @ i."""

    origin: State
    cells: Float[Array, "n n"]
    to_cells: Float[Array, "n n"]
    shape: tuple[int, ...] = eqx.field(static=True)

    @property
    def indices(self) -> Float[Array, "*shape n"]:
        return jnp.moveaxis(jnp.indices(self.shape, float), 0, -1)

    @property
    def nodes(self) -> Float[Array, "*shape n"]:
        return self.origin + self.indices @ self.cells.T

    def map(self, function: Callable[..., Array], field: Float[Array, "*shape n"]) -> Array:
        """`function` at each node's entry of `field`, in blocks to bound its memory."""
        values = jax.lax.map(function, field.reshape(-1, field.shape[-1]), batch_size=8_192)
        return values.reshape(*self.shape, *values.shape[1:])


def lattice_for(
    x: Float[np.ndarray, "m n"], spreads: Float[np.ndarray, "P n k"], shape: tuple[int, ...] | None
) -> Lattice:
    """A grid over the states x, for noise with these `spreads`, and with this `shape` if given."""
    n, covariances = x.shape[1], spreads @ spreads.mT
    frames = [np.eye(n)]
    # Correlated noise is independent along the axes of a sheared grid.
    if np.linalg.matrix_rank(spreads[0] / x.std(0)[:, None], rtol=1e-3) == n > 1:
        frames.append(np.linalg.cholesky(covariances[0]))
    for frame in frames:
        inverse = np.linalg.inv(frame)
        σ, aligned = deviations(inverse @ spreads)
        spans = np.ptp(x @ inverse.T, axis=0) * (1 + 2 * _MARGIN)
        if aligned and (found := shape or _resolving(spans, σ.min(0))):
            return _covering(x, frame, found)
    return _covering(x, np.eye(n), shape or (BUDGETS[n].plain,) * n)


def deviations(spreads: Float[np.ndarray, "P n k"]) -> tuple[Float[np.ndarray, "P n"], bool]:
    """The standard deviation along each axis, and whether the axes are uncorrelated."""
    covariances = spreads @ spreads.mT
    σ = np.sqrt(np.einsum("pii->pi", covariances))
    across = np.abs(covariances) * (1 - np.eye(σ.shape[1]))
    return σ, bool((across <= 1e-5 * σ[:, None] * σ[..., None]).all())


def _resolving(spans: np.ndarray, σ: np.ndarray) -> tuple[int, ...] | None:
    budget, deviations = BUDGETS[len(spans)], spans / np.where(σ > 0, σ, np.inf)
    for density in np.geomspace(budget.cells_per_deviation, 1.05 * LEAST_RESOLVED, 8):
        # Multiples of 8 let similar data share a compiled program.
        wanted = np.maximum(np.ceil(deviations * density / 8) * 8, budget.least)
        shape = np.where(σ > 0, wanted, budget.plain)
        if math.prod(shape) <= budget.total:
            return tuple(int(k) for k in shape)
    return None


def _covering(x: np.ndarray, frame: np.ndarray, shape: tuple[int, ...]) -> Lattice:
    coordinates = x @ np.linalg.inv(frame).T
    lowest, spans = coordinates.min(0), np.ptp(coordinates, axis=0)
    cells = frame * spans * (1 + 2 * _MARGIN) / (np.array(shape) - 1)
    arrays = frame @ (lowest - _MARGIN * spans), cells, np.linalg.inv(cells)
    return Lattice(*jax.device_put(arrays), shape=shape)
