"""The energy score of a 4-D Gaussian, by quadrature.

For Z ~ N(m, S), with phi(t) = E exp(-t |Z|^2) = det(I + 2tS)^(-1/2) exp(-t m'(I + 2tS)^(-1) m),

    E|Z| = 1 / (2 sqrt(pi)) * integral over t > 0 of (1 - phi(t)) t^(-3/2) dt.

The determinant and the adjugate of I + xS are polynomials in x, so all nodes of all boxes are two
matrix products. No eigendecomposition is needed: its gradient is singular at equal eigenvalues.
"""

import math

import numpy as np

from probdet.gaussian.arrays import Array, constant, detach, diagonal, in_float64, namespace

# The trapezoid rule on u, with t = exp(2 sinh u).
_U, _STEP = np.linspace(-3.3, 3.3, 32, retstep=True)
_T = np.exp(2 * np.sinh(_U))
_WEIGHTS = _STEP * np.cosh(_U) / np.sqrt(np.pi * _T)
_POWERS = (2 * _T) ** np.arange(1, 5)[:, None]  # x, x^2, x^3, x^4 at x = 2t


def energy_score(mean: Array, covariance: Array, target: Array) -> Array:
    """E|X - y| - E|X - X'| / 2 for independent X, X' ~ N(mean, covariance) and the Euclidean norm.

    Lower is better, and the unit is that of `mean`. The relative error is below 1e-5, singular
    covariances included. Gneiting and Raftery, "Strictly Proper Scoring Rules", JASA 2007.

    Args:
        mean: (..., 4), NumPy or torch. Batch dimensions broadcast.
        covariance: (..., 4, 4), positive semi-definite.
        target: (..., 4), the observed y.

    Returns:
        (...,), computed in float64. Tensors are differentiable and keep single precision.
    """
    xp = namespace(mean, covariance, target)
    centre, matrix, observed = in_float64(mean, covariance, target)
    residual = centre - observed
    if tuple(residual.shape[-1:]) != (4,) or tuple(matrix.shape[-2:]) != (4, 4):
        shapes = f"{tuple(residual.shape)} and {tuple(matrix.shape)}"
        raise ValueError(f"expected (..., 4) boxes and (..., 4, 4) covariances, got {shapes}")

    # The score is homogeneous, so any constant scale gives the same value and gradient.
    size = (detach(residual) ** 2).sum(-1) + diagonal(detach(matrix)).sum(-1)
    scale = xp.sqrt(xp.where(size == 0, 1.0, size))
    score = _unit_score(residual / scale[..., None], matrix / (scale**2)[..., None, None]) * scale
    return score if xp is np or getattr(mean, "dtype", None) == xp.float64 else score.float()


def _unit_score(residual: Array, covariance: Array) -> Array:
    """The score where |r|^2 + tr S = 1, which is what the nodes are placed for."""
    xp = namespace(residual)
    determinant, adjugate = _polynomials(residual, covariance)
    powers = constant(_POWERS, residual)
    excess = determinant @ powers  # det(I + xS) - 1
    log_phi_centred = -0.5 * xp.log1p(excess)
    log_phi = log_phi_centred - adjugate @ (0.5 * powers) / (1 + excess)
    weights = constant(_WEIGHTS, residual)
    # E|X - X'| / 2 = E|N(0, S)| / sqrt(2), so both terms share one determinant.
    return xp.expm1(log_phi_centred) @ (weights / math.sqrt(2)) - xp.expm1(log_phi) @ weights


def _polynomials(r: Array, s: Array) -> tuple[Array, Array]:
    """Coefficients (..., 4) of x..x^4 in det(I + xS), and of 1..x^3 in r' adj(I + xS) r.

    By the Faddeev-LeVerrier recurrence: B_0 = I, e_k = tr(S B_(k-1)) / k, B_k = e_k I - S B_(k-1).
    """
    xp = namespace(r)
    identity = constant(np.eye(4), r)
    outer = r[..., :, None] * r[..., None, :]
    e, q, product = [], [diagonal(outer).sum(-1)], s
    for k in (1, 2, 3):
        e.append(diagonal(product).sum(-1) / k)
        b = e[-1][..., None, None] * identity - product
        q.append((b * outer).sum((-2, -1)))
        product = s @ b
    e.append(diagonal(product).sum(-1) / 4)
    determinant, adjugate = xp.stack(e, -1), xp.stack(q, -1)

    # Singular S has coefficients that are only rounding error, which x^4 = 1e48 would magnify.
    noise = 4e-16 * detach(e[0])[..., None] ** constant(np.arange(4), r)
    determinant = determinant * (determinant > noise * detach(e[0])[..., None])
    return determinant, adjugate * (adjugate > noise * detach(q[0])[..., None])
