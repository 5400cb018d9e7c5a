"""The closed loop on many lanes: its tables, and how its sums over points are arranged."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree

from ..adp.law import Evidence, Weights
from ..adp.learner import Learner, check_fit
from ..engine.context import uses_float64
from ..engine.lanes import unrolled, vmapped, widen
from ..systems.control_affine import ControlAffine
from ..systems.problem import Problem
from .closed_loop import ClosedLoop, Signals, State, Time, join, pack, unpack

# As multiples of the largest of one unit, the initial state and the points: where a state is far
# from home, and where it has diverged.
_FAR, _GROWTH = 10.0, 1e6

States = Float[Array, "S lanes"]
Times = Float[Array, " lanes"]


class Experiment(NamedTuple):
    """All that sets one run apart from another, except its times."""

    problem: Problem
    learner: Learner
    plant: ControlAffine | None
    x0: Float[Array, " n"]
    bound: Float[Array, ""] | None


class Flow(eqx.Module):
    """A `ClosedLoop` in lane form.

    A small learner is unrolled to scalar code, which loops over `blocks` of a few points. A large
    one keeps its arrays, and its sums over points are matrix products.
    """

    loop: ClosedLoop
    initial: States
    units: States | None  # The usual size of each entry, where that is known. It scales `atol`.
    far: Float[Array, " lanes"]  # The size of state beyond which a runaway is watched for.
    at_rest: Bool[Array, " lanes"]  # Whether the model rests at the set-point.
    blocks: PyTree
    other_rows: PyTree
    unroll: bool = eqx.field(static=True)

    def rates(self, t: Times, y: States) -> States:
        loop, total = self.loop, None
        if self.blocks is not None:
            add = functools.partial(self._on_lanes(_add_evidence), loop, t, y)
            first = jax.tree.map(lambda rows: rows[0], self.blocks)
            total = jax.tree.map(jnp.zeros_like, jax.eval_shape(add, first, None))
            total, _ = lax.scan(lambda total, rows: (add(rows, total), None), total, self.blocks)
        return self._on_lanes(_rates)(loop, t, y, self.other_rows, total)

    def signals(self, t: Times, y: States) -> Signals:
        return self._on_lanes(ClosedLoop.signals)(self.loop, t, y)

    def fault(self, y: States) -> Int[Array, " lanes"]:
        return self._on_lanes(ClosedLoop.fault)(*lax.stop_gradient((self.loop, y)))

    def across_switch(self, before: States, after: States, heading: States) -> States:
        return self._on_lanes(ClosedLoop.across_switch)(self.loop, before, after, heading)

    def _on_lanes(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return _lane_form(function, self.unroll)


def prepare(experiment: Experiment, lanes: int, block_size: int | None) -> Flow:
    """The flow of an experiment in lane form. Without a `block_size` it is not unrolled."""
    problem, learner, plant, x0, _ = experiment
    initial, units, far, state_bound, weight_bound = vmapped(_start)(experiment)
    # Each part is given only what it reads, so that it stays shared between lanes if it can.
    without_cost = eqx.tree_at(lambda problem: (problem.Q, problem.R), problem, (None, None))
    problem = problem.with_trim(vmapped(lambda problem: problem.trim)(without_cost))
    model = eqx.tree_at(lambda problem: problem.R, problem, None)
    R_inverse = vmapped(lambda problem: problem.inverse_input_weight(len(x0)))(problem)
    at_rest = vmapped(_rests_at_origin)(*lax.stop_gradient((problem, x0)))
    blocks = rows = None
    if learner.extrapolation is not None:
        tabulated = vmapped(lambda rule, model, approximator: rule.rows(model, approximator))
        rows = tabulated(learner.extrapolation, model, learner.approximator)
        count = jax.tree.leaves(rows)[0].shape[0]
        if block_size is not None and count >= 2 * block_size:
            split = count - count % block_size
            blocks = jax.tree.map(lambda x: x[:split].reshape(-1, block_size, *x.shape[1:]), rows)
            rows = jax.tree.map(lambda x: x[split:], rows) if split < count else None
    flowing = lambda learner: learner.weights if learner.law.gamma_flows else learner.weights[:2]
    settings = eqx.tree_at(flowing, learner, replace_fn=lambda _: None)
    sizes = len(x0), len(learner.critic)
    loop = ClosedLoop(problem, plant, settings, R_inverse, state_bound, weight_bound, *sizes)
    return Flow(loop, widen(initial, lanes), units, far, at_rest, blocks, rows, bool(block_size))


@functools.cache
def _lane_form(function: Callable[..., Any], unroll: bool) -> Callable[..., Any]:
    return unrolled(function) if unroll else jax.jit(vmapped(function))


def _start(experiment: Experiment) -> tuple[State, State | None, Array, Array, Array]:
    problem, learner, _, x0, bound = experiment
    check_fit(learner, x0)
    e, gamma = problem.deviation(x0), (learner.gamma + learner.gamma.T) / 2
    y = join(e, jnp.zeros(()), learner.weights._replace(gamma=gamma), learner.law)
    units, unit, cost_unit = None, 1.0, 1.0
    if learner.choices is not None:
        unit, cost_unit = learner.choices.units, learner.choices.cost_unit
        of_weights = jnp.full_like(learner.critic, cost_unit)
        units = join(
            unit, cost_unit, Weights(of_weights, of_weights, jnp.ones_like(gamma)), learner.law
        )
    size = lambda *arrays: jnp.max(jnp.stack([jnp.abs(x).max() for x in arrays]))
    rule = learner.extrapolation
    scale = size(unit, e, 0.0 if rule is None else rule.extent(problem))
    limits = (_FAR * scale, _GROWTH * scale) if bound is None else (bound, bound)
    # Weights scale like a cost, and so like the square of a state.
    weight_bound = _GROWTH**2 * size(cost_unit, learner.critic, learner.actor)
    return y, *lax.stop_gradient((units, *limits, weight_bound))


def _rests_at_origin(problem: Problem, x0: Float[Array, " n"]) -> Bool[Array, ""]:
    """Whether f(0) = 0, up to the rounding of terms as large as f is elsewhere."""
    zero = jnp.zeros_like(x0)
    states = jnp.stack([zero, problem.deviation(x0), zero + 1, 0.1 * problem.state(zero)])
    sizes = jnp.abs(jax.vmap(lambda e: problem.terms(e)[0])(states)).max(1)
    usual = jnp.maximum(jnp.where(jnp.isfinite(sizes), sizes, 0.0).max(), 1.0)
    return ~(sizes[0] > (1e-7 if uses_float64() else 1e-5) * usual)


def _add_evidence(
    loop: ClosedLoop, t: Time, y: State, rows: PyTree, total: list[Array] | None
) -> list[Array]:
    """A running total as separate scalars, which a loop carries without copying them together."""
    evidence = pack(loop.extrapolate(t, y, rows))
    return list(evidence if total is None else jnp.stack(total) + evidence)


def _rates(loop: ClosedLoop, t: Time, y: State, rows: PyTree, total: list[Array] | None) -> State:
    if total is None:
        return loop.rates(t, y, None if rows is None else loop.extrapolate(t, y, rows))
    total = total if rows is None else _add_evidence(loop, t, y, rows, total)
    law = loop.learner.law
    ranks = (
        1,
        1 if law.actor == "full" else None,
        2 if law.gamma_points and law.gamma_flows else None,
    )
    return loop.rates(t, y, Evidence(*unpack(jnp.stack(total), loop.feature_count, ranks)))
