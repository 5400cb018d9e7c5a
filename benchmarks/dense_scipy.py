"""The basic kernel estimator (14)-(17) as one would write it in SciPy.

It has the settings that make it usable: a length of two standard deviations of a step, a ridge of
1e-6, and successors clamped to the range of the starts.
"""

import numpy as np
from scipy.linalg import cho_factor, cho_solve
from scipy.spatial.distance import cdist


def desirability(x, x_next, dt, factors, final):
    """Ψ(·, 0) as a function. `factors` holds each step's Φ at `x_next`, and `final` is Ψ there."""

    def kernel(a):
        exponents = cdist(a, x, "sqeuclidean")
        exponents *= -1 / (8 * dt)
        # Subnormal numbers would slow every product several times over.
        np.maximum(exponents, -50, out=exponents)
        return np.exp(exponents, out=exponents)

    gram, landed = kernel(x), kernel(x_next.clip(x.min(0), x.max(0)))
    gram[np.diag_indices_from(gram)] += 1e-6 * len(x)
    factor = cho_factor(gram.T, overwrite_a=True, check_finite=False)
    alpha = cho_solve(factor, factors[-1] * final, check_finite=False)
    for phi in factors[-2::-1]:
        alpha = cho_solve(factor, phi * (landed @ alpha), check_finite=False)
    return lambda states: kernel(states) @ alpha
