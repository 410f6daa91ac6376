"""A threshold whose precision holds with a given confidence (Angelopoulos et al. 2021).

An image with N accepted and T correct detections has the margin Z = min(1, K / N) (T - pi N),
at least -B for B = pi K. If E Z <= 0, the product of 1 + b Z / B over independent images has a mean
of at most 1, so by Markov's inequality it reaches 1 / delta with a probability of at most delta.

Shapes: U units (images or sequences), G thresholds from strict to loose.
"""

import math

import numpy as np

_MAX_BET = 0.95
_BETS = np.linspace(0.05, _MAX_BET, 19)


def margins(accepted: np.ndarray, correct: np.ndarray, precision: float, cap: int) -> np.ndarray:
    """Z / B, which is at least -1."""
    weight = np.minimum(1, cap / accepted.clip(min=1))
    return weight * (correct - precision * accepted) / (precision * cap)


def loosest_certified(design: np.ndarray, test: np.ndarray, delta: float) -> int | None:
    """The last threshold to pass, from margins (U, G) on two disjoint sets of units.

    The start and the bets depend on `design` alone, and testing stops at the first failure. That
    keeps the chance of any false pass within delta.
    """
    needed = math.log(1 / delta)
    bets = np.minimum(_MAX_BET, math.sqrt(2 * needed / len(test)) / design.std(0).clip(min=1e-9))
    start = int(np.log1p(bets * design).mean(0).argmax())
    passed = np.log1p(bets * test).sum(0)[start:] >= needed
    return start + int(np.append(passed, False).argmin()) - 1 if passed[0] else None


def units_needed(all_margins: np.ndarray, delta: float) -> float:
    """About how many test units like these would pass, or infinity if none would."""
    growth = max(np.log1p(bet * all_margins).mean(0).max() for bet in _BETS)
    # This growth is the best in hindsight, and passes half of the time; thrice is mostly enough.
    return 3 * math.log(1 / delta) / growth if growth > 0 else math.inf
