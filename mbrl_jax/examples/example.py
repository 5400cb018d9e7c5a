"""What the examples provide, and how one is shown."""

from typing import Any, NamedTuple

import jax.numpy as jnp

from ..adp.learner import Learner
from ..analysis.comparison import Comparison, compare
from ..simulation.run import Run
from ..synthesis.design import design
from ..systems.problem import Problem


class Demonstration(NamedTuple):
    """What `mbrl-jax run` prints and draws."""

    text: str
    figure: Any
    ok: bool


class Benchmark(NamedTuple):
    """A problem to `design` for, with starts whose optimal costs come from Radau collocation."""

    problem: Problem
    box: tuple[tuple[float, ...], tuple[float, ...]]
    starts: tuple[tuple[float, ...], ...]
    t1: float
    optimal_costs: tuple[float, ...]

    def demonstrate(self, method: str = "regional") -> Demonstration:
        learner, x0 = (
            design(self.problem, self.box, method=method),
            self.starts[len(self.starts) // 2],
        )
        return show(compare(self.problem, learner, x0, self.t1), str(learner))


class Example(NamedTuple):
    """A problem, a learner that was set by hand, and a start whose optimal cost is known."""

    problem: Problem
    learner: Learner
    x0: tuple[float, ...]
    t1: float
    optimal_cost: float
    feature_names: tuple[str, ...]
    ideal_weights: tuple[float, ...] | None = None

    def demonstrate(self) -> Demonstration:
        comparison = compare(self.problem, self.learner, self.x0, self.t1)
        return show(comparison, _weights(self, comparison.run), ideal=self.ideal_weights)


def symmetric(*half_widths: float) -> tuple[tuple[float, ...], tuple[float, ...]]:
    return tuple(-x for x in half_widths), half_widths


def show(comparison: Comparison, preface: str, **judging: Any) -> Demonstration:
    """The verdict on a run, and its comparison. Of a batch, the first member is drawn."""
    import matplotlib.pyplot as plt

    run, report = comparison.run, comparison.run.report(**judging)
    figure, axes = plt.subplots(3, 2, figsize=(9, 8.5), layout="constrained")
    (run if run.t.ndim == 1 else run[0]).plot(axes[:2])
    comparison.plot(axes[2])
    text = "\n\n".join([preface, str(report), str(comparison)])
    return Demonstration(text, figure, bool(report.converged.all()))


def _weights(example: Example, run: Run) -> str:
    columns = {"initial": example.learner.critic, "critic": run.critic[-1], "actor": run.actor[-1]}
    if example.ideal_weights is not None:
        columns["ideal"] = jnp.array(example.ideal_weights)
    lines = [f"{'weight':8}" + "".join(f"{name:>10}" for name in columns)]
    for name, *values in zip(example.feature_names, *columns.values(), strict=True):
        lines.append(f"{name:8}" + "".join(f"{float(value):z10.4f}" for value in values))
    return "\n".join(lines)
