"""A cost at the nodes of a grid, with each jump placed between them."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from ..fields import State
from .lattice import Lattice
from .method import undefined

# Stands for infinity, in units of λ. Its square is finite in float32.
FORBIDDEN = 1e15


def node_costs(
    cost: Callable[[State], Array], lattice: Lattice, axes: list[int]
) -> tuple[Float[Array, "*shape"], Bool[Array, "*shape"]]:
    """The cost, and where it is undefined.

    Beside a jump along `axes`, exp(-cost) is averaged over a tent around the node. Read at the
    nodes alone, a wall would move by up to half a cell. The average suits only an axis whose noise
    spans a cell; along any other it would let paths into the wall.
    """
    raw, nodes = jnp.vectorize(cost, signature="(n)->()"), lattice.nodes
    bounded = lambda values: jnp.where(undefined(values), FORBIDDEN, jnp.minimum(values, FORBIDDEN))
    at_nodes = raw(nodes)
    plain = bounded(at_nodes)

    def average() -> Float[Array, "*shape"]:
        averaged = plain
        halvings = 12 if plain.ndim == 1 else 5
        for axis in axes:
            step = lattice.cells[:, axis]
            along = lambda θ, step=step: bounded(raw(nodes + θ[..., None] * step))
            θ, near, far, jumps = _find_jumps(along, plain, axis, halvings)
            ahead = jumps * (1 - θ) ** 2 / 2
            behind, near = jnp.roll(jumps * θ**2 / 2, 1, axis), jnp.roll(near, 1, axis)
            shares, costs = jnp.stack([1 - ahead - behind, ahead, behind]), [averaged, far, near]
            costs = jnp.where(shares > 0, jnp.stack(costs), FORBIDDEN)
            least = jax.lax.stop_gradient(costs.min(0))
            averaged = least - jnp.log(jnp.sum(shares * jnp.exp(least - costs), 0))
        return averaged

    # A wall that stands for an instant leaves most steps with nothing to search.
    return jax.lax.cond(plain.max() > plain.min(), average, lambda: plain), undefined(at_nodes)


def _find_jumps(
    along: Callable[[Array], Array], costs: Float[Array, "*shape"], axis: int, halvings: int
) -> tuple[Array, Array, Array, Array]:
    """Bisects from each node to the next: the fraction θ, the costs around it, and if they jump."""
    following = jnp.roll(costs, -1, axis)

    def halve(bracket: tuple[Array, ...], width: Array) -> tuple[tuple[Array, ...], None]:
        θ, near, far = bracket
        middle = along(θ + width)
        beyond = jnp.abs(far - middle) > jnp.abs(middle - near)
        bracket = (
            θ + beyond * width,
            jnp.where(beyond, middle, near),
            jnp.where(beyond, far, middle),
        )
        return bracket, None

    widths = 0.5 ** jnp.arange(1, halvings + 1)
    (θ, near, far), _ = jax.lax.scan(halve, (jnp.zeros_like(costs), costs, following), widths)
    is_last = jax.lax.broadcasted_iota(int, costs.shape, axis) == costs.shape[axis] - 1
    change = jnp.maximum(jnp.abs(following - costs), jnp.abs(near - costs))
    return θ + widths[-1] / 2, near, far, (jnp.abs(far - near) > change / 2) & ~is_last
