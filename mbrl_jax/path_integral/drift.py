"""The drift f, learned from transitions."""

import warnings
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .diffusion import Actuation
from .fields import AbstractTraceable, State, Time
from .regression import Fit, merged, regress
from .transitions import Transitions

_BLOCK = 65_536
_CENTERS_MULTIPLE = 32  # Fits of similar rank then share a compiled program.


class Drift(AbstractTraceable):
    """A linear part and a kernel part. Beyond the data only the linear part goes on changing."""

    middle: Float[Array, " p"]
    half_width: Float[Array, " p"]
    linear: Float[Array, "p+1 n"]
    centers: Float[Array, "r p"]
    lengths: Float[Array, " p"]
    coefficients: Float[Array, "r n"]
    time_varying: bool = eqx.field(static=True)

    def reads(self, letter: str) -> bool:
        return letter != "t" or self.time_varying

    def __call__(self, x: State, t: Time) -> State:
        z = ((jnp.append(x, t) if self.time_varying else x) - self.middle) / self.half_width
        bumps = jnp.exp(-jnp.sum(((jnp.clip(z, -1, 1) - self.centers) / self.lengths) ** 2, 1) / 2)
        return self.linear[0] + z @ self.linear[1:] + bumps @ self.coefficients

    @jax.jit
    def at(self, x: Float[Array, "m n"], t: Float[Array, " m"]) -> Float[Array, "m n"]:
        return jax.lax.map(lambda point: self(*point), (x, t), batch_size=4_096)


class Learned(NamedTuple):
    """`doubt` is the variance that the error of the drift adds in a step, over the noise's."""

    drift: Drift
    doubt: float


def uncontrolled_rates(data: Transitions, actuation: Actuation) -> Float[np.ndarray, "m n"]:
    """(x' - x) / dt - B u, which is f plus noise."""
    x, t = np.asarray(data.x), data.times
    rates = (np.asarray(data.x_next) - x) / data.dt
    for start in range(0, len(x), _BLOCK) if data.u is not None else ():
        block, u = slice(start, start + _BLOCK), np.asarray(data.u)
        rates[block] -= np.einsum("mnk,mk->mn", actuation.at(x[block], t[block])[0], u[block])
    return rates


def learn_drift(data: Transitions, actuation: Actuation) -> Learned:
    x, t, rates = np.asarray(data.x), data.times, uncontrolled_rates(data, actuation)
    # A row that is repeated exactly is one observation.
    mix = np.random.default_rng(0).integers(2**62, size=(2, x.shape[1]), dtype=np.uint64) * 2 + 1
    bits = lambda a: np.ascontiguousarray(a).view(np.uint64) ^ (a.view(np.uint64) >> 32)
    first = np.unique(bits(x) @ mix[0] + bits(rates) @ mix[1], return_index=True)[1]
    x, t, rates = x[first], t[first], rates[first]

    single = (data.x_next.astype(np.float32) == data.x_next).all()
    resolution = (1e-7 if single else 1e-14) * np.abs(x).max(0) / data.dt
    may_vary = data.time_varying is not False and np.ptp(t) > 0
    choices = [False] * (not (may_vary and data.time_varying)) + [True] * bool(may_vary)
    fits = [_fit(np.column_stack([x, t]) if timed else x, rates, resolution) for timed in choices]
    best = fits[-1] if _time_matters(fits[0], fits[-1]) else fits[0]

    stated = (data.spreads(actuation) ** 2).sum(2).mean(0) / data.dt**2
    _compare_noise(best.scatter, stated, len(x))
    scale = x.var(0)
    error = best.fit.squared_error / np.maximum(best.rows - best.fit.freedom, 1)
    doubt = (error * best.fit.freedom / len(x) / scale).sum() / (stated / scale).sum()

    fit, extra = best.fit, [(0, -len(best.fit.centers) % _CENTERS_MULTIPLE), (0, 0)]
    arrays = (best.middle, best.half_width, fit.linear, np.pad(fit.centers, extra), fit.lengths)
    arrays = jax.device_put((*arrays, np.pad(fit.coefficients, extra)))
    return Learned(Drift(*arrays, len(best.middle) > x.shape[1]), float(doubt))


class _Scaled(NamedTuple):
    """A fit in the coordinates (input - middle) / half_width, from so many merged `rows`."""

    fit: Fit
    middle: np.ndarray
    half_width: np.ndarray
    rows: int
    samples: int
    scatter: Float[np.ndarray, " n"]  # The variance of the raw rates about it.
    floor: Float[np.ndarray, " n"]


def _fit(inputs: np.ndarray, rates: np.ndarray, resolution: np.ndarray) -> _Scaled:
    lower, upper = inputs.min(0), inputs.max(0)
    middle, half_width = (lower + upper) / 2, (upper - lower) / 2
    rows = merged((inputs - middle) / half_width, rates)
    least = 4 * (inputs.shape[1] + 1)
    if len(rows.z) < least:
        raise ValueError(
            f"`data` has too few samples to learn from: {len(rows.z)} distinct states, where "
            f"at least {least} are needed and thousands are usual. Gather more. If there are many, "
            "look for a wild value that dwarfs the rest."
        )
    fit = regress(rows, resolution, float(jnp.finfo(jnp.result_type(float)).eps))
    within = np.maximum((rates**2).sum(0) - rows.counts @ rows.y**2, 0)
    scatter = (within + fit.squared_error) / len(rates)
    return _Scaled(fit, middle, half_width, len(rows.z), len(rates), scatter, resolution**2)


def _time_matters(without: _Scaled, timed: _Scaled) -> bool:
    """Whether the scatter falls by more than the extra terms would explain by chance."""
    fall = without.samples * np.log(
        (without.scatter + without.floor) / (timed.scatter + timed.floor)
    )
    extra = np.maximum(timed.fit.freedom - without.fit.freedom, 1)
    uses_time = timed.fit.linear[-1].any() or timed.fit.coefficients.any()
    return bool(uses_time and (fall > 3 * extra + 8).any())


def _compare_noise(seen: np.ndarray, stated: np.ndarray, samples: int) -> None:
    """Data without noise are fine. Other differences suggest a slip in the arguments."""
    ratio = seen / np.where(stated > 0, stated, np.inf)
    odd = (ratio > 0.001) & (np.abs(np.log(np.maximum(ratio, 0.001))) > 0.4 + 10 / samples**0.5)
    if odd.any():
        entry = int(odd.argmax())
        warnings.warn(
            f"The steps of x[{entry}] have {ratio[entry]:.3g} times the variance that `noise` and "
            "`input_matrix` give, and the solution will assume the latter. Check that `noise` is "
            "a variance per unit time, that `dt` is right, and that any input is passed as `u`.",
            stacklevel=5,
        )
