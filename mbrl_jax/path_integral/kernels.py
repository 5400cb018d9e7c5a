"""Kernels, and ridge regression with them in full or at low rank."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jaxtyping import Array, ArrayLike, Float, Int
from scipy.linalg import lapack

from .. import checks
from ..engine.context import uses_float64
from ..engine.function import as_function, pin
from .fields import AbstractTraceable, State, as_callable

Kernel = Callable[[State, State], Array]

MOST_DENSE_SAMPLES = 12_000
MOST_ENTRIES = 2**28
_CANDIDATES = 2_048


class Gaussian(AbstractTraceable):
    """The kernel exp(-|φ(x) - φ(y)|² / 2ℓ²).

    Args:
        length: ℓ: one number, or one for each feature. By default the paper's choice, where 2ℓ²
            equals the mean distance between the samples.
        features: The map φ, such as the position of a hand. By default the state itself.
    """

    length: checks.Numbers | None
    features: Callable[..., Array] | None

    def __init__(self, length: ArrayLike | None = None, features: Callable[..., Any] | None = None):
        if length is not None:
            length = checks.signed("length", checks.numbers("length", length), positive=True)
        self.length = length
        self.features = None if features is None else as_function("features", features)

    def mapped(self, x: State) -> Float[Array, " features"]:
        return jnp.ravel(x if self.features is None else self.features(x))

    def __call__(self, x: State, y: State) -> Float[Array, ""]:
        if self.length is None:
            raise ValueError("This kernel takes its `length` from the data. Pass one to call it.")
        difference = self.mapped(x) - self.mapped(y)
        if self.length.ndim:
            checks.shaped("`length`", self.length.shape, difference.shape, "one for each feature")
        return jnp.exp(-0.5 * jnp.sum((difference / self.length) ** 2))


def prepared(kernel: Any, x: Float[np.ndarray, "m n"]) -> Kernel:
    """`kernel`, pinned, with the paper's bandwidth if it has none."""
    if not uses_float64():
        raise ValueError(
            "Kernel ridge regression loses its accuracy in float32. Use the default method, or "
            f"start the program with {checks.ENABLE_FLOAT64}."
        )
    kernel = pin(as_callable("kernel", kernel, "xy"), x.shape[1])
    if not isinstance(kernel, Gaussian) or kernel.length is not None:
        return kernel
    from scipy.spatial.distance import pdist  # Slow to import.

    distances = pdist(np.asarray(_mapped(kernel, some_of(x, _CANDIDATES))))
    if not distances.any():
        raise ValueError("The samples are all at one point, so they give the kernel no `length`.")
    return Gaussian(np.sqrt(distances.mean() / 2), kernel.features)


def sections(kernel: Kernel, x: State, centers: Float[Array, "r n"]) -> Float[Array, " r"]:
    values = jax.vmap(lambda center: kernel(x, center))(centers)
    checks.shaped("`kernel(x, y)`", values.shape[1:], (), "it compares two states")
    return values


def gram(kernel: Kernel, x: Float[np.ndarray, "m n"], centers: np.ndarray) -> np.ndarray:
    # Padded, so that similar ranks share a compiled program.
    padded = np.pad(centers, [(0, -len(centers) % 32), (0, 0)], "edge")
    matrix = np.asarray(_gram(kernel, x, padded))[:, : len(centers)]
    if not np.isfinite(matrix).all():
        raise ValueError("`kernel` must be finite at the samples, but gave NaN or infinity.")
    return matrix


_mapped = jax.jit(jax.vmap(Gaussian.mapped, (None, 0)))
_gram = jax.jit(jax.vmap(sections, (None, 0, None)))


def some_of(rows: np.ndarray, count: int) -> np.ndarray:
    """At most `count` rows, chosen at random but the same at every call."""
    return rows if len(rows) <= count else rows[_choice(len(rows), count)]


@functools.lru_cache(maxsize=32)
def _choice(total: int, count: int) -> Int[np.ndarray, " count"]:
    return np.random.default_rng(0).choice(total, count, replace=False)


def pivoted_cholesky(
    matrix: Float[np.ndarray, "c c"], rank: int, tolerance: float
) -> tuple[Int[np.ndarray, " r"], Float[np.ndarray, "r r"]]:
    """Up to `rank` rows that span a Gram matrix, and the Cholesky factor of theirs."""
    limit = tolerance * matrix.diagonal().max()
    factor, order, found, _ = lapack.dpstrf(matrix, tol=limit, lower=True)  # pyright: ignore
    rank = min(rank, found)
    return order[:rank] - 1, np.tril(factor[:rank, :rank])


class Ridge(NamedTuple):
    """The regression of values y at the samples is k(x, centers) @ smoother @ y."""

    centers: Float[np.ndarray, "r n"]
    smoother: Float[np.ndarray, "r m"]


def checked_ridge(ridge: Any, rank: Any) -> tuple[float, int | None]:
    ridge = float(checks.signed("ridge", checks.scalar("ridge", ridge), positive=False))
    return ridge, None if rank is None else checks.count("rank", rank)


def fit_ridge(
    kernel: Kernel,
    x: Float[np.ndarray, "m n"],
    weights: Float[np.ndarray, " m"],
    ridge: float,
    rank: int | None,
) -> Ridge:
    """(W K + ε m I)⁻¹ W, or its counterpart on `rank` centres."""
    m, root = len(x), np.sqrt(weights)
    if rank is None:
        if m > MOST_DENSE_SAMPLES:
            raise ValueError(
                f"Without `rank` the time grows with the cube of the {m:,} samples, and the limit "
                f"is {MOST_DENSE_SAMPLES:,}. Pass `rank=200`, say."
            )
        inverse = _solve(root[:, None] * gram(kernel, x, x) * root, np.diag(root), ridge * m)
        return Ridge(x, root[:, None] * inverse)
    candidates = some_of(x, min(max(256, 8 * rank), max(_CANDIDATES, 2 * rank), MOST_DENSE_SAMPLES))
    chosen, factor = pivoted_cholesky(gram(kernel, candidates, candidates), rank, 1e-12)
    if not len(chosen):
        raise ValueError("`kernel` must be positive definite, but k(x, x) is never positive.")
    if m * len(chosen) > MOST_ENTRIES:
        raise ValueError(
            f"{m:,} samples at rank {len(chosen)} need more than {MOST_ENTRIES:,} numbers. "
            "Lower `rank`, or use fewer samples."
        )
    centers = candidates[chosen]
    features = scipy.linalg.solve_triangular(factor, gram(kernel, x, centers).T, lower=True) * root
    coefficients = _solve(features @ features.T, features * root, ridge * m)
    return Ridge(centers, scipy.linalg.solve_triangular(factor.T, coefficients))


def _solve(matrix: np.ndarray, right: np.ndarray, jitter: float) -> np.ndarray:
    matrix[np.diag_indices_from(matrix)] += jitter
    try:
        factor = scipy.linalg.cho_factor(matrix, overwrite_a=True)
    except np.linalg.LinAlgError:
        raise ValueError(
            "The kernel matrix does not factorise: samples repeat or lie close for this kernel, "
            "or the kernel is not positive definite. Raise `ridge`, or pass `rank`."
        ) from None
    return scipy.linalg.cho_solve(factor, right, overwrite_b=True)


def stack_padded(arrays: list[np.ndarray], mode: Any = "constant") -> Array:
    """Stacks arrays of unequal shape, padded with zeros or by another `mode` of `np.pad`."""
    if len(arrays) == 1:
        return jnp.asarray(arrays[0][None])
    shape = np.max([a.shape for a in arrays], axis=0)
    pad = lambda a: np.pad(a, [(0, extra) for extra in shape - a.shape], mode)
    return jnp.asarray(np.stack([pad(a) for a in arrays]))
