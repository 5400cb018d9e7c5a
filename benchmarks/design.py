"""Print the tables of docs/design.md: `python -m benchmarks.design`."""

import time

import diffrax
import jax
import numpy as np

import mbrl_jax as mj
from mbrl_jax.examples import EXAMPLES, two_state

from .__main__ import in_new_process
from .plants import OTHERS
from .race import environment, peak_bytes

NAMES = [name for name, module in EXAMPLES.items() if hasattr(module, "benchmark")]
NAMES.remove("three-state")  # Its kink rules out a regional design.
NAMES += [plant.__name__ for plant in OTHERS]


def load(name):
    """A problem, a box, starts, a duration, and any optimal costs that are known."""
    jax.config.update("jax_enable_x64", True)
    if name in EXAMPLES:
        return EXAMPLES[name].benchmark()
    problem, box, t1 = next(plant for plant in OTHERS if plant.__name__ == name)()
    return problem, box, np.random.default_rng(0).uniform(*box, (8, len(box[0]))), t1, None


def timed(function, *arguments, **options):
    start = time.perf_counter()
    return jax.block_until_ready(function(*arguments, **options)), time.perf_counter() - start


def worst(excess):
    return f"{excess.max():z.2%}" if np.isfinite(excess).all() else "fails"


def plant_row(name):
    problem, box, starts, t1, optima = load(name)
    learner, seconds = timed(mj.design, problem, box)
    cells = [len(box[0]), len(learner.critic), f"{seconds:.1f}", f"{peak_bytes() / 1e6:.0f}"]
    warm = mj.compare(problem, learner, starts, t1, rtol=1e-6)
    cells += [worst(warm.excess["while learning"]), worst(warm.excess["LQR"])]
    if optima is None:
        return [*cells, "", "", ""]
    cold = mj.compare(problem, mj.design(problem, box, critic="riccati"), starts, t1, rtol=1e-6)
    cells += [worst(cold.excess[row]) for row in ("while learning", "initial, frozen")]
    return [*cells, f"{np.abs(warm.costs['optimum'] / np.array(optima) - 1).max():.0e}"]


def call_rows():
    """First and later calls on the two-state plant with the authors' learner."""
    problem, _, starts, *_ = load("two-state")
    _, learner, x0, t1, *_ = two_state.example()
    weights = np.random.default_rng(0).uniform(-2, 2, (1_000, 3))
    run = mj.simulate(problem, learner, x0, t1)
    runs = mj.sweep(problem, learner, x0, t1, vary={"critic": weights, "actor": weights})
    training = mj.sobol([-2, -2], [2, 2], 8)
    calls = {
        "`report`, one run": run.report,
        "`report`, 1,000 runs": runs.report,
        "`optimum`": lambda: mj.optimum(problem, x0),
        "`compare`, 5 starts": lambda: mj.compare(problem, learner, starts, t1),
        "`tune`, 60 steps": lambda: mj.tune(problem, learner, training, 4.0, progress=False),
    }
    rows = []
    for name, call in calls.items():
        (result, first), (_, later) = timed(call), timed(call)
        rows.append([name, f"{first:.1f}", f"{later:.2g}", f"{peak_bytes() / 1e6:.0f}"])
    unseen = np.random.default_rng(0).uniform(-2, 2, (64, 2))
    for name, gains in {"authors'": learner, "tuned": result.learner}.items():
        excess = mj.sweep(problem, gains, unseen, t1).cost[:, -1] / (unseen**2 @ [0.5, 1]) - 1
        rows.append([f"excess with {name} gains: mean {excess.mean():.2%}, worst {worst(excess)}"])
    return rows


def gradient_memory(steps):
    problem, learner, *_ = two_state.example()
    options = {"ts": [steps * 1e-3], "dt": 1e-3, "solver": diffrax.Euler()}
    x0 = np.ones((128, 2))
    run = lambda beta: mj.sweep(problem, learner.replace(beta=beta), x0, steps * 1e-3, **options)
    program = jax.jit(jax.grad(lambda beta: run(beta).cost.mean())).lower(3.0).compile()
    return program.memory_analysis().temp_size_in_bytes


def show(cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def main():
    print(environment())
    show("plant,n,L,design s,peak MB,excess,LQR,from Riccati,frozen,optimum's error".split(","))
    for name in NAMES:
        show([name, *in_new_process(plant_row, name)])
    show(["call", "first, s", "later, s", "peak so far, MB"])
    for row in in_new_process(call_rows):
        show(row)
    jax.config.update("jax_enable_x64", True)
    show(["steps", "working memory of a 128-member gradient, MB"])
    for steps in (1_000, 16_000, 256_000):
        show([f"{steps:,}", f"{gradient_memory(steps) / 1e6:.1f}"])


if __name__ == "__main__":
    main()
