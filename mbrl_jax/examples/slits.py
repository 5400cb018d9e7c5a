"""The double slit of section 5.1, with its closed form.

A particle dx = (f + u) dt + dξ must pass a wall through one of two slits, and end near the origin.
The problem is Kappen's (2005).
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import log_ndtr
from jaxtyping import Array, Float

from .. import path_integral as pi

DT, WALL_TIME, HORIZON, WALL_COST = 0.02, 1.0, 2.0, 1e4


class DoubleSlit(NamedTuple):
    """With unit noise, so that λ = 2R. The drift is `wind` sin 2x, and the terminal cost ω x²."""

    R: float
    ω: float
    slits: tuple[tuple[float, float], ...]
    wind: float
    box: float
    error_interval: float
    starts: tuple[float, ...]

    def system(self) -> pi.Diffusion:
        return pi.Diffusion(jax.tree_util.Partial(_drift, self.wind), B=1.0, noise=1.0)

    def task(self) -> pi.Task:
        wall = jax.tree_util.Partial(_wall, np.array(self.slits, float))
        return pi.Task(wall, jax.tree_util.Partial(_miss, self.ω), self.R, HORIZON)

    def value(self, x: Float[Array, " 1"], t: Any) -> Float[Array, ""]:
        """The exact cost-to-go without wind, for an impenetrable wall."""
        λ, position = 2 * self.R, x[0]
        width = λ / (2 * self.ω)
        variance = width + HORIZON - t
        log_free = jnp.log(width / variance) / 2 - position**2 / (2 * variance)
        # Until the wall, add the chance that a path bound for the target meets a slit.
        before = t < WALL_TIME - DT / 2
        first, second = jnp.where(before, WALL_TIME - t, 1.0), width + HORIZON - WALL_TIME
        deviation = jnp.sqrt(first * second / variance)
        edges = (np.array(self.slits) - second * position / variance) / deviation
        # Reflected into the lower tail, where the logarithm of the distribution is accurate.
        low, high = jnp.where(edges.sum(1) > 0, -edges.T[::-1], edges.T)
        log_open = log_ndtr(high) + jnp.log1p(-jnp.exp(log_ndtr(low) - log_ndtr(high)))
        return -λ * (log_free + jnp.where(before, jax.nn.logsumexp(log_open), 0))

    def by_quadrature(self, spacing: float = 0.01) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Positions z, and Ψ and the optimal input there at each step, with or without wind."""
        z = np.arange(-self.box - 2, self.box + 2, spacing) + spacing / 2
        noise = z - (z + self.wind * np.sin(2 * z) * DT)[:, None]
        chances = np.exp(-(noise**2) / (2 * DT)) * spacing / np.sqrt(2 * np.pi * DT)
        pushes, Ψ, tables = chances * noise / DT, np.exp(-self.ω * z**2 / (2 * self.R)), []
        for arrival in range(round(HORIZON / DT), 0, -1):
            if arrival == round(WALL_TIME / DT):
                Ψ = Ψ * np.any([(a < z) & (z < b) for a, b in self.slits], axis=0)
            Ψ, push = chances @ Ψ, pushes @ Ψ
            tables.append((Ψ, push / np.maximum(Ψ, 1e-300)))
        desirabilities, inputs = np.array(tables[::-1]).swapaxes(0, 1)
        return z, desirabilities, inputs

    def l1_error(self, estimate: Callable[[np.ndarray], Any]) -> float:
        """∫|Ψ̂ - Ψ| / ∫Ψ at t = 0, where `estimate` takes states (m, 1)."""
        z, Ψ = _start_of(self)
        return float(np.abs(np.asarray(estimate(z[:, None])) - Ψ).sum() / Ψ.sum())

    def policy(self, x: Float[Array, " 1"], t: Any) -> Float[Array, " 1"]:
        return -jax.grad(self.value)(x, t) / (2 * self.R)


@functools.cache
def _start_of(slit: DoubleSlit) -> tuple[np.ndarray, np.ndarray]:
    z, Ψ, _ = slit.by_quadrature()
    inside = np.abs(z) < slit.error_interval
    return z[inside], Ψ[0, inside]


def _drift(wind: float, x: Array, t: Array) -> Array:
    return wind * jnp.sin(2 * x)


def _wall(slits: Float[Array, "slits 2"], x: Array, t: Array) -> Array:
    through = jnp.any((slits[:, 0] < x[0]) & (x[0] < slits[:, 1]))
    return jnp.where((jnp.abs(t - WALL_TIME) < DT / 2) & ~through, WALL_COST / DT, 0.0)


def _miss(ω: float, x: Array) -> Array:
    return ω * x[0] ** 2


MILD = DoubleSlit(0.5, 1.0, ((-2, -1), (1.5, 2.5)), 0.0, 5.0, 3.0, (-2.0, 0.0, 0.5, 2.0))
DRIFT = MILD._replace(wind=1.5)
KAPPEN = DoubleSlit(0.05, 0.5, ((-6, -4), (6, 8)), 0.0, 10.0, 8.0, (-5.0, 0.0, 1.0, 3.0, 6.0))


def cost_and_hits(paths: pi.Paths) -> tuple[float, float]:
    """The mean cost without the wall, and the share of paths that hit it."""
    cost = paths.input_cost.sum(-1) * DT + paths.terminal_cost
    return float(cost.mean()), float(np.any(paths.running_cost, -1).mean())
