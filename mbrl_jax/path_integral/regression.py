"""Regression by a linear part and a Gaussian kernel, with every setting chosen by the evidence.

It runs on the host in float64. Inputs lie in [-1, 1], and each output has its own amplitude and
noise, so the result does not depend on units.
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from .kernels import pivoted_cholesky, some_of

_Inputs = Float[np.ndarray, "m p"]
_Outputs = Float[np.ndarray, "m n"]

# A kernel part must raise the log evidence by this much, and a linear term must be this many
# standard errors from zero. Noise in a drift that is truly zero would add up over the horizon.
_LEAST_GAIN, _LEAST_SIGNIFICANCE = 4.0, 3.3
_NEGLIGIBLE = 1e-7  # Of the squared error that the linear part leaves.
_SEARCH_ROWS, _BLOCK = 32_768, 4_096


class Fit(NamedTuple):
    """y = [1, z] @ linear + exp(-|(z - centers) / lengths|² / 2) @ coefficients."""

    linear: Float[np.ndarray, "p+1 n"]
    centers: Float[np.ndarray, "r p"]
    lengths: Float[np.ndarray, " p"]
    coefficients: Float[np.ndarray, "r n"]
    squared_error: Float[np.ndarray, " n"]
    freedom: Float[np.ndarray, " n"]
    evidence: float


class _Rows(NamedTuple):
    z: _Inputs
    y: _Outputs
    counts: Float[np.ndarray, " m"]


def _gaussians(z: _Inputs, centers: _Inputs, lengths: np.ndarray) -> Float[np.ndarray, "m r"]:
    z, centers = z / lengths, centers / lengths
    exponents = z @ centers.T
    exponents -= (centers**2).sum(1) / 2
    exponents -= (z**2).sum(1, keepdims=True) / 2
    np.maximum(exponents, -80, out=exponents)  # Subnormal numbers are slow.
    return np.exp(exponents, out=exponents)


def merged(z: _Inputs, y: _Outputs) -> _Rows:
    """Averages the rows in each small cell. The noise of an antithetic pair cancels here."""
    cells = np.floor(z * (256)).astype(np.int64)
    codes = cells @ np.random.default_rng(0).integers(2**62, size=z.shape[1])
    _, group, counts = np.unique(codes, return_inverse=True, return_counts=True)
    means = lambda a: np.stack([np.bincount(group, column) / counts for column in a.T], 1)
    return _Rows(means(z), means(y), counts.astype(float))


def regress(rows: _Rows, resolution: Float[np.ndarray, " n"], epsilon: float) -> Fit:
    """Errors below `resolution` are rounding. `epsilon` is that of the type that will evaluate."""
    linear = _linear_fit(rows, resolution)
    floor = resolution**2 * rows.counts.sum()
    if (linear.squared_error <= floor).all():
        return linear
    picked = some_of(np.arange(len(rows.z)), _SEARCH_ROWS)
    subset = _Rows(*(a[picked] for a in rows))
    start = linear if len(picked) == len(rows.z) else _linear_fit(subset, resolution)
    fit_at = lambda lengths: _kernel_fit(subset, start, lengths, resolution, epsilon)
    enough = np.maximum(floor, _NEGLIGIBLE * start.squared_error)
    search = lambda lengths: _search(fit_at, lengths, _most_centers(subset), enough)

    best = search(np.ones(rows.z.shape[1]))
    for _ in range(2 if len(best.lengths) > 1 and best.coefficients.any() else 0):
        stretched = search(_relative_lengths(best, subset.z))
        if stretched.evidence <= best.evidence:
            break
        best = stretched
    if start is not linear:  # All the rows may show finer detail than the subset did.
        lengths = (best.lengths, best.lengths / 2)
        fits = [_kernel_fit(rows, linear, x, resolution, epsilon) for x in lengths]
        best = max(fits, key=lambda fit: fit.evidence)
    return best if best.coefficients.any() else linear


def _search(
    fit_at: Any, lengths: Float[np.ndarray, " p"], most_centers: int, enough: np.ndarray
) -> Fit:
    """Halves the lengths until the evidence falls, the error is negligible, or centres run out."""
    best, lengths = fit_at(2 * lengths), lengths
    for _ in range(7):
        if (best.squared_error <= enough).all():
            break
        fit = fit_at(lengths)
        if fit.evidence < best.evidence and best.coefficients.any():
            break
        best, lengths = max(best, fit, key=lambda fit: fit.evidence), lengths / 2
        if len(fit.centers) == most_centers and not (best is fit and fit.coefficients.any()):
            break
    return best


def _relative_lengths(fit: Fit, z: _Inputs) -> Float[np.ndarray, " p"]:
    """Long in the directions along which the slopes of the fit hardly change."""
    z, step = 0.9 * some_of(z, 256), 0.1 * np.eye(z.shape[1])
    f = lambda z: _gaussians(z, fit.centers, fit.lengths) @ fit.coefficients
    bends = np.stack([(f(z + h) - f(z - h)).std(0) for h in step])
    bends = (bends / np.maximum(bends.max(0), 1e-300)).max(1)
    return 1 / np.maximum(np.sqrt(bends), 0.01)


def _most_centers(rows: _Rows) -> int:
    return max(1, min(len(rows.z) // 2 - rows.z.shape[1], 128 if rows.z.shape[1] == 1 else 384))


def _affine(z: _Inputs) -> Float[np.ndarray, "m p+1"]:
    return np.column_stack([np.ones(len(z)), z])


def _linear_fit(rows: _Rows, resolution: Float[np.ndarray, " n"]) -> Fit:
    """Least squares, dropping the least significant term until all that remain are significant."""
    root = np.sqrt(rows.counts)[:, None]
    features, y = _affine(rows.z) * root, rows.y * root
    matrix, moments = features.T @ features, features.T @ y
    (m, p), n = rows.z.shape, y.shape[1]
    squared_error = ((y - features @ np.linalg.solve(matrix, moments)) ** 2).sum(0)
    variance = np.maximum(squared_error / (m - p - 1), resolution**2)
    linear = np.zeros((p + 1, n))
    for j in range(n):
        kept = np.arange(p + 1)
        while len(kept):
            inverse = np.linalg.inv(matrix[np.ix_(kept, kept)])
            terms = inverse @ moments[kept, j]
            significance = np.abs(terms) / np.sqrt(variance[j] * inverse.diagonal())
            if significance.min() >= _LEAST_SIGNIFICANCE:
                linear[kept, j] = terms
                break
            kept = np.delete(kept, significance.argmin())
    none = np.zeros((0, p)), np.ones(p), np.zeros((0, n))
    return Fit(linear, *none, squared_error, np.full(n, p + 1.0), 0.0)


def _kernel_fit(
    rows: _Rows,
    linear: Fit,
    lengths: Float[np.ndarray, " p"],
    resolution: Float[np.ndarray, " n"],
    epsilon: float,
) -> Fit:
    """Adds a kernel part to each output that gains by it. `evidence` is the gain over `linear`."""
    (m, p), rank = rows.z.shape, _most_centers(rows)
    candidates = some_of(rows.z, int(min(2 * rank, 32 * np.prod(1 + 1 / lengths))))
    gram = _gaussians(candidates, candidates, lengths)
    chosen, factor = pivoted_cholesky(gram, rank, max(10 * epsilon, 1e-11))
    centers = candidates[chosen]
    whiten = np.linalg.inv(factor.T)

    # The moments of [1, z, features, what the linear fit leaves], a block of rows at a time.
    moments: Any = 0.0
    for start in range(0, m, _BLOCK):
        z, y, counts = (a[start : start + _BLOCK] for a in rows)
        affine = _affine(z)
        block = [affine, _gaussians(z, centers, lengths) @ whiten, y - affine @ linear.linear]
        block = np.hstack(block) * np.sqrt(counts)[:, None]
        moments = moments + block.T @ block
    # The linear part has a flat prior, so it is projected out.
    onto_affine = np.linalg.solve(moments[: p + 1, : p + 1], moments[: p + 1, p + 1 :])
    moments, r = moments[p + 1 :, p + 1 :] - moments[p + 1 :, : p + 1] @ onto_affine, len(centers)
    energies, modes = np.linalg.eigh(moments[:r, :r])
    energies, loads = np.maximum(energies, 0), modes.T @ moments[:r, r:]

    # The smallest ridge keeps the coefficients small enough for the working precision.
    ridges = rows.counts.sum() * np.geomspace(1, max(epsilon / 10, 1e-14), 57)[:, None]
    floor = np.maximum(resolution**2 * rows.counts.sum(), 1e-13 * linear.squared_error)
    before = np.maximum(linear.squared_error, floor)
    errors = np.maximum(before - (1 / (energies + ridges)) @ loads**2, floor)
    gains = (m - p - 1) * np.log(before / errors) - np.log1p(energies / ridges).sum(1)[:, None]
    choice, gain = gains.argmax(0), gains.max(0) / 2
    used, ridge = gain > _LEAST_GAIN, ridges[choice, 0]

    weights = modes @ (loads / (energies[:, None] + ridge)) * used
    correction = (onto_affine[:, r:] - onto_affine[:, :r] @ weights) * used
    return Fit(
        linear.linear + correction,
        centers,
        lengths,
        whiten @ weights,
        np.where(used, errors[choice, np.arange(len(choice))], linear.squared_error),
        linear.freedom + used * (energies[:, None] / (energies[:, None] + ridge)).sum(0),
        float(np.where(used, gain, gain / 100).sum()),
    )
