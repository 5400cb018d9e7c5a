"""The polynomial recursion with weights that favour a task's cheap states.

What is costly is seldom visited, and is the hardest to fit.
"""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import cho_factor, cho_solve, solve_triangular
from jaxtyping import Array, Float

from ..diffusion import Diffusion
from ..objective import Objective, Step, once_if
from .backup import Sweep, lower_bound, saving, tabulate
from .monomials import Frame, hessian_of, size, table

_REFITS = 8


class Focus(NamedTuple):
    """Use so many monomials, and weight each node by its cost to the power -`power`.

    If `strict`, J may never fall below its least value at the nodes.
    """

    monomials: Any
    power: Any
    strict: Any


class _Projection(NamedTuple):
    weights: Float[Array, " N"]
    inverse: Float[Array, "r r"]  # Of the weighted Gram matrix of the orthonormal basis.
    hessian: Float[Array, "n n r"]
    costly: Float[Array, " N"]


class FocusedFit(eqx.Module):
    """`basis` is orthonormal over the nodes, and `to_monomials` undoes that."""

    frame: Frame
    nodes: Float[Array, "N n"]
    values: Float[Array, "N r"]
    basis: Float[Array, "N r"]
    to_monomials: Float[Array, "r r"]
    degree: int = eqx.field(static=True)

    def sweep(self, system: Diffusion, objective: Objective, focus: Focus) -> Sweep:
        last, dt = objective.steps - 1, objective.dt
        costs = lambda step: jax.vmap(objective.arrival_cost, (0, None))(self.nodes, step)
        tables = lambda i: tabulate(
            self.frame, self.nodes, self.degree, system, objective.time(i), dt
        )
        arrival, dynamics = objective.by_step(costs), once_if(not system.reads("t"), tables)

        def refocus(J: Float[Array, " N"], step: Step, costly: Array | float) -> _Projection:
            ahead = J + arrival(step) * objective.steps / 5
            return self._project(jnp.maximum(ahead - ahead.min(), 0.8 * costly), focus)

        def fit(projection: _Projection, values: Float[Array, " N"]) -> Float[Array, " r"]:
            moments = (projection.weights * values) @ self.basis
            return self.to_monomials @ (projection.inverse @ moments)

        @jax.checkpoint
        def step_back(later: tuple[Any, ...], step: Array) -> tuple[Any, Sweep]:
            θ, projection, floor, least = later
            J, due = self.values @ θ, (last - step + 1) % -(-objective.steps // _REFITS) == 0
            again = lambda: refocus(J, step, projection.costly)
            projection = jax.lax.cond(due, again, lambda: projection)
            tables, hessian = dynamics(step), projection.hessian @ θ
            rise = tables.change @ θ - saving(tables, θ, hessian, self.degree)
            # Without a floor, a dip in the fit would feed on its own slope and run away.
            rise = jnp.maximum(rise, jnp.where(focus.strict, least, floor) - J)
            # The cost of arriving where this step begins is charged in the step before.
            cost = arrival(jnp.maximum(step - 1, 0))
            bounds = floor + lower_bound(cost), (J + rise + cost).min()
            return (θ + fit(projection, rise + cost), projection, *bounds), Sweep(θ, hessian)

        final = jax.vmap(objective.final_cost)(self.nodes) + arrival(last)
        projection = refocus(final, last, 0.0)
        end = fit(projection, final), projection, lower_bound(final), final.min()
        return jax.lax.scan(step_back, end, jnp.arange(objective.steps), reverse=True)[1]

    def _project(self, costly: Float[Array, " N"], focus: Focus) -> _Projection:
        n, r = self.nodes.shape[1], self.basis.shape[1]
        weights = (1 + costly / (jnp.sort(costly)[len(costly) // 20] + 0.5)) ** -focus.power
        weights, quadratic = weights / weights.sum(), size(n, 2)
        gram, kept = (self.basis.T * weights) @ self.basis, jnp.arange(r) < focus.monomials
        ridge = 100 * jnp.finfo(gram.dtype).eps * gram.diagonal() * (jnp.arange(r) >= quadratic)
        masked = gram * kept * kept[:, None] + jnp.diag(jnp.where(kept, ridge, 1))
        inverse = cho_solve(cho_factor(masked), jnp.diag(kept.astype(float)))
        nearest = jnp.linalg.solve(gram[:quadratic, :quadratic], gram[:quadratic])
        nearest = solve_triangular(self.to_monomials, nearest.T, trans="T").T
        hessian = hessian_of(self.to_monomials[:quadratic, :quadratic] @ nearest, n)
        return _Projection(weights, inverse, hessian, costly)


def focused_fit(frame: Frame, pool: Float[np.ndarray, "m n"], degree: int) -> FocusedFit:
    mean, count = np.asarray(frame.mean), max(2_560, 8 * size(pool.shape[1], degree))
    # In many dimensions nearly all samples lie near the rim, so the nodes are drawn inwards.
    inwards = np.sqrt(np.random.default_rng(0).uniform(0.1, 1, (count, 1)))
    nodes = mean + (np.resize(pool, (count, len(mean))) - mean) * inwards
    values = table(frame, nodes, degree)
    to_monomials = np.linalg.inv(np.linalg.qr(values / np.sqrt(count), "r"))
    arrays = nodes, values, values @ to_monomials, to_monomials
    return FocusedFit(frame, *jax.device_put(arrays), degree=degree)
