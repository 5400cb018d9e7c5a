"""Small problems that several test files share, so that they also share compiled programs."""

import diffrax
import jax.numpy as jnp
import pytest

import mbrl_jax as mj
from mbrl_jax.examples import two_state

EULER = {"dt": 1e-3, "solver": diffrax.Euler()}
NO_LEARNING = mj.Gains(0, 0, 0, 0, 0, 0)
PROBLEM, LEARNER, X0, *_ = two_state.example()
AUTHORS_STAF = {
    "through_centers": True,
    "law": mj.Law(normalizer="plain", gamma_points=True, gamma_gains=False),
}


def two_state_staf(points, **options):
    """The published centres, gains and weights."""
    centers = mj.Pattern(0.7 * jnp.array([[0, 1], [0.866, -0.5], [-0.866, -0.5]]), mj.Shrink())
    gains = mj.Gains(0.001, 0.25, 1.2, 0.01, 0.003, 0.05)
    return mj.staf(centers, points, gains, critic=0.4, actor=0.28, gamma=250, **options)


def slow(*arguments):
    """A case of a parametrised test that only `make test-all` runs."""
    return pytest.param(*arguments, marks=pytest.mark.slow)


def unit_input(x):
    return jnp.ones((1, 1))


def grows(x):
    return x


def scalar_problem():
    """dx = x + u, whose value is (1 + √2) x²."""
    return mj.Problem(mj.ControlAffine(grows, unit_input))


def fixed_feedback(f, weight, g=unit_input, **parameters):
    """A plant with one state under u = -weight g(x) x, with nothing learned."""
    problem = mj.Problem(mj.ControlAffine(f, g, parameters))
    return problem, mj.regional(mj.Monomials(2), None, NO_LEARNING, critic=[weight], gamma=1.0)


def linear(A, B, Q=1.0, R=1.0):
    system = mj.ControlAffine(lambda x, A: A @ x, lambda x, B: B, {"A": A, "B": B})
    return mj.Problem(system, Q=Q, R=R)
