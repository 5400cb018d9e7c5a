"""What the caller has set up around a call: precision, device and transformations."""

import contextlib
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import jax
import jax.core
from jax.extend.core import get_opaque_trace_state

# Compiler options for when every core has a task, so that XLA need not split operations as well.
ON_ONE_THREAD: dict[str, Any] = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}

_Task = TypeVar("_Task")
_Result = TypeVar("_Result")


def uses_float64() -> bool:
    return jax.enable_x64.value


def is_tracing() -> bool:
    """Whether a JAX transformation is under way."""
    current = get_opaque_trace_state()
    with jax.core.eval_context():
        return current != get_opaque_trace_state()


def refuse_tracing(name: str) -> None:
    if is_tracing():
        raise TypeError(
            f"`{name}` makes choices from the numbers that it meets, so it cannot run under `jit`, "
            "`vmap` or `grad`. Call it outside, and transform only `simulate` or `sweep`."
        )


def on_cpu() -> bool:
    device: Any = jax.default_device.value
    return (getattr(device, "platform", device) or jax.default_backend()) == "cpu"


def cores() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1


def on_every_core(function: Callable[[_Task], _Result], tasks: Iterable[_Task]) -> list[_Result]:
    """`map`, on a thread a core."""
    x64, device = uses_float64(), jax.default_device.value

    def in_context(task: _Task) -> _Result:  # A thread does not inherit the caller's.
        with jax.enable_x64(x64), jax.default_device(device):
            return function(task)

    pool = ThreadPoolExecutor(cores())
    try:
        return list(pool.map(in_context, tasks))
    finally:
        pool.shutdown(cancel_futures=True)  # An interrupt waits only for the running tasks.


def exact_products() -> contextlib.AbstractContextManager[Any]:
    """Keeps a GPU from rounding float32 products to TF32. On a CPU it would only slow them."""
    return contextlib.nullcontext() if on_cpu() else jax.default_matmul_precision("highest")
