"""The times and tolerances of a run, checked and put in the form that the steppers read."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from .. import checks
from ..engine.context import uses_float64

_SAVED_INTERVALS = 200


class Schedule(NamedTuple):
    """`marks` is `ts` and then `t1`. With fixed steps, each is whole steps and a remainder."""

    marks: Any
    valid: Any
    rtol: Any
    atol: Any
    max_steps: Any
    dt: Any = None
    whole_steps: Any = None
    remainders: Any = None


def make_schedule(t1: Any, ts: Any, dt: Any, rtol: Any, atol: Any, max_steps: int) -> Schedule:
    single = not uses_float64()
    t1 = checks.positive_scalar("t1", t1)
    dt = None if dt is None else checks.positive_scalar("dt", dt)
    # Times that differ by rounding alone, such as 3 * 0.1 and 0.3, count as equal.
    slack = 2.5e-7 if single or getattr(ts, "dtype", None) == np.float32 else 1e-12
    ts = _default_times(t1, dt, slack) if ts is None else _checked_times(ts, t1, slack)
    xp: Any = jnp if any(map(checks.is_traced, (t1, ts, dt))) else np
    ends = xp.append(ts, t1)
    # Traced times cannot be refused, so the run is marked as failed.
    valid = (t1 > 0) & xp.isfinite(t1) & (ts[0] >= 0) & (ts[-1] <= t1 * (1 + slack))
    valid &= xp.all(ts[1:] >= ts[:-1])
    marks = xp.where(ends > t1, t1, ends)
    tolerances = _tolerances(rtol, atol, single)
    schedule = Schedule(marks, valid, *tolerances, np.int32(min(max_steps, 2**31 - 2)))
    if dt is None:
        return schedule

    # Past this, τ + 1 rounds to τ in float32, or the count of steps overflows.
    most = 2**24 if single else 2**31 - 2
    if not checks.is_traced(t1 / dt) and t1 / dt > most:
        remedy = f", or enable float64 with {checks.ENABLE_FLOAT64}" if single else ""
        raise ValueError(
            f"`t1` / `dt` is {t1 / dt:.3g} steps, and the limit is {most:,}. Use a larger `dt`, "
            f"or go on from `run.learner` in parts{remedy}."
        )
    valid &= (dt > 0) & (t1 <= most * dt)
    steps = xp.where(valid, marks / dt, 0.0)
    on_grid = xp.abs(steps - xp.round(steps)) <= slack * steps
    whole = xp.where(on_grid, xp.round(steps), xp.floor(steps))
    remainders = marks - whole * dt
    if xp is np:
        remainders[on_grid] = 0.0
    whole = whole.astype(np.int32)
    return schedule._replace(valid=valid, dt=dt, whole_steps=whole, remainders=remainders)


def _default_times(t1: Any, dt: Any, slack: float) -> checks.Numbers:
    if dt is None or checks.is_traced(t1 / dt):
        return t1 * np.linspace(0, 1, _SAVED_INTERVALS + 1)
    steps = math.ceil(t1 / dt * (1 - slack))
    return np.append(np.arange(0, steps, math.ceil(steps / _SAVED_INTERVALS)) * dt, t1)


def _checked_times(ts: Any, t1: Any, slack: float) -> checks.Numbers:
    ts = checks.numbers("ts", ts)
    ts = ts if ts.ndim else ts[None]
    checks.shaped("`ts`", ts.shape, (max(ts.size, 1),), "list the times to save, such as `[t1]`")
    if checks.is_traced(ts):
        return ts
    if (ts[1:] < ts[:-1]).any():
        i = np.argmax(ts[1:] < ts[:-1])
        raise ValueError(f"`ts` must increase, but {ts[i + 1]} follows {ts[i]}. Sort it.")
    if ts[0] < 0 or not checks.is_traced(t1) and ts[-1] > t1 * (1 + slack):
        raise ValueError(
            f"`ts` must lie within [0, t1] = [0, {t1}], but runs from {ts[0]} to {ts[-1]}. "
            "Time starts at 0 in every run."
        )
    return ts


def _tolerances(rtol: Any, atol: Any, single: bool) -> tuple[Any, Any]:
    rtol = checks.positive_scalar("rtol", (1e-5 if single else 1e-8) if rtol is None else rtol)
    least = 5e-7 if single else 1e-15
    if not checks.is_traced(rtol) and rtol < least:
        precision = "float32" if single else "float64"
        remedy = f", or enable float64 with {checks.ENABLE_FLOAT64}" if single else ""
        raise ValueError(
            f"`rtol` = {rtol} cannot be met in {precision}. Pass {least} or more{remedy}."
        )
    return rtol, rtol / 100 if atol is None else checks.positive_scalar("atol", atol)
