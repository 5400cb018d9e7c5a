"""Measure one finished run, on the host and in float64."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Complex, Float, Int

from ..adp.learner import experience_at
from ..approximators.points import unit_sobol
from ..engine.context import exact_products
from ..planning.feedback import actor_loop
from ..planning.trial import CPU_LANES, pace_for, trial
from ..simulation.run import Run
from ..systems.box import Box
from ..systems.riccati import growth_rate
from . import theorem
from .excitation import spectra, state_at, step_to_rest, trajectory_information

NEW_POINTS = 256
_SEED = 7  # Not that of `sobol`, whose points the learner may have been trained on.


class Findings(NamedTuple):
    """`Report` describes those that it shows. Whatever was not measured is NaN."""

    t: Float[np.ndarray, " K"]
    excitation: Float[np.ndarray, " K"]
    rank: Int[np.ndarray, " K"]
    gamma_bounds: Float[np.ndarray, "K 2"]
    poles: Complex[np.ndarray, " n"]
    lyapunov: Float[np.ndarray, " K"]
    margins: Float[np.ndarray, " 3"]
    box: Float[np.ndarray, "2 n"]
    information: Any = np.nan  # From the trajectory, where the points do not suffice.
    bellman_error: Any = np.nan
    negative_share: Any = np.nan  # Of the new points, those where the critic is negative.
    time_outside: Any = np.nan
    unrest: Any = np.nan  # The relative change in value that the points still ask of the critic.
    actor_gap: Any = np.nan  # Likewise, between the actor and the critic.
    regulated: Any = np.nan
    comes_home: Any = np.nan  # Whether the final policy does, from where the run ended.
    excess: Any = np.nan
    critic_error: Any = np.nan


def nothing_found(run: Run) -> Findings:
    t, n = run._snapshots.time, run.x.shape[-1]
    blank = lambda *shape: np.full(shape, np.nan)
    over_time = np.asarray(t), blank(len(t)), np.zeros(len(t), int), blank(len(t), 2)
    return Findings(*over_time, blank(n) + 0j, blank(len(t)), blank(3), blank(2, n))


def examine(run: Run, box: Box, ideal: np.ndarray | None, resolution: float) -> Findings:
    """`resolution` is the least singular value that the run's precision tells from zero."""
    problem, learner, (_, n) = run.problem, run.learner, run.x.shape
    gamma, excitation, singular_values = map(np.asarray, spectra(run))
    rank = np.sum(singular_values > resolution, 1)
    found = nothing_found(run)._replace(excitation=excitation, rank=rank, gamma_bounds=gamma)
    if rank[-1] < len(learner.critic) or learner.gains.eta_c2 == 0:
        found = found._replace(information=float(trajectory_information(run)))

    new = box.at(unit_sobol(n, NEW_POINTS, _SEED))
    error, cost, features = map(np.asarray, _at_new_points(run, new))
    values = features @ learner.critic
    to_rest = np.nan * learner.critic if learner.extrapolation is None else step_to_rest(run)
    gaps = np.abs(features @ np.stack([to_rest, learner.actor - learner.critic], 1))
    unrest, actor_gap = gaps.mean(0) / (np.abs(values).mean() + 1e-300)
    spans = np.gradient(run.t) if run.t[-1] > run.t[0] else np.ones(len(run.t))
    loop = actor_loop(problem, learner.approximator, np.asarray(learner.actor), n, run.plant)
    found = found._replace(
        box=np.asarray(problem.state(np.stack(box))),
        bellman_error=np.median(np.abs(error) / (cost + 1e-300)),
        negative_share=np.mean(values < -1e-3 * np.median(np.abs(values))),
        time_outside=np.average(~box.holds(np.asarray(problem.deviation(run.x))), weights=spans),
        unrest=unrest,
        actor_gap=actor_gap,
        poles=loop.poles(box.units),
    )
    if ideal is not None:
        margins = theorem.margins(run, ideal, new, gamma.min(), excitation.min())
        found = found._replace(lyapunov=np.asarray(theorem.lyapunov(run, ideal)), margins=margins)
    if not growth_rate(found.poles) < 0:
        return found

    count = trial_count(n)
    starts = np.vstack([new[:count], state_at(run, run._snapshots.y[-1])[0]])
    result = trial(loop, starts, box.units, pace_for(found.poles))
    found = found._replace(regulated=result.settled[:-1].mean(), comes_home=result.settled[-1])
    if found.regulated < 1:
        return found
    result = result.of(slice(count))
    misses = np.abs(values[:count] - result.cost) / (result.cost + 1e-3 * np.median(result.cost))
    excess = np.minimum(result.excess, 1).mean()
    return found._replace(excess=excess, critic_error=np.minimum(misses, 1).mean())


def trial_count(n: int) -> int:
    """With the run's last state, these starts fill whole chunks."""
    return CPU_LANES * (1 if n < 3 else 2 if n < 5 else 4) - 1


@jax.jit
def _at_new_points(run: Run, e: Float[Array, "N n"]) -> tuple[Array, Array, Array]:
    problem, learner = run.problem, run.learner

    def at(e: Array) -> tuple[Array, Array, Array]:
        experience = experience_at(problem, learner, problem.state(e))
        features = learner.approximator.features(e, e) - learner.approximator.features(0 * e, e)
        return experience.error[0], experience.cost[0], features

    with exact_products():
        return jax.vmap(at)(e)
