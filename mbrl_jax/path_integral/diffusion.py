"""The plant (1): dx = f dt + B (u dt + dξ), with Cov dξ = noise dt."""

from collections.abc import Callable
from typing import Any

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .. import checks
from ..engine.function import as_function
from .fields import Field, State, Time, as_callable, as_vector, as_weight, evaluate, reads


class Actuation(eqx.Module):
    """How input and noise enter the plant. A controller must know this much, even without f."""

    B: Field
    noise: Field
    name: str = eqx.field(static=True)

    def __init__(self, name: str, B: Any, noise: Any):
        self.B = as_function(name, B, takes="xt") if callable(B) else checks.numbers(name, B)
        self.noise = as_weight("noise", noise)
        self.name = name

    def reads(self, letter: str) -> bool:
        return reads(self.B, letter) or reads(self.noise, letter)

    def input_matrix(self, x: State, t: Time) -> Float[Array, "n k"]:
        B = evaluate(self.B, x, t)
        B = B * jnp.eye(len(x)) if B.ndim == 0 else B[:, None] if B.ndim == 1 else B
        reason = "it has a row for each entry of the state and a column for each input"
        checks.shaped(f"`{self.name}`", B.shape, (len(x), max(B.shape[-1], 1)), reason)
        return B

    def input_count(self, state_size: int) -> int:
        shapes = (jax.ShapeDtypeStruct(s, jnp.result_type(float)) for s in ((state_size,), ()))
        return _input_matrix.eval_shape(self, *shapes).shape[1]

    def noise_root(self, x: State, t: Time) -> Float[Array, "k k"]:
        """The Cholesky factor of `noise`."""
        noise, inputs = evaluate(self.noise, x, t), self.input_matrix(x, t).shape[1]
        if noise.size == 1 and (noise.ndim == 0 or inputs == 1):
            return jnp.sqrt(noise.reshape(())) * jnp.eye(inputs)
        checks.shaped("`noise`", noise.shape, (inputs, inputs), "it has a row for each input")
        return jnp.linalg.cholesky(noise)

    def spread(self, x: State, t: Time, dt: float) -> Float[Array, "n k"]:
        """The matrix that turns standard normal numbers into the noise of one step."""
        return self.input_matrix(x, t) @ self.noise_root(x, t) * dt**0.5

    def input(self, x: State, t: Time, dt: float, shift: Float[Array, " k"]) -> Float[Array, " k"]:
        """The input that shifts the noise of a step by so many standard deviations."""
        return self.noise_root(x, t) @ shift / dt**0.5

    @jax.jit
    def at(
        self, x: Float[Array, "m n"], t: Float[Array, " m"]
    ) -> tuple[Float[Array, "m n k"], Float[Array, "m k k"]]:
        """`input_matrix` and `noise_root` at many points."""
        return jax.vmap(self.input_matrix)(x, t), jax.vmap(self.noise_root)(x, t)


_input_matrix = jax.jit(Actuation.input_matrix)


class Diffusion(eqx.Module):
    """A plant dx = f(x, t) dt + B(x, t) (u dt + dξ), with Cov dξ = noise(x, t) dt.

    Args:
        f: The drift `f(x, t)`, (n,), for one state.
        B: The input matrix, (n, k), or a function of (x, t) that gives it. A number stands for
            that multiple of the identity.
        noise: The covariance of the noise per unit time, (k, k), a number, or a function of (x, t).
    """

    f: Callable[..., Array]
    actuation: Actuation

    def __init__(self, f: Callable[..., Any], B: Any, noise: Any):
        self.f = as_callable("f", f)
        self.actuation = Actuation("B", B, noise)

    @property
    def B(self) -> Field:
        return self.actuation.B

    @property
    def noise(self) -> Field:
        return self.actuation.noise

    def reads(self, letter: str) -> bool:
        return reads(self.f, letter) or self.actuation.reads(letter)

    def drift(self, x: State, t: Time) -> State:
        return as_vector("`f(x, t)`", self.f(x, t), len(x), "it is the rate of one state")

    def step(
        self, x: State, t: Time, dt: float, u: Float[Array, " k"], increment: Float[Array, " k"]
    ) -> State:
        """One Euler-Maruyama step with the input held, where `increment` is Δξ."""
        terms = diffrax.MultiTerm(
            diffrax.ODETerm(lambda s, y, _: self.drift(y, t)),
            diffrax.ControlTerm(
                lambda s, y, _: self.actuation.input_matrix(y, t), lambda *_: u * dt + increment
            ),
        )
        # Time is counted from the start of the step, so that its length is exact in float32.
        return diffrax.Euler().step(terms, 0.0, dt, x, None, None, False)[0]


def checked_system(system: Any) -> Diffusion:
    return checks.instance("system", system, Diffusion, "`pi.Diffusion(f, B, noise)`")
