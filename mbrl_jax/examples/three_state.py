"""A plant with three states whose drift has a kink at the origin, for a state-following learner.

From the simulations that accompany Kamalapurkar, Rosenfeld and Dixon, Automatica 74 (2016).
"""

import jax.numpy as jnp
from jaxtyping import Array, Float

from ..systems.control_affine import ControlAffine
from ..systems.problem import Problem
from .example import Benchmark, Demonstration, symmetric


def f(x: Float[Array, " 3"]) -> Float[Array, " 3"]:
    square = (x @ x + x.sum() ** 2) / 2
    # The root has no derivative at zero. This gives it one, and changes no value.
    norm = jnp.where(square > 0, jnp.sqrt(jnp.where(square > 0, square, 1.0)), 0.0)
    return jnp.array([x[1], x[2], norm])


def g(x: Float[Array, " 3"]) -> Float[Array, "3 2"]:
    return jnp.array([[0.0, 0.0], [1.0, 0.0], [0.0, 1.0]])


def benchmark() -> Benchmark:
    problem = Problem(ControlAffine(f, g), Q=10.0)
    return Benchmark(problem, symmetric(1, 1, 1), ((-0.5, 0.5, -0.25),), 10.0, (2.70471,))


def demonstrate() -> Demonstration:
    return benchmark().demonstrate("staf")
