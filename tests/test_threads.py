import itertools
import time

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from probdet.threads import BLAS_THREAD_VARIABLES, map_ahead, single_threaded_blas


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


def test_overlapping_limits_give_blas_its_threads_back(monkeypatch):
    def threads():
        return {each["num_threads"] for each in threadpool_info() if each["user_api"] == "blas"}

    monkeypatch.delenv(BLAS_THREAD_VARIABLES[0], raising=False)
    np.eye(2) @ np.eye(2)
    with threadpool_limits(2, "blas"):
        before, first, second = threads(), single_threaded_blas(), single_threaded_blas()
        first.__enter__()
        second.__enter__()
        first.__exit__(None, None, None)  # as two threads may, out of order
        assert threads() <= {1}
        second.__exit__(None, None, None)
        assert threads() == before
