"""The blended learner of section 5."""

import dataclasses

import jax.numpy as jnp
from jax.scipy.linalg import block_diag

from .. import checks
from ..approximators.approximator import Regional
from ..approximators.blend import Blend, Region
from ..approximators.following import Following
from .law import Weights
from .learner import Learner, single_learner
from .parts import Outer, among


def blended(regional: Learner, staf: Learner, region: Region) -> Learner:
    """A learner that is `regional` near the set-point, and `staf` away from it.

    Each part keeps its own points, law, gains and Γ, and the regional weights come first. The
    state-following part rests while the state is inside the region.

    Args:
        regional: Made by `regional`, with points in the region. Its probe, if any, is used.
        staf: Made by `staf`. In `replace` and `vary`, its gains have the prefix "staf_".
        region: Where the one gives way to the other.
    """
    for name, part, kind in [("regional", regional, Regional), ("staf", staf, Following)]:
        single_learner(checks.instance(name, part, Learner, f"`{name}`"))
        if not isinstance(part.approximator, kind) or name == "regional" and part.clock is not None:
            raise TypeError(f"`{name}` must be made by `{name}`, but is another kind of learner.")
    if staf.probe is not None:
        raise ValueError("`staf` must have no `probe` here. Give it to `regional`.")
    checks.instance("region", region, Region, "`Region(inner, outer)`")
    critic, actor, gamma = zip(regional.weights, staf.weights, strict=True)
    return dataclasses.replace(
        regional,
        approximator=Blend(regional.approximator, staf.approximator, region, len(regional.critic)),
        outer=Outer(staf.extrapolation, staf.law, staf.gains),
        choices=None,
        weights=Weights(jnp.concatenate(critic), jnp.concatenate(actor), block_diag(*gamma)),
        clock=staf.clock,
    )


def regional_part(learner: Learner) -> Learner | None:
    """All of a learner whose weights hold over a region, if any do."""
    if not isinstance(learner.approximator, Blend):
        return None if isinstance(learner.approximator, Following) else learner
    approximator, index = learner.approximator.at_points(None)
    weights = among(learner.weights, index)
    return dataclasses.replace(
        learner, approximator=approximator, outer=None, weights=weights, clock=None
    )
