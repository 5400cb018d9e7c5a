"""What `tune` moves, and how far it may. A position is the change from the learner given."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np

from ..adp.learner import Learner, settings_of
from ..systems.problem import Problem

Position = dict[str, Any]

_GAINS = "eta_c1", "eta_c2", "eta_a1", "eta_a2", "beta", "nu"
_RATES = "eta_a1", "eta_a2", "beta"
_POINT_STRIDE = 0.2  # Of the points' extent, for each unit of position.


@dataclasses.dataclass(frozen=True)
class Knobs:
    """`origin` has the settings as given. No rate in the laws may pass its limit."""

    given: Learner
    origin: dict[str, np.ndarray]
    extent: np.ndarray | None
    rate_limit: float
    critic_limit: float

    def start(self) -> Position:
        blank = lambda name, x: np.zeros(x.shape if name == "points" else (), x.dtype)
        return {name: blank(name, x) for name, x in self.origin.items()}

    def learner(self, position: Position) -> Learner:
        moved = {name: self.origin[name] * jnp.exp(x) for name, x in position.items()}
        if self.extent is not None:
            moved["points"] = (
                self.origin["points"] + _POINT_STRIDE * self.extent * position["points"]
            )
        return self.given.replace(**moved)

    def allowing(self, critic_rate: float) -> "Knobs":
        """A rate that the learner given already has is no reason to slow it."""
        return dataclasses.replace(self, critic_limit=max(self.critic_limit, critic_rate))

    def bounded(self, position: Position, last: Position, critic_rate: float) -> Position:
        """`position`, within the limits. The critic's rate was measured at the `last` one."""
        position, moved = dict(position), lambda name: position.get(name, 0) - last.get(name, 0)
        for name in set(_RATES) & set(position):
            position[name] = np.minimum(
                position[name], max(np.log(self.rate_limit / self.origin[name]), 0)
            )
        growth = max(moved("eta_c1"), moved("eta_c2")) + max(moved("gamma"), -moved("nu"), 0)
        over = max(np.log(max(critic_rate / self.critic_limit, 1e-30)) + growth, 0)
        for name in {"eta_c1", "eta_c2"} & set(position):
            position[name] = position[name] - over
        return {name: np.asarray(x, self.origin[name].dtype) for name, x in position.items()}

    def changes(self, position: Position | None) -> dict[str, tuple[float, float]]:
        """Each gain before and after, and likewise the largest entry of Γ."""
        sizes = {name: float(x.max()) for name, x in self.origin.items() if name != "points"}
        return (
            {k: (x, x * float(np.exp(position[k]))) for k, x in sizes.items()} if position else {}
        )


def knobs_of(learner: Learner, problem: Problem, points: bool, rate_limit: float) -> Knobs:
    settings = {name: np.asarray(x) for name, x in settings_of(learner).items()}
    origin = {name: settings[name] for name in (*_GAINS, "gamma") if settings[name].any()}
    if not origin.keys() & {"eta_c1", "eta_c2", "eta_a1"}:
        raise ValueError(
            "`learner` must have a positive `eta_c1`, `eta_c2` or `eta_a1`, since a gain that is "
            "zero stays zero. Set them with `learner.replace`."
        )
    if points and "points" not in settings:
        raise ValueError("`points=True` needs a learner with fixed points, but this has none.")
    extent = np.abs(problem.deviation(settings["points"])).max(0) if points else None
    origin |= {"points": settings["points"]} if points else {}
    return Knobs(learner, origin, extent, rate_limit, rate_limit)
