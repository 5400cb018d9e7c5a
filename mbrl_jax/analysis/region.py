"""The box over which a learner is judged, when the user names none."""

import numpy as np
from jaxtyping import Float

from ..adp.learner import Learner, settings_of
from ..systems.box import Box
from ..systems.problem import Problem


def region_of(problem: Problem, learner: Learner, visited: Float[np.ndarray, "T n"]) -> Box:
    """The one it was designed for, or else the one around its points or the `visited` states."""
    if learner.choices is not None:
        return Box(np.asarray(learner.choices.lower), np.asarray(learner.choices.upper))
    far = np.abs(np.asarray(problem.deviation(visited))).max(0)
    far = np.where(far > 0, far, far.max() or 1.0)
    points = settings_of(learner).get("points")
    if points is None:
        return Box(-far, far)
    e = np.asarray(problem.deviation(points))
    lower, upper = np.minimum(e.min(0), 0), np.maximum(e.max(0), 0)
    return Box(np.where(upper > lower, lower, -far), np.where(upper > lower, upper, far))
