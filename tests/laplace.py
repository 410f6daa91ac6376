"""A toy family of box distributions, written as a contributor would write a new one."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from scipy.stats import laplace

from probdet.distributions import BoxDistribution


@dataclass(frozen=True, eq=False)
class Laplace(BoxDistribution):
    """Four independent Laplace edges about the box, with (N, 4) scales in pixels."""

    scale: np.ndarray

    COLUMNS: ClassVar = {"scale": "laplace_scale"}

    def sample(self, n, seed=None):
        return np.random.default_rng(seed).laplace(self.box, self.scale, (n, len(self), 4))

    def log_prob(self, boxes):
        return (-abs(boxes - self.box) / self.scale - np.log(2 * self.scale)).sum(-1)

    def energy_score(self, boxes):
        first, second = self.sample(200, 0), self.sample(200, 1)
        to_truth, apart = (np.linalg.norm(first - other, axis=-1) for other in (boxes, second))
        return (to_truth - apart / 2).mean(0)

    def entropy(self):
        return (1 + np.log(2 * self.scale)).sum(1)

    def second_moments(self):
        return 2 * self.scale[:, None] ** 2 * np.eye(4)

    def edge_cdf(self, boxes):
        return laplace.cdf(boxes, self.box, self.scale)

    def edge_quantile(self, probability):
        return laplace.ppf(probability, self.box, self.scale)

    def corner_cdf(self, row, corner, x, y):
        centre, scale = self.box[row, 2 * corner :], self.scale[row, 2 * corner :]
        return np.outer(laplace.cdf(y, centre[1], scale[1]), laplace.cdf(x, centre[0], scale[0]))

    def interval(self, level):
        reach = -np.log(1 - level**0.25) * self.scale
        return self.box - reach, self.box + reach

    def region_level(self, boxes):
        return (1 - np.exp(-(abs(boxes - self.box) / self.scale).max(1))) ** 4
