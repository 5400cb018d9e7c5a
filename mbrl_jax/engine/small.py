"""Linear algebra on matrices so small that a LAPACK call for each would cost more than the sums."""

import jax.numpy as jnp
from jaxtyping import Array, Float


def inverse_and_log_determinant(
    matrix: Float[Array, "k k"],
) -> tuple[Float[Array, "k k"], Float[Array, ""]]:
    """By Gauss-Jordan sweeps. The logarithm is NaN unless the matrix is positive definite."""
    log_determinant = jnp.zeros(())
    for unit in jnp.eye(len(matrix)):
        column = jnp.sum(matrix * unit, 1)
        pivot = jnp.sum(column * unit)
        swept = column - unit
        matrix = matrix - jnp.outer(swept, swept) / pivot - 2 * jnp.diag(unit)
        log_determinant += jnp.log(pivot)
    return -matrix, log_determinant
