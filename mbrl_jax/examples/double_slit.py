"""Path-integral control through a double slit: policies side by side, and error against samples.

This is the experiment of section 5.1 of the kernel paper, on the mild problem of `slits`.
"""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from .. import path_integral as pi
from .example import Demonstration
from .slits import DT, HORIZON, MILD, WALL_TIME, cost_and_hits

_BOX, _RANK, _START = (-MILD.box, MILD.box), 24, 0.5
_Learner = Callable[[int, PRNGKeyArray], pi.Solution]


def from_transitions(count: int, key: PRNGKeyArray, method: Any = None) -> pi.Solution:
    """The paper's Ψ_OC: independent transitions from all over the box, and known costs."""
    data = pi.sample(MILD.system(), _BOX, count, DT, key, independent=True)
    return pi.embed(data, 1.0, 1.0, method=method).solve(MILD.task())


def from_paths(count: int, key: PRNGKeyArray, *, shared: bool) -> pi.Solution:
    """The paper's Ψ_RL: whole uncontrolled paths, with costs known only where they were paid."""
    scatter, noise = jax.random.split(key)
    starts = MILD.error_interval * jax.random.uniform(scatter, (count // 100, 1), minval=-1)
    paths = pi.rollout(MILD.system(), None, starts, dt=DT, key=noise, task=MILD.task())
    data = paths.transitions()
    embedding = pi.embed(data, 1.0, 1.0, method=pi.KernelOperator(rank=_RANK, shared=shared))
    observed = dict(kernel=pi.Gaussian(), rank=_RANK)
    running = pi.SampledCost(paths.x[:, 1:], paths.running_cost, paths.t[1:], **observed)  # pyright: ignore
    terminal = pi.SampledCost(paths.x[:, -1], paths.terminal_cost, **observed)  # pyright: ignore
    return embedding.solve(pi.Task(running, terminal, MILD.R, HORIZON))


LEARNERS: dict[str, _Learner] = {
    "default": from_transitions,
    "paper, transitions": lambda m, key: from_transitions(m, key, pi.KernelOperator(rank=_RANK)),
    "paper, shared paths": lambda m, key: from_paths(m, key, shared=True),
    "paper, unshared paths": lambda m, key: from_paths(m, key, shared=False),
}


def demonstrate(
    sizes: Sequence[int] = (1_000, 10_000, 100_000), repeats: int = 3, runs: int = 500
) -> Demonstration:
    errors, policies = {}, {"exact": MILD.policy}
    # Few samples give poor solutions, and showing how poor is the point.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        for name, learn in LEARNERS.items():
            solutions = [[learn(m, jax.random.key(k)) for k in range(repeats)] for m in sizes]
            errors[name] = [[MILD.l1_error(s.desirability) for s in row] for row in solutions]
            policies[name] = solutions[-1][0]  # pyright: ignore
    system, task, key = MILD.system(), MILD.task(), jax.random.key(repeats)
    baselines = {
        "Monte Carlo": pi.monte_carlo(system, task, _START, dt=DT, key=key, count=sizes[-1] // 100),
        "Laplace": pi.laplace(system, task, _START, dt=DT, value=MILD.value),
        "MPPI": pi.mppi(system, task, _START, dt=DT, key=key),
    }
    follow = lambda policy: pi.rollout(
        system, policy, _START, dt=DT, key=jax.random.key(repeats + 1), task=task, count=runs
    )
    paths = {name: follow(policy) for name, policy in (policies | baselines).items()}

    lines = [f"{runs:,} runs from x = {_START}, after {sizes[-1]:,} transitions", ""]
    lines.append(f"{'policy':24}{'cost':>8}{'hits':>8}{'L1 error':>10}")
    for name, (cost, hits) in zip(paths, map(cost_and_hits, paths.values()), strict=True):
        error = f"{np.median(errors[name][-1]):10.4f}" if name in errors else ""
        lines.append(f"{name:24}{cost:8.3f}{hits:8.1%}{error}")
    lines += ["", "The cost leaves out the wall, which even the exact policy hits at this dt."]
    return Demonstration(
        "\n".join(lines), _draw(paths, sizes, errors), bool(paths["default"].ok.all())
    )


def _draw(paths: dict[str, pi.Paths], sizes: Sequence[int], errors: dict[str, Any]) -> Any:
    import matplotlib.pyplot as plt

    names = list(paths)
    layout: Any = [[*names[:4], "error"], [*names[4:], "error"]]
    figure, axes = plt.subplot_mosaic(
        layout, figsize=(14, 6), layout="constrained", width_ratios=[1, 1, 1, 1, 1.7]
    )
    edges = np.reshape([-MILD.box, *np.ravel(MILD.slits), MILD.box], (-1, 2))
    for name, runs in paths.items():
        for x, hit in zip(runs.x[:30], np.any(runs.running_cost[:30], -1), strict=True):
            axes[name].plot(runs.t, x, color="C3" if hit else "C0", linewidth=0.6, alpha=0.7)
        axes[name].vlines([WALL_TIME] * len(edges), *edges.T, color="black", linewidth=3)
        title = f"{name}\ncost {cost_and_hits(runs)[0]:.2f}, {cost_and_hits(runs)[1]:.0%} hit (red)"
        axes[name].set(title=title, xlabel="t", ylabel="x", xlim=(0, HORIZON), ylim=(-4, 4))
    for name, rows in errors.items():
        axes["error"].loglog(sizes, np.median(rows, 1), "o-", label=name)
        axes["error"].fill_between(sizes, np.min(rows, 1), np.max(rows, 1), alpha=0.15)
    axes["error"].set(title="L1 error of Ψ at t = 0\nmedian and range", xlabel="transitions")
    axes["error"].legend()
    return figure
