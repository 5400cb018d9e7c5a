"""The weights exp(-cost / λ) of sampled paths."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from ... import checks


class PathWeights(NamedTuple):
    """`value` is -λ log mean exp(-cost / λ). If not `ok`, every weight is zero."""

    weights: Float[Array, " paths"]
    value: Float[Array, ""]
    effective_size: Float[Array, ""]
    invalid: Int[Array, ""]
    ok: Bool[Array, ""]


def path_weights(costs: ArrayLike, temperature: ArrayLike = 1.0) -> PathWeights:
    """Normalised weights, which one bad path cannot ruin.

    Args:
        costs: The cost of each path. A NaN is counted as invalid, and gets no weight. It is a
            failure if no cost is finite, or if one is -inf.
        temperature: λ.
    """
    λ = checks.signed("temperature", checks.scalar("temperature", temperature), positive=True)
    costs = jnp.asarray(costs, float)
    checks.shaped("`costs`", costs.shape, (max(costs.size, 1),), "give one for each path")
    finite = jnp.isfinite(costs)
    ok = finite.any() & ~(costs == -jnp.inf).any()
    least = jnp.where(ok, jnp.min(costs, where=finite, initial=jnp.inf), 0)
    weights = jnp.where(finite & ok, jnp.exp(-jnp.where(finite, costs - least, 0) / λ), 0)
    total = jnp.where(ok, weights.sum(), 1)
    value = jnp.where(ok, least - λ * jnp.log(total / len(costs)), jnp.inf)
    size = jnp.where(ok, total**2 / jnp.where(ok, weights @ weights, 1), 0)
    return PathWeights(weights / total, value, size, jnp.isnan(costs).sum(), ok)
