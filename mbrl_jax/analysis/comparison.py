"""What a learner costs, beside the same start frozen, LQR and the optimum."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np
from jaxtyping import ArrayLike, Float

from .. import checks
from ..adp.learner import Learner, single_learner
from ..approximators.approximator import Regional
from ..engine.context import refuse_tracing
from ..engine.function import as_function, pin_on_host
from ..planning.feedback import actor_loop
from ..planning.optimum import best_arc
from ..planning.trial import pace_for, trial
from ..simulation.run import Run
from ..simulation.simulate import simulate, sweep
from ..systems.problem import Problem, checked_problem
from ..systems.riccati import NoRegulator, growth_rate, regulator
from .region import region_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_RTOL = 1e-8
_MOST_STARTS = 1_024


class Optimum(NamedTuple):
    """The cheapest trajectory that was found from one state. Unless `ok`, all of it is NaN.

    Attributes:
        cost: Its cost over an unbounded horizon.
        t: Its times, up to where the state is close to the set-point.
        x: Its states.
        u: Its inputs.
        ok: Whether the optimiser converged, and a finer integration left the cost unchanged.
    """

    cost: float
    t: Float[np.ndarray, " T"]
    x: Float[np.ndarray, "T n"]
    u: Float[np.ndarray, "T m"]
    ok: bool


def optimum(problem: Problem, x0: ArrayLike) -> Optimum:
    """The optimal trajectory from a state: the better of the local optima that two LQRs lead to.

    Args:
        problem: The plant and the cost.
        x0: The initial state, (n,).
    """
    refuse_tracing("optimum")
    x0 = np.atleast_1d(checks.numbers("x0", x0))
    checks.shaped("`x0`", x0.shape, (max(x0.size, 1),), "pass one state")
    with jax.enable_x64(True), np.errstate(all="ignore"):
        unused = Regional(as_function("basis", lambda e: e[:1] ** 2))
        problem, unused = pin_on_host((checked_problem(problem), unused), len(x0))
        start = np.asarray(problem.deviation(x0))
        units = np.full(len(x0), np.abs(start).max() or 1.0)
        loop = actor_loop(problem, unused, np.zeros(1), len(x0))
        lqr = regulator(problem, units)
        guesses = [loop.with_regulator(lqr, linear=linear) for linear in (True, False)]
        arc = best_arc(loop.problem, lqr.P, guesses, start, units, pace_for(lqr.poles))
        x, u = map(np.asarray, (problem.state(arc.e), problem.input(arc.v)))
    return Optimum(arc.cost, arc.t, x, u, arc.ok)


class Curve(NamedTuple):
    t: Float[np.ndarray, " T"]
    paid: Float[np.ndarray, " T"]


@dataclasses.dataclass(frozen=True, eq=False)
class Comparison:
    """Costs over an unbounded horizon. Print it for a table.

    Attributes:
        costs: By name, with one for each start of a batch. A cost is infinite where the state
            does not come home. The optimum is NaN where it was not found.
        run: The run in which the learner learned.
    """

    costs: dict[str, Float[np.ndarray, "*batch"]]
    run: Run
    _curves: dict[str, Curve]  # From the first start.

    @property
    def excess(self) -> dict[str, Float[np.ndarray, "*batch"]]:
        """Each cost over the optimum, less one."""
        least = self.costs["optimum"]
        with np.errstate(all="ignore"):
            shares = {name: cost / least - 1 for name, cost in self.costs.items()}
        return {
            name: np.where(least == 0, 0.0, x)[()]
            for name, x in shares.items()
            if name != "optimum"
        }

    def plot(self, axes: "Sequence[Axes] | None" = None) -> Any:
        """Plot the cost so far from the first start, and every excess, on two `axes`."""
        from .plots import plot_comparison  # Loads matplotlib.

        return plot_comparison(self, axes)

    def __repr__(self) -> str:
        is_batch = bool(np.ndim(self.costs["optimum"]))
        heads = ("mean cost", "mean excess", "worst") if is_batch else ("cost", "excess")
        lines = [" " * 16 + "".join(f"{head:>13}" for head in heads)]
        for name, cost in self.costs.items():
            excess = self.excess.get(name, np.nan)
            cells = [f"{np.mean(cost):.6g}"]
            if not np.isfinite(cost).all():
                fault = "not found" if name == "optimum" else "fails"
                cells = [
                    fault + f" from {np.sum(~np.isfinite(cost))} of {np.size(cost)}" * is_batch
                ]
            elif np.isfinite(excess).all():
                cells += [f"{x:z.2%}" for x in (np.mean(excess), np.max(excess))[: 1 + is_batch]]
            lines.append(f"{name:16}" + "".join(f"{cell:>13}" for cell in cells))
        return "\n".join(lines)


def compare(
    problem: Problem, learner: Learner, x0: Any, t1: ArrayLike, **options: Any
) -> Comparison:
    """Run a learner, and set its cost beside those of other controllers from the same state.

    The cost "while learning" is that of the run, and then of its final policy from where it ended.
    "LQR" is linear, and "LQR with g(x)" is greedy for the Riccati value. Both are left out if the
    plant has no linearisation. All are run on the true `plant`, if there is one.

    Args:
        problem: The plant and the cost.
        learner: The learner as it starts.
        x0: One initial state (n,), or several, (B, n).
        t1: How long it learns for.
        options: Those of `simulate`.
    """
    refuse_tracing("compare")
    starts = np.atleast_1d(checks.numbers("x0", x0))
    if "vary" in options or starts.ndim > 1 and len(starts) > _MOST_STARTS:
        raise ValueError(
            f"`compare` takes one learner, no `vary`, and up to {_MOST_STARTS:,} starts, since it "
            "optimises a trajectory from each. For more, use `sweep` and `run.report()`."
        )
    is_batch = starts.ndim > 1
    run = (sweep if is_batch else simulate)(problem, single_learner(learner), starts, t1, **options)
    if abs(float(run.t.ravel()[-1]) / checks.positive("t1", t1) - 1) > 1e-6:
        raise ValueError(f"`ts` must end at `t1`, {t1}, but ends at {run.t.ravel()[-1]}. Add `t1`.")
    with jax.enable_x64(True), np.errstate(all="ignore"):
        members = [run[i] for i in range(len(starts))] if is_batch else [run]
        members, learner = pin_on_host((members, learner), starts.shape[-1])
        rows = [
            _rivals(*pair, learner) for pair in zip(members, np.atleast_2d(starts), strict=True)
        ]
    costs = {name: np.array([row[name][0] for row in rows]) for name in rows[0]}
    costs = costs if is_batch else {name: cost[0] for name, cost in costs.items()}
    return Comparison(costs, run, {name: curve for name, (_, curve) in rows[0].items()})


def _rivals(run: Run, x0: np.ndarray, initial: Learner) -> dict[str, tuple[float, Curve]]:
    problem, start = run.problem, np.asarray(run.problem.deviation(x0))
    units = region_of(problem, initial, x0[None]).units
    first = actor_loop(problem, initial.approximator, np.asarray(initial.actor), len(x0), run.plant)
    final = first.with_actor(np.asarray(run.learner.actor))
    loops = {"final policy": final, "initial, frozen": first}
    truth, P = first.problem.on(run.plant), first.P
    try:
        lqr = regulator(problem, units)
        loops["LQR"] = first.with_regulator(lqr, linear=True)
        loops["LQR with g(x)"] = first.with_regulator(lqr, linear=False)
        P = lqr.P if run.plant is None else regulator(truth, units).P
    except NoRegulator:
        pass

    poles = {name: loop.poles(units) for name, loop in loops.items()}
    paces = {name: pace_for(x, _RTOL) for name, x in poles.items() if growth_rate(x) < 0}
    steps = max((pace.steps for pace in paces.values()), default=0)  # So that one program serves.

    def follow(name: str, start: np.ndarray) -> tuple[float, Curve]:
        if name not in paces or not np.isfinite(start).all():
            return np.inf, Curve(np.zeros(0), np.zeros(0))
        path = trial(loops[name], start[None], units, paces[name]._replace(steps=steps)).of(0)
        return float(path.cost), Curve(path.t[: path.steps + 1], path.paid[: path.steps + 1])

    rest = follow("final policy", np.asarray(problem.deviation(run.x[-1])))[0]
    learning = float(run.cost[-1]) + rest if run.ok else np.inf
    rows = {"while learning": (learning, Curve(np.asarray(run.t), np.asarray(run.cost)))}
    rows |= {name: follow(name, start) for name in loops}
    pace = max(paces.values(), default=pace_for(np.array([-1 + 0j])))._replace(rtol=1e-4)
    guesses = [loops[name] for name in paces]
    arc = best_arc(truth, P, guesses, start, units, pace._replace(steps=steps))
    return rows | {"optimum": (arc.cost, Curve(arc.t, arc.paid))}
