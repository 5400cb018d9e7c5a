"""From the findings on one run to its faults, each with a remedy."""

import numpy as np

from ..simulation.run import Run
from ..simulation.status import EXPLANATIONS, Outcome
from ..systems.riccati import growth_rate
from .findings import Findings

# A critic at rest is the best that its basis allows, and may be this much further off, since an
# error in it costs the policy only about its square.
_AT_REST, _SLACK = 0.005, 4
_RESTART = "Start from an actor that stabilises the plant, as `design` does."


def faults(run: Run, found: Findings, tolerance: float) -> list[str]:
    """None, if learning was excited and the result is right."""
    if not run.ok:
        reason, remedy = EXPLANATIONS[Outcome(int(run.status.code))]
        return [_fault("The run failed", f"{reason} at t = {run.status.time:.4g}", remedy)]
    unexcited = _lack_of_excitation(run, found)
    return [fault for fault in (*_wrongs(run, found, tolerance), unexcited) if fault]


def _lack_of_excitation(run: Run, found: Findings) -> str | None:
    kind, learner, size = "Learning was not excited", run.learner, len(run.learner.critic)
    if learner.gains.eta_c1 == learner.gains.eta_c2 == 0 or not found.gamma_bounds[-1, 1] > 0:
        return _fault("Learning was off", "the critic's gains or Γ are zero", "Make them positive.")
    if np.isnan(found.information) or found.information >= 1:
        return None
    if learner.extrapolation is None or learner.gains.eta_c2 == 0:
        detail = "it had only the trajectory, whose saved states did not excite every feature"
        return _fault(kind, detail, "Use `points` with `eta_c2` > 0, or a stronger `probe`.")
    return _fault(
        kind,
        f"the regressors at the points have rank {found.rank[-1]} of {size}, which breaks (35)",
        "Spread several `points` a feature over the box, and drop features that repeat others.",
    )


def _wrongs(run: Run, found: Findings, tolerance: float) -> list[str]:
    wrongs = []
    if found.negative_share > 0:
        detail = f"the critic is below zero in {found.negative_share:.0%} of the box"
        remedy = (
            "It has settled on a wrong root of the Bellman equation, or on no root. " + _RESTART
        )
        fits_badly = growth_rate(found.poles) < 0 and found.negative_share < 0.25
        wrongs.append(
            _fault("The value is negative", detail, _fit(run, found) if fits_badly else remedy)
        )
    if not growth_rate(found.poles) < 0:
        detail = f"linearised at the set-point, it has a pole at {growth_rate(found.poles):+.3g}"
        return [*wrongs, _fault("The loop is unstable", detail, _RESTART)]
    if found.regulated < 1:
        detail = f"it fails from {1 - found.regulated:.0%} of the starts tried in the box"
        remedy = f"{_fit(run, found)} Or pass a smaller `box`."
        return [*wrongs, _fault("The final policy does not regulate", detail, remedy)]
    if not found.comes_home:
        detail = "the final policy does not bring it home from where the run ended"
        wrongs.append(_fault("The state is lost", detail, "Design for a box that holds `x0`."))
    if not found.excess <= tolerance:
        detail = f"an estimated {found.excess:.1%} of its cost could be saved"
        wrongs.append(_fault("The final policy is not optimal", detail, _fit(run, found)))
    elif not found.critic_error <= tolerance * (_SLACK if found.unrest <= _AT_REST else 1):
        detail = f"it misses the final policy's cost by {found.critic_error:.1%}"
        wrongs.append(_fault("The critic is wrong", detail, _fit(run, found)))
    return wrongs


def _fit(run: Run, found: Findings) -> str:
    """The likeliest remedy for weights that are stable but wrong."""
    if found.unrest > _AT_REST:
        return "The critic had not come to rest: run for longer, or raise its gains or `gamma`."
    if found.actor_gap > 0.05:
        return "The actor is far from the critic: raise `eta_a1`, or lower `eta_a2`."
    if run.learner.extrapolation is None:
        return "Run for longer with a stronger `probe`, or add `points`."
    if run.plant is not None and found.bellman_error < 0.01:
        return "The weights suit the model, so it must differ from the `plant`: correct the model."
    return (
        f"The weights rest with a Bellman error of {found.bellman_error:.1%} at new points: use "
        "a richer basis and more points, as `design` does, or other initial weights."
    )


def _fault(kind: str, detail: str, remedy: str) -> str:
    """A batch's report groups its members by the words before the colon."""
    return f"{kind}: {detail}. {remedy}"
