"""Try a cost-to-go on the learned model, where no sample is needed."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ..controller import AbstractController
from ..diffusion import Actuation
from ..fields import State, Time, step_at
from ..objective import Objective
from ..rollouts import corrected_cost, simulate_paths
from .method import AbstractCostToGo
from .model_based import Model

LARGEST_SURPRISE = 0.25

_Costs = Float[Array, " starts"]


def trial(
    model: Model, cost_to_go: AbstractCostToGo, objective: Objective, starts: Float[Array, "S n"]
) -> tuple[_Costs, _Costs]:
    """The cost of one path from each start, and the cost that was predicted."""
    system, dt, task = model.system, model.dt, objective.total_task()
    policy, key = _Greedy(cost_to_go, system.actuation, dt), jax.random.key(0)
    paths = simulate_paths(system, policy, task, starts, key, dt, objective.steps)
    predict = lambda x: cost_to_go(x, 0, system.actuation.spread(x, 0.0, dt))
    return corrected_cost(paths, task), objective.temperature * jax.vmap(predict)(starts)


def relative(differences: Array, costs: _Costs, temperature: Array) -> Array:
    """Differences as shares of each start's cost, which may be zero or negative."""
    return differences / (costs - costs.min() + jnp.maximum(jnp.abs(costs.min()), temperature))


def surprise(costs: _Costs, predicted: _Costs, temperature: Array) -> Float[Array, ""]:
    """The median relative error of the prediction. A start known to be hopeless has none."""
    errors = jnp.nan_to_num(relative(jnp.abs(costs - predicted), costs, temperature), nan=1.0)
    return jax.lax.stop_gradient(jnp.median(jnp.where(predicted == jnp.inf, 0, errors)))


class _Greedy(AbstractController):
    cost_to_go: AbstractCostToGo
    actuation: Actuation
    dt: float = eqx.field(static=True)

    def command(self, memory: None, x: State, t: Time) -> tuple[None, Array]:
        shift = self.cost_to_go.shift(x, step_at(t, self.dt), self.actuation.spread(x, t, self.dt))
        return None, self.actuation.input(x, t, self.dt, shift)
