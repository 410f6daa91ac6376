"""The energy score without sampling: the quadrature for any family, and the Gaussian's case.

For a random vector Z with the transform phi(t) = E exp(-t |Z|^2),

    E|Z| = 1 / (2 sqrt(pi)) * integral over t > 0 of (1 - phi(t)) t^(-3/2) dt.

For Z ~ N(m, S), phi(t) = det(I + 2tS)^(-1/2) exp(-t m'(I + 2tS)^(-1) m). The determinant and the
adjugate of I + xS are polynomials in x, so all nodes of all boxes are two matrix products. No
eigendecomposition is needed: its gradient is singular at equal eigenvalues.
"""

import math

import numpy as np

from probdet.distributions.arrays import Array, constant, detach, diagonal, in_float64, namespace

_NODES_BEYOND = 5


def quadrature(spread: float, low: float, high: float, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return nodes t and weights whose sum over 1 - phi(t) is E|Z|, where that is about 1.

    It is the trapezoid rule on u from `low` to `high`, with t = exp(spread sinh u). Each end's
    weight includes the nodes beyond it, where 1 - phi is proportional to t below, and is 1 above.
    """
    step = (high - low) / (count - 1)
    u = low + step * np.arange(-_NODES_BEYOND, count + _NODES_BEYOND)
    nodes = np.exp(spread * np.sinh(u))
    weights = step * spread * np.cosh(u) / np.sqrt(4 * np.pi * nodes)
    below, kept, above = np.split(np.arange(len(u)), [_NODES_BEYOND, -_NODES_BEYOND])
    weights[kept[0]] += weights[below] @ nodes[below] / nodes[kept[0]]
    weights[kept[-1]] += weights[above].sum()
    return nodes[kept], weights[kept]


_NODES, _WEIGHTS = quadrature(2, -3.3, 3.3, 32)
_ORDERS = np.arange(1, 5)
_POWERS = (2 * _NODES) ** _ORDERS[:, None]  # x, x^2, x^3, x^4 at x = 2t
_NOISE = 4e-16 * np.stack([_ORDERS, np.ones(4)])

# On flattened matrices, P -> tr(P) I / k - P for k = 1, 2, 3.
_IDENTITY = np.eye(4).ravel()
_STEPS = np.outer(_IDENTITY, _IDENTITY) / _ORDERS[:3, None, None] - np.eye(16)


def energy_score(mean: Array, covariance: Array, target: Array) -> Array:
    """Return E|X - y| - E|X - X'| / 2 for independent X, X' ~ N(mean, covariance).

    The norm is Euclidean, the unit is that of `mean`, and lower is better. The relative error is
    below 1e-5, singular covariances included. See Gneiting and Raftery, "Strictly Proper Scoring
    Rules, Prediction, and Estimation", JASA 2007.

    Args:
        mean: (..., 4), NumPy or torch. Batch dimensions broadcast.
        covariance: (..., 4, 4), positive semi-definite.
        target: (..., 4), the observed y.

    Returns:
        (...,), computed in float64. Tensors are differentiable and keep single precision.

    Example:
        >>> energy_score([3.0, 4, 0, 0], np.zeros((4, 4)), np.zeros(4)).round(4).item()
        5.0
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
    residual, matrix = residual / scale[..., None], matrix / (scale**2)[..., None, None]
    score = _unit_score(residual.reshape(-1, 4), matrix.reshape(-1, 4, 4))
    score = score.reshape(scale.shape) * scale
    return score if xp is np or getattr(mean, "dtype", None) == xp.float64 else score.float()


def _unit_score(residual: Array, covariance: Array) -> Array:
    """Return the score where |r|^2 + tr S = 1, which is what the nodes are placed for."""
    xp = namespace(residual)
    determinant, adjugate = _polynomials(residual, covariance)
    excess = determinant @ constant(_POWERS / _ORDERS[:, None], residual)  # det(I + xS) - 1
    log_phi_centred = -0.5 * xp.log1p(excess)
    log_phi = log_phi_centred - adjugate @ constant(_POWERS / 2, residual) / (1 + excess)
    # E|X - X'| / 2 = E|N(0, S)| / sqrt(2), so both terms share one determinant.
    complement = xp.expm1(log_phi_centred) / math.sqrt(2) - xp.expm1(log_phi)
    return complement @ constant(_WEIGHTS, complement)


def _polynomials(r: Array, s: Array) -> tuple[Array, Array]:
    """Return the coefficients of det(I + xS) and of r' adj(I + xS) r, (N, 4) each.

    For k = 1..4, the first holds k times that of x^k, and the second that of x^(k-1).

    By the Faddeev-LeVerrier recurrence, B_0 = I and B_k = tr(S B_(k-1)) I / k - S B_(k-1), they are
    tr(S B_(k-1)) and r' B_(k-1) r. Few large operations matter here: a GPU waits on each.
    """
    xp, flat = namespace(r), s.reshape(-1, 16)
    steps = constant(_STEPS, r)
    b = [xp.broadcast_to(constant(_IDENTITY, r), flat.shape), flat @ steps[0]]
    for step in steps[1:]:
        b.append((s @ b[-1].reshape(s.shape)).reshape(flat.shape) @ step)
    outer = (r[:, :, None] * r[:, None, :]).reshape(flat.shape)
    terms = xp.stack([flat, outer], 1) @ xp.stack(b, 1).mT

    # Singular S has coefficients that are only rounding error, which x^4 = 1e48 would magnify.
    first = detach(terms)[:, :, :1]
    noise = first * first[:, :1] ** constant(_ORDERS - 1, r) * constant(_NOISE, r)
    terms = terms * (terms > noise)
    return terms[:, 0], terms[:, 1]
