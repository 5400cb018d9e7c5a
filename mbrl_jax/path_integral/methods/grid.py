"""The default for up to three states: the recursion (7) for log Ψ, on a grid."""

import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from ... import checks
from ...engine.one_by_one import one_by_one
from ..coverage import Coverage
from ..diffusion import Actuation, Diffusion
from ..fields import State, Time, reads
from ..objective import Objective, Step, once_if
from ..status import Verdict
from ..transitions import Transitions
from .edges import FORBIDDEN, node_costs
from .interpolation import extend, interpolate
from .lattice import BUDGETS, LEAST_RESOLVED, Lattice, deviations, lattice_for
from .method import AbstractCostToGo, AbstractMethod, AbstractOperator, first_verdict
from .model_based import AbstractModelOperator, learn_model
from .smoothing import smooth_by_parabola, smooth_by_sum
from .trial import judge, trial

MOST_NODES = 2**22
_TRIALS, _RIGHT_SHARE = 32, 0.4  # No more, since even the exact policy often hits a wall.
_WINDOW = 5.5  # Standard deviations to each side in a sum.


class Grid(AbstractMethod):
    """Learns the drift, and integrates over the noise on a grid. Costs may have walls.

    Args:
        nodes: Nodes along each axis: one number, or one for each. By default they resolve the
            noise of a step where that is affordable.
    """

    nodes: tuple[int, ...] | None = eqx.field(static=True)

    def __init__(self, nodes: Any = None):
        counts = [] if nodes is None else np.ravel(nodes).tolist()
        self.nodes = tuple(checks.count("nodes", k, least=8) for k in counts) or None

    def fit(
        self, data: Transitions, actuation: Actuation, coverage: Coverage, skill: Any
    ) -> AbstractOperator:
        x, spreads = np.asarray(data.x), data.spreads(actuation)
        lattice = lattice_for(x, spreads, self._shape(x.shape[1]))
        spreads = np.asarray(lattice.to_cells) @ spreads
        σ, aligned = deviations(spreads)
        columns = np.moveaxis(np.eye(x.shape[1]) * σ[:, None] if aligned else spreads, -1, 0)
        constant = not actuation.reads("x")
        plan = tuple(_plan(column, j, constant) for j, column in enumerate(columns) if column.any())

        model = learn_model(data, actuation, skill)
        moves, covered = _survey(lattice, model.system, coverage, data.dt)
        # The drift may carry a node this far out of the grid.
        farthest = np.abs(np.asarray(moves)).reshape(-1, x.shape[1]).max(0)
        ghosts = np.minimum(2 ** np.ceil(np.log2(farthest + 2)), lattice.shape).astype(int).tolist()
        return _GridOperator(model, lattice, coverage, moves, covered, plan, aligned, tuple(ghosts))

    def _shape(self, states: int) -> tuple[int, ...] | None:
        if self.nodes is None:
            if states not in BUDGETS:
                raise ValueError(f"For {states} states, give `Grid` its `nodes`, or leave it out.")
            return None
        shape = self.nodes * states if len(self.nodes) == 1 else self.nodes
        checks.shaped("`nodes`", (len(shape),), (states,), "give one for each entry of the state")
        if (total := math.prod(shape)) > MOST_NODES:
            raise ValueError(f"`nodes` makes {total:,}, and the limit is {MOST_NODES:,}. Lower it.")
        return shape


class _Noise(NamedTuple):
    """How to integrate over one column of the noise, which moves the state along `axes`."""

    column: int
    axes: tuple[int, ...]
    resolved: bool
    reach: int
    group: int


def _plan(direction: Float[np.ndarray, "probes n"], column: int, constant: bool) -> _Noise:
    axes, cells = tuple(np.flatnonzero(direction.any(0)).tolist()), np.abs(direction).max(1)
    if len(axes) > 1 or cells.min() < LEAST_RESOLVED or cells.max() > 64:
        return _Noise(column, axes, False, 2 * math.ceil(cells.max()) + 2, 1)
    group = min(round(2.4 * cells.min()), 8) if constant else 1
    return _Noise(column, axes, True, 2 * math.ceil(cells.max() * _WINDOW / 2), group)


def _moves(lattice: Lattice, system: Diffusion, t: Time, dt: float) -> Float[Array, "*shape n"]:
    """The cells by which the drift moves each node in a step."""
    return lattice.map(lambda x: lattice.to_cells @ system.drift(x, t) * dt, lattice.nodes)


@jax.jit
def _survey(lattice: Lattice, system: Diffusion, coverage: Coverage, dt: float) -> Any:
    return _moves(lattice, system, 0.0, dt), lattice.map(coverage, lattice.nodes)


class _Table(AbstractCostToGo):
    """J(x) = offset + table(x + f dt): the table holds the cost after the drift of the step."""

    tables: Float[Array, "T *shape"]
    offsets: Float[Array, " T"]
    lattice: Lattice
    drift: Any
    dt: float = eqx.field(static=True)

    def _read(self, x: State, step: Step) -> tuple[Array, State, State]:
        """The value and its slope at the nearest point of the grid, and the way from there."""
        landing = x + self.drift(x, step * self.dt) * self.dt
        position = self.lattice.to_cells @ (landing - self.lattice.origin)
        # Strictly inside, where the slope of the table is whole.
        inside = jnp.clip(position, 1.01, np.array(self.lattice.shape) - 2.01)
        read = lambda at: interpolate(self.tables, jnp.append(step, at), range(1, len(x) + 1))
        return *jax.value_and_grad(read)(inside), position - inside

    def __call__(self, x: State, step: Step, spread: Array) -> Float[Array, ""]:
        value, slope, beyond = self._read(x, step)
        value += jnp.maximum(slope @ beyond, -jnp.abs(value))
        return jnp.where(value < 1e-3 * FORBIDDEN, value + self.offsets[step], jnp.inf)

    def shift(self, x: State, step: Step, spread: Array) -> Float[Array, " k"]:
        in_cells = self.lattice.to_cells @ spread
        shift = -in_cells.T @ self._read(x, step)[1]
        # Deep inside a wall the slope is vast, and no move need cross the grid.
        crossings = jnp.abs(in_cells @ shift / np.array(self.lattice.shape)).max()
        return shift / jnp.maximum(2 * crossings, 1)


class _GridOperator(AbstractModelOperator):
    lattice: Lattice
    coverage: Coverage
    moves: Float[Array, "*shape n"]
    covered: Bool[Array, "*shape"]
    plan: tuple[_Noise, ...] = eqx.field(static=True)
    aligned: bool = eqx.field(static=True)
    ghosts: tuple[int, ...] = eqx.field(static=True)

    def numbers_per_step(self) -> int:
        return math.prod(self.lattice.shape)

    @property
    def resolved_axes(self) -> list[int]:
        return [noise.axes[0] for noise in self.plan if noise.resolved]

    def recurse(self, objective: Objective, thorough: bool) -> tuple[AbstractCostToGo, Array]:
        tables, offsets, invalid = one_by_one(_GridOperator.sweep)(self, objective)
        result = _Table(tables, offsets, self.lattice, self.model.system.f, self.model.dt)
        starts = (self.coverage.anchors[:_TRIALS] + self.coverage.anchors.mean(0)) / 2
        tried = trial(self.model, *jax.lax.stop_gradient((result, objective)), starts)
        return result, first_verdict(
            (invalid > 0, Verdict.COST_UNDEFINED),
            (offsets[0] > 1e-3 * FORBIDDEN, Verdict.INFEASIBLE),
            (jnp.isnan(offsets[0]), Verdict.DIVERGED),
            (True, judge(tried, self.coverage, objective.temperature, _RIGHT_SHARE)),
        )

    def dynamics(self, t: Time) -> tuple[Array, Float[Array, "*shape n columns"]]:
        """The drift and the noise of a step, in cells."""
        lattice, system, dt = self.lattice, self.model.system, self.model.dt
        moves = _moves(lattice, system, t, dt) if reads(system.f, "t") else self.moves
        # The noise that arrives at a node set out one drift back. B may be undefined off the data.
        origins = lattice.nodes - moves @ lattice.cells.T
        origins = jnp.clip(origins, self.coverage.lower, self.coverage.upper)
        in_cells = lambda x: lattice.to_cells @ system.actuation.spread(x, t, dt)
        spreads = jnp.nan_to_num(lattice.map(in_cells, origins))
        if self.aligned:
            spreads = jnp.linalg.norm(spreads, axis=-1)[..., None] * jnp.eye(len(lattice.shape))
        return moves, spreads

    def sweep(self, objective: Objective) -> tuple[Array, Array, Array]:
        lattice, axes = self.lattice, range(len(self.lattice.shape))
        tabulate = lambda cost: node_costs(cost, lattice, self.resolved_axes)
        arrival = objective.by_step(lambda i: tabulate(lambda x: objective.arrival_cost(x, i)))
        dynamics = once_if(not self.time_varying, lambda i: self.dynamics(objective.time(i)))

        @jax.checkpoint
        def step_back(later: tuple[Array, Array], step: Array) -> tuple[Any, Any]:
            (J, offset), (cost, invalid), (moves, spreads) = later, arrival(step), dynamics(step)
            J = jnp.minimum(J + cost, FORBIDDEN)
            least = jax.lax.stop_gradient(J.min())
            J, offset = J - least, offset + least
            for column, along, resolved, reach, group in self.plan:
                if resolved:
                    σ = jnp.maximum(jnp.abs(spreads[..., along[0], column]), LEAST_RESOLVED / 2)
                    J = smooth_by_sum(J, σ, along[0], reach, group)
                else:
                    J = smooth_by_parabola(J, spreads[..., column], along, reach)
            padded = extend(J, self.ghosts, may_fall=True)
            landings = lattice.indices + moves + np.array(self.ghosts)
            before = lattice.map(lambda at: interpolate(padded, at, axes), landings)
            return (before, offset), (J, offset, (invalid & self.covered).any())

        J, invalid_end = tabulate(objective.final_cost)
        steps = jnp.arange(objective.steps)
        _, (tables, offsets, invalid) = jax.lax.scan(step_back, (J, 0.0), steps, reverse=True)
        return tables, offsets, (invalid.any() | (invalid_end & self.covered).any()).astype(float)
