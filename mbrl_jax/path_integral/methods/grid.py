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
from ..drift import times_of
from ..fields import State
from ..kernels import some_of
from ..objective import Objective, Step, once_if
from ..status import Verdict
from ..transitions import Transitions
from .edges import FORBIDDEN, node_costs
from .interpolation import extend, interpolate
from .method import AbstractCostToGo, AbstractMethod, AbstractOperator, first_verdict
from .model_based import AbstractModelOperator, learn_model
from .smoothing import smooth_by_parabola, smooth_by_sum

MOST_NODES = 2**22
_MARGIN = 0.08
_LEAST_RESOLVED, _WINDOW = 0.8, 5.5  # Cells in a standard deviation; deviations in a sum.


class _Budget(NamedTuple):
    cells_per_deviation: float
    plain: int  # Nodes along an axis whose noise is absent or too fine to resolve.
    least: int
    total: int


_BUDGETS = {
    1: _Budget(7.0, 1_024, 128, 8_192),
    2: _Budget(1.25, 128, 64, 65_536),
    3: _Budget(1.0, 32, 32, 65_536),
}


class Grid(AbstractMethod):
    """Learns the drift, and integrates over the noise on a grid. Costs may have walls.

    Args:
        nodes: Nodes along each axis: one number, or one for each. By default they resolve the
            noise of a step where that is affordable.
    """

    nodes: tuple[int, ...] | None = eqx.field(static=True)

    def __init__(self, nodes: Any = None):
        counts = None if nodes is None else np.ravel(nodes).tolist()
        self.nodes = counts and tuple(checks.count("nodes", k, least=8) for k in counts)

    def fit(
        self, data: Transitions, actuation: Actuation, coverage: Coverage, skill: Any
    ) -> AbstractOperator:
        x, t = np.asarray(data.x), times_of(data)
        lower, upper, n = x.min(0), x.max(0), x.shape[1]
        span = (upper - lower) * (1 + 2 * _MARGIN)
        probes = some_of(np.arange(len(x)), 1_024)
        B, root = map(np.asarray, actuation.at(x[probes], t[probes]))
        spreads = B @ root * data.dt**0.5
        covariances = spreads @ spreads.mT
        σ = np.sqrt(np.einsum("pii->pi", covariances))
        correlations = np.abs(covariances) * (1 - np.eye(n))
        aligned = bool((correlations <= 1e-6 * σ[:, None] * σ[..., None]).all())

        shape = self._shape(span, σ.min(0) * aligned)
        spacing = span / (np.array(shape) - 1)
        directions = np.eye(n) * σ[:, None] if aligned else spreads
        columns, constant = directions.transpose(2, 0, 1) / spacing, not actuation.reads("x")
        plan = tuple(_plan(column, j, constant) for j, column in enumerate(columns))
        model = learn_model(data, actuation, skill)
        lattice = _Lattice(*jax.device_put(((lower + upper - span) / 2, spacing)), shape)
        moves, covered = _survey(lattice, model.system, coverage, data.dt)
        # Drift may carry a node this far out of the grid.
        farthest = np.abs(np.asarray(moves)).reshape(-1, n).max(0)
        ghosts = tuple(
            int(min(2 ** np.ceil(np.log2(far + 2)), k)) for far, k in zip(farthest, shape)
        )
        plan = tuple(noise for noise in plan if noise.axes)
        return _GridOperator(model, lattice, moves, covered, plan, aligned, ghosts)

    def _shape(self, span: np.ndarray, σ: np.ndarray) -> tuple[int, ...]:
        n = len(span)
        if self.nodes is not None:
            shape = self.nodes * n if len(self.nodes) == 1 else self.nodes
            checks.shaped("`nodes`", (len(shape),), (n,), "give one for each entry of the state")
            if math.prod(shape) > MOST_NODES:
                raise ValueError(
                    f"`nodes` makes {math.prod(shape):,}; the limit is {MOST_NODES:,}."
                )
            return shape
        if n not in _BUDGETS:
            raise ValueError(f"For {n} states, pass `nodes` to `Grid`, or use the default method.")
        budget = _BUDGETS[n]
        deviations = span / np.where(σ > 0, σ, np.inf)
        for density in np.geomspace(budget.cells_per_deviation, 1.05 * _LEAST_RESOLVED, 8):
            wanted = np.maximum(np.ceil(deviations * density / 8) * 8, budget.least)
            shape = np.where(σ > 0, wanted, budget.plain)
            if shape.prod() <= budget.total:
                return tuple(int(k) for k in shape)
        return (budget.plain,) * n


class _Noise(NamedTuple):
    """How to integrate over one column of the noise, which moves the state along `axes`."""

    column: int
    axes: tuple[int, ...]
    resolved: bool
    reach: int
    group: int


def _plan(direction: Float[np.ndarray, "probes n"], column: int, constant: bool) -> _Noise:
    axes = tuple(np.flatnonzero(direction.any(0)).tolist())
    cells = np.abs(direction).max(1)
    resolved = len(axes) == 1 and cells.min() >= _LEAST_RESOLVED and cells.max() <= 64
    reach = 2 * math.ceil(cells.max() * (_WINDOW if resolved else 2) / 2) + 2 * (not resolved)
    group = min(round(2.4 * cells.min()), 8) if constant and resolved else 1
    return _Noise(column, axes, bool(resolved), reach, group)


class _Lattice(eqx.Module):
    origin: State
    spacing: State
    shape: tuple[int, ...] = eqx.field(static=True)

    @property
    def indices(self) -> Float[Array, "*shape n"]:
        return jnp.moveaxis(jnp.indices(self.shape, float), 0, -1)

    @property
    def nodes(self) -> Float[Array, "*shape n"]:
        return self.origin + self.spacing * self.indices

    def map(self, function: Any, *fields: Array) -> Array:
        """`function` at each node's entry of the fields, in blocks to bound its memory."""
        flat = tuple(field.reshape(-1, field.shape[-1]) for field in fields)
        values = jax.lax.map(lambda entries: function(*entries), flat, batch_size=8_192)
        return values.reshape(*self.shape, *values.shape[1:])

    def moves(self, system: Diffusion, t: Any, dt: float) -> Float[Array, "*shape n"]:
        """The cells by which the drift moves each node in a step."""
        return self.map(lambda x: system.drift(x, t), self.nodes) * dt / self.spacing


@eqx.filter_jit
def _survey(lattice: _Lattice, system: Diffusion, coverage: Coverage, dt: float) -> Any:
    return lattice.moves(system, 0.0, dt), lattice.map(coverage, lattice.nodes)


class _Table(AbstractCostToGo):
    """J(x) = offset + table(x + f dt): the table holds the cost after the drift of the step."""

    tables: Float[Array, "T *shape"]
    offsets: Float[Array, " T"]
    lattice: _Lattice
    drift: Any
    dt: float = eqx.field(static=True)

    def _read(self, x: State, step: Step) -> tuple[Array, State, State]:
        """The value and its slope at the nearest point of the grid, and the way from there."""
        landing = x + self.drift(x, step * self.dt) * self.dt
        position = (landing - self.lattice.origin) / self.lattice.spacing
        # Strictly inside, where the slope of the table is whole.
        inside = jnp.clip(position, 1.01, np.array(self.lattice.shape) - 2.01)
        axes = range(1, len(x) + 1)
        read = lambda at: interpolate(self.tables, jnp.append(step, at), axes)
        return *jax.value_and_grad(read)(inside), position - inside

    def __call__(self, x: State, step: Step, spread: Array) -> Float[Array, ""]:
        value, slope, beyond = self._read(x, step)
        value = jnp.maximum(value + slope @ beyond, 0)
        return jnp.where(value < 1e-3 * FORBIDDEN, value + self.offsets[step], jnp.inf)

    def shift(self, x: State, step: Step, spread: Array) -> Float[Array, " k"]:
        in_cells = spread / self.lattice.spacing[:, None]
        shift = -in_cells.T @ self._read(x, step)[1]
        # Deep inside a wall the slope is vast, and no move need cross the grid.
        crossings = jnp.abs(in_cells @ shift / np.array(self.lattice.shape)).max()
        return shift / jnp.maximum(2 * crossings, 1)


class _GridOperator(AbstractModelOperator):
    lattice: _Lattice
    moves: Float[Array, "*shape n"]
    covered: Bool[Array, "*shape"]
    plan: tuple[_Noise, ...] = eqx.field(static=True)
    aligned: bool = eqx.field(static=True)
    ghosts: tuple[int, ...] = eqx.field(static=True)

    def numbers_per_step(self) -> int:
        return math.prod(self.lattice.shape)

    def recurse(self, objective: Objective, thorough: bool) -> tuple[AbstractCostToGo, Array]:
        tables, offsets, invalid = one_by_one(_GridOperator.sweep)(self, objective)
        result = _Table(tables, offsets, self.lattice, self.model.system.f, self.model.dt)
        return result, first_verdict(
            (invalid > 0, Verdict.COST_UNDEFINED),
            (offsets[0] > 1e-3 * FORBIDDEN, Verdict.INFEASIBLE),
            (jnp.isnan(offsets[0]), Verdict.DIVERGED),
        )

    def dynamics(self, t: Float[Array, ""]) -> tuple[Array, Float[Array, "*shape n columns"]]:
        """The drift and the noise of a step, in cells."""
        lattice, system, dt = self.lattice, self.model.system, self.model.dt
        moves = lattice.moves(system, t, dt) if system.f.reads("t") else self.moves
        # The noise that arrives at a node set out from one drift back.
        origins = lattice.nodes - moves * lattice.spacing
        origins = jnp.clip(origins, *self._bounds())
        spreads = lattice.map(lambda x: system.actuation.spread(x, t, dt), origins)
        spreads = spreads / lattice.spacing[:, None]
        if self.aligned:
            spreads = jnp.linalg.norm(spreads, axis=-1)[..., None] * jnp.eye(len(lattice.shape))
        return moves, spreads

    def _bounds(self) -> tuple[State, State]:
        """The box of the data. B and the noise may be undefined in the margin around it."""
        span = self.lattice.spacing * (np.array(self.lattice.shape) - 1)
        margin = span * _MARGIN / (1 + 2 * _MARGIN)
        return self.lattice.origin + margin, self.lattice.origin + span - margin

    def sweep(self, objective: Objective) -> tuple[Array, Array, Array]:
        lattice, axes = self.lattice, range(len(self.lattice.shape))
        resolved = [noise.axes[0] for noise in self.plan if noise.resolved]
        tabulate = lambda cost: node_costs(cost, lattice.nodes, lattice.spacing, resolved)
        arrival = objective.by_step(lambda i: tabulate(lambda x: objective.arrival_cost(x, i)))
        dynamics = once_if(not self.time_varying, lambda i: self.dynamics(objective.time(i)))

        @jax.checkpoint
        def step_back(later: tuple[Array, Array], step: Array) -> tuple[Any, Any]:
            (J, offset), (cost, invalid), (moves, spreads) = later, arrival(step), dynamics(step)
            J = jnp.minimum(J + cost, FORBIDDEN)
            least = jax.lax.stop_gradient(J.min())
            J, offset = J - least, offset + least
            for column, along, is_resolved, reach, group in self.plan:
                if is_resolved:
                    σ = jnp.maximum(jnp.abs(spreads[..., along[0], column]), _LEAST_RESOLVED / 2)
                    J = smooth_by_sum(J, σ, along[0], reach, group)
                else:
                    J = smooth_by_parabola(J, spreads[..., column], along, reach)
            padded = extend(J, self.ghosts)
            landings = lattice.indices + moves + np.array(self.ghosts)
            before = lattice.map(lambda at: interpolate(padded, at, axes), landings)
            return (before, offset), (J, offset, (invalid & self.covered).any())

        J, invalid_end = tabulate(objective.final_cost)
        steps = jnp.arange(objective.steps)
        _, (tables, offsets, invalid) = jax.lax.scan(step_back, (J, 0.0), steps, reverse=True)
        return tables, offsets, (invalid.any() | (invalid_end & self.covered).any()).astype(float)
