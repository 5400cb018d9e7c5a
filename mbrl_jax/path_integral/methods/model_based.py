"""What the default methods share: they learn the drift, then integrate over the known noise."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from ..diffusion import Actuation, Diffusion
from ..drift import learn_drift
from ..objective import Objective
from ..status import Verdict
from ..transitions import Transitions
from .method import AbstractCostToGo, AbstractOperator, first_verdict

# Over the horizon, as a share of the noise's variance. A dropped term may be ten times as large.
_MOST_DOUBT = 0.15


class Model(eqx.Module):
    """The learned plant. `skill` holds costs that every task has."""

    system: Diffusion
    doubt: Float[Array, ""]
    skill: Objective | None
    dt: float = eqx.field(static=True)


def learn_model(data: Transitions, actuation: Actuation, skill: Any) -> Model:
    drift, doubt = learn_drift(data, actuation)
    system = Diffusion(drift, actuation.B, actuation.noise)
    return Model(system, jnp.asarray(doubt, float), skill and skill.objective, data.dt)


class AbstractModelOperator(AbstractOperator):
    model: Model

    @property
    def time_varying(self) -> bool:
        return self.model.system.reads("t")

    def solve(self, objective: Objective, thorough: bool) -> tuple[AbstractCostToGo, Array]:
        # With a model, adding the skill's costs is exact where the factors of (19) are not.
        total = objective if self.model.skill is None else objective.plus(self.model.skill)
        cost_to_go, verdict = self.recurse(total, thorough)
        too_few = self.model.doubt * objective.steps > _MOST_DOUBT
        return cost_to_go, first_verdict(
            (verdict > Verdict.TOO_FEW_SAMPLES, verdict),
            (too_few, Verdict.TOO_FEW_SAMPLES),
            (True, verdict),
        )

    def recurse(self, objective: Objective, thorough: bool) -> tuple[AbstractCostToGo, Array]:
        raise NotImplementedError
