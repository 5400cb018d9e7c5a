"""Test a solution by simulation, against the cost that it predicts."""

import warnings
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from .. import checks
from .diffusion import Diffusion
from .rollouts import corrected_cost, rollout

# A path that exceeds the bound by ten times its size and this many λ has hit a wall or run away.
_OUTLIER = 50.0
_MOST_OUTSIDE = 0.05


class Check(eqx.Module):
    """Simulated against predicted cost, from each start. Print it for the verdict.

    Attributes:
        ok: Whether the cost agrees with the prediction and the bound, within the data.
        predicted: The solution's value.
        cost: The mean cost of the paths.
        standard_error: That of `cost`.
        bound: The importance-sampling estimate of the optimum. It is sound even for a poor policy,
            though it then needs many paths.
        outliers: The share of paths that cost far more than the rest, as by hitting a wall.
        typical_cost: The mean cost of the others.
        outside: The share of visited states that lie outside the data.
    """

    ok: Bool[Array, "*batch"]
    predicted: Float[Array, "*batch"]
    cost: Float[Array, "*batch"]
    standard_error: Float[Array, "*batch"]
    bound: Float[Array, "*batch"]
    outliers: Float[Array, "*batch"]
    typical_cost: Float[Array, "*batch"]
    outside: Float[Array, "*batch"]

    def __repr__(self) -> str:
        if checks.is_traced(self.ok):
            return "Check(traced)"
        rows = zip(*map(np.ravel, jax.tree.leaves(self)), strict=True)
        return "\n".join(_describe(*row) for row in rows)


def _describe(
    ok: bool, predicted: float, cost: float, error: float, bound: float, *rest: float
) -> str:
    outliers, typical, outside = rest
    text = (
        f"{'ok' if ok else 'failed'}: predicted {predicted:.4g}, "
        f"simulated {cost:.4g} ± {error:.2g}, importance-sampling bound {bound:.4g}."
    )
    if outliers:
        text += (
            f" {outliers:.1%} of the paths hit a wall or ran away; the rest cost {typical:.4g}. "
            "An input held over a step cannot rule out a wall: shorten dt, or thicken the wall."
        )
    if outside > _MOST_OUTSIDE:
        text += f" {outside:.0%} of the states lay outside the data: gather transitions there."
    elif not ok and not outliers:
        text += (
            " If the bound agrees with the prediction, the policy loses by being held: shorten dt."
            " If not, gather more transitions near these paths."
        )
    return text


def check(
    solution: Any, system: Diffusion, x0: Array, key: PRNGKeyArray, count: int, tolerance: float
) -> Check:
    checks.signed("tolerance", checks.scalar("tolerance", tolerance), positive=True)
    count, objective = checks.count("count", count, least=2), solution.objective
    task, λ = objective.total_task(), objective.temperature
    paths = rollout(system, solution, x0, dt=objective.dt, key=key, task=task, count=count)
    with warnings.catch_warnings(action="ignore"):  # `outside` reports it.
        predicted = solution.value(x0, 0.0)
    covered = solution.covers(jnp.nan_to_num(paths.x))
    return _summarise(paths, task, λ, predicted, covered, tolerance)


@jax.jit
def _summarise(
    paths: Any, task: Any, λ: Array, predicted: Array, covered: Array, tolerance: float
) -> Check:
    costs = corrected_cost(paths, task)
    cost, count = costs.mean(-1), costs.shape[-1]
    bound = -λ * (jax.nn.logsumexp(-costs / λ, -1) - np.log(count))
    typical = costs < (bound + 10 * jnp.abs(bound) + _OUTLIER * λ)[..., None]
    outside = 1 - covered.mean((-2, -1), float)
    gap = jnp.maximum(jnp.abs(cost - predicted), cost - bound)
    agrees = gap <= tolerance * jnp.maximum(jnp.abs(predicted), λ)
    return Check(
        agrees & jnp.isfinite(predicted) & (outside <= _MOST_OUTSIDE),
        predicted,
        cost,
        jnp.where(jnp.isfinite(cost), costs.std(-1) / np.sqrt(count - 1), jnp.inf),
        bound,
        jnp.mean(~typical, -1, float),
        jnp.mean(costs, -1, where=typical),
        outside,
    )
