"""What the normalised regressors ω / √ρ say of a run: is learning excited, and how fast is it?"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ..adp.bellman import Table, simulate_experience, tabulate
from ..adp.law import Weights
from ..engine.context import exact_products
from ..simulation.closed_loop import split
from ..simulation.run import Run


class Spectra(NamedTuple):
    """At each snapshot of a run."""

    gamma: Float[Array, "K 2"]  # The least and the greatest eigenvalue of Γ.
    excitation: Float[Array, " K"]  # c in (35).
    singular_values: Float[Array, "K L"]  # Of the regressors, with each feature at unit size.


@jax.jit
def spectra(run: Run) -> Spectra:
    def measure(gamma: Array, own: Array, rows: Array) -> Spectra:
        size = len(gamma)
        root = jnp.linalg.qr(jnp.pad(rows, ((0, size), (0, 0))), mode="r")
        lengths = jnp.linalg.norm(root, axis=0)
        scaled = root / jnp.where(lengths > 0, lengths, 1.0)
        plain, balanced = jnp.linalg.svd(jnp.stack([root, scaled]), compute_uv=False)
        bounds = jnp.linalg.eigvalsh(gamma)[np.array([0, -1])]
        return Spectra(bounds, plain[-1] ** 2 / max(len(rows), 1), balanced)

    return _at_snapshots(measure, run)


@jax.jit
def step_to_rest(run: Run) -> Float[Array, " L"]:
    """From the final critic to where the points' term in (30) vanishes, with the actor held."""
    learner, rule = run.learner, run.learner.extrapolation
    assert rule is not None
    e, weights = state_at(run, run._snapshots.y[-1])
    with exact_products():
        fixed = rule.rows(run.problem, learner.approximator)
        table = rule.table(fixed, run.problem, learner.approximator, learner.age, e)
        rows, errors = _normalised(run, table, weights, on_trajectory=False)
        lengths = jnp.linalg.norm(rows, axis=0) + 1e-300
        return -jnp.linalg.lstsq(rows / lengths, errors, rcond=1e-6)[0] / lengths


def critic_rate(run: Run) -> Float[Array, ""]:
    """The fastest rate in the critic's law (30) over the run, by power iteration."""
    gains = run.learner.gains

    def measure(gamma: Array, own: Array, rows: Array) -> Array:
        def multiply(v: Array, _: None) -> tuple[Array, Array]:
            others = (rows @ v) @ rows / max(len(rows), 1)
            v = gamma @ (gains.eta_c1 * (own @ v) * own + gains.eta_c2 * others)
            length = jnp.linalg.norm(v)
            return v / jnp.where(length > 0, length, 1.0), length

        return jax.lax.scan(multiply, jnp.cos(np.arange(len(gamma)) + 1.0), length=12)[1][-1]

    return _at_snapshots(measure, run).max()


@jax.jit
def trajectory_information(run: Run) -> Float[Array, ""]:
    """The least eigenvalue of η_c1 ∫ √Γ ωω' √Γ / ρ dt: how many e-folds of error it could undo."""
    snapshots = run._snapshots
    gammas = jax.vmap(lambda y: state_at(run, y)[1].gamma)(snapshots.y)
    sizes, axes = jnp.linalg.eigh(gammas)
    roots = (axes * jnp.sqrt(jnp.maximum(sizes, 0))[:, None]) @ axes.mT

    def row(saved: tuple[Array, ...]) -> Array:
        t, e, critic, actor = saved
        i = jnp.maximum(jnp.sum(snapshots.time <= t) - 1, 0)
        return roots[i] @ _own_regressor(run, e, Weights(critic, actor, gammas[i]))

    with exact_products():
        rows = jax.lax.map(row, (run.t, run.problem.deviation(run.x), run.critic, run.actor))
        spans = jnp.diff(run.t, prepend=run.t[0])
        return run.learner.gains.eta_c1 * jnp.linalg.eigvalsh((rows.T * spans) @ rows)[0]


def state_at(run: Run, y: Float[Any, " S"]) -> tuple[Any, Weights]:
    """The deviation and the weights in one snapshot."""
    e, _, weights = split(y, run.x.shape[-1], run.critic.shape[-1], run.learner)
    return e, weights


def _at_snapshots(measure: Callable[[Array, Array, Array], Any], run: Run) -> Any:
    """`measure` of Γ, the regressor at the state (L,), and those at the points (N, L)."""
    problem, learner, rule = run.problem, run.learner, run.learner.extrapolation
    started = learner.age - run.status.time

    def at(snapshot: Any) -> Any:
        e, weights = state_at(run, snapshot.y)
        rows = jnp.zeros((0, len(weights.critic)))
        if rule is not None:
            table = rule.table(fixed, problem, learner.approximator, started + snapshot.time, e)
            rows = _normalised(run, table, weights, on_trajectory=False)[0]
        return measure(weights.gamma, _own_regressor(run, e, weights), rows)

    with exact_products():
        fixed = None if rule is None else rule.rows(problem, learner.approximator)
        return jax.lax.map(at, run._snapshots)


def _own_regressor(run: Run, e: Float[Array, " n"], weights: Weights) -> Float[Array, " L"]:
    table = tabulate(run.problem, run.learner.approximator, e[None], e)
    return _normalised(run, table, weights, on_trajectory=True)[0][0]


def _normalised(
    run: Run, table: Table, weights: Weights, *, on_trajectory: bool
) -> tuple[Float[Array, "N L"], Float[Array, " N"]]:
    """ω / √ρ and δ / √ρ."""
    R_inverse, learner = run.problem.inverse_input_weight(run.x.shape[-1]), run.learner
    experience = simulate_experience(table, R_inverse, weights.critic, weights.actor)
    rho = learner.law.rho(learner.gains.nu, weights.gamma, experience, on_trajectory=on_trajectory)
    return experience.omega / jnp.sqrt(rho)[:, None], experience.error / jnp.sqrt(rho)
