"""A cost that is known only where it was observed (section 4.1)."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from .. import checks
from .fields import AbstractTraceable, State, Time, as_states
from .kernels import Kernel, checked_ridge, fit_ridge, prepared, sections, stack_padded


class SampledCost(AbstractTraceable):
    """Stands in a `Task` for a running or terminal cost that is known only at samples.

    Args:
        x: Where the cost was observed, (m, n). For a cost that changes with time, (m, T, n).
        cost: What it was there, (m,) or (m, T). It may be infinite.
        t: The T times, for a cost that changes with time. Each is used where it is the nearest.
        kernel: Regress exp(-cost / λ) with this kernel, as the paper does. By default a state
            takes the cost of the nearest sample, which keeps walls sharp.
        ridge: The paper's ε, with a kernel.
        rank: The most centres to use, with a kernel. None uses every sample.
    """

    x: Float[Array, "T m n"]
    cost: Float[Array, "T m"]
    t: Float[Array, " T"] | None
    units: Float[Array, " n"]
    kernel: Kernel | None
    centers: Float[Array, "T r n"] | None
    smoother: Float[Array, "T r m"] | None

    def __init__(
        self,
        x: ArrayLike,
        cost: ArrayLike,
        t: ArrayLike | None = None,
        *,
        kernel: Any = None,
        ridge: float = 1e-5,
        rank: int | None = 200,
    ):
        states, costs = checks.numbers("x", x), checks.numbers("cost", cost, allow_infinite=True)
        times = None if t is None else checks.numbers("t", t).ravel()
        if checks.is_traced(states):
            raise TypeError("`x` must not be traced, as it is fitted once. `cost` may be.")
        leading = (max(len(costs), 1) if costs.ndim else 1, *(() if times is None else times.shape))
        checks.shaped(
            "`cost`", costs.shape, leading, "a row for each sample, a column for each `t`"
        )
        states = states[..., None] if states.ndim == costs.ndim else states
        checks.shaped("`x`", states.shape, (*leading, *states.shape[-1:]), "a state for each cost")
        states = np.reshape(states, (len(costs), -1, states.shape[-1])).swapaxes(0, 1)
        everywhere = states.reshape(-1, states.shape[-1])

        self.x, self.cost = jnp.asarray(states), jnp.asarray(costs.reshape(len(costs), -1).T)
        self.t = None if times is None else jnp.asarray(times)
        self.units = jnp.asarray(np.where(everywhere.std(0) > 0, everywhere.std(0), 1))
        self.kernel = self.centers = self.smoother = None
        if kernel is not None:
            self.kernel = prepared(kernel, everywhere)
            settings = checked_ridge(ridge, rank)
            fits = [fit_ridge(self.kernel, at, np.ones(len(at)), *settings) for at in states]
            self.centers = stack_padded([fit.centers for fit in fits], "edge")
            self.smoother = stack_padded([fit.smoother for fit in fits])

    def reads(self, letter: str) -> bool:
        return letter != "t" or self.t is not None

    def __call__(self, x: State, t: Time = 0.0) -> Float[Array, ""]:
        """The cost of the nearest sample."""
        when = _nearest_time(self.t, t)
        offsets = (self.x[when] - as_states("x", x, self.x.shape[-1])) / self.units
        return self.cost[when, jnp.argmin(jnp.sum(offsets**2, -1))]

    def fitted(self, scale: Float[Array, ""]) -> AbstractTraceable:
        """The cost whose exp(-scale cost) is the regression of that at the samples."""
        if self.kernel is None or self.centers is None or self.smoother is None:
            return self
        least = jnp.nan_to_num(self.cost.min(1), posinf=0.0)
        finite = jnp.isfinite(self.cost)
        factors = finite * jnp.exp(-scale * jnp.where(finite, self.cost - least[:, None], 0))
        coefficients = jnp.einsum("trm,tm->tr", self.smoother, factors)
        flat = (self.cost == least[:, None]).all(1)
        return _Regressed(self.kernel, self.centers, coefficients, least, flat, scale, self.t)


class _Regressed(AbstractTraceable):
    kernel: Kernel
    centers: Float[Array, "T r n"]
    coefficients: Float[Array, "T r"]
    least: Float[Array, " T"]
    flat: Array
    scale: Float[Array, ""]
    t: Float[Array, " T"] | None

    def reads(self, letter: str) -> bool:
        return letter != "t" or self.t is not None

    def __call__(self, x: State, t: Time = 0.0) -> Float[Array, ""]:
        when = _nearest_time(self.t, t)
        regressed = lambda: sections(self.kernel, x, self.centers[when]) @ self.coefficients[when]
        # The ridge would shrink a constant, and so charge a little at every step that is free.
        factor = jax.lax.cond(self.flat[when], lambda: jnp.ones(()), regressed)
        cost = self.least[when] - jnp.log(jnp.where(factor > 0, factor, 1)) / self.scale
        return jnp.where(factor > 0, cost, jnp.inf)


def _nearest_time(times: Float[Array, " T"] | None, t: Time) -> Any:
    return 0 if times is None else jnp.argmin(jnp.abs(times - t))
