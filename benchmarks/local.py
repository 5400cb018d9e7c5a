"""The cases for the state-following and sparse learners. Every contender returns final costs."""

import functools

import diffrax
import jax
import jax.numpy as jnp
import numpy as np

import mbrl_jax as mj
from mbrl_jax.examples import two_state

from .race import Case
from .regional import DT, euler, states


def _staf_by_hand(offsets, pattern, k, t1):
    """Laws (51)-(53) on the two-state plant, as one would write them from the paper."""

    def field(t, state, _):
        x, Wc, Wa, Gamma, _ = state
        shrink = (x @ x + 1e-5) / (1 + x @ x)
        centers = x + shrink * offsets

        def terms(y):
            D = centers * jnp.exp(centers @ y)[:, None]
            Dg = D @ two_state.g(y)
            u = -0.5 * Dg.T @ Wa
            rate, r = two_state.f(y) + two_state.g(y) @ u, y @ y + u @ u
            omega = D @ rate
            normalized = omega / jnp.sqrt(1 + k.nu * omega @ omega)
            actor = Dg @ (Dg.T @ Wa) * (normalized @ Wc) / 4
            return (
                (normalized * (Wc @ omega + r), actor, jnp.outer(normalized, normalized)),
                rate,
                r,
            )

        here, rate, r = terms(x)
        others = jax.vmap(terms)(x + shrink * pattern)[0]
        critic, actor, gram = jax.tree.map(
            lambda a, b: k.eta_c1 * a + k.eta_c2 * b.mean(0), here, others
        )
        dWa = -k.eta_a1 * (Wa - Wc) - k.eta_a2 * Wa + actor
        return rate, -Gamma @ critic, dWa, k.beta * Gamma - Gamma @ gram @ Gamma, r

    def solve(x0):
        start = x0, jnp.full(3, 0.4), jnp.full(3, 0.4), 10 * jnp.eye(3), 0.0
        term, steps = diffrax.ODETerm(field), round(t1 / DT) + 1
        return diffrax.diffeqsolve(term, diffrax.Euler(), 0, t1, DT, start, max_steps=steps).ys[-1]

    return solve


def staf_sweep():
    problem, x0, t1 = two_state.example().problem, states(1024, 2) / 2, 1.0
    offsets, pattern = mj.simplex(2, 0.7), np.asarray(mj.grid([-0.7] * 2, [0.7] * 2, 5))
    gains = mj.Gains(0.001, 0.25, 20, 0.01, 0.003, 0.05)
    centers, points = (mj.Pattern(x, mj.Shrink()) for x in (offsets, pattern))
    learner = mj.staf(centers, points, gains, critic=0.4, gamma=10.0)
    by_hand = jax.jit(jax.vmap(_staf_by_hand(offsets, pattern, gains, t1)))
    contenders = {
        "sweep": lambda: mj.sweep(problem, learner, x0, t1, **euler(t1)).cost,
        "hand-written vmap": functools.partial(by_hand, x0),
    }
    return Case(
        "1,024 state-following learners, L = 3, N = 25, 1,000 Euler steps", contenders, 1e-9
    )


def _segments(run, x0, t1, title):
    problem, authors, *_ = two_state.example()
    start = {"critic": [0.6, 0.2, 1.2], "gamma": 100.0}
    cells = lambda counts: mj.Cells([-2, -2], [2, 2], counts)
    cut = lambda counts: mj.sparse(mj.Monomials(2), cells(counts), 64, authors.gains, **start)
    points = cut(8).extrapolation.offsets.reshape(-1, 2)
    learners = {
        "64 segments of 64 points": cut(8),
        "640 segments of 64 points": cut([32, 20]),
        "dense, 4,096 points": mj.regional(mj.Monomials(2), points, authors.gains, **start),
    }
    cost = lambda learner: run(problem, learner, x0, t1, **euler(t1)).cost.mean()
    contenders = {name: functools.partial(cost, learner) for name, learner in learners.items()}
    return Case(f"{title}, L = 3, {t1 / DT:,.0f} Euler steps", contenders, 0.01)


def sparse_run():
    return _segments(mj.simulate, [1.5, -1.8], 30.0, "One run")


def sparse_sweep():
    return _segments(mj.sweep, states(64, 2), 5.0, "The mean cost of 64 members")


CASES = [staf_sweep, sparse_run, sparse_sweep]
