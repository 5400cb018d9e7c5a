"""Against runs computed elsewhere.

Each row of `reference_runs.json` is (t, x, Wc, Wa, cost, ‖Γ‖). The "printed" runs are a separate
SciPy implementation of (30)-(32) and (51)-(53) at tight tolerance. The "authors" runs are outputs
of the simulations of Kamalapurkar, Walters and Dixon (2016) and of Kamalapurkar, Rosenfeld and
Dixon (2016), with forward Euler at 1 ms. The "ported" run is a separate implementation of the last.
"""

import dataclasses
import json
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg

import mbrl_jax as mj
from mbrl_jax.examples import three_state, two_link_arm, two_state

from .plants import AUTHORS_STAF, EULER, linear, two_state_staf

REFERENCES = json.loads((Path(__file__).parent / "reference_runs.json").read_text())


def check(name, example, tolerance, **options):
    rows = np.array(REFERENCES[name])
    run = mj.simulate(*example[:4], ts=rows[:, 0], **options)
    assert run.ok
    signals = np.column_stack([run.x, run.critic, run.actor, run.cost])
    np.testing.assert_allclose(signals, rows[:, 1:-1], rtol=0, atol=tolerance)
    np.testing.assert_allclose(run.gamma_norm, rows[:, -1], rtol=tolerance)


def with_law(example, law, **changes):
    return example._replace(
        learner=dataclasses.replace(example.learner.replace(**changes), law=law)
    )


def test_printed_laws_on_the_two_state_plant():
    check("printed_regional_two_state", two_state.example(), 1e-5)


def test_printed_laws_on_the_arm():
    check("printed_regional_two_link_retuned", two_link_arm.example(), 1e-5)


def test_authors_laws_on_the_two_state_plant():
    law = mj.Law(gamma_gains=False, gamma_bound="spectral")
    check("authors_regional_two_state_known", with_law(two_state.example(), law), 1e-8, **EULER)


def test_authors_laws_on_the_arm():
    law = mj.Law(gamma_gains=False, gamma_bound="spectral", actor="follow")
    example = with_law(two_link_arm.example(), law, eta_c1=1, eta_c2=20, eta_a1=0.1)
    check("authors_regional_two_link_known", example, 1e-8, **EULER)


def sequence(half_width, shrink=lambda x: 1.0):
    """One point, which moves on at each Euler step."""
    phases = lambda x, t: (jnp.round(t / 1e-3) + 1) * np.sqrt([2, 3, 5])[: len(x)] % 1
    return lambda x, t: (x + half_width * shrink(x) * (2 * phases(x, t) - 1))[None]


def square(half_width, n, count, shrink=None):
    return mj.Pattern(mj.grid([-half_width] * n, [half_width] * n, count), shrink)


def three_state_staf(points, t1, **options):
    offsets = [[0, 1, 0], [0.866, -0.5, 1], [-0.866, -0.5, -0.25], [1, 1, 0], [0, 0, 0], [1, 1, 1]]
    centers = mj.Pattern(0.08 * np.array([*offsets, [1, 0, 0.5], [-1, 1, -0.25]]), mj.Shrink(0, 2))
    gains = mj.Gains(0.001, 10, 15, 0.001, 1e-4, 0.5)
    learner = mj.staf(centers, points, gains, critic=1, actor=0.85, gamma=100, **options)
    problem, _, (x0,), *_ = three_state.benchmark()
    return problem, learner, x0, t1


@pytest.mark.slow
def test_printed_state_following_laws():
    learner = two_state_staf(square(0.7, 2, 5, mj.Shrink())).replace(eta_a1=120)
    problem = two_state.example().problem
    check("printed_staf_two_state_retuned", (problem, learner, (-1, 1), 10.0), 1e-5, rtol=1e-10)
    example = three_state_staf(square(0.24, 3, 3, mj.Shrink(0, 2)), 100.0)
    check("printed_staf_three_state_retuned", example, 1e-5, rtol=1e-10)


@pytest.mark.parametrize("kind", ["grid", "sequence"])
def test_authors_state_following_laws(kind):
    points = square(2.1, 2, 5, mj.Shrink()) if kind == "grid" else sequence(2.1, mj.Shrink())
    example = two_state.example().problem, two_state_staf(points, **AUTHORS_STAF), (-1, 1), 10.0
    check(f"authors_staf_two_state_{kind}", example, 1e-8, **EULER)
    points = square(0.24, 3, 5) if kind == "grid" else sequence(0.24)
    name = f"{'ported' if kind == 'grid' else 'authors'}_staf_three_state_{kind}"
    check(name, three_state_staf(points, 20.0, **AUTHORS_STAF), 1e-8, **EULER)


@pytest.mark.parametrize(("n", "m"), [(1, 1), (3, 2), (5, 2)])
def test_linear_plants_reach_the_riccati_weights(n, m):
    rng = np.random.default_rng(n)
    A, B = 0.5 * rng.normal(size=(n, n)) - np.eye(n), rng.normal(size=(n, m))
    Q, R = np.eye(n) + 0.3, np.eye(m) + 0.2
    P = scipy.linalg.solve_continuous_are(A, B, Q, R)
    weights = lambda P: (2 * P - np.diag(np.diag(P)))[np.triu_indices(n)]
    # The actor's cross term is a leakage, so the comparison is exact only without it.
    learner = mj.regional(
        mj.Monomials(2),
        mj.sobol([-1] * n, [1] * n, 64),
        mj.Gains(eta_c1=0.1, eta_c2=5, eta_a1=5, eta_a2=0, beta=1, nu=0.01, gamma_max=1e4),
        critic=weights(0.3 * np.eye(n)),
        gamma=10.0,
        law=mj.Law(actor="follow"),
    )
    run = mj.simulate(linear(A, B, Q, R), learner, np.ones(n), 20.0)
    np.testing.assert_allclose(run.critic[-1], weights(P), atol=1e-6)
    np.testing.assert_allclose(run.policy(np.eye(n)).T, -np.linalg.solve(R, B.T @ P), atol=1e-6)
