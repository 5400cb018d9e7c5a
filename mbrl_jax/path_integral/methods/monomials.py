"""Polynomials of the whitened state, with every monomial up to a degree."""

import functools
import itertools
import math
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from ...approximators.bases import Monomials
from ..fields import State


def size(states: int, degree: int) -> int:
    return math.comb(states + degree, degree)


def monomials(z: State, degree: int) -> Float[Array, " r"]:
    """Ordered by degree, so that the basis of a lower degree is a prefix."""
    higher = [Monomials(degree)(z)] if degree > 1 else []
    return jnp.concatenate([jnp.ones(1), z, *higher])


class _Derivatives(NamedTuple):
    """The coefficient of monomial a in ∂/∂z_k is factors[k, a] θ[sources[k, a]]."""

    sources: Int[np.ndarray, "n lower"]
    factors: Float[np.ndarray, "n lower"]


@functools.cache
def _derivatives(states: int, degree: int) -> _Derivatives:
    entries = range(states)
    terms = [t for k in range(degree + 1) for t in itertools.combinations_with_replacement(entries, k)]
    position, lower = {term: i for i, term in enumerate(terms)}, terms[: size(states, degree - 1)]
    sources = [[position[tuple(sorted((*term, k)))] for term in lower] for k in entries]
    factors = [[term.count(k) + 1.0 for term in lower] for k in entries]
    return _Derivatives(np.array(sources), np.array(factors))


def differentiate(θ: Float[Array, "r ..."], states: int, degree: int) -> Float[Array, "n lower ..."]:
    """The coefficients of the gradient."""
    sources, factors = _derivatives(states, degree)
    return θ[sources] * factors.reshape(*factors.shape, *[1] * (θ.ndim - 1))


class Frame(eqx.Module):
    """The coordinates z = (x - mean) @ whitening, and the region in which polynomials are trusted."""

    mean: State
    whitening: Float[Array, "n n"]
    lower: State
    upper: State
    radius: Float[Array, ""]

    def __call__(self, x: State) -> State:
        return (x - self.mean) @ self.whitening

    def nearest(self, x: State) -> State:
        """z at a nearby point of the data's box that is no further out than the data are."""
        z = self(jnp.clip(x, self.lower, self.upper))
        return z * self.radius / jnp.sqrt(jnp.maximum(z @ z, self.radius**2))
