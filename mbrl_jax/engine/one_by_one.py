"""Run the members of a `vmap` in turn, so that each takes only its own branch and memory."""

from collections.abc import Callable

from jax.custom_batching import sequential_vmap
from jaxtyping import PyTree

from .derivatives import with_rules


def one_by_one(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """`function`, which returns only floats and closes over no traced value."""
    return _with_sequential_rules(sequential_vmap(function), function)


def as_if_from(function: Callable[..., PyTree], result: PyTree, *arguments: PyTree) -> PyTree:
    """`result`, known to equal `function(*arguments)`, with its derivatives taken one by one."""
    known = lambda result, *arguments: result
    made = lambda result, *arguments: function(*arguments)
    return _with_sequential_rules(known, made)(result, *arguments)


def _with_sequential_rules(
    value: Callable[..., PyTree], function: Callable[..., PyTree]
) -> Callable[..., PyTree]:
    """`sequential_vmap` has no reverse mode, so each derivative is made sequential in its turn."""
    return with_rules(
        value,
        sequential_vmap(lambda call, tangents: call.jvp(function, tangents)),
        sequential_vmap(lambda call, cotangent: call.vjp(function, cotangent)),
    )
