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
    x, rates = np.asarray(data.x), uncontrolled_rates(data, actuation)
    may_vary = data.time_varying is not False and np.ptp(data.times) > 0
    inputs = np.column_stack([x, data.times]) if may_vary else x
    distinct = _distinct_rows(np.hstack([inputs, rates]))
    inputs, rates, n = inputs[distinct], rates[distinct], x.shape[1]
    middle, half_width = (inputs.max(0) + inputs.min(0)) / 2, np.ptp(inputs, axis=0) / 2
    rows = merged((inputs - middle) / half_width, rates)
    if len(rows.z) < (least := 4 * (len(middle) + 1)):
        raise ValueError(
            f"`data` has too few samples to learn from: {len(rows.z)} distinct states, where "
            f"at least {least} are needed and thousands are usual. Gather more. If there are many, "
            "look for a wild value that dwarfs the rest."
        )

    single = (data.x_next.astype(np.float32) == data.x_next).all()
    resolution = (1e-7 if single else 1e-14) * np.abs(x).max(0) / data.dt
    epsilon = float(jnp.finfo(jnp.result_type(float)).eps)
    fit = regress(rows, resolution, epsilon)
    if may_vary:
        timeless = regress(rows._replace(z=rows.z[:, :n]), resolution, epsilon)
        fit = fit if _is_better(fit, timeless, len(rows.z), resolution) else timeless

    stated = (data.spreads(actuation) ** 2).sum(2).mean(0) / data.dt**2
    within_cells = np.maximum((rates**2).sum(0) - rows.counts @ rows.y**2, 0)
    _compare_noise((within_cells + fit.squared_error) / len(rates), stated, len(rates))
    variance = fit.squared_error / np.maximum(len(rows.z) - fit.freedom, 1)
    doubt = (variance * fit.freedom / len(rates)) @ x.var(0) ** -1 / (stated @ x.var(0) ** -1)

    p, extra = len(fit.lengths), [(0, -len(fit.centers) % _CENTERS_MULTIPLE), (0, 0)]
    centers, coefficients = np.pad(fit.centers, extra), np.pad(fit.coefficients, extra)
    arrays = middle[:p], half_width[:p], fit.linear, centers, fit.lengths, coefficients
    return Learned(Drift(*jax.device_put(arrays), time_varying=p > n), float(doubt))


def _distinct_rows(table: Float[np.ndarray, "m columns"]) -> np.ndarray:
    """A row that is repeated exactly is one observation. Hashes sort far quicker than rows."""
    bits = np.ascontiguousarray(table).view(np.uint64)
    odd = np.random.default_rng(0).integers(2**62, size=table.shape[1], dtype=np.uint64) * 2 + 1
    return np.unique((bits ^ (bits >> 32)) @ odd, return_index=True)[1]


def _is_better(fit: Fit, simpler: Fit, rows: int, resolution: np.ndarray) -> bool:
    """Whether the error falls by more than the extra terms would explain by chance."""
    floor = rows * resolution**2
    fall = rows * np.log((simpler.squared_error + floor) / (fit.squared_error + floor))
    return bool((fall > 3 * np.maximum(fit.freedom - simpler.freedom, 1) + 8).any())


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
