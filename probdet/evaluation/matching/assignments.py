"""The k best assignments of rows to columns, by Murty's method."""

import heapq
from collections.abc import Iterator
from itertools import count

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

_FEW_ROWS = 20  # up to here, splitting a problem takes longer than it saves
_ROUNDING = 1e-9


def best_assignment_costs(cost: np.ndarray, limit: int, margin: float = np.inf) -> list[float]:
    """Return the total costs of the best assignments, in ascending order.

    Args:
        cost: (rows, columns), with no more rows than columns. It is infinite for forbidden pairs.
        limit: how many assignments to return at most.
        margin: how far above the best a total may lie.
    """
    if len(cost) <= _FEW_ROWS:
        return _murty(cost, limit, margin)
    try:
        best_columns = linear_sum_assignment(cost)[1]
    except ValueError:  # no assignment is allowed
        return []
    totals = np.zeros(1)
    for part in _independent_parts(cost, best_columns, margin):
        totals = np.sort(np.add.outer(totals, _murty(part, limit, margin)), None)[:limit]
    return totals[totals <= totals[0] + margin].tolist()


def _independent_parts(
    cost: np.ndarray, best_columns: np.ndarray, margin: float
) -> Iterator[np.ndarray]:
    """Yield the submatrices that share no pair of any assignment within `margin` of the best.

    Murty's method takes a copy of its matrix for each row, which a crowded scene cannot afford.
    """
    # An assignment exceeds the best by at least the sum of its pairs' reduced costs. The column
    # prices that make those non-negative are shortest paths, found as by Bellman and Ford.
    rows = np.arange(len(cost))
    extra, price, changed = cost - cost[rows, best_columns, None], np.zeros(cost.shape[1]), rows
    for _ in rows:
        offers = (extra[changed] + price[best_columns[changed], None]).min(0)
        changed = np.flatnonzero((offers < price - _ROUNDING)[best_columns])
        price = np.minimum(price, offers)
        if not len(changed):
            break
    row, column = np.nonzero(extra + price[best_columns, None] - price <= margin)
    size = sum(cost.shape)
    pairs = coo_array((np.ones(len(row)), (row, len(cost) + column)), shape=(size, size))
    row_part, column_part = np.split(connected_components(pairs, directed=False)[1], [len(cost)])
    for part in np.unique(row_part):
        yield cost[np.ix_(row_part == part, column_part == part)]


def _murty(cost: np.ndarray, limit: int, margin: float) -> list[float]:
    """Return what `best_assignment_costs` does, without splitting the problem."""
    tiebreak, totals = count(), list[float]()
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
    while queue and (not totals or queue[0][0] <= totals[0] + margin):
        total, _, fixed, matrix, columns = heapq.heappop(queue)
        totals.append(total)
        if len(totals) == limit:
            break
        # Split what is left: each part keeps the pairs before one row and forbids that row's.
        for column in columns.tolist():
            pair_cost, forbidden = matrix[0, column], matrix.copy()
            forbidden[0, column] = np.inf
            push(fixed, forbidden)
            fixed, matrix = fixed + pair_cost, matrix[1:].copy()
            matrix[:, column] = np.inf
    return totals
