"""Strongly nonlinear plants that are not among the examples. Each gives a problem and a box."""

import jax.numpy as jnp
import numpy as np

import mbrl_jax as mj

_INERTIA = np.array([3.0, 2.0, 1.0])


def _plant(f, g, half_widths, t1, **cost):
    corner = np.array(half_widths, float)
    return mj.Problem(mj.ControlAffine(f, g), **cost), (-corner, corner), t1


def _last(x):
    return jnp.eye(len(x))[-1]


def double_well():
    return _plant(lambda x: jnp.array([x[1], x[0] - x[0] ** 3 - 0.2 * x[1]]), _last, [2, 2], 15.0)


def jet_engine():
    """The Moore-Greitzer model of surge. LQR loses some starts."""
    f = lambda x: jnp.array([-x[1] - 1.5 * x[0] ** 2 - 0.5 * x[0] ** 3, 0])
    return _plant(f, _last, [1, 1], 15.0)


def lorenz():
    f = lambda x: jnp.array(
        [10 * (x[1] - x[0]), x[0] * (28 - x[2]) - x[1], x[0] * x[1] - 8 / 3 * x[2]]
    )
    return _plant(f, lambda x: jnp.eye(3)[1], [10] * 3, 4.0)


def ball_and_beam():
    f = lambda x: jnp.array([x[1], 5 / 7 * (x[0] * x[3] ** 2 - 9.81 * jnp.sin(x[2])), x[3], 0])
    return _plant(f, _last, [1, 1, 0.4, 0.6], 15.0)


def satellite():
    """Attitude in modified Rodrigues parameters, body rates, and one torque that lags."""

    def f(x):
        s, w, torque = x[:3], x[3:6], x[6]
        turning = ((1 - s @ s) * w + 2 * jnp.cross(s, w) + 2 * s * (s @ w)) / 4
        spinning = (jnp.array([torque, 0, 0]) - jnp.cross(w, _INERTIA * w)) / _INERTIA
        return jnp.concatenate([turning, spinning, -2 * x[6:]])

    return _plant(f, lambda x: jnp.eye(7)[:, 4:] * np.array([0.5, 1, 2]), [0.5] * 7, 20.0)


def pendulum_chain():
    """Five inverted pendulums joined by springs, each with its own motor."""

    def f(x):
        angles, rates = x[:5], x[5:]
        springs = jnp.diff(jnp.pad(angles, 1, "edge"), 2)
        return jnp.concatenate([rates, 4 * jnp.sin(angles) + springs - 0.1 * rates])

    return _plant(f, lambda x: jnp.eye(10)[:, 5:], [1.5] * 5 + [1] * 5, 5.0)


OTHERS = [double_well, jet_engine, lorenz, ball_and_beam, satellite, pendulum_chain]
