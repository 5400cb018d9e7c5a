"""The region in which a controller must work."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from .. import checks
from .problem import Problem


class Box(NamedTuple):
    """Its corners are deviations from the set-point."""

    lower: Float[np.ndarray, " n"]
    upper: Float[np.ndarray, " n"]

    @property
    def units(self) -> Float[np.ndarray, " n"]:
        """The largest deviation along each axis. In these units nothing depends on the user's."""
        return np.maximum(-self.lower, self.upper)

    def holds(self, e: Float[np.ndarray, "*states n"]) -> Bool[np.ndarray, "*states"]:
        slack = 1e-6 * self.units
        return np.asarray(((e >= self.lower - slack) & (e <= self.upper + slack)).all(-1))

    def at(self, fractions: Float[np.ndarray, "*states n"]) -> Float[np.ndarray, "*states n"]:
        """The image of points in the unit cube."""
        return self.lower + fractions * (self.upper - self.lower)


def checked_box(problem: Problem, box: Any, state_size: int | None = None) -> Box:
    """`box` is (lower, upper) in the user's coordinates. One number stands for every entry."""
    if not hasattr(box, "__len__") or len(box) != 2:
        raise ValueError(
            f"`box` must be a pair (lower, upper) of corners, but got {box!r:.80}. "
            "For |x1| ≤ 1 and |x2| ≤ 3, pass `box=([-1, -3], [1, 3])`."
        )
    corners = [np.asarray(checks.numbers("box", corner)) for corner in box]
    shapes = [getattr(x, "shape", ()) for x in (problem.set_point, *corners, problem.Q)]
    size = state_size or next((shape[-1] for shape in shapes if shape), 1)
    for corner in corners:
        if corner.ndim:
            checks.shaped("Each corner of `box`", corner.shape, (max(size, 1),), "it is a state")
    lower, upper = (np.broadcast_to(corner, size) for corner in corners)
    if (upper <= lower).any():
        i = np.argmax(upper <= lower)
        raise ValueError(
            f"`box` must be (lower, upper) with some width along every axis, but x[{i}] runs from "
            f"{lower[i]:g} to {upper[i]:g}. Give the two corners, not a range for each state."
        )
    centre = np.zeros(size) if problem.set_point is None else np.asarray(problem.set_point, float)
    checks.shaped("`set_point`", centre.shape, (size,), "it is a state")
    region = Box(lower - centre, upper - centre)
    if not region.holds(np.zeros(size)):
        i = np.argmax(np.maximum(region.lower, -region.upper) / region.units)
        raise ValueError(
            f"`box` must contain the set-point, where every run ends, but x[{i}] runs from "
            f"{lower[i]:g} to {upper[i]:g} and its set-point is {centre[i]:g}. Widen the box, or "
            "pass the state to regulate to as `Problem(..., set_point=x)`."
        )
    return region
