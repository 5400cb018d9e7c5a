"""The cases for the regional learner. Every contender returns final costs, or their gradient."""

import functools
import itertools
import math
import operator

import diffrax
import jax
import jax.numpy as jnp
import numpy as np

import mbrl_jax as mj
from mbrl_jax.examples import two_link_arm, two_state

from . import two_state_numpy
from .handwritten import make_solve
from .race import Case

DT = 1e-3
TOLERANCES = {"rtol": 1e-6, "atol": 1e-8}


def _monomials(n, degree):
    """The plain Python basis that both sides are given."""
    pick = functools.partial(itertools.combinations_with_replacement, range(n))
    terms = [term for d in range(2, degree + 1) for term in pick(d)]
    return lambda x: jnp.array([functools.reduce(operator.mul, [x[i] for i in t]) for t in terms])


def _gains(learner, members=None):
    """The learner's gains, or for each member its own within 20% of them."""
    rng = np.random.default_rng(1)
    scale = lambda: 1.0 if members is None else rng.uniform(0.8, 1.2, members)
    return {name: float(value) * scale() for name, value in vars(learner.gains).items()}


def states(members, n):
    return np.random.default_rng(0).uniform(-1, 1, (members, n))


def euler(t1):
    return {"ts": [t1], "dt": DT, "solver": diffrax.Euler()}


def _options(t1, adaptive=False):
    return {"ts": [t1]} | TOLERANCES if adaptive else euler(t1)


def _by_hand(problem, learner, t1, adaptive=False):
    """The final cost as a function of (x0, gains)."""
    points, (f, g) = np.asarray(learner.extrapolation.points), (problem.system.f, problem.system.g)
    n, m = g(points[0]).shape
    Q, R = (
        np.array(w * np.eye(k) if w.ndim == 0 else w) for w, k in ((problem.Q, n), (problem.R, m))
    )
    steps = TOLERANCES if adaptive else {"dt": DT}
    solve = make_solve(f, g, learner.approximator.basis, points, Q, R, t1, **steps)
    return lambda x0, gains: solve((x0, *learner.weights, 0.0), gains)[-1]


def _batch(problem, learner, members, t1, adaptive=False):
    x0, gains = states(members, learner.extrapolation.points.shape[1]), _gains(learner, members)
    options = _options(t1, adaptive)
    sweep = lambda x0, gains: mj.sweep(problem, learner, x0, t1, vary=gains, **options).cost[:, 0]
    one = lambda x0, k: mj.simulate(problem, learner.replace(**k), x0, t1, **options).cost[0]
    contenders = {
        "sweep": sweep,
        "jit(sweep)": jax.jit(sweep),
        "jit(vmap(simulate))": jax.jit(jax.vmap(one)),
        "hand-written vmap": jax.jit(jax.vmap(_by_hand(problem, learner, t1, adaptive))),
    }
    return {name: functools.partial(run, x0, gains) for name, run in contenders.items()}


def _single(problem, learner, x0, t1, adaptive=False):
    x0, gains, options = np.array(x0), _gains(learner), _options(t1, adaptive)
    simulate = lambda learner, x0: mj.simulate(problem, learner, x0, t1, **options).cost
    return {
        "simulate": functools.partial(simulate, learner, x0),
        "jit(simulate)": functools.partial(jax.jit(simulate), learner, x0),
        "hand-written": functools.partial(
            jax.jit(_by_hand(problem, learner, t1, adaptive)), x0, gains
        ),
    }


def _two_state():
    problem, learner, *_ = two_state.example()
    points = learner.extrapolation.points
    return problem, mj.regional(_monomials(2, 2), points, learner.gains, critic=1.0, gamma=100.0)


def two_state_sweep():
    problem, learner = _two_state()
    members, t1 = 1024, 2.0
    weights = np.concatenate([np.ravel(part) for part in (*learner.weights, 0.0)])
    starts = np.hstack([states(members, 2), np.tile(weights, (members, 1))])
    gains = np.column_stack(list(_gains(learner, members).values()))
    points = np.asarray(learner.extrapolation.points)

    def numba():
        from .two_state_numba import final_costs

        return final_costs(starts, gains, points, round(t1 / DT), DT)

    contenders = _batch(problem, learner, members, t1) | {"hand-specialised Numba": numba}
    return Case("1,024 members, L = 3, N = 25, 2,000 Euler steps", contenders, 1e-9)


def adaptive_run():
    problem, learner = _two_state()
    x0, points = np.array([-1.0, -1.0]), np.asarray(learner.extrapolation.points)
    start = x0, np.ones(3), 100 * np.eye(3), _gains(learner), points
    scipy = lambda: two_state_numpy.final_cost(*start, 10.0, **TOLERANCES)
    contenders = _single(problem, learner, x0, 10.0, adaptive=True) | {"SciPy LSODA": scipy}
    return Case("One run of 10 s, L = 3, N = 25, adaptive at rtol 1e-6", contenders, 1e-4)


def large_run():
    problem, small, x0, *_ = two_link_arm.example()
    weights = np.r_[[25, 0, 5, 0, 0, 0, 5, 2, 0, 2], np.zeros(math.comb(8, 4) - 15)]
    points = mj.sobol([-0.5] * 4, [0.5] * 4, 512)
    learner = mj.regional(_monomials(4, 4), points, small.gains, critic=weights, gamma=1.0)
    contenders = _single(problem, learner, x0, 1.0)
    return Case("One run of the arm, L = 65, N = 512, 1,000 Euler steps", contenders, 1e-9)


def arm_sweep():
    problem, learner, *_ = two_link_arm.example()
    contenders = _batch(problem, learner.replace(gamma=10.0), 128, 0.5)
    return Case("128 arms, L = 10, N = 81, 500 Euler steps", contenders, 1e-9)


def adaptive_sweep():
    f = lambda x: jnp.array([x[1], -jnp.sin(x[0]) - 0.5 * x[1]])
    problem = mj.Problem(mj.ControlAffine(f, lambda x: jnp.array([[0.0], [1.0]])))
    gains = mj.Gains(eta_c1=0.1, eta_c2=1, eta_a1=5, eta_a2=0.01, beta=0.5, nu=0.1, gamma_max=1e3)
    points, weights = mj.sobol([-1, -1], [1, 1], 50), [1, 0.5, 1, 0, 0, 0, 0]
    learner = mj.regional(_monomials(2, 3), points, gains, critic=weights, gamma=1.0)
    contenders = _batch(problem, learner, 500, 10.0, adaptive=True)
    return Case("500 pendulums for 10 s, L = 7, N = 50, adaptive at rtol 1e-6", contenders, 1e-4)


def sweep_gradient():
    problem, learner = _two_state()
    x0, by_hand = states(128, 2), jax.vmap(_by_hand(problem, learner, 1.0), (0, None))
    ours = lambda k: mj.sweep(problem, learner.replace(**k), x0, 1.0, **_options(1.0)).cost.mean()
    losses = {"jit(grad(sweep))": ours, "hand-written": lambda k: by_hand(x0, k).mean()}
    contenders = {
        name: functools.partial(jax.jit(jax.grad(loss)), _gains(learner))
        for name, loss in losses.items()
    }
    return Case("Gradient in the gains, 128 members, L = 3, 1,000 Euler steps", contenders, 1e-9)


def many_members():
    contenders = _batch(*_two_state(), 100_000, 0.05)
    kept = {name: contenders[name] for name in ("sweep", "hand-written vmap")}
    return Case("100,000 members, L = 3, 50 Euler steps, final values", kept, 1e-9)


CASES = [
    two_state_sweep,
    adaptive_run,
    large_run,
    arm_sweep,
    adaptive_sweep,
    sweep_gradient,
    many_members,
]
