"""The state-following learner of section 4."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from .. import checks
from ..approximators.following import Following
from ..approximators.kernels import kernel_function
from ..engine.function import Function, as_function, pin
from .extrapolation import MovingPoints, RandomPoints
from .gains import Gains
from .law import Law
from .learner import Learner, assemble

_PRINTED = Law(normalizer="root", gamma_points=True)
_MOST_STATES_TRIED = 64


def staf(
    centers: Callable[..., Any],
    points: Callable[..., Any] | RandomPoints | None,
    gains: Gains,
    *,
    critic: Any,
    actor: Any = None,
    gamma: Any,
    kernel: Callable[..., Any] | None = None,
    base: Callable[..., Any] | None = None,
    through_centers: bool = False,
    law: Law | None = None,
    probe: Callable[..., Any] | None = None,
) -> Learner:
    """A learner whose few kernels, and whose extrapolation points, follow the state.

    The functions are all given states less the set-point, if the problem has one.

    Args:
        centers: c(x), from a state (n,) to the centres (L, n), such as a `Pattern`.
        points: From a state and a time to the extrapolation points (N, n), such as a `Pattern` or
            `SinusoidalPoints`; or `RandomPoints`; or None.
        gains: The gains of the laws. The chapter's k_c1 to k_a2 are the η, and its γ1 is ν.
        critic: The initial critic weights Wc, (L,), or one number for all of them.
        actor: The initial actor weights Wa, likewise. By default they equal the critic's.
        gamma: The initial gain matrix Γ, (L, L), or a multiple of the identity.
        kernel: k(y, c), from a point and a centre to a number; `ExponentialKernel()` by default.
        base: A fixed guess of the value as a function of the state, which the kernels correct.
        through_centers: Whether to rebuild the centres at each point and differentiate them too,
            as the authors' simulations do. Equation (48) holds them at c(x).
        law: The form of the laws. By default it is (51)-(53) as printed.
        probe: A function from the time to a signal (m,) that is added to the input.
    """
    checks.one_of("through_centers", through_centers, (False, True))
    for name, given in {"centers": centers, "points": points}.items():
        if isinstance(given, np.ndarray | jax.Array | list):
            raise TypeError(
                f"`{name}` must be a function of the state, but is an array. For offsets that "
                "follow the state, pass `Pattern(offsets)`."
            )
    approximator = Following(
        kernel_function(kernel),
        as_function("centers", centers),
        None if base is None else as_function("base", base),
        through_centers,
    )
    rule: Any = points
    if not (points is None or isinstance(points, RandomPoints)):
        rule = MovingPoints(as_function("points", points, takes="xt"))
    given = {"critic": critic, "actor": actor, "gamma": gamma}
    shapes = [checks.numbers(k, x).shape for k, x in given.items() if x is not None]
    size, held = next((shape[0] for shape in shapes if shape), None), None
    if isinstance(points, RandomPoints):
        lengths = points.half_width.shape or range(1, _MOST_STATES_TRIED + 1)
        size, n = _shape_of(approximator.centers, size, lengths, needs_n=True)
        held = np.zeros(points.size * n)
    elif size is None:
        lengths = range(1, _MOST_STATES_TRIED + 1)
        size, _ = _shape_of(approximator.centers, size, lengths, needs_n=False)
    return assemble(
        approximator, rule, law or _PRINTED, gains, probe, size, critic, actor, gamma, held
    )  # pyright: ignore


def _shape_of(centers: Function, size: int | None, lengths: Sequence[int], *, needs_n: bool) -> Any:
    """(L, n), from the one length of state that `centers` accepts and gives back rows of."""

    def shape_for(n: int) -> tuple[int, ...] | None:
        try:
            shape = pin(centers, n).output_shape
        except ValueError as error:
            causes.append(error)
            return None
        return shape if shape[1:] == (n,) and size in (None, shape[0]) else None

    causes = []
    shape = next(filter(None, map(shape_for, lengths)), None)
    if shape is None:
        raise ValueError(
            f"`centers(x)` must have shape ({size or 'L'}, n) for a state of shape (n,), but does "
            f"not for any n from {lengths[0]} to {lengths[-1]}. Return one centre a row, with one "
            "for each weight, and give any `half_width` for each state."
        ) from next(iter(causes[1:] or causes), None)
    other = shape_for(shape[1] + 1) if len(lengths) > 1 else None
    if other is not None and (needs_n or other[0] != shape[0]):
        needed = "`half_width` for each state" if needs_n else "`critic` weight for each centre"
        raise ValueError(f"`centers` takes a state of any length, so give one {needed}.")
    return shape


def following_part(learner: Learner) -> int | None:
    """Which of a learner's parts follows the state, if any does."""
    return 0 if isinstance(learner.approximator, Following) else learner.outer and 1
