"""The recursion (7) for J = -log Ψ as a polynomial, fitted at nodes by weighted least squares.

With y = x + f dt, noise L ξ, slope p = L'∇J(y) and curvature K = L'∇²J L, one step back is

    J(x) ← J(y) + tr K / 2 - p'(I + K̄)⁻¹p / 2 + (log det(I + K̄) - tr K̄) / 2,

where K̄ is the curvature of the nearest quadratic. That is exact for a linear-quadratic problem,
and it keeps cheap control from making the step unstable.
"""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ...engine.small import inverse_and_log_determinant
from ..diffusion import Diffusion
from ..fields import State
from ..objective import Objective, Step, once_if
from .method import AbstractCostToGo
from .monomials import Frame, differentiate, monomials, size

_REFITS = 8


class _Dynamics(NamedTuple):
    """What the plant does to each monomial, at each node."""

    change: Float[Array, "N r"]  # Its expected change in an uncontrolled step.
    lower: Float[Array, "N lower"]  # Those of one degree less, after the drift.
    spreads: Float[Array, "#N n k"]


class _Projection(NamedTuple):
    weights: Float[Array, " N"]
    inverse: Float[Array, "r r"]  # Of the weighted Gram matrix of the orthonormal basis.
    hessian: Float[Array, "n n r"]  # From coefficients to the Hessian of the nearest quadratic.


class Sweep(NamedTuple):
    """For each step, J on arrival, and what the policy needs of its curvature."""

    coefficients: Float[Array, "T r"]
    hessians: Float[Array, "T n n"]
    damping: Float[Array, "T k k"]  # (I + K̄)⁻¹
    constants: Float[Array, " T"]


class Collocation(eqx.Module):
    """Nodes and their tables. `basis` is orthonormal over them, and `to_monomials` undoes that."""

    frame: Frame
    nodes: Float[Array, "N n"]
    values: Float[Array, "N r"]
    basis: Float[Array, "N r"]
    to_monomials: Float[Array, "r r"]
    projection: _Projection
    dynamics: _Dynamics
    degree: int = eqx.field(static=True)

    def sweep(
        self, system: Diffusion, objective: Objective, focus: tuple[Array, Array] | None = None
    ) -> tuple[Sweep, Float[Array, " N"], Float[Array, ""]]:
        """The recursion, J at the nodes at its end, and the sum of its misfits.

        `focus` is a number of monomials to use, and a power. Each node is then weighted by its
        cost to that negative power: what is costly is seldom visited, and hardest to fit.
        """
        n, last = self.nodes.shape[1], objective.steps - 1
        costs = lambda step: jax.vmap(objective.arrival_cost, (0, None))(self.nodes, step)
        arrival = objective.by_step(costs)
        least_arrival = objective.by_step(lambda step: _lower_bound(arrival(step)))
        at_step = lambda i: _tabulate(self.frame, self.nodes, self.degree, system, objective.time(i), objective.dt)
        dynamics = at_step if system.reads("t") else once_if(True, lambda _: self.dynamics)

        def refocus(J: Float[Array, " N"], step: Step, costly: Array) -> tuple[_Projection, Array]:
            assert focus is not None
            ahead = J + arrival(step) * objective.steps / 5
            costly = jnp.maximum(ahead - ahead.min(), 0.8 * costly)
            scale = jnp.sort(costly)[len(costly) // 20] + 0.5
            weights = self.projection.weights * (1 + costly / scale) ** -focus[1]
            return _project(self.basis, self.to_monomials, n, weights, focus[0]), costly

        def fit(projection: _Projection, values: Float[Array, " N"]) -> tuple[Array, Array]:
            values = values - (mean := projection.weights @ values)
            moments = (projection.weights * values) @ self.basis
            fitted = projection.inverse @ moments
            unexplained = jax.lax.stop_gradient(projection.weights @ values**2 - moments @ fitted)
            return (self.to_monomials @ fitted).at[0].add(mean), jnp.sqrt(jnp.abs(unexplained))

        def step_back(later: tuple[Any, ...], step: Array) -> tuple[Any, Any]:
            θ, misfit, floor, focused = later
            J = self.values @ θ
            if focus is not None:
                due = (last - step + 1) % -(-objective.steps // _REFITS) == 0
                again = lambda: refocus(J, step, focused[1])
                focused = jax.lax.cond(due, again, lambda: focused)
            projection = self.projection if focused is None else focused[0]
            change, lower, spreads = dynamics(step)
            hessian = projection.hessian @ θ
            K = jnp.einsum("aibj,ab->ij", jnp.einsum("Nai,Nbj->aibj", spreads, spreads), hessian)
            K = K / len(spreads)
            damping, log_determinant = inverse_and_log_determinant(jnp.eye(len(K)) + K)
            constant = (log_determinant - jnp.trace(K)) / 2
            gradient = differentiate(θ, n, self.degree)
            if len(spreads) == 1:
                slopes = (spreads[0].T @ gradient) @ lower.T
            else:
                slopes = jnp.einsum("Nak,aN->kN", spreads, gradient @ lower.T)
            k = range(len(K))
            saving = sum(slopes[i] * sum(damping[i, j] * slopes[j] for j in k) for i in k) / 2
            # The cost of arriving where this step begins is charged in the step before.
            cost = jnp.where(step > 0, arrival(jnp.maximum(step - 1, 0)), 0)
            # Without the floor, a dip in the fit would feed on its own slope and run away.
            rise = jnp.maximum(change @ θ - saving + constant, floor - J)
            increment, error = fit(projection, rise + cost)
            floor += least_arrival(jnp.maximum(step - 1, 0))
            now = θ + increment, misfit + error, floor, focused
            return now, Sweep(θ, hessian, damping, constant)

        final = jax.vmap(objective.final_cost)(self.nodes) + arrival(last)
        focused = None if focus is None else refocus(final, last, jnp.zeros_like(final))
        end = *fit(self.projection if focused is None else focused[0], final), _lower_bound(final), focused
        steps = jnp.arange(objective.steps)
        (θ, misfit, *_), sweep = jax.lax.scan(jax.checkpoint(step_back), end, steps, reverse=True)
        return sweep, self.values @ θ, misfit


def _lower_bound(costs: Float[Array, " N"]) -> Float[Array, ""]:
    """A generous bound on a cost between and beyond the nodes. Most costs are never negative."""
    least, spread = costs.min(), costs.mean() - costs.min()
    return jnp.where(least >= 0, jnp.maximum(least - 4 * spread, 0), least - spread / 4)


def collocation(
    frame: Frame, nodes: np.ndarray, weights: np.ndarray, degree: int, system: Diffusion, dt: float
) -> Collocation:
    weights = weights / weights.sum()
    values = table(frame, nodes, degree)
    triangle = np.linalg.qr(values * np.sqrt(weights)[:, None], "r")
    to_monomials = np.linalg.inv(triangle)
    basis, to_monomials, nodes = jax.device_put((values @ to_monomials, to_monomials, nodes))
    projection = _project(basis, to_monomials, nodes.shape[1], weights, len(triangle))
    dynamics = _tabulate(frame, nodes, degree, system, jnp.zeros(()), dt)
    return Collocation(frame, nodes, jnp.asarray(values), basis, to_monomials, projection, dynamics, degree)


def table(frame: Frame, x: np.ndarray, degree: int) -> Float[np.ndarray, "N r"]:
    return np.asarray(_table(frame, jnp.asarray(x), degree), float)


@eqx.filter_jit
def _table(frame: Frame, x: Float[Array, "N n"], degree: int) -> Float[Array, "N r"]:
    return jax.vmap(lambda x: monomials(frame(x), degree))(x)


@eqx.filter_jit
def _project(
    basis: Float[Array, "N r"], to_monomials: Array, n: int, weights: Array, used: Any
) -> _Projection:
    weights, r, quadratic = weights / weights.sum(), basis.shape[1], size(n, 2)
    gram = (basis.T * weights) @ basis
    kept = jnp.arange(r) < used
    ridge = 100 * jnp.finfo(gram.dtype).eps * gram.diagonal() * (jnp.arange(r) >= quadratic)
    masked = gram * kept * kept[:, None] + jnp.diag(jnp.where(kept, ridge, 1))
    inverse = jax.scipy.linalg.cho_solve(jax.scipy.linalg.cho_factor(masked), jnp.diag(kept * 1.0))
    nearest = jnp.linalg.solve(gram[:quadratic, :quadratic], gram[:quadratic])
    nearest = jax.scipy.linalg.solve_triangular(to_monomials, nearest.T, trans="T").T
    gradient = differentiate(to_monomials[:quadratic, :quadratic] @ nearest, n, 2)
    return _Projection(weights, inverse, gradient[:, 1:])


@eqx.filter_jit
def _tabulate(
    frame: Frame, nodes: Float[Array, "N n"], degree: int, system: Diffusion, t: Array, dt: float
) -> _Dynamics:
    def at(x: State) -> tuple[Array, Array, Array]:
        y = frame(x + system.drift(x, t) * dt)
        spread = frame.whitening.T @ system.actuation.spread(x, t, dt)
        change = _expected(y, spread, degree) - monomials(frame(x), degree)
        return change, monomials(y, degree - 1), spread

    change, lower, spreads = jax.vmap(at)(nodes)
    return _Dynamics(change, lower, spreads if system.actuation.reads("x") else spreads[:1])


def _expected(y: State, spread: Float[Array, "n k"], degree: int) -> Float[Array, " r"]:
    """Each monomial at y, plus tr K / 2."""
    slope = lambda y, v: jax.jvp(lambda y: monomials(y, degree), (y,), (v,))[1]
    bend = lambda v: jax.jvp(lambda y: slope(y, v), (y,), (v,))[1]
    return monomials(y, degree) + jax.vmap(bend)(spread.T).sum(0) / 2


class PolynomialCost(AbstractCostToGo):
    """Beyond the data it goes on as a quadratic."""

    sweep: Sweep
    frame: Frame
    drift: Any
    degree: int = eqx.field(static=True)
    dt: float = eqx.field(static=True)

    def _landing(self, x: State, step: Step) -> tuple[State, State, State]:
        """The nearest trusted point to where the drift leads, the way on from it, and ∇J there."""
        y = x + self.drift(x, step * self.dt) * self.dt
        z, gradient = self.frame.nearest(y), differentiate(self.sweep.coefficients[step], len(x), self.degree)
        return z, self.frame(y) - z, gradient @ monomials(z, self.degree - 1)

    def __call__(self, x: State, step: Step, spread: Array) -> Float[Array, ""]:
        θ, hessian, damping, constant = (table[step] for table in self.sweep)
        (z, beyond, gradient), spread = self._landing(x, step), self.frame.whitening.T @ spread
        slope = spread.T @ (gradient + hessian @ beyond)
        expected = _expected(z, spread, self.degree) @ θ + (gradient + hessian @ beyond / 2) @ beyond
        return expected - slope @ damping @ slope / 2 + constant

    def shift(self, x: State, step: Step, spread: Array) -> Float[Array, " k"]:
        _, beyond, gradient = self._landing(x, step)
        gradient = self.frame.whitening @ (gradient + self.sweep.hessians[step] @ beyond)
        return -self.sweep.damping[step] @ spread.T @ gradient
