"""One step of the recursion (7) for J = -log Ψ as a polynomial.

With y = x + f dt, noise L ξ, slope p = L'∇J(y) and curvature K = L'∇²J L, a step back is

    J(x) ← J(y) + tr K / 2 - saving,
    saving = p'(I + K̄)⁻¹p / 2 + (tr K̄ - log det(I + K̄)) / 2,

where K̄ is the curvature of the nearest quadratic. That is exact for a linear-quadratic problem,
and it keeps cheap control from making the step unstable.
"""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ...engine.small import inverse_root
from ..diffusion import Diffusion
from ..fields import State
from ..objective import Step
from .method import AbstractCostToGo
from .monomials import Frame, differentiate, monomials


class Sweep(NamedTuple):
    """For each step, J on arrival, and the Hessian of the quadratic nearest to it."""

    coefficients: Float[Array, "T r"]
    hessians: Float[Array, "T n n"]


class Dynamics(NamedTuple):
    """What the plant does to each monomial, at each node."""

    change: Float[Array, "N r"]  # Its expected change in an uncontrolled step.
    lower: Float[Array, "N lower"]  # Those of one degree less, after the drift.
    spreads: Float[Array, "#N n k"]


@eqx.filter_jit
def tabulate(
    frame: Frame, nodes: Float[Array, "N n"], degree: int, system: Diffusion, t: Array, dt: float
) -> Dynamics:
    def at(x: State) -> tuple[Array, Array, Array]:
        y = frame(x + system.drift(x, t) * dt)
        spread = frame.whitening.T @ system.actuation.spread(x, t, dt)
        change = _expected(y, spread, degree) - monomials(frame(x), degree)
        return change, monomials(y, degree - 1), spread

    change, lower, spreads = jax.vmap(at)(nodes)
    return Dynamics(change, lower, spreads if system.actuation.reads("x") else spreads[:1])


def saving(
    dynamics: Dynamics, θ: Float[Array, " r"], hessian: Float[Array, "n n"], degree: int
) -> Float[Array, " N"]:
    """What control saves in one step, at each node."""
    _, lower, spreads = dynamics
    moments = jnp.einsum("Nai,Nbj->ijab", spreads, spreads) / len(spreads)
    root, constant = _damping(jnp.tensordot(moments, hessian))
    gradient = differentiate(θ, len(hessian), degree)
    if len(spreads) > 1:
        slopes = jnp.einsum("Nak,aN->kN", spreads, gradient @ lower.T)
        return jnp.sum((root @ slopes) ** 2, 0) / 2 + constant
    # With one L for all nodes, the small products are made on the coefficients.
    slopes = (root @ spreads[0].T @ gradient) @ lower.T
    return sum(slope**2 for slope in slopes) / 2 + constant


def lower_bound(costs: Float[Array, " N"]) -> Float[Array, ""]:
    """A generous bound on a cost between and beyond the nodes. Most costs are never negative."""
    least, spread = costs.min(), costs.mean() - costs.min()
    return jnp.where(least >= 0, jnp.maximum(least - 4 * spread, 0), least - spread / 4)


def _damping(K: Float[Array, "k k"]) -> tuple[Float[Array, "k k"], Float[Array, ""]]:
    """A root of (I + K)⁻¹, and the part of the saving that does not depend on the slope."""
    root, log_determinant = inverse_root(jnp.eye(len(K)) + K)
    return root, (jnp.trace(K) - log_determinant) / 2


def _expected(y: State, spread: Float[Array, "n k"], degree: int) -> Float[Array, " r"]:
    """Each monomial at y, plus tr K / 2."""
    slope = lambda y, v: jax.jvp(lambda y: monomials(y, degree), (y,), (v,))[1]
    bend = lambda v: jax.jvp(lambda y: slope(y, v), (y,), (v,))[1]
    return monomials(y, degree) + jax.vmap(bend)(spread.T).sum(0) / 2


class PolynomialCost(AbstractCostToGo):
    """The same step at any state. Beyond the data, J goes on as a quadratic."""

    sweep: Sweep
    frame: Frame
    drift: Any
    degree: int = eqx.field(static=True)
    dt: float = eqx.field(static=True)

    def _step(self, x: State, step: Step, spread: Array) -> tuple[Array, Float[Array, " k"]]:
        θ, hessian = (table[step] for table in self.sweep)
        y, spread = x + self.drift(x, step * self.dt) * self.dt, self.frame.whitening.T @ spread
        z = self.frame.nearest(y)
        beyond = self.frame(y) - z
        gradient = differentiate(θ, len(x), self.degree) @ monomials(z, self.degree - 1)
        onward = (gradient + hessian @ beyond / 2) @ beyond
        root, constant = _damping(spread.T @ hessian @ spread)
        slope = root @ spread.T @ (gradient + hessian @ beyond)
        saved = slope @ slope / 2 + constant
        return _expected(z, spread, self.degree) @ θ + onward - saved, -root.T @ slope

    def __call__(self, x: State, step: Step, spread: Array) -> Float[Array, ""]:
        return self._step(x, step, spread)[0]

    def shift(self, x: State, step: Step, spread: Array) -> Float[Array, " k"]:
        return self._step(x, step, spread)[1]
