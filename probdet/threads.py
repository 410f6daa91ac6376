"""Work that can go on in threads, since NumPy, Pillow and Arrow let go of the interpreter."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from threading import Lock
from typing import TypeVar

A = TypeVar("A")
B = TypeVar("B")

BLAS_THREAD_VARIABLES = ("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")  # pip's NumPy, and conda's
_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
WORKERS = min(_CORES or 1, 8)
_ARRAY_THREADS = 4  # more would wait for the interpreter, and each keeps memory of its own

_blas_lock, _blas_limit, _blas_users = Lock(), ExitStack(), 0


@contextmanager
def single_threaded_blas() -> Iterator[None]:
    """Keep matrix products on one core: on small ones, more cores only wait for each other.

    The limit is the whole process's, so it lasts until the last thread that asked for it is done.
    """
    global _blas_users
    # Looking for the libraries takes as long as a small evaluation.
    is_limited = all(os.environ.get(variable) == "1" for variable in BLAS_THREAD_VARIABLES)
    with _blas_lock:
        if not _blas_users and not is_limited:
            from threadpoolctl import threadpool_limits

            _blas_limit.enter_context(threadpool_limits(1, "blas"))
        _blas_users += 1
    try:
        yield
    finally:
        with _blas_lock:
            _blas_users -= 1
            if not _blas_users:
                _blas_limit.close()


def in_background(function: Callable[[], B]) -> Future[B]:
    """Start `function` in a thread of its own, and return its future result."""
    pool = ThreadPoolExecutor(1)
    future = pool.submit(function)
    pool.shutdown(wait=False)
    return future


def map_on_cores(function: Callable[[A], B], items: Sequence[A]) -> list[B]:
    """Return each item's result, with the items shared among the cores."""
    if len(items) < 2:
        return list(map(function, items))
    with single_threaded_blas(), ThreadPoolExecutor(min(WORKERS, _ARRAY_THREADS)) as pool:
        return list(pool.map(function, items))


def map_ahead(
    function: Callable[[A], B], items: Iterable[A], workers: int = WORKERS
) -> Iterator[B]:
    """Yield results in order, computing only a few ahead so that memory stays flat."""
    pending: deque[Future[B]] = deque()
    with ThreadPoolExecutor(workers) as pool:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > workers + 1:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
