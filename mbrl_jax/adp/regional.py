"""The regional learner of section 3."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .. import checks
from ..approximators.approximator import Regional
from ..approximators.bases import refuse_too_many_features
from ..engine.function import as_function, pin
from .extrapolation import FixedPoints
from .gains import Gains
from .law import Law, Weights
from .learner import Learner, checked_weights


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
    approximator = Regional(as_function("basis", basis))
    if points is None:
        extrapolation, size = None, _size_of_weights(critic)
    else:
        points = checks.numbers("points", points)
        if points.ndim != 2 or not points.shape[1]:
            raise ValueError(
                f"`points` must have shape (N, n), but has {points.shape}: give one state a row. "
                "For a plant with one state, pass `points[:, None]`."
            )
        extrapolation = FixedPoints(jnp.asarray(points)) if len(points) else None
        origin = np.zeros(points.shape[1])
        approximator = pin(approximator, len(origin))  # The weights belong to this very basis.
        size = _features.eval_shape(approximator, origin).size
    refuse_too_many_features(size)
    initial = critic, critic if actor is None else actor, gamma
    weights = map(checked_weights, Weights._fields, initial, [size] * 3)
    return Learner(
        approximator,
        extrapolation,
        checks.instance("law", Law() if law is None else law, Law, "`Law(...)`"),
        checks.instance("gains", gains, Gains, "`Gains(...)`"),
        None if probe is None else pin(as_function("probe", probe, takes="t"), 0),
        None,
        Weights(*map(jnp.asarray, weights)),
        jnp.asarray(np.zeros(())),
    )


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
