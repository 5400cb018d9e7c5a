"""A user's own plant, in a Python file, shown as an example is."""

import runpy
import sys
from pathlib import Path
from typing import Any

import numpy as np

from ..adp.learner import single_learner
from ..analysis.comparison import compare
from ..engine.function import pin_on_host
from ..planning.feedback import actor_loop
from ..synthesis.design import design
from ..systems.box import checked_box
from ..systems.riccati import growth_rate
from .example import Demonstration, show

_TIME_CONSTANTS = 8


def names_in(file: Path) -> dict[str, Any]:
    """Run the file, which may import its neighbours as a script can."""
    sys.path.insert(0, str(file.resolve().parent))
    return runpy.run_path(str(file))


def demonstrate(names: dict[str, Any]) -> Demonstration:
    if "problem" not in names or not ("box" in names or names.keys() >= {"learner", "x0"}):
        raise ValueError(
            "The file must define `problem = mj.Problem(...)` and `box = (lower, upper)`, outside "
            "any function or `__main__` block. `learner` and `x0` can stand in for `box`."
        )
    problem, box, x0, t1 = map(names.get, ("problem", "box", "x0", "t1"))
    learner = (
        single_learner(names["learner"]) if "learner" in names else design(names["problem"], box)
    )
    if x0 is None:
        x0 = names["problem"].state(
            0.6 * max(checked_box(names["problem"], box), key=np.linalg.norm)
        )
    if t1 is None:
        n = np.shape(np.atleast_1d(x0))[-1]
        model, basis, actor = pin_on_host((problem, learner.approximator, learner.actor), n)
        loop = actor_loop(model, basis, actor, n)
        decay = -growth_rate(loop.poles(np.full(n, np.abs(x0).max() or 1.0)))
        t1 = _TIME_CONSTANTS / decay if decay > 0 else 10.0
    preface = f"{learner}\n\nFrom x0 = {np.asarray(x0).tolist()}, until t1 = {t1:.4g}:"
    return show(compare(names["problem"], learner, x0, t1), preface, box=box)
