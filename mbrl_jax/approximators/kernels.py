"""Kernels k(y, c) for the state-following learner, and their local ideal weights."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from .. import checks
from ..engine.function import Function, as_function, pin_on_host
from .bases import in_units, lengths
from .points import unit_sobol

_State = Float[Array, " n"]


class ExponentialKernel(eqx.Module):
    """exp(y'c / scale²), the chapter's. It is of use only within about twice the scale.

    Args:
        scale: The typical size of the state: one number, or one for each entry.
    """

    scale: Float[Array, "..."]

    def __init__(self, scale: ArrayLike = 1.0):
        self.scale = lengths("scale", scale)

    def __call__(self, y: _State, c: _State) -> Float[Array, ""]:
        return jnp.exp(y @ in_units("scale", c, self.scale**2))


class PolynomialKernel(eqx.Module):
    """(offset + y'c) ** degree. With centres near the state, the default is nearly quadratic.

    Args:
        degree: A whole number.
        offset: Zero or positive.
    """

    offset: Float[Array, ""]
    degree: int = eqx.field(static=True)

    def __init__(self, degree: int = 1, offset: ArrayLike = 0.0):
        self.degree = checks.count("degree", degree)
        offset = checks.signed("offset", checks.scalar("offset", offset), positive=False)
        self.offset = jnp.asarray(offset)

    def __call__(self, y: _State, c: _State) -> Float[Array, ""]:
        return (self.offset + y @ c) ** self.degree


class GaussianKernel(eqx.Module):
    """exp(-|(y - c) / width|² / 2).

    Args:
        width: One number, or one for each entry of the state.
    """

    width: Float[Array, "..."]

    def __init__(self, width: ArrayLike = 1.0):
        self.width = lengths("width", width)

    def __call__(self, y: _State, c: _State) -> Float[Array, ""]:
        return jnp.exp(-0.5 * jnp.sum(in_units("width", y - c, self.width) ** 2))


class LocalFit(NamedTuple):
    """The best match of some kernels to a known function.

    Attributes:
        weights: The ideal weights (46).
        error: The largest error of the match in the ball, as in Theorem 5.
    """

    weights: Float[np.ndarray, " L"]
    error: float


def local_weights(
    value: Callable[..., Any],
    centers: Any,
    x: Any,
    radius: float,
    *,
    kernel: Callable[..., Any] | None = None,
) -> LocalFit:
    """The projection (46) of a function on the kernels at some centres, and its error in a ball.

    Args:
        value: The function, from a state (n,) to a number.
        centers: The centres, (L, n).
        x: The middle of the ball, (n,).
        radius: Its radius. The error is taken at 1,024 points, half of them on its surface.
        kernel: k(y, c); by default `ExponentialKernel()`.
    """
    x, centers = np.atleast_1d(checks.numbers("x", x)), checks.numbers("centers", centers)
    checks.shaped("`centers`", centers.shape, (*centers.shape[:1], x.size), "give one state a row")
    directions = 2 * unit_sobol(len(x), 1_024, 0) - 1
    reach = np.minimum(np.linspace(0, 2, 1_024), 1) * checks.positive("radius", radius)
    ball = x + directions * (reach / np.linalg.norm(directions, axis=1))[:, None]
    with jax.enable_x64(True):
        known, k = pin_on_host((as_function("value", value), kernel_function(kernel)), len(x))
        checks.shaped("`value(x)`", tuple(set(known.output_shape) - {1}), (), "return one number")
        weights = projection(k, known, jnp.asarray(centers))
        miss = jax.vmap(lambda y: _kernels_at(k, y, centers) @ weights - known(y))(ball)
        if not np.isfinite(miss).all():
            raise ValueError(
                "`value` and `kernel` must be finite at the centres and in the ball, but are not. "
                "An exponential kernel overflows far from the origin: give it a larger `scale`."
            )
        return LocalFit(np.asarray(weights), float(jnp.abs(miss).max()))


def kernel_function(kernel: Callable[..., Any] | None) -> Function:
    return as_function("kernel", ExponentialKernel() if kernel is None else kernel, takes="yc")


def projection(
    kernel: Function, value: Callable[[Array], Array], centers: Float[Array, "L n"]
) -> Array:
    """In the norm of the kernel's own space, the nearest function interpolates at the centres."""
    gram = jax.vmap(lambda y: _kernels_at(kernel, y, centers))(centers)
    return jnp.linalg.pinv(gram, 1e-15) @ jax.vmap(lambda c: value(c).squeeze())(centers)


def _kernels_at(kernel: Function, y: Array, centers: Any) -> Float[Array, " L"]:
    return jax.vmap(lambda c: kernel(y, c).squeeze())(centers)
