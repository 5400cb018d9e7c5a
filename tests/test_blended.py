"""The blend of a regional and a state-following learner."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mbrl_jax as mj
from mbrl_jax.examples import van_der_pol

from .plants import LEARNER, PROBLEM

IDEAL = [0.5, 0, 1]


def blend(inner=1.5, outer=2.5):
    regional = LEARNER.replace(points=mj.grid([-1, -1], [1, 1], 5), eta_a2=0.001)
    shrink = mj.Shrink(0.01)
    following = mj.staf(
        mj.Pattern(mj.simplex(2, 0.7), shrink),
        mj.RandomPoints(9, 0.5, 0.01, shrink),
        mj.Gains(0.001, 0.03, 20, 0.01, 0.02, 100),
        critic=0.4,
        gamma=2.0,
        kernel=mj.PolynomialKernel(),
        through_centers=True,
    )
    return mj.blended(regional, following, mj.Region(inner, outer))


@pytest.mark.parametrize("sizes", [(1.5, 2.5), ([1, 2], [2, 2.5])])
def test_the_input_is_greedy_for_the_blended_value_and_is_continuous(sizes):
    learner, ray = blend(*sizes), np.linspace(0, 4, 4001)[:, None] * [0.6, 0.8]
    u = learner.policy(PROBLEM, ray)[:, 0]
    rise = (
        learner.value(PROBLEM, ray + [0, 1e-6]) - learner.value(PROBLEM, ray - [0, 1e-6])
    ) / 2e-6
    np.testing.assert_allclose(u, -(np.cos(2 * ray[:, 0]) + 2) * rise / 2, atol=1e-6)
    assert np.abs(np.diff(u)).max() < 0.03
    np.testing.assert_allclose(u[:1000], LEARNER.policy(PROBLEM, ray[:1000])[:, 0])
    assert np.isfinite(jax.jacfwd(lambda x: learner.policy(PROBLEM, x))(jnp.zeros(2))).all()


def test_the_regional_weights_are_found_and_kept_while_the_state_is_away():
    home = mj.simulate(PROBLEM, blend(), [-0.5, 0.5], 10.0)
    np.testing.assert_allclose([home.critic[-1, :3], home.actor[-1, :3]], [IDEAL] * 2, atol=1e-3)
    assert (home.critic[:, 3:] == 0.4).all() and home.report().converged

    away = mj.simulate(PROBLEM, home.learner, [-10, 10], 10.0)
    assert away.cost[-1] < 1.05 * 150 and (away.critic[-1, 3:] != 0.4).all()
    np.testing.assert_allclose(away.critic[-1, :3], IDEAL, atol=1e-3)
    assert not away.learner.gamma[:3, 3:].any()
    still = mj.simulate(PROBLEM, blend().frozen(), [-10, 10], 10.0)
    assert (still.critic == still.critic[0]).all() and (
        still.gamma_norm == still.gamma_norm[0]
    ).all()


@pytest.mark.slow
def test_each_part_has_its_own_gains_to_sweep_and_tune():
    options = {"dt": 0.01, "solver": diffrax.Euler()}
    runs = mj.sweep(PROBLEM, blend(), [-3, 3], 1.0, vary={"staf_eta_c2": [0, 0.03]}, **options)
    moved = np.abs(runs.critic[:, -1, 3:] - 0.4).max(1)
    assert moved[1] > 5 * moved[0]
    result = mj.tune(PROBLEM, blend(), [[-3, 3]], 1.0, steps=5, progress=False, **options)
    assert result.loss < result.initial_loss and "staf_eta_c2" in str(result)


def test_points_that_miss_the_region_are_refused():
    shifted = mj.Problem(mj.ControlAffine(lambda x: 9 - x, lambda x: jnp.ones(2)), set_point=[9, 9])
    with pytest.raises(ValueError, match="add any set-point"):
        mj.simulate(shifted, blend(), [9, 8], 1.0)


@pytest.mark.slow
def test_a_design():
    problem, box, starts, t1, optima = van_der_pol.benchmark()
    learner = mj.design(problem, box, method="blended")
    excess = lambda learner: (
        mj.sweep(problem, learner, starts, t1, rtol=1e-6).cost[:, -1] / np.array(optima) - 1
    )
    assert excess(learner).max() < 0.05 < excess(learner.frozen()).max()
