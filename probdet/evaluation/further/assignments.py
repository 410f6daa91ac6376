"""The k best assignments of rows to columns, by Murty's method."""

import heapq
from itertools import count

import numpy as np
from scipy.optimize import linear_sum_assignment


def best_assignment_costs(cost: np.ndarray, limit: int, margin: float = np.inf) -> list[float]:
    """The least total costs in order: at most `limit`, none more than `margin` above the first.

    `cost` has no more rows than columns, and is infinite where a pair is not allowed.
    """
    tiebreak, found = count(), list[float]()
    # Entries: cost, tiebreak, cost of the fixed rows, matrix of the free rows, their columns.
    queue: list[tuple[float, int, float, np.ndarray, np.ndarray]] = []

    def push(fixed: float, matrix: np.ndarray) -> None:
        try:
            rows, columns = linear_sum_assignment(matrix)
        except ValueError:  # no assignment is allowed
            return
        total = fixed + matrix[rows, columns].sum()
        heapq.heappush(queue, (total, next(tiebreak), fixed, matrix, columns))

    push(0.0, cost)
    while queue and (not found or queue[0][0] <= found[0] + margin):
        total, _, fixed, matrix, columns = heapq.heappop(queue)
        found.append(total)
        if len(found) == limit:
            break
        # Split what is left: each part keeps the pairs before one row and forbids that row's.
        for column in columns.tolist():
            own, forbidden = matrix[0, column], matrix.copy()
            forbidden[0, column] = np.inf
            push(fixed, forbidden)
            fixed, matrix = fixed + own, matrix[1:].copy()
            matrix[:, column] = np.inf
    return found
