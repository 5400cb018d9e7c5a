"""One learner: an approximator, an extrapolation rule and a law, with its gains and its state."""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from .. import checks
from ..approximators.approximator import AbstractApproximator
from ..engine.function import Function
from ..systems.problem import Problem, at_states, checked_problem
from .bellman import Experience, simulate_experience, tabulate
from .choices import Choices
from .extrapolation import AbstractExtrapolation
from .gains import Gains, checked_gain
from .law import Law, Weights

_GAIN_NAMES = tuple(field.name for field in dataclasses.fields(Gains))
_RANKS = dict.fromkeys(_GAIN_NAMES, 0) | {"critic": 1, "actor": 1, "gamma": 2, "points": 2}


class Learner(eqx.Module):
    """An actor-critic learner. Build one with `design`, or by hand with `regional`.

    Attributes:
        choices: What `design` chose and measured, which printing the learner shows.
        weights: The critic Wc, the actor Wa and the gain matrix Γ, which are also attributes.
        age: How long it has learned for. A probe continues from this time.
    """

    approximator: AbstractApproximator
    extrapolation: AbstractExtrapolation | None
    law: Law
    gains: Gains
    probe: Function | None
    choices: Choices | None
    weights: Weights
    age: Float[Array, ""]

    @property
    def critic(self) -> Float[Array, " L"]:
        return self.weights.critic

    @property
    def actor(self) -> Float[Array, " L"]:
        return self.weights.actor

    @property
    def gamma(self) -> Float[Array, "L L"]:
        return self.weights.gamma

    def value(self, problem: Problem, x: ArrayLike) -> Float[Array, "*states"]:
        """The critic's estimate of the value, equation (22), at a state `x` (n,) or many."""
        return at_states(_value_at, (checked_problem(problem), single_learner(self)), x)

    def policy(self, problem: Problem, x: ArrayLike) -> Float[Array, "*states m"]:
        """The actor's input for `problem`, equation (23), at a state `x` (n,) or many."""
        return at_states(_policy_at, (checked_problem(problem), single_learner(self)), x)

    def replace(self, **changes: Any) -> "Learner":
        """A copy with `changes` to any gain, or to `critic`, `actor`, `gamma` or `points`."""
        changed = [jnp.asarray(checked_setting(self, *change)) for change in changes.items()]
        return eqx.tree_at(lambda old: [settings_of(old)[name] for name in changes], self, changed)

    def frozen(self) -> "Learner":
        """A copy that neither learns nor probes: the baseline that shows what learning adds."""
        stopped = self.replace(eta_c1=0, eta_c2=0, eta_a1=0, eta_a2=0, beta=0)
        law = dataclasses.replace(self.law, gamma_gains=True)
        return dataclasses.replace(stopped, law=law, probe=None)

    def __repr__(self) -> str:
        leaves = jax.tree.leaves(self)
        if not all(map(eqx.is_array, leaves)) or any(map(checks.is_traced, leaves)):
            return super().__repr__()
        *batch, size = self.critic.shape
        points = 0 if self.extrapolation is None else self.extrapolation.size
        head = f"{batch[0]} learners" if batch else "Learner"
        gains = [f"{name} = {x:.4g}" for name, x in vars(self.gains).items() if not x.ndim]
        law = [f"{name}={x!r}" for name, x in vars(self.law).items() if x != getattr(Law(), name)]
        lines = [
            f"{head} with {size} weights and {points} extrapolation points",
            f"  gains      {', '.join(gains)}",
            f"  law        Law({', '.join(law)})",
        ]
        return "\n".join(lines if self.choices is None else [*lines, str(self.choices)])


def settings_of(learner: Learner) -> dict[str, Any]:
    """The leaves that `replace` and `sweep` can set, by name."""
    gains = vars(learner.gains)
    settings = {name: gains[name] for name in _GAIN_NAMES} | learner.weights._asdict()
    points = getattr(learner.extrapolation, "points", None)
    return settings if points is None else settings | {"points": points}


def batched_settings(learner: Learner) -> list[str]:
    """The settings that have a batch axis, as in the `run.learner` of a sweep."""
    return [name for name, leaf in settings_of(learner).items() if leaf.ndim > _RANKS[name]]


def checked_setting(learner: Learner, name: str, value: Any, batch_rank: int = 0) -> checks.Numbers:
    """`value` as the setting called `name`, after `batch_rank` leading axes."""
    settings = settings_of(learner)
    checks.one_of("name", name, tuple(settings))
    if name in Weights._fields:
        return checked_weights(name, value, learner.critic.shape[-1], batch_rank)
    array = checked_gain(name, value) if name in _GAIN_NAMES else checks.numbers(name, value)
    shape, expected = array.shape[batch_rank:], ()
    if name == "points":
        expected = (max(shape[0], 1) if shape else 1, settings[name].shape[-1])
    checks.shaped(
        f"`{name}`" + " of each member" * batch_rank, shape, expected, "match the learner"
    )
    return array


def bellman_error(problem: Problem, learner: Learner, x: ArrayLike) -> Float[Array, "*states"]:
    """δ = Wc'ω + x'Qx + u'Ru, equation (24), with u the actor's input and ω = σ′(f + gu).

    Args:
        problem: The plant and the cost.
        learner: Gives the basis and the weights. `learner.replace` tries other weights.
        x: One state (n,), or many (..., n).
    """
    return at_states(_error_at, (checked_problem(problem), single_learner(learner)), x)


def checked_learner(learner: Any) -> Learner:
    return checks.instance("learner", learner, Learner, "`design` or `regional`")


def single_learner(learner: Any) -> Learner:
    if batched_settings(checked_learner(learner)):
        raise ValueError(
            "`learner` must be one learner, but holds a batch. "
            "Take one member with `run[i].learner`, or pass the batch to `sweep`."
        )
    return learner


def checked_weights(name: str, value: Any, size: int, batch_rank: int = 0) -> checks.Numbers:
    """`value` as a critic, an actor or Γ. One number fills a vector or scales the identity."""
    if name == "gamma":
        array = checks.weight_matrix(name, value, definite=False, batch_rank=batch_rank)
        unit = np.eye(size)
    else:
        array, unit = checks.numbers(name, value), np.ones(size)
    if array.ndim == batch_rank:
        return array[(..., *[None] * unit.ndim)] * unit
    checks.shaped(
        f"`{name}`", array.shape[batch_rank:], unit.shape, f"the basis has {size} features"
    )
    return array


def check_state_size(learner: Learner, name: str, size: int) -> None:
    points = getattr(learner.extrapolation, "points", None)
    if points is not None and points.shape[-1] != size:
        raise ValueError(
            f"A state in `{name}` must have {points.shape[-1]} entries, like each of the learner's "
            f"`points`, but has {size}."
        )


def check_fit(learner: Learner, x: Float[Array, " n"]) -> None:
    """Refuse a state that the learner was not made for."""
    check_state_size(learner, "x", len(x))
    features = learner.approximator.features(x, x)
    checks.shaped("`critic`", learner.critic.shape, features.shape, "give one weight a feature")


def _value_at(problem: Problem, learner: Learner, x: Float[Array, " n"]) -> Float[Array, ""]:
    check_fit(learner, x)
    e = problem.deviation(x)
    return learner.critic @ learner.approximator.features(e, e)


def _policy_at(problem: Problem, learner: Learner, x: Float[Array, " n"]) -> Float[Array, " m"]:
    return problem.input(experience_at(problem, learner, x).u[0])


def _error_at(problem: Problem, learner: Learner, x: Float[Array, " n"]) -> Float[Array, ""]:
    return experience_at(problem, learner, x).error[0]


def experience_at(problem: Problem, learner: Learner, x: Float[Array, " n"]) -> Experience:
    check_fit(learner, x)
    e = problem.deviation(x)
    table = tabulate(problem, learner.approximator, e[None], e)
    R_inverse = problem.inverse_input_weight(len(x))
    return simulate_experience(table, R_inverse, learner.critic, learner.actor)
