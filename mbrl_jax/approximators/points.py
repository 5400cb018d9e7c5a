"""Sets of points in a box, at which the Bellman error is extrapolated."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from .. import checks

MOST_POINTS = 2**22


def grid(
    lower: ArrayLike | Sequence[float],
    upper: ArrayLike | Sequence[float],
    count: int | Sequence[int],
) -> Float[Array, "N n"]:
    """Evenly spaced points, corners included, with the last coordinate changing fastest.

    Args:
        lower: The lowest corner of the box, (n,).
        upper: The highest corner, (n,).
        count: Points along each axis: one number, or one for each axis. A lone point is central.
    """
    low, high = box_corners(lower, upper)
    counts = counts_per_axis(count, len(low))
    axes = [np.linspace(0, 1, k) if k > 1 else [0.5] for k in counts]
    unit = np.stack(np.meshgrid(*axes, indexing="ij"), -1).reshape(-1, len(low))
    return jnp.asarray(low * (1 - unit) + high * unit)


def sobol(
    lower: ArrayLike | Sequence[float],
    upper: ArrayLike | Sequence[float],
    count: int,
    *,
    key: PRNGKeyArray | None = None,
) -> Float[Array, "N n"]:
    """Scrambled Sobol points, which fill a box of many dimensions with far fewer than a grid.

    Args:
        lower: The lowest corner of the box, (n,).
        upper: The highest corner, (n,).
        count: The number of points. A power of two covers the box most evenly.
        key: Shifts the points at random, wrapping around the box. Without it they are fixed.
    """
    low, high = box_corners(lower, upper)
    count = checks.count("count", count)
    refuse_too_many("count", count)
    unit = unit_sobol(len(low), count, 0)
    if key is not None:
        unit = (unit + jax.random.uniform(key, low.shape)) % 1
    return jnp.asarray(low * (1 - unit) + high * unit)


def unit_sobol(n: int, count: int, rng: int | np.random.Generator) -> Float[np.ndarray, "N n"]:
    from scipy.stats import qmc  # Slow to import.

    return qmc.Sobol(n, rng=rng).random_base2((count - 1).bit_length())[:count]


def counts_per_axis(count: int | Sequence[int], n: int) -> tuple[int, ...]:
    counts = [checks.count("count", k) for k in np.ravel(count).tolist()]
    counts = counts * n if np.ndim(count) == 0 else counts
    checks.shaped("`count`", (len(counts),), (n,), "give one for each axis")
    refuse_too_many("count", math.prod(counts))
    return tuple(counts)


def box_corners(lower: object, upper: object) -> tuple[checks.Numbers, checks.Numbers]:
    low, high = checks.numbers("lower", lower), checks.numbers("upper", upper)
    low, high = (x if x.ndim else x[None] for x in (low, high))
    checks.shaped("`lower`", low.shape, (max(low.size, 1),), "a corner is one state")
    checks.shaped("`upper`", high.shape, low.shape, "it must match `lower`")
    if not checks.is_traced(high - low) and (high < low).any():
        raise ValueError(f"`upper` must be at least `lower`, {low}, but got {high}.")
    return low, high


def refuse_too_many(name: str, count: int) -> None:
    if count > MOST_POINTS:
        raise ValueError(
            f"`{name}` asks for {count:,} points, and the limit is {MOST_POINTS:,}. "
            "About eight `sobol` points for each feature are enough."
        )
