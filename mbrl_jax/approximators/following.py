"""Kernels whose centres follow the state: sections 4.1 and 4.2."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .. import checks
from ..engine.function import Function
from .approximator import AbstractApproximator


class Following(AbstractApproximator):
    """σ_j(y) = k(y, c_j(x)) - k(0, c_j(x)), equation (47).

    With `through_centers` the centres are c(y), so they are differentiated too.
    """

    kernel: Function
    centers: Function
    base_value: Function | None
    through_centers: bool = eqx.field(static=True)

    def features(self, y: Float[Array, " n"], x: Float[Array, " n"]) -> Float[Array, " L"]:
        at = lambda center: self._kernel(y, center) - self._kernel(jnp.zeros_like(y), center)
        return jax.vmap(at)(self._centers(y if self.through_centers else x))

    def gradient(self, y: Float[Array, " n"], x: Float[Array, " n"]) -> Float[Array, "L n"]:
        if self.through_centers:
            return super().gradient(y, x)
        return jax.vmap(jax.grad(self._kernel), (None, 0))(y, self._centers(x))

    def base(self, y: Float[Array, " n"]) -> Float[Array, ""] | None:
        return None if self.base_value is None else _number("`base(x)`", self.base_value(y))

    def _kernel(self, y: Array, center: Array) -> Float[Array, ""]:
        return _number("`kernel(y, c)`", self.kernel(y, center))

    def _centers(self, x: Array) -> Float[Array, "L n"]:
        return rows_of_states("`centers(x)`", self.centers(x), len(x))


def rows_of_states(name: str, rows: Array, n: int) -> Float[Array, "N n"]:
    count = max(rows.shape[0], 1) if rows.ndim > 1 else 1
    checks.shaped(name, rows.shape, (count, n), "return one state a row")
    return rows


def _number(name: str, value: Array) -> Float[Array, ""]:
    checks.shaped(name, value.squeeze().shape, (), "return one number")
    return value.squeeze()
