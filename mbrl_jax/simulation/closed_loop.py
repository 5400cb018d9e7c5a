"""Plant, learner and cost as one differential equation, written for one member.

Its state y is the flat vector (x, cost, Wc, Wa, upper triangle of Γ), with x measured from the
set-point. Keeping one triangle makes Γ exactly symmetric; otherwise antisymmetric round-off grows
like exp(βt). A constant Γ is left out.
"""

import functools
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PyTree

from .. import checks
from ..adp.bellman import Experience, Table, simulate_experience, tabulate
from ..adp.law import Evidence, Law, Weights, frobenius_norm
from ..adp.learner import Learner
from ..systems.control_affine import ControlAffine
from ..systems.problem import Problem
from .status import Outcome

State = Float[Array, " S"]
Time = Float[Array, ""]


class Signals(NamedTuple):
    """What is saved at each of the times `ts`."""

    x: Array
    u: Array
    critic: Array
    actor: Array
    bellman_error: Array
    cost: Array
    gamma_norm: Array


class ClosedLoop(eqx.Module):
    """Everything that stays fixed while the state flows. Of the weights, that is a constant Γ."""

    problem: Problem
    plant: ControlAffine | None
    learner: Learner
    R_inverse: Float[Array, "m m"]
    state_bound: Float[Array, ""]
    weight_bound: Float[Array, ""]
    state_size: int = eqx.field(static=True)
    feature_count: int = eqx.field(static=True)

    def split(self, y: State) -> tuple[Float[Array, " n"], Float[Array, ""], Weights]:
        return split(y, self.state_size, self.feature_count, self.learner)

    def extrapolate(self, t: Time, y: State, rows: PyTree) -> Evidence:
        """The evidence from some of the extrapolation points."""
        x, _, weights = self.split(y)
        learner = self.learner
        assert learner.extrapolation is not None
        now = learner.age + t
        table = learner.extrapolation.table(rows, self.problem, learner.approximator, now, x)
        experience = simulate_experience(table, self.R_inverse, weights.critic, weights.actor)
        return learner.law.evidence(
            learner.gains, weights.gamma, table, experience, on_trajectory=False
        )

    def rates(self, t: Time, y: State, elsewhere: Evidence | None) -> State:
        """dy/dt, given the evidence summed over all the extrapolation points."""
        x, _, weights = self.split(y)
        law, gains, extrapolation = self.learner.law, self.learner.gains, self.learner.extrapolation
        table, experience, u = self._on_trajectory(t, x, weights)
        here = law.evidence(gains, weights.gamma, table, experience, on_trajectory=True)
        count = 0 if extrapolation is None else extrapolation.size
        f, g = self.problem.terms(x, self.plant)
        checks.shaped("The `plant`'s g(x)", g.shape, (len(x), len(u)), "it must match the model")
        learning = law.rates(gains, weights, here, elsewhere, count)
        return join(f + g @ u, self.problem.running_cost(x, u), learning, law)

    def signals(self, t: Time, y: State) -> Signals:
        x, cost, weights = self.split(y)
        _, experience, u = self._on_trajectory(t, x, weights)
        size = frobenius_norm(weights.gamma)
        x, u = self.problem.state(x), self.problem.input(u)
        return Signals(x, u, weights.critic, weights.actor, experience.error[0], cost, size)

    def fault(self, y: State) -> Int[Array, ""]:
        """The `Outcome` of a run that has come to `y`."""
        n, weights_end = self.state_size, self.state_size + 1 + 2 * self.feature_count
        state, weights = jnp.sum(y[:n] ** 2), jnp.sum(y[n + 1 : weights_end] ** 2)
        gamma = jnp.sum(y[weights_end:] ** 2) if len(y) > weights_end else jnp.zeros(())
        code = jnp.int32(Outcome.OK)
        for failed, outcome in [  # A later cause overrides an earlier one.
            (~jnp.isfinite(state + weights + gamma + y[n]), Outcome.NOT_FINITE),
            (gamma == jnp.inf, Outcome.GAMMA_OVERFLOWED),
            (weights >= self.weight_bound**2, Outcome.WEIGHTS_DIVERGED),
            (state >= self.state_bound**2, Outcome.STATE_DIVERGED),
        ]:
            code = jnp.where(failed, np.int32(outcome), code)
        return code

    def across_switch(self, before: State, after: State, heading: State) -> State:
        """`after`, with the derivative that it has because the time at which Γ freezes can move.

        The indicator in (31) has no derivative, so that effect is otherwise lost. Γ stops on its
        bound, so a perturbation is slid along `heading`, dy/dt, until it lies in the bound too.
        """
        law, gains = self.learner.law, self.learner.gains
        if law.gamma_bound in ("smooth", "constant"):
            return after
        headroom = lambda y: law.headroom(gains, self.split(y)[2].gamma)
        is_gamma = np.arange(len(after)) > self.state_size + 2 * self.feature_count
        heading = lax.stop_gradient(jnp.where(is_gamma, heading, 0.0))
        old, fall = lax.stop_gradient(jax.jvp(headroom, (before,), (heading,)))
        new = headroom(after)
        margin = 16 * jnp.finfo(new.dtype).eps  # The indicator itself may round differently.
        crossed = (old >= margin) & (new < margin) & (fall < 0)
        overshoot = (new - lax.stop_gradient(new)) / jnp.where(crossed, fall, 1.0)
        return after - jnp.where(crossed, overshoot, 0.0) * heading

    def _on_trajectory(
        self, t: Time, x: Array, weights: Weights
    ) -> tuple[Table, Experience, Array]:
        """The table and the experience at the plant's own state, and the input that it gets."""
        table = tabulate(self.problem, self.learner.approximator, x[None], x)
        experience = simulate_experience(table, self.R_inverse, weights.critic, weights.actor)
        u = experience.u[0]
        if self.learner.probe is not None:
            probe = jnp.atleast_1d(self.learner.probe(self.learner.age + t))
            checks.shaped("`probe(t)`", probe.shape, u.shape, "return one signal for each input")
            u = u + probe
        return table, experience, u


def join(x: Float[Array, " n"], cost: Float[Array, ""], weights: Weights, law: Law) -> State:
    return jnp.concatenate([x, cost[None], pack(weights if law.gamma_flows else weights[:2])])


def split(y: State, n: int, size: int, learner: Learner) -> tuple[Array, Array, Weights]:
    """The inverse of `join`, for `n` states and `size` features. `learner` has any constant Γ."""
    flows = learner.law.gamma_flows
    critic, actor, gamma = unpack(y[n + 1 :], size, (1, 1, 2 if flows else None))
    return y[:n], y[n], Weights(critic, actor, gamma if flows else learner.gamma)


def pack(parts: tuple[Array | None, ...]) -> Float[Array, " size"]:
    """Vectors and symmetric matrices, end to end."""
    flat = lambda part: part if part.ndim == 1 else part[np.triu_indices(len(part))]
    return jnp.concatenate([flat(part) for part in parts if part is not None])


def unpack(flat: Array, size: int, ranks: tuple[int | None, ...]) -> list[Any]:
    """The inverse of `pack`, for parts of these ranks whose axes have length `size`."""
    parts, start = [], 0
    for rank in ranks:
        length = {None: 0, 1: size, 2: size * (size + 1) // 2}[rank]
        piece, start = flat[start : start + length], start + length
        parts.append(None if rank is None else piece if rank == 1 else piece[_places(size)])
    return parts


@functools.cache
def _places(size: int) -> np.ndarray:
    """Where each entry of a symmetric matrix lies in its upper triangle."""
    upper, places = np.triu_indices(size), np.empty((size, size), np.int32)
    places[upper] = places.T[upper] = np.arange(len(upper[0]))
    return places
