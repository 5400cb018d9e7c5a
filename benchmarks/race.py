"""Measure the contenders of one case. Each function here runs in a process of its own."""

import resource
import statistics
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

_SECONDS, _LEAST_ROUNDS, _BURST = 3.0, 3, 0.05


class Case(NamedTuple):
    """The first contender is ours. All must give its answer, within a relative `tolerance`.

    Where methods differ, `error` scores each answer against the truth. Ours must then be within
    `tolerance`, and at least as good as the others.
    """

    title: str
    contenders: dict[str, Callable]
    tolerance: float
    error: Callable | None = None


def _build(make_case):
    jax.config.update("jax_enable_x64", True)
    return make_case()


def _timed(contender):
    start = time.perf_counter()
    jax.block_until_ready(contender())
    return time.perf_counter() - start


def peak_bytes():
    """Of this process so far, plus any accelerator."""
    host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    device = (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use", 0)
    return host * (1 if sys.platform == "darwin" else 1024) + device


def cold_start(make_case, name):
    """The seconds to a first result, and the peak bytes."""
    return _timed(_build(make_case).contenders[name]), peak_bytes()


def race(make_case):
    """The title, and each contender's median seconds and its error or difference from ours."""
    title, contenders, tolerance, error = _build(make_case)
    answers = {name: contender() for name, contender in contenders.items()}
    if error is None:
        flat = lambda answer: np.concatenate([np.ravel(x) for x in jax.tree.leaves(answer)])
        ours = flat(next(iter(answers.values())))
        errors = {
            name: np.abs(flat(x) - ours).max() / np.abs(ours).max() for name, x in answers.items()
        }
        fair = all(difference <= tolerance for difference in errors.values())
    else:
        errors = {name: float(error(answer)) for name, answer in answers.items()}
        fair = next(iter(errors.values())) <= min(tolerance, *errors.values())
    if not fair:
        raise AssertionError(f"{title}: the errors are {errors}")

    # Taking turns spreads the machine's changing load evenly over the contenders.
    times, rounds, deadline = {name: [] for name in contenders}, 0, time.perf_counter() + _SECONDS
    while rounds < _LEAST_ROUNDS or time.perf_counter() < deadline:
        rounds += 1
        for name, contender in contenders.items():
            end = time.perf_counter() + _BURST
            while time.perf_counter() < end:
                times[name].append(_timed(contender))
    return title, {name: (statistics.median(times[name]), errors[name]) for name in contenders}


def environment():
    device = jax.devices()[0].device_kind
    return f"Python {sys.version.split()[0]}, jax {jax.__version__}, {device}, float64"
