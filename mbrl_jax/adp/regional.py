"""The regional learner of section 3."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .. import checks
from ..approximators.approximator import Regional
from ..engine.function import as_function, pin
from .extrapolation import FixedPoints
from .gains import Gains
from .law import Law
from .learner import Learner, assemble


def regional(
    basis: Callable[..., Any],
    points: Any,
    gains: Gains,
    *,
    critic: Any,
    actor: Any = None,
    gamma: Any,
    law: Law | None = None,
    probe: Callable[..., Any] | None = None,
) -> Learner:
    """A learner with one basis over a region, and the Bellman error extrapolated to fixed points.

    Args:
        basis: σ, any JAX function from a state (n,) to features (L,). Its gradient is derived.
            If the problem has a set-point, it is given the state less that.
        points: The extrapolation points, (N, n), or None to learn from the trajectory alone.
        gains: The gains of the laws.
        critic: The initial critic weights Wc, (L,), or one number for all of them.
        actor: The initial actor weights Wa, likewise. By default they equal the critic's.
        gamma: The initial gain matrix Γ, (L, L), or a multiple of the identity.
        law: The form of the laws. By default it is (30)-(32) as printed.
        probe: A function from the time to a signal (m,) that is added to the input.
    """
    if points is None:
        approximator = Regional(as_function("basis", basis))
        rule, size = None, _size_of_weights(critic)
    else:
        points = checks.numbers("points", points)
        if points.ndim != 2 or not points.shape[1]:
            raise ValueError(
                f"`points` must have shape (N, n), but has {points.shape}: give one state a row. "
                "For a plant with one state, pass `points[:, None]`."
            )
        rule = FixedPoints(jnp.asarray(points)) if len(points) else None
        approximator, size = pinned_basis(basis, points.shape[1])
    law = Law() if law is None else law
    return assemble(approximator, rule, law, gains, probe, size, critic, actor, gamma)


def pinned_basis(basis: Callable[..., Any], n: int) -> tuple[Regional, int]:
    """The approximator and its size. It is pinned, since the weights belong to this very basis."""
    approximator = pin(Regional(as_function("basis", basis)), n)
    return approximator, _features.eval_shape(approximator, np.zeros(n)).size


@jax.jit
def _features(approximator: Regional, x: jax.Array) -> jax.Array:
    return approximator.features(x, x)


def _size_of_weights(critic: Any) -> int:
    shape = checks.numbers("critic", critic).shape
    if len(shape) != 1:
        raise ValueError(
            f"Without `points`, `critic` must have shape (L,), but has {shape}: "
            "give one weight for each feature."
        )
    return shape[0]
