"""A `while_loop` that XLA's CPU backend compiles as one function.

From jax 0.12 it does this by itself for small loops. Before that, each operation in a loop is
dispatched on its own, which takes 30 times longer than the arithmetic of one small run.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import jaxprs_in_params
from jaxtyping import Array, PyTree

from .derivatives import hidden_programs
from .unroll import CALLS, SIMPLE_PRIMITIVES, is_plain

XLA_FUSES_LOOPS = jax.__version_info__ >= (0, 12)

# One function can neither call a library nor share work between threads. XLA does one or the
# other for matrix products and for arrays much larger than this.
_MOST_ENTRIES = 512
_PASSING_ON = {*CALLS, *"cond dynamic_update_slice linear_pair maybe_set scan while".split()}
_COMPUTING = SIMPLE_PRIMITIVES | frozenset(
    """custom_vmap_call dynamic_slice empty2 nonbatchable reduce select_if_vmap unvmap_any
    unvmap_max""".split()
)


def while_loop(
    going: Callable[[Any], Array], body: Callable[[Any], Any], start: PyTree, *, whole: bool
) -> Any:
    """`lax.while_loop`, compiled `whole` if that is asked for, needed and possible.

    `going` must depend on a scalar in `start`.
    """
    if not whole or XLA_FUSES_LOOPS:
        return jax.lax.while_loop(going, body, start)
    program = jax.make_jaxpr(lambda start: jax.lax.while_loop(going, body, start))(start)
    loop = lambda constants, start: jax.core.eval_jaxpr(program.jaxpr, constants, *start)
    inputs = (*program.jaxpr.constvars, *program.jaxpr.invars)
    possible = all(is_plain(x.aval) for x in inputs) and _is_self_contained(program.jaxpr)
    run = _marked(loop) if possible else loop
    return jax.tree.unflatten(
        jax.tree.structure(start), run(program.consts, jax.tree.leaves(start))
    )


def _marked(loop: Callable[..., list[Array]]) -> Callable[..., list[Array]]:
    def reading_everything(constants: list[Array], start: list[Array]) -> list[Array]:
        # XLA aborts on such a function if an argument is unused. So the counters of the loop
        # depend on them all, through a condition that is false but that XLA cannot remove.
        samples = [x.ravel()[0].astype(float) for x in (*constants, *start)]
        never = 0.0 * sum(samples) == 1.0
        start = [jnp.where(never, jnp.zeros_like(x), x) if x.ndim == 0 else x for x in start]
        return loop(constants, start)

    @jax.custom_batching.custom_vmap
    def marked(*arguments: PyTree) -> list[Any]:
        first, *rest = jax.jit(reading_everything)(*jax.lax.optimization_barrier(arguments))
        # Given a value, this marks the call that made it, and none of the operations inside.
        return [set_xla_metadata(first, xla_cpu_small_call="true", inlineable="false"), *rest]

    @marked.def_vmap
    def no_longer_small(size: int, is_batched: PyTree, *arguments: PyTree) -> tuple[Any, Any]:
        axes = jax.tree.map(lambda flag: 0 if flag else None, tuple(is_batched))
        outputs = jax.vmap(loop, in_axes=axes)(*arguments)
        return outputs, [True] * len(outputs)

    return marked


def _is_self_contained(jaxpr: Any) -> bool:
    return all(
        _is_allowed(equation)
        and all(map(_is_self_contained, jaxprs_in_params(equation.params)))
        and all(map(_is_self_contained, hidden_programs(equation)))
        for equation in jaxpr.eqns
    )


def _is_allowed(equation: Any) -> bool:
    name, inputs = equation.primitive.name, [x.aval for x in equation.invars]
    if name in _PASSING_ON or name in ("squeeze", "stop_gradient"):  # These move no entry.
        return True
    if name in ("scatter", "scatter-add", "gather"):
        return inputs[1].ndim == 1  # With one index, XLA makes it a slice.
    if name == "dot_general" and min(x.ndim for x in inputs) > 1:
        return False
    touched = [x.aval for x in equation.outvars] + inputs * (name != "dynamic_slice")
    return name in _COMPUTING and all(x.size <= _MOST_ENTRIES for x in touched)
