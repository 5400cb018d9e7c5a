"""Run the members of a `vmap` in turn, so that each takes only its own branch and memory."""

from collections.abc import Callable

from jax.custom_batching import sequential_vmap
from jaxtyping import PyTree

from .derivatives import with_rules


def one_by_one(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """`function`, which returns only floats and closes over no traced value.

    `sequential_vmap` alone has no reverse mode, so each derivative is made sequential in its turn.
    """
    return with_rules(
        sequential_vmap(function),
        sequential_vmap(lambda call, tangents: call.jvp(function, tangents)),
        sequential_vmap(lambda call, cotangent: call.vjp(function, cotangent)),
    )
