"""Bad input is refused with the argument's name and what was expected."""

import diffrax
import jax.numpy as jnp
import numpy as np
import pytest

import mbrl_jax as mj
from mbrl_jax.examples.two_state import f, g

from .plants import EULER, LEARNER, PROBLEM, X0

GAINS, POINTS = LEARNER.gains, LEARNER.extrapolation.points


def simulate(problem=PROBLEM, learner=LEARNER, x0=X0, t1=1.0, **options):
    return mj.simulate(problem, learner, x0, t1, **options)


def on_plant(f=f, g=g, **cost):
    return simulate(mj.Problem(mj.ControlAffine(f, g), **cost), **EULER)


def regional(basis=None, points=POINTS, **options):
    return mj.regional(
        basis or mj.Monomials(2), points, GAINS, **{"critic": 1, "gamma": 1} | options
    )


def sweep(x0=X0, problem=PROBLEM, **vary):
    return mj.sweep(problem, LEARNER, x0, 1.0, vary=vary)


NAMED_BETA = mj.Problem(mj.ControlAffine(lambda x, beta: beta * x, g, {"beta": 1.0}))
BIASED = mj.Problem(mj.ControlAffine(lambda x, bias: bias - x, g, {"bias": 0.0}))

CASES = {
    r"`f` must be a function": lambda: mj.ControlAffine(np.eye(2), g),
    r"neither `f` nor `g` takes it": lambda: mj.ControlAffine(f, g, {"mass": 1.0}),
    r"`f\(x\)` must have shape \(2,\), but has \(1,\)": lambda: on_plant(f=lambda x: x[:1]),
    r"`g\(x\)` must have shape \(2, m\), but has \(1, 2\)": lambda: on_plant(g=lambda x: x[None]),
    r"f\(0\) = \[1. 1.\].*set_point": lambda: on_plant(f=lambda x: f(x) + 1),
    r"f\(0\) = \[0.5 0.5\]": lambda: sweep(problem=BIASED, bias=[0, 0.5]),
    r"parameters of `f`.*same `vary`": lambda: sweep(
        problem=sweep(X0, BIASED, bias=[0, 0]).problem
    ),
    r"`f` failed.*jax.numpy": lambda: on_plant(f=lambda x: np.sin(x)),
    r"`f` reads x\[2\]": lambda: on_plant(f=lambda x: jnp.array([x[1], x[2]])),
    r"`f` must be finite.*\[-2.0, -2.0\]": lambda: on_plant(f=jnp.sqrt),
    r"`Q\(x\)` must have shape \(\)": lambda: on_plant(Q=lambda x: x),
    r"`Q` must have shape \(2, 2\)": lambda: on_plant(Q=np.eye(3)),
    r"`R` must have shape \(1, 1\)": lambda: on_plant(R=np.eye(2)),
    r"`Q` must be a number or a square.*np.diag": lambda: on_plant(Q=[1, 2]),
    r"`Q` must be symmetric": lambda: on_plant(Q=[[1, 1], [0, 1]]),
    r"`Q` must be positive semidefinite.*-1": lambda: on_plant(Q=[[1, 2], [2, 1]]),
    r"`R` must be positive, but got 0": lambda: on_plant(R=0),
    r"`eta_c2` must be zero or positive": lambda: mj.Gains(1, -1, 1, 1, 1, 1),
    r"`nu` must be finite": lambda: mj.Gains(1, 1, 1, 1, 1, np.nan),
    r"`beta` must have shape.*sweep": lambda: mj.Gains(1, 1, 1, 1, [1, 2], 1),
    r"`gamma_bound` must be one of": lambda: mj.Law(gamma_bound="soft"),
    r"`critic` must have shape \(3,\)": lambda: regional(critic=[1, 1]),
    r"`gamma` must be zero or positive": lambda: regional(gamma=-1),
    r"`points` must have shape \(N, n\)": lambda: regional(points=[1, 2]),
    r"`basis\(x\)` must have shape \(L,\)": lambda: regional(lambda x: x @ x),
    r"gradient of `basis`.*\[0.0, 0.0\]": lambda: simulate(
        learner=regional(lambda x: jnp.linalg.norm(x)[None] ** 2), **EULER
    ),
    r"`probe\(t\)` must have shape \(1,\)": lambda: simulate(
        learner=regional(probe=lambda t: jnp.ones(2))
    ),
    r"`basis` has 31,437 features": lambda: regional(mj.Monomials(4), np.ones((1, 27))),
    r"`count` asks for 10,000,000,000 points": lambda: mj.grid([0] * 10, [1] * 10, 10),
    r"`upper` must be at least": lambda: mj.sobol([0, 1], [1, 0], 4),
    r"`problem` must be made by": lambda: simulate(PROBLEM.system),
    r"`x0` must have 2 entries.*has 3": lambda: simulate(x0=[1, 2, 3]),
    r"`x0` must be finite.*index \[1\]": lambda: simulate(x0=[1, np.nan]),
    r"`x0` must have shape \(n,\).*sweep": lambda: simulate(x0=[X0, X0]),
    r"`x0` must hold real numbers": lambda: simulate(x0="1, 2"),
    r"`t1` must be positive": lambda: simulate(t1=0),
    r"`ts` must increase": lambda: simulate(ts=[1, 0.5]),
    r"`ts` must lie within": lambda: simulate(ts=[0, 2]),
    r"`t1` / `dt` is 1e\+12 steps": lambda: simulate(dt=1e-12),
    r"`solver` must be a diffrax solver": lambda: simulate(solver="RK45"),
    r"Euler cannot choose its own steps": lambda: simulate(solver=diffrax.Euler()),
    r"`solver` must solve a plain ODE": lambda: simulate(solver=diffrax.EulerHeun(), dt=0.1),
    r"Pass only one kind": lambda: simulate(dt=0.1, rtol=1e-3),
    r"Did you mean 'eta_c2'": lambda: sweep(etac2=[1, 2]),
    r"ambiguous.*learner.beta": lambda: sweep(problem=NAMED_BETA, beta=[1, 2]),
    r"`vary\[\"nu\"\]` has 2, `x0` has 3": lambda: sweep([X0] * 3, nu=[1, 2]),
    r"must list a value for each member": lambda: sweep(nu=1.0),
    r"`eta_a1` must be zero or positive": lambda: sweep(eta_a1=[1, -1]),
    r"need about.*GB.*ts=\[t1\]": lambda: sweep(np.zeros((2_000_000, 2))),
}


@pytest.mark.parametrize("message", CASES)
def test_the_error_says_what_is_wrong(message):
    with pytest.raises((ValueError, TypeError), match=message):
        CASES[message]()
