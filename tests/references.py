"""Outside truth for path-integral control, in plain NumPy."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.ndimage import map_coordinates

from mbrl_jax import path_integral as pi

DT = 0.02


class LinearQuadratic(NamedTuple):
    """dx = Ax dt + B(u dt + dξ), with x'x as both running and terminal cost."""

    A: Any
    B: Any
    R: Any
    λ: float
    horizon: float = 1.0

    @property
    def noise(self):
        return self.λ * np.linalg.inv(2 * np.array(self.R))

    def system(self):
        drift = jax.tree_util.Partial(_linear, np.array(self.A, float))
        return pi.Diffusion(drift, self.B, self.noise)

    def data(self, count=2_000, **options):
        corner = np.full(len(self.A), 4.0)
        return pi.sample(self.system(), (-corner, corner), count, DT, jax.random.key(0), **options)

    def embedding(self):
        return pi.embed(self.data(), self.B, self.noise)

    def task(self):
        return pi.Task(lambda x, t: x @ x, lambda x: x @ x, self.R, self.horizon)

    def riccati(self):
        """J(x, 0) = x'Px + c for the path integral of the Euler chain, and the first gain."""
        identity, B, R = np.eye(len(self.A)), np.array(self.B, float), np.array(self.R)
        A, P, c = identity + np.array(self.A) * DT, identity, 0.0
        for _ in range(round(self.horizon / DT)):
            P = P + identity * DT
            gain = np.linalg.solve(R + DT * B.T @ P @ B, B.T @ P)
            c += self.λ / 2 * np.log(np.linalg.det(R + DT * B.T @ P @ B) / np.linalg.det(R))
            P = A.T @ (P - DT * P @ B @ gain) @ A
        return P, c, gain @ A

    def value(self, x):
        P, c, _ = self.riccati()
        return np.einsum("...i,ij,...j", x, P, x) + c

    def policy(self, x):
        return -x @ self.riccati()[2].T


def _linear(A, x, t):
    return A @ x


def obstacle_by_quadrature(running, terminal, noise, λ, steps):
    """J(·, 0) and the policy for dx = u dt + dξ in the plane, by sums over a fine grid."""
    z = np.linspace(-4, 4, 401)
    x, moves, spacing = np.array(np.meshgrid(z, z, indexing="ij")), z - z[:, None], z[1] - z[0]
    chances = np.exp(-(moves**2) / (2 * noise * DT)) * spacing / np.sqrt(2 * np.pi * noise * DT)
    pushes, psi, inputs = chances * moves / DT, np.exp(-terminal(x) / λ), []
    for _ in range(steps):
        arrived = psi * np.exp(-running(x, 0.0) * DT / λ)
        psi = chances @ arrived @ chances.T
        inputs.append([pushes @ arrived @ chances.T / psi, chances @ arrived @ pushes.T / psi])
    inputs = jnp.array(np.array(inputs[::-1]))
    read = lambda table, x: map_coordinates(table, list((x + 4) / spacing), order=1)
    policy = lambda x, t: jax.vmap(read, (0, None))(inputs[jnp.round(t / DT).astype(int)], x)
    return lambda x: read(-λ * np.log(psi), x), policy
