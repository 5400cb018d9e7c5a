"""The verdict on runs whose truth is known."""

import jax
import numpy as np
import pytest

import mbrl_jax as mj
from mbrl_jax.examples import two_state

from .plants import LEARNER, PROBLEM, X0, scalar_problem

IDEAL = np.array([0.5, 0, 1])
WEIGHTS = np.random.default_rng(0).uniform(-2, 2, (200, 3))


def run(learner=LEARNER, x0=X0, t1=10.0, **options):
    return mj.simulate(PROBLEM, learner, x0, t1, **options)


@pytest.mark.parametrize(("x0", "t1"), [(X0, 10.0), (X0, 1.5), ((0, 0), 10.0)])
def test_over_random_weights_the_verdict_is_the_truth(x0, t1):
    runs = mj.sweep(PROBLEM, LEARNER, x0, t1, vary={"critic": WEIGHTS, "actor": WEIGHTS})
    good = np.abs(runs.critic[:, -1] - IDEAL).max(1) < 0.05
    report = runs.report()
    assert 50 < good.sum() < 150
    np.testing.assert_array_equal(report.converged, good)
    assert f"{good.sum()} of 200 members converged" in str(report)
    assert report[int(np.argmin(good))].reasons and not report[int(np.argmax(good))].reasons


def test_the_evidence_matches_its_definitions():
    result = run(x0=(3.0, 0.0))
    report, gains, gamma = result.report(ideal=IDEAL), LEARNER.gains, result.learner.gamma

    def regressor(y):
        omega = jax.jacfwd(mj.Monomials(2))(y) @ PROBLEM.system(y, result.policy(y))
        return omega / (1 + gains.nu * omega @ gamma @ omega) ** 0.5

    rows = jax.vmap(regressor)(LEARNER.extrapolation.points)
    assert report.excitation[-1] == pytest.approx(np.linalg.eigvalsh(rows.T @ rows / 25)[0])
    np.testing.assert_allclose(report.gamma_bounds[0], 100)
    np.testing.assert_allclose(report.gamma_bounds[-1], np.linalg.eigvalsh(gamma)[[0, -1]])
    loop = jax.jacfwd(lambda x: PROBLEM.system(x, result.policy(x)))(np.zeros(2))
    np.testing.assert_allclose(np.sort(report.poles), np.sort(np.linalg.eigvals(loop)), rtol=1e-6)
    outside = np.mean(np.abs(result.x).max(1) > 2)
    assert outside > 0 and report.time_outside == pytest.approx(float(outside))

    assert report.lyapunov[0] == pytest.approx(4.5 + 1.25 / 200 + 1.25 / 2)
    assert report.lyapunov[-1] < 1e-3
    assert report.margins[2] == pytest.approx(0.5) and (report.margins[:2] < 0).all()


def test_the_estimated_excess_is_close_to_the_true_one():
    frozen = LEARNER.replace(critic=[0.5, 0.2, 1.2], actor=[0.5, 0.2, 1.2]).frozen()
    starts = mj.sobol([-2, -2], [2, 2], 200)
    costs = mj.sweep(PROBLEM, frozen, starts, 10.0, vary={"critic": 0 * WEIGHTS}).cost[:, -1]
    truth = np.mean(1 - starts**2 @ IDEAL[::2] / costs)
    assert run(frozen).report().excess == pytest.approx(float(truth), rel=0.3)


def test_ideal_weights_do_not_count_without_excitation():
    ideal = LEARNER.replace(critic=IDEAL, actor=IDEAL, eta_a2=0)
    assert run(ideal).report().converged
    assert "Learning was off" in run(ideal.frozen()).report().reasons[0]
    on_a_line = ideal.replace(points=np.linspace([-2, 0], [2, 0], 25))
    report = run(on_a_line, x0=(0, 0)).report()
    assert not report.converged and "rank 1 of 3" in report.reasons[0]


def test_the_trajectory_alone_can_excite():
    gains = mj.Gains(eta_c1=5, eta_c2=0, eta_a1=5, eta_a2=0, beta=1, nu=0.1, gamma_max=1e3)

    def report(size):
        probe = mj.Sinusoids([0.7, 1.9], amplitudes=size)
        options = {"critic": [2.42], "gamma": 1, "law": mj.Law(actor="follow"), "probe": probe}
        learner = mj.regional(mj.Monomials(2), None, gains, **options)
        return mj.simulate(scalar_problem(), learner, 0.01, 20.0).report()

    assert report(1.0).converged
    assert [reason[:24] for reason in report(0.0).reasons] == ["Learning was not excited"]


@pytest.mark.parametrize(
    ("changes", "remedy"),
    [({"beta": 0, "gamma": 1e-3}, "not come to rest"), ({"eta_a2": 15.0}, "lower `eta_a2`")],
)
def test_the_remedy_fits_the_fault(changes, remedy):
    report = run(LEARNER.replace(**changes)).report()
    assert not report.converged and remedy in report.reasons[0]


def test_weights_that_are_right_for_a_wrong_model_are_not_converged():
    plant = mj.ControlAffine(two_state.f, lambda x: 0.5 * two_state.g(x))
    report = run(plant=plant).report()
    assert report.bellman_error < 1e-3 and not report.converged


def test_a_policy_that_is_right_only_far_from_the_start_is_not_converged():
    problem = mj.Problem(mj.ControlAffine(lambda x: x + x**3, lambda x: 1 + 0 * x))
    gains = mj.Gains(0, 5, 10, 0, 1, 0.005, 1e6)
    learner = mj.regional(mj.Monomials(2), [[0.05], [0.1], [-0.1]], gains, critic=3.0, gamma=1e3)
    report = mj.simulate(problem, learner, 1.18, 10.0).report()
    assert report.excess < 1e-3 and "own start" in report.reasons[0]


def test_a_report_cannot_pass_for_a_verdict():
    with pytest.raises(TypeError, match="report.converged"):
        bool(run().report())
    with pytest.raises(TypeError, match="cannot run under"):
        jax.jit(lambda result: result.report())(run())
