"""Polynomials of the whitened state, with every monomial up to a degree."""

import functools
import itertools
import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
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


def _terms(states: int, degree: int) -> list[tuple[int, ...]]:
    """Each monomial, as the entries that it multiplies."""
    of_degree = functools.partial(itertools.combinations_with_replacement, range(states))
    return [term for k in range(degree + 1) for term in of_degree(k)]


def gaussian_moments(states: int, degree: int, deviation: float) -> Float[np.ndarray, "r r"]:
    """The mean product of each two monomials, for independent normal entries."""
    powers = np.array([[term.count(k) for term in _terms(states, degree)] for k in range(states)])
    moment = lambda k: 0 if k % 2 else math.prod(range(1, k, 2)) * deviation**k
    by_power = np.array([moment(k) for k in range(2 * degree + 1)], float)
    return math.prod(by_power[row[:, None] + row] for row in powers)  # pyright: ignore


class _Derivatives(NamedTuple):
    """The coefficient of monomial a in ∂/∂z_k is factors[k, a] θ[sources[k, a]]."""

    sources: Int[np.ndarray, "n lower"]
    factors: Int[np.ndarray, "n lower"]


@functools.cache
def _derivatives(states: int, degree: int) -> _Derivatives:
    entries, terms = range(states), _terms(states, degree)
    position, lower = {term: i for i, term in enumerate(terms)}, terms[: size(states, degree - 1)]
    sources = [[position[tuple(sorted((*term, k)))] for term in lower] for k in entries]
    factors = [[term.count(k) + 1 for term in lower] for k in entries]
    return _Derivatives(np.array(sources, np.int32), np.array(factors, np.int32))


def differentiate(
    θ: Float[Array, "r ..."], states: int, degree: int
) -> Float[Array, "n lower ..."]:
    """The coefficients of the gradient."""
    sources, factors = _derivatives(states, degree)
    return θ[sources] * factors.reshape(*factors.shape, *[1] * (θ.ndim - 1))


def hessian_of(quadratic: Any, states: int) -> Any:
    """The Hessian, (n, n, ...), of a quadratic with these coefficients."""
    return differentiate(quadratic, states, 2)[:, 1:]


class Frame(eqx.Module):
    """The coordinates z = (x - mean) @ whitening, and where polynomials are trusted."""

    mean: State
    whitening: Float[Array, "n n"]
    lower: State
    upper: State
    radius: Float[Array, ""]

    def __call__(self, x: State) -> State:
        return (x - self.mean) @ self.whitening

    def nearest(self, x: State) -> State:
        """z at a nearby point of the data's box within the radius."""
        z = self(jnp.clip(x, self.lower, self.upper))
        return z * self.radius / jnp.sqrt(jnp.maximum(z @ z, self.radius**2))


def table(frame: Frame, x: Float[np.ndarray, "N n"], degree: int) -> Float[np.ndarray, "N r"]:
    """The monomials at many states, in float64 whatever the caller's precision."""
    with jax.enable_x64(True):
        return np.asarray(_table(frame, x, degree))


@functools.partial(jax.jit, static_argnums=2)
def _table(frame: Frame, x: Any, degree: int) -> Float[Array, "N r"]:
    return jax.vmap(lambda x: monomials(frame(x), degree))(x)
