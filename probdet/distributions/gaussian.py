"""Gaussian boxes: the family that the detectors' heads predict.

The functions work on Cholesky factors L, with S = L L', and those that training needs take torch
tensors too. Residuals are (..., 4) and factors (..., 4, 4). Logarithms are natural.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Self

import numpy as np

from probdet.distributions.arrays import Array, diagonal, namespace, row_blocks
from probdet.distributions.base import BoxDistribution, check_level
from probdet.distributions.energy import energy_score
from probdet.distributions.normal import normal_cdf, normal_quantile

# The Mahalanobis radii that hold `REGION_LEVELS` of a Gaussian: roots of chi-square(4) quantiles.
GAUSSIAN_RADII = (1.8321282651695874, 2.7891648104288955, 3.0802157451680476)

_LOG_NORMALISER = 2 * math.log(2 * math.pi)
_SINGULAR_PIVOT = 1e-12
_MAX_CORRELATION = 0.999  # of a corner's x and y; beyond it the grid would need too many nodes
_FAR = 1e6  # a radius beyond all others
_ELLIPSE_POINTS = 24
_ROWS_PER_BLOCK = 256


@dataclass(frozen=True, eq=False)
class Gaussian(BoxDistribution):
    """A Gaussian around each box. Its regions are ellipsoids.

    Attributes:
        covariance: (N, 4, 4) over the corners, in square pixels. It may be singular.
        radii: if given, they replace a Gaussian's own in regions and intervals, and nowhere else.

    Example:
        >>> distribution = Gaussian(np.zeros((1, 4)), np.eye(4)[None])
        >>> distribution.energy_score(np.zeros((1, 4))).round(4)
        array([0.5506])
    """

    covariance: np.ndarray

    @classmethod
    def from_columns(
        cls,
        box: np.ndarray,
        covariance: np.ndarray,
        columns: Mapping[str, np.ndarray],
        radii: Sequence[float] | None,
    ) -> Self:
        return cls(box, covariance, radii=None if radii is None else tuple(radii))

    @property
    def calibrated(self) -> bool:
        return self.radii is not None

    @cached_property
    def _factor(self) -> np.ndarray:
        return cholesky(self.covariance)

    def sample(self, n: int, seed: int | None = None) -> np.ndarray:
        noise = np.random.default_rng(seed).standard_normal((n, len(self), 4))
        return self.box + np.einsum("nij,snj->sni", square_root(self.covariance), noise)

    def log_prob(self, boxes: np.ndarray) -> np.ndarray:
        return -negative_log_likelihood(boxes - self.box, self._factor)

    def energy_score(self, boxes: np.ndarray) -> np.ndarray:
        return energy_score(self.box, self.covariance, boxes)

    def entropy(self) -> np.ndarray:
        return entropy(self._factor)

    def second_moments(self) -> np.ndarray:
        return self.covariance

    def edge_cdf(self, boxes: np.ndarray) -> np.ndarray:
        sigma = edge_sigma(self.covariance)
        return normal_cdf((boxes - self.box) / np.where(sigma > 0, sigma, np.nan))

    def edge_quantile(self, probability: float | np.ndarray) -> np.ndarray:
        return self.box + normal_quantile(probability) * edge_sigma(self.covariance)

    def corner_cdf(self, row: int, corner: int, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        axes = slice(2 * corner, 2 * corner + 2)
        centre, covariance = self.box[row, axes], self.covariance[row, axes, axes]
        sigma = edge_sigma(covariance).clip(min=1e-6)
        correlation = covariance[0, 1] / sigma.prod()

        # Given a common factor z, x and y are independent. The trapezoid rule integrates over z,
        # which makes the whole grid one matrix product.
        strength = min(abs(correlation), _MAX_CORRELATION)
        shared, separate = math.sqrt(strength), math.sqrt(1 - strength)
        step = separate / math.sqrt(1 + strength)
        steps = int(7.5 / step)
        z = step * np.arange(-steps, steps + 1)
        weight = np.exp(-(z**2) / 2)
        left = normal_cdf(((x[:, None] - centre[0]) / sigma[0] - shared * z) / separate)
        shift = math.copysign(shared, correlation) * z
        above = normal_cdf(((y[:, None] - centre[1]) / sigma[1] - shift) / separate)
        return (above * (weight / weight.sum())) @ left.T

    def interval(self, level: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the intervals, equally many sigmas wide, that hold as much as the region does."""
        sigma, radius = edge_sigma(self.covariance), self.radius(level)
        blocks = (self.covariance[rows] for rows in row_blocks(len(self), _ROWS_PER_BLOCK))
        multiple = np.concatenate([_cube_with_mass_of_ball(block, radius) for block in blocks])
        return self.box - multiple[:, None] * sigma, self.box + multiple[:, None] * sigma

    def mahalanobis(self, boxes: np.ndarray) -> np.ndarray:
        """Return the (N,) Mahalanobis distances of `boxes` (N, 4), or NaN where S is singular."""
        return np.sqrt(mahalanobis_squared(boxes - self.box, self._factor))

    def radius(self, level: float) -> float:
        """Return the Mahalanobis radius of the region that holds `level` of the true boxes."""
        check_level(level)
        radius = 3.0
        for _ in range(30):  # Newton's method on the log of the mass outside
            radius += (_log_mass_outside(radius) - math.log1p(-level)) * (2 + radius**2) / radius**3
        return float(np.interp(radius, *self._radius_map()))

    def _radius_map(self) -> tuple[np.ndarray, np.ndarray]:
        """Return knots from a Gaussian's own radii to the calibrated ones."""
        calibrated = self.radii or GAUSSIAN_RADII
        beyond = _FAR * calibrated[-1] / GAUSSIAN_RADII[-1]
        return np.array([0, *GAUSSIAN_RADII, _FAR]), np.array([0, *calibrated, beyond])

    def region_level(self, boxes: np.ndarray) -> np.ndarray:
        nominal, calibrated = self._radius_map()
        return -np.expm1(_log_mass_outside(np.interp(self.mahalanobis(boxes), calibrated, nominal)))

    def region_bounds(self, level: float) -> tuple[np.ndarray, np.ndarray]:
        reach = self.radius(level) * edge_sigma(self.covariance)
        return self.box - reach, self.box + reach

    def outline(self) -> tuple[str, np.ndarray]:
        """Return an ellipse for each of the two corners: the region's shadow on its plane.

        Real errors are heavy-tailed, so only a calibrated ellipse is called a 90% region.
        """
        radius, meaning = (self.radius(0.9), "90% region") if self.calibrated else (2.0, "2 sigma")
        corners = np.stack([self.covariance[:, :2, :2], self.covariance[:, 2:, 2:]], 1)
        angle = np.linspace(0, 2 * np.pi, _ELLIPSE_POINTS + 1)
        circle = radius * np.stack([np.cos(angle), np.sin(angle)], 1)
        ellipses = self.box.reshape(-1, 2, 1, 2) + circle @ square_root(corners).mT
        return f"ellipses: {meaning}", ellipses


def edge_sigma(covariance: np.ndarray) -> np.ndarray:
    """Return the (..., D) standard deviations of covariances (..., D, D)."""
    return np.sqrt(diagonal(covariance).clip(min=0))  # rounding may leave a variance below 0


def cholesky(covariance: np.ndarray, jitter: np.ndarray | float = 0.0) -> np.ndarray:
    """Return the factor of covariance + jitter I, NaN from the first pivot that is not positive.

    LAPACK is slower on small matrices, and refuses a whole batch for one singular member.
    """
    s = np.moveaxis(covariance, (-2, -1), (0, 1))
    factor = np.zeros(s.shape)
    for j in range(4):
        pivot = s[j, j] + jitter - sum(factor[j, k] ** 2 for k in range(j))
        factor[j, j] = np.sqrt(np.where(pivot > _SINGULAR_PIVOT * s[j, j], pivot, np.nan))
        for i in range(j + 1, 4):
            known = sum(factor[i, k] * factor[j, k] for k in range(j))
            factor[i, j] = (s[i, j] - known) / factor[j, j]
    return np.moveaxis(factor, (0, 1), (-2, -1))


def covariance_of(factor: Array) -> Array:
    """Return L L'."""
    return factor @ factor.swapaxes(-1, -2)


def mahalanobis_squared(residual: Array, factor: Array) -> Array:
    """Return r' S^-1 r, by forward substitution."""
    whitened: list[Array] = []
    for i in range(4):
        known = sum(factor[..., i, k] * z for k, z in enumerate(whitened))
        whitened.append((residual[..., i] - known) / factor[..., i, i])
    return sum(z**2 for z in whitened)


def entropy(factor: Array) -> Array:
    """Return the differential entropy, log det(2 pi e S) / 2, in nats."""
    return _half_log_determinant(factor) + _LOG_NORMALISER + 2


def negative_log_likelihood(residual: Array, factor: Array) -> Array:
    """Return (r' S^-1 r + log det(2 pi S)) / 2, in nats. Lower is better."""
    distance = mahalanobis_squared(residual, factor)
    return 0.5 * distance + _half_log_determinant(factor) + _LOG_NORMALISER


def _half_log_determinant(factor: Array) -> Array:
    return namespace(factor).log(diagonal(factor)).sum(-1)


def square_root(covariance: np.ndarray) -> np.ndarray:
    """Return the symmetric A with A A = S. Unlike a Cholesky factor, a singular S has one."""
    variances, axes = np.linalg.eigh(covariance)
    return (axes * np.sqrt(variances.clip(min=0))[..., None, :]) @ axes.mT


def _log_mass_outside(radius: Array) -> Array:
    """Return the log of a standard 4-D Gaussian's mass beyond `radius`."""
    return np.log1p(radius**2 / 2) - radius**2 / 2


def _cube_with_mass_of_ball(covariance: np.ndarray, radius: float) -> np.ndarray:
    """Return the (N,) multiples of sigma at which all four intervals hold the ellipsoid's mass.

    Along each direction the mass outside has a closed form, so only directions are summed over.
    """
    root = square_root(covariance) / edge_sigma(covariance).clip(min=1e-150)[..., None]
    reach = abs(root @ _directions()).max(1).clip(min=1e-3)  # in sigmas, for each unit of radius
    multiple, wanted = radius * reach.max(1), -_log_mass_outside(radius)
    # Newton's method, from above. In logs, the depth is nearly linear for small and large masses.
    for _ in range(6):
        at_face = multiple[:, None] / reach
        outside = np.exp(_log_mass_outside(at_face) + wanted)
        depth = wanted - np.log(outside.mean(1))
        slope = (outside * at_face**4 / (2 + at_face**2)).sum(1) / outside.sum(1)
        multiple *= np.exp((np.log(wanted / depth) * depth / slope).clip(-2, 2))
    return multiple


@cache
def _directions(count: int = 512) -> np.ndarray:
    """Return (4, count) unit vectors, spread evenly by Alexa's super-Fibonacci spiral."""
    step = np.arange(count) + 0.5
    inner, outer = np.sqrt(step / count), np.sqrt(1 - step / count)
    first, second = 2 * np.pi * step / math.sqrt(2), 2 * np.pi * step / 1.533751168755204
    return np.stack(
        [
            inner * np.sin(first),
            inner * np.cos(first),
            outer * np.sin(second),
            outer * np.cos(second),
        ]
    )
