"""Tuning by gradient."""

import diffrax
import numpy as np
import optax
import pytest

import mbrl_jax as mj

from .plants import LEARNER, PROBLEM, scalar_problem

EULER = {"dt": 0.01, "solver": diffrax.Euler()}
QUICK = {"progress": False, **EULER}


def scalar_learner(weight=4.0):
    gains = mj.Gains(eta_c1=0.1, eta_c2=0.5, eta_a1=2, eta_a2=0, beta=0, nu=0.1)
    return mj.regional(mj.Monomials(2), [[0.5], [1.0]], gains, critic=weight, gamma=1.0)


@pytest.mark.slow
def test_the_authors_gains_come_within_one_percent_on_unseen_states(capsys):
    result = mj.tune(PROBLEM, LEARNER, mj.sobol([-2, -2], [2, 2], 8), 4.0, steps=60)
    assert "step 60 of 60" in capsys.readouterr().err
    unseen = np.random.default_rng(0).uniform(-2, 2, (32, 2))
    optimal = unseen**2 @ [0.5, 1]
    excess = lambda learner: mj.sweep(PROBLEM, learner, unseen, 10.0).cost[:, -1] / optimal - 1
    assert excess(result.learner).max() < 0.01 < excess(LEARNER).mean()
    np.testing.assert_array_equal(result.learner.critic, LEARNER.critic)


def test_gains_stay_within_a_fixed_step_and_diverging_starts_are_left_out():
    problem = mj.Problem(mj.ControlAffine(lambda x: x**3, lambda x: 1 + 0 * x))
    result = mj.tune(problem, scalar_learner(), [[0.5], [1.0], [5.0]], 3.0, points=True, **QUICK)
    learner = result.learner
    assert result.counted.tolist() == [True, True, False] and "1 of 3 starts" in str(result)
    assert result.loss < 0.9 * result.initial_loss
    assert learner.gains.eta_a1 <= 100.001 and learner.gains.eta_a2 == 0
    assert (learner.extrapolation.points != scalar_learner().extrapolation.points).all()
    exact = mj.sweep(problem, learner, [[0.5], [1.0]], 20.0).cost[:, -1].mean()
    assert exact == pytest.approx(result.loss, rel=0.05)


def test_an_optimiser_that_climbs_gives_back_the_learner_given():
    learner, uphill = scalar_learner(), optax.scale(50.0)
    result = mj.tune(scalar_problem(), learner, [1.0], 3.0, steps=5, optimizer=uphill, **QUICK)
    assert result.learner is learner and result.loss == result.initial_loss


@pytest.mark.parametrize("loss", ["bellman", lambda run: (run.critic[-1, 0] - 3) ** 2])
def test_other_losses(loss):
    learner = scalar_learner()
    result = mj.tune(scalar_problem(), learner, [1.0], 1.0, steps=30, loss=loss, **QUICK)
    run = mj.simulate(scalar_problem(), result.learner, 1.0, 1.0, **EULER)
    value = loss(run) if callable(loss) else np.mean(run.bellman_error**2)
    assert result.loss == pytest.approx(float(value)) and value < 0.3 * result.initial_loss


@pytest.mark.parametrize(
    ("learner", "options", "message"),
    [
        (scalar_learner(-3.0), {}, "but there is none"),
        (scalar_learner().frozen(), {}, "zero stays zero"),
        (scalar_learner(), {"loss": lambda run: run.cost}, "one member"),
        (scalar_learner(), {"vary": {"nu": [1.0]}}, "being tuned"),
    ],
)
def test_refusals(learner, options, message):
    with pytest.raises(ValueError, match=message):
        mj.tune(scalar_problem(), learner, [1.0], 3.0, **options, **QUICK)
