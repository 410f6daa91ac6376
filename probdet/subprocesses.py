"""Work for further cores that threads cannot do, because it holds the interpreter.

`multiprocessing` does not serve a library: forking is unsafe beside threads, and spawning runs the
user's script again.
"""

import pickle
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from io import BufferedReader
from typing import Any, BinaryIO, TypeVar, cast

import numpy as np

B = TypeVar("B")

_PROGRAM = f"""import pickle, sys
sys.path[:] = pickle.load(sys.stdin.buffer)
import {__name__} as this
this.send(pickle.load(sys.stdin.buffer)(), sys.stdout.buffer)"""


@contextmanager
def in_subprocess(function: Callable[[], B]) -> Iterator[Callable[[], B]]:
    """Start `function` in another Python, which ends with the context, and yield a way to wait.

    Raises:
        OSError: if the process cannot be started, or gives no result.
    """
    if not sys.executable or getattr(sys, "frozen", False):  # a bundled program is no Python
        raise ChildProcessError("There is no Python to start.")
    pipe = subprocess.PIPE
    command = [sys.executable, "-P", "-c", _PROGRAM]  # -P imports nothing from the working folder
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL) as process:
        try:
            assert process.stdin is not None
            with process.stdin:
                process.stdin.write(pickle.dumps(sys.path) + pickle.dumps(function))
            yield partial(_receive, cast(BufferedReader, process.stdout))
        finally:
            process.kill()


def send(result: object, stream: BinaryIO) -> None:
    """Write a result, with its arrays' bytes after it so that neither side copies them."""
    buffers: list[pickle.PickleBuffer] = []
    outline = pickle.dumps(result, protocol=5, buffer_callback=buffers.append)
    pickle.dump((outline, [len(buffer.raw()) for buffer in buffers]), stream)
    stream.writelines(buffer.raw() for buffer in buffers)
    stream.flush()


def _receive(stream: BufferedReader) -> Any:
    with suppress(EOFError, pickle.UnpicklingError):
        outline, sizes = pickle.load(stream)
        buffers = [np.empty(size, np.uint8).data for size in sizes]
        if [stream.readinto(buffer) for buffer in buffers] == sizes:
            return pickle.loads(outline, buffers=buffers)
    raise ChildProcessError("A subprocess gave no result.")
