"""Where the Bellman error is evaluated away from the trajectory: section 3.3."""

import abc

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from ..approximators.approximator import AbstractApproximator
from ..systems.problem import Problem
from .bellman import Table, tabulate


class AbstractExtrapolation(eqx.Module):
    """A rule for the points, split into work done once a solve and work done at every step."""

    @property
    @abc.abstractmethod
    def size(self) -> int:
        """N, the number of points in use at one time."""

    @abc.abstractmethod
    def extent(self, problem: Problem) -> Float[Array, ""]:
        """The largest deviation that is known to lie in the region of interest."""

    @abc.abstractmethod
    def rows(self, problem: Problem, approximator: AbstractApproximator) -> PyTree:
        """Whatever can be computed before the solve, with one row a point."""

    @abc.abstractmethod
    def table(
        self,
        rows: PyTree,
        problem: Problem,
        approximator: AbstractApproximator,
        t: Float[Array, ""],
        x: Float[Array, " n"],
    ) -> Table:
        """The table for some of those rows, at the time `t` and with the plant at `x`."""


class FixedPoints(AbstractExtrapolation):
    """Points that never move, so that their whole table is computed before the solve."""

    points: Float[Array, "N n"]

    @property
    def size(self) -> int:
        return self.points.shape[-2]

    def extent(self, problem: Problem) -> Float[Array, ""]:
        return jnp.abs(problem.deviation(self.points)).max()

    def rows(self, problem: Problem, approximator: AbstractApproximator) -> Table:
        points = problem.deviation(self.points)
        return tabulate(problem, approximator, points, jnp.zeros(points.shape[1]))

    def table(
        self,
        rows: Table,
        problem: Problem,
        approximator: AbstractApproximator,
        t: Float[Array, ""],
        x: Float[Array, " n"],
    ) -> Table:
        return rows
