"""Timing shared by the benchmarks."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping


def median_seconds(jobs: Mapping[str, Callable[[], object]], repeats: int) -> dict[str, float]:
    """Each job's median time. Jobs take turns, so that drift in the machine hits all alike."""
    times: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(repeats + 1):
        for name, job in jobs.items():
            start = time.perf_counter()
            job()
            _wait_for_gpu()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(values[1:]) for name, values in times.items()}


def _wait_for_gpu() -> None:
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.synchronize()


def cache_bytecode(folder: str) -> None:
    """Let the processes to come keep compiled modules, as every installed package has them."""
    if os.environ.pop("PYTHONDONTWRITEBYTECODE", None):
        os.environ["PYTHONPYCACHEPREFIX"] = folder


def run_process(*command: object) -> tuple[float, float]:
    """Seconds and peak gigabytes of a whole process."""
    start = time.perf_counter()
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, process.args)
    return time.perf_counter() - start, usage.ru_maxrss / 1e6


def median_processes(jobs: dict[str, list], repeats: int) -> dict[str, tuple[float, float]]:
    """As `median_seconds`, for commands, with their peak memory."""
    runs = [{name: run_process(*job) for name, job in jobs.items()} for _ in range(repeats + 1)][1:]
    return {
        name: (statistics.median(r[name][0] for r in runs), max(r[name][1] for r in runs))
        for name in jobs
    }
