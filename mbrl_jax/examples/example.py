"""What every example provides."""

from typing import Any, NamedTuple

import jax.numpy as jnp

from ..adp.learner import Learner
from ..simulation.run import Run
from ..simulation.simulate import simulate
from ..systems.problem import Problem


class Demonstration(NamedTuple):
    """What `mbrl-jax run` prints and draws."""

    text: str
    figure: Any
    ok: bool


class Example(NamedTuple):
    """A problem, a learner for it, and a start from which the optimal cost is known."""

    problem: Problem
    learner: Learner
    x0: tuple[float, ...]
    t1: float
    optimal_cost: float
    feature_names: tuple[str, ...]
    ideal_weights: tuple[float, ...] | None = None

    def demonstrate(self) -> Demonstration:
        run = simulate(self.problem, self.learner, self.x0, self.t1)
        tables = [_weights(self, run), _costs(self, run)] if run.ok else []
        return Demonstration(
            "\n".join([str(run.status), *tables]), run.plot()[0].figure, bool(run.ok)
        )


def _weights(example: Example, run: Run) -> str:
    columns = {"initial": example.learner.critic, "critic": run.critic[-1], "actor": run.actor[-1]}
    if example.ideal_weights is not None:
        columns["ideal"] = jnp.array(example.ideal_weights)
    lines = ["", f"{'weight':8}" + "".join(f"{name:>10}" for name in columns)]
    for name, *values in zip(example.feature_names, *columns.values(), strict=True):
        lines.append(f"{name:8}" + "".join(f"{float(value):z10.4f}" for value in values))
    return "\n".join(lines)


def _costs(example: Example, run: Run) -> str:
    again = lambda learner: simulate(example.problem, learner.frozen(), example.x0, example.t1)
    runs = {
        "learning off": again(example.learner),
        "while learning": run,
        "learned policy": again(run.learner),
    }
    lines = ["", f"{'':16}{'cost':>10}{'excess':>10}"]
    for name, result in runs.items():
        cost = float(result.cost[-1])
        figures = (
            f"{cost:10.4f}{cost / example.optimal_cost - 1:z10.2%}" if result.ok else "    failed"
        )
        lines.append(f"{name:16}{figures}")
    return "\n".join([*lines, f"{'optimum':16}{example.optimal_cost:10.4f}"])
