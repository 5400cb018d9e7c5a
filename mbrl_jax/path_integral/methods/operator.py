"""The paper's estimator (14)-(17), with its low-rank, weighted and skill-augmented forms."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from ... import checks
from ..coverage import Coverage
from ..diffusion import Actuation
from ..drift import learn_drift, uncontrolled_rates
from ..fields import State
from ..kernels import (
    Gaussian,
    Kernel,
    checked_ridge,
    fit_ridge,
    gram,
    prepared,
    sections,
    stack_padded,
)
from ..objective import Objective, Step
from ..status import Verdict
from ..transitions import Transitions
from .method import AbstractCostToGo, AbstractMethod, AbstractOperator, first_verdict, undefined

# Near a zero of the estimate, (6) is unbounded. This is in standard deviations of a step.
_LARGEST_SHIFT = 15.0


class KernelOperator(AbstractMethod):
    """The paper's estimator. It regresses Ψ itself, and is the paper's as it stands by default.

    Transitions with an input `u` are importance-weighted. It needs float64.

    Args:
        kernel: A `Gaussian`, or any function `kernel(x, y)`. By default the paper's Gaussian.
        ridge: The paper's ε.
        rank: The most centres to use. None gives the basic estimator, with a centre at each sample.
        shared: Use every sample at every step, rather than at its own time only. By default they
            are shared unless the plant is known to change with time.
        clamp: Move successors into the range of the starts, which keeps the recursion stable.
    """

    kernel: Any
    ridge: float = eqx.field(static=True)
    rank: int | None = eqx.field(static=True)
    shared: bool | None = eqx.field(static=True)
    clamp: bool = eqx.field(static=True)

    def __init__(
        self,
        kernel: Any = None,
        ridge: float = 1e-5,
        rank: int | None = None,
        *,
        shared: bool | None = None,
        clamp: bool = False,
    ):
        checks.one_of("shared", shared, (None, True, False))
        checks.one_of("clamp", clamp, (True, False))
        self.kernel = Gaussian() if kernel is None else kernel
        self.ridge, self.rank = checked_ridge(ridge, rank)
        self.shared, self.clamp = shared, clamp

    def fit(
        self, data: Transitions, actuation: Actuation, coverage: Coverage, skill: Any
    ) -> AbstractOperator:
        x, x_next = np.asarray(data.x), np.asarray(data.x_next)
        kernel = prepared(self.kernel, x)
        varies = bool(data.time_varying) or actuation.reads("t")
        shared = not varies if self.shared is None else self.shared
        groups = [np.arange(len(x))] if shared else _rows_by_step(data)
        landing = np.clip(x_next, x.min(0), x.max(0)) if self.clamp else x_next

        weights, skill_weights = np.ones(len(x)), None
        if skill is not None:
            skill_weights = _skill_weights(data, actuation, skill, stack_padded(groups, "edge"))
        elif data.u is not None:
            pushes, normals = _standardised(data, actuation)
            weights = np.asarray(_likelihood_ratio(pushes, normals))
        fits = [fit_ridge(kernel, x[g], weights[g], self.ridge, self.rank) for g in groups]
        # The successors of a step are read by the estimate of the next.
        readers = [fit.centers for fit in (*fits[1:], fits[-1])]
        tables = [gram(kernel, landing[g], z) for g, z in zip(groups, readers, strict=True)]
        return _Operator(
            kernel,
            stack_padded([fit.centers for fit in fits], "edge"),
            stack_padded([fit.smoother for fit in fits]),
            stack_padded([x_next[g] for g in groups], "edge"),
            stack_padded(tables),
            coverage.anchors,
            skill and skill.cost_to_go,
            skill_weights,
            shared,
        )


def _rows_by_step(data: Transitions) -> list[Int[np.ndarray, " rows"]]:
    if data.t is None:
        raise ValueError("`shared=False` needs `t` in the transitions, to tell the steps apart.")
    steps = np.rint(data.times / data.dt).astype(int)
    present, counts = np.unique(steps, return_counts=True)
    if (present != np.arange(len(present))).any():
        raise ValueError(
            "Without sharing, every step from t = 0 on needs transitions of its own, but some "
            "have none. Gather more, or pass `shared=True` if the plant does not change."
        )
    return np.split(np.argsort(steps, kind="stable"), np.cumsum(counts)[:-1])


def _standardised(data: Transitions, actuation: Actuation) -> tuple[np.ndarray, np.ndarray]:
    """u dt and Δξ of each transition, in standard deviations of its noise."""
    x, t = np.asarray(data.x), data.times
    B, root = map(np.asarray, actuation.at(x, t))
    increments = data.increments
    if increments is None:
        noise = uncontrolled_rates(data, actuation) - learn_drift(data, actuation).drift.at(x, t)
        increments = np.einsum("mkn,mn->mk", np.linalg.pinv(B), noise) * data.dt
    u = np.zeros_like(increments) if data.u is None else data.u
    standard = lambda a: np.linalg.solve(root, np.asarray(a)[..., None])[..., 0] / data.dt**0.5
    return standard(u * data.dt), standard(increments)


def _likelihood_ratio(push: Any, normal: Any) -> Array:
    """How much likelier a step would be without its `push`."""
    return jnp.exp(-jnp.sum(push * normal + push**2 / 2, -1))


def _skill_weights(
    data: Transitions, actuation: Actuation, skill: Any, groups: Int[Array, "G m"]
) -> Float[Array, "T m"]:
    """For each step, the weights that turn the samples into steps under the skill's policy."""
    x, pushes, normals = map(jnp.asarray, (data.x, *_standardised(data, actuation)))

    def weights(step: Array) -> Float[Array, " m"]:
        rows = groups[jnp.minimum(step, len(groups) - 1)]
        own = jax.lax.map(lambda x: skill.shift(x, step), x[rows], batch_size=2_048)
        return _likelihood_ratio(pushes[rows] - own, normals[rows])

    return jax.lax.map(weights, jnp.arange(skill.objective.steps))


class _Desirability(AbstractCostToGo):
    """Ψ = Ψ_skill · exp(log_scale) · k(x, centers) @ coefficients, which is (15) and (19)."""

    kernel: Kernel
    centers: Float[Array, "G r n"]
    coefficients: Float[Array, "T r"]
    log_scales: Float[Array, " T"]
    skill: AbstractCostToGo | None

    def estimate(self, x: State, step: Step) -> Float[Array, ""]:
        centers = self.centers[jnp.minimum(step, len(self.centers) - 1)]
        return sections(self.kernel, x, centers) @ self.coefficients[step]

    def desirability(self, x: State, step: Step, spread: Array) -> Float[Array, ""]:
        own = self.estimate(x, step) * jnp.exp(self.log_scales[step])
        return own if self.skill is None else own * self.skill.desirability(x, step, spread)

    def __call__(self, x: State, step: Step, spread: Array) -> Float[Array, ""]:
        estimate = self.estimate(x, step)
        own = -jnp.log(jnp.where(estimate > 0, estimate, 1)) - self.log_scales[step]
        own = jnp.where(estimate > 0, own, jnp.inf)
        return own if self.skill is None else own + self.skill(x, step, spread)

    def shift(self, x: State, step: Step, spread: Array) -> Float[Array, " k"]:
        estimate, slope = jax.value_and_grad(self.estimate)(x, step)
        own = spread.T @ slope / jnp.where(estimate == 0, 1, estimate)
        own = jnp.clip(own, -_LARGEST_SHIFT, _LARGEST_SHIFT)
        return own if self.skill is None else own + self.skill.shift(x, step, spread)


class _Operator(AbstractOperator):
    """The samples come in groups: one that all steps share, or one for each step."""

    kernel: Kernel
    centers: Float[Array, "G r n"]
    smoother: Float[Array, "G r m"]
    successors: Float[Array, "G m n"]
    at_successors: Float[Array, "G m r"]
    anchors: Float[Array, "A n"]
    skill: AbstractCostToGo | None
    skill_weights: Float[Array, "T m"] | None
    shared: bool = eqx.field(static=True)

    @property
    def time_varying(self) -> bool:
        return not self.shared

    def numbers_per_step(self) -> int:
        return self.centers.shape[1]

    def solve(self, objective: Objective, thorough: bool) -> tuple[AbstractCostToGo, Array]:
        last, (_, r, m) = objective.steps - 1, self.smoother.shape
        group = lambda step: 0 if self.shared else step

        def factors(cost: Float[Array, " m"]) -> tuple[Array, Array, Array]:
            """exp(-cost) over its largest value, the log of that, and whether a cost is invalid."""
            least = jax.lax.stop_gradient(jnp.nan_to_num(cost.min(), posinf=0.0))
            return jnp.exp(least - cost), -least, undefined(cost).any()

        def arrival(step: Step) -> Float[Array, " m"]:
            return jax.vmap(objective.arrival_cost, (0, None))(self.successors[group(step)], step)

        def regress(step: Step, values: Float[Array, " m"]) -> Float[Array, " r"]:
            weights = 1 if self.skill_weights is None else self.skill_weights[step]
            return self.smoother[group(step)] @ (weights * values)

        Φ = objective.by_step(lambda step: factors(arrival(step)))
        # Equation (16). If every step is alike, its three products become one r × r matrix.
        if self.shared and objective.stationary and self.skill is None and r < m:
            matrix = (self.smoother[0] * Φ(0)[0]) @ self.at_successors[0]
            back = lambda step, α: matrix @ α
        else:
            back = lambda step, α: regress(step, Φ(step)[0] * (self.at_successors[group(step)] @ α))

        def rescaled(α: Array, log_scale: Array) -> tuple[Array, Array]:
            size = jax.lax.stop_gradient(jnp.abs(α).max())
            size = jnp.where(size > 0, size, 1)
            return α / size, log_scale + jnp.log(size)

        def step_back(later: tuple[Array, Array], step: Array) -> tuple[Any, Any]:
            _, log_factor, invalid = Φ(step)
            now = rescaled(back(step, later[0]), later[1] + log_factor)
            return now, (now, invalid)

        final = jax.vmap(objective.final_cost)(self.successors[group(last)])
        Ψ, log_scale, invalid_end = factors(arrival(last) + final)
        end = rescaled(regress(last, Ψ), log_scale)
        _, (earlier, invalid) = jax.lax.scan(step_back, end, jnp.arange(last), reverse=True)
        α, log_scales = (jnp.concatenate([a, b[None]]) for a, b in zip(earlier, end, strict=True))

        result = _Desirability(self.kernel, self.centers, α, log_scales, self.skill)
        at_start = jax.vmap(result.estimate, (0, None))(self.anchors, 0)
        return result, first_verdict(
            (invalid_end | invalid.any(), Verdict.COST_UNDEFINED),
            (~jnp.isfinite(α).all(), Verdict.DIVERGED),
            (~α[0].any(), Verdict.INFEASIBLE),
            (at_start.min() < -1e-3 * jnp.abs(at_start).max(), Verdict.NEGATIVE_DESIRABILITY),
        )
