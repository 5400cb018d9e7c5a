"""The polynomial recursion with one projection for all tasks, so that a batch is matrix products."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jaxtyping import Array, Float

from ..diffusion import Diffusion
from ..objective import Objective
from .backup import Dynamics, Sweep, saving, tabulate
from .monomials import Frame, gaussian_moments, hessian_of, size, table

# The saving is projected under a normal weight this narrow, relative to the data. Under a wider
# one the quartic terms feed on themselves at the rim, and can blow up.
_WIDTH = 0.4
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
    degree: int = eqx.field(static=True)

    def sweep(self, objective: Objective, *, every_step: bool) -> tuple[Sweep, Errors]:
        """The saving is most of the work. Unless `every_step`, it is renewed ever less often."""
        last = objective.steps - 1

        def split(values: Array, projection: Array = self.cost_projection) -> tuple[Array, Float[Array, " checks"]]:
            """The fit, and what it misses at the held-out states."""
            fit = projection @ values
            return fit, values[-_CHECKS:] - self.held_out @ fit

        costs = lambda step: jax.vmap(objective.arrival_cost, (0, None))(self.states, step)
        arrival = objective.by_step(lambda step: (*split(costs(step)), costs(step).min()))
        missed_change = self.dynamics.change[-_CHECKS:] - self.held_out @ self.change
        size_of = lambda errors: jnp.abs(errors - errors.mean()).mean()

        def renew(θ: Array, step: Array, gap: Array, saved: _Saved) -> _Saved:
            values = saving(self.dynamics, θ, self.hessian @ θ, self.degree)
            fit, missed = split(values, self.projection)
            missed = missed_change @ θ - missed + arrival(step)[1]
            surprise = jnp.abs(self.held_out @ (fit - saved.fit)).mean()
            # Half the last slope: the whole of it is unstable over a long gap.
            slope = jnp.where(step < last, (fit - saved.renewed) / gap / 2, 0)
            misfit, lag = saved.errors
            errors = Errors(misfit + gap * size_of(missed), lag + (gap - 1) / 2 * surprise)
            return _Saved(fit, fit, slope, errors)

        def step_back(later: tuple[Array, _Saved], row: tuple[Array, Array]) -> tuple[Any, Array]:
            (θ, saved), (step, gap) = later, row
            saved = saved._replace(fit=saved.fit + saved.slope)
            saved = jax.lax.cond(gap > 0, lambda: renew(θ, step, gap, saved), lambda: saved)
            # The cost of arriving where this step begins is charged in the step before.
            cost = jnp.where(step > 0, arrival(jnp.maximum(step - 1, 0))[0], 0)
            return (θ + self.change @ θ - saved.fit + cost, saved), (θ, arrival(step)[2])

        final = jax.vmap(objective.final_cost)(self.states)
        θ, missed = split(final + costs(last))
        saved = _Saved(*[jnp.zeros_like(θ)] * 3, Errors(size_of(missed), jnp.zeros(())))
        rows = jnp.arange(objective.steps), _gaps(objective.steps, every_step)[::-1]
        (θ, saved), (coefficients, least) = jax.lax.scan(step_back, (θ, saved), rows, reverse=True)

        J = self.held_out @ θ
        cheap = jnp.maximum(jnp.mean(J, where=J <= J.mean()) - final.min() - least.sum(), 0) + 1
        errors = jax.lax.stop_gradient(Errors(*(error / cheap for error in saved.errors)))
        return Sweep(coefficients, jnp.tensordot(coefficients, self.hessian, (1, 2))), errors


class _Saved(NamedTuple):
    fit: Float[Array, " r"]
    renewed: Float[Array, " r"]
    slope: Float[Array, " r"]
    errors: Errors


def _gaps(steps: int, every_step: bool) -> Float[np.ndarray, " T"]:
    """From the horizon back: the steps since the saving was last renewed, where it is due."""
    gaps, done, gap = np.zeros(steps), 0, 1
    while done < steps:
        gaps[done], gap = gap, 1 if every_step else min(1 + done // 3, _LONGEST_GAP)
        done += gap
    return gaps


def quick_fit(
    frame: Frame, pool: Float[np.ndarray, "m n"], degree: int, system: Diffusion, dt: float
) -> QuickFit:
    """The saving has degree 2 (degree - 1), so that many nodes give its projection exactly."""
    n, exact = pool.shape[1], 2 * (degree - 1)
    r, quadratic = size(n, degree), size(n, 2)
    values = table(frame, pool, exact)
    moments = gaussian_moments(n, exact, _WIDTH)
    # Pivoting picks the nodes that pin a polynomial down best where the weight is.
    orthonormal = scipy.linalg.solve_triangular(np.linalg.cholesky(moments), values.T, lower=True)
    orthonormal /= np.linalg.norm(orthonormal, axis=0)
    chosen = scipy.linalg.qr(orthonormal, mode="r", pivoting=True)[1][: len(moments)]
    projection = np.linalg.solve(values[chosen].T, np.linalg.solve(moments[:r, :r], moments[:r]).T).T

    # Beyond the frame's radius the polynomial is not used, so its misfit there does not count.
    squares = np.sum(values[:, 1 : n + 1] ** 2, 1)
    held = np.resize(np.flatnonzero(squares <= float(frame.radius) ** 2)[::-1], _CHECKS)
    fitted = np.arange(min(len(pool) - 2 * _CHECKS, max(1_024, 12 * r)))
    root = np.exp(-(squares[fitted] - n) / 4)
    cost_projection = np.linalg.pinv(values[fitted, :r] * root[:, None]) * root

    unweighted = lambda projection: np.pad(projection, [(0, 0), (0, _CHECKS)])
    dynamics = tabulate(frame, jnp.asarray(pool[[*chosen, *held]]), degree, system, jnp.zeros(()), dt)
    nearest = np.linalg.solve(moments[:quadratic, :quadratic], moments[:quadratic, :r])
    parts = (
        pool[[*fitted, *held]],
        unweighted(cost_projection),
        unweighted(projection),
        dynamics,
        unweighted(projection) @ np.asarray(dynamics.change),
        hessian_of(nearest, n),
        values[held, :r],
    )
    return QuickFit(*jax.device_put(parts), degree)
