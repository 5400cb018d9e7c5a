"""The quantities of Theorem 4, for ideal weights W that fit the value exactly on a known model."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ..adp.bellman import tabulate
from ..adp.learner import settings_of
from ..engine.context import exact_products
from ..simulation.run import Run
from .excitation import state_at


@jax.jit
def lyapunov(run: Run, ideal: Float[Array, " L"]) -> Float[Array, " K"]:
    """V_L in (44), at each snapshot."""

    def at(y: Array) -> Array:
        e, (critic, actor, gamma) = state_at(run, y)
        value = ideal @ run.learner.approximator.features(e, e)
        critic_term = (ideal - critic) @ jnp.linalg.solve(gamma, ideal - critic)
        return value + (critic_term + jnp.sum((ideal - actor) ** 2)) / 2

    with exact_products():
        return jax.lax.map(at, run._snapshots.y)


def margins(
    run: Run, ideal: np.ndarray, region: Float[np.ndarray, "N n"], gamma: float, excitation: float
) -> Float[np.ndarray, " 3"]:
    """Left less right in the conditions (42) on the actor, the critic and Q.

    `gamma` and `excitation` are the lower bounds on Γ and c, and `region` is where the suprema
    are taken. With ε = 0 and no identifier, ϑ1, ϑ2 and ϑ3 vanish, and so does the condition on K.
    """
    gains, points = run.learner.gains, settings_of(run.learner).get("points")
    norms, costs = map(np.asarray, _norms_and_costs(run, region))
    reach = gains.eta_c1 * norms.max()
    if points is not None:
        reach += gains.eta_c2 * np.mean(_norms_and_costs(run, run.problem.deviation(points))[0])
    coupling = np.linalg.norm(ideal) * np.asarray(reach) / (8 * np.sqrt(gains.nu * max(gamma, 0)))

    zeta = np.geomspace(1e-6, 1e6, 241)  # ζ2 is free, so take the one that suits both best.
    left = np.array([(gains.eta_a1 + 2 * gains.eta_a2) / 6, gains.eta_c2 / 3])
    actor = coupling * (2 * zeta + 1) / (2 * zeta)
    critic = (zeta * coupling + np.asarray(gains.eta_a1)) / (2 * excitation)
    right = np.stack([actor, critic], 1)
    least_Q = np.min(costs / np.sum(region**2, 1))
    return np.append(left - right[(left / right).min(1).argmax()], least_Q / 2)


@jax.jit
def _norms_and_costs(run: Run, e: Float[Array, "N n"]) -> tuple[Array, Array]:
    """‖G_σ‖ and Q at each point."""
    with exact_products():
        table = tabulate(run.problem, run.learner.approximator, e, e[0])
        reach = jnp.stack(table.reach, 1)
        root = jnp.linalg.cholesky(run.problem.inverse_input_weight(e.shape[1]))
        return jnp.linalg.eigvalsh(root.T @ reach @ reach.mT @ root)[:, -1], table.state_cost
