"""Outside truth for path-integral control, in plain NumPy."""

import numpy as np

from mbrl_jax.examples.slits import DT


def chain_by_quadrature(slit, spacing=0.01):
    """Midpoints z, and Ψ and the optimal input there at every step of the Euler chain."""
    z = np.arange(-slit.box - 2, slit.box + 2, spacing) + spacing / 2
    noise = z - (z + slit.wind * np.sin(2 * z) * DT)[:, None]
    step = np.exp(-(noise**2) / (2 * DT)) * spacing / np.sqrt(2 * np.pi * DT)
    push, psi, tables = step * noise / DT, np.exp(-slit.ω * z**2 / (2 * slit.R)), []
    for i in range(100, 0, -1):
        if i == 50:
            psi = psi * np.any([(a < z) & (z < b) for a, b in slit.slits], axis=0)
        psi, moment = step @ psi, push @ psi
        tables.append((psi, moment / np.maximum(psi, 1e-300)))
    return z, *np.array(tables[::-1]).swapaxes(0, 1)


def riccati(A, B, Q, final, R, noise, dt, steps):
    """J(x, 0) = x'Px + c of the path integral of the Euler chain, and each step's gain."""
    A, λ, P, c, gains = np.eye(len(A)) + A * dt, 2 * (R @ noise)[0, 0], final, 0.0, []
    for _ in range(steps):
        P = P + Q * dt
        gain = np.linalg.solve(R + dt * B.T @ P @ B, B.T @ P)
        c += λ / 2 * np.linalg.slogdet(np.eye(len(R)) + dt * np.linalg.solve(R, B.T @ P @ B))[1]
        P = A.T @ (P - dt * P @ B @ gain) @ A
        gains.append(gain @ A)
    return P, c, np.array(gains[::-1])
