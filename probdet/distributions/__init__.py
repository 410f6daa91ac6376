"""Distributions over boxes, with their scores and training losses.

To add a family, subclass `BoxDistribution` in a module of its own and list it in `FAMILIES`.
"""

from probdet.distributions.base import REGION_LEVELS, BoxDistribution
from probdet.distributions.edge_mixture import EdgeMixture
from probdet.distributions.energy import energy_score
from probdet.distributions.gaussian import Gaussian
from probdet.distributions.losses import LOSSES

# By the name that a prediction file's metadata gives.
FAMILIES: dict[str, type[BoxDistribution]] = {
    "gaussian": Gaussian,
    "edge_mixture": EdgeMixture,
}

__all__ = [
    "FAMILIES",
    "LOSSES",
    "REGION_LEVELS",
    "BoxDistribution",
    "EdgeMixture",
    "Gaussian",
    "energy_score",
]
