"""The box over which a learner is judged, when the user names none."""

from typing import Any

import numpy as np
from jaxtyping import Float

from ..adp.learner import Learner
from ..approximators.blend import Blend
from ..systems.box import Box
from ..systems.problem import Problem


def region_of(problem: Problem, learner: Learner, visited: Float[Any, "T n"]) -> Box:
    """The one it was designed for, or else the one around its points or the `visited` states.

    For a blended learner it is where the regional part acts alone.
    """
    if isinstance(learner.approximator, Blend):
        half_widths = learner.approximator.region.half_widths(visited.shape[1])
        if learner.choices is None:
            return Box(-half_widths, half_widths)
        lower, upper = np.asarray(learner.choices.lower), np.asarray(learner.choices.upper)
        return Box(*(x * half_widths / Box(lower, upper).units for x in (lower, upper)))
    if learner.choices is not None:
        return Box(np.asarray(learner.choices.lower), np.asarray(learner.choices.upper))
    far = np.abs(np.asarray(problem.deviation(visited))).max(0)
    far = np.where(far > 0, far, far.max() or 1.0)
    e = learner.extrapolation and learner.extrapolation.locations(problem)
    if e is None:
        return Box(-far, far)
    e = np.asarray(e)
    lower, upper = np.minimum(e.min(0), 0), np.maximum(e.max(0), 0)
    return Box(np.where(upper > lower, lower, -far), np.where(upper > lower, upper, far))
