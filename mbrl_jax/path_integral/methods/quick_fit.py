"""The polynomial recursion with one projection for all tasks: a batch is matrix products."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jaxtyping import Array, Float, Int

from ..diffusion import Diffusion
from ..fields import State
from ..objective import Objective
from .backup import Dynamics, Sweep, lower_bound, saving, tabulate
from .monomials import Frame, gaussian_moments, hessian_of, size, table

# The saving is projected under a normal weight this narrow, relative to the data. Under a wider
# one the quartic terms feed on themselves at the rim, and can blow up.
_WIDTH = 0.4
_DEEPEST_DIP, _MOST_CHEAP = 2.0, 6.0  # In units of λ.
_CHECKS, _LONGEST_GAP = 48, 8


class Errors(NamedTuple):
    """Each summed over the steps, at held-out states, and relative to the cheaper ones' cost."""

    misfit: Float[Array, ""]
    lag: Float[Array, ""]  # From the steps in which the saving was extrapolated.


class QuickFit(eqx.Module):
    """Costs are fitted at `states`, and the saving at the nodes of `dynamics`.

    Both end with the same held-out states, to which the projections give no weight.
    """

    states: Float[Array, "M n"]
    cost_projection: Float[Array, "r M"]
    projection: Float[Array, "r N"]
    dynamics: Dynamics
    change: Float[Array, "r r"]
    hessian: Float[Array, "n n r"]
    held_out: Float[Array, "checks r"]
    trusted: Float[Array, "M r"]  # At `states`, each moved within the frame's radius.
    degree: int = eqx.field(static=True)

    def sweep(self, objective: Objective, *, every_step: bool) -> tuple[Sweep, Errors]:
        """Unless `every_step`, the change in a step is renewed ever less often, and extrapolated.

        Arrays here run from the horizon back.
        """
        gaps = np.ones(objective.steps, int) if every_step else _gaps(objective.steps)
        starts = np.cumsum(gaps) - gaps

        def fitted(cost: Callable[[State], Array]) -> tuple[Array, Array, Array]:
            """The fit, what it misses at the held-out states, and two bounds from below."""
            values = jax.vmap(cost)(self.states)
            fit = self.cost_projection @ values
            return (
                fit,
                values[-_CHECKS:] - self.held_out @ fit,
                jnp.array([values.min(), lower_bound(values)]),
            )

        arrival = objective.by_step(lambda i: fitted(lambda x: objective.arrival_cost(x, i)))
        running = jax.lax.map(arrival, jnp.arange(objective.steps)[::-1])
        charged, missed_charges, least = (jnp.cumsum(table, 0) for table in running)
        final, missed_final, least_final = fitted(objective.final_cost)

        def leap(later: tuple[Array, ...], row: tuple[Any, ...]) -> tuple[Any, Any]:
            """`rest` is J without the running costs, which are added step by step."""
            (rest, last_rate), (costs, gap, last_gap) = later, row
            θ = rest + costs
            hessian = self.hessian @ θ
            saved = saving(self.dynamics, θ, hessian, self.degree)
            rate = self.change @ θ - self.projection @ saved
            # Half the last slope: the whole of it is unstable over a long gap.
            slope = jnp.where(last_gap > 0, (rate - last_rate) / jnp.maximum(last_gap, 1) / 2, 0)
            now = _extrapolated(rest, rate, slope, gap), rate
            return now, (rest, rate, slope, hessian, saved[-_CHECKS:])

        rows = charged[starts], gaps.astype(float), np.append(0.0, gaps[:-1])
        (rest, _), (rests, rates, slopes, hessians, saved) = jax.lax.scan(
            leap, (final, 0 * final), rows
        )
        leaps = np.repeat(np.arange(len(gaps)), gaps)[::-1]
        since = np.arange(objective.steps)[::-1] - starts[leaps]
        θ = _extrapolated(rests[leaps], rates[leaps], slopes[leaps], since[:, None]) + charged[::-1]

        rates, slopes = rates @ self.held_out.T, slopes @ self.held_out.T
        true_rates = (rests + charged[starts]) @ self.dynamics.change[-_CHECKS:].T - saved
        misses = gaps[:, None] * (true_rates - rates)
        misses += jnp.diff(missed_charges[starts + gaps - 1], axis=0, prepend=0)
        misses = jnp.vstack([misses, missed_final])
        misfit = jnp.abs(misses - misses.mean(1, keepdims=True)).mean(1).sum()
        surprises = jnp.diff(rates, axis=0) - gaps[:-1, None] * slopes[:-1]
        lag = jnp.abs(surprises).mean(1) @ (gaps[:-1] - 1) / 2
        J, (seen, possible) = self.trusted @ (rest + charged[-1]), least_final + least[-1]
        cheap = jnp.clip(jnp.mean(J, where=J <= J.mean()) - seen + 1, 1, _MOST_CHEAP)
        # A dip below any possible cost would draw paths out of the data.
        misfit = jnp.where(J.min() > possible - _DEEPEST_DIP, misfit, jnp.inf)
        return Sweep(θ, hessians[leaps]), jax.lax.stop_gradient(Errors(misfit / cheap, lag / cheap))


def _extrapolated(start: Array, rate: Array, slope: Array, steps: Any) -> Array:
    return start + steps * rate + steps * (steps - 1) / 2 * slope


def _gaps(steps: int) -> Int[np.ndarray, " leaps"]:
    """They are short near the horizon, where J changes fastest."""
    gaps, done = [], 0
    while done < steps:
        gaps.append(min(1 + done // 3, _LONGEST_GAP, steps - done))
        done += gaps[-1]
    return np.array(gaps)


def quick_fit(
    frame: Frame, pool: Float[np.ndarray, "m n"], degree: int, system: Diffusion, dt: float
) -> QuickFit:
    n, mean, radius = pool.shape[1], np.asarray(frame.mean), float(frame.radius)
    # Samples are sparse near the middle, so some of those that are held out move there.
    pool = np.vstack(
        [pool, mean + np.linspace(0, 0.5, _CHECKS // 4)[:, None] * (pool[: _CHECKS // 4] - mean)]
    )
    values, quadratic = table(frame, pool, degree), size(n, 2)
    # Beyond the frame's radius the polynomial is not used, so its misfit there does not count.
    squares = np.sum(values[:, 1 : n + 1] ** 2, 1)
    held = np.resize(np.flatnonzero(squares <= radius**2)[::-1], _CHECKS)
    unweighted = lambda projection: np.pad(projection, [(0, 0), (0, _CHECKS)])

    fitted = np.arange(max(1_024, 8 * values.shape[1]))
    root = np.exp(-(squares[fitted] - n) / 4)
    cost_projection = np.linalg.pinv(values[fitted] * root[:, None]) * root
    inwards = radius / np.sqrt(np.maximum(squares[fitted, None], radius**2))

    nodes, projection = _normal_projection(frame, mean + _WIDTH * (pool - mean), degree)
    nodes = jnp.asarray(np.vstack([nodes, pool[held]]))
    dynamics = tabulate(frame, nodes, degree, system, jnp.zeros(()), dt)
    moments = gaussian_moments(n, degree, _WIDTH)
    parts = (
        pool[[*fitted, *held]],
        unweighted(cost_projection),
        unweighted(projection),
        dynamics,
        unweighted(projection) @ np.asarray(dynamics.change),
        hessian_of(np.linalg.solve(moments[:quadratic, :quadratic], moments[:quadratic]), n),
        values[held],
        table(frame, mean + (pool[fitted] - mean) * inwards, degree),
    )
    return QuickFit(*jax.device_put(parts), degree=degree)


def _normal_projection(
    frame: Frame, candidates: Float[np.ndarray, "m n"], degree: int
) -> tuple[Float[np.ndarray, "N n"], Float[np.ndarray, "r N"]]:
    """Few nodes, and the exact projection of a polynomial of one more degree through them."""
    n, higher = candidates.shape[1], degree + (degree > 2)
    values, moments = table(frame, candidates, higher), gaussian_moments(n, higher, _WIDTH)
    # Pivoting picks the nodes that pin a polynomial down best where the weight is.
    orthonormal = scipy.linalg.solve_triangular(np.linalg.cholesky(moments), values.T, lower=True)
    orthonormal /= np.linalg.norm(orthonormal, axis=0)
    pivoted: Any = scipy.linalg.qr(orthonormal, mode="r", pivoting=True)
    chosen, r = pivoted[1][: len(moments)], size(n, degree)
    of_coefficients = np.linalg.solve(moments[:r, :r], moments[:r])
    return candidates[chosen], np.linalg.solve(values[chosen].T, of_coefficients.T).T
