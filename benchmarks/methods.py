"""Print the tables of docs/learners.md: `python -m benchmarks.methods`."""

import diffrax
import numpy as np

import mbrl_jax as mj
from mbrl_jax.examples import two_state

from .__main__ import in_new_process
from .design import load, show, timed, worst
from .race import environment, peak_bytes

PLANTS = "pendulum", "lorenz", "quadrotor", "pendulum_chain"
METHODS = "regional", "staf", "blended", "sparse"


def step_time(problem, learner, x0):
    """Microseconds for an Euler step of one run, from the difference between two lengths."""
    options = {"dt": 1e-5, "solver": diffrax.Euler()}
    run = lambda steps: mj.simulate(problem, learner, x0, steps * 1e-5, ts=[0], **options).ok
    seconds, steps = lambda steps: min(timed(run, steps)[1] for _ in range(2)), 10
    while seconds(steps) < seconds(1) + 0.2:
        steps *= 4
    return f"{1e6 * (seconds(steps) - seconds(1)) / (steps - 1):.3g}"


def method_row(name, method):
    problem, box, starts, t1, optima = load(name)
    starts = np.array(starts)[:5]
    learner, seconds = timed(mj.design, problem, box, method=method)
    optima = optima or [mj.optimum(problem, x).cost for x in starts]
    run = lambda learner: mj.sweep(problem, learner, starts, t1, ts=[t1], rtol=1e-5).cost[:, 0]
    excesses = [worst(run(each) / np.array(optima) - 1) for each in (learner, learner.frozen())]
    step = step_time(problem, learner, starts[0])
    base = "*" * ("regional fit" in learner.choices.basis)
    return [
        method + base,
        len(learner.critic),
        *excesses,
        step,
        f"{seconds:.0f}",
        f"{peak_bytes() / 1e6:.0f}",
    ]


def quartic_row():
    """Only its time matters, so it keeps the designed law and has four points a feature."""
    problem, box, starts, *_ = load("pendulum_chain")
    law, gains = mj.Law("cost", gamma_bound="constant", actor="follow"), mj.Gains(1, 1, 1, 0, 0, 1)
    learner = mj.regional(
        mj.Monomials(4), mj.sobol(*box, 4096), gains, critic=0, gamma=1e-6, law=law
    )
    return ["every quartic", len(learner.critic), "", "", step_time(problem, learner, starts[0])]


def region_rows():
    """The blend of the docs from (-10, 10), whose optimal cost is 150."""
    problem, regional, *_ = load("two-state")[0], two_state.example().learner
    shrink, gains = mj.Shrink(0.01), mj.Gains(0.001, 0.03, 20, 0.01, 0.02, 100)
    centers, points = mj.Pattern(mj.simplex(2, 0.7), shrink), mj.RandomPoints(9, 0.5, 0.01, shrink)
    options = {"kernel": mj.PolynomialKernel(), "through_centers": True}
    following = mj.staf(centers, points, gains, critic=0.4, gamma=2, **options)
    for radius in (0.1, 0.5, 1.5, 4.0, 15.0):
        inner = regional.replace(points=mj.grid([-1, -1], [1, 1], 5) * radius / 1.5, eta_a2=0.001)
        learner = mj.blended(inner, following, mj.Region(radius, radius * 5 / 3))
        run, frozen = (
            mj.simulate(problem, x, [-10, 10], 10.0) for x in (learner, learner.frozen())
        )
        errors = np.abs(run.critic[:, :3] - np.array([0.5, 0, 1])).max(1)
        settled = run.t[np.flatnonzero(errors > 1e-3)[-1]] + run.t[1]
        yield [
            radius,
            f"{settled:.2f}" if errors[-1] <= 1e-3 else "never",
            f"{errors[-1]:.0e}",
            *(worst(x.cost[-1] / 150 - 1) for x in (run, frozen)),
        ]


def main():
    print(environment())
    show("plant,method,weights,excess,frozen,step µs,design s,peak MB".split(","))
    for name in PLANTS:
        for method in METHODS:
            show([name, *in_new_process(method_row, name, method)])
    show(["pendulum_chain", *in_new_process(quartic_row)])
    show("radius,time until within 1e-3,final error,excess,frozen".split(","))
    for row in region_rows():
        show(row)


if __name__ == "__main__":
    main()
