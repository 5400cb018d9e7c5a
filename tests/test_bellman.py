"""Value, policy, Bellman error, the HJB residual, bases and points."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mbrl_jax as mj

from .plants import LEARNER, PROBLEM, fixed_feedback

STATES = np.random.default_rng(0).uniform(-3, 3, (4, 5, 2))
IDEAL = LEARNER.replace(critic=[0.5, 0, 1], actor=[0.5, 0, 1])


def test_the_ideal_weights_give_the_optimal_value_and_policy():
    x1, x2 = np.moveaxis(STATES, -1, 0)
    np.testing.assert_allclose(IDEAL.value(PROBLEM, STATES), x1**2 / 2 + x2**2)
    np.testing.assert_allclose(IDEAL.policy(PROBLEM, STATES)[..., 0], -(np.cos(2 * x1) + 2) * x2)
    np.testing.assert_allclose(mj.bellman_error(PROBLEM, IDEAL, STATES), 0, atol=1e-12)


def test_the_bellman_error_and_its_gradient_in_closed_form():
    problem, learner = fixed_feedback(lambda x: x, 0.0)
    error = lambda c, a: mj.bellman_error(problem, learner.replace(critic=c, actor=a), 2.0)
    # δ = x² (2 c (1 - a) + 1 + a²)
    np.testing.assert_allclose(error(3.0, 0.5), 4 * (3 + 1.25))
    np.testing.assert_allclose(jax.grad(error, (0, 1))(3.0, 0.5), (4, 4 * (-6 + 1)))


def test_the_hjb_residual_is_the_bellman_error_of_a_greedy_actor():
    optimal = lambda x: x[0] ** 2 / 2 + x[1] ** 2
    np.testing.assert_allclose(mj.hjb_residual(PROBLEM, optimal, STATES), 0, atol=1e-12)
    residual = mj.hjb_residual(PROBLEM, lambda x: x @ x + x[0] * x[1], STATES)
    np.testing.assert_allclose(residual, mj.bellman_error(PROBLEM, LEARNER, STATES))


@pytest.mark.parametrize(("w", "residual"), [(1 + 2**0.5, 0), (1 - 2**0.5, 0), (2.0, 9)])
def test_the_hjb_equation_has_a_second_root(w, residual):
    problem, _ = fixed_feedback(lambda x: x, 0.0)
    assert mj.hjb_residual(problem, lambda x: w * x @ x, 3.0) == pytest.approx(residual, abs=1e-12)


def test_a_cost_function_replaces_the_matrix():
    problem = mj.Problem(PROBLEM.system, Q=lambda x: x @ x + x[0] ** 4, R=1.0)
    error = mj.bellman_error(problem, IDEAL, STATES)
    np.testing.assert_allclose(error, STATES[..., 0] ** 4, atol=1e-12)


def test_monomials_come_by_degree_and_then_lexically():
    features = mj.Monomials(3, scale=[1, 2])(np.array([2.0, 6.0]))
    np.testing.assert_allclose(features, [4, 6, 9, 8, 12, 18, 27])


def test_radial_features_are_gaussians_that_are_flat_at_the_origin():
    basis = mj.RadialBasis([[0, 0], [1, -1], [1, -1]], width=[1, 2])
    np.testing.assert_allclose(basis(jnp.zeros(2)), 0, atol=1e-15)
    np.testing.assert_allclose(jax.jacfwd(basis)(jnp.zeros(2)), 0, atol=1e-15)
    at_center = 1 - np.exp(-0.625) * 2.25
    np.testing.assert_allclose(basis(jnp.array([1, -1])), [np.exp(-0.625) - 1, *[at_center] * 2])


def test_a_grid_has_its_corners_and_runs_through_the_last_axis_first():
    expected = [[a, b, 6] for a in (-1, 1) for b in (0, 2, 4)]
    np.testing.assert_array_equal(mj.grid([-1, 0, 5], [1, 4, 7], [2, 3, 1]), expected)


@pytest.mark.parametrize("key", [None, 1])
def test_sobol_points_put_one_in_each_slice_of_the_box(key):
    points = mj.sobol([0, -64], [64, 0], 64, key=key and jax.random.key(key))
    assert (points >= np.array([0, -64])).all() and (points <= np.array([64, 0])).all()
    assert np.diff(np.sort(points, 0), axis=0).max() < 2
    assert np.array_equal(points[:10], mj.sobol([0, -64], [64, 0], 10)) == (key is None)
