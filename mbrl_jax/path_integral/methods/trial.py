"""Try a cost-to-go on the learned model, where no sample is needed."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from ..controller import AbstractController
from ..coverage import Coverage
from ..diffusion import Actuation
from ..fields import State, Time, step_at
from ..objective import Objective
from ..rollouts import corrected_cost, simulate_paths
from ..status import Verdict
from .method import AbstractCostToGo, first_verdict
from .model_based import Model

_LARGEST_SURPRISE = 0.2

_Costs = Float[Array, " starts"]


class Trial(NamedTuple):
    """One path from each start."""

    costs: _Costs
    predicted: _Costs
    ends: Float[Array, "starts n"]


def trial(
    model: Model, cost_to_go: AbstractCostToGo, objective: Objective, starts: Float[Array, "S n"]
) -> Trial:
    system, dt, task = model.system, model.dt, objective.total_task()
    policy, key = _Greedy(cost_to_go, system.actuation, dt), jax.random.key(0)
    paths = simulate_paths(system, policy, task, starts, key, dt, objective.steps)
    predict = lambda x: (
        objective.temperature * cost_to_go(x, 0, system.actuation.spread(x, 0.0, dt))
    )
    return Trial(corrected_cost(paths, task), jax.vmap(predict)(starts), paths.x[:, -1])


def relative(differences: Array | float, costs: _Costs, temperature: Array) -> Array:
    """Differences as shares of each start's cost, which may be zero or negative."""
    return differences / (costs - costs.min() + jnp.maximum(jnp.abs(costs.min()), temperature))


def judge(tried: Trial, coverage: Coverage, temperature: Array, share: float) -> Int[Array, ""]:
    """Two paths in five must end within the data, and `share` cost about what was predicted."""
    costs, predicted, ends = tried
    errors = relative(jnp.abs(costs - predicted), costs, temperature)
    right = (errors <= _LARGEST_SURPRISE) | (costs == predicted)
    return first_verdict(
        (jax.vmap(coverage)(ends).mean() < 0.4, Verdict.LEAVES_DATA),
        (right.mean() < share, Verdict.INACCURATE),
    )


class _Greedy(AbstractController):
    cost_to_go: AbstractCostToGo
    actuation: Actuation
    dt: float = eqx.field(static=True)

    def command(self, memory: None, x: State, t: Time) -> tuple[None, Array]:
        shift = self.cost_to_go.shift(x, step_at(t, self.dt), self.actuation.spread(x, t, self.dt))
        return None, self.actuation.input(x, t, self.dt, shift)
