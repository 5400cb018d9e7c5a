"""Plant, learner and cost as one differential equation, written for one member.

Its state y is the flat vector (x, cost, Wc, Wa, upper triangle of Γ, clock), with x measured from
the set-point. Keeping one triangle makes Γ exactly symmetric; otherwise antisymmetric round-off
grows like exp(βt). A constant Γ is left out. A learner's clock does not flow: the steppers change
it between steps, with `tick`.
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
from ..adp.law import Evidence, Weights, frobenius_norm
from ..adp.learner import Learner
from ..adp.parts import Part, among, held_by, placed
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

    def split(self, y: State) -> "Pieces":
        return split(y, self.state_size, self.feature_count, self.learner)

    def rows(self, t: Time, y: State, prepared: PyTree, part: int = 0) -> PyTree:
        """One for each extrapolation point that is now in use."""
        learner, x = self.learner, y[: self.state_size]
        rule = learner.outer.extrapolation if part and learner.outer else learner.extrapolation
        return rule and rule.rows(prepared, learner.age + t, x, held_by(_clock_in(y, learner)))

    def extrapolate(self, y: State, rows: PyTree, part: int = 0) -> Evidence | None:
        """The evidence from some of those rows."""
        x, _, weights, clock = self.split(y)
        extrapolate = self.learner.parts(clock)[part].extrapolate
        return None if rows is None else extrapolate(self.problem, self.R_inverse, rows, x, weights)

    def rates(self, t: Time, y: State, elsewhere: Evidence | None) -> State:
        """dy/dt, given the first part's evidence summed over all its points."""
        x, _, weights, clock = self.split(y)
        table, experience, u = self._on_trajectory(t, x, weights)
        first, *others = self.learner.parts(clock)
        learning = first.rates(weights, (table, experience), elsewhere, len(x))
        for outer in others:
            evidence = self.extrapolate(y, self.rows(t, y, None, 1), 1)
            rates = outer.rates(weights, (table, experience), evidence, len(x))
            share = 1 - self.learner.approximator.region(x)  # pyright: ignore
            learning = Weights(*(a + share * b for a, b in zip(learning, rates, strict=True)))
        f, g = self.problem.terms(x, self.plant)
        checks.shaped("The `plant`'s g(x)", g.shape, (len(x), len(u)), "it must match the model")
        still = None if clock is None else jnp.zeros_like(clock)
        return join(
            Pieces(f + g @ u, self.problem.running_cost(x, u), learning, still), self.learner
        )

    def tick(self, y: State, count: Float[Array, ""]) -> Float[Array, " H"]:
        """The clock once `count` periods have passed."""
        x, _, _, clock = self.split(y)
        return ticked(self.learner, count, x, clock)

    def signals(self, t: Time, y: State) -> Signals:
        x, cost, weights, _ = self.split(y)
        _, experience, u = self._on_trajectory(t, x, weights)
        size = frobenius_norm(weights.gamma)
        x, u = self.problem.state(x), self.problem.input(u)
        return Signals(x, u, weights.critic, weights.actor, experience.error[0], cost, size)

    def fault(self, y: State) -> Int[Array, ""]:
        """The `Outcome` of a run that has come to `y`."""
        n, weights_end = self.state_size, self.state_size + 1 + 2 * self.feature_count
        state, weights = jnp.sum(y[:n] ** 2), jnp.sum(y[n + 1 : weights_end] ** 2)
        rest = y[weights_end : len(y) - clock_size(self.learner)]
        gamma = jnp.sum(rest**2) if len(rest) else jnp.zeros(())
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
        if self.learner.gamma_flows:
            for part in self.learner.parts(self.split(before).clock):
                if part.law.gamma_bound in ("frobenius", "spectral"):
                    after = self._across_switch(part, before, after, heading)
        return after

    def _across_switch(self, part: Part, before: State, after: State, heading: State) -> State:
        own = lambda y: among(self.split(y).weights, part.learns)
        headroom = lambda y: part.law.headroom(part.gains, own(y).gamma)
        nothing = jax.tree.map(jnp.zeros_like, self.split(heading))
        gamma = placed(own(heading), part.learns, nothing.weights).gamma
        only_gamma = nothing._replace(weights=nothing.weights._replace(gamma=gamma))
        heading = lax.stop_gradient(join(only_gamma, self.learner))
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


class Pieces(NamedTuple):
    x: Any
    cost: Any
    weights: Weights
    clock: Any


def join(pieces: Pieces, learner: Learner) -> State:
    x, cost, weights, clock = pieces
    return pack((x, cost[None], *(weights if learner.gamma_flows else weights[:2]), clock))


def split(y: State, n: int, size: int, learner: Learner) -> Pieces:
    """The inverse of `join`, for `n` states and `size` features. `learner` has any constant Γ."""
    flows = learner.gamma_flows
    critic, actor, gamma = unpack(y[n + 1 :], size, (1, 1, 2 if flows else None))
    weights = Weights(critic, actor, gamma if flows else learner.gamma)
    return Pieces(y[:n], y[n], weights, _clock_in(y, learner))


def _clock_in(y: State, learner: Learner) -> Float[Array, " H"] | None:
    return None if learner.clock is None else lax.stop_gradient(y[-clock_size(learner) :])


def clock_size(learner: Learner) -> int:
    """For one learner, or for many in lane form."""
    return 0 if learner.clock is None else len(learner.clock)


def periods(learner: Learner, t: Time) -> Float[Array, ""]:
    """How many of its clock have passed at the time `t` of a run, whatever the rounding."""
    assert learner.clocked_rule is not None
    count = lax.stop_gradient((learner.age + t) / learner.clocked_rule.period)
    return jnp.floor(count * (1 + 4 * jnp.finfo(count.dtype).eps) + 1e-6)


def ticked(learner: Learner, count: Array, x: Array, clock: Array) -> Float[Array, " H"]:
    assert learner.clocked_rule is not None
    return lax.stop_gradient(jnp.append(count, learner.clocked_rule.hold(count, x, clock[1:])))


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
