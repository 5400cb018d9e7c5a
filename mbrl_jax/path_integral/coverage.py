"""Where the data are."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .fields import State
from .kernels import some_of

_ANCHORS, _CANDIDATES = 64, 512
_SLACK = 1.6


class Coverage(eqx.Module):
    """The part of the data's bounding box that is near an anchor.

    The anchors are spread over the data, so holes and curved shapes are seen.
    """

    lower: Float[Array, " n"]
    upper: Float[Array, " n"]
    anchors: Float[Array, "A n"]
    whitening: Float[Array, "n n"]
    squared_radius: Float[Array, ""]

    def __call__(self, x: State) -> Bool[Array, ""]:
        distances = jnp.sum(((x - self.anchors) @ self.whitening) ** 2, 1)
        in_box = jnp.all((self.lower <= x) & (x <= self.upper))
        return in_box & (distances.min() <= self.squared_radius)


def whitening(x: Float[np.ndarray, "m n"]) -> Float[np.ndarray, "n n"]:
    """A matrix W such that x @ W has unit covariance."""
    if len(x) <= x.shape[1] + 1:
        raise ValueError(
            f"`data` has too few samples: {len(x)}, for a state of length {x.shape[1]}. Thousands "
            "are usual. Check too that each transition is a row, not a column."
        )
    deviation = x.std(0)
    if (fixed := np.ptp(x, axis=0) == 0).any():
        raise ValueError(
            f"x[{fixed.argmax()}] is the same in every transition, so `data` says nothing of other "
            "values. Start the steps from states that differ in every entry."
        )
    variances, axes = np.linalg.eigh(np.atleast_2d(np.corrcoef(x.T)))
    if variances[0] < 1e-10:
        raise ValueError(
            "The states in `data` lie in a plane: there are too few distinct ones, or one entry "
            "is a combination of the others. Start the steps from states that fill a volume."
        )
    return (axes / np.sqrt(variances)) @ axes.T / deviation[:, None]


def coverage(x: Float[np.ndarray, "m n"]) -> Coverage:
    from scipy.spatial.distance import cdist  # Slow to import.

    W, candidates = whitening(x), some_of(x, _CANDIDATES // (1 + (x.shape[1] == 1)))
    z = (candidates - candidates[0]) @ W
    distances = cdist(z, z, "sqeuclidean")
    nearest, chosen = np.full(len(candidates), np.inf), []
    for _ in range(max(1, min(_ANCHORS, len(candidates) // 8))):
        chosen.append(nearest.argmax())
        nearest = np.minimum(nearest, distances[chosen[-1]])
    # A uniform sample falls short of the faces of its box by about this much.
    margin = np.ptp(x, axis=0) * min(10 / len(x), 0.1)
    anchors = candidates[np.resize(chosen, _ANCHORS)]
    arrays = x.min(0) - margin, x.max(0) + margin, anchors, W, _SLACK**2 * nearest.max()
    return Coverage(*jax.device_put(arrays))
