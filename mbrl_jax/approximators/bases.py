"""Built-in bases. Each has σ(0) = 0 and σ′(0) = 0, as section 3.2 requires."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from .. import checks

# Γ has a row and a column for each feature.
MOST_FEATURES = 4_096

# A monomial as the entries that it multiplies: x1² x3 is (0, 0, 2).
Term = tuple[int, ...]


def refuse_too_many_features(size: int) -> None:
    if size > MOST_FEATURES:
        raise ValueError(
            f"`basis` has {size:,} features, and the limit is {MOST_FEATURES:,}, since time and "
            "memory grow with the square of their number. Choose a smaller basis."
        )


class Monomials(eqx.Module):
    """Monomials of x / scale: all with a degree from 2 to `degree`, for a state of any length.

    They are ordered by degree and then lexically: x1², x1 x2, x2², x1³, x1² x2, and so on.

    Args:
        degree: The highest degree.
        scale: The typical size of the state: one number, or one for each entry.
        powers: Chosen monomials in place of all up to `degree`, as rows of exponents, (L, n).
    """

    scale: Float[Array, "..."]
    degree: int = eqx.field(static=True)
    powers: tuple[tuple[int, ...], ...] | None = eqx.field(static=True)

    def __init__(self, degree: int = 2, scale: ArrayLike = 1.0, *, powers: Any = None):
        self.scale = lengths("scale", scale)
        self.powers = None if powers is None else _checked_powers(powers)
        degree = checks.count("degree", degree, least=2)
        self.degree = degree if self.powers is None else max(map(sum, self.powers))

    def terms(self, n: int) -> list[Term]:
        if self.powers is not None:
            checks.shaped("Each row of `powers`", (len(self.powers[0]),), (n,), "it is for a state")
            return [tuple(i for i in range(n) for _ in range(row[i])) for row in self.powers]
        refuse_too_many_features(math.comb(n + self.degree, n) - n - 1)
        return [term for degree in range(2, self.degree + 1) for term in terms_of(degree, n)]

    def __call__(self, x: Float[Array, " n"]) -> Float[Array, " L"]:
        scaled, terms = in_units("scale", jnp.asarray(x), self.scale), self.terms(len(x))
        # Each monomial is one of the degree below, times an entry of the state.
        position: dict[Term, int] = {(i,): i for i in range(len(x))}
        lower, blocks, order = scaled, [], []
        for degree in range(2, self.degree + 1):
            needed = sorted({term[:degree] for term in terms if len(term) >= degree})
            factors = np.array([(position[term[:-1]], term[-1]) for term in needed])
            lower = lower[factors[:, 0]] * scaled[factors[:, 1]]
            position = {term: i for i, term in enumerate(needed)}
            if any(len(term) == degree for term in terms):
                blocks.append(lower)
                order += needed
        features, place = jnp.concatenate(blocks), {term: i for i, term in enumerate(order)}
        return features if order == terms else features[np.array([place[term] for term in terms])]


def terms_of(degree: int, n: int) -> Iterator[Term]:
    return itertools.combinations_with_replacement(range(n), degree)


def _checked_powers(powers: Any) -> tuple[tuple[int, ...], ...]:
    rows = np.asarray(checks.numbers("powers", powers))
    if (
        rows.ndim != 2
        or not rows.size
        or (rows % 1).any()
        or rows.min() < 0
        or rows.sum(1).min() < 2
    ):
        raise ValueError(
            "`powers` must be rows of whole exponents that each add up to 2 or more, such as "
            f"[[2, 0], [1, 1], [0, 4]], but got {powers!r:.80}."
        )
    return tuple(map(tuple, rows.astype(int).tolist()))


class RadialBasis(eqx.Module):
    """Gaussians exp(-|(x - c) / width|² / 2), each less its tangent plane at the origin.

    Without that correction the policy would push the plant off its equilibrium.

    Args:
        centers: The centres c, (L, n).
        width: One number, or one for each entry of the state.
    """

    centers: Float[Array, "L n"]
    width: Float[Array, "..."]

    def __init__(self, centers: ArrayLike, width: ArrayLike):
        self.centers = jnp.asarray(checks.numbers("centers", centers))
        if self.centers.ndim != 2:
            raise ValueError(f"`centers` must have shape (L, n), but has {self.centers.shape}.")
        self.width = lengths("width", width)

    def __call__(self, x: Float[Array, " n"]) -> Float[Array, " L"]:
        checks.shaped("each of `centers`", self.centers.shape[1:], (len(x),), "it is a state")
        y = in_units("width", jnp.asarray(x), self.width)
        centers = self.centers / self.width
        at_origin = jnp.exp(-0.5 * jnp.sum(centers**2, -1))
        return jnp.exp(-0.5 * jnp.sum((y - centers) ** 2, -1)) - at_origin * (1 + centers @ y)


def lengths(name: str, value: ArrayLike) -> Array:
    return jnp.asarray(checks.signed(name, checks.numbers(name, value), positive=True))


def in_units(name: str, x: Float[Array, " n"], units: Array) -> Float[Array, " n"]:
    if units.ndim:
        checks.shaped(f"`{name}`", units.shape, x.shape, "give one for each entry of the state")
    return x * (1 / units)
