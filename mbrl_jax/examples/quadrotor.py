"""A quadrotor in a plane. Its state is (y, z, tilt) and their rates.

The inputs are the thrusts of its two rotors, less those that make it hover.
"""

import jax.numpy as jnp
from jaxtyping import Array, Float

from ..systems.control_affine import ControlAffine
from ..systems.problem import Problem
from .example import Benchmark, Demonstration, symmetric


def f(x: Float[Array, " 6"]) -> Float[Array, " 6"]:
    return jnp.array([*x[3:], -9.81 * jnp.sin(x[2]), 9.81 * (jnp.cos(x[2]) - 1), 0])


def g(x: Float[Array, " 6"], leverage: Array) -> Float[Array, "6 2"]:
    thrust = [[-jnp.sin(x[2])] * 2, [jnp.cos(x[2])] * 2]
    return jnp.vstack([jnp.zeros((3, 2)), jnp.array([*thrust, [leverage, -leverage]])])


def benchmark() -> Benchmark:
    return Benchmark(
        Problem(ControlAffine(f, g, {"leverage": 5.0})),
        box=symmetric(1.5, 1.5, 0.6, 1.5, 1.5, 1.5),
        starts=(
            (1, 1, 0, 0, 0, 0),
            (0, 0, 0.6, 0, 0, 0),
            (-1.5, 1, 0.4, -1, 0, 1),
            (1, -1, -0.5, 1, -1, -1),
            (1.5, 0, 0, 1.5, 1.5, 0),
        ),
        t1=12.0,
        optimal_costs=(3.132, 3.7021, 15.3576, 18.7081, 11.4748),
    )


def demonstrate() -> Demonstration:
    return benchmark().demonstrate()
