"""The paper's estimators against its formulas, and against the closed form."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mbrl_jax import path_integral as pi
from mbrl_jax.examples import double_slit
from mbrl_jax.examples.slits import DT, MILD, cost_and_hits
from mbrl_jax.path_integral.kernels import fit_ridge

from .references import LinearQuadratic

pytestmark = pytest.mark.filterwarnings("ignore:The solution is not ok")

KEY = jax.random.key(0)
USABLE = pi.KernelOperator(pi.Gaussian(2 * DT**0.5), ridge=1e-6, rank=64, clamp=True)
STABLE = LinearQuadratic([[-0.5]], [[1.0]], [[1.0]], 2.0)
X = np.linspace(-1.5, 1.5, 7)[:, None]


def sample(count, **options):
    return pi.sample(MILD.system(), (-5, 5), count, DT, KEY, **options)


def solve(data, method, task=None):
    return pi.embed(data, 1.0, 1.0, method=method).solve(task or MILD.task())


@pytest.mark.parametrize("policy", [None, lambda x, t: -x / 2], ids=["uncontrolled", "weighted"])
def test_the_basic_estimator_is_equation_16_and_low_rank_agrees(policy):
    data = sample(300, independent=True, policy=policy)
    x, landed, m = data.x[:, 0], data.x_next[:, 0], len(data)
    γ = np.abs(x - x[:, None]).sum() / (m * (m - 1))
    k = lambda a: np.exp(-((a[:, None] - x) ** 2) / γ)
    u = -x / 2 * (policy is not None)
    w = np.exp(-u * (landed - x - u * DT) - u**2 * DT / 2)
    regress = lambda y: np.linalg.solve(w[:, None] * k(x) + 1e-5 * m * np.eye(m), w * y)
    α = regress(np.exp(-(landed**2)))
    for arrival in range(99, 0, -1):
        is_open = ((-2 < landed) & (landed < -1)) | ((1.5 < landed) & (landed < 2.5))
        α = regress((is_open | (arrival != 50)) * (k(landed) @ α))
    slope = -2 / γ * ((X - x) * k(X[:, 0])) @ α
    for rank in (None, 40):
        solution = solve(data, pi.KernelOperator(rank=rank))
        np.testing.assert_allclose(solution.desirability(X), k(X[:, 0]) @ α, rtol=1e-5)
        np.testing.assert_allclose(solution.policy(X)[:, 0], slope / (k(X[:, 0]) @ α), rtol=1e-4)


def test_the_papers_bandwidth_converges_but_hits_the_wall_and_a_narrow_one_does_not():
    paper = double_slit.from_transitions(100_000, KEY, pi.KernelOperator(rank=24))
    usable = solve(sample(10_000), USABLE)
    assert MILD.l1_error(paper.desirability) < 0.07 and MILD.l1_error(usable.desirability) < 0.02
    follow = lambda u: pi.rollout(
        MILD.system(), u, 0.0, dt=DT, key=KEY, task=MILD.task(), count=999
    )
    assert cost_and_hits(follow(paper))[1] > 0.25 > 0.14 > cost_and_hits(follow(usable))[1]
    assert paper.code == pi.Verdict.NEGATIVE_DESIRABILITY


def test_importance_weights_correct_for_a_controller_without_knowing_the_noise():
    data = sample(10_000, policy=lambda x, t: -x / 2)
    error = lambda u: MILD.l1_error(
        solve(pi.Transitions(data.x, data.x_next, DT, u), USABLE).desirability
    )
    assert error(data.u) < 0.03 and error(None) > 0.5


def test_sharing_samples_across_steps_helps_when_costs_are_only_observed():
    error = lambda seed, shared: MILD.l1_error(
        double_slit.from_paths(10_000, jax.random.key(seed), shared=shared).desirability
    )
    shared, unshared = (np.mean([error(k, shared) for k in range(2)]) for shared in (True, False))
    assert shared < 0.15 and shared < unshared < 0.4


def test_the_default_learns_a_wall_from_where_paths_met_it():
    starts = np.linspace(-4, 4, 1_000)[:, None]
    paths = pi.rollout(MILD.system(), None, starts, dt=DT, key=KEY, task=MILD.task())
    running = pi.SampledCost(paths.x[:, 1:], paths.running_cost, paths.t[1:])
    task = pi.Task(running, pi.SampledCost(paths.x[:, -1], paths.terminal_cost), MILD.R, 2.0)
    assert MILD.l1_error(solve(paths.transitions(), None, task).desirability) < 0.02


def test_unshared_samples_follow_a_plant_that_changes_with_time():
    system = pi.Diffusion(lambda x, t: jnp.where(t < 0.1, 3.0, -1.0) + 0 * x, 1.0, 1.0)
    data = pi.sample(system, (-4, 4), 10_000, DT, KEY, horizon=0.2)
    solution = solve(data, USABLE, pi.Task(None, lambda x: x @ x, 0.5, 0.2))
    exact = np.exp(-((X[:, 0] + 0.2) ** 2) / 1.4) / np.sqrt(1.4)
    np.testing.assert_allclose(solution.desirability(X), exact, atol=0.02)


@pytest.mark.parametrize("method", [USABLE, None], ids=["paper", "default"])
def test_a_skill_and_a_task_together_solve_the_whole_cost(method):
    whole = STABLE.task()
    skill = STABLE.embedding().solve(pi.Task(whole.running_cost, None, STABLE.R, 1.0))
    data = STABLE.data(20_000, policy=skill.policy, horizon=1.0)
    embedding = pi.embed(data, STABLE.B, STABLE.noise, method=method, skill=skill)
    solution = embedding.solve(pi.Task(None, whole.terminal_cost, STABLE.R, 1.0))
    np.testing.assert_allclose(solution.value(X), STABLE.value(X), rtol=0.02)
    np.testing.assert_allclose(solution.policy(X), STABLE.policy(X), atol=0.06)
    # Without the skill's own factor, the value would be short by this much.
    assert (skill.value(X) > 0.3 * STABLE.value(X)).all()
    with pytest.raises(ValueError, match="`R` must be the skill's"):
        embedding.solve(pi.Task(None, None, 2.0, 1.0))


def test_a_kernel_may_be_any_function_or_act_on_features():
    data, length = STABLE.data(10_000), 0.5
    kernels = (
        pi.Gaussian(length),
        pi.Gaussian([3 * length], features=lambda x: 3 * x),
        lambda x, y: jnp.exp(-jnp.sum((x - y) ** 2) / (2 * length**2)),
    )
    method = functools.partial(pi.KernelOperator, ridge=1e-7, rank=30, clamp=True)
    for kernel in kernels:
        solution = pi.embed(data, 1.0, 1.0, method=method(kernel)).solve(STABLE.task())
        np.testing.assert_allclose(solution.value(X), STABLE.value(X), rtol=0.03)


@pytest.mark.parametrize(
    ("ridge", "rank", "error"), [(1e-3, None, 1.7e-3), (1e-8, None, 4e-6), (0.0, 200, None)]
)
def test_repeated_points_give_a_finite_fit(ridge, rank, error):
    x = np.tile(np.linspace(0, 1, 100), 2)
    fit = fit_ridge(pi.Gaussian(1.0), x[:, None], np.ones(200), ridge / 200, rank)
    fitted = np.exp(-((x[:, None] - fit.centers[:, 0]) ** 2) / 2) @ fit.smoother @ np.sin(x)
    if error is None:  # With no ridge, rounding sets the error, and so it varies with the BLAS.
        assert np.abs(fitted - np.sin(x)).max() < 1e-5 and len(fit.centers) < 12
    else:
        assert np.abs(fitted - np.sin(x)).max() == pytest.approx(error, rel=0.25)


def test_a_matrix_that_will_not_factorise_is_a_clear_error():
    x = np.tile(np.linspace(0, 1, 100), 2)
    data, method = pi.Transitions(x, x, DT), pi.KernelOperator(pi.Gaussian(1.0), ridge=0.0)
    with pytest.raises(ValueError, match="does not factorise: samples repeat.*`ridge`"):
        pi.embed(data, 1.0, 1.0, method=method)
    with jax.enable_x64(False), pytest.raises(ValueError, match="float32.*jax_enable_x64"):
        pi.embed(data, 1.0, 1.0, method=method)
