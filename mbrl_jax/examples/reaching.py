"""The task of section 5.2: a five-joint arm keeps its hand on a plane, and ends on a target.

The paper gives no dimensions or weights, so these are our reconstruction.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from .. import path_integral as pi
from ..path_integral.rollouts import corrected_cost

DT, HORIZON, NOISE, R, PLANE = 0.02, 2.0, 0.04, 0.5, 0.7
START = np.array([0.0, -0.8, 0.0, 1.6, 0.0])


def hand(q: Float[Array, " 5"]) -> Float[Array, " 3"]:
    """Rz(q1) Ry(q2) [0.4 e + Rx(q3) Ry(q4) [0.35 e + Rz(q5) 0.25 e]], with e along x."""
    turn = lambda a, b, joint: (
        jnp.cos(q[joint]) * a - jnp.sin(q[joint]) * b,
        jnp.sin(q[joint]) * a + jnp.cos(q[joint]) * b,
    )
    x, y = turn(0.25, 0.0, 4)
    z, x = turn(0.0, x + 0.35, 3)
    y, z = turn(y, z, 2)
    z, x = turn(z, x + 0.4, 1)
    return jnp.array([*turn(x, y, 0), z])


def system() -> pi.Diffusion:
    """Position control: dq = u dt + dξ."""
    return pi.Diffusion(lambda q, t: jnp.zeros(5), B=1.0, noise=NOISE)


def targets(degrees: Any = (30, 90, 150, 210, 270, 330)) -> Float[np.ndarray, "targets 3"]:
    """Points of a circle in the plane."""
    angle = np.radians(degrees)
    return np.column_stack([PLANE + 0 * angle, 0.35 * np.cos(angle), 0.35 * np.sin(angle) - 0.15])


def skill() -> pi.Task:
    return pi.Task(_off_plane, None, R, HORIZON)


def reach(target: ArrayLike, *, with_skill: bool = True) -> pi.Task:
    miss = jax.tree_util.Partial(_miss, jnp.asarray(target))
    return pi.Task(_off_plane if with_skill else None, miss, R, HORIZON)


def _off_plane(q: Array, t: Array) -> Array:
    return 10 * (hand(q)[0] - PLANE) ** 2


def _miss(target: Array, q: Array) -> Array:
    return 8 * jnp.sum((hand(q) - target) ** 2)


def training_paths(policy: pi.Solution | None, count: int, key: PRNGKeyArray) -> pi.Paths:
    """Paths of 100 transitions each, from the start plus 0.2 rad of noise in each joint."""
    scatter, noise = jax.random.split(key)
    starts = START + 0.2 * jax.random.normal(scatter, (count, 5))
    return pi.rollout(system(), policy, starts, dt=DT, key=noise, horizon=HORIZON)


def cost_and_bound(paths: pi.Paths, task: pi.Task) -> tuple[Array, Array]:
    """The mean cost of some paths, and the importance-sampling estimate of the optimum."""
    costs = corrected_cost(paths, task)
    return costs.mean(), pi.path_weights(costs, 2 * R * NOISE).value
