"""Cases for path-integral control."""

import jax
import numpy as np

from mbrl_jax import path_integral as pi
from mbrl_jax.examples import reaching, slits

from . import dense_scipy
from .race import Case


def _slit_data(slit, count, independent=False):
    box, key = (-slit.box, slit.box), jax.random.key(0)
    return pi.sample(slit.system(), box, count, slits.DT, key, independent=independent)


def _fit_and_solve(data, slit, method=None):
    task = slit.task()

    def run():
        solution = jax.block_until_ready(pi.embed(data, 1.0, 1.0, method=method).solve(task))
        return lambda states: solution.desirability(states)

    return run


def _against_dense(name, slit):
    data = _slit_data(slit, 5_000)
    landed = data.x_next[:, 0]
    factors = np.ones((100, len(data)))
    factors[49] = np.any([(a < landed) & (landed < b) for a, b in slit.slits], axis=0)
    final = np.exp(-slit.ω * landed**2 / (2 * slit.R))
    contenders = {
        "embed and solve": _fit_and_solve(data, slit),
        "dense SciPy Cholesky": lambda: dense_scipy.desirability(
            data.x, data.x_next, slits.DT, factors, final
        ),
    }
    title = f"the {name} double slit from 5,000 transitions; the error is L1"
    return Case(title, contenders, 2e-3, slit.l1_error)


def slit_mild():
    return _against_dense("mild", slits.MILD)


def slit_drift():
    return _against_dense("drift", slits.DRIFT)


def slit_kappen():
    return _against_dense("Kappen", slits.KAPPEN)


def slit_scaling():
    sizes = (1_000_000, 100_000, 10_000)
    fit = lambda count: _fit_and_solve(_slit_data(slits.DRIFT, count, True), slits.DRIFT)
    contenders = {f"{count:,} transitions": fit(count) for count in sizes}
    title = "embed and solve on the drift double slit, from independent draws; the error is L1"
    return Case(title, contenders, 0.05, slits.DRIFT.l1_error)


def _arm_case(title, data, count):
    system, key = reaching.system(), jax.random.key(1)
    embedding = pi.embed(data, 1.0, reaching.NOISE)
    targets = reaching.targets(np.linspace(0, 360, count, endpoint=False))
    solve = jax.jit(jax.vmap(lambda target: embedding.solve(reaching.reach(target))))
    plan = lambda target: pi.ilqg(system, reaching.reach(target), reaching.START, dt=reaching.DT)
    plans = jax.jit(jax.vmap(plan))

    def check(policy, target):
        task = reaching.reach(target)
        paths = pi.rollout(
            system, policy, reaching.START, dt=reaching.DT, key=key, task=task, count=500
        )
        return reaching.cost_and_bound(paths, task)

    def excess(policies):
        costs, bounds = jax.lax.map(lambda pair: check(*pair), (policies, targets))
        return costs.mean() / bounds.mean() - 1

    contenders = {"vmap(solve)": lambda: solve(targets), "vmap(ilqg)": lambda: plans(targets)}
    return Case(
        f"{title}; the error is the cost over its lower bound, less one", contenders, 0.05, excess
    )


def arm_targets():
    data = reaching.training_paths(None, 200, jax.random.key(0)).transitions()
    return _arm_case("64 new targets for the arm, from 200 paths", data, 64)


def arm_wide_box():
    box = reaching.START - 1, reaching.START + 1
    data = pi.sample(reaching.system(), box, 20_000, reaching.DT, jax.random.key(0))
    return _arm_case("6 targets, from a box of ±1 rad, where each needs weighted fits", data, 6)


CASES = (slit_mild, slit_drift, slit_kappen, slit_scaling, arm_targets, arm_wide_box)
