import itertools
import time

import pytest

from probdet.threads import map_ahead


def test_results_keep_their_order_and_little_is_done_ahead():
    started = []

    def slow_first(number):
        started.append(number)
        time.sleep(0.02 * (number == 0))
        return -number

    results = map_ahead(slow_first, itertools.count(), workers=3)
    assert list(itertools.islice(results, 10)) == list(range(0, -10, -1))
    results.close()
    assert len(started) <= 10 + 4


def test_an_error_reaches_the_caller_in_its_place():
    results = map_ahead(lambda number: 1 / number, [1, 0, 2])
    assert next(results) == 1
    with pytest.raises(ZeroDivisionError):
        next(results)
