"""Outside truth for path-integral control, in plain NumPy."""

import numpy as np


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
